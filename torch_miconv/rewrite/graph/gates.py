"""Squeeze-and-excite in inference on a GPU.

The mean comes from the moments that its input's convolution takes, and the two layers after it are one call.
"""

from collections.abc import Callable
from typing import Any

from torch import fx

from torch_miconv.chain import carrying
from torch_miconv.chain.gating import run_gate
from torch_miconv.chain.staging import RESULT, TRAINING
from torch_miconv.rewrite.graph.effects import between, example_of, inputs_of, may_mutate
from torch_miconv.rewrite.graph.lowering import further_result, links_of, run_fused

_PLAIN = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "output_padding": None}


def add_gates(graph: fx.Graph, is_member: Callable[[fx.Node], bool]) -> None:
    """For a lowered graph. Only chains that `is_member` of a stretch take part."""
    node: Any
    for node in graph.find_nodes(op="call_function", target=carrying.pixel_mean):
        _take_moments(node)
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


def _take_moments(mean: Any) -> None:
    source = mean.args[2]
    if source.target is not run_fused or not _is_on_gpu(source) or TRAINING in links_of(source):
        return
    if all(
        _is_on_gpu(user) and user.args[0] is mean and inputs_of(user).count(mean) == 1 for user in mean.users
    ):
        *links, (_, result) = source.args[1]  # it has one, being unseen
        source.update_arg(1, (*links, (RESULT, {**result, "measures": True})))
        mean.update_kwarg("moments", further_result(source, 1))


def _is_on_gpu(node: Any) -> bool:
    """Whether it is a chain that opens with a convolution there."""
    if not links_of(node) or node.args[1][0][0] != "Conv":
        return False
    return getattr(example_of(node.args[1][0][1]["weight"]), "is_cuda", False)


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
    return is_plain and _is_on_gpu(node)
