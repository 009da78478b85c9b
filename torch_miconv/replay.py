"""Records the launches that a call makes, so that a call like it need only repeat them.

Checking a chain's tensors and finding its launches takes Python several times as long as making them, and a
GPU would wait for it. A replay has one lookup, one native check and one native call instead.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from torch_miconv import torch_state
from torch_miconv.epilogue import Scalars
from torch_miconv.merging import MergedLaunches, Step
from torch_miconv.program import Launch, NativeLaunch

_KEPT_KEYS = 4096
_KEPT_PER_KEY = 4

Slots = Sequence[Any]  # tensors, and None for each absent one
Pick = Callable[[Slots], tuple[Any, ...]]


def _pick(indices: Sequence[int]) -> Pick:
    return operator.itemgetter(*indices) if len(indices) > 1 else lambda slots: (slots[indices[0]],)


def repeats_a_tensor(given: Slots) -> bool:
    """Then a layout check would never pass."""
    present = [id(tensor) for tensor in given if tensor is not None]
    return len(set(present)) < len(present)


class Launcher:
    """Makes launches."""

    def __call__(
        self, launch: Launch, inputs: tuple[Tensor, ...], scalars: tuple[float, ...] = Scalars()
    ) -> list[Tensor]:
        return launch(inputs, scalars)

    def spoil(self) -> None:
        """Tells of a tensor that was changed by other means than a launch."""


DIRECTLY = Launcher()


class Replay:
    def __init__(self, given: Slots, steps: list[Step], results: list[int], note: Any) -> None:
        self.present = _pick([index for index, tensor in enumerate(given) if tensor is not None])
        self.alike = torch_state.layout_check(self.present(given))
        self.note = note  # whatever else the call worked out
        self._given, self._steps, self._results = len(given), steps, results

    @staticmethod
    def joining(
        given: Slots, parts: Sequence[tuple["Replay", Sequence[int]]], results: Sequence[int]
    ) -> "Replay | None":
        """Native replays, one after another. Numbers count `given`, and then the results of each."""
        if not all(replay._merged for replay, _ in parts) or repeats_a_tensor(given):
            return None
        places, steps, fresh = list(range(len(given))), [], itertools.count(len(given) + 1)
        for replay, numbers in parts:
            slots = [*(places[number] for number in numbers), len(given)]
            for step in replay._steps:
                steps.append(step._replace(inputs=[slots[index] for index in step.inputs]))
                slots += itertools.islice(fresh, len(step.launch.outputs))
            places += [slots[index] for index in replay._results]
        return Replay(given, steps, [places[number] for number in results], None)

    @functools.cached_property
    def _merged(self) -> MergedLaunches | None:
        if not self._steps or not all(isinstance(step.launch, NativeLaunch) for step in self._steps):
            return None
        return MergedLaunches(self._given + 1, self._steps, self._results)

    def run(self, given: Slots) -> tuple[Any, ...]:
        slots = [*given, None]
        if self._merged and not torch_state.profiling():  # the profiler shows each launch
            return self._merged(slots)
        for launch, inputs, scalars, _ in self._steps:
            slots += launch(tuple(map(slots.__getitem__, inputs)), scalars)
        return tuple(map(slots.__getitem__, self._results))


class Recorder(Launcher):
    """Notes where each input comes from. One that is neither given nor a launch's output spoils it all."""

    def __init__(self, given: Slots) -> None:
        self._given = given
        self._slots = [*given, None]  # which also keeps each id in use
        self._places = {id(tensor): index for index, tensor in enumerate(self._slots)}
        self._steps: list[Step] = []
        self._spoiled = repeats_a_tensor(given)

    def __call__(
        self, launch: Launch, inputs: tuple[Tensor, ...], scalars: tuple[float, ...] = Scalars()
    ) -> list[Tensor]:
        self._steps.append(Step(launch, self._find(inputs), scalars))
        outputs = launch(inputs, scalars)
        self._places.update((id(tensor), index) for index, tensor in enumerate(outputs, len(self._slots)))
        self._slots += outputs
        return outputs

    def spoil(self) -> None:
        self._spoiled = True

    def _find(self, tensors: Slots) -> list[int]:
        indices = [self._places.get(id(tensor), -1) for tensor in tensors]
        self._spoiled |= -1 in indices
        return indices

    def replay(self, results: Slots, note: Any = None) -> Replay | None:
        places = self._find(results)
        return None if self._spoiled else Replay(self._given, self._steps, places, note)


class Replays:
    """A key holds all that the launches depend on, but the given tensors' dtypes, devices, sizes and strides.

    That includes which of those tensors are present. Their alignment is the caller's to check.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[Replay, ...]] = {}

    def find(self, key: Hashable, given: Slots) -> Replay | None:
        for replay in self._kept.get(key, ()):
            if replay.alike(*replay.present(given)):
                return replay
        return None

    def keep(self, key: Hashable, replay: Replay | None) -> None:
        if replay:
            if len(self._kept) >= _KEPT_KEYS:
                self._kept.clear()
            self._kept[key] = (replay, *self._kept.get(key, ()))[:_KEPT_PER_KEY]
