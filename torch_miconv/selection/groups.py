"""Finds the runs of layers among recorded launches that one kernel could stand for."""

import collections
import dataclasses
import math
from collections.abc import Iterator

from torch_miconv.native.program import OWN_LAUNCHES
from torch_miconv.native.schedule import Recorded, Viewing
from torch_miconv.passes.frame import Frame, Purpose
from torch_miconv.passes.pooling import Pooling
from torch_miconv.problem.epilogue import Scalars
from torch_miconv.selection.dispatch import Selection
from torch_miconv.solvers.gpu.common import LAUNCH_SECONDS, MEMORY_BYTES_PER_SECOND
from torch_miconv.solvers.merged.base import Group, Member, is_plain, is_stem

_MOST_MEMBERS = 3

Found = tuple[tuple[int, ...], Group]  # with its launches' places in the recording


def subject_of(each: Recorded) -> object:
    return getattr(each.launch, "subject", None)


def passes_on(each: Recorded) -> bool:
    """Whether it is a view or a cast."""
    return isinstance(each.launch, Viewing) or getattr(each.launch, "label", None) == "miconv::cast"


def only_reads(each: Recorded) -> bool:
    """Whether it is known to leave its inputs as they are."""
    subject = subject_of(each)
    return passes_on(each) or (
        isinstance(subject, Selection) and not subject.problem.epilogue.destination_strides
    )


def sweep_seconds(frame: Frame) -> float:
    return math.prod(frame.shape) * frame.dtype.itemsize / MEMORY_BYTES_PER_SECOND


def layer_seconds(selection: Selection) -> float:
    """A config that was borrowed from another size may have no estimate at this one."""
    solver, problem = selection.choice.solver, selection.problem
    return solver.cost(problem, solver.default_config(problem))


def _convolution(each: Recorded, without_moments: bool = False) -> Member | None:
    if not isinstance(selection := subject_of(each), Selection):
        return None
    problem = selection.problem
    if without_moments and set(problem.epilogue.per_sample) <= {"statistics"}:
        problem = dataclasses.replace(
            problem, epilogue=problem.epilogue._replace(statistics=False, per_sample=())
        )
    if not ((plain := is_plain(problem)) or is_stem(problem)):
        return None
    return Member(
        "convolution" if plain else "stem",
        dict(zip(("source", "weights", *problem.epilogue.inputs), each.inputs, strict=True)),
        each.outputs[0],
        (problem.dtype, problem.shapes[2], problem.result_strides),
        lambda: layer_seconds(selection),
        problem,
        Scalars(*each.scalars),
    )


def _pass(each: Recorded, fresh: set[int]) -> Member | None:
    """`fresh` tensors start where one of our launches allocated, and so are aligned."""
    if not isinstance(purpose := subject_of(each), Purpose) or purpose.kind == "moments":
        return None
    if (
        not (purpose.frame.channels_last and fresh.issuperset(each.inputs))
        or purpose.frame.pitches
        or Scalars(*each.scalars[:8]) != Scalars()
    ):
        return None
    # A mean has two kernels, and a product two tensors.
    sweep, (sizes, strides, dtype) = sweep_seconds(purpose.frame), each.launch.outputs[0]
    seconds = LAUNCH_SECONDS + sweep + (LAUNCH_SECONDS if purpose.kind == "mean" else sweep)
    tensors = dict(zip(("source", "gate"), each.inputs, strict=False))
    return Member(purpose.kind, tensors, each.outputs[0], (dtype, sizes, strides), lambda: seconds)


def _pool(each: Recorded) -> Member | None:
    if not isinstance(pooling := subject_of(each), Pooling):
        return None
    sizes, strides, dtype = each.launch.outputs[0]
    seconds = LAUNCH_SECONDS + sweep_seconds(pooling.frame)
    tensors = {"source": each.inputs[0]}
    return Member("pool", tensors, each.outputs[0], (dtype, sizes, strides), lambda: seconds, pooling=pooling)


