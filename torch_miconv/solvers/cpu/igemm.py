"""Implicit GEMM on register tiles. It takes every float32 and 16-bit layer."""

import enum
import functools
import math
from collections.abc import Iterable, Sequence

import torch

from torch_miconv.native import extension
from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import Sizes, ceil_div, even_part, is_dense
from torch_miconv.solvers.base import Packing
from torch_miconv.solvers.cpu import few_pixels
from torch_miconv.solvers.cpu.layer import Layer, uses_dot_product
from torch_miconv.solvers.cpu.tiled import (
    CACHE_BYTES,
    DTYPES,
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

_DEPTH = 512  # steps per product: enough to hide a tile's start and end, few enough to cache a panel
_GRADIENT_DEPTHS = (128, 100)  # the second lets a panel stay in the 32 KiB nearest cache of a narrow core
_DEPTH_BY_LINES = 48  # where each step of a gradient reads another cache line of x
_TILE_CYCLES = 40
_BY_TAP = 1  # the tile of a tiling that skips the padding, tap by tap


@functools.cache
def tile_rows(registers: int, lanes: int) -> dict[int, int]:
    """The rows of each register tile, by its vectors."""
    table = extension.variants("cpu/gemm_tiles.inc")
    return {
        vectors: rows for held, width, vectors, rows in table if held == registers and width in (0, lanes)
    }


def panel_for(vectors: int, layer: Layer) -> int:
    """The fastest panel, unless another leaves a narrow row fewer vectors over."""
    if vectors in tile_rows(layer.registers, layer.lanes):
        return vectors
    fastest = layer.registers // 8
    return even_part(vectors, fastest) if vectors < 3 * fastest else fastest


def even_block(vectors: int, most: int, panel: int) -> int:
    """A block of about `most` vectors: whole panels, unless the last block would then be much smaller."""
    whole = even_part(vectors, most, panel)
    return whole if -vectors % whole < panel // 2 + 1 else even_part(vectors, max(most, panel))


def product_cycles(rows: float, vectors: float, depth: float, panel: int, layer: Layer) -> float:
    """Of one product in csrc/cpu/gemm.h. A tile of few sums waits for its loads and its latencies."""
    tiles = math.ceil(rows / tile_rows(layer.registers, layer.lanes)[panel])
    height = rows / tiles
    step = max(height * panel / 2, (height + panel + 1) / 2, 4)
    return tiles * vectors / panel * (depth * step + _TILE_CYCLES)


class Igemm(TiledSolver):
    name = "igemm"
    kernel = "igemm"

    def terms(self, problem: Problem) -> int:
        return 1 + uses_dot_product(problem)

    def units(self, device: Device) -> Sequence[Unit]:
        kernels = ("igemm", "igemm_weights") if device.bf16_dot else ()
        return [
            *super().units(device),
            *(unit_of(kernel, device, torch.bfloat16, 2) for kernel in kernels),
            *(unit_of("few_pixels", device, dtype, 1) for dtype in DTYPES),
        ]

    def kernel_for(self, problem: Problem, config: Tiling) -> tuple[Unit, str]:
        if config.tile != few_pixels.TILE:
            return super().kernel_for(problem, config)
        suffix = "_weights" * (problem.direction is Direction.BACKWARD_WEIGHTS)
        return unit_of("few_pixels", problem.device, problem.dtype, 1), f"few_pixels{suffix}"

    def packing(self, problem: Problem, config: Tiling) -> Packing | None:
        return None if config.tile == few_pixels.TILE else super().packing(problem, config)

    def tilings(self, problem: Problem, layer: Layer) -> Iterable[Tiling]:
        if layer.direction is Direction.BACKWARD_WEIGHTS:
            return _gradient_tilings(layer, self.terms(problem))
        tilings = list(gather_tilings(layer, self.terms(problem)))
        # One vector of columns does not pay for a padded copy of many channels.
        narrow = layer.first_last and layer.columns <= layer.lanes < layer.channels
        if layer.overhangs and (narrow or _unpadded_share(layer) < 0.8):
            chunk = even_part(layer.channels, max(64, 4 * _DEPTH // layer.geometry.taps), layer.lanes)
            tilings += [each._replace(chunk=chunk, tile=_BY_TAP) for each in tilings]
            if (image := math.prod(layer.cells[1:])) <= 1024 and layer.cells[0] > layer.cores:
                tilings.append(tilings[-1]._replace(box=max(image, tilings[-1].box)))
        return [*tilings, *(few_pixels.tilings(problem, layer) if layer.geometry.taps > 1 else ())]

    def plan(self, problem: Problem, layer: Layer, tiling: Tiling) -> WorkPlan:
        if tiling.tile == few_pixels.TILE:
            return few_pixels.plan(layer, tiling)
        terms = self.terms(problem)
        reading = _reading(problem, layer, terms, layer.overhangs and tiling.tile != _BY_TAP)
        if layer.direction is Direction.BACKWARD_WEIGHTS:
            return _gradient_plan(layer, terms, reading, _y_in_place(problem, layer), tiling)
        return gather_plan(layer, terms, reading, tiling)


class Reading(enum.IntEnum):
    """How a product gets at the first operand. As in csrc/cpu/operand.h."""

    VECTORS = 0
    ROWS = 1
    IN_PLACE = 2


def _reading(problem: Problem, layer: Layer, terms: int, pads: bool) -> Reading:
    g, strides = layer.geometry, problem.first_strides
    few = layer.channels <= layer.lanes // 2
    as_stored = layer.dtype.itemsize * terms == 4 and not pads and layer.addressable(strides)
    if layer.direction is Direction.BACKWARD_WEIGHTS:
        # Its steps go from pixel to pixel, so wide pixels would cost a cache line for a few values.
        # That is worth it only where a copy would serve a single panel.
        narrow = few or (g.taps == 1 and layer.columns <= 2 * layer.lanes and layer.channels < 256)
        suits = terms == 1 and ((narrow and g.groups == 1) or not layer.first_last)
    else:
        # Planes that lie a multiple of 2 KiB apart would compete for the same few sets of the cache.
        planes = terms == 1 and (few or (strides[-1] == 1 and strides[1] % 512 != 0))
        suits = layer.channels % terms == 0 and (layer.first_last or planes)
    if as_stored and suits:
        return Reading.IN_PLACE
    gapless = (
        strides[-1] == (layer.channels if layer.first_last else 1)
        and layer.reach[2] == g.filter[2] >= layer.strides[2]
    )
    return Reading.ROWS if few and gapless and terms == 1 and g.taps > 1 else Reading.VECTORS


def _y_in_place(problem: Problem, layer: Layer) -> bool:
    """Whether any box of the weight gradient's y is already a narrow matrix of whole float vectors."""
    g = problem.geometry
    narrow = g.groups == 1 and g.k <= 6 * layer.lanes and g.k % layer.lanes == 0 and not _widest(layer)
    return narrow and problem.dtype == torch.float32 and is_dense(g.y_shape, problem.second_strides, True)


def _staged_vectors(layer: Layer, reading: Reading, box: Sizes, channels: int, terms: int = 1) -> int:
    if reading is Reading.IN_PLACE:
        return 0
    if reading is Reading.ROWS:
        return channels * (ceil_div(layer.slab_pixels(box), layer.lanes) | 1)
    return ceil_div(channels, layer.lanes) * (ceil_div(layer.slab_pixels(box), terms) | 1)


def _staging_cycles(layer: Layer, reading: Reading, channels: int) -> float:
    """For each vector. A short piece of a channels-last pixel costs its loop, or whole cache lines."""
    if not layer.first_last or reading is not Reading.VECTORS:
        return copy_cycles(layer.first_last)
    cut = channels < min(layer.channels, 32)
    return copy_cycles(True) * (3 if 2 * channels < layer.lanes else 2 if cut else 1)


def _widest(layer: Layer, terms: int = 1) -> int:
    """A squarer box stages fewer pixels twice. That counts with few columns, or with a stem's pairs."""
    costly = layer.columns <= layer.lanes < layer.channels or (terms == 2 and layer.channels <= 4)
    return 24 if costly and layer.reach[1] > 1 else 0


def _unpadded_share(layer: Layer) -> float:
    """Of all the pairs of a cell and a tap, those that read no padding."""
    g, share = layer.geometry, 1.0
    axes = zip(g.input, g.filter, g.output, g.stride, g.dilation, g.pad_low, layer.cells[1:], strict=True)
    for h, r, p, u, d, low, cells in axes:
        shifts = [tap * d - low for tap in range(0, r, ceil_div(r, 16))]  # a sample of a long filter's
        inside = sum(max(min(p, ceil_div(h - shift, u)) - max(ceil_div(-shift, u), 0), 0) for shift in shifts)
        share *= inside / (len(shifts) * cells)
    return share


def gather_tilings(layer: Layer, terms: int) -> Iterable[Tiling]:
    """Either a block's weights stay in the cache while small boxes pass, or a large box's sums do."""
    g, lanes = layer.geometry, layer.lanes
    vectors, cells, phases = ceil_div(layer.columns, lanes), math.prod(layer.cells), math.prod(layer.phases)
    panel = panel_for(vectors, layer)
    steps = _DEPTH * terms * phases // max(g.taps, phases)
    vector_bytes = 4 * lanes
    cached = CACHE_BYTES * terms // (g.taps * layer.channels * vector_bytes)
    per_core = ceil_div(vectors * g.groups, layer.cores)
    # Even a small box must be worth an item's overhead.
    small = 48 * max(
        1 if g.taps == 1 and layer.first_last else 2, 512 // (vectors * (g.taps * layer.channels + 16))
    )
    sums = CACHE_BYTES * 4 // 5 // (400 * vector_bytes)
    # A small box takes whole pixels, which lie in one run of memory.
    shapes = [(cached, small, 3 * steps), (sums, 400, steps)]
    if phases > 1 and cached < 2 * panel:  # large weights should be packed for few boxes
        shapes.append((2 * sums // phases, 400 * phases, steps // phases + lanes // 2))
    if layer.narrow_core and g.taps == 1 and not layer.first_last:
        # Each channel lies on a page of its own, and such a core translates only 64 pages quickly.
        shapes = [
            (sums // phases, 200 * phases, 64),
            (sums * math.prod(layer.strides) // phases, 200 * phases, 64),
        ]
    for most, target, depth in shapes:
        chunk = even_part(layer.channels, depth, lanes)
        for block in (even_block(vectors, most, panel), even_block(vectors, min(most, per_core), panel)):
            blocks = g.groups * ceil_div(vectors, block)
            yield Tiling(
                panel_for(block, layer),
                block,
                chunk,
                shared_evenly(layer, cells, max(target // phases, 32 if phases > 1 else 24), blocks),
            )


def gather_plan(layer: Layer, terms: int, reading: Reading, tiling: Tiling) -> WorkPlan:
    g, lanes = layer.geometry, layer.lanes
    panel, block, chunk = tiling[:3]
    boxes = Boxes.of(layer.cells, tiling.box, 0 if reading is Reading.IN_PLACE else _widest(layer, terms))
    vectors, chunks, phases = (
        ceil_div(layer.columns, lanes),
        ceil_div(layer.channels, chunk),
        math.prod(layer.phases),
    )
    blocks = ceil_div(vectors, block)
    items, width = g.groups * blocks * boxes.total, block if layer.cores > 1 else vectors / blocks
    slab = _staged_vectors(layer, reading, boxes.box, chunk, terms)
    plane = g.taps * ceil_div(chunk, terms) | 1
    boxes_per_worker = min(boxes.total, ceil_div(items, layer.cores))
    keep = boxes_per_worker > 1 and chunks * block * plane * 4 * lanes <= CACHE_BYTES * 5 // 4

    depth = g.taps * ceil_div(layer.channels, terms) / (chunks * phases)
    if tiling.tile == _BY_TAP:
        rows = boxes.mean_size * _unpadded_share(layer)
        tiles = rows / tile_rows(layer.registers, lanes)[panel] + 0.5
        full = product_cycles(
            tile_rows(layer.registers, lanes)[panel], width, depth * phases / g.taps + 4, panel, layer
        )
        listings = 1 / boxes_per_worker if boxes.box[1:] == layer.cells[1:] else 1  # whole images share one
        cycles = g.taps * (chunks * tiles * full + (4 * rows + 100) * listings + 20)
    else:
        cycles = chunks * phases * product_cycles(boxes.mean_size, width, depth, panel, layer)
    cycles += chunks * slab * terms * _staging_cycles(layer, reading, chunk)
    if slab and boxes.box[3] == 1 and g.dilation[2] > 1:  # then each pixel is staged as a run of its own
        cycles += chunks * layer.slab_pixels(boxes.box) * 60
    # Each panel reads the source again, and only a small box of it stays near. Where a group takes just a few
    # lines of each pixel, a narrow core also feels the pixels that a stride puts between the cells.
    scattered = layer.narrow_core and layer.first_last and g.groups > 1 and layer.channels <= 4 * lanes
    spread = math.prod(map(min, layer.strides, g.filter)) if scattered else 1
    far = boxes.size * spread * chunk > 1 << 15
    cycles += boxes.mean_size * layer.channels / lanes * ((2 + width / panel) * spread if far else 1)
    # A result that is prefetched a whole box ahead would push that box's sums out of the cache.
    cycles += (
        2 * boxes.mean_size * width * (chunks == 1 and boxes.size * block * 4 * lanes > CACHE_BYTES // 4)
    )
    # A transposed result passes through the writer twice, and a part of a vector is stored in pieces.
    extra = 8 * (layer.columns % lanes > 0) / blocks if layer.other_last else 6 * width
    cycles += boxes.mean_size * phases * (width * copy_cycles(layer.other_last) + extra)
    cycles += width * g.taps * layer.channels * 8 / (boxes_per_worker if keep else 1)
    if g.groups > 1 and layer.other_last and layer.columns % lanes and lanes < 16:
        cycles *= 1.35  # each group comes back to its neighbours' cache lines, and stores pieces of them

    scratch = slab + plane * (chunks * block if keep else panel)
    scratch += boxes.size * phases * panel * (ceil_div(block, panel) if chunks > 1 else 1)
    arguments: dict[str, Argument] = {"reading": reading, "keep": keep}
    return WorkPlan(*share(layer, items, cycles, scratch * lanes), Columns.of(layer), boxes, arguments)


def gradient_tilings(
    layer: Layer, panel: int, blocks: Iterable[int], sums: int, cells: int, target: int
) -> Iterable[Tiling]:
    """For each block size, tasks of at most `sums` vectors, shared out by pixels or by channels."""
    g, lanes = layer.geometry, layer.lanes
    vectors = ceil_div(layer.columns, lanes)
    for block in {even_block(vectors, most, panel) for most in blocks}:
        chunk = even_part(layer.channels, sums // (g.taps * block), lanes)
        count, chunks = g.groups * ceil_div(vectors, block), ceil_div(layer.channels, chunk)
        splits = min(cells, max(1, layer.cores // (count * chunks)))
        yield Tiling(panel, block, chunk, ceil_div(cells, ceil_div(cells, target * splits) * splits), splits)
        multiple = layer.cores // math.gcd(layer.cores, count)
        yield Tiling(
            panel,
            block,
            even_part(
                layer.channels,
                ceil_div(layer.channels, ceil_div(chunks, multiple) * multiple * lanes) * lanes,
                lanes,
            ),
            target,
        )


def _gradient_tilings(layer: Layer, terms: int) -> Iterable[Tiling]:
    lanes = layer.lanes
    panel = panel_for(ceil_div(layer.columns, lanes), layer)
    cells = ceil_div(layer.cells[0], terms) * math.prod(layer.cells[1:])
    blocks = (128 // lanes, 256 // lanes, 512 // lanes)
    depth = _GRADIENT_DEPTHS[layer.narrow_core] * (1 if layer.first_last else 2)
    if lanes < 16 <= layer.strides[2] and not layer.first_last:
        depth = _DEPTH_BY_LINES
    return gradient_tilings(layer, panel, blocks, CACHE_BYTES * 3 // 4 // (4 * lanes), cells, depth)


def gradient_plan(
    layer: Layer,
    tiling: Tiling,
    boxes: Boxes,
    box_cycles: float,
    scratch_vectors: int,
    columns: Columns,
    **arguments: Argument,
) -> WorkPlan:
    """The plan of csrc/cpu/gradient.h, given what one box of a task takes besides its sums."""
    panel, block, chunk, _, splits, _ = tiling
    tasks = (
        columns.groups * ceil_div(columns.per_group, block * columns.lanes) * ceil_div(layer.channels, chunk)
    )
    sums = ceil_div(block, panel) * panel * chunk * layer.geometry.taps
    cycles = ceil_div(boxes.total, splits) * box_cycles + sums * (12 + 3 * (splits - 1))
    return WorkPlan(
        *share(layer, tasks * splits, cycles, (sums + scratch_vectors) * layer.lanes, splits),
        columns,
        boxes,
        arguments,
    )


def _gradient_plan(layer: Layer, terms: int, reading: Reading, y_in_place: bool, tiling: Tiling) -> WorkPlan:
    g, lanes = layer.geometry, layer.lanes
    panel, block, chunk = tiling[:3]
    boxes = Boxes.of((ceil_div(layer.cells[0], terms), *layer.cells[1:]), tiling.box, _widest(layer, terms))
    vectors = ceil_div(layer.columns, lanes)
    width, channels = vectors / ceil_div(vectors, block), layer.channels / ceil_div(layer.channels, chunk)
    x_slab, y_slab = (
        _staged_vectors(layer, reading, boxes.box, chunk),
        block * (1 if y_in_place else boxes.size | 1),
    )
    cycles = product_cycles(g.taps * channels, width, boxes.mean_size, panel, layer)
    cycles += terms * x_slab * _staging_cycles(layer, reading, chunk)
    cycles += terms * y_slab * copy_cycles(layer.other_last) * (2 if 2 * layer.columns < lanes else 1)
    return gradient_plan(
        layer,
        tiling,
        boxes,
        cycles,
        x_slab + y_slab,
        Columns.of(layer),
        reading=reading,
        y_in_place=y_in_place,
    )
