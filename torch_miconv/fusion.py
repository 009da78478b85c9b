"""Fused chains: explicit plans in the style of MIOpen, and FusedConv, a block for models."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor, nn

from torch_miconv.checks import PerAxis
from torch_miconv.fused import block
from torch_miconv.fused.chain import ConvSettings, Nonlinearity, nonlinearity_named, nonlinearity_of
from torch_miconv.fused.plan import CompiledPlan
from torch_miconv.fused.steps import REQUIRED, Step, check_bounds, is_per_activation
from torch_miconv.geometry import integers

__all__ = [
    "Activation",
    "ActivationBackward",
    "Add",
    "BatchNormBackward",
    "BatchNormInference",
    "BatchNormTraining",
    "Bias",
    "Conv",
    "FusedConv",
    "FusionPlan",
]

_EPS = 1e-5


@dataclass(frozen=True, kw_only=True)
class _Op:
    name: str | None = None  # prefixes the op's arguments and results: "skip" gives skip_residual

    def _step(self) -> Step:
        raise NotImplementedError

    def _taking(self, **arguments: object) -> Step:
        return Step(type(self).__name__, self.name, arguments)


@dataclass(frozen=True)
class Conv(_Op):
    """conv_scale · convolution(x, weight). Takes `weight` and `conv_scale`."""

    weight_shape: Sequence[int]
    _: KW_ONLY
    stride: PerAxis = 1
    padding: PerAxis | str = 0
    dilation: PerAxis = 1
    groups: int = 1
    transposed: bool = False
    output_padding: PerAxis = 0

    def _step(self) -> Step:
        extra = integers("output_padding", self.output_padding)
        if any(extra) and not self.transposed:
            raise ValueError("output_padding needs transposed=True")
        settings = ConvSettings(
            integers("stride", self.stride),
            self.padding if isinstance(self.padding, str) else integers("padding", self.padding),
            integers("dilation", self.dilation),
            self.groups,
            extra if self.transposed else None,
        )
        step = self._taking(weight=REQUIRED, conv_scale=1.0)
        return step._replace(conv=settings, weight_shape=integers("weight_shape", self.weight_shape))


@dataclass(frozen=True)
class Bias(_Op):
    """Adds one value to each channel. Takes `bias`."""

    def _step(self) -> Step:
        return self._taking(bias=REQUIRED)


@dataclass(frozen=True)
class Add(_Op):
    """x + residual_scale · residual. Takes `residual` and `residual_scale`."""

    def _step(self) -> Step:
        return self._taking(residual=REQUIRED, residual_scale=1.0)


@dataclass(frozen=True)
class _ActivationOp(_Op):
    mode: str
    _: KW_ONLY
    alpha: float | None = None
    beta: float | None = None
    gamma: float | None = None

    def _nonlinearity(self) -> Nonlinearity:
        mode, *defaults = nonlinearity_named(self.mode)
        pairs = zip((self.alpha, self.beta, self.gamma), defaults, strict=True)
        function = Nonlinearity(
            mode, *(float(default if given is None else given) for given, default in pairs)
        )
        check_bounds(type(self).__name__, function)
        return function

    def _step(self) -> Step:
        mode, alpha, beta, gamma = self._nonlinearity()
        return self._taking(alpha=alpha, beta=beta, gamma=gamma)._replace(activation=mode)


@dataclass(frozen=True)
class Activation(_ActivationOp):
    """Takes `alpha`, `beta` and `gamma`, which default to those given here."""


@dataclass(frozen=True)
class ActivationBackward(_ActivationOp):
    """Multiplies by the derivative. Takes the forward's `input` or `output`, `alpha`, `beta` and `gamma`."""

    def _step(self) -> Step:
        step = super()._step()
        return step._replace(arguments={"input": None, "output": None, **step.arguments})


@dataclass(frozen=True)
class _NormOp(_Op):
    mode: str = "spatial"  # or "per_activation"

    def _taking(self, **arguments: object) -> Step:
        step = super()._taking(scale=REQUIRED, shift=REQUIRED, **arguments, eps=_EPS)
        return step._replace(per_activation=is_per_activation(self.mode))


@dataclass(frozen=True)
class BatchNormInference(_NormOp):
    """Normalises by given statistics. Takes `scale`, `shift`, `mean`, `variance` and `eps`."""

    def _step(self) -> Step:
        return self._taking(mean=REQUIRED, variance=REQUIRED)


