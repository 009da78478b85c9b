"""A residual, on either side of the activation. A model's sum may also turn out to add a number or a vector.

In a model it may be the first operand (`residual_first`), whose strides a sum takes, and `in_place`, which
keeps that operand's dtype too.
"""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_miconv.chain.moved import is_moved, looks_last, order_of, stock_is_channels_last
from torch_miconv.chain.op import AFFINE, REQUIRED, Chain, Flow, Found, Op, Values, spellings
from torch_miconv.chain.ops.affine import Term, as_written_over, is_number, swapped, with_numbers, with_vector
from torch_miconv.passes.frame import is_ordered
from torch_miconv.problem.layout import Sizes, is_dense


def _read(in_place: bool, input: Any, other: Any) -> Found | None:
    if is_number(input):
        return Found(other, ("Add", {"residual": input}))
    link = ("Add", {"residual": other, "in_place": in_place})
    return Found(input, link, in_place) if isinstance(other, fx.Node) or is_number(other) else None


def _read_difference(in_place: bool, input: Any, other: Any) -> Found | None:
    return _read(in_place, input, -other) if is_number(other) else None


@dataclass(frozen=True)
class SecondAdd(Op):
    """What an Add is held as, in a stage that has one already."""

    slot, after, tensors = "second add", (*AFFINE, "add", "activation"), ("second_residual",)

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return x + values["second_residual"] * values["second_residual_scale"]


@dataclass(frozen=True)
class Add(Op):
    """x + residual_scale · residual. Takes `residual` and `residual_scale`."""

    slot, after, tensors = "add", (*AFFINE, "activation"), ("residual",)
    word, operand = "add", "residual"
    readers = {
        **dict.fromkeys((operator.add, *spellings("add")), functools.partial(_read, False)),
        **dict.fromkeys((operator.iadd, *spellings("add_")), functools.partial(_read, True)),
        **dict.fromkeys((operator.sub, *spellings("sub")), functools.partial(_read_difference, False)),
    }

    @classmethod
    def join(cls, values: Values, flow: Flow) -> Flow | None:
        residual, plain = values["residual"], values.get("residual_scale", 1) == 1
        if is_number(residual) and plain:
            joined = with_numbers(flow, 1, residual)
        elif flow.values("add") is not None:
            second = {"second_residual": residual, "second_residual_scale": values.get("residual_scale", 1)}
            joined = cls.fit(values, flow)
            joined = joined and SecondAdd.join(second, joined)
        elif (joined := super().join(values, flow)) is None and plain:
            in_place = bool(values.get("in_place"))
            if not (in_place and values.get("residual_first")):
                joined = with_vector(flow, Term, residual, keeps_dtype=in_place)
        return joined

    @staticmethod
    def restate(x: Tensor, values: Values, rest: Chain) -> tuple[Tensor, Chain] | None:
        if torch.is_grad_enabled() and not is_moved(values["residual"]):
            return None  # backward may read a stage's input, but a program may overwrite a summand
        found = swapped(x, "Add", values, "residual") if values.get("residual_scale", 1) == 1 else None
        return found and (found[0], (found[1], *rest))

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        residual, device = values["residual"], flow.x.device
        if isinstance(residual, Tensor):
            sizes = zip(reversed(residual.shape), reversed(flow.shape), strict=False)
            clashes = any(a != b and 1 not in (a, b) for a, b in sizes)
            if clashes or (residual.dim() and residual.device != device):  # before any statistic has moved
                given = f"{list(residual.shape)} on {residual.device}"
                raise RuntimeError(f"Add: cannot add a residual {given} to {list(flow.shape)} on {device}")
            # The ranks come first, or a symbolic batch would be compared with a vector's channels.
            if (residual.dim(), residual.dtype, residual.shape) != (
                len(flow.shape),
                flow.x.dtype,
                flow.shape,
            ):
                return None
            order = order_of(residual) if flow.marks else None
            ours = flow.channels_last or looks_last(flow.order, flow.shape)
            theirs = stock_is_channels_last(residual) or looks_last(order, flow.shape)
            if (order if values.get("residual_first") else flow.order) and ours and theirs:
                return None  # stock's sum would be channels-last, or not, by rules of its own
            afresh = values.get("in_place") is False and (ours or theirs) and flow.passes_for_contiguous
            if afresh and residual.is_contiguous():
                return flow._replace(channels_last=False, order=None)
            if not values.get("residual_first"):
                return flow
            if order and (flow.use or is_moved(residual)):
                return flow._replace(channels_last=False, order=order)
            if is_dense(flow.shape, residual.stride(), flow.channels_last) and not is_moved(residual):
                return flow._replace(order=None)
            if is_moved(residual) or is_ordered(residual):
                return flow._replace(channels_last=stock_is_channels_last(residual), order=None)
        return None

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        residual, scale = values["residual"], values.get("residual_scale", 1)
        operands = (x, residual if scale == 1 else residual * scale)
        first, second = reversed(operands) if values.get("residual_first") else operands
        return as_written_over(first, first + second, values)

    def arguments(self) -> Values:
        return {"residual": REQUIRED, "residual_scale": 1.0}

    def expects(self, argument: str, shape: Sizes) -> tuple[Sizes, bool]:
        return shape, True
