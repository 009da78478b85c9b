"""A last link that changes nothing. It tells the result's `use`, and whether the chain `measures` it.

With a `span`, the result may go into that slice of a `buffer`, or of a new one. See joining.py.
With `own_input`, nothing foreign sees the chain's input, and so neither the format of its gradient.
"""

from dataclasses import dataclass

from torch import Tensor

from torch_miconv.chain.op import ADDS, AFFINE, Op, Values


@dataclass(frozen=True)
class Result(Op):
    slot, after = "result", (*AFFINE, "channel norm", *ADDS, "activation")
    tensors, outside = ("buffer",), ("span", "buffer")

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return x
