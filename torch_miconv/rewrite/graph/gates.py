"""Squeeze-and-excite in inference on a GPU: the layers between the mean and the product are one call."""

from collections.abc import Callable
from typing import Any

from torch import fx

from torch_miconv.chain import carrying
from torch_miconv.chain.gating import run_gate
from torch_miconv.rewrite.graph.effects import between, example_of, inputs_of, may_mutate
from torch_miconv.rewrite.graph.lowering import run_fused

_PLAIN = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "output_padding": None}


def add_gates(graph: fx.Graph, is_member: Callable[[fx.Node], bool]) -> None:
    """For a lowered graph. Only chains that `is_member` of a stretch take part."""
    node: Any
    for node in graph.find_nodes(op="call_function", target=run_fused):
        before, chain = node.args
        if not (_opens_gate(node, "Scale") and _opens_gate(before, "Result") and len(before.users) == 1):
            continue
        follows = getattr(before.args[0], "target", None) is carrying.pixel_mean
        alone = inputs_of(node).count(before) == 1 and not any(map(may_mutate, between(before, node)))
        if follows and alone and is_member(before) and is_member(node):
            with graph.inserting_before(node):
                gate = graph.call_function(run_gate, (*before.args, chain[:2]))
            node.args = (gate, chain[2:])
            graph.erase_node(before)


def _opens_gate(node: Any, then: str) -> bool:
    chain: Any = node.args[1] if getattr(node, "target", None) is run_fused else ()
    if [name for name, _ in chain[:3]] != ["Conv", "Activation", then]:
        return False
    conv = chain[0][1]
    is_plain = all(
        each == plain
        for name, plain in _PLAIN.items()
        for each in (conv[name] if isinstance(conv[name], tuple | list) else [conv[name]])
    )
    return is_plain and getattr(example_of(conv["weight"]), "is_cuda", False)
