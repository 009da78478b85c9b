"""The plans of csrc/cpu/toom_cook.cpp, `winograd`'s second kernel. A tiling's tile counts its positions."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from torch_miconv.native import extension
from torch_miconv.native.program import Argument
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.layout import Sizes, ceil_div, even_part
from torch_miconv.solvers.cpu.igemm import panel_for
from torch_miconv.solvers.cpu.layer import Layer, layer_of
from torch_miconv.solvers.cpu.tiled import (
    CACHE_BYTES,
    Boxes,
    Columns,
    Tiling,
    WorkPlan,
    copy_cycles,
    share,
    shared_evenly,
)

_MOST_CELL_TILES = 64
_STRIP_VECTORS = 128  # of results on their way to the writer, in the nearest cache
_SHARED_BYTES = 20 << 20  # of the last-level cache
_KEPT_DEPTH = 256  # channels at a time
_TILE_CYCLES = 30
_ITEM_CYCLES = 1500


class Rules(NamedTuple):
    """A row of csrc/cpu/toom_cook_rules.inc."""

    outer_results: int
    outer_taps: int
    inner_results: int
    inner_taps: int
    one_axis: int
    stride: int

    @property
    def positions(self) -> int:
        outer = (self.outer_results - 1) * self.stride + self.outer_taps
        return outer * ((self.inner_results - 1) * self.stride + self.inner_taps)

    @property
    def weights(self) -> int:
        """How many of the positions have weights of their own."""
        return (self.inner_results + 2) ** 2 if (self.inner_taps, self.stride) == (3, 2) else self.positions


class Cells(NamedTuple):
    """A cell holds a tile for each phase of the dilation."""

    rules: Rules
    size: Sizes  # in results, along the depth, height and width
    source: Sizes  # the same in the source
    halo: Sizes  # what a box reads beyond that
    counts: Sizes  # along the batch, too
    tiles: int  # in one

    @property
    def depth_positions(self) -> int:
        return self.source[0] + self.halo[0]


def _rules_for(taps: Sizes, strides: Sizes) -> list[Rules]:
    """Those that take the taps of one phase."""
    table = [Rules(*row) for row in extension.variants("cpu/toom_cook_rules.inc")]
    if taps[:2] == (1, 1) and strides == (1, 1, 1):
        return [r for r in table if r.one_axis and 1 < taps[2] <= r.outer_taps * r.inner_taps][:1]
    return [
        r
        for r in table
        if not r.one_axis
        and (taps[1:], strides[1:]) == ((r.outer_taps, r.inner_taps), (r.stride,) * 2)
        and (taps[0], strides[0]) in ((1, 1), (3, r.stride))
    ]


@functools.lru_cache(16)
def _cells(layer: Layer) -> dict[int, Cells]:
    """For each pair of rules that takes the layer, by its positions."""
    g = layer.geometry
    dilation = tuple(d if taps > 1 else 1 for taps, d in zip(g.filter, g.dilation, strict=True))
    taps, spare = zip(*map(divmod, g.filter, layer.phases), strict=True)
    if any(spare) or dilation[0] > 1 or math.prod(dilation) > (_MOST_CELL_TILES if max(g.stride) == 1 else 1):
        return {}
    if max(layer.phases) > 1 and g.filter[0] > 1:
        return {}
    # Where the padding cuts into a stride, the later phases lag one result behind.
    results = [n + (low % u > 0) for n, low, u in zip(layer.cells[1:], g.pad_low, layer.phases, strict=True)]
    found = {}
    for rules in _rules_for(taps, layer.strides):
        m, r, n, s = rules[:4]
        halved = rules.stride == 1 and (m == 2 or results[0] in (1, 2, 5, 6))
        depth = 1 if taps[0] == 1 else 2 if halved else 4
        tile, window = ((1, 1, m * n), (1, 1, r * s)) if rules.one_axis else ((depth, m, n), taps)
        size = tuple(m * d for m, d in zip(tile, dilation, strict=True))
        source = tuple(m * u for m, u in zip(size, layer.strides, strict=True))
        halo = tuple((r - u) * d for r, u, d in zip(window, layer.strides, dilation, strict=True))
        counts = (layer.cells[0], *map(ceil_div, results, size))
        found[rules.positions] = Cells(rules, size, source, halo, counts, math.prod(dilation))
    return found


def takes(problem: Problem) -> bool:
    gathers = problem.direction is not Direction.BACKWARD_WEIGHTS
    return gathers and problem.dtype == torch.float32 and bool(_cells(layer_of(problem)))


def _register_rows(layer: Layer, panel: int) -> int:
    """As PackedTiles in csrc/cpu/packed_gemm.h."""
    sums = 20 if (layer.registers, layer.lanes) == (32, 4) else layer.registers * 3 // 4
    return min(12, sums // panel)


def _kept_vectors(layer: Layer) -> int:
    """How much of its transformed weights a worker may keep, to stream them from the last-level cache."""
    return min(max(_SHARED_BYTES // layer.cores, 3 << 20), 10 << 20) // (4 * layer.lanes)


def _weight_sets(layer: Layer, cells: Cells) -> int:
    """How many planes of transformed weights a chunk of a panel has."""
    return min(cells.depth_positions, cells.size[0] + 2) * math.prod(layer.phases)


def tilings(layer: Layer) -> Iterable[Tiling]:
    """Either kept weights stream past a small box, or a large one pays for transforming them."""
    groups, vectors = layer.geometry.groups, ceil_div(layer.columns, layer.lanes)
    widest = panel_for(vectors, layer)
    per_core = ceil_div(vectors * groups, layer.cores)
    small = 24 if layer.lanes == 16 else 12
    for positions, cells in _cells(layer).items():
        fitting = _kept_vectors(layer) // (_weight_sets(layer, cells) * cells.rules.weights * layer.channels)
        # A box of short tiles or few channels must still be worth an item's overhead.
        least = small * max(
            1 + (cells.depth_positions > 1 or not layer.first_last), 2048 // (positions * layer.channels)
        )
        kept = _weight_sets(layer, cells) * cells.rules.weights * layer.channels * min(fitting, vectors)
        if kept * 4 * layer.lanes > 8 * CACHE_BYTES:
            least = max(least, 16)  # so many weights cannot stream as fast as fewer tiles would use them
        for most, tiles, depth in (
            (fitting, least, _KEPT_DEPTH),
            (vectors, 96, 1024 // layer.lanes // widest * (1 + (positions < 16))),
        ):
            for bound in (most, min(most, per_core)):
                block = even_part(vectors, bound, widest)
                blocks = groups * ceil_div(vectors, block)
                box = shared_evenly(layer, math.prod(cells.counts), ceil_div(tiles, cells.tiles), blocks)
                yield Tiling(
                    widest, block, even_part(layer.channels, depth, layer.lanes), box, tile=positions
                )


def _boxes(layer: Layer, cells: Cells, tiling: Tiling) -> Boxes:
    """Of the shape that takes the fewest register tiles, and then the squarest. Planes want long rows."""
    if not layer.first_last:
        return Boxes.of(cells.counts, tiling.box, 0 if cells.rules.one_axis else 16)
    rows = _register_rows(layer, tiling.panel)
    shapes = (
        Boxes.of(cells.counts, tiling.box, widest) for widest in (4, 6, 8, 12, 0)[4 * cells.rules.one_axis :]
    )
    return min(shapes, key=lambda b: (b.total * ceil_div(b.size * cells.tiles, rows), b.box[2] + b.box[3]))


def plan(problem: Problem, layer: Layer, tiling: Tiling) -> WorkPlan:
    g, lanes = layer.geometry, layer.lanes
    panel, block, chunk, _, _, positions = tiling
    cells, phases = _cells(layer)[positions], math.prod(layer.phases)
    boxes, planes, deep = _boxes(layer, cells, tiling), cells.depth_positions, cells.depth_positions > 1
    vectors, x_vectors = ceil_div(layer.columns, lanes), ceil_div(layer.channels, lanes)
    blocks, panels, chunks = ceil_div(vectors, block), ceil_div(block, panel), ceil_div(layer.channels, chunk)
    items, tiles = g.groups * blocks * boxes.total, boxes.size * cells.tiles
    boxes_per_worker = min(boxes.total, ceil_div(items, layer.cores))
    weights = cells.rules.weights * (ceil_div(chunk, 4) * 4 * panel | 1)
    kept = _weight_sets(layer, cells) * panels * chunks * weights
    keep = boxes_per_worker > 1 and kept <= _kept_vectors(layer) * 9 // 8
    in_place = layer.first_last and layer.channels % lanes == 0 and layer.addressable(problem.first_strides)

    n, d, h, w = boxes.box
    row = w * cells.source[2] + cells.halo[2]
    slab = x_vectors * (n * d * (h * cells.source[1] + cells.halo[1]) * row | 1)
    sums = deep * panels * panel * boxes.size * cells.size[1] * cells.size[2]
    patches, products = positions * (x_vectors * (tiles | 1) | 1), positions * (tiles * panel | 1)
    cell_vectors = cells.size[not deep] * cells.size[2] * panel
    shortest = 1 if layer.other_last else ceil_div(2 * lanes, cells.size[2])
    strip = even_part(w, max(_STRIP_VECTORS // cell_vectors, shortest))
    scratch = (
        (planes + deep) * (max(slab, sums) | 1)
        + deep * (planes * row + g.filter[1] * g.filter[2] * chunk)
        + strip * cell_vectors
    )
    scratch += (chunks * block if deep or phases > 1 else 1) * (g.taps * chunk | 1)
    scratch += (kept if keep else weights) + patches + products

    transform = 6 if lanes == 16 else 4  # per position; the second-level cache is no wider for AVX-512
    mean, width = boxes.mean_size * cells.tiles, vectors / blocks
    calls = math.ceil(mean / _register_rows(layer, panel))
    step = max(mean / calls * panel / 2, (mean / calls + panel + 1) / 2, 4) + 0.5
    step *= 1.12 if (patches + products) * 4 * lanes > CACHE_BYTES else 1
    cycles = (
        planes
        * phases
        * positions
        * width
        * (calls / panel * (layer.channels * step + chunks * _TILE_CYCLES))
    )
    cycles += planes * positions * mean * (x_vectors + phases * width) * transform
    cycles += (
        planes
        * slab
        * ((deep or not in_place) * copy_cycles(layer.first_last) + (1 if layer.first_last else 6))
    )
    # Each phase of a channels-first result is written an element at a time.
    write = copy_cycles(layer.other_last) + 1 if layer.other_last or layer.phases[2] == 1 else 20 * lanes
    cycles += boxes.mean_size * math.prod(cells.size) * phases * width * write + _ITEM_CYCLES
    transforms = planes * phases * (cells.rules.weights * (transform - 1) + deep * 45) + g.taps * 8
    transforms += keep * _weight_sets(layer, cells) * cells.rules.weights * 8  # stored beyond the cache
    cycles += width * layer.channels * transforms / (boxes_per_worker if keep else 1)

    arguments: dict[str, Argument] = {
        "rules": cells.rules,
        "depth_tile": cells.size[0],
        "keep": keep,
        "in_place": in_place,
        "strip": strip,
    }
    return WorkPlan(*share(layer, items, cycles, scratch * lanes), Columns.of(layer), boxes, arguments)
