"""Pixels in the lanes: for groups that fill vectors badly, and for shallow channels-first layers."""

import math
from collections.abc import Iterable

from torch_miconv.native.program import Argument
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.layout import Sizes, ceil_div, even_part
from torch_miconv.solvers.base import Packing
from torch_miconv.solvers.cpu.igemm import gradient_plan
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

_MOST_ROWS = 3  # of a register tile
_MOST_VECTORS = 8  # of columns in a block, at three quarters of the lanes each
_STREAMED_VECTORS = 64  # the same, where a tile is written at once
_PIXEL_CHANNELS = 32  # of neighbouring groups, which share the cache lines of a channels-last pixel
_NEAR_FLOATS = 12288  # of a source that every tile reads again
_DEPTH = 256  # steps per product
_SHALLOW = 64  # steps, beyond which the transposes of the other solvers cost little
_TILE_CYCLES = 40
_RUN_CYCLES = 60  # to begin a row of the slab
_GROUP_CYCLES = 150


class Planar(TiledSolver):
    name = "planar"
    kernel = "planar"

    def shape_limits(self, problem: Problem) -> str | None:
        layer = layer_of(problem)
        if layer.columns < layer.lanes:
            return None
        if layer.direction is Direction.BACKWARD_WEIGHTS:
            return f"needs fewer than {layer.lanes} output channels per group, got {layer.columns}"
        shallow = layer.geometry.taps * layer.channels <= _SHALLOW * math.prod(layer.phases)
        if layer.columns <= 2 * layer.lanes or (shallow and not layer.other_last):
            return None
        return f"needs at most {2 * layer.lanes} result channels per group, or short sums and channels-first"

    def packing(self, problem: Problem, config: Tiling) -> Packing | None:
        return None

    def tilings(self, problem: Problem, layer: Layer) -> Iterable[Tiling]:
        g, lanes, phases, cells = layer.geometry, layer.lanes, math.prod(layer.phases), math.prod(layer.cells)
        gradient = layer.direction is Direction.BACKWARD_WEIGHTS
        chunk = even_part(
            layer.channels, min(_DEPTH // ceil_div(g.taps, phases), 32), 16 if layer.first_last else 1
        )
        if not gradient and _in_place(problem, layer):  # each channel is a stream of its own
            chunk = even_part(layer.channels, 8)
        streams = _streams(problem, layer, chunk)
        columns, block = _blocks(layer, streams)
        tasks = g.groups * ceil_div(layer.channels, chunk)
        blocks = tasks if gradient else columns.groups * ceil_div(columns.per_group, block * columns.lanes)
        most = 1024 // math.prod(layer.strides) if phases == 1 else max(2048 // phases, 16 * lanes)
        targets = (most, most // 4)[block > 2 :]
        if streams and block > 2:
            targets = (max(min(_NEAR_FLOATS // layer.channels, 2048), 64 * lanes),)
        for target in targets:
            box = shared_evenly(layer, cells, max(target, 4 * lanes), blocks)
            splits = min(max(1, layer.cores // tasks), cells // box) if gradient else 1
            for widest in (0, 4 * lanes)[: 1 + (layer.reach[1] > 1 and layer.cells[3] > 4 * lanes)]:
                yield Tiling(1, 1 if gradient else block, chunk, box, splits, widest)

    def plan(self, problem: Problem, layer: Layer, tiling: Tiling) -> WorkPlan:
        boxes = Boxes.of(layer.cells, tiling.box, tiling.tile, layer.lanes)
        gradient = layer.direction is Direction.BACKWARD_WEIGHTS
        return (_gradient_plan if gradient else _gather_plan)(problem, layer, tiling, boxes)


def _by_runs(problem: Problem, layer: Layer) -> bool:
    """Whether the sums go to the result as they lie."""
    epilogue = problem.epilogue
    return not ((layer.other_last and problem.shapes[2][1] > 1) or epilogue.statistics or epilogue.keep_sums)


def _streams(problem: Problem, layer: Layer, chunk: int) -> bool:
    adjacent = problem.result_strides[-1] == 1 and problem.epilogue.destination_strides is None
    return _by_runs(problem, layer) and adjacent and chunk >= layer.channels and max(layer.phases) == 1


def _blocks(layer: Layer, streams: bool = False) -> tuple[Columns, int]:
    """A block is whole groups, or a part of one. Also returns its vectors."""
    groups = layer.geometry.groups
    together = min(groups, _PIXEL_CHANNELS // max(layer.columns, layer.channels))
    if layer.other_last and together > 1 and together * layer.columns > layer.lanes:
        return Columns(1, groups * layer.columns, 1), even_part(groups, together) * layer.columns
    if layer.columns <= layer.lanes:
        return Columns(
            1, groups * layer.columns, even_part(groups, layer.lanes // layer.columns) * layer.columns
        ), 1
    lanes = layer.lanes * 3 // 4
    most = _STREAMED_VECTORS if streams else _MOST_VECTORS
    return Columns(groups, layer.columns, lanes), even_part(ceil_div(layer.columns, lanes), most)


def _in_place(problem: Problem, layer: Layer) -> bool:
    """Whether rows of the source serve as they lie. A copy pays where several tiles read it."""
    g = layer.geometry
    plain = g.taps == max(g.stride) == 1 and g.input == g.output and not any(g.pad_low)
    floats = layer.dtype.itemsize == 4 and problem.first_strides[-1] == 1 < problem.shapes[0][-1]
    return plain and floats and layer.columns <= _MOST_ROWS


def _plane_vectors(layer: Layer, pixels: int) -> int:
    return ceil_div(pixels, layer.lanes) + 1 | 1


def _gather_plan(problem: Problem, layer: Layer, tiling: Tiling, boxes: Boxes) -> WorkPlan:
    g, lanes, chunk, phases = layer.geometry, layer.lanes, tiling.chunk, math.prod(layer.phases)
    columns, chunks = _blocks(layer)[0], ceil_div(layer.channels, chunk)
    width = min(tiling.block * columns.lanes, columns.per_group)
    groups, rows = ceil_div(width, layer.columns), min(width, layer.columns)
    items = columns.groups * ceil_div(columns.per_group, width) * boxes.total
    (runs, length), spans = layer.adjacent_rows(boxes.box), layer.spans(boxes.box)
    weights = 3 * chunk * g.taps * rows  # padding a kin's rows at most triples them
    boxes_per_worker = min(boxes.total, ceil_div(items, layer.cores))
    keep = boxes_per_worker > 1 and 4 * groups * chunks * weights <= 3 * CACHE_BYTES

    # Along an axis with no dilation, the phases fall into at most three kins.
    axes = zip(layer.phases, g.dilation, g.filter, g.pad_low, strict=True)
    kins = math.prod(u if d > 1 else min(u, 1 + (r % u > 0) + (low % u > 0)) for u, d, r, low in axes)
    depth = g.taps * layer.channels / (phases * chunks)
    cycles = kins * chunks * _product_cycles(layer, phases * rows / kins, spans, depth) + _GROUP_CYCLES
    packs = (
        phases > 1 or layer.dtype.itemsize < 4 or (g.taps > 1 and layer.direction is not Direction.FORWARD)
    )
    at_once = chunk if chunks > 1 else groups * chunk
    in_place = _in_place(problem, layer) and boxes.size == boxes.box[3]
    cycles += (
        (0.3 if in_place else 1)
        * layer.channels
        * _staging_cycles(layer, problem.first_strides, layer.strides[2], runs, length, at_once)
    )
    cycles += g.taps * layer.channels * rows * 1.5 * packs / (boxes_per_worker if keep else 1)
    pixels = boxes.size * phases
    if not _by_runs(problem, layer):
        write: float = pixels * ceil_div(width, lanes) * (12 if layer.other_last else 18)
    else:
        lines = pixels / (boxes.box[3] * layer.phases[2])
        write = width * (
            pixels * (2.5 / lanes + 1.5 * (layer.phases[2] > 1)) + lines * 15 * layer.phases[2] + _TILE_CYCLES
        )
    cycles = (groups * cycles + write) * boxes.mean_size / boxes.size
    if g.taps == 1 and lanes == 16:  # a single tap leaves the planes' streams no arithmetic to hide behind
        cycles *= 1.35

    scratch = (
        at_once * _plane_vectors(layer, runs * length) * lanes + (groups * chunks if keep else 1) * weights
    )
    held = min(width, _MOST_ROWS) if _streams(problem, layer, chunk) else width
    scratch += (held + lanes) * (phases * spans | 1) * lanes + 2 * lanes
    arguments: dict[str, Argument] = {"keep": keep, "spans": spans, "in_place": in_place}
    arguments["streams"] = _streams(problem, layer, chunk)
    return WorkPlan(*share(layer, items, cycles, scratch), columns, boxes, arguments)


def _gradient_plan(problem: Problem, layer: Layer, tiling: Tiling, boxes: Boxes) -> WorkPlan:
    chunk, entries, (runs, length) = (
        tiling.chunk,
        layer.geometry.taps * tiling.chunk,
        layer.adjacent_rows(boxes.box),
    )
    lines = boxes.size // boxes.box[3]
    cycles = _product_cycles(layer, layer.columns, entries, lines * (boxes.box[3] // layer.lanes + 2))
    cycles += entries * layer.columns * 4 + _GROUP_CYCLES
    cycles += chunk * _staging_cycles(layer, problem.first_strides, layer.strides[2], runs, length, chunk)
    cycles += layer.columns * _staging_cycles(
        layer, problem.second_strides, 1, lines, boxes.box[3], layer.columns
    )
    scratch = chunk * _plane_vectors(layer, runs * length) + layer.columns * _plane_vectors(layer, boxes.size)
    return gradient_plan(
        layer, tiling, boxes, cycles * boxes.mean_size / boxes.size, scratch, Columns.of(layer)
    )


def _staging_cycles(layer: Layer, strides: Sizes, step: int, runs: int, length: int, at_once: int) -> float:
    """Of one channel, among `at_once` that are staged together."""
    lanes, vectors, apart = layer.lanes, ceil_div(length, layer.lanes), strides[-1] * step
    if apart <= 2:
        each = 3.0 * apart
    else:  # by transposed squares, or an element at a time
        each = ceil_div(at_once, lanes) * 6 * lanes / at_once if strides[1] == 1 else 3 * lanes
    return runs * (_RUN_CYCLES / at_once + 8 + vectors * each)


def _product_cycles(layer: Layer, rows: float, vectors: int, depth: float) -> float:
    """As csrc/cpu/planar.cpp cuts it. Half of the vectors, or more, straddle two cache lines."""
    row_tiles = math.ceil(rows / _MOST_ROWS)
    height = rows / row_tiles
    tiles = ceil_div(vectors, min(8, int((layer.registers - 1 - height) / height)))
    width = vectors / tiles
    step = max(height * width / 2, (height + width * (1 + layer.lanes / 16) + 1) / 2, 4)
    return row_tiles * tiles * (depth * step + _TILE_CYCLES)
