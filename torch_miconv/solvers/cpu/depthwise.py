"""Depthwise convolutions, and groups so narrow that a vector holds them whole."""

import math
from collections.abc import Iterable

from torch_miconv.problem import Direction, Problem
from torch_miconv.solvers.cpu.igemm import gradient_plan
from torch_miconv.solvers.cpu.layer import LANES, Layer, ceil_div, even_part
from torch_miconv.solvers.cpu.tiled import (
    CACHE_BYTES,
    Boxes,
    Columns,
    Plan,
    TiledSolver,
    Tiling,
    copy_cycles,
    share,
    shared_evenly,
)

_TILES = (8, 7)  # cells along a row that a kernel of csrc/cpu/depthwise.h takes at once
_WIDEST = 64  # cells along a box that has several rows
_STRIP_VECTORS = 256


class Grouped(TiledSolver):
    name = "grouped"
    kernel = "depthwise"

    def shape_limits(self, problem: Problem) -> str | None:
        g = problem.geometry
        if g.groups in (1, g.c):
            return "needs several groups of several channels"
        return _too_wide(problem)

    def tilings(self, problem: Problem, layer: Layer) -> Iterable[Tiling]:
        vectors, cells = _vectors(layer), math.prod(layer.cells)
        gradient = layer.direction is Direction.BACKWARD_WEIGHTS
        row = even_part(layer.cells[3], _WIDEST)
        tile = min(_TILES, key=lambda size: row % size if gradient else -row % size)
        # A channels-last tensor streams best when a block takes most of each pixel.
        most = 16 if layer.first_last and layer.other_last else 1
        for block in (
            even_part(vectors, most),
            even_part(vectors, min(most, ceil_div(vectors, layer.cores))),
        ):
            blocks = ceil_div(vectors, block)
            pixels = min(CACHE_BYTES // 2 // (4 * layer.lanes * block), 512)
            box = shared_evenly(layer, cells, max(pixels // math.prod(layer.geometry.stride), 8), blocks)
            splits = max(1, min(layer.cores // blocks, cells // box)) if gradient else 1
            yield Tiling(1, block, layer.channels, box, splits, tile)

    def plan(self, problem: Problem, layer: Layer, tiling: Tiling) -> Plan:
        g, block, tile = layer.geometry, tiling.block, tiling.tile
        boxes = Boxes.of(layer.cells, tiling.box, _WIDEST if layer.cells[2] > 1 else 0)
        slab, vectors = layer.slab_pixels(boxes.box), _vectors(layer)
        blocks, phases = ceil_div(vectors, block), math.prod(layer.phases)
        columns = Columns(1, g.groups * layer.columns, _groups_per_vector(layer) * layer.columns)
        cycles = boxes.mean_size * (g.taps * layer.channels * 0.65 + phases * copy_cycles(layer.other_last))
        cycles = (cycles + slab * copy_cycles(layer.first_last)) * vectors / blocks
        if layer.direction is Direction.BACKWARD_WEIGHTS:
            return gradient_plan(
                layer, tiling, boxes, cycles, block * ((slab | 1) + (boxes.size | 1)), columns
            )
        row = ceil_div(boxes.box[3], tile) * tile * phases * block
        strip_rows = even_part(boxes.box[2], _STRIP_VECTORS // row)
        overshoot = tile * min(layer.strides[2], g.filter[2])
        scratch = block * ((slab + overshoot | 1) + (g.taps * layer.channels | 1)) + strip_rows * row
        return Plan(
            *share(layer, blocks * boxes.count, cycles, scratch * layer.lanes),
            columns,
            boxes,
            {"strip_rows": strip_rows},
        )


class Depthwise(Grouped):
    name = "depthwise"

    def shape_limits(self, problem: Problem) -> str | None:
        g = problem.geometry
        return (
            _too_wide(problem) if g.groups == g.c else f"needs one channel per group, got {g.c // g.groups}"
        )


def _too_wide(problem: Problem) -> str | None:
    g, lanes = problem.geometry, LANES[problem.device.isa]
    widest = max(g.c, g.k) // g.groups
    return (
        f"needs at most {lanes} input and output channels per group, got {widest}" if widest > lanes else None
    )


def _groups_per_vector(layer: Layer) -> int:
    return layer.lanes // max(layer.columns, layer.channels)


def _vectors(layer: Layer) -> int:
    return ceil_div(layer.geometry.groups, _groups_per_vector(layer))
