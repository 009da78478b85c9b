"""Backward-data as a 1×1 layer that gives each pixel of y its patch of x, and a pass that adds the patches.

All the taps lie along the lanes, in the weights' own order. So it suits layers with few pixels or few result
channels, where a gather would multiply mostly padding, or spend its time on sorting the weights by phase.
"""

import copy
import dataclasses
import math
from collections.abc import Iterable, Sequence

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Program
from torch_miconv.passes.pass_program import BARE
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.layout import ceil_div, even_part, is_dense
from torch_miconv.solvers.base import Operands, Packing
from torch_miconv.solvers.cpu.layer import Layer
from torch_miconv.solvers.cpu.pointwise import Pointwise
from torch_miconv.solvers.cpu.tiled import (
    CACHE_BYTES,
    Boxes,
    Columns,
    TiledSolver,
    Tiling,
    WorkPlan,
    copy_cycles,
    share,
    shared_evenly,
    unit_of,
)

_POINTWISE = Pointwise()
_MOST_PATCH_FLOATS = 1 << 22
_HANDOVER = 1.15  # fitted: two steps in turn take this much longer than their counts
_FAR_FLOAT_SECONDS = 0.5e-9  # for patches that outgrow the cache
_BOX_VECTORS = 1024  # of sums
_BOX_TERMS = 1 << 14  # that the kernel lists


def _product(problem: Problem) -> Problem:
    g, ones = problem.geometry, (1,) * len(problem.geometry.input)
    wide = g._replace(
        c=g.c * g.taps, input=g.output, filter=ones, stride=ones, dilation=ones, pad_low=(0,) * len(ones)
    )
    return dataclasses.replace(
        problem, geometry=wide, second_strides=(wide.c, 1, *ones), channels_last=True, epilogue=Epilogue()
    )


class OverlapAdd(TiledSolver):
    """A config is the product's."""

    name = "overlap_add"
    kernel = "overlap_add"

    def shape_limits(self, problem: Problem) -> str | None:
        g = problem.geometry
        if problem.direction is not Direction.BACKWARD_DATA or problem.dtype != torch.float32:
            return "takes only backward-data in float32"
        if g.groups > 1 or g.taps == 1:
            return "needs one group, and a filter of several taps"
        if not any(is_dense(g.w_shape, problem.second_strides, last) for last in (False, True)):
            return "needs dense weights"
        if g.n * math.prod(g.output) * g.c * g.taps > _MOST_PATCH_FLOATS:
            return f"needs patches of at most {_MOST_PATCH_FLOATS} elements in all"
        return None

    def tilings(self, problem: Problem, layer: Layer) -> Iterable[Tiling]:
        return _POINTWISE.primary_configs(_product(problem))

    def plan(self, problem: Problem, layer: Layer, tiling: Tiling) -> WorkPlan:
        g, phases, vectors = layer.geometry, math.prod(layer.phases), ceil_div(layer.columns, layer.lanes)
        block = even_part(vectors, 4)
        blocks, target = ceil_div(vectors, block), min(_BOX_VECTORS // (block * phases), _BOX_TERMS // g.taps)
        boxes = Boxes.of(layer.cells, shared_evenly(layer, math.prod(layer.cells), max(target, 1), blocks))
        terms = g.n * math.prod(g.output) * g.taps / boxes.total
        cycles = terms * (3 + (2 * block if problem.second_strides[1] == 1 else 1.5 * layer.columns / blocks))
        cycles += 5 * sum(cells * taps for cells, taps in zip(boxes.box[1:], g.filter, strict=True))
        cycles += boxes.mean_size * phases * block * (4 + copy_cycles(layer.other_last))
        work = share(layer, blocks * boxes.total, cycles, boxes.size * phases * block * layer.lanes)
        return WorkPlan(*work, Columns.of(layer), boxes, {"block": block})

    def cost(self, problem: Problem, config: Tiling) -> float:
        product = _product(problem)
        floats = math.prod(product.shapes[2])
        traffic = _FAR_FLOAT_SECONDS * floats * (4 * floats > CACHE_BYTES)
        return _HANDOVER * (_POINTWISE.cost(product, config) + super().cost(problem, config)) + traffic

    def workspace_bytes(self, problem: Problem, config: Tiling) -> int:
        return self.program(problem, config).workspace_bytes

    def emit(
        self, program: Program, operands: Operands, problem: Problem, config: Tiling, packed: bool = False
    ) -> None:
        product, w = _product(problem), operands.w
        patches = program.scratch(problem.dtype, product.shapes[2], channels_last=True)
        first, second = copy.copy(operands), copy.copy(operands)
        first.w = w._replace(
            sizes=(w.sizes[0], patches.sizes[1], 1, 1, 1), strides=(patches.sizes[1], 1, 0, 0, 0)
        )
        first.result, first.epilogue = patches, BARE
        _POINTWISE.emit(program, first, product, config, packed)
        second.first = patches._replace(
            sizes=(patches.sizes[0], w.sizes[1], *patches.sizes[2:]),
            strides=(patches.strides[0], w.strides[1], *patches.strides[2:]),
        )
        super().emit(program, second, problem, config)

    def packing(self, problem: Problem, config: Tiling) -> Packing | None:
        if not (packing := _POINTWISE.packing(_product(problem), config)):
            return None
        return packing._replace(launch=self.packed_program(problem, config).load(self.label(problem)))

    def units(self, device: Device) -> Sequence[Unit]:
        return [unit_of(kernel, device, torch.float32, 1) for kernel in ("igemm", "few_pixels", self.kernel)]
