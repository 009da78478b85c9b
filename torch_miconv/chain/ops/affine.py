"""The parts of a stage's affine map that sums and products turn out to be, once their operands are known."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_miconv.chain.op import ADDS, AFFINE, NORMED, Flow, Op, Values, spread_samples, vector_kind

_NORMS = ("norm", "channel norm")


@dataclass(frozen=True)
class Gain(Op):
    """x · gain + offset, with numbers."""

    slot, after = "gain", (*AFFINE[:-1], "channel norm")

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return x * values["gain"] + values["offset"]


@dataclass(frozen=True)
class Factor(Op):
    """Multiplies by a vector."""

    slot, after, tensors = "scale", (*NORMED, "channel norm"), ("factor",)

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return x * spread_samples(values["factor"], x)


@dataclass(frozen=True)
class Term(Op):
    """Adds a vector."""

    slot, after, tensors = "shift", (*Factor.after, "scale"), ("term",)

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return x + spread_samples(values["term"], x)


@dataclass(frozen=True)
class Lift(Op):
    """Adds a vector before a group norm, whose moments follow from those of x."""

    slot, tensors = "lift", ("lift",)

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return x + spread_samples(values["lift"], x)


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _numbers(flow: Flow) -> Values:
    return flow.values("gain") or {"gain": 1.0, "offset": 0.0}


def with_numbers(flow: Flow, gain: float, offset: float) -> Flow | None:
    """The flow times `gain` plus `offset`. That reaches back through residuals, but not an activation."""
    if flow.values("activation") is not None:
        return None
    before = _numbers(flow)
    numbers = {"gain": before["gain"] * gain, "offset": before["offset"] * gain + offset}
    held = [*(each for each in flow.held if each[0].slot in Gain.after), (Gain, numbers)]
    for op, values in flow.held:
        if op.slot in ADDS:
            scale = f"{op.tensors[0]}_scale"
            held.append((op, values | {scale: values.get(scale, 1) * gain}))
    return flow._replace(held=tuple(held))


def with_vector(flow: Flow, op: type[Op], vector: Any, **how: bool) -> Flow | None:
    """The flow with a Factor or a Term, if the operand is a vector and the kernels have room for it."""
    kind, grouped = vector_kind(vector, flow, **how), flow.values("group norm") is not None
    if kind and op is Term and not flow.held and flow.coming and flow.coming[0][0] == "GroupNorm":
        return flow._replace(held=((Lift, {"lift": vector}),))
    gain = [each for each in flow.held if each[0] is Gain]
    others = flow.held[: len(flow.held) - len(gain)]
    commutes = _numbers(flow)["offset"] == 0 if op is Factor else _numbers(flow)["gain"] == 1
    if not kind or not commutes or any(held.slot not in op.after for held, _ in others):
        return None
    if not grouped and flow.holds(*("scale", "shift")[op is Term :]):
        return None
    apart = kind == "sample" or any(values.get("apart") for _, values in others)
    if apart and any(held.slot in ("conv", "bias", *_NORMS) for held, _ in others):
        return None
    return flow._replace(held=(*others, (op, {op.tensors[0]: vector, "apart": apart}), *gain))


def as_written_over(first: Any, result: Tensor, values: Values) -> Tensor:
    """The result of a sum or a product, which if that was `in_place` must fit its first operand."""
    if not values.get("in_place") or not isinstance(first, Tensor):
        return result
    if first.shape != result.shape:
        raise RuntimeError(
            f"output with shape {list(first.shape)} doesn't match the broadcast shape {list(result.shape)}"
        )
    if first.dtype is not result.dtype and not torch.can_cast(result.dtype, first.dtype):
        raise RuntimeError(
            f"result type {result.dtype} can't be cast to the desired output type {first.dtype}"
        )
    return result.to(first.dtype)


def swapped(x: Tensor, name: str, values: Values, operand: str) -> tuple[Tensor, Any] | None:
    """A sum or a product seen from its other operand, where that is the larger."""
    other, leads = values[operand], f"{operand}_first"
    if not isinstance(other, Tensor) or other.numel() <= x.numel() or values.get("aligned"):
        return None
    if values.get("in_place") and not values.get(leads):
        return None
    return other, (name, values | {operand: x, leads: not values.get(leads)})
