"""Several stages as one node of autograd, with one native call forward and one backward.

Autograd and the checks of each stage take the host longer than a GPU takes for the kernels. A first call runs
the stages one by one and notes what each has recorded. Like calls then replay that.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.chain.autograd import Differentiated, Note, stage_gradients
from torch_miconv.chain.moved import Mark, alias, mark, marks
from torch_miconv.conv.autograd import readable
from torch_miconv.conv.checks import autocast_state
from torch_miconv.native.launch_graph import LaunchGraph, Outcome, Recording, current_recording, run_foreign
from torch_miconv.native.schedule import Recorded
from torch_miconv.passes.cast import with_casts_together
from torch_miconv.selection import dispatch
from torch_miconv.support import torch_state

_STEADY_SIZES, _MOST_SIZES = 2, 64

# Stages, from their given tensors to their results.
Stages = Callable[..., Sequence[Any]]


class _TapeGraph(LaunchGraph):
    def regrouped(self, launches: list[Recorded]) -> list[Recorded]:
        return with_casts_together(launches)


class _TapedStage(NamedTuple):
    """A stage. Whatever has a gradient has a key; that of a given tensor is its index."""

    note: Note
    inputs: list[int]  # the keys of its wanted tensors
    result: int
    branch: int | None  # the key of x for its later readers
    saved: list[int]  # among the script's
    uncast: int | None  # the weight, among the given tensors


@dataclasses.dataclass
class _Transcript:
    """Its places count the given tensors, and then those that a replay has made."""

    entries: list[_TapedStage]
    wanted: list[int]  # the given tensors that get gradients
    sheltered: list[int]  # those that are saved as copies
    saved: list[int]
    outputs: dict[int, int]  # the node's: a place for each key. A second derivative enters at the saved ones.
    results: Sequence[tuple[int | None, int | None, Mark]]  # the index among the outputs, or else the place
    backwards: LaunchGraph = dataclasses.field(default_factory=_TapeGraph)


class ChainTape:
    def __init__(self) -> None:
        self._forwards = _TapeGraph(_MOST_SIZES)
        self._sizes: set[Hashable] = set()

    def _is_passing(self, size: Hashable) -> bool:
        """Once sizes keep changing, a new one is recorded only if it comes again."""
        if size in self._sizes:
            return False
        if len(self._sizes) >= _MOST_SIZES:
            self._sizes = set(itertools.islice(self._sizes, _STEADY_SIZES))
        self._sizes.add(size)
        return len(self._sizes) > _STEADY_SIZES

    def run(self, stages: Stages, *given: Any) -> Sequence[Any]:
        if (
            not torch.is_grad_enabled()
            or torch_state.may_be_checkpointed()
            or self._is_passing(getattr(given[0], "shape", None))
        ):
            return stages(*given)
        direct: list[Sequence[Any]] = []

        def first_call() -> Outcome:
            direct.append(stages(*given))
            recording = current_recording()
            return _transcribe(recording, given, direct[0]) if recording else ((), None)

        made, script = self._forwards((autocast_state(), dispatch.ambient(), marks(given)), given, first_call)
        if direct or not script:
            return direct[0] if direct else stages(*given)
        tensors = [*given, *made]
        for at in script.sheltered:
            tensors[at] = given[at].clone()
        outputs = _record((script, tensors, given), *[tensors[at] for at in script.wanted])
        results: list[Tensor | None] = []
        for index, at, moved in script.results:
            if at is None:
                results.append(None)
            else:
                results.append(mark(tensors[at] if index is None else outputs[index], moved))
        return results


def _transcribe(recording: Recording, given: Sequence[Tensor], results: Sequence[Any]) -> Outcome:
    """What a replay must make, and a _Transcript. Or nothing, if autograd saw more than stages."""
    stages: list[Differentiated] = recording.remarks
    keys, tensors = {id(tensor): at for at, tensor in enumerate(given)}, list(given)
    places, saved = dict(keys), dict[int, int]()

    def place(tensor: Tensor) -> int:
        if id(tensor) not in places:
            places[id(tensor)] = len(tensors)
            tensors.append(tensor)
        return places[id(tensor)]

    entries, sheltered = [], set[int]()
    for note, inputs, y, branch, kept, uncast in stages:
        if not all(id(each) in keys for each in inputs):
            return (), None
        sources = [keys[id(each)] for each in inputs]
        result, forked = keys.setdefault(id(y), len(keys)), None
        if branch is not None:
            forked, places[id(branch)] = keys.setdefault(id(branch), len(keys)), place(inputs[0])
        own = [saved.setdefault(place(each), len(saved)) for each in kept]
        sheltered.update(
            place(each) for name, each in zip(note.kept, kept, strict=True) if name in note.shelters
        )
        entries.append(
            _TapedStage(note, sources, result, forked, own, None if uncast is None else keys[id(uncast)])
        )
    learnt = [each for each in results if each is not None and each.requires_grad]
    if not entries or not all(id(each) in keys for each in learnt):
        return (), None
    inner = (stage.y for stage in stages if places.get(id(stage.y)) in saved)
    outputs = {keys[id(each)]: place(each) for each in (*learnt, *inner) if keys[id(each)] >= len(given)}
    index_of = dict(zip(outputs, range(len(outputs)), strict=True))
    found = [
        (None, None, False) if each is None else (index_of.get(keys.get(id(each), -1)), place(each), moved)
        for each, moved in zip(results, marks(results), strict=True)
    ]
    wanted = sorted({key for entry in entries for key in entry.inputs if key < len(given)})
    copied = [at for at in sheltered if at < len(given)]
    if not set(copied).isdisjoint(at for _, at, _ in found):
        return (), None
    return tensors[len(given) :], _Transcript(entries, wanted, copied, list(saved), outputs, found)


class _Taped(torch.autograd.Function):
    """Records results that have been computed already."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], *wanted: Tensor) -> tuple[Tensor, ...]:
        script, tensors, given = done
        ctx.script, ctx.uncast = (
            script,
            [None if e.uncast is None else given[e.uncast] for e in script.entries],
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[tensors[at] for at in script.saved])
        return tuple(
            [alias(tensors[at]) if at < len(given) else tensors[at] for at in script.outputs.values()]
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        script, saved = ctx.script, ctx.saved_tensors
        seeds = {key: each for key, each in zip(script.outputs, gradients, strict=True) if each is not None}
        plain: list[Any] = list(map(readable, seeds.values()))

        def rewound(incoming: Sequence[Tensor] = plain) -> Outcome:
            found = _rewind(script, dict(zip(seeds, incoming, strict=True)), saved, ctx.uncast)
            return list(found.values()), tuple(found)

        if torch.is_grad_enabled() or not plain or any(each is None for each in plain):
            found = rewound(list(seeds.values()))
        else:
            found = script.backwards((tuple(seeds), dispatch.ambient()), (*plain, *saved), rewound)
        return None, *map(dict(zip(found[1], found[0], strict=True)).get, script.wanted)


_record = torch_state.direct_apply(_Taped)


def _rewind(
    script: _Transcript,
    gradients: dict[int, Tensor],
    saved: Sequence[Tensor],
    uncast: Sequence[Tensor | None],
) -> dict[int, Tensor]:
    """From the gradients of the outputs to those of the given tensors. It adds in autograd's order."""
    for entry, weight in zip(reversed(script.entries), reversed(uncast), strict=True):
        gradient, joining = gradients.pop(entry.result, None), gradients.pop(entry.branch or -1, None)
        found: Sequence[Tensor] = () if joining is None else (joining,)
        if gradient is not None:
            found = stage_gradients(entry.note, weight, [saved[at] for at in entry.saved], gradient, joining)
        for key, each in zip(entry.inputs, found, strict=False):
            gradients[key] = _sum(gradients[key], each) if key in gradients else each
    return gradients


def _sum(first: Tensor, second: Tensor) -> Tensor:
    return run_foreign(lambda a, b: [a + b], (first, second))[0] if current_recording() else first + second
