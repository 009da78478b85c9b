"""`cat` along the channels without copies: the parts' producers write into slices of one buffer.

One buffer serves every `cat` whose parts are a run of its own, as the growing ones of a dense block are.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from torch_miconv.chain import carrying
from torch_miconv.chain.op import spellings
from torch_miconv.native.launch_graph import allocated, viewed
from torch_miconv.passes.copying import copy_into
from torch_miconv.problem.layout import Sizes
from torch_miconv.rewrite.graph.lowering import run_fused

Parts = tuple[Any, ...]


def _is_cat(node: Any) -> bool:
    return getattr(node, "target", None) is carrying.concatenated and node.args[1] == 1


def _split_arguments(
    function: Any, x: Any, pieces: Any = None, dim: Any = 0, **others: Any
) -> tuple[Any, int]:
    """What a split along the channels takes, and how many pieces it gives at most, or else zero."""
    count = (
        pieces if function in spellings("chunk") else len(pieces) if isinstance(pieces, tuple | list) else 0
    )
    return x, count if dim == 1 and type(count) is int else 0


def _leaves(parts: Parts, members: set[fx.Node]) -> Parts:
    """With a `cat` as its own parts, and all pieces of a split in their order as the whole."""
    found: list[Any] = []
    for part in parts:
        found += _leaves(part.args[0], members) if part in members and _is_cat(part) else [part]
        if (
            part in members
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
        members, cats = set(nodes), list(filter(_is_cat, nodes))
        self.buffers: list[Parts] = []
        self.runs: dict[fx.Node, tuple[int, int]] = {}  # each cat's buffer, and its first part there
        self.places: dict[fx.Node, tuple[int, int]] = {}  # likewise, for a chain that writes into one
        leaves = {cat: _leaves(cat.args[0], members) for cat in cats}  # type: ignore[arg-type]
        for cat in sorted(cats, key=lambda cat: len(leaves[cat]), reverse=True):
            cat.update_arg(0, parts := leaves[cat])
            starts = ((index, at) for index, held in enumerate(self.buffers) for at in range(len(held)))
            self.runs[cat] = next(
                ((index, at) for index, at in starts if self.buffers[index][at : at + len(parts)] == parts),
                (len(self.buffers), 0),
            )
            self.buffers += [parts] * (self.runs[cat][0] == len(self.buffers))
        for index, parts in enumerate(self.buffers):
            for at, part in enumerate(parts):
                if part in members and part.target is run_fused:
                    self.places.setdefault(part, (index, at))


class Joining:
    """The buffers during one recorded run, in which `values` are the nodes' that are alive."""

    def __init__(self, joints: Joints, values: dict[fx.Node, Any], arguments: dict[fx.Node, Any]) -> None:
        self._joints, self._alive, self._arguments = joints, values, arguments
        self._rooms: dict[int, tuple[Tensor, list[int]]] = {}  # with the channel at which each part starts
        self._filled: set[tuple[int, int]] = set()
        self._widths: dict[fx.Node, int] = {}
        self._pieces: dict[tuple[int, int], Tensor] = {}

    def note(self, node: fx.Node) -> None:
        """Call it for each value that has been computed."""
        if isinstance(value := self._alive[node], Tensor) and value.dim() > 1:
            self._widths[node] = value.shape[1]
        if (place := self._joints.places.get(node)) is not None and self._pieces.get(place) is value:
            self._filled.add(place)

    def placer(self, node: fx.Node) -> Callable[[Sizes, Tensor], Tensor | None] | None:
        place = self._joints.places.get(node)
        return None if place is None else functools.partial(self._place, *place)

    def join(self, cat: fx.Node, parts: Parts) -> Tensor:
        index, first = self._joints.runs[cat]
        places = [(index, at) for at in range(first, first + len(parts))]
        if not carrying.are_joinable(parts, 1):
            return carrying.concatenated(parts, 1)
        slices = [self._place(*place, part.shape, part) for place, part in zip(places, parts, strict=True)]
        if any(each is None for each in slices):
            return carrying.concatenated(parts, 1)
        for place, part in zip(places, parts, strict=True):
            if place not in self._filled:
                copy_into(self._pieces[place], part)
        self._filled.update(places)
        buffer, starts = self._rooms[index]
        return carrying.mark_joined(
            viewed(buffer, buffer[:, starts[first] : starts[first + len(parts)]]), parts
        )

    def _place(self, index: int, at: int, shape: Sizes, like: Tensor) -> Tensor | None:
        if index not in self._rooms:
            widths: list[Any] = list(map(self._width, self._joints.buffers[index]))
            if not all(widths) or len(shape) < 3:
                return None
            starts = [sum(widths[:count]) for count in range(len(widths) + 1)]
            self._rooms[index] = allocated(like, (shape[0], starts[-1], *shape[2:]), True), starts
        buffer, starts = self._rooms[index]
        if (index, at) not in self._pieces:
            self._pieces[index, at] = viewed(buffer, buffer[:, starts[at] : starts[at + 1]])
        found = self._pieces[index, at]
        return found if (found.shape, found.dtype, found.device) == (shape, like.dtype, like.device) else None

    def _width(self, node: Any) -> int | None:
        """The channels of a value, or those that it will have unless a broadcast widens it."""
        if node in self._widths or node not in self._arguments:
            return self._widths.get(node)
        target, args, _ = self._arguments[node]
        if target is carrying.concatenated and args[1] == 1:
            widths: list[Any] = list(map(self._width, args[0]))
            return sum(widths) if all(widths) else None
        if target is not run_fused:
            return None
        if (
            conv := next((dict(args[1])[op] for op in ("Conv", "Linear") if op in dict(args[1])), None)
        ) is None:
            return self._width(args[0])
        shape: Sizes = getattr(self._alive.get(conv["weight"]), "shape", ())
        if len(shape) < 2:
            return None
        return shape[0] if conv.get("output_padding") is None else shape[1] * conv["groups"]