class _Readings:
    """Who reads what. The caller's own reading of the results has the place after the last."""

    def __init__(self, launches: list[Recorded], results: list[int]) -> None:
        self._launches, self._readers = launches, collections.defaultdict[int, list[int]](list)
        fresh = set[int]()
        for place, (launch, inputs, outputs, *_) in enumerate(
            (*launches, Recorded(None, results, [], (), None))
        ):
            whole = isinstance(launch, Viewing) and not launch.offset and inputs[0] in fresh
            fresh.update(outputs if whole or isinstance(launch, OWN_LAUNCHES) else ())
            for number in inputs:
                self._readers[number].append(place)
        self.members = [*(_convolution(each) or _pass(each, fresh) or _pool(each) for each in launches), None]
        self._moments = set[int]()  # the places of those that stand for a mean, with the cast after each
        for place in range(1, len(launches) - 1):
            self._read_moments_as_mean(place)

    def _read_moments_as_mean(self, place: int) -> None:
        """A convolution's moments [N, 2, C] are a mean, if only their cast's first rows are read."""
        convolution, moments, cast = self._launches[place - 1 : place + 2]
        if not isinstance(purpose := subject_of(moments), Purpose) or purpose.kind != "moments":
            return
        source, readers = moments.inputs[0], self._readers
        if source not in convolution.outputs or isinstance(cast.launch, Viewing) or not passes_on(cast):
            return
        sizes, strides, _ = moments.launch.outputs[0]
        views = [
            self._launches[at].launch if at < len(self._launches) else None for at in readers[cast.outputs[0]]
        ]
        only_means = all(
            isinstance(view, Viewing)
            and (view.offset, view.sizes[:2], view.strides[:2]) == (0, sizes[::2], strides[::2])
            and math.prod(view.sizes[2:]) == 1
            for view in views
        )
        member = _convolution(convolution, without_moments=True)
        if not (member and only_means and readers[moments.outputs[0]] == [place + 1]):
            return
        seconds = 2 * LAUNCH_SECONDS + (source == member.result) * sweep_seconds(purpose.frame)
        layout = (purpose.frame.dtype, sizes, strides)
        mean = Member("mean", {"source": member.result}, cast.outputs[0], layout, lambda: seconds)
        self.members[place - 1 : place + 1] = member, mean
        readers[source].remove(place)
        readers[member.result].insert(0, place)
        self._moments.add(place)

    def _seen(self, member: Member, places: list[int]) -> Member:
        """With what the launches at these places read of its result."""
        strides = set[int]()
        for reader in map(self.members.__getitem__, places):
            if (
                reader
                and reader.samples_pixels
                and [*reader.tensors.values()].count(member.result)
                == (reader.tensors["source"] == member.result)
            ):
                stride = reader.problem.geometry.stride
                strides.add(math.gcd(*stride) if len(stride) == 2 else 1)
            else:
                strides.add(1)
        return member._replace(is_seen=bool(places), seen_stride=math.gcd(*strides) or 1)

    def extensions(self, places: tuple[int, ...], group: list[Member]) -> Iterator[Found]:
        """The longer groups whose members can all wait until the last one's turn."""
        launches, readers = self._launches, self._readers
        place = min(readers[group[-1].result], default=len(launches))
        member = self.members[place]
        roles = ("source", "residual") if len(group) == 1 else ("source",)
        if (
            not member
            or group[-1].result not in map(member.tensors.get, roles)
            or len(group) == _MOST_MEMBERS
        ):
            return
        # A launch of another kind may write to what the group reads.
        if not all(self.members[at] or only_reads(launches[at]) for at in range(places[-1], place)):
            return
        longer, others = (*places, place), [readers[each.result][1:] for each in group]
        further = (number for at in longer for number in launches[at].outputs[1:])
        if any(at <= place for each in others for at in each) or any(readers[number] for number in further):
            return
        group = [*map(self._seen, group, others), member]
        if place + 1 not in self._moments:  # those go with their convolution
            yield (*longer, *[place + 1] * (place in self._moments)), group
        yield from self.extensions(longer, group)


def groups_in(launches: list[Recorded], results: list[int]) -> Iterator[Found]:
    readings = _Readings(launches, results)
    for place, member in enumerate(readings.members):
        yield from readings.extensions((place,), [member]) if member else ()
