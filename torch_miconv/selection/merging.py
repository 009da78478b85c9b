"""Replaces neighbouring launches of a recording by one kernel, where its estimate beats the sum of theirs."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torch_miconv.native import extension, toolchain
from torch_miconv.native.launch_graph import LaunchGraph
from torch_miconv.native.program import FIRST_OUTPUT_SLOT
from torch_miconv.native.schedule import Recorded
from torch_miconv.problem.device import Device
from torch_miconv.selection.dispatch import Selection
from torch_miconv.selection.groups import groups_in, passes_on, subject_of
from torch_miconv.selection.options import allowed_solvers
from torch_miconv.solvers.merged.base import Group, MergingSolver
from torch_miconv.solvers.registry import solvers_for
from torch_miconv.support import torch_state

_MOST_SHARE = 0.9  # of the separate launches' estimate: both sides may err


class Merger(NamedTuple):
    """A group of launches that a solver takes, with its cheapest config."""

    places: tuple[int, ...]  # in the recording
    group: Group
    solver: MergingSolver
    device: Device
    config: Any
    seconds: float
    separate_seconds: float


class _Merged(NamedTuple):
    """The subject of a merged launch."""

    solver: str
    weights: frozenset[int]  # the addresses of the given tensors that its layers' weights are made from


def mergers(launches: list[Recorded], results: list[int]) -> Iterator[Merger]:
    """All that the allowed solvers offer. They may overlap, and need not pay."""
    selection = next((each for each in map(subject_of, launches) if isinstance(each, Selection)), None)
    if selection is None:
        return
    device, options = selection.problem.device, selection.options
    solvers = [
        solver
        for solver in map(solvers_for(device).get, allowed_solvers(options))
        if isinstance(solver, MergingSolver)
        and solver.serves(device)
        and (solver.by_default or options.solvers)
    ]
    for places, group in groups_in(launches, results) if solvers else ():
        inner = {layer.result for layer in group}
        if len({n for layer in group for n in layer.tensors.values()} - inner) > FIRST_OUTPUT_SLOT:
            continue
        for solver in solvers:
            if estimates := solver.estimates(group, device):
                config = min(estimates, key=estimates.__getitem__)
                workspace_bytes = solver.program(group, device, config).workspace_bytes
                if options.workspace_limit is None or workspace_bytes <= options.workspace_limit:
                    separate = sum(layer.seconds() for layer in group)
                    yield Merger(places, group, solver, device, config, estimates[config], separate)


def chosen_mergers(launches: list[Recorded], results: list[int]) -> list[Merger]:
    """Of two that share a layer, the one that saves more."""
    chosen, taken = [], set[int]()
    for each in sorted(mergers(launches, results), key=lambda each: each.seconds - each.separate_seconds):
        if each.seconds < _MOST_SHARE * each.separate_seconds and taken.isdisjoint(each.places):
            chosen.append(each)
            taken.update(each.places)
    return chosen


_graph_of_storage = WeakIdKeyDictionary()  # of a weight: a compiled graph may be given a view of it


class MergingGraph(LaunchGraph):
    """Its function must change nothing that it is given, since a first call may run twice."""

    def merged(self, given: Sequence[Tensor], launches: list[Recorded], results: list[int]) -> list[Recorded]:
        programs = [
            (each, each.solver.program(each.group, each.device, each.config))
            for each in chosen_mergers(launches, results)
        ]
        if programs and not toolchain.gpu_compiler("nvidia"):
            programs = [pair for pair in programs if all(extension.built(step[0]) for step in pair[1].steps)]
        if not programs:
            return launches
        extension.libraries([step[0] for _, program in programs for step in program.steps])  # side by side
        origins = dict(enumerate(given))
        for each in filter(passes_on, launches):
            if each.inputs[0] in origins:
                origins[each.outputs[0]] = origins[each.inputs[0]]
        found: list[Recorded | None] = list(launches)
        for merger, program in programs:
            numbers = (layer.tensors.get("weights") for layer in merger.group)
            weights = [origins[number] for number in numbers if number in origins]
            for weight in weights:
                _graph_of_storage[weight.untyped_storage()] = weakref.ref(self)
            subject = _Merged(merger.solver.name, frozenset(map(Tensor.data_ptr, weights)))
            launch = program.load(f"{merger.solver.name}.forward")._replace(subject=subject)
            for place in merger.places:
                found[place] = None
            found[merger.places[-1]] = Recorded(launch, list(program.read), program.made, (), None)
        return list(filter(None, found))


def merging_solver_of(weight: Tensor) -> str | None:
    """The solver that ran this weight's layer together with others in the latest call, if one did."""
    if not (_graph_of_storage and type(weight) is nn.Parameter and torch_state.is_strided(weight)):
        return None
    reference = _graph_of_storage.get(weight.untyped_storage())
    graph = reference and reference()
    for subject in map(subject_of, graph.latest.launches if graph and graph.latest else ()):
        if isinstance(subject, _Merged) and weight.data_ptr() in subject.weights:
            return subject.solver
    return None
