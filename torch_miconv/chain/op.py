"""What every op tells the rest of the package. Each file of ops/ holds one."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_miconv.chain.moved import Use
from torch_miconv.conv.autograd import Call
from torch_miconv.conv.checks import autocast_dtype
from torch_miconv.problem.layout import Sizes, dense_strides, is_dense

# An op's tensors and scalars by name. The kernels know them by the names of `Epilogue` and `Scalars`.
Values = dict[str, Any]
# An op's class by name, and its values. Being plain data, it can stand in a graph, with nodes for values.
Link = tuple[str, Values]
Chain = tuple[Link, ...]

REQUIRED = object()
# The slots up to a stage's norm, and up to the end of its affine map. What is on the "input" is never held.
NORMED = ("input", "conv", "bias", "lift", "norm", "group norm")
AFFINE = (*NORMED, "scale", "shift", "gain")
ADDS = ("add", "second add")


class Flow(NamedTuple):
    """The tensor that passes from op to op in a stage."""

    x: Tensor  # the stage's input
    shape: Sizes
    channels_last: bool  # as stock PyTorch would lay it out
    call: Call | None = None  # the convolution that gave it
    held: tuple[tuple[Any, Values], ...] = ()  # the ops so far, as the kernels take them: classes and values
    coming: Chain = ()  # the links after the one in hand
    use: Use = Use.SEEN  # of the chain's result
    marks: bool = False  # whether a result can be moved, as it cannot under the operators
    order: Sizes | None = None  # as in moved.py, where stock's is in neither format

    def values(self, slot: str) -> Values | None:
        return next((values for op, values in self.held if op.slot == slot), None)

    def holds(self, *names: str) -> bool:
        """Whether an op so far has one of these tensors."""
        return any(values.get(name) is not None for _, values in self.held for name in names)

    @property
    def may_stay_narrow(self) -> bool:
        """Whether autocast would bring a float32 result back to this dtype before anything saw it."""
        lowered = torch.is_autocast_enabled(self.x.device.type) and self.x.dtype is not torch.float64
        return self.use == Use.CONVOLVED and lowered and autocast_dtype(self.x) is self.x.dtype

    @property
    def is_in_both_formats(self) -> bool:
        """As an image of one pixel or one channel is."""
        return is_dense(self.shape, dense_strides(self.shape, True))

    @property
    def passes_for_contiguous(self) -> bool:
        return self.marks and self.is_in_both_formats and bool(self.held or self.x.is_contiguous())

    def afresh(self) -> "Flow":
        """After an op of stock's that makes a contiguous result whenever its operands are contiguous.

        An image in both formats is so either way, but its strides steer the next layer's.
        """
        return (
            self._replace(channels_last=False) if self.channels_last and self.passes_for_contiguous else self
        )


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
    opens: ClassVar[bool] = False  # whether it is worth a stage with nothing of ours before it
    operand: ClassVar[str | None] = None  # the value that a graph's other node may stand for
    tensors: ClassVar[tuple[str, ...]] = ()  # the values that may be tensors
    # The values that no operator is given. A graph's `notice` hears of a call in which the formula ran.
    outside: ClassVar[tuple[str, ...]] = ("notice",)
    # Under each function or method that spells it, a function of the same arguments that reads the call.
    readers: ClassVar[dict[Any, Callable[..., Found | None]]] = {}
    # Under each module's `forward`, a function from the module and the stage's input to (that input, link).
    modules: ClassVar[dict[Any, Callable[[Any, Tensor], tuple[Tensor, Link] | None]]] = {}

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        """What it makes of the flow. None where only its formula can; an error where nothing can."""
        return flow

    @classmethod
    def join(cls, values: Values, flow: Flow) -> Flow | None:
        """The flow with the op held, perhaps as another that its values make of it. None as in `fit`."""
        if any(op.slot not in cls.after for op, _ in flow.held):
            return None
        after = cls.fit(values, flow)
        return after and after._replace(held=(*flow.held, (cls, values)))

    @staticmethod
    def restate(x: Tensor, values: Values, rest: Chain) -> tuple[Tensor, Chain] | None:
        """Where it cannot open a stage: another input and chain with the same result, which may."""
        return None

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

    def check_shape(self, shape: Sizes) -> None:
        """Raise ValueError if the step cannot give a result of this shape."""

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


def call(function: Callable[..., Any] | str, x: Any, *args: Any, **kwargs: Any) -> Any:
    """A function, or a method by its name."""
    return (
        getattr(x, function)(*args, **kwargs) if isinstance(function, str) else function(x, *args, **kwargs)
    )


def spellings(name: str) -> list[Any]:
    """As a method, and as a function of torch and of torch.nn.functional."""
    return [name, *(getattr(space, name) for space in (torch, F) if hasattr(space, name))]


def vector_kind(value: Any, flow: Flow, aligned: bool = False, keeps_dtype: bool = False) -> str | None:
    """Whether an operand has a value for each "channel" (or one for all), or for each "sample" too.

    It broadcasts as in PyTorch or, if `aligned`, from the channels on as a plan's arguments do.
    """
    x, (samples, channels) = flow.x, flow.shape[:2]
    if not isinstance(value, Tensor) or value.device != x.device or not value.is_floating_point():
        return None
    widens = value.dim() and value.dtype is not x.dtype and value.element_size() >= x.element_size()
    if value.dim() > len(flow.shape) or (widens and not (aligned or keeps_dtype or flow.may_stay_narrow)):
        return None
    first, second, *pixels = (1,) * ((2 if aligned else len(flow.shape)) - value.dim()) + tuple(value.shape)
    if any(size != 1 for size in pixels):
        return None
    if first == 1 and second in (1, channels):
        return "channel"
    return "sample" if (first, second) == (samples, channels) else None


def spread_samples(vector: Tensor, x: Tensor) -> Tensor:
    """As `spread`, for what has a `vector_kind`."""
    return vector.to(x.dtype).reshape(-1, min(vector.numel(), x.shape[1]), *[1] * (x.dim() - 2))


def spread(vector: Tensor, x: Tensor) -> Tensor:
    """One value for each channel, ready to meet x."""
    return vector.to(x.dtype).reshape(-1, *[1] * (x.dim() - 2))
