"""Which results only our own calls can see. Those may lie channels-last, whatever the model's format is.

Ops that do not care for the format pass that freedom back to their inputs, and are wrapped so that they carry
the mark of chain/moved.py forward.
"""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from torch_miconv.chain import carrying
from torch_miconv.chain.frames import regrouped
from torch_miconv.chain.joining import concatenated
from torch_miconv.chain.moved import Use
from torch_miconv.chain.op import spellings
from torch_miconv.chain.ops import READERS
from torch_miconv.chain.ops.upsample import upsample
from torch_miconv.chain.pooling import max_pool2d
from torch_miconv.rewrite.graph.effects import may_mutate

Readings = Mapping[
    fx.Node, Mapping[fx.Node, Use]
]  # for each node of a chain, the values whose format is free

CATS = (torch.cat, torch.concat, torch.concatenate)
_SPLITS = (*spellings("chunk"), *spellings("split"))
_POOLS = [getattr(F, f"{kind}_pool{axes}d") for kind in ("max", "avg") for axes in (1, 2, 3)]
_RESAMPLERS = (F.interpolate, F.pad, *_POOLS)
CASTS = ("to", "float", "half", "bfloat16", "clone")
_METHODS = {
    each: name for name in carrying.UNARY for each in (*spellings(name), getattr(operator, name, name))
}
_ADAPTIVE_RANKS = {F.adaptive_avg_pool1d: 3, F.adaptive_avg_pool2d: 4, F.adaptive_avg_pool3d: 5}
_QUERIES = {"shape": Use.CONVOLVED, "ndim": Use.CONVOLVED, "device": Use.CONVOLVED, "dtype": Use.UNSEEN}


def cat_arguments(tensors: Any, dim: Any = 0, *, axis: Any = None, out: Any = None) -> tuple[Any, Any]:
    return None if out else tensors, dim if axis is None else axis


def _mean_arguments(input: Any, dim: Any = None, keepdim: Any = False, **others: Any) -> tuple[Any, bool]:
    return dim, keepdim is True and not others


def _is_slicing(index: Any) -> bool:
    return all(
        type(each) is slice or each is ... for each in (index if isinstance(index, tuple) else (index,))
    )


def _wrapper_of(node: fx.Node) -> Callable[..., Any] | None:
    """That of chain/carrying.py which takes the node's call, or `getitem` for an item of a split."""
    target, first = node.target, node.args[0] if node.args else None
    if node.op not in ("call_function", "call_method") or {"out", "memory_format", "return_indices"} & {
        name for name, value in node.kwargs.items() if value is not False
    }:
        return None
    if target in CATS:
        parts, dim = cat_arguments(*node.args, **node.kwargs)
        return concatenated if isinstance(parts, tuple | list) and parts and type(dim) is int else None
    if not isinstance(first, fx.Node) or any(each is True for each in node.args[6:]):  # a pooling's indices
        return None
    if target is operator.getitem:
        if first.target in _SPLITS:
            return operator.getitem if type(node.args[1]) is int else None
        return carrying.sliced if _is_slicing(node.args[1]) else None
    if target in _ADAPTIVE_RANKS or target in (*spellings("mean"), "repeat"):
        return carrying.reduced
    if target in _METHODS:
        return carrying.carried if node.all_input_nodes == [first] and first not in node.args[1:] else None
    if target is regrouped:
        return regrouped
    if target in (upsample, F.interpolate) and READERS[target](*node.args, **node.kwargs):
        return carrying.upsampled
    if target == "contiguous":
        return carrying.contiguous
    is_cast = target in CASTS and all(
        isinstance(each, torch.dtype) for each in (*node.args[1:], *node.kwargs.values())
    )
    return (
        carrying.sliced
        if target in _SPLITS
        else carrying.carried
        if is_cast or target in _RESAMPLERS
        else None
    )


def is_carrier(node: Any) -> bool:
    return isinstance(node, fx.Node) and _wrapper_of(node) not in (None, carrying.reduced)


def _sources(node: fx.Node) -> list[Any]:
    """Of a node that has a wrapper: the values whose format it takes."""
    return list(cat_arguments(*node.args, **node.kwargs)[0]) if node.target in CATS else [node.args[0]]


