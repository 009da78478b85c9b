"""Fused chains: explicit plans in the style of MIOpen, and FusedConv, a block for models."""

from typing import Any

from torch import Tensor, nn

from torch_miconv.chain import fixed_operators  # noqa: F401
from torch_miconv.chain.autograd import run_chain
from torch_miconv.chain.op import Link, Op
from torch_miconv.chain.ops import module_reader
from torch_miconv.chain.ops.activation import Activation, ActivationBackward, named_activation
from torch_miconv.chain.ops.add import Add
from torch_miconv.chain.ops.batch_norm import BatchNormBackward, BatchNormInference, BatchNormTraining
from torch_miconv.chain.ops.bias import Bias
from torch_miconv.chain.ops.channel_norm import ChannelNorm
from torch_miconv.chain.ops.conv import Conv
from torch_miconv.chain.ops.group_norm import GroupNorm
from torch_miconv.chain.ops.pad import Pad
from torch_miconv.chain.ops.prelu import PReLU
from torch_miconv.chain.ops.scale import Scale
from torch_miconv.chain.ops.snake import Snake
from torch_miconv.chain.ops.upsample import Upsample
from torch_miconv.chain.plan import CompiledPlan
from torch_miconv.support.notices import refuse_script
from torch_miconv.support.torch_modules import ConvBase, has_hooks

__all__ = [
    "Activation",
    "ActivationBackward",
    "Add",
    "BatchNormBackward",
    "BatchNormInference",
    "BatchNormTraining",
    "Bias",
    "ChannelNorm",
    "Conv",
    "FusedConv",
    "FusionPlan",
    "GroupNorm",
    "PReLU",
    "Pad",
    "Scale",
    "Snake",
    "Upsample",
]


class FusionPlan:
    """A chain of ops, compiled once for a kind of input and then run many times."""

    def __init__(self, *ops: Op) -> None:
        self.ops = ops

    def __repr__(self) -> str:
        return f"FusionPlan({', '.join(map(repr, self.ops))})"

    def compile(self, x: Tensor) -> CompiledPlan:
        """Check the chain for inputs with the shape, dtype and device of `x`, and build its kernels.

        The result is called as `run(x, **arguments)`. Printing it lists its kernels.
        """
        return CompiledPlan(self.ops, x)


class FusedConv(nn.Module):
    """activation(norm(conv(x)) + residual), in as few passes over the result as there can be.

    Args:
        conv: one of torch.nn's or torch_miconv's convolutions, transposed ones included.
        norm: a batch, group or instance norm. The block follows its own `training` flag.
        activation: the name of a mode, a torch.nn module or an `Activation`.
        add_after_activation: whether the residual comes last instead.

    A module with hooks, or one that no kernel stands for, is called as usual.
    """

    __prepare_scriptable__ = refuse_script

    def __init__(
        self,
        conv: nn.Module,
        norm: nn.Module | None = None,
        activation: str | nn.Module | Activation | None = None,
        *,
        add_after_activation: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(conv, ConvBase):
            raise TypeError(f"FusedConv: conv must be a convolution module, not {conv!r}")
        if not isinstance(norm, nn.Module | None):
            raise TypeError(f"FusedConv: norm must be a module or None, not {norm!r}")
        self.conv: Any = conv
        self.norm = norm
        self.activation: Any = activation
        self.add_after_activation = add_after_activation
        if not isinstance(activation, nn.Module):
            self._activation()

    def _activation(self) -> Link | None:
        """For an activation that is no module."""
        activation = self.activation
        if activation is None:
            return None
        if isinstance(activation, str):
            return "Activation", named_activation(activation)
        if not isinstance(activation, Activation):
            raise TypeError(
                f"FusedConv: activation must be a name, a module or an Activation, not {activation!r}"
            )
        return "Activation", {**activation.settings(), **activation.arguments()}

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        activation = self.activation
        if not isinstance(activation, nn.Module):
            activation = self._activation()
        add = None if residual is None else ("Add", {"residual": residual})
        chain: list[Link] = []
        for part in (
            self.conv,
            self.norm,
            *((activation, add) if self.add_after_activation else (add, activation)),
        ):
            if isinstance(part, tuple):
                chain.append(part)
            elif part is None or (type(part) is nn.Identity and not has_hooks(part)):
                continue
            elif (reader := module_reader(part)) is not None and (read := reader(part, x)) is not None:
                x = read[0]
                chain.append(read[1])
            else:
                x, chain = part(run_chain(x, chain)), []
        return run_chain(x, chain)

    def extra_repr(self) -> str:
        shown = [] if isinstance(self.activation, nn.Module | None) else [f"activation={self.activation!r}"]
        return ", ".join(shown + ["add_after_activation=True"] * self.add_after_activation)


for _name in __all__:  # pickles name them by this path, wherever they are written
    globals()[_name].__module__ = __name__
