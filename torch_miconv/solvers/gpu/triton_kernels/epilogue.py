"""csrc/common/epilogue.h and activation.h, in Triton. A NaN takes the branch that returns it."""

import triton
import triton.language as tl


@triton.jit
def _clamp(x, low, high):
    raised = tl.where(x < low, low, x)
    return tl.where(raised > high, high, raised)


@triton.jit
def _sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def _expm1(x):
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120))))
    return tl.where(tl.abs(x) < 0.125, series, tl.exp(x) - 1)


@triton.jit
def _tanh(x):
    rise = _expm1(2 * _clamp(x, -20.0, 20.0))
    return rise / (rise + 2)


@triton.jit
def _softplus(x):
    e = tl.exp(-tl.abs(x))
    series = e * (1 - e * (1 / 2 - e * (1 / 3 - e / 4)))
    return tl.where(x < 0, 0.0, x) + tl.where(e < 0.03125, series, tl.log(1 + e))


@triton.jit
def _activate(x, alpha, beta, gamma, MODE: tl.constexpr):
    if MODE == "logistic":
        x = _sigmoid(x)
    elif MODE == "tanh":
        x = beta * _tanh(alpha * x)
    elif MODE == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif MODE == "softrelu":
        x = _softplus(x)
    elif MODE == "abs":
        x = tl.abs(x)
    elif MODE == "power":
        base = alpha + beta * x
        x = tl.where(base <= 1e-6, 0.0, tl.exp(gamma * tl.log(base)))
    elif MODE == "clipped_relu":
        x = _clamp(x, 0.0, alpha)
    elif MODE == "leaky_relu":
        x = tl.where(x > 0, x, alpha * x)
    elif MODE == "elu":
        x = tl.where(x > 0, x, alpha * _expm1(x))
    elif MODE == "clamp":
        x = _clamp(x, alpha, beta)
    elif MODE == "silu":
        x = x * _sigmoid(x)
    elif MODE == "gelu":
        x = x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))
    elif MODE == "gelu_tanh":
        x = x * _sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    elif MODE == "hardswish":
        x = x * _clamp(x / 6 + 0.5, 0.0, 1.0)
    elif MODE == "hardsigmoid":
        x = _clamp(x / 6 + 0.5, 0.0, 1.0)
    elif MODE == "mish":
        x = x * _tanh(_softplus(x))
    elif MODE == "snake":
        sine = tl.sin(alpha * x)
        x = x + beta * sine * sine
    else:
        tl.static_assert(MODE == "identity")
    return x


@triton.jit
def _vector(vector, samples, channels, masks, BY_SAMPLE: tl.constexpr):
    """`samples` are the rows' offsets in a vector [N, C]. `masks` are those of a row and of the tile."""
    if BY_SAMPLE:
        return tl.load(vector + samples + channels, masks[1], 1.0).to(tl.float32)
    else:
        return tl.load(vector + channels, masks[0], 1.0).to(tl.float32)


@triton.jit
def slice_places(at, stride_n, stride_c, stride_pixel):
    """The offsets in a tensor: its own if it has strides, and otherwise those of a dense result."""
    places, image, channels, pixel = at
    if stride_n is not None:
        rows = image.to(tl.int64) * stride_n + pixel.to(tl.int64) * stride_pixel
        places = rows[:, None] + channels.to(tl.int64)[None, :] * stride_c
    return places


@triton.jit
def _plus(value, scale, residual, places, stored):
    return value + scale * tl.load(residual + places, stored, 0.0).to(tl.float32)


@triton.jit
def apply_epilogue(
    value, samples, channels, valid_channels, stored, places, result_places, second_places, residual_places,
    result, sums, second_result, bias, scale, shift, mean, variance, alphas, betas, second_residual, residual,
    conv_scale, residual_scale, eps, alpha, beta, gamma, gain, offset, second_scale,
    PER_SAMPLE: tl.constexpr, ADD: tl.constexpr, SECOND_ADD: tl.constexpr,
    ACTIVATION: tl.constexpr, SECOND_ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Stores a tile of sums. Any tensor but `result` may be None. PER_SAMPLE has a bit per vector."""
    masks = (valid_channels, stored)
    if sums is not None:
        tl.store(sums + places, value, stored)
    value *= conv_scale
    if bias is not None:
        value += _vector(bias, samples, channels, masks, PER_SAMPLE & 1)
    if mean is not None:
        value -= _vector(mean, samples, channels, masks, PER_SAMPLE & 8)
    if variance is not None:
        value *= 1 / tl.sqrt(_vector(variance, samples, channels, masks, PER_SAMPLE & 16) + eps)
    if scale is not None:
        value *= _vector(scale, samples, channels, masks, PER_SAMPLE & 2)
    if shift is not None:
        value += _vector(shift, samples, channels, masks, PER_SAMPLE & 4)
    value = value * gain + offset
    if alphas is not None:
        alpha = _vector(alphas, samples, channels, masks, False)
    if betas is not None:
        beta = _vector(betas, samples, channels, masks, False)
    if ADD == "before":
        value = _plus(value, residual_scale, residual, residual_places, stored)
    if SECOND_ADD == "before":
        value = _plus(value, second_scale, second_residual, second_places, stored)
    value = _activate(value, alpha, beta, gamma, ACTIVATION)
    if ADD == "after":
        value = _plus(value, residual_scale, residual, residual_places, stored)
    if SECOND_ADD == "after":
        value = _plus(value, second_scale, second_residual, second_places, stored)
    tl.store(result + result_places, value, stored)
    if second_result is not None:
        tl.store(second_result + places, _activate(value, alpha, beta, gamma, SECOND_ACTIVATION), stored)
