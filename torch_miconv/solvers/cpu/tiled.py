"""What the CPU solvers share: a tiling, the plan that follows from it, and the step that runs the plan.

csrc/cpu/schedule.h is the other half. Costs are counted in cycles of one core that does two vector
multiply-adds per cycle.
"""

import abc
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument, Program
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import Sizes, ceil_div, dense_strides, even_part
from torch_miconv.solvers.base import NativeSolver, Operands, Packing
from torch_miconv.solvers.cpu.layer import Layer, layer_of

# What a worker may count on keeping in its second-level cache: half of a recent server core's.
CACHE_BYTES = 512 * 1024

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CYCLES_PER_SECOND = 3e9
_CALL_CYCLES = 6000
_LEAST_WORKER_CYCLES = 12000  # waking a thread takes about half of this
_SCRATCH_BYTES = 64 * 1024 * 1024
_MOST_PHASES = 1 << 15
_LONGEST_SUM = 1 << 16  # of float32 terms, within the error bound


class Tiling(NamedTuple):
    panel: int  # vectors of columns per register tile
    block: int  # vectors of columns per item
    chunk: int  # channels at a time
    box: int  # cells per item, roughly
    splits: int = 1  # parts that the weight gradient's sum over the boxes is cut into
    tile: int = 0  # the size of a tile, or of a row of a box, as the solver counts it


class Columns(NamedTuple):
    groups: int
    per_group: int
    lanes: int  # columns per vector

    @staticmethod
    def of(layer: Layer) -> "Columns":
        """Each group in vectors of its own."""
        return Columns(layer.geometry.groups, layer.columns, layer.lanes)


class Boxes(NamedTuple):
    """The cells of a layer, cut into boxes."""

    cells: Sizes
    box: Sizes
    total: int
    size: int  # cells in a full box
    mean_size: float

    @staticmethod
    def of(cells: Sizes, target: int, widest: int = 0, multiple: int = 1) -> "Boxes":
        """Boxes of at most `target` cells, which fill the innermost axes first."""
        box = [even_part(cells[3], min(target, widest or target), multiple)]
        for extent in cells[2::-1]:
            target //= box[0]
            box.insert(0, even_part(extent, target))
        count = math.prod(map(ceil_div, cells, box))
        return Boxes(cells, tuple(box), count, math.prod(box), math.prod(cells) / count)


class WorkPlan(NamedTuple):
    cycles: float  # of the busiest worker
    workers: int
    scratch_floats: int  # per worker
    columns: Columns
    boxes: Boxes
    arguments: dict[str, Argument]  # that only one solver's kernel reads


def shared_evenly(layer: Layer, cells: int, target: int, blocks: int) -> int:
    """A box size near `target` with which every core gets the same number of items."""
    multiple = layer.cores // math.gcd(layer.cores, blocks)
    return ceil_div(cells, ceil_div(cells, target * multiple) * multiple)


def call_seconds(cycles: float) -> float:
    return (cycles + _CALL_CYCLES) / _CYCLES_PER_SECOND


def copy_cycles(channels_last: bool) -> float:
    """To stage or to write one vector. The other layout needs a transpose."""
    return 3.5 if channels_last else 9


def share(
    layer: Layer, items: int, item_cycles: float, scratch_floats: int, splits: int = 1
) -> tuple[float, int, int]:
    """The cycles, workers and scratch of a plan of like items. A plan that is too large has no workers."""
    scratch_floats += -scratch_floats % 64 + 64  # whole cache lines, and room for rounding up each piece
    fitting = _SCRATCH_BYTES // (4 * scratch_floats)
    if splits > 1:
        workers = items if items <= fitting else 0
    else:
        workers = min(layer.cores, items, fitting, 1 + int(items * item_cycles / _LEAST_WORKER_CYCLES))
    cycles = ceil_div(items, min(workers, layer.cores) or 1) * item_cycles
    return cycles + (workers > 1) * _LEAST_WORKER_CYCLES / 2, workers, scratch_floats


def plan_arguments(program: Program, layer: Layer, tiling: Tiling, plan: WorkPlan) -> dict[str, Argument]:
    """All that a step needs, but the problem's tensors."""
    return {
        **tiling._asdict(),
        "geometry": layer.geometry,
        "scratch": program.scratch(torch.float32, (plan.workers, plan.scratch_floats)),
        "columns": plan.columns,
        "cells": plan.boxes.cells,
        "box": plan.boxes.box,
        **plan.arguments,
    }


