"""An activation whose parameters are numbers, and its derivative."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from torch_miconv.chain.op import ADDS, AFFINE, Flow, Found, Link, Op, Values, spellings
from torch_miconv.problem.epilogue import ACTIVATIONS
from torch_miconv.problem.layout import Sizes

_PARAMETERS = ("alpha", "beta", "gamma")
_ALIASES = {"sigmoid": "logistic", "softplus": "softrelu"}
# Where they are not 1: those of ReLU6, LeakyReLU and Hardtanh, and a linear power.
_DEFAULT_ALPHAS = {"clipped_relu": 6.0, "leaky_relu": 0.01, "clamp": -1.0, "power": 0.0}
_POWER_FLOOR = 1e-6
# The modes whose output fixes their derivative, as in csrc/common/norm.h.
_BY_OUTPUT = ("identity", "logistic", "tanh", "relu", "softrelu", "clipped_relu", "clamp", "hardsigmoid")
_BY_OUTPUT_WITH_POSITIVE_ALPHA = ("leaky_relu", "elu")


def _power(x: Tensor, alpha: float, beta: float, gamma: float) -> Tensor:
    base = alpha + beta * x
    flat = base <= _POWER_FLOOR
    return (base.masked_fill(flat, 1) ** gamma).masked_fill(flat, 0)


_FORMULAS: dict[str, Callable[[Tensor, float, float, float], Tensor]] = {
    "identity": lambda x, a, b, g: x,
    "logistic": lambda x, a, b, g: torch.sigmoid(x),
    "tanh": lambda x, a, b, g: b * torch.tanh(a * x),
    "relu": lambda x, a, b, g: torch.relu(x),
    "softrelu": lambda x, a, b, g: F.softplus(x, threshold=40),
    "abs": lambda x, a, b, g: torch.abs(x),
    "power": _power,
    "clipped_relu": lambda x, a, b, g: F.hardtanh(x, 0.0, a),
    "leaky_relu": lambda x, a, b, g: F.leaky_relu(x, a),
    "elu": lambda x, a, b, g: F.elu(x, a),
    "clamp": lambda x, a, b, g: torch.clamp(x, a, b),
    "silu": lambda x, a, b, g: F.silu(x),
    "gelu": lambda x, a, b, g: F.gelu(x),
    "gelu_tanh": lambda x, a, b, g: F.gelu(x, approximate="tanh"),
    # F.hardswish rounds 1/6 on a GPU, and F.hardsigmoid has no second derivative.
    "hardswish": lambda x, a, b, g: torch.where(x >= 3, x, x * F.relu6(x + 3) / 6),
    "hardsigmoid": lambda x, a, b, g: F.relu6(x + 3) / 6,
    "mish": lambda x, a, b, g: F.mish(x),
    "snake": lambda x, a, b, g: x + b * torch.sin(a * x) ** 2,
}


def named_activation(name: str) -> Values:
    mode = str(name).strip().lower()
    mode = _ALIASES.get(mode, mode)
    if mode not in ACTIVATIONS:
        raise ValueError(f"Activation: unknown mode {name!r}; valid are {', '.join(ACTIVATIONS)}")
    return {"mode": mode, "alpha": _DEFAULT_ALPHAS.get(mode, 1.0)}


def _hardtanh(module: nn.Hardtanh) -> Values | None:
    # Its derivative is zero at both bounds, like clipped_relu's and unlike clamp's.
    return {"mode": "clipped_relu", "alpha": float(module.max_val)} if module.min_val == 0 else None


# Under each function's name: the module that takes the same arguments, and that module's values.
_KNOWN: dict[str, tuple[type[nn.Module], Callable[[Any], Values | None]]] = {
    "relu": (nn.ReLU, lambda _: {"mode": "relu"}),
    "sigmoid": (nn.Sigmoid, lambda _: {"mode": "logistic"}),
    "tanh": (nn.Tanh, lambda _: {"mode": "tanh"}),
    "silu": (nn.SiLU, lambda _: {"mode": "silu"}),
    "hardswish": (nn.Hardswish, lambda _: {"mode": "hardswish"}),
    "hardsigmoid": (nn.Hardsigmoid, lambda _: {"mode": "hardsigmoid"}),
    "mish": (nn.Mish, lambda _: {"mode": "mish"}),
    "relu6": (nn.ReLU6, _hardtanh),
    "hardtanh": (nn.Hardtanh, _hardtanh),
    "softplus": (nn.Softplus, lambda m: {"mode": "softrelu"} if m.beta == 1 and m.threshold >= 20 else None),
    "leaky_relu": (nn.LeakyReLU, lambda m: {"mode": "leaky_relu", "alpha": float(m.negative_slope)}),
    "elu": (nn.ELU, lambda m: {"mode": "elu", "alpha": float(m.alpha)}),
    "gelu": (nn.GELU, lambda m: {"mode": "gelu_tanh" if m.approximate == "tanh" else "gelu"}),
}


def _link(values: Values, in_place: bool) -> Link:
    """Stock's hardtanh keeps its input's strides, as anything does that works in place."""
    return "Activation", values if in_place or values["mode"] == "clipped_relu" else values | {"afresh": True}


def _read(name: str, in_place: bool, input: Any, *args: Any, **kwargs: Any) -> Found | None:
    if any(isinstance(value, fx.Node) for value in (*args, *kwargs.values())):
        return None
    kind, values_of = _KNOWN[name]
    values = values_of(module := kind(*args, **kwargs))
    in_place = in_place or getattr(module, "inplace", False)
    return Found(input, _link(values, in_place), in_place) if values else None


def _read_module(name: str, module: Any, x: Tensor) -> tuple[Tensor, Link] | None:
    values = _KNOWN[name][1](module)
    return None if values is None else (x, _link(values, getattr(module, "inplace", False)))


@dataclass(frozen=True)
class _Nonlinearity(Op):
    mode: str
    _: KW_ONLY
    alpha: float | None = None
    beta: float | None = None
    gamma: float | None = None

    def settings(self) -> Values:
        return {"mode": named_activation(self.mode)["mode"]}

    def arguments(self) -> Values:
        values = {"beta": 1.0, "gamma": 1.0, **named_activation(self.mode)}
        values.update(
            {name: float(getattr(self, name)) for name in _PARAMETERS if getattr(self, name) is not None}
        )
        _Nonlinearity.check(self, values)
        return {name: values[name] for name in _PARAMETERS}

    def check(self, values: Values) -> None:
        mode, alpha, beta = values["mode"], values["alpha"], values["beta"]
        if (mode == "clamp" and alpha > beta) or (mode == "clipped_relu" and alpha < 0):
            bounds = (alpha, beta) if mode == "clamp" else (0, alpha)
            raise ValueError(f"{self.label}: the bounds {bounds} of {mode} are in the wrong order")


@dataclass(frozen=True)
class Activation(_Nonlinearity):
    """Takes `alpha`, `beta` and `gamma`, which default to those given here."""

    slot, after = "activation", (*AFFINE, "channel norm", *ADDS)
    modules = {kind.forward: functools.partial(_read_module, name) for name, (kind, _) in _KNOWN.items()}
    readers = {
        target: functools.partial(_read, name, bool(suffix))
        for name in _KNOWN
        for suffix in ("", "_")
        for target in spellings(name + suffix)
    }

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        return flow.afresh() if values.get("afresh") else flow

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return _FORMULAS[values["mode"]](x, *[values.get(name, 1.0) for name in _PARAMETERS])


@dataclass(frozen=True)
class ActivationBackward(_Nonlinearity):
    """Multiplies by the derivative. Takes the forward's `input` or `output`, `alpha`, `beta` and `gamma`."""

    slot = "activation backward"

    def arguments(self) -> Values:
        return {"input": None, "output": None, **super().arguments()}

    def expects(self, argument: str, shape: Sizes) -> tuple[Sizes, bool]:
        return shape, True

    def check(self, values: Values) -> None:
        super().check(values)
        mode, neither = values["mode"], values["input"] is None and values["output"] is None
        if neither and "x" not in values:
            names = f"{self.keyword('input')!r} or {self.keyword('output')!r}"
            raise TypeError(f"{self.label}: missing argument {names}")
        by_output = mode in _BY_OUTPUT or (mode in _BY_OUTPUT_WITH_POSITIVE_ALPHA and values["alpha"] > 0)
        if values["input"] is None and not neither and not by_output:
            raise ValueError(f"{self.label}: this {mode} has no derivative from its output. Give its input.")
