"""Max pooling after a chain, with its gradient.

PyTorch's own kernel writes a 64-bit index for each result, even in inference. It takes what ours does not.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torch_miconv.conv.autograd import readable
from torch_miconv.conv.checks import runs_eagerly
from torch_miconv.passes.frame import Frame, dense, is_channels_last
from torch_miconv.passes.pooling import STRIDE, Pooling, backward_launch, describe, forward_launch


def max_pool2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """See `torch.nn.functional.max_pool2d`."""
    pooling = None
    if runs_eagerly(input, input) and is_channels_last(input):
        pooling = describe(Frame.of(input, True), *args, **kwargs)
    if pooling is None:
        return nn.functional.max_pool2d(input, *args, **kwargs)
    if torch.is_grad_enabled() and input.requires_grad:
        return _MaxPool.apply(pooling, input)
    return forward_launch(pooling, False)((dense(input, True),))[0]


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pooling: Pooling, x: Tensor) -> Tensor:
        y, taps = forward_launch(pooling, True)((dense(x, True),))
        ctx.pooling = pooling
        ctx.save_for_backward(taps)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        (taps,), plain = ctx.saved_tensors, readable(gradient)
        if plain is None or torch.is_grad_enabled():
            return None, _scatter(ctx.pooling, gradient, taps)
        return None, backward_launch(ctx.pooling)((dense(plain, True), dense(taps, True)))[0]


def _scatter(pooling: Pooling, gradient: Tensor, taps: Tensor) -> Tensor:
    """The same gradient, in operators that autograd and vmap can see through."""
    frame, window, padding, _, (batch, channels, *pooled) = pooling
    tops, lefts = (torch.arange(size, device=frame.device) * STRIDE - padding for size in pooled)
    taps = taps.long()
    places = (tops[:, None] + taps // window) * frame.shape[3] + lefts + taps % window
    zeros = torch.zeros(frame.shape, dtype=frame.dtype, device=frame.device).flatten(2)
    return zeros.scatter_add(2, places.flatten(2), gradient.reshape(batch, channels, -1)).view(frame.shape)
