"""Which configs suit a Hopper GEMM, and how long each takes. The rates were fitted on an H100 SXM."""

import functools
import math

import torch

from torch_miconv.native import extension
from torch_miconv.native.program import View
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.gpu.common import LAUNCH_SECONDS, MEMORY_BYTES_PER_SECOND, overlapped
from torch_miconv.solvers.gpu.sm90.gemm import Gemm, GemmConfig, Storing
from torch_miconv.solvers.gpu.sm90.tensor_map import LINE_BYTES

# A step takes the longest of its products, its loads and the time to issue it.
_SECONDS_PER_PRODUCT = 0.2e-6 / (128 * 128)
_NARROW_PRODUCTS = 1.2  # with 64 columns, shared memory is the limit
_BANDED_PRODUCTS = 0.5
_SECONDS_PER_LINE = 1.1e-9
_SHORT_LINE_EXTRA = 1.0  # TMA is slow to fill a line up with zeros
_RAGGED_GRADIENT = 1.3  # for the same reason
_SECONDS_PER_TRANSPOSED_LINE = 1.85e-9
_LEAST_STEP_SECONDS = (0.13e-6, 0.24e-6)  # the second is for backward-weights

_SECONDS_PER_STORED_SUM = 1.05e-6 / (128 * 128)
_STORING_BY_ELEMENTS = 1.5
_STORING_IN_TURN = 0.9  # the share that the other team's products do not hide
_TURNS = 1.07  # teams that hand over leave the matrix units idle for a moment
_RESIDUAL_WAIT_SECONDS = 1.5e-6
# Fitted on an H200, for 128 × 128 sums: an activation, their moments, and a product at the power limit.
_ACTIVATION_SECONDS = {
    "identity": 0,
    "relu": 0,
    "clipped_relu": 0,
    "leaky_relu": 0.7e-6,
    "silu": 1.4e-6,
    "snake": 1.2e-6,
}
_OTHER_ACTIVATION_SECONDS, _MOMENTS_SECONDS, _SUSTAINED_PRODUCT_SECONDS = 2e-6, 0.6e-6, 0.33e-6
_JOIN_SECONDS = 2.5e-6
_PARTIAL_BYTES_PER_SECOND = 2.9e12

# The extra traffic of a tensor that several tiles read, and of one that they cut within 64-byte bursts.
_SHARED_TRAFFIC, _RAGGED_TRAFFIC = 0.02, 0.2

_LEAST_STEPS_PER_SPLIT = 2
_FEW_STAGES = 0.1  # the loss where the ring cannot hold both teams' tiles
_RING_LINES, _LEAST_STAGES = 192 * 1024 // LINE_BYTES, 3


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
        down, across = 0.0, first * _SHARED_TRAFFIC + result * ragged(gemm.result)
    return first + second + result, down, across


def _arithmetic_seconds(epilogue: Epilogue) -> float:
    """For one sum, of what an epilogue does beyond an affine map, residuals and a ReLU."""
    modes = filter(None, (epilogue.activation, epilogue.second_activation))
    activating = sum(_ACTIVATION_SECONDS.get(mode, _OTHER_ACTIVATION_SECONDS) for mode in modes)
    return (activating + epilogue.statistics * _MOMENTS_SECONDS) / (128 * 128)


def _tile_seconds(teams: int, arithmetic: float, products: float, store: float, multiply: float) -> float:
    """With one team, the matrix units wait for an epilogue's arithmetic. With two, long sums hide it."""
    if not arithmetic:
        return multiply + store
    sustained = products * _SUSTAINED_PRODUCT_SECONDS / (128 * 128)
    if teams == 1:
        return max(multiply, sustained) + store + arithmetic
    return max(multiply + store + arithmetic - min(multiply / 3, arithmetic + store / 2), sustained * _TURNS)


def _products(gemm: Gemm, tile_m: int, tile_n: int, taps: int) -> float:
    """Of one step, each of which sums over a line."""
    products = (
        tile_m * tile_n * (_BANDED_PRODUCTS if gemm.banded else _NARROW_PRODUCTS if tile_n == 64 else 1)
    )
    if gemm.backward_weights:
        return products
    return products * taps * ceil_div(2 * gemm.summed, gemm.line) / (2 * ceil_div(gemm.summed, gemm.line))


