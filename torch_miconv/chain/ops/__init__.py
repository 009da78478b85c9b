"""Every op. Stored programs know them by the names of their classes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torch_miconv.chain.op import Link, Op
from torch_miconv.chain.ops.activation import Activation
from torch_miconv.chain.ops.add import Add, SecondAdd
from torch_miconv.chain.ops.affine import Factor, Gain, Lift, Term
from torch_miconv.chain.ops.batch_norm import BatchNormInference, BatchNormTraining
from torch_miconv.chain.ops.bias import Bias
from torch_miconv.chain.ops.channel_norm import ChannelNorm
from torch_miconv.chain.ops.conv import Conv
from torch_miconv.chain.ops.group_norm import GroupNorm
from torch_miconv.chain.ops.linear import Linear
from torch_miconv.chain.ops.pad import Pad
from torch_miconv.chain.ops.prelu import PReLU
from torch_miconv.chain.ops.result import Result
from torch_miconv.chain.ops.scale import Scale
from torch_miconv.chain.ops.snake import Snake
from torch_miconv.chain.ops.upsample import Upsample
from torch_miconv.support.torch_modules import has_hooks

OPS: dict[str, type[Op]] = {
    op.__name__: op
    for op in (
        Pad, Upsample, Conv, Linear, Bias, Lift, BatchNormInference, BatchNormTraining, GroupNorm,
        ChannelNorm, Scale, Factor, Term, Gain, Add, SecondAdd, Activation, PReLU, Snake, Result,
    )
}  # fmt: skip
READERS = {target: reader for op in OPS.values() for target, reader in op.readers.items()}
_MODULES = {forward: reader for op in OPS.values() for forward, reader in op.modules.items()}


def module_reader(module: nn.Module) -> Callable[[Any, Tensor], tuple[Tensor, Link] | None] | None:
    """As in `Op.modules`. Its link does all that calling the module would."""
    return None if has_hooks(module) else _MODULES.get(type(module).forward)
