"""`miconv compare` and `miconv info`, and the layer benchmark's input."""

import sys

import pytest
import torch
from processes import python

from torch_miconv.cli import check, compare, main
from torch_miconv.comparison import measuring


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(measuring, "TIMING_SECONDS", 0)
    monkeypatch.setattr(measuring, "LEAST_ROUNDS", 1)


@pytest.mark.parametrize(
    "arguments",
    ["squeezenet1_1 --convert-only --nchw", "test_resnet --train", "timm/test_resnet --dtype bf16 --freeze"],
)
def test_compare(device, capsys, arguments):
    assert main(["compare", *arguments.split(), "--batch", "2", "--device", device]) == 0
    output = capsys.readouterr().out
    assert "outputs agree" in output
    assert "pointwise (" in output
    assert ("gradient error" in output) == ("--train" in arguments)


def test_compare_notices_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(
        compare, "fuse", lambda model, **_: model.register_forward_hook(lambda m, x, y: y.relu())
    )
    assert main(["compare", "test_resnet", "--batch", "1"]) == 1
    output = capsys.readouterr().out
    assert "DISAGREE" in output and "ABOVE the bound" in output


OWN = """
import torch
from torch import nn

class Net(nn.Conv2d):
    def forward(self, x, scale=1):
        return nn.functional.conv2d(x, self.weight).relu() * scale

net, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()), torch.randn(2, 3, 6, 6)
def tensor(): return net, x
def positional(): return Net(3, 8, 3), (x, 2)
def keywords(): return Net(3, 8, 3), {"x": x, "scale": 2}
def both(): return Net(3, 8, 3), x, {"scale": torch.tensor(2)}
def bare(): return net
def swapped(): return x, net
def needy(size): return net, x
def broken(): return len(3)
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "my work").mkdir()
    for file in ("mine.py", "my work/theirs.py"):
        (tmp_path / file).write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    for name in ("mine", "theirs"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("arguments", "described"),
    [
        (["mine:tensor", "--freeze"], "Sequential: inference, 2x3x6x6, float32"),
        (["mine:positional", "--dtype", "fp64"], "Net: inference, 2x3x6x6, float64"),
        (["mine.py:keywords", "--train", "--dtype", "bf16"], "Net: forward and backward, 2x3x6x6, bfloat16"),
        (["my work/theirs.py:both"], "Net: inference, 2x3x6x6 scalar, float32"),
    ],
)
def test_compare_takes_a_function(own, device, capsys, arguments, described):
    assert main(["compare", *arguments, "--device", device]) == 0
    output = capsys.readouterr().out
    assert output.startswith(described) and "outputs agree" in output and "problems): none" not in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("mien:tensor", "No module named 'mien'"),
        ("mien.py:tensor", "there is no file mien.py"),
        ("mine:tenser", "no attribute 'tenser'"),
        ("mine:", "name a function"),
        (":tensor", "cannot load"),
        ("mine:net", "is a Sequential; name a function"),
        ("mine:bare", "and returned (Sequential)"),
        ("mine:swapped", "expected a torch.nn.Module or a method of one, got Tensor"),
        ("mine:needy", "must take no arguments"),
        ("mine:tensor --batch 4", "--batch is for a model of torchvision or timm"),
    ],
)
def test_compare_refuses_a_bad_function(own, capsys, arguments, cause):
    assert main(["compare", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err


def test_an_error_within_the_function_keeps_its_traceback(own):
    with pytest.raises(TypeError, match="has no len"):
        main(["compare", "mine:broken"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("resnet5O", "Similar names: resnet50"),
        ("test_resnet --image missing.jpg", "cannot read the image missing.jpg"),
        ("test_resnet --batch 100000000", "too large"),
        ("test_resnet --device cuda:99", "cannot use cuda:99"),
        ("test_resnet --train --freeze", "for inference"),
        ("test_resnet.no_such_tag", "cannot load"),
    ],
)
def test_compare_refusals(capsys, arguments, cause):
    assert main(["compare", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err


def test_info_as_a_module():
    output = python("-m", "torch_miconv", "info")
    for fact in (torch.__version__, "C++ compiler", "cache", "naive"):
        assert fact in output


def test_bad_variable_is_one_line(monkeypatch, capsys):
    monkeypatch.setenv("MICONV_FIND", "quick")
    assert main(["info"]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_layer_benchmark_takes_a_spreadsheets_csv(tmp_path):
    layers, output = tmp_path / "my layers.csv", tmp_path / "times.csv"
    layers.write_bytes(
        '\ufeffN;C;K;Input;Filter;Groups;Note\r\n2;16;16;8 × 8;3;;"a;b"\r\n;;;;;;\r\n'.encode()
    )
    assert "dense" in python("benchmarks/layers.py", layers, "--device", "cpu", "--output", output)
    assert output.read_text().count("n1 c16 k16 8x8 f3x3 s1 d1 g1") == 3


@pytest.mark.parametrize("broken", [False, True])
def test_check(device, capsys, monkeypatch, broken):
    monkeypatch.setattr(check, "EDGES", check.EDGES[::15])
    if broken:
        monkeypatch.setattr(
            check.Naive,
            "prepare",
            lambda self, problem, config: lambda inputs: [inputs[0].new_ones(problem.shapes[2])],
        )
    assert (
        main(["check", "--device", device, "--solvers", "pointwise", "depthwise", "--dtypes", "bfloat16"])
        == broken
    )
    output = capsys.readouterr().out
    assert ("FAILED" in output) == broken
    assert "\ndepthwise  bfloat16" in output
