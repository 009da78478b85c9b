"""Recorded launches as the fewest native calls. Tensors that only they see share a block of scratch."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.native import extension
from torch_miconv.native.program import FIRST_OUTPUT_SLOT, WORKSPACE_SLOT, NativeLaunch, padded_bytes
from torch_miconv.problem.layout import Sizes
from torch_miconv.support import torch_state


class Recorded(NamedTuple):
    """Tensors are numbered: those that the function is given, and then the others as they appear."""

    launch: Any
    inputs: list[int]
    outputs: list[int]
    scalars: tuple[float, ...]
    reusable: int | None


class Viewing(NamedTuple):
    """Stands among the launches for a view of its input."""

    sizes: Sizes
    strides: Sizes
    offset: int  # in elements, from the input's first
    itemsize: int

    def __call__(self, inputs: Sequence[Tensor], scalars: object = ()) -> list[Tensor]:
        return [inputs[0].as_strided(self.sizes, self.strides, inputs[0].storage_offset() + self.offset)]


class _Place(NamedTuple):
    """Where a tensor lies, among those of one run."""

    holder: int
    start: int = 0  # in bytes
    view: Viewing | None = None  # from there, unless the tensor is all of the holder
    dtype: torch.dtype | None = None  # if the holder is the scratch

    @property
    def offset_bytes(self) -> int:
        return self.start + (self.view.offset * self.view.itemsize if self.view else 0)

    def tensor(self, holders: list[Any]) -> Tensor:
        whole = (
            holders[self.holder]
            if self.dtype is None
            else holders[self.holder][self.start :].view(self.dtype)
        )
        return self.view((whole,))[0] if self.view else whole


class _Foreign(NamedTuple):
    """A launch that Python must make."""

    recorded: Recorded
    inputs: list[_Place]
    outputs: list[int]  # their holders


def _first_gap(taken: Iterable[range], size: int) -> range:
    start = 0
    for piece in sorted(taken, key=lambda piece: piece.start):
        if piece.start - start >= size:
            break
        start = max(start, piece.stop)
    return range(start, start + size)


class Schedule:
    """A run's holders are the tensors `known` beforehand, the scratch, and then those that it makes."""

    def __init__(
        self, launches: list[Recorded], known: Sequence[int], results: list[int], alignments: list[bool]
    ) -> None:
        self.scratch_bytes, self._alignments, self._scratch = 0, alignments, len(known)
        self._places = {number: _Place(index) for index, number in enumerate(known)}
        self._layouts: list[
            Any
        ] = []  # of the holders after the scratch. None is for a foreign launch's output.
        self._steps: list[tuple[Any, list[int]]] = []  # each with the holders that it is the last to need
        owners: dict[int, int] = {}  # of the views' memory
        for launch, inputs, outputs, *_ in launches:
            if isinstance(launch, Viewing):
                owners[outputs[0]] = owners.get(inputs[0], inputs[0])
        returned = {owners.get(number, number) for number in results}
        last_read = {owners.get(number, number): each for each in launches for number in each.inputs}
        live: dict[int, range] = {}
        for each in launches:
            read = [owners.get(number, number) for number in each.inputs]
            if isinstance(each.launch, Viewing):
                place = self._places[each.inputs[0]]
                offset = each.launch.offset + (place.view.offset if place.view else 0)
                self._places[each.outputs[0]] = place._replace(view=each.launch._replace(offset=offset))
            elif isinstance(each.launch, NativeLaunch):
                ends = (
                    each.reusable in live
                    and last_read[each.reusable] is each
                    and read.count(each.reusable) == 1
                )
                self._add_native(each, live, returned, ends)
            else:
                self._add_foreign(each)
            ended = [number for number in (*read, *each.outputs) if last_read.get(number, each) is each]
            for number in set(ended).difference(returned, known, owners):
                if live.pop(number, None) is None and self._places[number].holder != self._scratch:
                    self._steps[-1][1].append(self._places[number].holder)
        self._results = list(map(self._places.__getitem__, results))

    def _hold(self, number: int, layout: Any) -> int:
        self._layouts.append(layout)
        self._places[number] = _Place(self._scratch + len(self._layouts))
        return self._places[number].holder

    def _add_native(self, each: Recorded, live: dict[int, range], returned: set[int], reuses: bool) -> None:
        launch, inputs, outputs, scalars, reusable = each
        for number, (sizes, strides, dtype) in zip(outputs, launch.outputs, strict=True):
            if number in returned:
                self._hold(number, (sizes, strides, dtype))
                continue
            if reuses and number == outputs[0]:
                live[number] = live.pop(reusable)  # type: ignore[arg-type]
            else:
                live[number] = _first_gap(live.values(), padded_bytes(math.prod(sizes), dtype))
            self._places[number] = _Place(
                self._scratch, live[number].start, Viewing(sizes, strides, 0, dtype.itemsize), dtype
            )
        slots = (*enumerate(inputs), *enumerate(outputs, FIRST_OUTPUT_SLOT))
        buffers = [
            (slot, self._places[number].holder, self._places[number].offset_bytes) for slot, number in slots
        ]
        if workspace := _first_gap(live.values(), launch.workspace_bytes):
            buffers.append((WORKSPACE_SLOT, self._scratch, workspace.start))
        if not self._steps or isinstance(self._steps[-1][0], _Foreign):
            self._steps.append((extension.binding().Sequence(self._alignments), []))
        self._steps[-1][0].append(launch.program, buffers, scalars)
        self.scratch_bytes = max(self.scratch_bytes, *(piece.stop for piece in (workspace, *live.values())))

    def _add_foreign(self, each: Recorded) -> None:
        inputs = list(map(self._places.__getitem__, each.inputs))
        self._steps.append(
            (_Foreign(each, inputs, [self._hold(number, None) for number in each.outputs]), [])
        )

    def run(self, holders: list[Any]) -> list[Tensor] | None:
        """From the known tensors and the scratch. None, with nothing run, if those are aligned otherwise."""
        first, given = holders[0], len(self._alignments)
        if len(self._steps) > 1 and extension.binding().alignments(holders[:given]) != self._alignments:
            return None
        allocate, index = torch_state.allocator(first), first.get_device()
        stream = torch_state.current_stream(index) if index >= 0 else 0
        holders += [layout and allocate(*layout) for layout in self._layouts]
        for step, ended in self._steps:
            if type(step) is _Foreign:
                inputs = tuple([place.tensor(holders) for place in step.inputs])
                for holder, made in zip(
                    step.outputs, step.recorded.launch(inputs, step.recorded.scalars), strict=True
                ):
                    holders[holder] = made
            elif not step.run(holders, index, stream):
                return None
            for holder in ended:
                holders[holder] = None
        return [
            holders[place.holder] if place.view is None else place.tensor(holders) for place in self._results
        ]
