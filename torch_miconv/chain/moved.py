"""Tensors that lie channels-last where stock PyTorch's would be contiguous.

Only a result that no foreign code can see is moved so. Whatever takes one either passes the mark on, or works
out what stock would have made of it. Foreign code gets no moved gradient either: a custom backward may assume
a format, and PyTorch's own instance norm on the CPU is wrong for one channels-last sample.

Stock's tensor may also be in neither format, as after a `permute`. The mark is then the order of its axes,
slowest first. Pointwise ops keep that order, and all others take it for the contiguous format.
"""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from torch_miconv.conv.checks import runs_eagerly
from torch_miconv.passes.copying import copied
from torch_miconv.passes.frame import is_channels_last, is_ordered
from torch_miconv.problem.layout import Sizes, dense_strides, is_dense, suggests_channels_last

_MARK = "_miconv_moved"
Mark = bool | Sizes


class Use(IntEnum):
    """Who takes a result. Stored programs hold the numbers."""

    SEEN = 0  # anyone
    UNSEEN = 1  # only our own calls, so that its strides do not matter
    CONVOLVED = 2  # only convolutions, so that under autocast its dtype does not either


def is_moved(value: Any) -> bool:
    return not torch.compiler.is_compiling() and hasattr(value, _MARK)


def mark_of(value: Any) -> Mark:
    return not torch.compiler.is_compiling() and getattr(value, _MARK, False)


def marks(values: Any) -> tuple[Mark, ...]:
    """`mark_of` each, in eager code."""
    return tuple([getattr(value, _MARK, False) for value in values])


def mark(tensor: Tensor, moved: Mark = True) -> Tensor:
    if moved:
        setattr(tensor, _MARK, moved)
    return tensor


def unmarked(tensor: Tensor) -> Tensor:
    vars(tensor).pop(_MARK, None)
    return tensor


def alias(x: Tensor) -> Tensor:
    """An unmarked view with the same strides.

    Those of `view_as`, which autograd takes of an input that a Function returns, are not channels-last for
    one sample.
    """
    return x[...]


def strides_in(order: Sizes, shape: Sizes) -> Sizes:
    steps = dense_strides(tuple(shape[axis] for axis in order))
    return tuple(steps[order.index(axis)] for axis in range(len(order)))


def looks_last(order: Sizes | None, shape: Sizes) -> bool:
    """Whether the order is that of channels-last, but for axes of one element."""
    return order is not None and is_dense(shape, strides_in(order, shape), True)


def order_of(x: Tensor) -> Sizes | None:
    """That of stock's axes, for an image that it would have in neither format."""
    if moved := mark_of(x):
        return moved if isinstance(moved, tuple) else None
    if x.dim() < 4 or is_ordered(x) or 0 in x.stride():
        return None
    order = tuple(sorted(range(x.dim()), key=lambda axis: (x.stride(axis), x.shape[axis]), reverse=True))
    return None if suggests_channels_last(x.shape, strides_in(order, x.shape)) else order


def stock_is_channels_last(x: Tensor) -> bool:
    return is_channels_last(x) and not is_moved(x)


class _ContiguousGradient(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return alias(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous()


def entering(x: Tensor) -> Tensor:
    """For what goes into a moved result. Unless it is channels-last itself, neither is its gradient."""
    learns = x.requires_grad and torch.is_grad_enabled()
    return _ContiguousGradient.apply(x) if learns and not (is_moved(x) or is_channels_last(x)) else x


def restored(value: Any) -> Any:
    """As stock would have it."""
    if not is_moved(value):
        return value
    order = order_of(value)
    strides = strides_in(order, value.shape) if order else dense_strides(value.shape)
    if runs_eagerly(value, value) and not (value.requires_grad and torch.is_grad_enabled()):
        return copied(value, strides)
    if order:
        return value.new_empty_strided(value.shape, strides).copy_(value)
    return value.clone(memory_format=torch.contiguous_format)
