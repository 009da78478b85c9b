"""Replacing each chain of a graph by one call of the fused kernels."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from torch_miconv.chain.autograd import run_stage
from torch_miconv.chain.op import Chain, Link
from torch_miconv.chain.ops import OPS
from torch_miconv.chain.ops.group_norm import widens
from torch_miconv.chain.pooling import max_pool2d
from torch_miconv.chain.staging import RESULT, with_moments
from torch_miconv.chain.wishes import Wishes
from torch_miconv.conv.checks import runs_eagerly
from torch_miconv.passes.frame import is_channels_last, is_readable
from torch_miconv.rewrite.graph.matcher import Match, privacy_of


def run_fused(x: Tensor, chain: Chain, wishes: Wishes | None = None) -> Tensor:
    return run_stage(x, chain, False, wishes)[0]


def lower(graph: fx.Graph, matches: list[Match], carries: bool, learns: bool = False) -> None:
    """Where no compiler takes over, the format `carries` across the ops that do not care for it."""
    privacy, measurers = privacy_of(graph, matches, carries), {match.measurer for match in matches}
    for match in matches:
        result = {"use": int(privacy.uses[match.nodes[-1]]), "measures": match in measurers}
        if learns and result["use"] and match.input in privacy.hidden:
            result["own_input"] = True
        _replace(match, [(RESULT, result)] * any(result.values()))
    if carries:
        for node in poolings(graph):
            node.target = max_pool2d
        privacy.wrap()
    for match in matches if learns else ():
        if match.input not in privacy.hidden:
            _shelter_input(match.nodes[-1], match.chain[0])
    for match in matches:
        if match.measurer:
            node = match.nodes[-1]
            moments = further_result(match.measurer.nodes[-1], 1)
            node.update_arg(1, with_moments(node.args[1], moments))  # type: ignore[arg-type]


def _replace(match: Match, ending: list[Link]) -> None:
    """Turn the chain's last node into the fused call, and erase the others."""
    last: Any
    *interior, last = match.nodes
    last.op, last.target, last.args, last.kwargs = (
        "call_function",
        run_fused,
        (match.input, (*match.chain, *ending)),
        {},
    )
    for node in reversed(interior):
        last.graph.erase_node(node)


def links_of(node: Any) -> dict[str, Any]:
    """The values of each op of a lowered chain. For any other node there are none."""
    return dict(node.args[1]) if node.target in (run_fused, run_stage) else {}


def has_fixed_settings(node: fx.Node) -> bool:
    """Whether the graph computes only the tensors of this lowered chain."""
    computed = list[fx.Node]()
    for op, values in links_of(node).items():
        fx.map_arg([values[name] for name in values if name not in OPS[op].tensors], computed.append)
    return not computed


def poolings(graph: fx.Graph) -> Iterator[fx.Node]:
    """The max poolings that return no indices, with the arguments that ours takes."""
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.max_pool2d):
        kwargs = dict(node.kwargs)
        if kwargs.pop("return_indices", False) is False and len(node.args) < 7:
            node.kwargs = kwargs
            yield node


def _sheltered(x: Any, op: str) -> Any:
    if not torch.is_grad_enabled() or not runs_eagerly(x, x):
        return x
    is_kept = {
        "Linear": is_channels_last(x),
        "instance": x.is_contiguous(),
        "group": not widens(x) and (x.is_contiguous() or (x.is_cpu and is_readable(x, True) and x.dim() > 3)),
    }
    return x if is_kept.get(op) else x.clone()


def _shelter_input(node: fx.Node, link: Link) -> None:
    """Stock's backward reads a padded, upsampled or gathered copy, so a program may overwrite the input."""
    op = link[1].get("written") or link[0]
    if op in ("Pad", "Upsample", "Linear", "instance", "group"):
        with node.graph.inserting_before(node):
            (copy := node.graph.call_function(_sheltered, (node.args[0], op))).meta["pure"] = True
        node.update_arg(0, copy)


def further_result(node: fx.Node, index: int) -> fx.Node:
    """Have a lowered chain give all the results of `run_stage`, and return a node for that one."""
    with node.graph.inserting_before(node.next):
        if node.target is not run_stage:
            first = node.graph.call_function(operator.getitem, (node, 0))
            node.replace_all_uses_with(first, lambda user: user is not first)
            node.target = run_stage
        return node.graph.call_function(operator.getitem, (node, index))
