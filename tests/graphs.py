"""Looking at the graphs that torch.compile makes, without the cost of Inductor."""

import tomllib
from collections import Counter
from importlib.metadata import EntryPoint
from pathlib import Path

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from torch_miconv.rewrite.backend import lower_graph


class Capture:
    """A backend that keeps and runs the graphs that Inductor would get. `lower` does as "miconv" does."""

    def __init__(self, lower=False):
        self.lower, self.graphs, self.modules = lower, [], []

    def __call__(self, module, inputs):
        compiler = aot_autograd(fw_compiler=self.keep, bw_compiler=self.keep)
        self.modules.append(module)  # which keeps its stretches
        return compiler(lower_graph(module) if self.lower else module, inputs)

    def keep(self, module, inputs):
        self.graphs.append(module.graph)
        return make_boxed_func(module.forward)

    def counts(self):
        return operator_counts(*self.graphs)


def operator_counts(*graphs):
    """By names such as "aten.clone"."""
    calls = (node.target for graph in graphs for node in graph.nodes if node.op == "call_function")
    return Counter(".".join(str(target).split(".")[:2]) for target in calls)


def has_stock_layers(counts):
    return any(name.startswith("aten.") and ("conv" in name or "batch_norm" in name) for name in counts)


def declared_backend():
    """The name, where the package is installed. In a bare checkout, the function that it would find."""
    if "miconv" in torch.compiler.list_backends():
        return "miconv"
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    group = "torch_dynamo_backends"
    return EntryPoint("miconv", project["entry-points"][group]["miconv"], group).load()