def _mean_rank(node: fx.Node) -> int | None:
    """The rank at which a call is the mean over all pixels, with the axes kept."""
    if node.target in _ADAPTIVE_RANKS:
        (size,) = (*node.args[1:], *node.kwargs.values())
        is_one = size == 1 or (isinstance(size, tuple | list) and all(each == 1 for each in size))
        return _ADAPTIVE_RANKS[node.target] if is_one else None
    if node.target == "repeat":
        return None
    axes, kept = _mean_arguments(*node.args, **node.kwargs)
    axes = list(axes) if isinstance(axes, tuple | list) else [axes]
    if not kept or not axes or any(type(axis) is not int for axis in axes):
        return None
    rank = len(axes) + 2
    return (
        rank
        if rank <= 5 and sorted(axis + rank * (axis < 0) for axis in axes) == list(range(2, rank))
        else None
    )


class Privacy:
    """`uses` has a level for each of our results. `hidden` are those whose memory nothing foreign sees."""

    def __init__(self, graph: fx.Graph, readings: Readings, results: set[fx.Node], carries: bool) -> None:
        nodes = [node for node in graph.nodes if node not in readings]
        wrappers = {node: wrapper for node in nodes if carries and (wrapper := _wrapper_of(node))}
        # Autocast may be switched wherever this count grows.
        changes = itertools.accumulate(int(node not in readings and may_mutate(node)) for node in graph.nodes)
        eras = dict(zip(graph.nodes, changes, strict=True))
        self.uses: dict[fx.Node, Use] = {}
        for node in reversed(graph.nodes):
            if node in results or node in wrappers:
                levels = [self._use(node, user, readings, wrappers.get(user)) for user in node.users]
                levels += [Use.UNSEEN for user in node.users if eras[user] != eras[node]]
                self.uses[node] = min(levels, default=Use.SEEN)
        self.hidden: set[fx.Node] = set()
        self.wrappers: dict[fx.Node, Callable[..., Any]] = {}
        for node in reversed(self.uses):
            if node in wrappers and self.hidden.intersection(
                each for each in _sources(node) if isinstance(each, fx.Node)
            ):
                self.wrappers[node] = wrappers[node]
            if self.uses[node] and (node in results or node in self.wrappers):
                self.hidden.add(node)

    def _use(self, value: fx.Node, user: fx.Node, readings: Readings, wrapper: Any) -> Use:
        if user in readings:
            return readings[user].get(value, Use.SEEN)
        if user.target is getattr:
            return _QUERIES.get(user.args[1], Use.SEEN)  # type: ignore[arg-type]
        if user.op == "call_method" and user.target in ("size", "dim", "numel"):
            return Use.CONVOLVED
        if wrapper is None or not any(value is each for each in _sources(user)):
            return Use.SEEN
        if wrapper is carrying.reduced:
            return Use.UNSEEN
        if user.target in _METHODS:
            return min(self.uses[user], Use.UNSEEN)
        return max(self.uses[user], Use.UNSEEN) if user.target == "clone" else self.uses[user]

    def wrap(self) -> None:
        node: Any
        for node, wrapper in self.wrappers.items():
            if wrapper is concatenated:
                parts, dim = cat_arguments(*node.args, **node.kwargs)
                node.args, node.kwargs = (tuple(parts), dim), {}
            elif wrapper is carrying.reduced and (rank := _mean_rank(node)):
                wrapper, node.args = carrying.pixel_mean, (rank, node.target, *node.args)
            elif wrapper is carrying.upsampled:
                found: Any = READERS[node.target](*node.args, **node.kwargs)
                node.args, node.kwargs = (found.input, found.link[1]), {}
            elif node.target is max_pool2d:
                wrapper = carrying.pooled
            elif node.target == "clone" and not self.uses[node]:
                wrapper = carrying.cloned
            elif wrapper not in (carrying.contiguous, regrouped, operator.getitem):
                node.args = (_METHODS.get(node.target, node.target), *node.args)
            node.op, node.target, node.meta["pure"] = "call_function", wrapper, True


def unwrap(graph: fx.Graph) -> None:
    """Undo the wrappers that take a function. No mark outlives a compiler, and fx cannot print those."""
    node: Any
    for node in graph.nodes:
        if node.target in (carrying.carried, carrying.sliced, carrying.reduced, carrying.pixel_mean):
            node.target, *args = node.args[node.target is carrying.pixel_mean :]
            node.op, node.args = "call_method" if type(node.target) is str else "call_function", tuple(args)
