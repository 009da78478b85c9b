"""A graph for any sizes computes them first, from its inputs, and is otherwise like one for fixed sizes.

Reading the shape of an inner result would count as a second user, and end its chain.
"""

import operator

import torch
from torch import Tensor, fx

from torch_miconv.support import torch_dynamo


def compute_sizes_first(graph: fx.Graph) -> None:
    inputs, readings = graph.find_nodes(op="placeholder"), dict[str, tuple[fx.Node, str]]()
    for node in inputs:
        example = node.meta.get("example_value")
        for axis, size in enumerate(example.shape if isinstance(example, Tensor) else [example]):
            if isinstance(size, torch.SymInt) and str(size).isidentifier():
                readings.setdefault(str(size), (node, f".shape[{axis}]" * isinstance(example, Tensor)))
    formulas = {
        node: formula
        for node in graph.nodes
        if node.op not in ("placeholder", "output")
        and not node.meta.get("unbacked_bindings")  # read from a tensor's values, and perhaps checked
        and (formula := torch_dynamo.formula_of(node.meta.get("example_value"), readings))
    }
    wanted = {node: formula for node, formula in formulas.items() if not node.users.keys() <= formulas.keys()}
    if wanted:
        distinct, symbols = list(dict.fromkeys(wanted.values())), ", ".join(readings)
        compute = torch_dynamo.evaluated(f"lambda {symbols}: [{', '.join(distinct)}]")
        read = ", ".join(f"given[{at}]{access}" for at, (_, access) in enumerate(readings.values()))
        read_sizes = eval(f"lambda *given: compute({read})", {"compute": compute, "__name__": __name__})
        read_sizes.__name__ = "read_sizes"
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            every = graph.call_function(
                read_sizes, tuple(node for node, _ in readings.values()), name="sizes"
            )
            sizes = {
                each: graph.call_function(operator.getitem, (every, at)) for at, each in enumerate(distinct)
            }
        for node, formula in wanted.items():
            every.meta["module"] = node.meta.get("module")
            sizes[formula].meta.update(node.meta)
            node.replace_all_uses_with(sizes[formula])
    for node in reversed(formulas):
        graph.erase_node(node)
