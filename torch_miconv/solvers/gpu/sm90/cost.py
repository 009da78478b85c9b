"""Which configs suit a Hopper GEMM, and how long each takes. The rates were fitted on an H100 SXM."""

import math

from torch_miconv import extension
from torch_miconv.layout import ceil_div
from torch_miconv.solvers.gpu.common import LAUNCH_SECONDS, MEMORY_BYTES_PER_SECOND, overlapped
from torch_miconv.solvers.gpu.sm90.gemm import Gemm, GemmConfig
from torch_miconv.solvers.gpu.sm90.tensor_map import LINE_BYTES

_SECONDS_PER_SUM = 0.33e-6 / (128 * 128)  # one step of the tensor cores
_SECONDS_PER_LINE = 1.45e-9  # from L2 into one multiprocessor
_SECONDS_PER_STORED_SUM = 0.8e-6 / (128 * 128)
_SECONDS_PER_TILE = 0.2e-6
_JOIN_SECONDS = 2e-6
_PARTIAL_BYTES_PER_SECOND = 2e12
_LEAST_STEPS_PER_SPLIT = 2
_RING_LINES = 192 * 1024 // LINE_BYTES
_LEAST_STAGES = 3


def estimates(gemm: Gemm, cores: int, statistics: bool) -> dict[GemmConfig, float]:
    """The seconds of each valid config."""
    result_seconds = gemm.result.numel * gemm.result.dtype.itemsize / MEMORY_BYTES_PER_SECOND
    memory = result_seconds * (gemm.first.numel + gemm.second.numel + gemm.result.numel) / gemm.result.numel
    found = {}
    for backward_weights, tile_m, tile_n, teams, taps, banded in extension.variants("gpu/igemm_sm90.def"):
        if (backward_weights, banded) != (gemm.backward_weights, gemm.banded) or (taps > 1 and not gemm.halo):
            continue
        tiles = math.prod(gemm.tile_counts(tile_m, tile_n, taps)) * gemm.g.groups * gemm.phases
        steps = gemm.steps(taps) / gemm.phases
        a_lines, b_lines = gemm.lines_per_step(tile_m, tile_n, taps)
        sums = tile_m * tile_n * (1 if backward_weights else taps)
        step = max(sums * _SECONDS_PER_SUM, (a_lines + b_lines) * _SECONDS_PER_LINE)
        store = tile_m * tile_n * _SECONDS_PER_STORED_SUM + _SECONDS_PER_TILE
        waves, left = divmod(tiles, cores)
        fills = (cores // left // 2, cores // left, 2 * cores // left, 3 * cores // left) if left else ()
        for splits in {1, *(max(min(fill, int(steps) // _LEAST_STEPS_PER_SPLIT), 1) for fill in fills)}:
            last_waves = ceil_div(left * splits, cores)
            multiplying = (waves + last_waves / splits) * steps * step
            storing = (waves + last_waves) * store
            busy = multiplying + storing if teams == 1 else max(multiplying + 2 * store, storing)
            seconds = LAUNCH_SECONDS + overlapped(busy, memory)
            if splits > 1:
                seconds += _JOIN_SECONDS + left * splits * tile_m * tile_n * 4 / _PARTIAL_BYTES_PER_SECOND
                seconds += LAUNCH_SECONDS + result_seconds if statistics else 0
            found[GemmConfig(tile_m, tile_n, teams, taps, splits, 0)] = seconds
        columns = gemm.tile_counts(tile_m, tile_n, taps)[1] * gemm.g.groups
        if (
            not backward_weights
            and gemm.phases == 1
            and columns <= cores < tiles
            and steps * b_lines + _LEAST_STAGES * a_lines <= _RING_LINES
        ):
            found[GemmConfig(tile_m, tile_n, teams, taps, 1, 1)] = (
                0.95 * found[GemmConfig(tile_m, tile_n, teams, taps, 1, 0)]
            )
    return found
