"""A bias by itself. A model's comes with its convolution."""

from dataclasses import dataclass

from torch import Tensor

from torch_miconv.chain.op import REQUIRED, Op, Values, spread


@dataclass(frozen=True)
class Bias(Op):
    """Adds one value to each channel. Takes `bias`."""

    slot, after, tensors = "bias", ("input", "conv"), ("bias",)

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        return x if values["bias"] is None else x + spread(values["bias"], x)

    def arguments(self) -> Values:
        return {"bias": REQUIRED}
