"""The three directions as implicit GEMMs, over operands that are dense and channels-last.

Sizes are run-time arguments on which Triton may not specialise, so a new shape compiles nothing. Channel
counts arrive divided by VECTOR and are multiplied back here, which tells the compiler that it can load
VECTOR elements at once. Names that end in _d, _h and _w belong to the three spatial axes. Only the last AXES
of them are real; the sizes of the others become constants, so that their divisions are compiled away.
"""

import triton
import triton.language as tl

from torch_miconv.problem.epilogue import INPUTS
from torch_miconv.solvers.gpu.triton_kernels.epilogue import apply_epilogue, slice_places

_PER_AXIS = ("input", "filter", "output", "stride", "dilation", "pad")
SIZES = ("n", "c_vectors", "k_vectors", "groups", *(f"{name}_{axis}" for name in _PER_AXIS for axis in "dhw"))
_STRIDES = [f"{name}_{axis}" for name in INPUTS[-3:] for axis in ("n", "c", "pixel")]


@triton.jit
def _within(position, size):
    return (position >= 0) & (position < size)


@triton.jit
def _coordinates(pixel, depth, height, width):
    row = pixel // width
    plane = row // height
    return plane // depth, plane % depth, row % height, pixel % width


@triton.jit
def _axis(input_size, filter_size, output_size, stride, pad, period, REAL: tl.constexpr):
    if not REAL:
        input_size, filter_size, output_size, stride, pad, period = 1, 1, 1, 1, 0, 1
    return input_size, filter_size, output_size, stride, pad, period


