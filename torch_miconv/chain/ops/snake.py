"""Snake, the periodic activation of audio codecs and vocoders.

In a model `alpha` and `beta` broadcast as written, and it may work on the input made `flat`, with one axis of
pixels.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_miconv.chain.op import ADDS, AFFINE, REQUIRED, Flow, Found, Op, Values, spread_samples, vector_kind


def snake(input: Tensor, alpha: Any, beta: Any, flat: bool) -> Tensor:
    """In a graph, the whole of its arithmetic."""
    return Snake.formula(input, {"alpha": alpha, "beta": beta, "flat": flat})


def _read(input: Any, alpha: Any, beta: Any, flat: bool) -> Found:
    return Found(input, ("Snake", {"mode": "snake", "alpha": alpha, "beta": beta, "flat": flat}))


@dataclass(frozen=True)
class Snake(Op):
    """x + beta · sin²(alpha · x). Takes `alpha` and `beta`, each with a learnt value for each channel."""

    slot, word, opens, after, tensors = "activation", "snake", True, (*AFFINE, *ADDS), ("alpha", "beta")
    readers = {snake: _read}

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        kinds = {vector_kind(values[name], flow, bool(values.get("aligned"))) for name in Snake.tensors}
        return flow if kinds == {"channel"} and (len(flow.shape) == 3 or not values.get("flat")) else None

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        alpha, beta = (
            spread_samples(values[n], x) if values.get("aligned") else values[n] for n in Snake.tensors
        )
        z = x.reshape(x.shape[0], x.shape[1], -1) if values.get("flat") else x
        y = z + beta * torch.sin(alpha * z).pow(2)
        return y.reshape(x.shape) if values.get("flat") else y

    def arguments(self) -> Values:
        return {"alpha": REQUIRED, "beta": REQUIRED}

    def settings(self) -> Values:
        return {"mode": "snake", "aligned": True}
