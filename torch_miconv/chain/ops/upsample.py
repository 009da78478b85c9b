"""Nearest upsampling by whole factors. With the convolution after it, it is one transposed convolution.

Twofold upsampling before 3×3 becomes 4×4 at stride 2, with 4/9 of the arithmetic. `folded` is that filter,
where a graph has it at hand.
In a model it may be `widened`: it stood between a cast to float32 and one back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from torch_miconv.chain.folding import folded_filter
from torch_miconv.chain.moved import stock_is_channels_last
from torch_miconv.chain.op import Chain, Flow, Found, Op, Values, arguments_of
from torch_miconv.conv.checks import PerAxis
from torch_miconv.problem import result_is_channels_last
from torch_miconv.problem.geometry import integers
from torch_miconv.problem.layout import Sizes, dense_strides

_MOST_FACTOR = 8  # for some larger ones, stock's float arithmetic picks other pixels


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def upsample(input: Tensor, values: Values) -> Tensor:
    """In a graph, the op with the casts around it."""
    return Upsample.formula(input, values)


def _read(*args: Any, **kwargs: Any) -> Found | None:
    input, size, factors, mode, corners, _, antialias = arguments_of(F.interpolate, *args, **kwargs).values()
    whole = all(type(f) in (int, float) and f == int(f) and 0 < f <= _MOST_FACTOR for f in _listed(factors))
    if (
        not whole
        or size is not None
        or mode not in ("nearest", "nearest-exact")
        or corners is not None
        or antialias
    ):
        return None
    factors = tuple(map(int, factors)) if isinstance(factors, tuple | list) else int(factors)
    return Found(input, ("Upsample", {"factors": factors}))


def _per_axis(value: Any, axes: int) -> Sizes | None:
    values = _listed(value) * (axes if len(_listed(value)) == 1 else 1)
    return values if len(values) == axes and all(type(each) is int for each in values) else None


def transposed_settings(factors: PerAxis, conv: Values, filter: Sizes) -> Values | None:
    """Those of the convolution that does both, if there is one."""
    axes, padding = len(filter), conv["padding"]
    if padding == "valid" or (padding == "same" and all(size % 2 for size in filter)):
        padding = tuple(size // 2 * (padding == "same") for size in filter)
    steps, padding = _per_axis(factors, axes), _per_axis(padding, axes)
    plain = _per_axis(conv["stride"], axes) == _per_axis(conv["dilation"], axes) == (1,) * axes
    if not (steps and padding and plain) or conv["output_padding"] is not None:
        return None
    if (isinstance(factors, Sequence) and len(factors) != axes) or max(steps) > _MOST_FACTOR:
        return None
    cropped = tuple(size - 1 - pad for size, pad in zip(filter, padding, strict=True))
    return (
        {"stride": steps, "padding": cropped, "output_padding": 0} if min(*cropped, *padding) >= 0 else None
    )


@dataclass(frozen=True)
class Upsample(Op):
    """Repeats each pixel `factor` times along each axis."""

    factor: PerAxis

    slot, word, tensors = "input", "upsample", ("folded",)
    readers = {F.interpolate: _read, upsample: lambda input, values: Found(input, ("Upsample", dict(values)))}

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        return None

    @staticmethod
    def restate(x: Tensor, values: Values, rest: Chain) -> tuple[Tensor, Chain] | None:
        if (
            not rest
            or rest[0][0] != "Conv"
            or not x.numel()
            or (values.get("widened") and x.element_size() > 4)
        ):
            return None
        conv, weight = rest[0][1], rest[0][1]["weight"]
        if (
            weight.dim() != x.dim()
            or x.shape[1] != weight.shape[1] * conv["groups"]
            or len(weight) % conv["groups"]
        ):
            return None
        if (settings := transposed_settings(values["factors"], conv, tuple(weight.shape[2:]))) is None:
            return None
        sizes = zip(x.shape[2:], settings["stride"], settings["padding"], weight.shape[2:], strict=True)
        if any(size * step + taps - 1 <= 2 * cropped for size, step, cropped, taps in sizes):
            return None  # the filter is larger than its input, which the formula will say
        if (filter := values.get("folded")) is None:
            filter = folded_filter(weight, settings["stride"], conv["groups"])
        strides = dense_strides(x.shape, x.dim() > 3 and stock_is_channels_last(x))
        last = result_is_channels_last(x.shape, strides, x.dtype, x.device, weight.shape, weight.stride())
        return x, (("Conv", conv | settings | {"weight": filter, "result_last": last}), *rest[1:])

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        if values.get("widened"):
            return F.interpolate(x.float(), scale_factor=values["factors"]).to(x.dtype)
        return F.interpolate(x, scale_factor=values["factors"])

    def arguments(self) -> Values:
        return {}

    def settings(self) -> Values:
        factors = integers("factor", self.factor)
        if min(factors, default=0) < 1:
            raise ValueError(f"factor must be positive, not {self.factor}")
        return {"factors": factors if isinstance(self.factor, Sequence) else factors[0]}
