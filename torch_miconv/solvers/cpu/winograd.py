"""Winograd's F(2×2, 3×3) and F(4×4, 3×3), which need 2.25 and 4 times fewer multiplications."""

import math
from collections.abc import Iterable, Sequence

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import Sizes, ceil_div, even_part
from torch_miconv.solvers.cpu import toom_cook
from torch_miconv.solvers.cpu.igemm import gradient_plan, gradient_tilings, panel_for, product_cycles
from torch_miconv.solvers.cpu.layer import Layer, layer_of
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

_TILES = (4, 2)
_WIDEST_PIXELS = 64  # of a box: a squarer one stages fewer pixels twice
_STAGED_VECTORS = 4  # as in csrc/cpu/winograd.h
_TRANSFORM_CYCLES = 4  # per position
_KEPT_BYTES = 3 << 20  # of transformed weights per worker, which then stream from the last-level cache


class Winograd(TiledSolver):
    name = "winograd"
    kernel = "winograd"

    def shape_limits(self, problem: Problem) -> str | None:
        g = problem.geometry
        if not _is_plain(problem) and not toom_cook.takes(problem):
            filter_, stride, dilation = (
                "×".join(map(str, each)) for each in (g.filter, g.stride, g.dilation)
            )
            return f"has no rule here for filter {filter_}, stride {stride} and dilation {dilation}"
        channels = g.c // g.groups
        return None if channels > 8 else f"needs more than 8 input channels per group, got {channels}"

    def kernel_for(self, problem: Problem, config: Tiling) -> tuple[Unit, str]:
        if config.tile in _TILES:
            return super().kernel_for(problem, config)
        return unit_of("toom_cook", problem.device, torch.float32, 1), "toom_cook"

    def units(self, device: Device) -> Sequence[Unit]:
        return [*super().units(device), unit_of("toom_cook", device, torch.float32, 1)]

    def tilings(self, problem: Problem, layer: Layer) -> Iterable[Tiling]:
        if _is_plain(problem):
            tilings = _gradient_tilings if layer.direction is Direction.BACKWARD_WEIGHTS else _gather_tilings
            yield from (tiling._replace(tile=tile) for tile in _TILES for tiling in tilings(layer, tile))
        if _by_toom_cook(problem):
            yield from toom_cook.tilings(layer)

    def plan(self, problem: Problem, layer: Layer, tiling: Tiling) -> WorkPlan:
        if tiling.tile not in _TILES:
            return toom_cook.plan(problem, layer, tiling)
        if layer.direction is Direction.BACKWARD_WEIGHTS:
            return _gradient_plan(layer, tiling)
        plan = _gather_plan(layer, tiling)
        return plan._replace(cycles=plan.cycles * 1.3) if _by_toom_cook(problem) else plan


def _is_plain(problem: Problem) -> bool:
    g = problem.geometry
    return g.filter[-2:] == (3, 3) and max(*g.stride, *g.dilation) == 1


def _by_toom_cook(problem: Problem) -> bool:
    """On plain 2-D layers it is faster only for many channels-last pixels, and is unmeasured with AVX-512."""
    if _is_plain(problem) and problem.geometry.taps == 9:
        layer = layer_of(problem)
        suits = layer.first_last and layer.other_last and math.prod(layer.cells) >= 1024
        if problem.device.isa == "avx512" or not suits:
            return False
    return toom_cook.takes(problem)


def _copy_cycles(layer: Layer, channels_last: bool) -> float:
    """A narrow core waits for each line of a group that takes just one from every pixel."""
    scattered = layer.narrow_core and layer.geometry.groups > 1 and layer.channels <= layer.lanes
    return copy_cycles(channels_last) + 16 * (scattered and channels_last)


def _tiles(layer: Layer, tile: int) -> Sizes:
    n, d, h, w = layer.cells
    return n, d, ceil_div(h, tile), ceil_div(w, tile)


