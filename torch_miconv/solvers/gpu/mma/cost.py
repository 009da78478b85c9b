"""Which configs suit a GEMM on `mma.sync`, and how long each takes. The rates were fitted on Hopper."""

import math
from typing import NamedTuple

from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.mma.gemm import MOST_TERMS, MmaConfig, MmaGemm, MmaVariant, variants

# Of a busy multiprocessor. A step takes time for its products, for its copies, and to issue it.
SECONDS_PER_PRODUCT_BYTE = 1.99e-13  # for each sum, and each byte of depth
_SECONDS_PER_COPY = 5.02e-11
_SECONDS_PER_STEP = 5.06e-8
_BACKWARD_DATA_STEPS = 1.16
_BACKWARD_WEIGHTS_STEPS = 1.16
_SECONDS_PER_STORED_SUM = 9.95e-11
_NARROW_STORES = 0.464  # the extra for each further copy in 16 bytes
_STORES_BY_ELEMENTS = 2.68
_SECONDS_PER_EPILOGUE_SUM = 3.94e-11
_SECONDS_PER_TILE = 2.37e-7
_PERSISTENT_STORES = 0.716  # the share that is left where the next tile's copies run meanwhile
_UNEVEN_DEALING = 0.0612  # the extra where a multiprocessor has room for more than its share

# Of a thread block that has nothing to overlap with.
_LONE_STEPS = 1.2
_LATENCY_SECONDS = 8.12e-7
_LONE_STORES = 1.08

_JOIN_SECONDS = 2.54e-6
_JOIN_SECONDS_PER_SUM = 6.62e-11  # of each part of one tile, in forward and backward-data
_SECONDS_PER_PARTIAL_BYTE = 1.78e-13
_FINE_JOIN_SECONDS = 3.08e-6

_LEAST_BYTES_PER_SPLIT = 256


class _Tiled(NamedTuple):
    """A GEMM under one variant."""

    variant: MmaVariant
    resident: int  # thread blocks on a multiprocessor
    cores: int
    tiles: int
    steps: int
    step: float
    store: float
    memory: float
    weights: bool

    def seconds(self, left: int, splits: int, blocks: int = 0) -> float:
        """`left` tiles are split. `blocks` counts the thread blocks, if they are fewer than the tiles."""
        v, resident, cores, tiles, steps, step, store, memory, weights = self
        lone_step = common.overlapped(step * _LONE_STEPS, _LATENCY_SECONDS / (v.stages - 1))
        if blocks:  # nothing keeps those with the most tiles from sharing a multiprocessor
            rounds, store = ceil_div(tiles, blocks), store * _PERSISTENT_STORES
            busy = resident * rounds * (steps * step + store)
            lone = rounds * (steps * lone_step + store * _LONE_STORES)
        else:
            whole, parts, share = tiles - left, left * splits, ceil_div(steps, splits)
            busy = ceil_div(whole, cores) * (steps * step + store) + ceil_div(parts, cores) * (
                share * step + store
            )
            if cores < whole + parts <= (resident - 1) * cores:
                busy *= 1 + _UNEVEN_DEALING
            lone = (steps if whole else share) * lone_step + store * _LONE_STORES
        seconds = common.overlapped(max(busy, lone), memory)
        if not left:
            return seconds
        sums = splits * v.tile_m * v.tile_n
        joining = _FINE_JOIN_SECONDS if weights else _JOIN_SECONDS + sums * _JOIN_SECONDS_PER_SUM
        return seconds + joining + 4 * left * sums * _SECONDS_PER_PARTIAL_BYTE


def _tiled(gemm: MmaGemm, problem: Problem, v: MmaVariant, memory: float) -> _Tiled:
    (rows, columns, depth), size = gemm.sizes(), problem.dtype.itemsize
    weights, sums = gemm.direction is Direction.BACKWARD_WEIGHTS, v.tile_m * v.tile_n
    copies = (v.tile_m + v.tile_n) * v.line // v.copy
    step = sums * v.line * SECONDS_PER_PRODUCT_BYTE + copies * _SECONDS_PER_COPY + _SECONDS_PER_STEP
    if gemm.direction is not Direction.FORWARD:
        step *= _BACKWARD_WEIGHTS_STEPS if weights else _BACKWARD_DATA_STEPS
    per_sum = _SECONDS_PER_STORED_SUM * (1 + _NARROW_STORES * (16 // v.copy - 1))
    if gemm.stores_by_elements():
        per_sum *= _STORES_BY_ELEMENTS
    epilogue = problem.epilogue
    extras = bool(epilogue.inputs) + bool(epilogue.add) + epilogue.statistics
    store = sums * (per_sum + extras * _SECONDS_PER_EPILOGUE_SUM) + _SECONDS_PER_TILE
    tiles = ceil_div(rows, v.tile_m) * ceil_div(columns, v.tile_n) * gemm.phases * gemm.g.groups
    steps = ceil_div(depth * size, v.line)
    return _Tiled(
        v, v.resident(problem.device), problem.device.cores, tiles, steps, step, store, memory, weights
    )


def _split_counts(gemm: MmaGemm, tiled: _Tiled, left: int) -> set[int]:
    """Those with which the `left` tiles just fill some number of waves."""
    v, depth = tiled.variant, gemm.sizes()[2]
    if not left:
        return {1}
    fitting = common.PARTIAL_SUMS_BYTES // (4 * left * v.tile_m * v.tile_n)
    most, least = min(tiled.steps * v.line // _LEAST_BYTES_PER_SPLIT, fitting), ceil_div(depth, MOST_TERMS)
    waves = range(1, tiled.resident + 1 + 3 * (2 * left > tiled.cores))
    counts = (1, *(count * tiled.cores // left for count in waves))
    return {max(min(max(count, least), most), 1) for count in counts}


def estimates(gemm: MmaGemm, problem: Problem) -> dict[MmaConfig, float]:
    """The seconds of each config that copies as the GEMM's operands allow, less the launch."""
    g, memory, found = gemm.g, common.traffic_seconds(problem), {}
    if gemm.direction is not Direction.BACKWARD_DATA:  # a stride may pass over pixels
        read = 1 / math.prod(max(stride / taps, 1) for stride, taps in zip(g.stride, g.filter, strict=True))
        memory -= (1 - read) * gemm.first.numel * problem.dtype.itemsize / common.MEMORY_BYTES_PER_SECOND
    for v in variants():
        if v.copy != gemm.run * problem.dtype.itemsize:
            continue
        tiled = _tiled(gemm, problem, v, memory)
        left = gemm.left_over(tiled.tiles, v, problem.device)
        for splits in _split_counts(gemm, tiled, left):
            found[MmaConfig(*v[:4], splits, 0)] = tiled.seconds(left * (splits > 1), splits)
        if (
            not tiled.weights
            and (blocks := gemm.persistent_blocks(tiled.tiles, v, problem.device)) < tiled.tiles
        ):
            found[MmaConfig(*v[:4], 1, 1)] = tiled.seconds(0, 1, blocks)
    return found
