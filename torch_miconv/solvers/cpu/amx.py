"""Implicit GEMM on AMX's tiles, in bfloat16."""

import math
from collections.abc import Iterable, Sequence

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div, even_part
from torch_miconv.solvers.base import Packing
from torch_miconv.solvers.cpu.igemm import even_block, gradient_plan, gradient_tilings
from torch_miconv.solvers.cpu.layer import Layer
from torch_miconv.solvers.cpu.tiled import (
    Boxes,
    Columns,
    TiledSolver,
    Tiling,
    WorkPlan,
    call_seconds,
    copy_cycles,
    share,
    shared_evenly,
    unit_of,
)

_PANEL = 2  # tiles of columns
_TERMS = 32  # of a sum, in a row of a tile
_STEP_CYCLES = 24  # for each tile of sums: 16 to multiply, and the wait for loads from the second-level cache
_TILE_CYCLES = 40  # to clear one, store it and add it
_TRANSPOSE_CYCLES = 100
_START_CYCLES = 10000  # to set the tiles up, and until they run at full speed
_UNFOLDED = 1 << 8  # the tile of a tiling for csrc/cpu/amx_stem.cpp
_CACHE_BYTES = 1 << 20  # half of the second-level cache of a core that has AMX


class Amx(TiledSolver):
    name = "amx"
    kernel = "amx"

    def terms(self, problem: Problem) -> int:
        return 2

    def shape_limits(self, problem: Problem) -> str | None:
        if not problem.device.amx:
            return "needs a processor with AMX, and MICONV_CPU_AMX not set to 0"
        return None if problem.dtype == torch.bfloat16 else f"has no kernel for {problem.dtype}"

    def units(self, device: Device) -> Sequence[Unit]:
        kernels = ("amx", "amx_stem", "amx_weights") if device.amx else ()
        return [unit_of(kernel, device, torch.bfloat16, 2) for kernel in kernels]

    def kernel_for(self, problem: Problem, config: Tiling) -> tuple[Unit, str]:
        if config.tile != _UNFOLDED:
            return super().kernel_for(problem, config)
        return unit_of("amx_stem", problem.device, torch.bfloat16, 2), "amx_stem"

    def packing(self, problem: Problem, config: Tiling) -> Packing | None:
        return None if config.tile == _UNFOLDED else super().packing(problem, config)

    def cost(self, problem: Problem, config: Tiling) -> float:
        return call_seconds(self._plan_for(problem, config).cycles + _START_CYCLES)

    def tilings(self, problem: Problem, layer: Layer) -> Iterable[Tiling]:
        if layer.direction is Direction.BACKWARD_WEIGHTS:
            sums = _CACHE_BYTES // (4 * layer.lanes)
            return gradient_tilings(layer, _PANEL, (16, 32), sums, math.prod(layer.cells), 256)
        return [*_gather_tilings(layer), *_stem_tilings(layer)]

    def plan(self, problem: Problem, layer: Layer, tiling: Tiling) -> WorkPlan:
        if tiling.tile == _UNFOLDED:
            return _stem_plan(layer, tiling)
        return (_gradient_plan if layer.direction is Direction.BACKWARD_WEIGHTS else _gather_plan)(
            layer, tiling
        )


