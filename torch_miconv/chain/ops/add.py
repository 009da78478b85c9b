"""A residual, on either side of the activation.

In a model it may be the first operand (`residual_first`), whose strides a sum takes, and `in_place`, which
keeps that operand's dtype too. `notice` hears of a call where the kernels could not take it.
"""

import functools
import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from torch_miconv.chain.op import REQUIRED, Flow, Found, Op, Values, spellings
from torch_miconv.problem.layout import Sizes, is_dense


def _read(in_place: bool, input: Any, other: Any) -> Found | None:
    link = ("Add", {"residual": other, "in_place": in_place})
    return Found(input, link, in_place) if isinstance(other, fx.Node) else None


@dataclass(frozen=True)
class Add(Op):
    """x + residual_scale · residual. Takes `residual` and `residual_scale`."""

    slot, after, tensors, outside = "add", ("conv", "bias", "norm", "activation"), ("residual",), ("notice",)
    word = "add"
    readers = {
        **dict.fromkeys((operator.add, *spellings("add")), functools.partial(_read, False)),
        **dict.fromkeys((operator.iadd, *spellings("add_")), functools.partial(_read, True)),
    }

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        residual, device = values["residual"], flow.x.device
        if isinstance(residual, Tensor):
            sizes = zip(reversed(residual.shape), reversed(flow.shape), strict=False)
            clashes = any(a != b and 1 not in (a, b) for a, b in sizes)
            if clashes or (residual.dim() and residual.device != device):  # before any statistic has moved
                given = f"{list(residual.shape)} on {residual.device}"
                raise RuntimeError(f"Add: cannot add a residual {given} to {list(flow.shape)} on {device}")
            alike = (residual.shape, residual.dtype) == (flow.shape, flow.x.dtype)
            leads = values.get("residual_first")
            if alike and (not leads or is_dense(flow.shape, residual.stride(), flow.channels_last)):
                return flow
        if notice := values.get("notice"):
            notice()
        return None

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        residual, scale = values["residual"], values.get("residual_scale", 1)
        operands = (x, residual if scale == 1 else residual * scale)
        first, second = reversed(operands) if values.get("residual_first") else operands
        total = first + second
        return total.to(first.dtype) if values.get("in_place") and isinstance(first, Tensor) else total

    def arguments(self) -> Values:
        return {"residual": REQUIRED, "residual_scale": 1.0}

    def expects(self, argument: str, shape: Sizes) -> tuple[Sizes, bool]:
        return shape, True
