"""PReLU: the kernels' leaky ReLU, with a vector for its alpha."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_miconv.chain.op import ADDS, AFFINE, REQUIRED, Flow, Found, Op, Values, spellings
from torch_miconv.conv.checks import autocast_dtype


def _read(input: Any, weight: Any) -> Found:
    return Found(input, ("PReLU", {"mode": "leaky_relu", "alpha": weight}))


@dataclass(frozen=True)
class PReLU(Op):
    """x where it is positive, and elsewhere alpha · x. Takes `alpha`, one learnt slope for each channel."""

    slot, word, after, tensors = "activation", "prelu", (*AFFINE, *ADDS), ("alpha",)
    readers = dict.fromkeys(spellings("prelu"), _read)
    modules = {nn.PReLU.forward: lambda module, x: _read(x, module.weight)[:2]}

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        lowered = autocast_dtype(flow.x) != flow.x.dtype  # as autocast would for this op alone
        return flow if values["alpha"].shape in (flow.shape[1:2], (1,)) and not lowered else None

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return torch.prelu(x, values["alpha"].to(x.dtype))

    def arguments(self) -> Values:
        return {"alpha": REQUIRED}

    def settings(self) -> Values:
        return {"mode": "leaky_relu"}
