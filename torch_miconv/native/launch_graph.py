"""Records the launches that a function makes, so that a call like it need only repeat them.

Checking tensors and finding launches takes Python several times as long as making them, and a GPU would wait
for it. A replay has one lookup, one check and one native call instead.
"""

import contextlib
import contextvars
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from torch_miconv.native import extension, program
from torch_miconv.native.program import OWN_LAUNCHES, Launch, NativeLaunch, Origin, PackedLaunch
from torch_miconv.native.resizing import Made, Resizing, Sketch, layouts_of
from torch_miconv.native.schedule import Recorded, Schedule, Viewing
from torch_miconv.problem.epilogue import Scalars
from torch_miconv.problem.layout import Sizes, dense_strides
from torch_miconv.support import torch_state

_LAYOUTS_PER_KEY = 8
_MERGED_NEW_SIZES = 4  # once sizes keep changing, the estimates would cost more than merging saves
# A graph with packed weights keeps this much scratch. The CPU's allocator would hand it back to the system,
# to be cleared again for the next call.
_KEPT_SCRATCH_BYTES = 256 << 20

Outcome = tuple[Sequence[Tensor], Any]  # a function's tensors, and whatever else it worked out


class Recording:
    """A tensor that is neither given, packed, a launch's output nor `viewed` spoils it."""

    def __init__(self, given: Sequence[Tensor] = (), sketches: bool = False) -> None:
        self.launches: list[Recorded] = []
        self.sketch: list[Made] | None = [] if sketches else None
        self.spoiled = False
        self.remarks: list[Any] = []  # for the function that it records, from those which that calls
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
        scalars, reusable, origin = rest
        self.launches.append(
            Recorded(launch, numbers, made, scalars, None if reusable is None else numbers[reusable])
        )
        if self.sketch is not None:
            origin = origin() if origin else getattr(launch, "origin", None)
            self.sketch.append(Made(self.launches[-1], layouts_of(inputs), origin))
        for tensor, number in zip(outputs, made, strict=True):
            self._made[id(tensor)] = (weakref.ref(tensor), number)


_recording = contextvars.ContextVar[Recording | None]("miconv_recording", default=None)
current_recording = _recording.get


@contextlib.contextmanager
def record(given: Sequence[Tensor] = (), sketches: bool = False) -> Iterator[Recording]:
    token = _recording.set(recording := Recording(given, sketches))
    try:
        yield recording
    finally:
        _recording.reset(token)


def run(
    launch: Launch,
    inputs: tuple[Tensor, ...],
    scalars: tuple[float, ...] = Scalars(),
    reusable: int | None = None,
    origin: Callable[[], Origin | None] | None = None,
) -> list[Tensor]:
    """Make a launch. Its first output may take the place of the input at `reusable`, if that ends here.

    `origin` tells how to make the launch at other sizes, if it does not know that itself.
    """
    outputs = launch(inputs, scalars)
    if recording := _recording.get():
        recording.add(launch, inputs, outputs, scalars, reusable, origin)
    return outputs


def run_foreign(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], any_size: bool = False
) -> list[Tensor]:
    """Call `function(*inputs)` as one launch, whatever it does inside. It must hold no tensor of its own.

    To serve images of `any_size`, it must hold no size that came from these either.
    """

    def launch(inputs: tuple[Tensor, ...], scalars: object = ()) -> list[Tensor]:
        token = _recording.set(None)
        try:
            return function(*inputs)
        finally:
            _recording.reset(token)

    outputs = run(launch, tuple(inputs), origin=lambda: Origin(None, ()) if any_size else None)
    if any(output.untyped_storage() is each.untyped_storage() for output in outputs for each in inputs):
        spoil()  # a replay would reuse that memory
    return outputs


def viewed(base: Tensor, view: Tensor, any_size: bool = False) -> Tensor:
    """Tells of a view that PyTorch has made of `base`, and returns it.

    `any_size` says that it would take whole images, however large.
    """
    if (recording := _recording.get()) and view is not base:
        offset = view.storage_offset() - base.storage_offset()
        viewing = Viewing(tuple(view.shape), view.stride(), int(offset), view.element_size())
        recording.add(
            viewing, (base,), [view], (), None, lambda: Origin(_viewing, viewing) if any_size else None
        )
    return view


