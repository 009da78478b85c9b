"""In a stretch, `cat` along the channels or time without copies: producers write into slices of one buffer.

One buffer serves every `cat` whose parts are a run of its own, as the growing ones of a dense block are.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from torch_miconv.chain import carrying
from torch_miconv.chain.autograd import run_stage
from torch_miconv.chain.joining import Place, are_joinable, concatenated, concatenated_in, fill, mark_joined
from torch_miconv.chain.op import spellings
from torch_miconv.native.launch_graph import allocated, viewed
from torch_miconv.problem.layout import Sizes
from torch_miconv.rewrite.graph.effects import example_of
from torch_miconv.rewrite.graph.lowering import run_fused

Parts = tuple[Any, ...]
RESAMPLERS = (carrying.upsampled, carrying.pooled)  # they take a `place`


def channels_of(node: Any, shape_of: Callable[[Any], Sizes], call_of: Callable[[Any], Any]) -> int | None:
    """Those of a value, or those that it will have unless a broadcast widens it.

    `shape_of` gives () for a shape that is not known, and `call_of` a target and its arguments, or None.
    """
    if len(shape := shape_of(node)) > 1:
        return shape[1] if type(shape[1]) is int else None
    if (call := call_of(node)) is None:
        return None
    target, args, *_ = call
    if target is concatenated and args[1] == 1:
        widths: list[Any] = [channels_of(part, shape_of, call_of) for part in args[0]]
        return sum(widths) if all(widths) else None
    if target is concatenated_in:
        return args[2][-1] - args[2][0]
    if target is operator.getitem and args[1] == 0 and (call_of(args[0]) or (None,))[0] is run_stage:
        target, args, *_ = call_of(args[0])
    if target not in (run_fused, run_stage, *RESAMPLERS):
        return None
    links = {} if target in RESAMPLERS else dict(args[1])
    if (conv := links.get("Conv") or links.get("Linear")) is None:
        return channels_of(args[0], shape_of, call_of)
    if len(shape := shape_of(conv["weight"])) < 2:
        return None
    width = shape[0] if conv.get("output_padding") is None else shape[1] * conv["groups"]
    return width if type(width) is int else None


def width_of(node: Any) -> int | None:
    """As `channels_of`, from what the graph knows before it runs."""
    return channels_of(
        node,
        lambda each: getattr(example_of(each), "shape", ()),
        lambda each: (each.target, each.args) if isinstance(each, fx.Node) else None,
    )


def writer_of(part: Any) -> Any:
    """The call of ours that gives a value, and could write it into a slice. None if there is none."""
    target = getattr(part, "target", None)
    if (
        target is operator.getitem
        and part.args[1] == 0
        and getattr(part.args[0], "target", None) is run_stage
    ):
        return part.args[0]
    return part if target in (run_fused, *RESAMPLERS) else None


def _is_cat(node: Any, *dims: int) -> bool:
    return getattr(node, "target", None) is concatenated and node.args[1] in dims


def _split_arguments(
    function: Any, x: Any, pieces: Any = None, dim: Any = 0, **others: Any
) -> tuple[Any, int]:
    """What a split along the channels takes, and how many pieces it gives at most, or else zero."""
    count = (
        pieces if function in spellings("chunk") else len(pieces) if isinstance(pieces, tuple | list) else 0
    )
    return x, count if dim == 1 and type(count) is int else 0


def leaves_of(parts: Parts, members: set[fx.Node], dim: int) -> Parts:
    """With a `cat` as its own parts, and all pieces of a split in their order as the whole."""
    found: list[Any] = []
    for part in parts:
        found += leaves_of(part.args[0], members, dim) if part in members and _is_cat(part, dim) else [part]
        if (
            part in members
            and dim == 1
            and part.target is operator.getitem
            and (split := part.args[0]).target is carrying.sliced
        ):
            whole, count = _split_arguments(*split.args, **split.kwargs)
            if count and [getattr(each, "args", None) for each in found[-count:]] == [
                (split, at) for at in range(count)
            ]:
                found[-count:] = [whole]
    return tuple(found)


class Joints:
    """The buffers of a stretch. Making this rewrites each `cat` in terms of its leaves."""

    def __init__(self, nodes: list[fx.Node]) -> None:
        members, cats = set(nodes), list[Any](node for node in nodes if _is_cat(node, 1, 2))
        self.buffers: list[tuple[int, Parts]] = []  # each with its axis
        self.runs: dict[fx.Node, tuple[int, int]] = {}  # each cat's buffer, and its first part there
        self.places: dict[fx.Node, tuple[int, int]] = {}  # likewise, for a call that writes into one
        leaves = {cat: leaves_of(cat.args[0], members, cat.args[1]) for cat in cats}
        for cat in sorted(cats, key=lambda cat: len(leaves[cat]), reverse=True):
            cat.update_arg(0, parts := leaves[cat])
            starts = (
                (index, at)
                for index, (dim, held) in enumerate(self.buffers)
                for at in range(len(held))
                if dim == cat.args[1] and held[at : at + len(parts)] == parts
            )
            self.runs[cat] = next(starts, (len(self.buffers), 0))
            self.buffers += [(cat.args[1], parts)] * (self.runs[cat][0] == len(self.buffers))
        self.widths = {part: width_of(part) for _, parts in self.buffers for part in parts}
        for index, (_, parts) in enumerate(self.buffers):
            for at, part in enumerate(parts):
                if (writer := writer_of(part)) in members:
                    self.places.setdefault(writer, (index, at))


class Joining:
    """The buffers during one recorded run, in which `values` are the nodes' that are alive."""

    def __init__(self, joints: Joints, values: dict[fx.Node, Any], arguments: dict[fx.Node, Any]) -> None:
        self._joints, self._alive, self._arguments = joints, values, arguments
        self._rooms: dict[int, tuple[Tensor, list[int]]] = {}  # with the index at which each part starts
        self._filled: set[tuple[int, int]] = set()
        self._shapes: dict[fx.Node, Sizes] = {}
        self._pieces: dict[tuple[int, int], Tensor] = {}

    def note(self, node: fx.Node) -> None:
        """Call it for each value that has been computed."""
        if isinstance(value := self._alive[node], Tensor):
            self._shapes[node] = value.shape

    def placer(self, node: fx.Node) -> Place | None:
        place = self._joints.places.get(node)
        return None if place is None else functools.partial(self._place, *place)

    def join(self, cat: fx.Node, parts: Parts) -> Tensor:
        index, first = self._joints.runs[cat]
        dim, places = self._joints.buffers[index][0], [(index, first + at) for at in range(len(parts))]
        if not are_joinable(parts, dim):
            return concatenated(parts, dim)
        slices = [self._place(*place, part.shape, part) for place, part in zip(places, parts, strict=True)]
        if any(each is None for each in slices):
            return concatenated(parts, dim)
        for place, part in zip(places, parts, strict=True):
            if place not in self._filled:
                fill(self._pieces[place], part)
        self._filled.update(places)
        return mark_joined(self._slice(index, first, len(parts)), parts)

    def _slice(self, index: int, first: int, count: int) -> Tensor:
        (buffer, starts), dim = self._rooms[index], self._joints.buffers[index][0]
        piece = buffer.narrow(dim, starts[first], starts[first + count] - starts[first])
        return viewed(buffer, piece, any_size=dim == 1)

    def _place(self, index: int, at: int, shape: Sizes, like: Tensor) -> Tensor | None:
        if index not in self._rooms:
            dim, parts = self._joints.buffers[index]
            if len(shape) < 3:
                return None
            sizes: list[Any] = [shape[dim] if part is parts[at] else self._size(part, dim) for part in parts]
            if not all(sizes):
                return None
            starts = [sum(sizes[:count]) for count in range(len(sizes) + 1)]
            self._rooms[index] = allocated(like, (*shape[:dim], starts[-1], *shape[dim + 1 :]), True), starts
        if (index, at) not in self._pieces:
            self._pieces[index, at] = self._slice(index, at, 1)
        found = self._pieces[index, at]
        return found if (found.shape, found.dtype, found.device) == (shape, like.dtype, like.device) else None

    def _size(self, node: fx.Node, dim: int) -> int | None:
        if dim == 1:
            found = channels_of(node, lambda each: self._shapes.get(each, ()), self._arguments.get)
            return found or self._joints.widths[node]
        return shape[dim] if len(shape := self._shapes.get(node, ())) > dim else None
