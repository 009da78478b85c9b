"""Padding. Zeros before a convolution become its own, uneven padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from torch_miconv.chain.op import Chain, Flow, Found, Op, Values
from torch_miconv.problem.geometry import integers

_MODES = ("constant", "reflect", "replicate", "circular")


def _read(input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Found | None:
    is_zeros = mode == "constant" and value in (None, 0) and isinstance(pad, tuple | list)
    return Found(input, ("Pad", {"widths": tuple(pad), "pad_mode": mode})) if is_zeros else None


@dataclass(frozen=True)
class Pad(Op):
    """As `torch.nn.functional.pad`: `widths` come in pairs, from the last axis on. The constant is zero."""

    widths: Sequence[int]
    mode: str = "constant"

    slot, word = "input", "pad"
    readers = {F.pad: _read}

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        return None

    @staticmethod
    def restate(x: Tensor, values: Values, rest: Chain) -> tuple[Tensor, Chain] | None:
        if values["pad_mode"] != "constant" or not rest or rest[0][0] != "Conv" or not x.numel():
            return None
        widths, conv, axes = values["widths"], rest[0][1], x.dim() - 2
        if conv["output_padding"] is not None or conv["weight"].dim() != x.dim():
            return None
        if len(widths) % 2 or len(widths) > 2 * axes or any(type(w) is not int or w < 0 for w in widths):
            return None
        return x, (("Conv", conv | {"margins": (*widths, *[0] * (2 * axes - len(widths)))}), *rest[1:])

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return F.pad(x, values["widths"], values["pad_mode"])

    def arguments(self) -> Values:
        return {}

    def settings(self) -> Values:
        mode = str(self.mode).strip().lower()
        if (mode := "constant" if mode == "zeros" else mode) not in _MODES:
            raise ValueError(f"unknown mode {self.mode!r}; valid are {', '.join(_MODES)}")
        return {"widths": integers("widths", self.widths), "pad_mode": mode}
