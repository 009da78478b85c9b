"""The description of a fused chain: [conv] [bias] [norm] [add] [activation] [add]."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from torch_miconv.epilogue import ACTIVATIONS, Scalars
from torch_miconv.layout import Sizes


class Nonlinearity(NamedTuple):
    mode: str = "identity"  # one of ACTIVATIONS
    alpha: float = 1.0
    beta: float = 1.0
    gamma: float = 1.0


class ConvSettings(NamedTuple):
    """A convolution's arguments, as torch.nn.functional takes them."""

    stride: int | Sizes = 1
    padding: int | Sizes | str = 0
    dilation: int | Sizes = 1
    groups: int = 1
    output_padding: int | Sizes | None = None  # marks a transposed convolution


class Chain(NamedTuple):
    """What follows the convolution, if there is one. epilogue.py gives the formula."""

    norm: Literal["inference", "training"] | None = None  # "training" uses the batch's statistics
    add: Literal["before", "after"] | None = None  # where the residual joins, relative to the activation
    activation: str = "identity"
    scalars: Scalars = Scalars()

    @staticmethod
    def of(norm: Any, add: Any, nonlinearity: Nonlinearity | None, eps: float = 0.0) -> "Chain":
        """With no scale on the convolution or the residual."""
        mode, alpha, beta, gamma = nonlinearity or Nonlinearity()
        return Chain(norm, add, mode, Scalars(1.0, 1.0, eps, alpha, beta, gamma))


class Tensors(NamedTuple):
    """What a chain reads, or the gradients of the same. `mean` and `variance` belong to an inference norm."""

    x: Any
    weight: Any = None
    bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    residual: Tensor | None = None


class Running(NamedTuple):
    """The buffers that a training norm updates."""

    mean: Tensor
    variance: Tensor
    count: Tensor | None  # type: ignore[assignment]  # of batches
    momentum: float | None  # None gives every batch the same weight, and needs `count`


_ALIASES = {"sigmoid": "logistic", "softplus": "softrelu"}
# Alpha and beta where they are not 1: those of ReLU6, LeakyReLU and Hardtanh, and a linear power.
_DEFAULTS = {"clipped_relu": (6.0,), "leaky_relu": (0.01,), "clamp": (-1.0, 1.0), "power": (0.0, 1.0)}


def nonlinearity_named(name: str) -> Nonlinearity:
    mode = str(name).strip().lower()
    mode = _ALIASES.get(mode, mode)
    if mode not in ACTIVATIONS:
        raise ValueError(f"Activation: unknown mode {name!r}; valid are {', '.join(ACTIVATIONS)}")
    return Nonlinearity(mode, *_DEFAULTS.get(mode, ()))


def _hardtanh(module: nn.Hardtanh) -> Nonlinearity | None:
    # Its derivative is zero at both bounds, like clipped_relu's and unlike clamp's.
    return Nonlinearity("clipped_relu", float(module.max_val)) if module.min_val == 0 else None


def _softplus(module: nn.Softplus) -> Nonlinearity | None:
    return Nonlinearity("softrelu") if module.beta == 1 and module.threshold >= 20 else None


_PLAIN_MODULES: dict[type, Nonlinearity] = {
    nn.Identity: Nonlinearity(),
    nn.ReLU: Nonlinearity("relu"),
    nn.Sigmoid: Nonlinearity("logistic"),
    nn.Tanh: Nonlinearity("tanh"),
    nn.SiLU: Nonlinearity("silu"),
    nn.Hardswish: Nonlinearity("hardswish"),
    nn.Hardsigmoid: Nonlinearity("hardsigmoid"),
    nn.Mish: Nonlinearity("mish"),
}
_CONFIGURED_MODULES: dict[type, Callable[[Any], Nonlinearity | None]] = {
    nn.ReLU6: _hardtanh,
    nn.Hardtanh: _hardtanh,
    nn.Softplus: _softplus,
    nn.LeakyReLU: lambda module: Nonlinearity("leaky_relu", float(module.negative_slope)),
    nn.ELU: lambda module: Nonlinearity("elu", float(module.alpha)),
    nn.GELU: lambda module: Nonlinearity("gelu_tanh" if module.approximate == "tanh" else "gelu"),
}


def nonlinearity_of(module: nn.Module) -> Nonlinearity | None:
    """What a torch.nn activation computes, or None if no mode matches it. A subclass matches none."""
    read = _CONFIGURED_MODULES.get(type(module))
    return read(module) if read else _PLAIN_MODULES.get(type(module))
