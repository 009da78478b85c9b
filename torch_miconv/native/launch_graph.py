"""Records the launches that a function makes, so that a call like it need only repeat them.

Checking tensors and finding launches takes Python several times as long as making them, and a GPU would wait
for it. A replay has one lookup, one check and one native call instead. Whatever only its launches see shares
one block of scratch memory.
"""

import contextlib
import contextvars
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.native import extension, program
from torch_miconv.native.program import Launch, NativeLaunch, PackedLaunch, padded_bytes
from torch_miconv.problem.epilogue import Scalars
from torch_miconv.problem.layout import Sizes, dense_strides
from torch_miconv.support import torch_state

_LAYOUTS_PER_KEY = 8
# A graph with packed weights keeps this much scratch. The CPU's allocator would hand it back to the system,
# to be cleared again for the next call.
_KEPT_SCRATCH_BYTES = 256 << 20

Outcome = tuple[Sequence[Tensor], Any]  # a function's tensors, and whatever else it worked out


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


class Recording:
    """A tensor that is neither given, packed, a launch's output nor `viewed` spoils it."""

    def __init__(self, given: Sequence[Tensor] = ()) -> None:
        self.launches: list[Recorded] = []
        self.constants: dict[int, Tensor] = {}
        self.spoiled = False
        self._count = itertools.count(len(given))
        self._given = {id(tensor): number for number, tensor in enumerate(given)}
        self._made: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def number_of(self, tensor: Tensor) -> int:
        reference, number = self._made.get(id(tensor), (None, -1))
        if reference is None or reference() is not tensor:
            number = self._given.get(id(tensor), -1)
        self.spoiled |= number < 0
        return number

    def add(self, launch: Launch, inputs: Sequence[Tensor], outputs: list[Tensor], *rest: Any) -> None:
        numbers, made = list(map(self.number_of, inputs)), [next(self._count) for _ in outputs]
        if isinstance(launch, PackedLaunch):
            numbers[1] = next(self._count)
            launch, self.constants[numbers[1]] = launch
        scalars, reusable = rest
        self.launches.append(
            Recorded(launch, numbers, made, scalars, None if reusable is None else numbers[reusable])
        )
        for tensor, number in zip(outputs, made, strict=True):
            self._made[id(tensor)] = (weakref.ref(tensor), number)


_recording = contextvars.ContextVar[Recording | None]("miconv_recording", default=None)


@contextlib.contextmanager
def record(given: Sequence[Tensor] = ()) -> Iterator[Recording]:
    token = _recording.set(recording := Recording(given))
    try:
        yield recording
    finally:
        _recording.reset(token)


def run(
    launch: Launch,
    inputs: tuple[Tensor, ...],
    scalars: tuple[float, ...] = Scalars(),
    reusable: int | None = None,
) -> list[Tensor]:
    """Make a launch. Its first output may take the place of the input at `reusable`, if that ends here."""
    outputs = launch(inputs, scalars)
    if recording := _recording.get():
        recording.add(launch, inputs, outputs, scalars, reusable)
    return outputs


def viewed(base: Tensor, view: Tensor) -> Tensor:
    """Tells of a view that PyTorch has made of `base`, and returns it."""
    if (recording := _recording.get()) and view is not base:
        offset = view.storage_offset() - base.storage_offset()
        viewing = Viewing(tuple(view.shape), view.stride(), int(offset), view.element_size())
        recording.add(viewing, (base,), [view], (), None)
    return view


def allocated(like: Tensor, sizes: Sizes, channels_last: bool) -> Tensor:
    """An uninitialised tensor, for launches to write into."""
    room = program.Program()
    room.input(like.dtype, (0,))
    room.output(like.dtype, sizes, dense_strides(sizes, channels_last))
    return run(room.load("allocate"), (like,))[0]


def is_recording() -> bool:
    return _recording.get() is not None


def spoil() -> None:
    """Tells of an effect that is no launch's, and that a replay would leave out."""
    if recording := _recording.get():
        recording.spoiled = True


class LaunchGraph:
    """The replays of one function, for several keys and layouts. Where graphs nest, the outer records."""

    def __init__(self, most_keys: int = 64, idle_scratch: list[Tensor] | None = None) -> None:
        self._most_keys = most_keys
        self._kept: dict[Hashable, tuple[tuple[Callable[..., bool], Replay], ...]] = {}
        # One for each thread that has run it at the same time. Graphs that run in turn may share the list.
        self._idle_scratch = [] if idle_scratch is None else idle_scratch

    def __call__(self, key: Hashable, given: Sequence[Tensor], function: Callable[[], Outcome]) -> Outcome:
        """What `function` gives. The key holds all that it depends on, but the given tensors' layouts."""
        if _recording.get():
            return function()
        key = (key, getattr(given[0], "shape", None))
        for alike, replay in self._kept.get(key, ()):
            if alike(*given) and (outcome := replay.run(given, function, self._idle_scratch)):
                return outcome
        if len(set(map(id, given))) < len(given) or not all(map(torch_state.is_strided, given)):
            return function()  # as no check would pass
        alike = torch_state.layout_check(given)
        with record(given) as recording:
            outcome = function()
        if len(self._kept) >= self._most_keys:
            self._kept.clear()
        older = self._kept.get(key, ())[: _LAYOUTS_PER_KEY - 1]
        self._kept[key] = ((alike, Replay(given, recording, outcome)), *older)
        return outcome


