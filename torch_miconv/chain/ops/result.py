"""A last link that changes nothing. It tells the result's `use`, and whether the chain `measures` it."""

from dataclasses import dataclass

from torch import Tensor

from torch_miconv.chain.op import AFFINE, Op, Values


@dataclass(frozen=True)
class Result(Op):
    slot, after = "result", (*AFFINE, "channel norm", "add", "activation")

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return x
