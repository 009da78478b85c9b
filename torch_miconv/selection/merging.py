"""Replaces neighbouring launches of a recording by one kernel, where its estimate beats the sum of theirs."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torch_miconv.native import extension, toolchain
from torch_miconv.native.extension import Unit
from torch_miconv.native.launch_graph import LaunchGraph
from torch_miconv.native.program import FIRST_OUTPUT_SLOT
from torch_miconv.native.schedule import Recorded
from torch_miconv.problem.device import Device
from torch_miconv.problem.geometry import Geometry
from torch_miconv.selection.dispatch import Selection
from torch_miconv.selection.groups import groups_in, passes_on, subject_of
from torch_miconv.selection.options import Options, allowed_solvers
from torch_miconv.selection.prologues import Prologue, prologues
from torch_miconv.solvers.gpu.common import LAUNCH_SECONDS
from torch_miconv.solvers.merged.base import Group, GroupProgram, MergingSolver, folded
from torch_miconv.solvers.merged.gram import GramNorm
from torch_miconv.solvers.registry import solvers_for
from torch_miconv.support import torch_state

Place = tuple[weakref.ref[Any], int]  # a storage, and an offset in it


class Merger(NamedTuple):
    """A group of launches that a solver takes, with its cheapest config."""

    places: tuple[int, ...]  # in the recording
    group: Group
    solver: MergingSolver
    device: Device
    config: Any
    folds: list[GroupProgram]  # that run first
    seconds: float
    separate_seconds: float

    @property
    def weights(self) -> list[int]:
        return [layer.tensors["weights"] for layer in self.group if "weights" in layer.tensors]

    def programs(self) -> list[GroupProgram]:
        return [*self.folds, self.solver.program(self.group, self.device, self.config)]

    def launches(self, subject: object = None) -> list[Recorded]:
        label = f"{self.solver.name}.forward"
        return [
            Recorded(
                each.load(label)._replace(subject=subject), list(each.read), each.made, each.scalars, None
            )
            for each in self.programs()
        ]

    def placed(self, subject: object) -> dict[int, list[Recorded]]:
        """What stands in each of its places."""
        return {place: [] for place in self.places[:-1]} | {self.places[-1]: self.launches(subject)}


class _Merged(NamedTuple):
    """The subject of a merged launch."""

    solver: str
    weights: frozenset[Place]  # of the given tensors that its layers' weights are made from


def _within_slots(group: Group, unit: Unit, numbers: Iterator[int]) -> tuple[list[GroupProgram], Group]:
    """With the vectors of as many layers folded as it takes for a launch to hold the inputs."""
    folds, members, inner = list[GroupProgram](), list(group), {each.result for each in group}
    for at in sorted(range(len(group)), key=lambda at: -len(group[at].tensors)):
        if len({number for each in members for number in each.tensors.values()} - inner) > FIRST_OUTPUT_SLOT:
            fold, members[at] = folded(members[at], unit, numbers)
            folds.append(fold)
    return folds, members


def mergers(launches: list[Recorded], results: list[int]) -> Iterator[Merger]:
    """All that the allowed solvers offer. They may overlap, and need not pay."""
    selection = next((each for each in map(subject_of, launches) if isinstance(each, Selection)), None)
    if selection is None:
        return
    device, options = selection.problem.device, selection.options
    allowed = map(solvers_for(device).get, allowed_solvers(options))
    solvers = [solver for solver in allowed if isinstance(solver, MergingSolver) and solver.serves(device)]
    numbers = itertools.count(
        1 + max(number for each in launches for number in (*each.inputs, *each.outputs))
    )
    for (places, whole), solver in itertools.product(
        groups_in(launches, results) if solvers else (), solvers
    ):
        estimates = solver.estimates(whole, device)
        if not estimates or not (options.solvers or solver.is_proven(whole)):
            continue
        folds, group = _within_slots(whole, solver.folding_unit(device, whole), numbers)
        config, limit = min(estimates, key=estimates.__getitem__), options.workspace_limit
        if limit is None or solver.program(group, device, config).workspace_bytes <= limit:
            seconds = estimates[config] + len(folds) * LAUNCH_SECONDS
            separate = sum(each.seconds() for each in group)
            yield Merger(places, group, solver, device, config, folds, seconds, separate)


def chosen_mergers(launches: list[Recorded], results: list[int]) -> list[Merger | Prologue]:
    """Of two that share a layer, the one that saves more."""
    chosen, taken = [], set[int]()
    offers: list[Merger | Prologue] = [*mergers(launches, results), *prologues(launches, results)]
    for each in sorted(offers, key=lambda each: each.seconds - each.separate_seconds):
        if each.seconds < each.solver.most_share * each.separate_seconds and taken.isdisjoint(each.places):
            chosen.append(each)
            taken.update(each.places)
    return chosen


def _units(merger: Merger | Prologue) -> list[Unit]:
    return [step[0] for program in merger.programs() for step in program.steps]


SNAPSHOT_OF = "_miconv_snapshot_of"  # on a frozen weight's copy: the weight's place
_graph_of_storage = WeakIdKeyDictionary()  # of a weight: a compiled graph may be given a view of it


def place_of(weight: Tensor) -> Place:
    """Not its address, since reading that counts as an edit of a frozen weight."""
    own = weakref.ref(weight.untyped_storage()), int(weight.storage_offset())
    return getattr(weight, SNAPSHOT_OF, own)


class MergingGraph(LaunchGraph):
    """Its function must change nothing that it is given, since a first call may run twice."""

    def merged(self, given: Sequence[Tensor], launches: list[Recorded], results: list[int]) -> list[Recorded]:
        chosen = chosen_mergers(launches, results)
        if chosen and chosen[0].device.type == "cuda" and not toolchain.gpu_compiler("nvidia"):
            chosen = [each for each in chosen if all(map(extension.built, _units(each)))]
        if not chosen:
            return launches
        extension.libraries([unit for each in chosen for unit in _units(each)])  # side by side
        origins = dict(enumerate(given))
        for each in filter(passes_on, launches):
            if each.inputs[0] in origins:
                origins[each.outputs[0]] = origins[each.inputs[0]]
        found = {place: [each] for place, each in enumerate(launches)}
        for merger in chosen:
            weights = [place_of(origins[number]) for number in merger.weights if number in origins]
            for storage, _ in weights:
                _graph_of_storage[storage()] = weakref.ref(self)
            found |= merger.placed(_Merged(merger.solver.name, frozenset(weights)))
        return list(itertools.chain.from_iterable(found.values()))


_GRAM_NORM = GramNorm()
trained_by_gram = WeakIdKeyDictionary()  # the weights of the layers that it has taken


def trains_by_gram(geometry: Geometry, x: Tensor, options: Options, weight: Tensor) -> bool:
    """Whether `gram_norm` is to take this layer with its norm."""
    solver, device = _GRAM_NORM, Device.of(x.device)
    allowed = solver.name in allowed_solvers(options) and options.workspace_limit is None
    pays = solver.serves(device) and solver.takes(geometry, x.dtype) and solver.saved_seconds(geometry) > 0
    if not (allowed and pays):
        return False
    if not (toolchain.gpu_compiler("nvidia") or all(map(extension.built, solver.units(device)))):
        return False
    trained_by_gram[weight] = solver.name
    return True


def merging_solver_of(weight: Tensor) -> str | None:
    """The solver that ran this weight's layer together with others in the latest call, if one did."""
    if not (_graph_of_storage and type(weight) is nn.Parameter and torch_state.is_strided(weight)):
        return None
    reference = _graph_of_storage.get(weight.untyped_storage())
    graph = reference and reference()
    for subject in map(subject_of, graph.latest.launches if graph and graph.latest else ()):
        if isinstance(subject, _Merged) and place_of(weight) in subject.weights:
            return subject.solver
    return None
