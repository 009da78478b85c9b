"""Which configs suit a Hopper GEMM, and how long each takes. The rates were fitted on an H200."""

import functools
import math
from collections.abc import Sequence

import torch

from torch_miconv.native import extension
from torch_miconv.native.program import View
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.gpu.common import LAUNCH_SECONDS, MEMORY_BYTES_PER_SECOND, overlapped
from torch_miconv.solvers.gpu.sm90.gemm import CLUSTER_SIZES, Gemm, GemmConfig, Storing, joins_in_cluster
from torch_miconv.solvers.gpu.sm90.tensor_map import LINE_BYTES

_SQUARE = 128 * 128  # sums, for which the times below are given

# A step takes the longest of its products, its loads and the time to issue it.
_PRODUCT_SECONDS = {1: 0.263e-6, 2: 0.199e-6}  # by the number of teams
_POWER_LIMIT = 0.18  # the extra where all multiprocessors work
# A long kernel runs at the power limit, where it pays for its products and its loads together. Its thread
# blocks also drift apart, so that L2 merges fewer of their requests. With two teams and a filter's long sum,
# they do so at any number of columns.
_LONG_SECONDS, _SUSTAINED_PRODUCT_SECONDS = 130e-6, 0.27e-6
_SUSTAINED_A_LINE_SECONDS, _SUSTAINED_B_LINE_SECONDS = 0.4e-9, 0.22e-9
_DRIFTING_TRAFFIC, _MERGED_COLUMNS = 0.1, 4
_NARROW_PRODUCTS = 1.34  # with 64 columns, shared memory is the limit
_BANDED_PRODUCTS = 0.5
_A_LINE_SECONDS, _B_LINE_SECONDS = 0.91e-9, 1.17e-9
_SHORT_LINE_SECONDS = 1.32e-9  # TMA is slow to fill a line up with zeros
_STRADDLING_LINE_SECONDS = 0.77e-9  # and to read one that is not aligned
_DEEP_LINE_SECONDS = 0.6e-9  # the extra for a line of x in backward-weights, where the filter spans planes
_TRANSPOSED_LINE_SECONDS = 1.85e-9
_LEAST_STEP_SECONDS = (0.16e-6, 0.225e-6)  # the second is for backward-weights
_TURNS = 1.056  # teams that hand over leave the matrix units idle for a moment
_FEW_STAGES = 0.16  # the loss where resident weights cost the ring stages, and leave fewer than steps

# Of a store by two warpgroups.
_STORE_SECONDS = (0.85e-6, 0.42e-6)  # the second is for backward-weights
_STORING_BY_ELEMENTS = 1.5
_STORING_BY_WARPGROUPS = {1: 2.33, 2: 1, 3: 0.76}
_TILE_SECONDS = 0.64e-6
_AFFINE_SECONDS, _MOMENTS_SECONDS, _RESIDUAL_SECONDS = 0.17e-6, 0.37e-6, 0.45e-6
_RESIDUAL_WAIT_SECONDS = 0.48e-6
_ACTIVATION_SECONDS = {
    "identity": 0,
    "relu": 0,
    "clipped_relu": 0,
    "leaky_relu": 0.45e-6,
    "silu": 0.9e-6,
    "snake": 0.77e-6,
}
_OTHER_ACTIVATION_SECONDS = 1.3e-6

_JOIN_SECONDS, _JOINED_EPILOGUE_SECONDS = 2.4e-6, 0.1e-6
_PARTIAL_BYTES_PER_SECOND = 2.96e12
_CLUSTER_SECONDS, _MEMBER_SECONDS, _SENDING_SECONDS = 0.54e-6, 0.125e-6, 2.15e-6

# The extra traffic of a tensor that several tiles read, and of one that they cut within 64-byte bursts.
_SHARED_TRAFFIC, _RAGGED_TRAFFIC = 0.02, 0.2
_IDLE_CORES = 0.24  # the extra time for memory, where few multiprocessors ask it
_LAST_STORE = 0.17  # the share of a tile's store during which memory idles

_LEAST_STEPS_PER_SPLIT = 2
_RING_KIB, _LEAST_STAGES = {2: 192, 3: 176}, 3  # by the number of warpgroups


