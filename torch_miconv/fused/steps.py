"""A plan's ops as plain data: which chains make sense, and which arguments each op accepts."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.fused.chain import ConvSettings, Nonlinearity
from torch_miconv.layout import Sizes
from torch_miconv.problem import FLOAT_DTYPES

REQUIRED = object()
BACKWARD_KINDS = ("ActivationBackward", "BatchNormBackward")

_FULL_SIZE = ("residual", "input", "output", "x")
_MAY_BE_NONE = ("scale", "shift")


class Step(NamedTuple):
    kind: str  # the op's class
    name: str | None
    arguments: dict[str, Any]  # each one's default: a float, None for an optional tensor, or REQUIRED
    activation: str = "identity"
    per_activation: bool = False
    conv: ConvSettings | None = None
    weight_shape: Sizes = ()

    @property
    def label(self) -> str:
        return f"{self.kind}(name={self.name!r})" if self.name else self.kind

    def keyword(self, argument: str) -> str:
        return f"{self.name}_{argument}" if self.name else argument


def is_per_activation(mode: str) -> bool:
    name = str(mode).strip().lower().replace("-", "_")
    if name not in ("spatial", "per_activation"):
        raise ValueError(f"unknown mode {mode!r}; valid are spatial, per_activation")
    return name == "per_activation"


def check_bounds(label: str, function: Nonlinearity) -> None:
    mode, alpha, beta, _ = function
    if (mode == "clamp" and alpha > beta) or (mode == "clipped_relu" and alpha < 0):
        bounds = (alpha, beta) if mode == "clamp" else (0, alpha)
        raise ValueError(f"{label}: the bounds {bounds} of {mode} are in the wrong order")


def check_chain(steps: Sequence[Step]) -> None:
    if not steps:
        raise ValueError("a FusionPlan needs at least one op")
    backward = next((step for step in steps if step.kind in BACKWARD_KINDS), None)
    owners: dict[str, Step] = {}
    for step in steps:
        transposed = step.conv is not None and step.conv.output_padding is not None
        if backward and not (step.kind in (*BACKWARD_KINDS, "Add") or transposed):
            raise ValueError(
                f"{step.label} works on activations, and {backward.label} on gradients. Beside the backward "
                "ops, a plan can hold only Add and a transposed Conv."
            )
        if step.name is not None and not (isinstance(step.name, str) and step.name.isidentifier()):
            raise ValueError(f"{step.label}: a name prefixes keywords, so it must be an identifier")
        for keyword in map(step.keyword, step.arguments):
            if keyword in owners:
                raise ValueError(
                    f"{step.label} takes {keyword!r}, as an earlier {owners[keyword].label} does. "
                    "Give one of them a name= to prefix its arguments."
                )
            owners[keyword] = step


def take_arguments(step: Step, given: dict[str, Any], shape: Sizes, like: Tensor) -> dict[str, Any]:
    """Remove the step's arguments from `given`, and check them. `shape` is that of the step's result."""
    values = {}
    for argument, default in step.arguments.items():
        keyword = step.keyword(argument)
        value = values[argument] = given.pop(keyword, default)
        if value is REQUIRED:
            raise TypeError(f"{step.label}: missing argument {keyword!r}")
        if isinstance(default, float):
            if not isinstance(value, numbers.Real):
                raise TypeError(f"{step.label}: {keyword} must be a number, not {type(value).__name__}")
            values[argument] = float(value)
        elif value is not None or not (default is None or argument in _MAY_BE_NONE):
            _check_tensor(step, argument, value, shape, like)
    if "alpha" in values:
        check_bounds(step.label, Nonlinearity(step.activation, values["alpha"], values["beta"]))
    eps = values.get("eps", 1.0)
    if not (eps > 0 or (eps == 0 and step.kind == "BatchNormInference")):
        raise ValueError(f"{step.label}: {step.keyword('eps')} must be positive, not {eps}")
    return values


def _check_tensor(step: Step, argument: str, value: Any, shape: Sizes, like: Tensor) -> None:
    what = f"{step.label}: {step.keyword(argument)} must"
    if not isinstance(value, Tensor):
        raise TypeError(f"{what} be a tensor, not {type(value).__name__}")
    dtypes: Sequence[torch.dtype] = (like.dtype,)
    if argument == "weight":
        shape = step.weight_shape
    elif argument not in _FULL_SIZE:
        shape, dtypes = shape[1:] if step.per_activation else shape[1:2], FLOAT_DTYPES
    if value.shape != shape:
        raise ValueError(f"{what} have shape {list(shape)}, not {list(value.shape)}")
    if value.dtype not in dtypes:
        raise ValueError(f"{what} be {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if value.device != like.device:
        raise ValueError(f"{what} be on {like.device}, not on {value.device}")