def _gather_tilings(layer: Layer) -> Iterable[Tiling]:
    """Either a block's weights stay in the cache while small boxes pass, or a large box's sums do."""
    g, phases = layer.geometry, math.prod(layer.phases)
    vectors, planes = ceil_div(layer.columns, layer.lanes), ceil_div(layer.channels, _TERMS)
    cached = _CACHE_BYTES // (g.taps * planes * _TERMS * layer.lanes * 2)
    chunk = even_part(planes, 72 * phases // max(g.taps, phases)) * _TERMS
    for most, target in ((cached, 128), (_CACHE_BYTES // (512 * 4 * layer.lanes), 512)):
        for bound in (most, min(most, ceil_div(vectors * g.groups, layer.cores))):
            block = even_block(vectors, bound, _PANEL)
            blocks = g.groups * ceil_div(vectors, block)
            box = shared_evenly(layer, math.prod(layer.cells), max(target // phases, 32), blocks)
            yield Tiling(_PANEL, block, chunk, box)


def _gather_plan(layer: Layer, tiling: Tiling) -> WorkPlan:
    g, lanes, block, chunk = layer.geometry, layer.lanes, tiling.block, tiling.chunk
    boxes = Boxes.of(layer.cells, tiling.box, multiple=lanes)
    vectors, chunks, phases = (
        ceil_div(layer.columns, lanes),
        ceil_div(layer.channels, chunk),
        math.prod(layer.phases),
    )
    items, planes = g.groups * ceil_div(vectors, block) * boxes.total, ceil_div(layer.channels, _TERMS)
    pixels, spans = math.prod(layer.adjacent_rows(boxes.box)), layer.spans(boxes.box)
    weights = g.taps * chunk // 2 | 1
    boxes_per_worker = min(boxes.total, ceil_div(items, layer.cores))
    keep = boxes_per_worker > 1 and chunks * block * weights * 4 * lanes <= _CACHE_BYTES * 5 // 4

    cycles: float = spans * block * (g.taps * planes * _STEP_CYCLES + chunks * phases * _TILE_CYCLES)
    cycles += 2 * planes * pixels * copy_cycles(layer.first_last)
    cycles += boxes.mean_size * phases * block * copy_cycles(layer.other_last)
    cycles += block * g.taps * layer.channels * 8 / (boxes_per_worker if keep else 1)

    scratch = chunk // _TERMS * (pixels + lanes | 1) + weights * (chunks * block if keep else _PANEL)
    scratch += phases * spans * lanes * _PANEL * (ceil_div(block, _PANEL) if chunks > 1 else 1)
    arguments: dict[str, Argument] = {"keep": keep, "spans": spans}
    return WorkPlan(*share(layer, items, cycles, scratch * lanes), Columns.of(layer), boxes, arguments)


def _stem_tilings(layer: Layer) -> Iterable[Tiling]:
    g, vectors = layer.geometry, ceil_div(layer.columns, layer.lanes)
    if layer.direction is Direction.FORWARD and g.filter[2] > 1 and g.filter[2] * layer.channels <= _TERMS:
        block = even_block(vectors, 16, _PANEL)
        box = shared_evenly(layer, math.prod(layer.cells), 256, g.groups * ceil_div(vectors, block))
        yield Tiling(_PANEL, block, layer.channels, box, tile=_UNFOLDED)


def _stem_plan(layer: Layer, tiling: Tiling) -> WorkPlan:
    g, lanes, block = layer.geometry, layer.lanes, tiling.block
    boxes = Boxes.of(layer.cells, tiling.box, 2 * lanes if layer.reach[1] > 1 else 0, lanes)
    items = g.groups * ceil_div(layer.columns, block * lanes) * boxes.total
    steps, pixels = g.taps // g.filter[2], layer.slab_pixels(boxes.box)
    entries = layer.slab_pixels((*boxes.box[:3], 1)) // g.filter[2] * boxes.box[3]
    spans = math.prod(boxes.box[:3]) * ceil_div(boxes.box[3], lanes)

    cycles: float = spans * block * (steps * _STEP_CYCLES + _TILE_CYCLES)
    cycles += pixels * copy_cycles(layer.first_last) + entries * (2 + 1.5 * g.filter[2])
    cycles += boxes.mean_size * block * copy_cycles(layer.other_last)
    cycles += block * lanes * g.taps * layer.channels * 3 / min(boxes.total, ceil_div(items, layer.cores))

    scratch = ceil_div(pixels, 2) + entries + lanes + (block * steps + spans * _PANEL) * lanes
    return WorkPlan(*share(layer, items, cycles, scratch * lanes), Columns.of(layer), boxes, {"spans": spans})


def _gradient_plan(layer: Layer, tiling: Tiling) -> WorkPlan:
    boxes, block = Boxes.of(layer.cells, tiling.box), tiling.block
    x_vectors, depth = ceil_div(tiling.chunk, layer.lanes), ceil_div(boxes.size, _TERMS)
    x_slab = x_vectors * (layer.slab_pixels(boxes.box) | 1)
    strip_cycles = depth * _TRANSPOSE_CYCLES + block * (depth * _STEP_CYCLES + _TILE_CYCLES)
    cycles = layer.geometry.taps * x_vectors * strip_cycles + x_slab * copy_cycles(layer.first_last)
    cycles += block * boxes.size * copy_cycles(layer.other_last)
    scratch = x_slab + (2 + block) * (depth * layer.lanes | 1)
    return gradient_plan(layer, tiling, boxes, cycles, scratch, Columns.of(layer))
