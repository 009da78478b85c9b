"""What follows the convolution, in PyTorch's own operators.

It serves where the kernels cannot: second derivatives, torch.func, broadcasting, and devices without kernels.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_miconv.epilogue import Scalars, accumulator_dtype
from torch_miconv.fused.chain import Chain, Tensors

_POWER_FLOOR = 1e-6


def _power(x: Tensor, given: Scalars) -> Tensor:
    base = given.alpha + given.beta * x
    flat = base <= _POWER_FLOOR
    return (base.masked_fill(flat, 1) ** given.gamma).masked_fill(flat, 0)


_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "logistic": torch.sigmoid,
    "relu": torch.relu,
    "softrelu": functools.partial(F.softplus, threshold=40),
    "abs": torch.abs,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "hardswish": lambda x: torch.where(x >= 3, x, x * F.relu6(x + 3) / 6),  # F.hardswish rounds 1/6 on a GPU
    "hardsigmoid": lambda x: F.relu6(x + 3) / 6,  # F.hardsigmoid has no second derivative
    "mish": F.mish,
}
_PARAMETRIC: dict[str, Callable[[Tensor, Scalars], Tensor]] = {
    "tanh": lambda x, given: given.beta * torch.tanh(given.alpha * x),
    "power": _power,
    "clipped_relu": lambda x, given: F.hardtanh(x, 0.0, given.alpha),
    "leaky_relu": lambda x, given: F.leaky_relu(x, given.alpha),
    "elu": lambda x, given: F.elu(x, given.alpha),
    "clamp": lambda x, given: torch.clamp(x, given.alpha, given.beta),
}


def add_and_activate(
    chain: Chain,
    x: Tensor,
    residual: Tensor | None,
    closed: Tensor | None = None,
    residual_first: bool = False,
) -> Tensor:
    """`closed` stands in for a ReLU whose input is not known: it marks where the output was zero."""
    if residual is not None and chain.scalars.residual_scale != 1:
        residual = residual * chain.scalars.residual_scale
    if residual is not None and chain.add == "before":
        x = residual + x if residual_first else x + residual
    if closed is not None:
        x = x.masked_fill(closed, 0)
    elif chain.activation in _PLAIN:
        x = _PLAIN[chain.activation](x)
    else:
        x = _PARAMETRIC[chain.activation](x, chain.scalars)
    if residual is None or chain.add != "after":
        return x
    return residual + x if residual_first else x + residual


def normalize(chain: Chain, tensors: Tensors) -> tuple[Tensor, Tensor | None]:
    """The scaled, biased and normalised x, in float32 or wider, and the statistics of a training norm."""
    x = tensors.x
    if x.is_floating_point():
        x = x.to(accumulator_dtype(x.dtype))
    elif chain.norm:
        raise RuntimeError(f"BatchNorm: expected a floating-point input, but got {x.dtype}")
    spread = (-1, *[1] * (x.dim() - 2))
    bias, scale, shift, mean, variance = [
        None if v is None else v.to(x.dtype).view(spread) for v in tensors[2:7]
    ]
    if chain.scalars.conv_scale != 1:
        x = x * chain.scalars.conv_scale
    if bias is not None:
        x = x + bias
    statistics = None
    if chain.norm == "training" and x.numel():
        variance, mean = torch.var_mean(x, (0, *range(2, x.dim())), correction=0)
        count = x.numel() // x.shape[1]
        unbiased = variance * count / (count - 1)
        statistics = torch.stack((mean, (variance + chain.scalars.eps).rsqrt(), unbiased)).detach()
        mean, variance = mean.view(spread), variance.view(spread)
    if mean is not None and variance is not None:
        x = (x - mean) * (variance + chain.scalars.eps).rsqrt()
    if scale is not None:
        x = x * scale
    return (x if shift is None else x + shift), statistics
