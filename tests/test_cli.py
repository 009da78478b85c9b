"""`miconv compare` and `miconv info`, and the layer benchmark's input."""

import pytest
import torch
from processes import python

from torch_miconv.cli import check, compare, main


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(compare, "_TIMING_SECONDS", 0)
    monkeypatch.setattr(compare, "_LEAST_ROUNDS", 1)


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
        compare, "fuse", lambda model, freeze: torch.nn.Sequential(model, torch.nn.ReLU()).eval()
    )
    assert main(["compare", "test_resnet", "--batch", "1"]) == 1
    assert "DISAGREE" in capsys.readouterr().out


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
