"""Tensors that lie channels-last where stock PyTorch's would be contiguous.

Only a result that no foreign code can see is moved so. Whatever takes one either passes the mark on, or works
out what stock would have made of it. Foreign code gets no moved gradient either: a custom backward may assume
a format, and PyTorch's own instance norm on the CPU is wrong for one channels-last sample.
"""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from torch_miconv.native.launch_graph import spoil
from torch_miconv.passes.frame import is_channels_last

_MARK = "_miconv_moved"


class Use(IntEnum):
    """Who takes a result. Stored programs hold the numbers."""

    SEEN = 0  # anyone
    UNSEEN = 1  # only our own calls, so that its strides do not matter
    CONVOLVED = 2  # only convolutions, so that under autocast its dtype does not either


def is_moved(value: Any) -> bool:
    return not torch.compiler.is_compiling() and hasattr(value, _MARK)


def marks(values: Any) -> tuple[bool, ...]:
    """`is_moved` for each, in eager code."""
    return tuple([hasattr(value, _MARK) for value in values])


def mark(tensor: Tensor, moved: bool = True) -> Tensor:
    if moved:
        setattr(tensor, _MARK, True)
    return tensor


def stock_is_channels_last(x: Tensor) -> bool:
    return is_channels_last(x) and not is_moved(x)


class _ContiguousGradient(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous()


def entering(x: Tensor) -> Tensor:
    """For what goes into a moved result. If it is not moved itself, neither is its gradient."""
    return (
        _ContiguousGradient.apply(x) if x.requires_grad and torch.is_grad_enabled() and not is_moved(x) else x
    )


def restored(value: Any) -> Any:
    """As stock would have it."""
    if not is_moved(value):
        return value
    spoil()
    return value.clone(memory_format=torch.contiguous_format)
