"""What a kernel does to its sums before it stores them. csrc/common/epilogue.h is the other half.

v      = conv_scale·sum + bias
v      = ((v − mean) / sqrt(variance + eps)·scale + shift)·gain + offset
result = activation(v + the residuals that join before) + those that join after, each times its scale
second = second_activation(result)
"""

from typing import Any, Literal, NamedTuple

import torch

from torch_miconv.problem.layout import Sizes, dense_strides, even_step

# In the order of `enum class Activation` in csrc/common/activation.h.
ACTIVATIONS = (
    "identity", "logistic", "tanh", "relu", "softrelu", "abs", "power", "clipped_relu", "leaky_relu", "elu",
    "clamp", "silu", "gelu", "gelu_tanh", "hardswish", "hardsigmoid", "mish", "snake",
)  # fmt: skip

CHANNEL_VECTORS = ("bias", "scale", "shift", "mean", "variance")
INPUTS = (*CHANNEL_VECTORS, "alpha", "beta", "destination", "second_residual", "residual")


class Epilogue(NamedTuple):
    """The part that is fixed when a launch is prepared.

    A vector is absent (None), or contiguous and of the dtype given here. A launch takes `inputs` after its
    operands. It returns the result, unless that goes into a destination, and then those that are asked for
    of the bare sums, the second result and the moments.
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
    alpha: torch.dtype | None = None  # a vector [C] in place of the scalar
    beta: torch.dtype | None = None
    per_sample: tuple[str, ...] = ()  # which of CHANNEL_VECTORS are [N, C]; it may also name "statistics"
    second_add: Literal["before", "after"] | None = None
    second_residual_scale: float = 1.0
    second_activation: str | None = None  # asks for a second result; it shares alpha, beta and gamma
    # For tensors that are slices. They may start anywhere, but their pixels must be evenly spaced.
    destination_strides: Sizes | None = None  # of an input that receives the result
    second_residual_strides: Sizes | None = None
    residual_strides: Sizes | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the tensors that a launch takes after its operands, in order."""
        given = (*self[:5], self.alpha, self.beta, self.destination_strides, self.second_add, self.add)
        return tuple(name for name, present in zip(INPUTS, given, strict=True) if present)

    @property
    def has_parameters(self) -> bool:
        return bool(self.alpha or self.beta)

    def needs_finish(self, samples: int) -> bool:
        """Whether it stores more than the fast kernels can, and so needs the finishing pass."""
        by_sample = samples > 1 and any(name != "statistics" for name in self.per_sample)
        slices = self.destination_strides or self.residual_strides
        return bool(by_sample or slices or self.second_add or self.second_activation)

    def layout_of(
        self, name: str, dtype: torch.dtype, sizes: Sizes, strides: Sizes
    ) -> tuple[torch.dtype, Sizes, Sizes]:
        """The dtype, sizes and strides of an input, given those of a dense result."""
        if name in INPUTS[-3:]:
            if own := self._strides(name):
                pixel_stride(name, sizes, own)
            return dtype, sizes, own or strides
        sizes = sizes[:2] if name in self.per_sample else sizes[1:2]
        return getattr(self, name), sizes, dense_strides(sizes)

    def _strides(self, name: str) -> Sizes | None:
        return getattr(self, f"{name}_strides")


class Scalars(NamedTuple):
    """The part that is given at each run. Another kernel may append values of its own."""

    conv_scale: float = 1.0
    residual_scale: float = 1.0
    eps: float = 0.0
    alpha: float = 1.0
    beta: float = 1.0
    gamma: float = 1.0
    gain: float = 1.0
    offset: float = 0.0

    @staticmethod
    def among(values: dict[str, Any]) -> "Scalars":
        return Scalars(**{name: values[name] for name in Scalars._fields if name in values})


def pixel_stride(name: str, sizes: Sizes, strides: Sizes) -> int:
    """Of a tensor that may be a slice along the channels or the first spatial axis. Raises for any other."""
    if (step := even_step(sizes[2:], strides[2:])) is None:
        raise ValueError(f"{name} needs evenly spaced pixels, got size {list(sizes)} and strides {strides}")
    return step


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
