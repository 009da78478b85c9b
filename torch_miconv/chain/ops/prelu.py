"""PReLU: the kernels' leaky ReLU, with a vector for its alpha."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_miconv.chain.op import REQUIRED, Flow, Found, Op, Values, spellings
from torch_miconv.chain.ops.activation import Activation


def _read(input: Any, weight: Any) -> Found:
    return Found(input, ("PReLU", {"mode": "leaky_relu", "alpha": weight}))


@dataclass(frozen=True)
class PReLU(Op):
    """x where it is positive, and elsewhere alpha · x. Takes `alpha`, one learnt slope for each channel."""

    slot, after, tensors = "activation", Activation.after, ("alpha",)
    readers = dict.fromkeys(spellings("prelu"), _read)
    modules = {nn.PReLU.forward: lambda module, x: _read(x, module.weight)[:2]}

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        kind, dtype = flow.x.device.type, flow.x.dtype
        lowered = torch.is_autocast_enabled(kind) and dtype not in (
            torch.float64,
            torch.get_autocast_dtype(kind),
        )
        return flow if values["alpha"].shape in (flow.shape[1:2], (1,)) and not lowered else None

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return torch.prelu(x, values["alpha"].to(x.dtype))

    @staticmethod
    def describe(values: Values) -> str:
        return "prelu"

    def arguments(self) -> Values:
        return {"alpha": REQUIRED}

    def settings(self) -> Values:
        return {"mode": "leaky_relu"}