@triton.jit
def _walk(cell, phase, taps, stride, dilation, pad, period, BACKWARD: tl.constexpr):
    """Along one axis: each cell's position in the result and in the source, the source's step from tap to
    tap, the first tap and the number of taps.

    Backward, a phase is the positions that are equal modulo the stride. Every `period`-th tap meets them.
    """
    if BACKWARD:
        first = taps
        for tap in range(tl.minimum(period, taps)):
            first = tl.where((phase + pad - tap * dilation) % stride == 0, tap, first)
        position, source = cell * stride + phase, cell + (phase + pad - first * dilation) // stride
        step, count = -(period * dilation // stride), tl.cdiv(taps - first, period)
    else:
        position, source, step, first, count = cell, cell * stride - pad, dilation, 0, taps
    return position, source, step, first, count


@triton.jit(do_not_specialize=[*SIZES, *_STRIDES, "period_d", "period_h", "period_w"])
def igemm_triton(
    source, weight, result, sums, second_result,
    bias, scale, shift, mean, variance, alphas, betas, destination, second_residual, residual,
    conv_scale, residual_scale, eps, alpha, beta, gamma, gain, offset, second_scale,
    destination_n, destination_c, destination_pixel, residual_n, residual_c, residual_pixel,
    second_residual_n, second_residual_c, second_residual_pixel,
    n, c_vectors, k_vectors, groups,
    input_d, input_h, input_w, filter_d, filter_h, filter_w, output_d, output_h, output_w,
    stride_d, stride_h, stride_w, dilation_d, dilation_h, dilation_w, pad_d, pad_h, pad_w,
    period_d, period_h, period_w,
    BACKWARD: tl.constexpr, CHANNELS_LAST: tl.constexpr, PER_SAMPLE: tl.constexpr, ADD: tl.constexpr,
    SECOND_ADD: tl.constexpr, ACTIVATION: tl.constexpr, SECOND_ACTIVATION: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    AXES: tl.constexpr, VECTOR: tl.constexpr, PRECISION: tl.constexpr, SEVERAL_TAPS: tl.constexpr,
):  # fmt: skip
    """Forward and backward-data: [one phase's pixels, taps × summed channels] times [those, made ones].

    A step takes some channels of one tap or, with SEVERAL_TAPS, the next TILE_K of all taps' channels.
    """
    input_d, filter_d, output_d, stride_d, pad_d, period_d = _axis(
        input_d, filter_d, output_d, stride_d, pad_d, period_d, AXES > 2
    )
    input_h, filter_h, output_h, stride_h, pad_h, period_h = _axis(
        input_h, filter_h, output_h, stride_h, pad_h, period_h, AXES > 1
    )
    input_w, filter_w, output_w, stride_w, pad_w, period_w = _axis(
        input_w, filter_w, output_w, stride_w, pad_w, period_w, AXES > 0
    )
    c, k = c_vectors * VECTOR, k_vectors * VECTOR  # of one group
    block = tl.program_id(0)
    if BACKWARD:
        summed, made = k, c
        from_d, from_h, from_w, to_d, to_h, to_w = output_d, output_h, output_w, input_d, input_h, input_w
        cells_d, cells_h, cells_w = tl.cdiv(to_d, stride_d), tl.cdiv(to_h, stride_h), tl.cdiv(to_w, stride_w)
        block, phase_d, phase_h, phase_w = _coordinates(block, stride_d, stride_h, stride_w)
    else:
        summed, made = c, k
        from_d, from_h, from_w, to_d, to_h, to_w = input_d, input_h, input_w, output_d, output_h, output_w
        cells_d, cells_h, cells_w = to_d, to_h, to_w
        phase_d, phase_h, phase_w = 0, 0, 0
    column_tiles = tl.cdiv(made, TILE_N)
    group = block // column_tiles % groups
    columns = block % column_tiles * TILE_N + tl.arange(0, TILE_N)
    rows = block // column_tiles // groups * TILE_M + tl.arange(0, TILE_M)
    image, cell_d, cell_h, cell_w = _coordinates(rows, cells_d, cells_h, cells_w)
    d, start_d, step_d, first_d, taps_d = _walk(
        cell_d, phase_d, filter_d, stride_d, dilation_d, pad_d, period_d, BACKWARD
    )
    h, start_h, step_h, first_h, taps_h = _walk(
        cell_h, phase_h, filter_h, stride_h, dilation_h, pad_h, period_h, BACKWARD
    )
    w, start_w, step_w, first_w, taps_w = _walk(
        cell_w, phase_w, filter_w, stride_w, dilation_w, pad_w, period_w, BACKWARD
    )
    valid_rows, valid_columns = (image < n) & (d < to_d) & (h < to_h) & (w < to_w), columns < made

    filter_pitch = filter_d * filter_h * filter_w * c
    taps, chunks = taps_d * taps_h * taps_w, tl.cdiv(summed, TILE_K)
    steps = tl.cdiv(taps * summed, TILE_K) if SEVERAL_TAPS else taps * chunks
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(steps):
        if SEVERAL_TAPS:
            i, j, m, channels = _coordinates(step * TILE_K + tl.arange(0, TILE_K), taps_h, taps_w, summed)
            valid = i < taps_d
        else:
            i, j, m, chunk = _coordinates(step, taps_h, taps_w, chunks)
            channels = chunk * TILE_K + tl.arange(0, TILE_K)
            valid = channels < summed
        at_d = start_d[:, None] + i * step_d
        at_h = start_h[:, None] + j * step_h
        at_w = start_w[:, None] + m * step_w
        inside = valid_rows[:, None] & _within(at_d, from_d) & _within(at_h, from_h) & _within(at_w, from_w)
        pixel = ((image[:, None] * from_d + at_d) * from_h + at_h) * from_w + at_w
        a = tl.load(
            source + (pixel * groups + group) * summed + channels[None, :], inside & valid[None, :], 0.0
        )
        tap = (
            ((first_d + i * period_d) * filter_h + first_h + j * period_h) * filter_w + first_w + m * period_w
        )
        if BACKWARD:
            offsets = ((group * k + channels) * filter_pitch + tap * c)[:, None] + columns[None, :]
        else:
            offsets = (group * k + columns)[None, :] * filter_pitch + (tap * c + channels)[:, None]
        b = tl.load(weight + offsets, valid[:, None] & valid_columns[None, :], 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)

    made_channels, position, plane = group * made + columns, (d * to_h + h) * to_w + w, to_d * to_h * to_w
    if CHANNELS_LAST:
        places = ((image * plane + position) * groups * made)[:, None] + made_channels[None, :]
    else:
        places = (image * groups * made * plane + position)[:, None] + made_channels[None, :] * plane
    if destination is not None:
        result = destination
    at = places, image, made_channels, position
    apply_epilogue(
        total, (image * groups * made)[:, None], made_channels[None, :], valid_columns[None, :],
        valid_rows[:, None] & valid_columns[None, :], places,
        slice_places(at, destination_n, destination_c, destination_pixel),
        slice_places(at, second_residual_n, second_residual_c, second_residual_pixel),
        slice_places(at, residual_n, residual_c, residual_pixel),
        result, sums, second_result, bias, scale, shift, mean, variance, alphas, betas, second_residual,
        residual, conv_scale, residual_scale, eps, alpha, beta, gamma, gain, offset, second_scale,
        PER_SAMPLE, ADD, SECOND_ADD, ACTIVATION, SECOND_ACTIVATION,
    )  # fmt: skip


@triton.jit(do_not_specialize=[*SIZES, "splits"])
def igemm_triton_weights(
    x, y, partials,
    n, c_vectors, k_vectors, groups,
    input_d, input_h, input_w, filter_d, filter_h, filter_w, output_d, output_h, output_w,
    stride_d, stride_h, stride_w, dilation_d, dilation_h, dilation_w, pad_d, pad_h, pad_w,
    splits,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    AXES: tl.constexpr, VECTOR: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """[K, one split's pixels] times [those, taps × C], into partials [splits, K, taps, C]."""
    input_d, filter_d, output_d, stride_d, pad_d, _ = _axis(
        input_d, filter_d, output_d, stride_d, pad_d, 1, AXES > 2
    )
    input_h, filter_h, output_h, stride_h, pad_h, _ = _axis(
        input_h, filter_h, output_h, stride_h, pad_h, 1, AXES > 1
    )
    input_w, filter_w, output_w, stride_w, pad_w, _ = _axis(
        input_w, filter_w, output_w, stride_w, pad_w, 1, AXES > 0
    )
    c, k = c_vectors * VECTOR, k_vectors * VECTOR
    filter_pitch = filter_d * filter_h * filter_w * c
    row_tiles, column_tiles = tl.cdiv(k, TILE_M), tl.cdiv(filter_pitch, TILE_N)
    split, group, row_tile, column_tile = _coordinates(tl.program_id(0), groups, row_tiles, column_tiles)
    rows, columns = row_tile * TILE_M + tl.arange(0, TILE_M), column_tile * TILE_N + tl.arange(0, TILE_N)
    valid_rows, valid_columns = rows < k, columns < filter_pitch
    i, j, m, channels = _coordinates(columns, filter_h, filter_w, c)
    reach_d, reach_h, reach_w = i * dilation_d - pad_d, j * dilation_h - pad_h, m * dilation_w - pad_w

    pixels = n * output_d * output_h * output_w
    steps = tl.cdiv(tl.cdiv(pixels, TILE_K), splits)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(split * steps, (split + 1) * steps):
        pixel = step * TILE_K + tl.arange(0, TILE_K)
        valid = pixel < pixels
        offsets = ((pixel * groups + group) * k)[None, :] + rows[:, None]
        a = tl.load(y + offsets, valid_rows[:, None] & valid[None, :], 0.0)
        image, d, h, w = _coordinates(pixel[:, None], output_d, output_h, output_w)
        at_d, at_h, at_w = (
            d * stride_d + reach_d[None, :],
            h * stride_h + reach_h[None, :],
            w * stride_w + reach_w[None, :],
        )
        inside = _within(at_d, input_d) & _within(at_h, input_h) & _within(at_w, input_w)
        source = ((image * input_d + at_d) * input_h + at_h) * input_w + at_w
        b = tl.load(
            x + (source * groups + group) * c + channels[None, :],
            inside & valid[:, None] & valid_columns[None, :],
            0.0,
        )
        total = tl.dot(a, b, total, input_precision=PRECISION)
    places = (((split * groups + group) * k + rows) * filter_pitch)[:, None] + columns[None, :]
    tl.store(partials + places, total, valid_rows[:, None] & valid_columns[None, :])


@triton.jit(do_not_specialize=["count", "splits", "taps", "c"])
def igemm_triton_add_splits(
    partials, result, count, splits, taps, c,
    CHANNELS_LAST: tl.constexpr, TILE: tl.constexpr, SPLITS_AT_ONCE: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.zeros((SPLITS_AT_ONCE, TILE), tl.float32)
    for first in range(0, splits, SPLITS_AT_ONCE):
        split = first + tl.arange(0, SPLITS_AT_ONCE)[:, None]
        total += tl.load(partials + split * count + index[None, :], (split < splits) & (index < count), 0.0)
    places = index if CHANNELS_LAST else (index // (taps * c) * c + index % c) * taps + index // c % taps
    tl.store(result + places, tl.sum(total, 0), index < count)