def _pass_seconds(view: View) -> float:
    """To read or write a tensor once. A stem's wide pixels overlap."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(view.sizes, view.strides, strict=True))
    return min(view.numel, span) * view.dtype.itemsize / MEMORY_BYTES_PER_SECOND


def _memory_seconds(gemm: Gemm) -> tuple[float, float, float]:
    """With one tile, and the extra with several tiles down and with several across."""
    first, second, result = map(_pass_seconds, (gemm.first, gemm.second, gemm.result))
    g, itemsize = gemm.g, gemm.result.dtype.itemsize
    if not gemm.backward_data:
        first /= math.prod(max(stride / taps, 1) for stride, taps in zip(g.stride, g.filter, strict=True))

    def ragged(view: View) -> float:
        return _RAGGED_TRAFFIC * (view.strides[1] == 1 and view.sizes[1] * itemsize % 64 > 0)

    if gemm.backward_weights:
        down = first * _SHARED_TRAFFIC + second * ragged(gemm.second)
        across = second * _SHARED_TRAFFIC + first * ragged(gemm.first)
    else:
        shared = _DRIFTING_TRAFFIC if first + result > _LONG_SECONDS else _SHARED_TRAFFIC
        down, across = 0.0, first * shared + result * ragged(gemm.result)
    return first + second + result, down, across


def _epilogue_seconds(epilogue: Epilogue) -> float:
    """Of a square, but for its stores and moments."""
    modes = filter(None, (epilogue.activation, epilogue.second_activation))
    activating = sum(_ACTIVATION_SECONDS.get(mode, _OTHER_ACTIVATION_SECONDS) for mode in modes)
    residuals = bool(epilogue.add) + bool(epilogue.second_add)
    return activating + residuals * _RESIDUAL_SECONDS + (len(epilogue.inputs) > residuals) * _AFFINE_SECONDS


class _TiledGemm:
    """A GEMM under one variant. `memory` is from `_memory_seconds`, and `finish` from `_epilogue_seconds`."""

    def __init__(
        self,
        gemm: Gemm,
        variant: Sequence[int],
        cores: int,
        epilogue: Epilogue,
        memory: Sequence[float],
        finish: float,
    ) -> None:
        tile_m, tile_n, self.teams, taps = variant
        self.gemm, self.cores, self.statistics, self.finishes = gemm, cores, epilogue.statistics, finish > 0
        m_tiles, n_tiles = gemm.tile_counts(tile_m, tile_n, taps)
        self.columns, self.squares = n_tiles * gemm.g.groups, tile_m * tile_n / _SQUARE
        self.tiles, self.steps = m_tiles * self.columns * gemm.phases, gemm.steps(taps) / gemm.phases
        self.memory = memory[0] + (m_tiles > 1) * memory[1] + (n_tiles > 1) * memory[2]

        self.products = self.squares * _PRODUCT_SECONDS[self.teams]
        self.products *= _BANDED_PRODUCTS if gemm.banded else _NARROW_PRODUCTS if tile_n == 64 else 1
        if not gemm.backward_weights:  # a last line that is at most half full costs half
            self.products *= (
                taps * ceil_div(2 * gemm.summed, gemm.line) / (2 * ceil_div(gemm.summed, gemm.line))
            )
        a_lines, b_lines = gemm.lines_per_step(tile_m, tile_n, taps)
        self.loading = _loading_seconds(gemm, a_lines, b_lines), _loading_seconds(gemm, a_lines, 0)
        energy = self.products / _PRODUCT_SECONDS[self.teams] * _SUSTAINED_PRODUCT_SECONDS
        merged = 1 if self.teams == 2 and gemm.g.taps > 1 else _MERGED_COLUMNS
        drift = 2 if n_tiles > merged and not gemm.backward_weights else 1
        energy += drift * (a_lines * _SUSTAINED_A_LINE_SECONDS + b_lines * _SUSTAINED_B_LINE_SECONDS)
        self.sustained_step = energy if tile_n > 64 else 0
        warpgroups = 3 if tile_m == 192 else 2
        ring_lines = _RING_KIB[warpgroups] * 1024 // LINE_BYTES
        self.stages_beside_weights = (ring_lines - self.steps * b_lines) // a_lines
        self.crowded = self.stages_beside_weights < min(self.steps, ring_lines // (a_lines + b_lines))

        storing = _STORE_SECONDS[gemm.backward_weights] * (1 + bool(epilogue.second_activation))
        if gemm.storing(taps) is Storing.COLUMN_ELEMENTS:
            storing *= _STORING_BY_ELEMENTS
        share = self.squares * _STORING_BY_WARPGROUPS[warpgroups // self.teams]
        self.store, self.moments = share * (storing + finish) + _TILE_SECONDS, share * _MOMENTS_SECONDS
        if residuals := bool(epilogue.add) + bool(epilogue.second_add):
            # A warp has room for two patches of them, and waits for each further two.
            pairs = ceil_div(tile_m * tile_n * self.teams, 128 * warpgroups * gemm.line)
            self.store += (residuals * pairs - 1) * _RESIDUAL_WAIT_SECONDS

    def split_counts(self) -> set[int]:
        """Those of a cluster, and those with which the last tiles fill half a wave, or one to three."""
        left, most = self.tiles % self.cores, int(self.steps) // _LEAST_STEPS_PER_SPLIT
        if not left or most < 2:
            return {1}
        clusters = (
            size for size in CLUSTER_SIZES if size <= most and joins_in_cluster(self.tiles, size, self.cores)
        )
        return {1, *clusters, *[min(halves * self.cores // (2 * left), most) or 1 for halves in (1, 2, 4, 6)]}

    def may_keep_weights(self) -> bool:
        fits = not self.gemm.backward_weights and self.stages_beside_weights >= _LEAST_STAGES
        return fits and self.gemm.phases == 1 and self.columns <= self.cores < self.tiles

    def seconds(self, splits: int, resident: bool) -> float:
        cores, tallies = self.cores, self.statistics and splits == 1
        left = self.tiles % cores if splits > 1 else 0
        blocks = cores - cores % self.columns if (resident or tallies) and self.columns <= cores else cores
        whole, parts = ceil_div(self.tiles - left, blocks), ceil_div(left * splits, cores)
        working = min((self.tiles + left * (splits - 1)) / cores, 1)

        least = _LEAST_STEP_SECONDS[self.gemm.backward_weights]
        step = overlapped(self.products * (1 + _POWER_LIMIT * working), self.loading[resident], least)
        multiply = self.steps * step * (whole + parts / splits) / (whole + parts)
        store = self.store + tallies * self.moments
        first = multiply + store
        further = overlapped(multiply * _TURNS, first / 2) if self.teams == 2 else first
        busy = first + (whole + parts - 1) * further
        busy *= 1 + _FEW_STAGES * (resident and self.crowded)
        if busy > _LONG_SECONDS:
            busy = max(busy, self.sustained_step * self.steps * self.tiles / cores + store)
        memory = self.memory * (1 + _IDLE_CORES * (1 - working)) + _LAST_STORE * store
        return LAUNCH_SECONDS + overlapped(busy, memory) + (self._joining(left, splits) if left else 0)

    def _joining(self, left: int, splits: int) -> float:
        if joins_in_cluster(self.tiles, splits, self.cores):
            seconds = (
                _CLUSTER_SECONDS
                + splits * _MEMBER_SECONDS
                + self.squares * _SENDING_SECONDS * (1 - 1 / splits)
            )
        else:
            squares = left * self.squares
            seconds = _JOIN_SECONDS + splits * squares * _SQUARE * 4 / _PARTIAL_BYTES_PER_SECOND
            seconds += self.finishes * (_JOIN_SECONDS + squares * _JOINED_EPILOGUE_SECONDS)
        return seconds + (LAUNCH_SECONDS + _pass_seconds(self.gemm.result) if self.statistics else 0)


def _loading_seconds(gemm: Gemm, a_lines: int, b_lines: int) -> float:
    seconds = a_lines * _A_LINE_SECONDS + b_lines * _B_LINE_SECONDS
    if gemm.backward_weights:
        transposed = (a_lines + b_lines) * (not gemm.planar)
        seconds += b_lines * _DEEP_LINE_SECONDS * (gemm.g.filter[0] > 1 and not gemm.planar)
    else:
        transposed = a_lines * gemm.planar + b_lines * gemm.backward_data
        if gemm.backward_data and gemm.made % gemm.line:
            seconds += b_lines * _STRADDLING_LINE_SECONDS
        if not gemm.planar and gemm.summed % gemm.line:
            lines = ceil_div(gemm.summed, gemm.line)
            seconds += (
                (a_lines + b_lines * (lines > 1 and not gemm.backward_data)) / lines * _SHORT_LINE_SECONDS
            )
    return seconds + (gemm.result.dtype == torch.float32) * transposed * _TRANSPOSED_LINE_SECONDS


@functools.lru_cache(1)  # pointwise and igemm_sm90 often lower a problem to the same GEMM
def estimates(gemm: Gemm, cores: int, epilogue: Epilogue) -> dict[GemmConfig, float]:
    """The seconds of each valid config."""
    least, down, across = _memory_seconds(gemm)
    further = sum(map(bool, (epilogue.add, epilogue.second_add, epilogue.second_activation)))
    memory, finish = (least + further * _pass_seconds(gemm.result), down, across), _epilogue_seconds(epilogue)
    found = {}
    for weights, tile_m, tile_n, teams, taps, banded in extension.variants("gpu/sm90/igemm_sm90.def"):
        if weights != gemm.backward_weights or banded != gemm.banded or (taps > 1 and not gemm.halo):
            continue
        if tile_n > 128 and gemm.tile_counts(tile_m, tile_n // 2, taps)[1] == 1:
            continue  # half of it would be empty
        variant = tile_m, tile_n, teams, taps
        tiled = _TiledGemm(gemm, variant, cores, epilogue, memory, finish)
        for splits in tiled.split_counts():
            found[GemmConfig(*variant, splits, 0)] = tiled.seconds(splits, resident=False)
        if tiled.may_keep_weights():
            found[GemmConfig(*variant, 1, 1)] = tiled.seconds(1, resident=True)
    return found
