"""Every op. Stored programs know them by the names of their classes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torch_miconv.chain.op import Link, Op
from torch_miconv.chain.ops.activation import Activation
from torch_miconv.chain.ops.add import Add
from torch_miconv.chain.ops.batch_norm import BatchNormInference, BatchNormTraining
from torch_miconv.chain.ops.bias import Bias
from torch_miconv.chain.ops.conv import Conv
from torch_miconv.chain.ops.prelu import PReLU
from torch_miconv.support.torch_modules import has_hooks

OPS: dict[str, type[Op]] = {
    op.__name__: op for op in (Conv, Bias, BatchNormInference, BatchNormTraining, Add, Activation, PReLU)
}
READERS = {target: reader for op in OPS.values() for target, reader in op.readers.items()}
_MODULES = {forward: reader for op in OPS.values() for forward, reader in op.modules.items()}


def module_reader(module: nn.Module) -> Callable[[Any, Tensor], tuple[Tensor, Link] | None] | None:
    """As in `Op.modules`. Its link does all that calling the module would."""
    return None if has_hooks(module) else _MODULES.get(type(module).forward)