def _viewing(inputs: object, *fields: Any) -> Viewing:
    return Viewing(*fields)


def allocated(like: Tensor, sizes: Sizes, channels_last: bool) -> Tensor:
    """An uninitialised tensor, for launches to write into."""

    def origin() -> Origin | None:
        if like.dim() != len(sizes) or not like.numel():
            return None
        return Origin(
            _scaled_room, (sizes[:2], list(map(Fraction, sizes[2:], like.shape[2:])), channels_last)
        )

    return run(_room(like.dtype, sizes, channels_last), (like,), origin=origin)[0]


def allocates(each: Recorded) -> bool:
    """Whether it is such a launch, which takes only the device from its input."""
    return getattr(each.launch, "label", None) == "miconv::allocate"


def _room(dtype: torch.dtype, sizes: Sizes, channels_last: bool) -> NativeLaunch:
    room = program.Program()
    room.input(dtype, (0,))
    room.output(dtype, sizes, dense_strides(sizes, channels_last))
    return room.load("allocate")


def _scaled_room(
    inputs: Sequence[Tensor], first: Sizes, scales: list[Fraction], channels_last: bool
) -> NativeLaunch | None:
    """A guess, which the launches that write there put to the test."""
    image = [size * scale for size, scale in zip(inputs[0].shape[2:], scales, strict=True)]
    whole = all(size.denominator == 1 for size in image)
    return _room(inputs[0].dtype, (*first, *map(int, image)), channels_last) if whole else None


def is_recording() -> bool:
    return _recording.get() is not None


def spoil() -> None:
    """Tells of an effect that is no launch's, and that a replay would leave out."""
    if recording := _recording.get():
        recording.spoiled = True


class LaunchGraph:
    """The replays of one function, for several keys and layouts. Where graphs nest, the outer records.

    One that `resizes` also serves images of new sizes. Its function must change nothing that it is given.
    """

    def __init__(
        self, most_keys: int = 64, idle_scratch: list[Tensor] | None = None, resizes: bool = False
    ) -> None:
        self._most_keys = most_keys
        self._kept: dict[Hashable, tuple[tuple[Callable[..., bool], Replay], ...]] = {}
        # One for each thread that has run it at the same time. Graphs that run in turn may share the list.
        self._idle_scratch = [] if idle_scratch is None else idle_scratch
        self._resizing = functools.lru_cache(_LAYOUTS_PER_KEY)(lambda key: Resizing()) if resizes else None
        self.latest: Replay | None = None
        self._new_sizes = itertools.count()

    def regrouped(self, launches: list[Recorded]) -> list[Recorded]:
        """Other launches that give the same bits."""
        return launches

    def merged(self, given: Sequence[Tensor], launches: list[Recorded], results: list[int]) -> list[Recorded]:
        """Other launches with the same results, or the list itself."""
        return launches

    def __call__(self, key: Hashable, given: Sequence[Tensor], function: Callable[[], Outcome]) -> Outcome:
        """What `function` gives. The key holds all that it depends on, but the given tensors' layouts."""
        if _recording.get():
            return function()
        sized = (key, getattr(given[0], "shape", None))
        for alike, replay in self._kept.get(sized, ()):
            if alike(*given) and (outcome := replay.run(given, function, self._idle_scratch)):
                self.latest = replay
                return outcome
        if len(set(map(id, given))) < len(given):
            return function()  # as no check would pass
        # In deterministic mode, no call may depend on those before it.
        resizing = self._resizing(key) if self._resizing and not torch_state.deterministic() else None
        if resizing and (resized := resizing.run(given)):
            tensors, launches, resizer = resized
            replay = Replay(given, launches, resizer.results, resizer.note, False)
            merged = next(self._new_sizes) < _MERGED_NEW_SIZES and self._merge(replay, given, function)
            return self._keep(sized, resizer.check_for(given), replay, merged or (tensors, resizer.note))
        if not all(map(torch_state.is_strided, given)):
            return function()
        alike = torch_state.layout_check(given)
        with record(given, bool(resizing)) as recording:
            outcome = function()
        results = list(map(recording.number_of, outcome[0]))
        launches = recording.launches if recording.spoiled else self.regrouped(recording.launches)
        replay = Replay(given, launches, results, outcome[1], recording.spoiled)
        if resizing and recording.sketch and results and replay.usable:
            resizing.learn(Sketch(layouts_of(given), recording.sketch, results, outcome[1]), given)
        return self._keep(sized, alike, replay, self._merge(replay, given, function) or outcome)

    def _merge(
        self, replay: "Replay", given: Sequence[Tensor], function: Callable[[], Outcome]
    ) -> Outcome | None:
        """If that changes the launches, they run once more, so that this call rounds as the next will."""
        recorded = replay.launches
        if replay.usable and recorded:
            replay.launches = self.merged(given, recorded, replay.results)
        return None if replay.launches is recorded else replay.run(given, function, self._idle_scratch)

    def _keep(self, key: Hashable, alike: Callable[..., bool], replay: "Replay", outcome: Outcome) -> Outcome:
        if len(self._kept) >= self._most_keys:
            self._kept.clear()
        self.latest = replay
        self._kept[key] = ((alike, replay), *self._kept.get(key, ())[: _LAYOUTS_PER_KEY - 1])
        return outcome


