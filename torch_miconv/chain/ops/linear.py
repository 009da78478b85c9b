"""A linear layer over the channels, which is a convolution with one tap. Its `axes` are as in across.py."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from torch_miconv.chain.op import Chain, Flow, Found, Op, Values
from torch_miconv.chain.ops.across import across, puts_channels_last
from torch_miconv.chain.ops.conv import SETTINGS
from torch_miconv.conv.checks import autocast_dtype
from torch_miconv.native.launch_graph import viewed
from torch_miconv.selection.dispatch import PACKED


def channel_linear(input: Tensor, weight: Tensor, bias: Tensor | None, axes: Any) -> Tensor:
    """In a graph, the layer with the moves around it."""
    return across(lambda z: F.linear(z, weight, bias), input, axes)


def _read(input: Any, weight: Any, bias: Any, axes: Any) -> Found:
    return Found(input, ("Linear", {"weight": weight, "bias": bias, "axes": axes}))


@dataclass(frozen=True)
class Linear(Op):
    slot, word, opens, tensors = "conv", "linear", True, ("weight", "bias")
    readers = {channel_linear: _read}

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        return None

    @staticmethod
    def restate(x: Tensor, values: Values, rest: Chain) -> tuple[Tensor, Chain] | None:
        weight, bias = values["weight"], values["bias"]
        if not (puts_channels_last(values["axes"], x.dim()) and weight.dim() == 2 and x.numel()):
            return None
        alike = all(t is None or autocast_dtype(t) is autocast_dtype(x) for t in (weight, bias))
        if (
            not alike
            or x.shape[1] != weight.shape[1]
            or (bias is not None and bias.shape != weight.shape[:1])
        ):
            return None
        filter = viewed(weight, weight[(..., *[None] * (x.dim() - 2))])
        if (packed := getattr(weight, PACKED, None)) is not None:
            setattr(filter, PACKED, packed)
        settings = dict(zip(SETTINGS, (1, 0, 1, 1, None), strict=True))
        return x, (("Conv", {"weight": filter, "bias": bias, **settings, "result_last": True}), *rest)

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return channel_linear(x, values["weight"], values["bias"], values["axes"])
