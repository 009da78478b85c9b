"""What every op tells the rest of the package. Each file of ops/ holds one."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_miconv.conv.autograd import Call
from torch_miconv.problem.layout import Sizes

# An op's tensors and scalars by name. The kernels know them by the names of `Epilogue` and `Scalars`.
Values = dict[str, Any]
# An op's class by name, and its values. Being plain data, it can stand in a graph, with nodes for values.
Link = tuple[str, Values]
Chain = tuple[Link, ...]

REQUIRED = object()


class Flow(NamedTuple):
    """The tensor that passes from op to op in a stage."""

    x: Tensor  # the stage's input
    shape: Sizes
    channels_last: bool
    call: Call | None = None  # the convolution that gave it


class Found(NamedTuple):
    """A graph's node, as an op."""

    input: Any
    link: Link
    in_place: bool = False


@dataclass(frozen=True, kw_only=True)
class Op:
    """An instance is a step of a FusionPlan. Every other route needs only the class."""

    name: str | None = None  # prefixes the op's arguments and results: "skip" gives skip_residual

    slot: ClassVar[str]  # its place in a stage
    word: ClassVar[str] = "{mode}"  # for `report`; it may name values
    after: ClassVar[tuple[str, ...]] = ()  # the slots that may be taken before it in the same stage
    opens: ClassVar[bool] = False  # whether it is worth a stage with nothing before it
    tensors: ClassVar[tuple[str, ...]] = ()  # the values that may be tensors
    outside: ClassVar[tuple[str, ...]] = ()  # the values that no operator is given
    # Under each function or method that spells it, a function of the same arguments that reads the call.
    readers: ClassVar[dict[Any, Callable[..., Found | None]]] = {}
    # Under each module's `forward`, a function from the module and the stage's input to (that input, link).
    modules: ClassVar[dict[Any, Callable[[Any, Tensor], tuple[Tensor, Link] | None]]] = {}

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        """What it makes of the flow. None where only its formula can; an error where nothing can."""
        return flow

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        """The op in PyTorch's operators, for what the kernels do not take and for second derivatives."""
        raise NotImplementedError

    # As a step of a FusionPlan

    results: ClassVar[tuple[str, ...]] = ()  # what a run returns for it, besides the output

    def arguments(self) -> Values:
        """What a run takes, with each default: a float, None for an optional tensor, or REQUIRED."""
        raise NotImplementedError

    def settings(self) -> Values:
        """The values that the step fixes."""
        return {}

    def expects(self, argument: str, shape: Sizes) -> tuple[Sizes, bool]:
        """A tensor's shape, given that of the result, and whether it must have the result's dtype."""
        return shape[1:2], False

    def check(self, values: Values) -> None:
        """Raise ValueError for arguments that are wrong together."""

    @property
    def label(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})" if self.name else type(self).__name__

    def keyword(self, argument: str) -> str:
        return f"{self.name}_{argument}" if self.name else argument


def arguments_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Values:
    """Those of a call, by name and with the defaults."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def spellings(name: str) -> list[Any]:
    """As a method, and as a function of torch and of torch.nn.functional."""
    return [name, *(getattr(space, name) for space in (torch, F) if hasattr(space, name))]


def spread(vector: Tensor, x: Tensor) -> Tensor:
    """One value for each channel, ready to meet x."""
    return vector.to(x.dtype).reshape(-1, *[1] * (x.dim() - 2))
