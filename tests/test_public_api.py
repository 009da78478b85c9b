"""What programs and stored files rely on. A line of public_api.txt may only gain optional arguments."""

import argparse
import ast
import collections
import graphlib
import inspect
import operator
import re

import torch
from processes import ROOT
from torch import nn

import torch_miconv as mc
from torch_miconv import cli
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import conv
from torch_miconv.selection import database
from torch_miconv.selection.options import Options

FUNCTIONS = [f"functional.conv{way}{axes}d" for way in ("", "_transpose") for axes in (1, 2, 3)]
# Those that stand in exported programs, whole or decomposed.
OPERATORS = [
    "convolution", "conv_forward", "conv_backward_data", "conv_backward_weights",
    "fused", "fused_forward", "fused_backward", "chain", "stage_forward", "stage_backward",
]  # fmt: skip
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


# From the bottom up, as in docs/architecture.md.
LAYERS = [
    "support", "problem", "native", "passes", "solvers", "selection", "conv", "modules functional", "chain",
    "fusion", "rewrite", "comparison", "cli __main__ torch_miconv",
]  # fmt: skip
SOURCES = {path: ast.parse(path.read_bytes()) for path in (ROOT / "torch_miconv").rglob("*.py")}


def layer_of(module):
    top = module.split(".")[:2][-1]
    return next(index for index, names in enumerate(LAYERS) if top in names.split())


def test_no_two_classes_have_the_same_name():
    nodes = (node for tree in SOURCES.values() for node in ast.walk(tree))
    counts = collections.Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert len(counts) > 100 and not [name for name, count in counts.items() if count > 1]


def private_names(tree):
    """Imported from PyTorch, reached from one of its modules, or known to its layers and tensors."""
    known = {
        name for each in (nn.ConvTranspose2d(1, 1, 1), nn.BatchNorm2d(1), torch.Tensor) for name in dir(each)
    }
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import | ast.ImportFrom) and re.match(r"\w+ torch\b", ast.unparse(node)):
            names = re.findall(r"\w+", ast.unparse(node))
        elif isinstance(node, ast.Attribute):
            rooted = re.match(r"(torch|nn|fx|F)\.(?!ops\.miconv)", ast.unparse(node))
            names = [node.attr] if rooted or node.attr in known else []
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [
                *known.intersection(re.findall(r"\w+", node.value)),
                *re.findall(r"\btorch\.(?:\w+\.)*(_\w+)", node.value),
            ]
        yield from (name for name in names if re.match("_[^_]", name))


def test_pytorchs_private_names_stand_in_one_place():
    found = {
        str(path.relative_to(ROOT / "torch_miconv")) for path in SOURCES if any(private_names(SOURCES[path]))
    }
    assert found == {
        f"support/torch_{name}.py" for name in ("state", "modules", "inductor", "dynamo", "fakes")
    }


def test_imports_point_down_and_form_no_cycle():
    def name_of(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    files = {name_of(path): path for path in SOURCES}
    imports = {
        module: {
            inner if (inner := f"{node.module}.{alias.name}") in files else node.module
            for node in ast.walk(SOURCES[path])
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for module, path in files.items()
    }
    graphlib.TopologicalSorter(imports).prepare()  # raises on a cycle
    pairs = [(module, other) for module in files for other in imports[module] if other in files]
    assert len(pairs) > len(files)
    assert not [pair for pair in pairs if layer_of(pair[0]) < layer_of(pair[1])]