def _first_gap(taken: Iterable[range], size: int) -> range:
    start = 0
    for piece in sorted(taken, key=lambda piece: piece.start):
        if piece.start - start >= size:
            break
        start = max(start, piece.stop)
    return range(start, start + size)


class Replay:
    def __init__(self, given: Sequence[Tensor], recording: Recording, outcome: Outcome) -> None:
        self._results, self._note = list(map(recording.number_of, outcome[0])), outcome[1]
        self._launches, self._constants = recording.launches if self._results else [], recording.constants
        self._usable = not self._results or (not recording.spoiled and len({t.device for t in given}) == 1)
        self._given, self._alignments = len(given), extension.binding().alignments(given)
        self._last_read = {n: each for each in self._launches for n in each.inputs if n not in self._results}
        native = [each.launch for each in self._launches if not isinstance(each.launch, Viewing)]
        self._merges = self._usable and native and all(isinstance(each, NativeLaunch) for each in native)

    def run(
        self, given: Sequence[Tensor], function: Callable[[], Outcome], idle_scratch: list[Tensor]
    ) -> Outcome | None:
        """None if the tensors are not aligned as those were that it recorded."""
        if not self._merges or torch_state.profiling():  # the profiler shows each launch
            if extension.binding().alignments(given) != self._alignments:
                return None
            return (self._run_in_turn(given), self._note) if self._usable else function()
        sequence, layouts, scratch_bytes, results = self._plan
        allocate, index = torch_state.allocator(given[0]), given[0].get_device()
        keeps, scratch = self._constants and scratch_bytes <= _KEPT_SCRATCH_BYTES, None
        if keeps:
            with contextlib.suppress(IndexError):
                scratch = idle_scratch.pop()
        if scratch_bytes and (scratch is None or scratch.nbytes < scratch_bytes):
            scratch = allocate((scratch_bytes,), (1,), torch.uint8)
        fresh = itertools.starmap(allocate, layouts)
        tensors: list[Any] = [*given, *self._constants.values(), scratch, *fresh]
        ran = sequence.run(tensors, index, torch_state.current_stream(index) if index >= 0 else 0)
        if keeps and scratch is not None:
            idle_scratch.append(scratch)
        if not ran:
            return None
        return [tensors[at] if view is None else view((tensors[at],))[0] for at, view in results], self._note

    def _run_in_turn(self, given: Sequence[Tensor]) -> list[Tensor]:
        tensors = dict(enumerate(given)) | self._constants
        for each in self._launches:
            outputs = each.launch(tuple(map(tensors.__getitem__, each.inputs)), each.scalars)
            tensors.update(zip(each.outputs, outputs, strict=True))
            for number in each.inputs:
                if self._last_read.get(number) is each:
                    tensors.pop(number, None)
        return list(map(tensors.__getitem__, self._results))

    def _resolved(self) -> tuple[list[Recorded], Callable[[int], tuple[int, Viewing | None]]]:
        """The native launches, and a way from any tensor to the owner of its memory and its view of that."""
        views: dict[int, tuple[int, Viewing | None]] = {}
        for launch, inputs, outputs, *_ in self._launches:
            if isinstance(launch, Viewing):
                owner, outer = views.get(inputs[0], (inputs[0], None))
                views[outputs[0]] = (
                    owner,
                    launch._replace(offset=launch.offset + (outer.offset if outer else 0)),
                )
        native = [each for each in self._launches if not isinstance(each.launch, Viewing)]
        return native, lambda number: views.get(number, (number, None))

    @functools.cached_property
    def _plan(self) -> tuple[Any, list[Any], int, list[tuple[int, Viewing | None]]]:
        """The native call, what it allocates, the size of its scratch, and the results' places."""
        places = {number: (index, 0) for index, number in enumerate((*range(self._given), *self._constants))}
        scratch, scratch_bytes = len(places), 0  # a place is an index among a call's tensors, and an offset
        sequence, layouts = extension.binding().Sequence(self._alignments), []
        launches, resolve = self._resolved()
        results = list(map(resolve, self._results))
        returned = {owner for owner, _ in results}
        last_read = {resolve(number)[0]: each for each in launches for number in each.inputs}
        live: dict[int, range] = {}
        for each in launches:
            launch, inputs, outputs, scalars, reusable = each
            owners = [resolve(number)[0] for number in inputs]
            ends_here = reusable in live and last_read[reusable] is each and owners.count(reusable) == 1
            for number, (sizes, strides, dtype) in zip(outputs, launch.outputs, strict=True):
                if number in returned:
                    layouts.append((sizes, strides, dtype))
                elif number == outputs[0] and ends_here:
                    live[number] = live.pop(reusable)
                else:
                    live[number] = _first_gap(live.values(), padded_bytes(math.prod(sizes), dtype))
                own = (scratch + len(layouts), 0)
                places[number] = (scratch, live[number].start) if number in live else own
            buffers = []
            for slot, number in (*enumerate(inputs), *enumerate(outputs, program.FIRST_OUTPUT_SLOT)):
                owner, view = resolve(number)
                index, start = places[owner]
                buffers.append((slot, index, start + (view.offset * view.itemsize if view else 0)))
            if workspace := _first_gap(live.values(), launch.workspace_bytes):
                buffers.append((program.WORKSPACE_SLOT, scratch, workspace.start))
            sequence.append(launch.program, buffers, scalars)
            scratch_bytes = max(scratch_bytes, *(piece.stop for piece in (workspace, *live.values())))
            live = {n: piece for n, piece in live.items() if last_read.get(n, each) is not each}
        return sequence, layouts, scratch_bytes, [(places[owner][0], view) for owner, view in results]
