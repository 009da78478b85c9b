"""Several native launches as one native call. Whatever only they see shares one block of scratch memory."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torch_miconv import extension, torch_state
from torch_miconv.program import FIRST_OUTPUT_SLOT, WORKSPACE_SLOT, padded_bytes


class Step(NamedTuple):
    """Tensors are numbered: those that a call is given, and then each step's outputs."""

    launch: Any
    inputs: Sequence[int]
    scalars: tuple[float, ...]
    overwritable: int | None = None  # an input whose place the first output may take, if it ends here


def _first_gap(taken: Iterable[range], size: int) -> range:
    start = 0
    for piece in sorted(taken, key=lambda piece: piece.start):
        if piece.start - start >= size:
            break
        start = max(start, piece.stop)
    return range(start, start + size)


class MergedLaunches:
    """For steps whose launches are all `NativeLaunch`. `results` are the numbers of what the caller needs."""

    def __init__(self, given: int, steps: Sequence[Step], results: Sequence[int]) -> None:
        last_read = {number: index for index, step in enumerate(steps) for number in step.inputs}
        scratch = given  # its index in a call's list of tensors; the new results follow
        places = [(number, 0) for number in range(given)]  # an index and an offset in bytes
        live: dict[int, range] = {}
        self._native, self._layouts, self.scratch_bytes = extension.binding().Sequence(), [], 0
        for index, (launch, inputs, scalars, overwritable) in enumerate(steps):
            buffers = {slot: places[number] for slot, number in enumerate(inputs)}
            for slot, (sizes, strides, dtype) in enumerate(launch.outputs, FIRST_OUTPUT_SLOT):
                number = len(places)
                if number in results:
                    self._layouts.append((sizes, strides, dtype))
                elif overwritable in live and last_read[overwritable] == index:
                    live[number] = live.pop(overwritable)
                else:
                    live[number] = _first_gap(live.values(), padded_bytes(math.prod(sizes), dtype))
                places.append(
                    (scratch, live[number].start) if number in live else (scratch + len(self._layouts), 0)
                )
                buffers[slot] = places[number]
            workspace = _first_gap(live.values(), launch.workspace_bytes)
            if workspace:
                buffers[WORKSPACE_SLOT] = (scratch, workspace.start)
            self._native.append(
                launch.program, [v for slot, at in buffers.items() for v in (slot, *at)], scalars
            )
            self.scratch_bytes = max(
                self.scratch_bytes, *(piece.stop for piece in (workspace, *live.values()))
            )
            live = {number: piece for number, piece in live.items() if last_read.get(number, 0) > index}
        self._first = steps[0].inputs[0]
        self._results = [places[number][0] for number in results]

    def __call__(self, given: Sequence[Any], scratch: torch.Tensor | None = None) -> tuple[Any, ...]:
        first = given[self._first]
        allocate = torch_state.allocator(first)
        if scratch is None and self.scratch_bytes:
            scratch = allocate((self.scratch_bytes,), (1,), torch.uint8)
        tensors = [*given, scratch, *itertools.starmap(allocate, self._layouts)]
        index = first.get_device()
        self._native.run(tensors, index, torch_state.current_stream(index) if index >= 0 else 0)
        return tuple(map(tensors.__getitem__, self._results))
