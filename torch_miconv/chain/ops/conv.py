"""A convolution, transposed or not, with the bias that a model may have given it.

Where another op has become part of it, `margins` are zeros around the input, in the order of `F.pad`, and
`result_last` is the format that stock would have given.
"""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_miconv import functional, modules
from torch_miconv.chain.moved import is_moved
from torch_miconv.chain.op import REQUIRED, Flow, Found, Link, Op, Values, arguments_of
from torch_miconv.conv import operators
from torch_miconv.conv.autograd import Call
from torch_miconv.conv.checks import PerAxis, call_key, check_call, describe_call, runs_eagerly
from torch_miconv.problem.geometry import integers
from torch_miconv.problem.layout import Sizes, dense_strides
from torch_miconv.support.torch_modules import CONV_FORWARD, padded
from torch_miconv.support.torch_state import is_lazy

SETTINGS = ("stride", "padding", "dilation", "groups", "output_padding")  # the last marks a transposed one

_FORMS = [(way, axes) for way in ("", "Transpose") for axes in (1, 2, 3)]
_KINDS = [getattr(space, f"Conv{way}{axes}d") for space in (nn, modules) for way, axes in _FORMS]
_CONV_FORWARDS = frozenset(getattr(kind, CONV_FORWARD) for kind in _KINDS)


def _read(name: str, *args: Any, **kwargs: Any) -> Found:
    values = {"output_padding": None} | arguments_of(getattr(functional, name), *args, **kwargs)
    return Found(values.pop("input"), ("Conv", values))


def read_operator(input: Any, *rest: Any) -> Found:
    values = (*rest[:2], *operators.unlisted(*rest[2:]))
    return Found(input, ("Conv", dict(zip(("weight", "bias", *SETTINGS), values, strict=True))))


def _read_module(conv: Any, x: Tensor) -> tuple[Tensor, Link] | None:
    if getattr(type(conv), CONV_FORWARD) not in _CONV_FORWARDS:
        return None
    (x, padding), extra = padded(conv, x), conv.output_padding if conv.transposed else None
    settings = (conv.stride, padding, conv.dilation, conv.groups, extra)
    return read_operator(x, conv.weight, conv.bias, *settings)[:2]


def _stock_call(flow: Flow, weight: Tensor, settings: list[Any], margins: Sizes) -> Call:
    """The call that stock would check and lay out, but on the input without its margins."""
    x, lows, highs = flow.x, margins[-2::-2], margins[::-2]
    shape = (*x.shape[:2], *map(sum, zip(x.shape[2:], lows, highs, strict=True)))
    given = (shape, dense_strides(shape, flow.channels_last and x.dim() > 3), x.dtype, x.device)
    call = describe_call(given, *call_key(x, weight, None, *settings)[1:])
    if not any(margins):
        return call
    pad_low = tuple(map(sum, zip(call.geometry.pad_low, lows, strict=True)))
    return call._replace(geometry=call.geometry._replace(input=tuple(x.shape[2:]), pad_low=pad_low))


@dataclass(frozen=True)
class Conv(Op):
    """conv_scale · convolution(x, weight). Takes `weight` and `conv_scale`."""

    weight_shape: Sequence[int]
    _: KW_ONLY
    stride: PerAxis = 1
    padding: PerAxis | str = 0
    dilation: PerAxis = 1
    groups: int = 1
    transposed: bool = False
    output_padding: PerAxis = 0

    slot, word, opens, after, tensors = "conv", "conv", True, ("input",), ("weight", "bias")
    modules = dict.fromkeys((kind.forward for kind in _KINDS), _read_module)
    readers = {torch.ops.miconv.convolution: read_operator} | {
        getattr(space, name): functools.partial(_read, name)
        for space in (torch, functional)
        for name in functional.__all__
    }

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        x, weight, settings = flow.x, values["weight"], [values[name] for name in SETTINGS]
        # With no batch axis or no channels, the result's channels are not the weight's.
        if x.dim() != weight.dim() or x.shape[1] == 0 or is_lazy(weight):
            return None
        if is_moved(x) or "margins" in values:
            call = _stock_call(flow, weight, settings, values.get("margins", (0, 0) * (x.dim() - 2)))
        elif runs_eagerly(x, weight):
            call = check_call(x.dim() - 2, x, weight, None, *settings)[0]
        else:
            call = operators.resolve_call(x, weight, None, *operators.listed(*settings))
        last = values.get("result_last", call.channels_last)
        return flow._replace(shape=call.shapes[2], channels_last=last, call=call)

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        weight, settings = values["weight"], (values[name] for name in SETTINGS)
        if values.get("conv_scale", 1) != 1:
            weight = weight * values["conv_scale"]
        if "margins" in values:
            x = nn.functional.pad(x, values["margins"])
        y = functional.convolution(weight.dim() - 2, x, weight, values.get("bias"), *settings)
        return y.movedim(1, -1).contiguous().movedim(-1, 1) if values.get("result_last") else y

    def arguments(self) -> Values:
        return {"weight": REQUIRED, "conv_scale": 1.0}

    def settings(self) -> Values:
        extra = integers("output_padding", self.output_padding)
        if any(extra) and not self.transposed:
            raise ValueError("output_padding needs transposed=True")
        padding = self.padding if isinstance(self.padding, str) else integers("padding", self.padding)
        stride, dilation = integers("stride", self.stride), integers("dilation", self.dilation)
        values = (stride, padding, dilation, self.groups, extra if self.transposed else None)
        return dict(zip(SETTINGS, values, strict=True))

    def expects(self, argument: str, shape: Sizes) -> tuple[Sizes, bool]:
        return integers("weight_shape", self.weight_shape), True