def _boxes(layer: Layer, tiling: Tiling) -> tuple[Boxes, int]:
    """The boxes of tiles, and the pixels of one's slab."""
    boxes = Boxes.of(_tiles(layer, tiling.tile), tiling.box, _WIDEST_PIXELS // tiling.tile)
    n, d, h, w = boxes.box
    return boxes, n * (d + layer.geometry.filter[0] - 1) * (h * tiling.tile + 2) * (w * tiling.tile + 2)


def _gather_tilings(layer: Layer, tile: int) -> Iterable[Tiling]:
    g, lanes, positions = layer.geometry, layer.lanes, (tile + 2) ** 2
    vectors, tiles = ceil_div(layer.columns, lanes), math.prod(_tiles(layer, tile))
    kept = tiles > 64 and positions * g.filter[0] * layer.channels * vectors * 4 * lanes <= _KEPT_BYTES
    # A narrow panel lets its weights and its products, at every position, share the cache. But its loads take
    # more issue slots than a narrow core has to spare.
    wide = layer.narrow_core and vectors % 4 == 0 and (kept or tiles <= 64)
    wide |= layer.registers > 4 * lanes  # NEON's vectors are short
    panel = panel_for(vectors, layer) if vectors <= 3 else 4 if wide else 2
    chunk = even_part(layer.channels, (128 if kept else 64) // (g.filter[0] << wide), lanes)
    for block in (vectors, even_part(vectors, ceil_div(vectors * g.groups, layer.cores), panel)):
        box = shared_evenly(layer, tiles, 32 if kept else 64, g.groups * ceil_div(vectors, block))
        yield Tiling(panel, block, chunk, box)


def _gather_plan(layer: Layer, tiling: Tiling) -> WorkPlan:
    g, lanes = layer.geometry, layer.lanes
    panel, block, chunk, _, _, tile = tiling
    positions, depth_taps = (tile + 2) ** 2, g.filter[0]
    boxes, slab = _boxes(layer, tiling)
    vectors, chunks = ceil_div(layer.columns, lanes), ceil_div(layer.channels, chunk)
    blocks = ceil_div(vectors, block)
    items, width, depth = g.groups * blocks * boxes.total, vectors / blocks, depth_taps * layer.channels
    boxes_per_worker = min(boxes.total, ceil_div(items, layer.cores))
    weights = positions * (panel * (depth_taps * chunk | 1) | 1)
    kept = weights * chunks * ceil_div(block, panel)
    keep = boxes_per_worker > 1 and kept * 4 * lanes <= _KEPT_BYTES * 9 // 8

    transform = positions * _TRANSFORM_CYCLES
    cycles = positions * chunks * product_cycles(boxes.mean_size, width, depth / chunks, panel, layer)
    if not keep:
        cycles *= 1.25  # the patches come from the last-level cache for every panel
    elif layer.narrow_core and kept * 4 * lanes > 3 * CACHE_BYTES:
        cycles *= 1.15  # the weights do, for every box
    cycles += ceil_div(layer.channels, lanes) * (
        slab * _copy_cycles(layer, layer.first_last) + boxes.mean_size * depth_taps * transform
    )
    cycles += boxes.mean_size * width * (transform + tile * tile * _copy_cycles(layer, layer.other_last))
    # The transformed weights pass through the second-level cache, which is slow on a narrow core.
    cycles += (
        width
        * depth
        * (9 * 8 + positions * (10 if layer.narrow_core else 2))
        / (boxes_per_worker if keep else 1)
    )

    scratch = _STAGED_VECTORS * (slab | 1) + (g.taps * chunk | 1) + (kept if keep else weights)
    scratch += positions * (
        chunks * (depth_taps * ceil_div(chunk, lanes) * boxes.size | 1) + (boxes.size * panel | 1)
    )
    scratch += tile * tile * boxes.box[3] * panel
    return WorkPlan(*share(layer, items, cycles, scratch * lanes), Columns.of(layer), boxes, {"keep": keep})


def _gradient_tilings(layer: Layer, tile: int) -> Iterable[Tiling]:
    lanes = layer.lanes
    panel = panel_for(ceil_div(layer.columns, lanes), layer)
    tiles, depth = math.prod(_tiles(layer, tile)), 128 if lanes == 8 else 64
    return gradient_tilings(layer, panel, (256 // lanes,), 5 * CACHE_BYTES // (4 * lanes), tiles, depth)


def _gradient_plan(layer: Layer, tiling: Tiling) -> WorkPlan:
    g, lanes = layer.geometry, layer.lanes
    panel, block, chunk, _, _, tile = tiling
    positions, depth_taps = (tile + 2) ** 2, g.filter[0]
    boxes, slab = _boxes(layer, tiling)
    vectors, x_vectors = ceil_div(layer.columns, lanes), ceil_div(chunk, lanes)
    width, channels = vectors / ceil_div(vectors, block), layer.channels / ceil_div(layer.channels, chunk)

    transform = positions * _TRANSFORM_CYCLES
    cycles = (
        positions
        * depth_taps
        * x_vectors
        * product_cycles(channels / x_vectors, width, boxes.mean_size, panel, layer)
    )
    cycles += x_vectors * (
        slab * _copy_cycles(layer, layer.first_last) + boxes.mean_size * depth_taps * transform
    )
    cycles += width * boxes.mean_size * (tile * tile * _copy_cycles(layer, layer.other_last) + transform)
    cycles += width * channels * depth_taps * transform

    plane = boxes.size | 1
    scratch = _STAGED_VECTORS * (slab | 1) + panel * (tile * tile * boxes.size | 1)
    scratch += positions * (x_vectors * depth_taps * plane + (panel * plane | 1) + (lanes * panel | 1))
    return gradient_plan(layer, tiling, boxes, cycles, scratch, Columns.of(layer))
