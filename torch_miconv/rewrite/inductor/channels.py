"""Where the compiler differentiates a graph, `cat`, `chunk` and `split` of our results stay channels-last.

The pieces of a split, and the gradients of a `cat`'s parts, are then slices that our kernels read in place.
placing.py has the parts written in place too.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_miconv.chain import carrying
from torch_miconv.chain.joining import are_joinable, concatenated, empty, fill_slices
from torch_miconv.chain.op import spellings
from torch_miconv.conv import operators
from torch_miconv.problem.layout import dense_strides
from torch_miconv.rewrite.graph.buffers import nest
from torch_miconv.rewrite.graph.effects import may_mutate
from torch_miconv.rewrite.graph.joints import leaves_of, writer_of
from torch_miconv.rewrite.graph.lowering import links_of
from torch_miconv.rewrite.graph.privacy import CATS, cat_arguments
from torch_miconv.support import torch_state

_SPLITS = {each: name for name in ("chunk", "split") for each in spellings(name)}


def keep_channels_last(graph: fx.Graph) -> None:
    """In Dynamo's graph, once lowered."""
    ours, pieces, cats = set(filter(writer_of, graph.nodes)), set[fx.Node](), list[fx.Node]()
    node: Any
    for node in graph.nodes:
        if node.target in _SPLITS and _splits_channels(node, ours):
            node.args, node.kwargs = (_SPLITS[node.target], *node.args[:2], 1), {}
            node.op, node.target = "call_function", carrying.sliced
            node.meta["pure"] = True
            pieces.update(node.users)
            ours.update(node.users)
        elif node.target in (*CATS, concatenated):
            parts, dim = cat_arguments(*node.args, **node.kwargs)
            if isinstance(parts, tuple | list) and dim == 1 and not ours.isdisjoint(parts):
                node.target, node.args, node.kwargs = _joined, (leaves_of(tuple(parts), pieces, 1),), {}
                node.meta["pure"] = True
                cats.append(node)
                ours.add(node)
    nest(cats)
    for node in graph.nodes:
        if node.target is carrying.sliced:
            node.target = _split


def _splits_channels(node: Any, ours: set[fx.Node]) -> bool:
    """Our kernels will bypass its input, so nothing may have put a hook on that."""
    if len(node.args) < 2 or (*node.args[2:], *node.kwargs.values()) != (1,) or node.args[0] not in ours:
        return False
    return not any(may_mutate(user) and not links_of(user) for user in node.args[0].users)


def _split(method: str, x: Tensor, *settings: Any) -> Sequence[Tensor]:
    pieces = getattr(x, method)(*settings)
    widths = [piece.shape[1] for piece in pieces]
    if operators.prefers_channels_last(x) and all(type(width) is int for width in widths):
        whole = operators.as_channels_last(x)
        for piece, end, width in zip(pieces, itertools.accumulate(widths), widths, strict=True):
            operators.note_source(piece, whole[:, end - width : end])
    return pieces


def _joined(parts: Sequence[Tensor]) -> Tensor:
    stock = torch.cat(list(parts), 1)
    if not (operators.prefers_channels_last(stock) and operators.takes(*parts)):
        return stock
    sizes, strides = (tuple(map(torch_state.hint, each)) for each in (stock.shape, stock.stride()))
    alike = all(
        (part.dim(), part.dtype, type(part.shape[1])) == (stock.dim(), stock.dtype, int) and part.shape[1]
        for part in parts
    )
    if not alike or 0 in sizes or strides not in (dense_strides(sizes), dense_strides(sizes, True)):
        return stock
    sources = list(map(operators.as_channels_last, parts))
    if not any(map(operators.is_made_here, sources)):
        return stock
    result = operators.made_here(CAT(sources))
    return operators.as_channels_first(result) if strides == dense_strides(sizes) else result


def _shape(parts: list[Tensor]) -> tuple[int, ...]:
    return (parts[0].shape[0], sum(part.shape[1] for part in parts), *parts[0].shape[2:])


def _real(parts: list[Tensor]) -> Tensor:
    if not (parts and are_joinable(parts, 1)):
        raise RuntimeError("miconv::_cat takes images that differ only in their channels")
    return fill_slices(empty(parts[0], _shape(parts)), parts, 1)


def _fake(parts: list[Tensor]) -> Tensor:
    return parts[0].new_empty_strided(shape := _shape(parts), dense_strides(shape, True))


def _remember(ctx: Any, inputs: tuple[list[Tensor]], output: Tensor) -> None:
    ctx.bounds = list(itertools.accumulate((part.shape[1] for part in inputs[0]), initial=0))


def _backward(ctx: Any, gradient: Tensor) -> list[Tensor]:
    gradient = operators.in_format_of(True, gradient)
    return [gradient[:, start:stop] for start, stop in itertools.pairwise(ctx.bounds)]


CAT = operators.define_kernel("_cat", "(Tensor[] parts) -> Tensor", _real, _fake)
torch.library.register_autograd(CAT, _backward, setup_context=_remember, lib=operators.library)
