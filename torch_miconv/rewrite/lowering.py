"""Replacing each chain of a graph by one call of the fused kernels."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torch_miconv.checks import autocast_dtype
from torch_miconv.fused.chain import Chain, ConvSettings, Running, Tensors
from torch_miconv.fused.function import Result, run_chain, run_forking_chain, run_in_parts
from torch_miconv.layout import is_dense
from torch_miconv.passes import is_channels_last
from torch_miconv.problem import result_is_channels_last
from torch_miconv.rewrite.guards import is_constant
from torch_miconv.rewrite.matcher import Match, may_mutate


class Block(NamedTuple):
    """What is fixed about a chain."""

    conv: ConvSettings | None
    chain: Chain
    ranks: tuple[int, ...] | None  # of the inputs that the norm accepts
    residual_first: bool  # the model wrote `residual + ...`
    adds_in_place: bool
    tell_apart: Callable[[], None] | None  # hears of a call whose add ran by itself


def run_fused(block: Block, tensors: Tensors, running: Running | None) -> Tensor:
    return run_measuring(block, tensors, running)[0]


def run_measuring(block: Block, tensors: Tensors, running: Running | None) -> Result:
    conv, chain, ranks, residual_first, in_place, tell_apart = block
    x, residual = tensors.x, tensors.residual
    if ranks and x.dim() not in ranks:
        raise _wrong_rank(x, ranks)
    if chain.add is None:
        return run_chain(conv, chain, tensors, running)
    if not isinstance(residual, Tensor):
        residual = torch.scalar_tensor(residual, dtype=torch.float64)  # type: ignore[arg-type]
        return run_chain(conv, chain, tensors._replace(residual=residual), running, None, tell_apart)
    if residual_first and not _laid_out_as_result(residual, tensors):
        if tell_apart is not None:
            tell_apart()
        y, statistics = run_in_parts(conv, chain, tensors, running, residual_first=True)
    else:
        y, statistics = run_chain(conv, chain, tensors, running, None, tell_apart)
    if in_place:  # the sum has its first operand's dtype
        dtype = residual.dtype if residual_first else autocast_dtype(x) if conv else x.dtype
        y = y if y.dtype is dtype else y.to(dtype)
    return y, statistics


def _laid_out_as_result(residual: Tensor, tensors: Tensors) -> bool:
    """A sum takes the strides of its first operand."""
    x, weight = tensors[:2]
    last = (
        is_channels_last(x)
        if weight is None
        else result_is_channels_last(x.shape, x.stride(), x.dtype, x.device, weight.shape, weight.stride())
    )
    ambiguous = last and residual.shape[1:2] == (1,)
    return residual.dim() == x.dim() and not ambiguous and is_dense(residual.shape, residual.stride(), last)


def _run_forking(block: Block, tensors: Tensors, running: Running | None) -> tuple[Tensor, Tensor]:
    if block.ranks and tensors.x.dim() not in block.ranks:
        raise _wrong_rank(tensors.x, block.ranks)
    return run_forking_chain(block.conv, block.chain, tensors, running)


def _wrong_rank(x: Tensor, ranks: tuple[int, ...]) -> ValueError:
    return ValueError(f"expected {' or '.join(f'{rank}D' for rank in ranks)} input (got {x.dim()}D input)")


def lower(match: Match, tell_apart: Callable[[], None] | None = None) -> None:
    """Turn the chain's last node into the fused call, and erase the others."""
    conv, norm, add = match.conv, match.norm, match.add
    head = conv or norm
    assert head is not None
    tensors = Tensors(head.input, residual=match.residual)
    if conv:
        tensors = tensors._replace(weight=conv.weight, bias=conv.bias)
    kind = None
    running = None
    if norm:
        kind = "training" if norm.training else "inference"
        tensors = tensors._replace(scale=norm.weight, shift=norm.bias)
        if not norm.training:
            tensors = tensors._replace(mean=norm.running_mean, variance=norm.running_var)
        elif norm.running_mean is not None:
            running = Running(norm.running_mean, norm.running_var, norm.batches, norm.momentum)
    activation = match.activation.nonlinearity if match.activation else None
    place = add and ("after" if match.add_after else "before")
    block = Block(
        conv.settings if conv else None,
        Chain.of(kind, place, activation, norm.eps if norm else 0.0),
        match.ranks,
        match.residual_first,
        add is not None and add.in_place,
        tell_apart,
    )
    last: Any
    *interior, last = match.nodes
    last.op, last.target, last.args, last.kwargs = (
        "call_function",
        run_fused,
        (block, tensors, running),
        {},
    )
    for node in reversed(interior):
        last.graph.erase_node(node)


def is_static_inference(node: Any) -> bool:
    """Whether it is a convolution's chain that changes nothing, and whose settings are constants."""
    if node.target is not run_fused:
        return False
    conv, chain = node.args[0][:2]
    return conv is not None and chain.norm != "training" and is_constant((*conv, *chain.scalars))


def weight_of(node: Any) -> fx.Node | None:
    return node.args[1].weight


def poolings(graph: fx.Graph) -> Iterator[fx.Node]:
    """The max poolings that return no indices, with the arguments that ours takes."""
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.max_pool2d):
        kwargs = dict(node.kwargs)
        if kwargs.pop("return_indices", False) is False and len(node.args) < 7:
            node.kwargs = kwargs
            yield node


def fork(node: fx.Node) -> None:
    """Where a lowered chain opens a residual branch, have the chain that closes it read x through this one.

    The two gradients of x then meet in a convolution's epilogue, and not in an addition of their own.
    """
    block: Any
    tensors: Any
    block, tensors = node.args[:2]
    x, end = tensors.x, max(tensors.x.users)
    if block.conv is None or block.chain.add or end is node or end.target is not run_fused:
        return
    branch, each = {node}, node
    while each is not end:
        each = each.next
        if each.target not in (run_fused, _run_forking) and may_mutate(each):
            return
        if not branch.isdisjoint(each.all_input_nodes):
            branch.add(each)
    if end not in branch:  # a backward pass from `end` would free what this chain saved for another
        return
    end.replace_input_with(x, second_result(node, _run_forking))


def second_result(node: fx.Node, target: Callable[..., tuple[Any, Any]]) -> fx.Node:
    """Have the node call `target`, which returns the node's result and one more."""
    with node.graph.inserting_before(node.next):
        first, second = (node.graph.call_function(operator.getitem, (node, index)) for index in (0, 1))
    node.replace_all_uses_with(first, lambda user: user is not first and user is not second)
    node.target = target
    return second