@dataclass(frozen=True)
class BatchNormTraining(_NormOp):
    """Normalises by the batch's statistics, and also returns them as `saved_mean` and `saved_invstd`.

    Takes `scale`, `shift` and `eps`; with `running`, also `running_mean`, `running_variance` and `momentum`.
    """

    _: KW_ONLY
    running: bool = True

    def _step(self) -> Step:
        if not self.running:
            return self._taking()
        return self._taking(running_mean=REQUIRED, running_variance=REQUIRED, momentum=0.1)


@dataclass(frozen=True)
class BatchNormBackward(_NormOp):
    """The gradient of a training norm's input. Also returns `scale_gradient` and `shift_gradient`.

    Takes `x`, `scale`, `shift`, `eps`, and `saved_mean` and `saved_invstd`, which it recomputes if absent.
    """

    def _step(self) -> Step:
        return self._taking(x=REQUIRED, saved_mean=None, saved_invstd=None)


class FusionPlan:
    """A chain of ops, compiled once for a kind of input and then run many times."""

    def __init__(self, *ops: _Op) -> None:
        self.ops = ops

    def __repr__(self) -> str:
        return f"FusionPlan({', '.join(map(repr, self.ops))})"

    def compile(self, x: Tensor) -> CompiledPlan:
        """Check the chain for inputs with the shape, dtype and device of `x`, and build its kernels.

        The result is called as `run(x, **arguments)`. Printing it lists its kernels.
        """
        steps = []
        for op in self.ops:
            if not isinstance(op, _Op):
                raise TypeError(f"a FusionPlan is made of ops such as Bias() and Add(), not of {op!r}")
            try:
                steps.append(op._step())
            except (TypeError, ValueError) as error:
                kind = f"{type(op).__name__}: "
                raise type(error)(kind + str(error).removeprefix(kind)) from None
        return CompiledPlan(steps, x)


class FusedConv(nn.Module):
    """activation(norm(conv(x)) + residual), in as few passes over the result as there can be.

    Args:
        conv: one of torch.nn's or torch_miconv's convolutions, transposed ones included.
        norm: a batch norm. The block follows its own `training` flag.
        activation: the name of a mode, a torch.nn module or an `Activation`.
        add_after_activation: whether the residual comes last instead.

    A module with hooks, or one that no kernel stands for, is called as usual.
    """

    def __init__(
        self,
        conv: nn.Module,
        norm: nn.Module | None = None,
        activation: str | nn.Module | Activation | None = None,
        *,
        add_after_activation: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(conv, nn.modules.conv._ConvNd):
            raise TypeError(f"FusedConv: conv must be a convolution module, not {conv!r}")
        if not isinstance(norm, nn.Module | None):
            raise TypeError(f"FusedConv: norm must be a module or None, not {norm!r}")
        self.conv: Any = conv
        self.norm = norm
        self.activation: Any = activation
        self.add_after_activation = add_after_activation
        if not isinstance(activation, nn.Module):
            self._nonlinearity()

    def _nonlinearity(self) -> Nonlinearity | None:
        """None for a module that has to be called."""
        activation = self.activation
        if isinstance(activation, nn.Module):
            return None if block.has_hooks(activation) else nonlinearity_of(activation)
        if isinstance(activation, Activation):
            return activation._nonlinearity()
        if not isinstance(activation, str | None):
            raise TypeError(
                f"FusedConv: activation must be a name, a module or an Activation, not {activation!r}"
            )
        return Nonlinearity() if activation is None else nonlinearity_named(activation)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        conv, norm, activation, after = self.conv, self.norm, self._nonlinearity(), self.add_after_activation
        if not block.reads_conv(conv):
            x, conv = conv(x), None
        if norm is not None and not block.reads_norm(norm):
            x, conv, norm = norm(block.run_block(x, conv, None, None)), None, None
        if activation is not None:
            return block.run_block(x, conv, norm, activation, residual, after)
        x = self.activation(block.run_block(x, conv, norm, None, None if after else residual))
        return x + residual if after and residual is not None else x

    def extra_repr(self) -> str:
        shown = [] if isinstance(self.activation, nn.Module | None) else [f"activation={self.activation!r}"]
        return ", ".join(shown + ["add_after_activation=True"] * self.add_after_activation)
