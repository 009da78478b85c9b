"""Max pooling after a chain, with its gradient.

PyTorch's own kernel writes a 64-bit index for each result, even in inference. It takes what ours does not.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torch_miconv.conv.autograd import readable
from torch_miconv.conv.checks import runs_eagerly
from torch_miconv.native.launch_graph import run
from torch_miconv.native.program import NativeLaunch, Origin
from torch_miconv.passes.channel_walk import GPU_ACCESS_BYTES
from torch_miconv.passes.copying import laid_out
from torch_miconv.passes.frame import Frame, is_channels_last
from torch_miconv.passes.pooling import (
    MOST_ELEMENTS,
    STRIDE,
    Pooling,
    backward_launch,
    describe,
    forward_launch,
)
from torch_miconv.problem.layout import Sizes, pixel_pitch


def max_pool2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """See `torch.nn.functional.max_pool2d`."""
    if (pooling := pooling_of(input, *args, **kwargs)) is None:
        return nn.functional.max_pool2d(input, *args, **kwargs)
    return pool_into(pooling, input, None)


def pooling_of(input: Tensor, *args: Any, **kwargs: Any) -> Pooling | None:
    """None for a call that our kernels do not take."""
    if not (runs_eagerly(input, input) and is_channels_last(input)):
        return None
    pooling = describe(Frame.of(input, True), *args, **kwargs)
    return None if pooling and pooling.stride != STRIDE and _learns(input) else pooling


def _learns(x: Tensor) -> bool:
    return torch.is_grad_enabled() and x.requires_grad


def pool_into(pooling: Pooling, x: Tensor, destination: Tensor | None) -> Tensor:
    """The result is the destination, if the kernels can write that."""
    if _learns(x):
        return _MaxPool.apply((pooling, destination), x)
    inputs, pitches = pool_operands(x, destination)
    settings = pooling.window, pooling.stride, pooling.padding, 1, pooling.ceil_mode
    made = run(
        forward_launch(pooling, False, *pitches),
        inputs,
        origin=lambda: Origin(_resized, (settings, pitches), True),
    )
    return made[0] if made else inputs[-1]


def pool_operands(x: Tensor, destination: Tensor | None) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
    """A forward launch's inputs, and its pitches."""
    x = x if (pitch := _pitch(x)) else laid_out(x, True)
    pitches = pitch, 0 if destination is None else _pitch(destination)
    return (x, destination) if destination is not None and pitches[1] else (x,), pitches


def _resized(inputs: tuple[Tensor, ...], settings: Any, pitches: Sizes) -> NativeLaunch | None:
    pooling = describe(Frame.of(inputs[0], True), *settings)
    return forward_launch(pooling, False, *pitches) if pooling and min(pooling.pooled_shape[2:]) > 1 else None


def _pitch(x: Tensor) -> int:
    """Between its pixels, if it is a slice of channels that the kernels take. Otherwise zero."""
    (samples, channels, height, width), pitch = x.shape, pixel_pitch(x.shape, x.stride()) or 0
    aligned = x.is_cpu or (x.data_ptr() | pitch * x.element_size()) % GPU_ACCESS_BYTES == 0
    counted = samples * height * width * pitch * x.element_size() <= MOST_ELEMENTS
    return pitch if x.stride(1) == 1 and pitch >= channels and aligned and counted else 0


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[Pooling, Tensor | None], x: Tensor) -> Tensor:
        ctx.pooling, (inputs, pitches) = given[0], pool_operands(x, given[1])
        *made, taps = forward_launch(ctx.pooling, True, *pitches)(inputs)
        ctx.save_for_backward(taps)
        return made[0] if made else inputs[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        (taps,), plain = ctx.saved_tensors, readable(gradient)
        if plain is None or torch.is_grad_enabled():
            return None, _scatter(ctx.pooling, gradient, taps)
        (dy,), (pitch, _) = pool_operands(plain, None)
        return None, backward_launch(ctx.pooling, pitch)((dy, laid_out(taps, True)))[0]


def _scatter(pooling: Pooling, gradient: Tensor, taps: Tensor) -> Tensor:
    """The same gradient, in operators that autograd and vmap can see through."""
    frame, window, _, padding, _, (batch, channels, *pooled) = pooling
    tops, lefts = (torch.arange(size, device=frame.device) * STRIDE - padding for size in pooled)
    taps = taps.long()
    places = (tops[:, None] + taps // window) * frame.shape[3] + lefts + taps % window
    zeros = torch.zeros(frame.shape, dtype=frame.dtype, device=frame.device).flatten(2)
    return zeros.scatter_add(2, places.flatten(2), gradient.reshape(batch, channels, -1)).view(frame.shape)
