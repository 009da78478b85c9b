"""A product with a number, or with a value for each channel or for each sample and channel; or a quotient.

`factor_first` and `in_place` are as for a residual.
"""

import functools
import operator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor, fx

from torch_miconv.chain.op import NORMED, REQUIRED, Chain, Flow, Found, Op, Values, spellings, spread_samples
from torch_miconv.chain.ops.affine import (
    Factor,
    as_written_over,
    is_number,
    swapped,
    with_numbers,
    with_vector,
)
from torch_miconv.problem.layout import Sizes


def _read(in_place: bool, input: Any, other: Any) -> Found | None:
    if is_number(input):
        return Found(other, ("Scale", {"factor": input}))
    link = ("Scale", {"factor": other, "in_place": in_place})
    return Found(input, link, in_place) if isinstance(other, fx.Node) or is_number(other) else None


def _read_quotient(in_place: bool, input: Any, other: Any) -> Found | None:
    link = ("Scale", {"factor": other, "divides": True, "in_place": in_place})
    return Found(input, link, in_place) if isinstance(other, fx.Node) or is_number(other) else None


@dataclass(frozen=True)
class Scale(Op):
    """x · factor. Takes `factor`: [C], or [N, C] if `per_sample`."""

    _: KW_ONLY
    per_sample: bool = False

    slot, word, after, tensors, operand = "scale", "scale", (*NORMED, "channel norm"), ("factor",), "factor"
    readers = {
        **dict.fromkeys((operator.mul, *spellings("mul")), functools.partial(_read, False)),
        **dict.fromkeys((operator.imul, "mul_"), functools.partial(_read, True)),
        **dict.fromkeys((operator.truediv, *spellings("div")), functools.partial(_read_quotient, False)),
        **dict.fromkeys((operator.itruediv, "div_"), functools.partial(_read_quotient, True)),
    }

    @classmethod
    def join(cls, values: Values, flow: Flow) -> Flow | None:
        factor, leads = values["factor"], values.get("factor_first")
        if values.get("divides"):
            return with_numbers(flow, 1 / factor, 0) if is_number(factor) and factor and not leads else None
        if is_number(factor):
            return with_numbers(flow, factor, 0)
        if values.get("in_place") and leads:
            return None
        how = {"aligned": bool(values.get("aligned")), "keeps_dtype": bool(values.get("in_place"))}
        return with_vector(flow, Factor, factor, **how)

    @staticmethod
    def restate(x: Tensor, values: Values, rest: Chain) -> tuple[Tensor, Chain] | None:
        found = None if values.get("divides") else swapped(x, "Scale", values, "factor")
        return found and (found[0], (found[1], *rest))

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        operands = (x, spread_samples(values["factor"], x) if values.get("aligned") else values["factor"])
        first, second = reversed(operands) if values.get("factor_first") else operands
        return as_written_over(first, first / second if values.get("divides") else first * second, values)

    def arguments(self) -> Values:
        return {"factor": REQUIRED}

    def settings(self) -> Values:
        return {"aligned": True}

    def expects(self, argument: str, shape: Sizes) -> tuple[Sizes, bool]:
        return shape[not self.per_sample : 2], False
