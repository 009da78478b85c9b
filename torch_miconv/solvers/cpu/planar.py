"""Layers whose groups have too few result channels to fill a vector. Their pixels fill it instead."""

import math
from collections.abc import Iterable

from torch_miconv.native.program import Argument
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.layout import ceil_div, even_part
from torch_miconv.solvers.base import Packing
from torch_miconv.solvers.cpu.layer import Layer, layer_of
from torch_miconv.solvers.cpu.tiled import (
    CACHE_BYTES,
    Boxes,
    Columns,
    TiledSolver,
    Tiling,
    WorkPlan,
    share,
    shared_evenly,
)

_MOST_ROWS = 3
_DEPTH = 256  # steps per product
_TILE_CYCLES = 40
_RUN_CYCLES = 30  # to begin a row of the slab


class Planar(TiledSolver):
    name = "planar"
    kernel = "planar"
    directions = (Direction.FORWARD, Direction.BACKWARD_DATA)

    def shape_limits(self, problem: Problem) -> str | None:
        layer = layer_of(problem)
        if layer.columns >= layer.lanes:
            return f"needs fewer than {layer.lanes} result channels per group, got {layer.columns}"
        return None

    def packing(self, problem: Problem, config: Tiling) -> Packing | None:
        return None

    def tilings(self, problem: Problem, layer: Layer) -> Iterable[Tiling]:
        phases, blocks = math.prod(layer.phases), ceil_div(layer.geometry.groups, _groups_per_block(layer))
        steps = ceil_div(layer.geometry.taps, phases)
        chunk = even_part(layer.channels, min(_DEPTH // steps, 32), 16 if layer.first_last else 1)
        most = 1024 // math.prod(layer.strides) if phases == 1 else max(2048 // phases, 16 * layer.lanes)
        for target in (most, most // 4):
            cells = shared_evenly(layer, math.prod(layer.cells), max(target, 4 * layer.lanes), blocks)
            yield Tiling(1, 1, chunk, cells)
            if layer.reach[1] > 1:
                yield Tiling(1, 1, chunk, cells, tile=4 * layer.lanes)

    def plan(self, problem: Problem, layer: Layer, tiling: Tiling) -> WorkPlan:
        g, lanes, chunk = layer.geometry, layer.lanes, tiling.chunk
        boxes = Boxes.of(layer.cells, tiling.box, tiling.tile, lanes)
        groups, phases, chunks = (
            _groups_per_block(layer),
            math.prod(layer.phases),
            ceil_div(layer.channels, chunk),
        )
        blocks, columns = ceil_div(g.groups, groups), groups * layer.columns
        runs, length = layer.adjacent_rows(boxes.box)
        spans = layer.spans(boxes.box)
        # A kin's rows are padded to an odd number of cache lines, which at most triples them.
        weights = 3 * chunk * g.taps * layer.columns
        boxes_per_worker = min(boxes.total, ceil_div(blocks * boxes.total, layer.cores))
        keep = boxes_per_worker > 1 and 4 * groups * chunks * weights <= 3 * CACHE_BYTES

        # Along an axis with no dilation, the phases fall into at most three kins.
        kins = math.prod(
            u if d > 1 else min(u, 1 + (r % u > 0) + (low % u > 0))
            for u, d, r, low in zip(layer.phases, g.dilation, g.filter, g.pad_low, strict=True)
        )
        depth = g.taps * layer.channels / (phases * chunks)
        cycles = kins * chunks * _product_cycles(phases * layer.columns / kins, spans, depth, layer)
        cycles += _staging_cycles(problem, layer, runs, length, chunk if chunks > 1 else groups * chunk)
        cycles += g.taps * layer.channels * layer.columns * 1.5 / (boxes_per_worker if keep else 1)
        cycles = groups * cycles + boxes.size * phases * (12 if layer.other_last else 8)

        sums = (phases * spans | 1) * lanes
        scratch = (1 if chunks > 1 else groups) * chunk * (ceil_div(runs * length, lanes) + 1 | 1) * lanes
        scratch += (
            (groups * chunks if keep else 1) * weights + (columns + (columns > 1) * lanes) * sums + lanes
        )
        arguments: dict[str, Argument] = {"keep": keep, "spans": spans}
        work = share(layer, blocks * boxes.total, cycles * boxes.mean_size / boxes.size, scratch)
        return WorkPlan(*work, Columns(1, g.groups * layer.columns, columns), boxes, arguments)


def _groups_per_block(layer: Layer) -> int:
    return even_part(layer.geometry.groups, layer.lanes // layer.columns)


def _staging_cycles(problem: Problem, layer: Layer, runs: int, length: int, at_once: int) -> float:
    """Of one group, whose channels are among `at_once` that are staged together."""
    lanes, vectors = layer.lanes, ceil_div(length, layer.lanes)
    if problem.first_strides[-1] * layer.strides[2] == 1:
        return runs * layer.channels * (_RUN_CYCLES + 2 * vectors)
    if layer.first_last:  # by transposed squares
        return (
            runs * layer.channels / at_once * (_RUN_CYCLES + ceil_div(at_once, lanes) * vectors * 6 * lanes)
        )
    return runs * layer.channels * (_RUN_CYCLES + 3 * lanes * vectors)


def _product_cycles(rows: float, spans: int, depth: float, layer: Layer) -> float:
    """As csrc/cpu/planar.cpp cuts it. Half of the loads, or more, straddle two cache lines."""
    row_tiles = math.ceil(rows / _MOST_ROWS)
    height = rows / row_tiles
    tiles = ceil_div(spans, min(8, int((layer.registers - 1 - height) / height)))
    width = spans / tiles
    step = max(height * width / 2, (height + width * (1 + layer.lanes / 16) + 1) / 2, 4)
    return row_tiles * tiles * (depth * step + _TILE_CYCLES)
