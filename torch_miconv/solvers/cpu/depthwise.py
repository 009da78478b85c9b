"""Depthwise convolutions, and groups so narrow that a vector holds them whole."""

import math
from collections.abc import Iterable

from torch_miconv.native.program import Argument
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.layout import ceil_div, even_part
from torch_miconv.solvers.cpu.igemm import gradient_plan
from torch_miconv.solvers.cpu.layer import LANES, Layer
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
)

# Cells along a row that a kernel of csrc/cpu/depthwise.h takes at once. The last is only for depthwise.
_TILES = (8, 7, 4)
_TILE_CYCLES = 60
_MOST_SPREAD = 32
_NEAR_VECTORS = 300  # of weights, and of sums, that stay in the nearest cache
_RUN_VECTORS = 24  # short vectors need this many, to make a long run of each pixel


class CpuGrouped(TiledSolver):
    name = "grouped"
    kernel = "depthwise"

    def shape_limits(self, problem: Problem) -> str | None:
        g = problem.geometry
        if g.groups in (1, g.c):
            return "needs several groups of several channels"
        return _too_wide(problem)

    def tilings(self, problem: Problem, layer: Layer) -> Iterable[Tiling]:
        g, vectors, cells = layer.geometry, _vectors(layer), math.prod(layer.cells)
        gradient = layer.direction is Direction.BACKWARD_WEIGHTS
        tiles = _TILES[: 2 + (layer.channels == layer.columns == 1)]
        tile = min(tiles, key=lambda size: ceil_div(layer.cells[3], size * _spread(layer)) * (size + 2.5))
        # A channels-last tensor streams best when a block takes most of each pixel. Tiny planes lie as close.
        close = (layer.first_last and layer.other_last) or math.prod(g.input) <= 64
        most = max(_NEAR_VECTORS // (g.taps * layer.channels), 2) if close else 2
        sizes = [even_part(vectors, most), even_part(vectors, min(most, ceil_div(vectors, layer.cores)))]
        if layer.lanes < 16 and layer.other_last and _in_place(problem, layer)[0] and not gradient:
            sizes.append(even_part(vectors, _RUN_VECTORS // layer.channels, 16 // layer.lanes))  # whole lines
        for block in sizes:
            blocks = ceil_div(vectors, block)
            pixels = 1024 if _in_place(problem, layer)[0] else CACHE_BYTES // 4 // (4 * layer.lanes * block)
            box = shared_evenly(layer, cells, max(pixels // math.prod(g.stride), tile), blocks)
            splits = min(layer.cores // math.gcd(layer.cores, blocks), cells // box) if gradient else 1
            yield Tiling(1, block, layer.channels, box, splits, tile)

    def plan(self, problem: Problem, layer: Layer, tiling: Tiling) -> WorkPlan:
        g, block, tile, spread = layer.geometry, tiling.block, tiling.tile, _spread(layer)
        stretch = tile * spread
        boxes = Boxes.of(layer.cells, tiling.box, multiple=stretch)
        in_place, vectors, phases = _in_place(problem, layer), _vectors(layer), math.prod(layer.phases)
        slab = 0 if in_place[0] else layer.slab_pixels(boxes.box) | 1
        blocks, weights = ceil_div(vectors, block), g.taps * layer.channels | 1
        columns = Columns(1, g.groups * layer.columns, _groups_per_vector(layer) * layer.columns)
        # Only adjacent taps share their loads. A tile or a vector that is not full costs no less.
        slides = g.filter[2] > layer.phases[2] and g.dilation[2] == spread and layer.strides[2] <= 2
        filled = ceil_div(boxes.box[3], stretch) * stretch / boxes.box[3]
        part = 2.5 if g.groups * layer.columns < layer.lanes else 1
        write = phases * (copy_cycles(layer.other_last) * part + 6 * (not layer.other_last))
        cycles = boxes.mean_size * (g.taps * layer.channels * (0.65 if slides else 1.3) * filled + write)
        loose = not in_place[0] and _may_read_loosely(problem, layer)
        fitted = loose and layer.lanes < 16  # with AVX-512, the estimate still counts a staged source
        staged = slab / boxes.total if fitted else slab
        cycles = (cycles + staged * copy_cycles(layer.first_last) * part) * vectors / blocks
        cycles += boxes.mean_size * phases / tile * _TILE_CYCLES
        if fitted:  # with no masks, every vector is stored in pieces
            cycles *= 1.8
        if layer.direction is Direction.BACKWARD_WEIGHTS:
            scratch = block * (slab + weights + (0 if in_place[1] else boxes.size | 1)) + 1
            return gradient_plan(layer, tiling, boxes, cycles, scratch, columns, in_place=in_place)
        strip_cells = stretch * even_part(
            ceil_div(boxes.box[3], stretch), _NEAR_VECTORS // (stretch * phases * block)
        )
        row = strip_cells * phases * block
        strip_rows = even_part(boxes.box[2], _NEAR_VECTORS // row if strip_cells >= boxes.box[3] else 1)
        scratch = (block * (slab + weights) + strip_rows * row + 1) * layer.lanes
        arguments: dict[str, Argument] = {
            "in_place": in_place[0],
            "loose": loose,
            "strip": (strip_rows, strip_cells),
            "spread": spread,
        }
        return WorkPlan(*share(layer, blocks * boxes.total, cycles, scratch), columns, boxes, arguments)


class CpuDepthwise(CpuGrouped):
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


def _in_place(problem: Problem, layer: Layer) -> tuple[bool, bool]:
    """Whether the first operand, and the weight gradient's second, can be read as whole vectors."""
    groups = _groups_per_vector(layer)
    # A last vector that is not full is loaded early, for which the weight gradient's operands must agree.
    alike = layer.direction is not Direction.BACKWARD_WEIGHTS or (layer.first_last and layer.other_last)
    overlaps = alike and layer.lanes == groups < layer.geometry.groups
    even = (layer.geometry.groups % groups == 0 or overlaps) and layer.addressable(
        problem.first_strides + problem.second_strides
    )
    return (
        even and layer.first_last and groups * layer.channels == layer.lanes,
        even and layer.other_last and groups * layer.columns == layer.lanes,
    )


def _may_read_loosely(problem: Problem, layer: Layer) -> bool:
    """Whether all boxes but the last can read the source in place, in vectors that take too many channels."""
    gathers = layer.direction is not Direction.BACKWARD_WEIGHTS
    return gathers and layer.first_last and layer.addressable(problem.first_strides)


def _spread(layer: Layer) -> int:
    """How far apart the cells of a tile lie. At the filter's dilation, they share their loads."""
    g = layer.geometry
    slides = layer.direction is not Direction.BACKWARD_WEIGHTS and g.stride[2] == 1 < g.filter[2]
    return g.dilation[2] if slides and g.dilation[2] <= min(layer.cells[3] // 3, _MOST_SPREAD) else 1


def _groups_per_vector(layer: Layer) -> int:
    return layer.lanes // max(layer.columns, layer.channels)


def _vectors(layer: Layer) -> int:
    return ceil_div(layer.geometry.groups, _groups_per_vector(layer))
