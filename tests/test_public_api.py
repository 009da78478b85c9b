"""What programs and stored files rely on. A line of public_api.txt may only gain optional arguments."""

import argparse
import ast
import graphlib
import inspect
import operator

import torch
from processes import ROOT

import torch_miconv as mc
from torch_miconv import cli
from torch_miconv.device import Device
from torch_miconv.edge_shapes import conv
from torch_miconv.problem import Direction, Problem
from torch_miconv.selection import database
from torch_miconv.selection.options import Options

FUNCTIONS = [f"functional.conv{way}{axes}d" for way in ("", "_transpose") for axes in (1, 2, 3)]
# Those that stand in exported programs, whole or decomposed.
OPERATORS = [name for name in dir(torch.ops.miconv) if not name.startswith("_") and name != "name"]
METHODS = ["Problem.from_tensors", "FusedConv.forward", "fusion.FusionPlan.compile"]
NO_SIGNATURE_OF_OURS = ("functional", "fusion", "NotApplicableError", "Problem", *mc.__all__[:6])


def signature(name):
    whole = inspect.signature(operator.attrgetter(name)(mc))
    bare = [parameter.replace(annotation=parameter.empty) for parameter in whole.parameters.values()]
    return str(inspect.Signature(bare))


def commands(parser):
    arguments = [action for action in parser._actions if action.dest != "help"]
    for action in arguments:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from commands(inner)
    words = (
        "/".join(action.option_strings) or action.dest.upper()
        for action in arguments
        if not isinstance(action, argparse._SubParsersAction)
    )
    yield " ".join([parser.prog, *words])


def public_lines():
    for name in (*mc.__all__, *FUNCTIONS, *(f"fusion.{name}" for name in mc.fusion.__all__), *METHODS):
        yield name if name in NO_SIGNATURE_OF_OURS else name + signature(name)
    for name in OPERATORS:
        yield str(getattr(torch.ops.miconv, name).default._schema)
    yield from (f"solver {name}" for name in sorted(mc.solver_names()))
    yield from commands(cli._parser())


def test_names_and_signatures_are_pinned():
    pinned = (ROOT / "tests/public_api.txt").read_text(encoding="utf-8")
    assert list(public_lines()) == pinned.splitlines()


def test_a_database_of_format_1_still_answers(empty_database):
    assert cli.main(["db", "import", str(ROOT / "tests/tuning_format_1.json")]) == 0
    hopper = Device("cuda", "nvidia", "sm_90", 132)
    problem = Problem.dense(
        Direction.FORWARD, conv(8, 64, 64, (14, 14), 3, padding=1), torch.bfloat16, hopper, True
    )
    assert database.lookup(problem, Options()).solver.name == "igemm_tiled"


# From the bottom up, as in docs/architecture.md. A module that is not named belongs to the first layer.
LAYERS = [
    "", "extension toolchain", "program launch_graph", "passes channel_walk", "solvers", "selection",
    "ops checks autograd", "modules functional", "chain", "fusion", "rewrite", "cli __main__ torch_miconv",
]  # fmt: skip


def layer_of(module):
    top = module.split(".")[:2][-1]
    return next((index for index, names in enumerate(LAYERS) if top in names.split()), 0)


def test_imports_point_down_and_form_no_cycle():
    def name_of(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    files = {name_of(path): path for path in (ROOT / "torch_miconv").rglob("*.py")}
    imports = {
        module: {
            inner if (inner := f"{node.module}.{alias.name}") in files else node.module
            for node in ast.walk(ast.parse(path.read_bytes()))
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for module, path in files.items()
    }
    graphlib.TopologicalSorter(imports).prepare()  # raises on a cycle
    pairs = [(module, other) for module in files for other in imports[module] if other in files]
    assert len(pairs) > len(files)
    assert not [pair for pair in pairs if layer_of(pair[0]) < layer_of(pair[1])]
