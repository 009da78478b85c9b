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
def activate(x, alpha, beta, gamma, MODE: tl.constexpr):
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
    else:
        tl.static_assert(MODE == "identity")
    return x


@triton.jit
def _per_channel(vector, channels, valid):
    return tl.load(vector + channels, valid, 1.0).to(tl.float32)[None, :]


@triton.jit
def normalize(value, bias, scale, shift, mean, variance, eps, channels, valid):
    """Any of the vectors may be None."""
    if bias is not None:
        value += _per_channel(bias, channels, valid)
    if mean is not None:
        value -= _per_channel(mean, channels, valid)
    if variance is not None:
        value *= 1 / tl.sqrt(_per_channel(variance, channels, valid) + eps)
    if scale is not None:
        value *= _per_channel(scale, channels, valid)
    if shift is not None:
        value += _per_channel(shift, channels, valid)
    return value
