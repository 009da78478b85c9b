"""What users stored with a release opens whole, with the same results. stored/write*.py made them."""

import json
import re
import shutil
import zipfile

import pytest
import torch
from networks import is_fused, operators
from processes import ROOT
from reference import assert_close
from stored_networks import Network

import torch_miconv as mc
from torch_miconv import cli
from torch_miconv.chain.moved import Use
from torch_miconv.chain.ops import OPS
from torch_miconv.rewrite.graph.privacy import Privacy
from torch_miconv.selection import database, dispatch

STORED = ROOT / "tests/stored/1"
MODULES = [
    *(f"Conv{way}{axes}d" for axes in (1, 2, 3) for way in ("", "Transpose")),
    *(f"FusedConv_{name}" for name in ("name", "module", "op", "reverted")),
    *("converted", "fused", "fused_in_part", "frozen"),
]

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def load(name, device="cpu"):
    return torch.load(STORED / name, device, weights_only=False)


@pytest.mark.parametrize("name", MODULES)
def test_a_pickled_module(device, name):
    module, inputs, expected = load("modules.pt", device)[name]
    for grad in (False, False, False, True):
        with torch.set_grad_enabled(grad):
            assert_close(module(*inputs), expected)
    module(*inputs).sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())
    assert is_fused(module, *inputs) == (name not in ("converted", "fused_in_part", "FusedConv_reverted"))
    assert ("; frozen" in mc.report(module)) == (name == "frozen")
    assert not any(each.startswith("miconv") for each in operators(mc.revert(module), *inputs))
    assert_close(module(*inputs), expected)


@pytest.mark.parametrize("name", ["inference", "training", "backward"])
def test_a_pickled_plan(device, name):
    plan, x, arguments, expected = load("plans.pt", device)[name]
    y = plan.compile(x)(x, **arguments)
    assert_close(getattr(y, "output", y), expected)


def assert_program(module, name, device="cpu", whole=True):
    """A decomposed chain is prepared only for the gradients that its export saw."""
    files = ("results.pt", "chain_results.pt", "block_results.pt")
    x, expected, gradient = next(each[name] for file in files if name in (each := load(file, device)))
    y = module(x.requires_grad_(whole))
    assert_close(y, expected)
    if whole:
        assert_close(torch.autograd.grad(y.square().sum(), x)[0], gradient)
    assert any(each.startswith("miconv") for each in operators(module, x))


@pytest.mark.parametrize("form", ["", "_decomposed"])
@pytest.mark.parametrize("name", ["converted", "fused", "training", "chain", "stages", "blocks"])
def test_an_exported_program(name, form):
    program = torch.export.load(STORED / f"{name}{form}.pt2")
    assert_program(program.module(), name, whole=not form)
    assert_program(program.run_decompositions().module(), name, whole=False)


@pytest.mark.parametrize("name", ["converted", "fused"])
def test_a_jit_trace(device, name):
    assert_program(torch.jit.load(STORED / f"{name}.jit", device), name, device)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="they were tuned on x86-64")
@pytest.mark.parametrize("route", ["folder", "export"])
def test_tuning_results_answer_the_same_calls(empty_database, route, monkeypatch, request):
    if route == "folder":
        shutil.copytree(STORED / "tuning", database.folder())
    else:
        assert cli.main(["db", "import", str(STORED / "tuning.json")]) == 0
    monkeypatch.setenv("MICONV_CPU_ISA", "portable")
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    monkeypatch.setattr(Privacy, "_use", lambda *_: Use.SEEN)  # they are of layers in the model's own format
    model, x = mc.fuse(Network()), torch.randn(2, 4, 6, 6)
    with dispatch.watch() as selections:
        model(x).backward(torch.ones(2, 2, 6, 6))
        with torch.no_grad():
            model.eval()(x)
        problem, verdicts = load("search.pt")
        with mc.options(solvers=["igemm", "naive"], workspace_limit=2**20):
            assert mc.explain(problem)[0][:2] == verdicts[0][:2]
            assert "database" in mc.explain(problem)[0].note
            mc.functional.conv2d(x, model.head.weight)
    chosen = [
        (database.key_of(each.problem, each.options), each.choice.solver.name, each.choice.settings)
        for each in selections
    ]
    records = json.loads((STORED / "tuning.json").read_bytes())
    assert len(records) == 15
    assert not [each for each in records if (each["key"], each["solver"], each["config"]) not in chosen]


def test_the_stored_programs_hold_every_op():
    texts = [
        node.args[0]
        for path in STORED.glob("*.pt2")
        if path.stem.startswith(("chain", "stages", "blocks"))
        for node in torch.export.load(path).graph.nodes
        if str(node.target).startswith(("miconv.chain", "miconv.stage"))
    ]
    assert {name for name in OPS if f'"{name}"' not in " ".join(texts)} == {"Bias"}  # a FusionPlan's alone


def test_no_file_holds_a_path():
    def contents(path):
        if not zipfile.is_zipfile(path):
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            return b" ".join(map(archive.read, archive.namelist()))

    files = [path for path in STORED.rglob("*") if path.is_file()]
    assert len(files) > 20
    assert not [path for path in files if re.search(rb"(?<![\w.])/[a-z]{3,}/[\w./-]{3,}", contents(path))]