def _unpacked(launches: list[Recorded]) -> tuple[list[Recorded], dict[int, Tensor]]:
    """With each packed weight as a tensor of its own, numbered below all others, and those tensors."""
    found, constants = [], dict[int, Tensor]()
    for each in launches:
        if isinstance(each.launch, PackedLaunch):
            number = -2 - len(constants)
            constants[number] = each.launch.weight
            each = each._replace(launch=each.launch.native, inputs=[each.inputs[0], number, *each.inputs[2:]])
        found.append(each)
    return found, constants


class Replay:
    def __init__(
        self, given: Sequence[Tensor], launches: list[Recorded], results: list[int], note: Any, spoiled: bool
    ) -> None:
        self.results, self._note = results, note
        self.launches = launches if results else []
        self.usable = not results or (not spoiled and len({t.device for t in given}) == 1)
        self._given, self._alignments = len(given), extension.binding().alignments(given)
        self._merges = self.usable and any(isinstance(each.launch, OWN_LAUNCHES) for each in self.launches)

    def run(
        self, given: Sequence[Tensor], function: Callable[[], Outcome], idle_scratch: list[Tensor]
    ) -> Outcome | None:
        """None if the tensors are not aligned as those were that it recorded."""
        if not self._merges or torch_state.profiling():  # the profiler shows each launch
            if extension.binding().alignments(given) != self._alignments:
                return None
            return (self._run_in_turn(given), self._note) if self.usable else function()
        schedule, constants = self._schedule
        keeps, scratch = constants and schedule.scratch_bytes <= _KEPT_SCRATCH_BYTES, None
        if keeps:
            with contextlib.suppress(IndexError):
                scratch = idle_scratch.pop()
        if schedule.scratch_bytes and (scratch is None or scratch.nbytes < schedule.scratch_bytes):
            scratch = torch_state.allocator(given[0])((schedule.scratch_bytes,), (1,), torch.uint8)
        results = schedule.run([*given, *constants, scratch])
        if keeps and scratch is not None:
            idle_scratch.append(scratch)
        return None if results is None else (results, self._note)

    def _run_in_turn(self, given: Sequence[Tensor]) -> list[Tensor]:
        tensors = dict(enumerate(given))
        for each in self.launches:
            outputs = each.launch(tuple(map(tensors.__getitem__, each.inputs)), each.scalars)
            tensors.update(zip(each.outputs, outputs, strict=True))
            for number in each.inputs:
                if self._last_read.get(number) is each:
                    tensors.pop(number, None)
        return list(map(tensors.__getitem__, self.results))

    @functools.cached_property
    def _last_read(self) -> dict[int, Recorded]:
        return {n: each for each in self.launches for n in each.inputs if n not in self.results}

    @functools.cached_property
    def _schedule(self) -> tuple[Schedule, list[Tensor]]:
        launches, constants = _unpacked(self.launches)
        known = (*range(self._given), *constants)
        return Schedule(launches, known, self.results, self._alignments), list(constants.values())