def _step_seconds(gemm: Gemm, tile_m: int, tile_n: int, taps: int, a_lines: int, b_lines: int) -> float:
    weights, products = gemm.backward_weights, _products(gemm, tile_m, tile_n, taps)
    if weights:
        transposed = (a_lines + b_lines) * (not gemm.planar)
    else:
        transposed = a_lines * gemm.planar + b_lines * gemm.backward_data
    short_lines: float = a_lines * (not weights and not gemm.planar and gemm.summed < gemm.line)
    if not weights and not gemm.planar and gemm.summed > gemm.line and gemm.summed % gemm.line:
        short_lines += (a_lines + b_lines * (not gemm.backward_data)) / ceil_div(gemm.summed, gemm.line)
    loading = (a_lines + b_lines + short_lines * _SHORT_LINE_EXTRA) * _SECONDS_PER_LINE
    if gemm.result.dtype == torch.float32:
        loading += transposed * _SECONDS_PER_TRANSPOSED_LINE
    seconds = overlapped(products * _SECONDS_PER_PRODUCT, loading, _LEAST_STEP_SECONDS[weights])
    ragged = weights and not gemm.planar and (gemm.group_c % gemm.line or gemm.group_k % gemm.line)
    return seconds * (_RAGGED_GRADIENT if ragged else 1)


def _split_counts(left: int, cores: int, steps: float) -> set[int]:
    """Those that fill half a wave, or one, two or three, with the `left` tiles of the last wave."""
    most = int(steps) // _LEAST_STEPS_PER_SPLIT
    if not left or most < 2:
        return {1}
    return {1, *[min(halves * cores // (2 * left), most) or 1 for halves in (1, 2, 4, 6)]}


@functools.lru_cache(1)  # pointwise and igemm_sm90 often lower a problem to the same GEMM
def estimates(gemm: Gemm, cores: int, epilogue: Epilogue) -> dict[GemmConfig, float]:
    """The seconds of each valid config."""
    statistics, residuals = epilogue.statistics, bool(epilogue.add) + bool(epilogue.second_add)
    results, arithmetic = 1 + bool(epilogue.second_activation), _arithmetic_seconds(epilogue)
    least_memory, memory_down, memory_across = _memory_seconds(gemm)
    least_memory += (residuals + results - 1) * _pass_seconds(gemm.result)
    joining = _JOIN_SECONDS * (2 if arithmetic else 1) + statistics * (
        LAUNCH_SECONDS + _pass_seconds(gemm.result)
    )
    found = {}
    for weights, tile_m, tile_n, teams, taps, banded in extension.variants("gpu/sm90/igemm_sm90.def"):
        if weights != gemm.backward_weights or banded != gemm.banded or (taps > 1 and not gemm.halo):
            continue
        m_tiles, n_tiles = gemm.tile_counts(tile_m, tile_n, taps)
        if tile_n > 128 and gemm.tile_counts(tile_m, tile_n // 2, taps)[1] == 1:
            continue  # half of it would be empty
        columns = n_tiles * gemm.g.groups
        tiles, steps = m_tiles * columns * gemm.phases, gemm.steps(taps) / gemm.phases
        a_lines, b_lines = gemm.lines_per_step(tile_m, tile_n, taps)
        memory = least_memory + (m_tiles > 1) * memory_down + (n_tiles > 1) * memory_across
        store = tile_m * tile_n * _SECONDS_PER_STORED_SUM * (_STORING_IN_TURN if teams == 2 else 1)
        if gemm.storing(taps) is Storing.COLUMN_ELEMENTS:
            store *= _STORING_BY_ELEMENTS
        store *= results
        if residuals:  # a warp has room for two patches of them, and waits for each further two
            waits = residuals * ceil_div(tile_m * tile_n * teams, 256 * gemm.line) - 1
            store += waits * _RESIDUAL_WAIT_SECONDS / teams

        multiply = steps * _step_seconds(gemm, tile_m, tile_n, taps, a_lines, b_lines)
        tile = functools.partial(
            _tile_seconds,
            teams,
            tile_m * tile_n * arithmetic,
            steps * _products(gemm, tile_m, tile_n, taps),
            store,
        )
        waves, left = divmod(tiles, cores)
        for splits in _split_counts(left, cores, steps):
            part = (tile(multiply) - store) / splits + store
            busy = waves * tile(multiply) + ceil_div(left * splits, cores) * part
            partials = left * splits * tile_m * tile_n * 4 / _PARTIAL_BYTES_PER_SECOND
            seconds = LAUNCH_SECONDS + overlapped(busy, memory) + (splits > 1) * (joining + partials)
            found[GemmConfig(tile_m, tile_n, teams, taps, splits, 0)] = seconds

        weights_fit = steps * b_lines + _LEAST_STAGES * a_lines <= _RING_LINES
        if not weights and weights_fit and gemm.phases == 1 and columns <= cores < tiles:
            multiply = steps * _step_seconds(gemm, tile_m, tile_n, taps, a_lines, 0)
            stages = (_RING_LINES - steps * b_lines) // a_lines
            busy = (
                ceil_div(tiles, cores - cores % columns)
                * tile(multiply)
                * (1 + _FEW_STAGES * (stages < 2 * steps))
            )
            found[GemmConfig(tile_m, tile_n, teams, taps, 1, 1)] = LAUNCH_SECONDS + overlapped(busy, memory)
    return found