class TiledSolver(NativeSolver[Tiling]):
    device_types = ("cpu",)

    kernel: str  # of csrc/cpu/{kernel}.cpp; the weight gradient's is {kernel}_weights

    @abc.abstractmethod
    def tilings(self, problem: Problem, layer: Layer) -> Iterable[Tiling]:
        """A few promising tilings."""

    @abc.abstractmethod
    def plan(self, problem: Problem, layer: Layer, tiling: Tiling) -> WorkPlan: ...

    def shape_limits(self, problem: Problem) -> str | None:
        """Why the solver cannot take this geometry, if it cannot."""
        return None

    def kernel_for(self, problem: Problem, config: Tiling) -> tuple[Unit, str]:
        kernel = self.kernel + "_weights" * (problem.direction is Direction.BACKWARD_WEIGHTS)
        return unit_of(kernel, problem.device, problem.dtype, self.terms(problem)), kernel

    def terms(self, problem: Problem) -> int:
        """How many terms of a sum share a lane."""
        return 1

    def limits(self, problem: Problem) -> str | None:
        if problem.dtype not in DTYPES:
            return f"has no kernel for {problem.dtype}"
        if reason := self.shape_limits(problem):
            return reason
        layer = layer_of(problem)
        phases = math.prod(layer.phases)
        unblocked = layer.geometry.taps * min(layer.channels, layer.lanes) // phases
        if unblocked > _LONGEST_SUM and layer.direction is not Direction.BACKWARD_WEIGHTS:
            return f"would add {unblocked} terms in one float32 sum"
        if phases > _MOST_PHASES:
            return f"needs strides whose product is at most {_MOST_PHASES}"
        return None if _plans(self, problem) else "would need too much workspace"

    def primary_configs(self, problem: Problem) -> Sequence[Tiling]:
        return list(_plans(self, problem))

    def _plan_for(self, problem: Problem, config: Tiling) -> WorkPlan:
        return _plans(self, problem).get(config) or self.plan(problem, layer_of(problem), config)

    def cost(self, problem: Problem, config: Tiling) -> float:
        return call_seconds(self._plan_for(problem, config).cycles)

    def workspace_bytes(self, problem: Problem, config: Tiling) -> int:
        plan = self._plan_for(problem, config)
        if problem.epilogue.needs_finish(problem.geometry.n) and not self.stores_whole(problem):
            return super().workspace_bytes(problem, config)
        return 4 * plan.workers * plan.scratch_floats

    def stores_whole(self, problem: Problem) -> bool:
        """The Writer finds all its full-size tensors by the result's strides, and has one activation."""
        epilogue, shape = problem.epilogue, problem.shapes[2]
        if epilogue.per_sample or epilogue.second_add or problem.direction is Direction.BACKWARD_WEIGHTS:
            return False
        if (strides := epilogue.destination_strides) is None:
            return not epilogue.residual_strides and epilogue.activation == "identity"
        wider = (shape[0], max(strides[-1], shape[1]), *shape[2:])
        is_slice = problem.channels_last and strides == dense_strides(wider, True)
        alike = not epilogue.add or epilogue.residual_strides == strides
        return is_slice and alike and not (epilogue.keep_sums or epilogue.second_activation)

    def emit(
        self, program: Program, operands: Operands, problem: Problem, config: Tiling, packed: bool = False
    ) -> None:
        layer, plan = layer_of(problem), self._plan_for(problem, config)
        arguments = plan_arguments(program, layer, config, plan) | {"w": operands.w}
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            arguments.update(x=layer.shaped(operands.x), y=layer.shaped(operands.y))
        else:
            epilogue = problem.epilogue
            arguments.update(
                operands.epilogue,
                source=layer.shaped(operands.first),
                result=layer.shaped(operands.result),
                backward=problem.direction is Direction.BACKWARD_DATA,
                packed=packed,
            )
            # The moments are taken before the residual and the activation, which no batch norm follows.
            if epilogue.statistics and not epilogue.add and epilogue.activation == "identity":
                arguments["moments"] = operands.moments(plan.workers)
        program.step(*self.kernel_for(problem, config), **arguments)

    def packed_program(self, problem: Problem, config: Tiling) -> Program:
        """As `program`, for weights that were packed before."""
        program = Program()
        operands = Operands(program, problem, self.stores_whole(problem))
        self.emit(program, operands, operands.problem, config, packed=True)
        operands.finish()
        return program

    def packing(self, problem: Problem, config: Tiling) -> Packing | None:
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return None
        program = self.packed_program(problem, config)
        unit, _, arguments = program.steps[0]
        layer, columns = layer_of(problem), self._plan_for(problem, config).columns
        g, chunk = layer.geometry, config.chunk
        planes = ceil_div(layer.channels, chunk) * columns.groups * ceil_div(columns.per_group, columns.lanes)
        floats = planes * (g.taps * ceil_div(chunk, self.terms(problem)) | 1) * layer.lanes
        pack = Program()
        w = pack.input(problem.dtype, problem.geometry.w_shape, problem.second_strides)
        pack.step(
            unit, "pack_filter", **{**arguments, "w": w, "result": pack.output(torch.float32, (floats,))}
        )
        key = (unit, problem.direction, chunk, columns, g.stride, g.dilation, g.pad_low)
        return Packing(key, pack.load(f"{self.name}.pack"), program.load(f"{self.name}.{problem.direction}"))

    def units(self, device: Device) -> Sequence[Unit]:
        kernels = (self.kernel, f"{self.kernel}_weights")
        return [unit_of(kernel, device, dtype, 1) for kernel in kernels for dtype in DTYPES]


@functools.cache
def unit_of(kernel: str, device: Device, dtype: torch.dtype, terms: int) -> Unit:
    # The kernels unroll and vectorise by hand, so -O3 would only compile for longer.
    unit = Unit.of(f"cpu/{kernel}.cpp", device, dtype, ("-O2", "-mavx512bf16")[:terms])
    return unit._replace(name=unit.name + "_dot" * (terms == 2))


@functools.lru_cache(16)
def _plans(solver: TiledSolver, problem: Problem) -> dict[Tiling, WorkPlan]:
    layer = layer_of(problem)
    plans = {
        tiling: solver.plan(problem, layer, tiling)
        for tiling in dict.fromkeys(solver.tilings(problem, layer))
    }
    return {tiling: plan for tiling, plan in plans.items() if plan.workers}
