"""What a kernel does to its sums before it stores them. csrc/common/epilogue.h is the other half.

v   = conv_scale·sum + bias
v   = (v − mean) / sqrt(variance + eps)·scale + shift
out = activation(v + residual_scale·residual)     or     activation(v) + residual_scale·residual
"""

from typing import Literal, NamedTuple

import torch

# In the order of `enum class Activation` in csrc/common/activation.h.
ACTIVATIONS = (
    "identity", "logistic", "tanh", "relu", "softrelu", "abs", "power", "clipped_relu", "leaky_relu", "elu",
    "clamp", "silu", "gelu", "gelu_tanh", "hardswish", "hardsigmoid", "mish",
)  # fmt: skip

CHANNEL_VECTORS = ("bias", "scale", "shift", "mean", "variance")


class Epilogue(NamedTuple):
    """The part that is fixed when a launch is prepared.

    Each of CHANNEL_VECTORS is absent (None) or a contiguous vector of the dtype given here. A launch takes
    those that are present after its two operands, in that order, and then the residual, which has the
    result's dtype and strides.
    """

    bias: torch.dtype | None = None
    scale: torch.dtype | None = None
    shift: torch.dtype | None = None
    mean: torch.dtype | None = None
    variance: torch.dtype | None = None
    add: Literal["before", "after"] | None = None  # where the residual joins, relative to the activation
    activation: str = "identity"
    keep_sums: bool = False  # also return the bare sums, laid out as the result
    statistics: bool = False  # also return partial moments of the result; see Operands.moments


class Scalars(NamedTuple):
    """The part that is given at each run. Another kernel may append values of its own."""

    conv_scale: float = 1.0
    residual_scale: float = 1.0
    eps: float = 0.0
    alpha: float = 1.0
    beta: float = 1.0
    gamma: float = 1.0


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
