"""Finds the recorded passes that the one convolution which reads their result could apply as it loads."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from torch_miconv.native.launch_graph import allocates
from torch_miconv.native.program import Program
from torch_miconv.native.schedule import Recorded
from torch_miconv.passes.pass_program import Mapping
from torch_miconv.problem import Problem
from torch_miconv.problem.device import Device
from torch_miconv.selection.dispatch import Selection
from torch_miconv.selection.groups import layer_seconds, only_reads, subject_of, sweep_seconds
from torch_miconv.selection.options import allowed_solvers
from torch_miconv.solvers.gpu.halo.ring import HaloConfig
from torch_miconv.solvers.merged.base import folding_unit
from torch_miconv.solvers.merged.prologue import HaloPrologue

_SOLVER = HaloPrologue()


class Prologue(NamedTuple):
    """The pass only works out each channel's map, and the convolution reads the pass's input."""

    places: tuple[int, ...]  # in the recording
    mapping: Recorded
    layer: Recorded
    problem: Problem
    config: HaloConfig
    seconds: float  # this and the next leave out the launch that both have
    separate_seconds: float
    solver: HaloPrologue = _SOLVER

    @property
    def device(self) -> Device:
        return self.problem.device

    @property
    def weights(self) -> list[int]:
        return self.layer.inputs[1:2]

    def programs(self) -> list[Program]:
        mapping: Mapping = self.mapping.launch.subject
        return [
            mapping.program.folding(folding_unit(self.device)),
            self.solver.program(self.problem, mapping.activation, self.config),
        ]

    def launches(self, subject: object = None) -> list[Recorded]:
        """The maps take the number of the pass's result."""
        fold, convolution = self.programs()
        launch = convolution.load(f"{self.solver.name}.{self.problem.direction}")._replace(subject=subject)
        inputs = [self.mapping.inputs[0], *self.layer.inputs[1:], self.mapping.outputs[0]]
        return [
            self.mapping._replace(launch=fold.load("norm.maps"), reusable=None),
            self.layer._replace(launch=launch, inputs=inputs, reusable=None),
        ]

    def placed(self, subject: object) -> dict[int, list[Recorded]]:
        return {place: [each] for place, each in zip(self.places, self.launches(subject), strict=True)}


def _cheapest(places: tuple[int, int], mapping: Recorded, layer: Recorded) -> Prologue | None:
    selection, (frame, activation, _) = layer.launch.subject, mapping.launch.subject
    allowed = _SOLVER.serves(selection.problem.device) and _SOLVER.name in allowed_solvers(selection.options)
    if not (allowed and frame.channels_last):
        return None
    problem = dataclasses.replace(selection.problem, first_strides=frame.strides("x"))
    estimates, limit = _SOLVER.estimates(problem, activation), selection.options.workspace_limit
    for config in sorted(estimates, key=estimates.__getitem__):
        program = _SOLVER.program(problem, activation, config)
        # Whatever reads the layer's partial moments knows their number.
        fits = program.description().outputs == layer.launch.outputs
        if fits and (limit is None or program.workspace_bytes <= limit):
            separate = 2 * sweep_seconds(frame) + layer_seconds(selection)
            return Prologue(places, mapping, layer, problem, config, estimates[config], separate)
    return None


def prologues(launches: list[Recorded], results: list[int]) -> Iterator[Prologue]:
    """They need not pay."""
    read = (number for each in launches if not allocates(each) for number in each.inputs)
    readings = collections.Counter([*results, *read])
    # The passes' places, by result, for as long as their inputs stay as they are.
    waiting: dict[int, int] = {}
    for place, each in enumerate(launches):
        subject = subject_of(each)
        start = waiting.get(each.inputs[0]) if isinstance(subject, Selection) else None
        if start is not None and (found := _cheapest((start, place), launches[start], each)):
            yield found
        if not (only_reads(each) or allocates(each)):
            waiting.clear()
        if isinstance(subject, Mapping) and readings[each.outputs[0]] == 1:
            waiting[each.outputs[0]] = place
