"""Max pooling as operators, for the compile backend alone. They stand in no exported program."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_miconv.chain.pooling import pool_operands
from torch_miconv.conv import operators
from torch_miconv.native.launch_graph import run
from torch_miconv.passes import pooling as pool
from torch_miconv.passes.frame import Frame, dense, is_channels_last
from torch_miconv.problem.layout import Sizes, dense_strides

_SETTINGS = "int window, int padding, bool ceil_mode"


def max_pool2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """See `torch.nn.functional.max_pool2d`, which takes every image of dynamic size."""
    static = operators.takes(input) and operators.prefers_channels_last(input) and type(input.numel()) is int
    pooling = pool.describe(Frame.of(input, True), *args, **kwargs) if static else None
    if pooling is None or pooling.stride != pool.STRIDE:
        return nn.functional.max_pool2d(input, *args, **kwargs)
    with_taps = torch.is_grad_enabled() and input.requires_grad
    settings = (pooling.window, pooling.padding, pooling.ceil_mode)
    y = _FORWARD(operators.as_channels_last(input), with_taps, *settings)[0]
    return y if is_channels_last(input) else operators.as_channels_first(y)


def _describe(like: Tensor, shape: Sizes, window: int, padding: int, ceil_mode: bool) -> pool.Pooling:
    frame = Frame.of(like, True)._replace(shape=tuple(map(int, shape)))
    pooling = pool.describe(frame, window, pool.STRIDE, padding, 1, ceil_mode)
    if pooling is None:
        raise RuntimeError(f"no pooling kernel takes {list(shape)} of {like.dtype}, {window=}, {padding=}")
    return pooling


def _channels_last(like: Tensor, shape: Sizes) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, channels_last=True))


def _real_forward(x: Tensor, with_taps: bool, *settings: Any) -> list[Tensor]:
    pooling = _describe(x, x.shape, *settings)
    inputs, pitches = pool_operands(x, None)
    return run(pool.forward_launch(pooling, with_taps, *pitches), inputs)


def _fake_forward(x: Tensor, with_taps: bool, *settings: Any) -> list[Tensor]:
    return [_channels_last(x, _describe(x, x.shape, *settings).pooled_shape) for _ in range(1 + with_taps)]


def _real_backward(gradient: Tensor, taps: Tensor, shape: Sizes, *settings: Any) -> Tensor:
    pooling = _describe(gradient, shape, *settings)
    wanted = (pooling.pooled_shape, gradient.dtype, gradient.device)
    if any((tensor.shape, tensor.dtype, tensor.device) != wanted for tensor in (gradient, taps)):
        raise RuntimeError(f"the gradient and the taps should have (shape, dtype, device) {wanted}")
    (dy,), (pitch, _) = pool_operands(gradient, None)
    return run(pool.backward_launch(pooling, pitch), (dy, dense(taps, True)))[0]


def _fake_backward(gradient: Tensor, taps: Tensor, shape: Sizes, *settings: Any) -> Tensor:
    return _channels_last(gradient, shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.arguments = (inputs[0].shape, *inputs[2:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    gradient = operators.in_format_of(True, gradients[0])
    return _BACKWARD(gradient, *ctx.saved_tensors, *ctx.arguments), None, None, None, None


_FORWARD = operators.define_kernel(
    "_max_pool", f"(Tensor input, bool with_taps, {_SETTINGS}) -> Tensor[]", _real_forward, _fake_forward
)
_BACKWARD = operators.define_kernel(
    "_max_pool_backward",
    f"(Tensor grad_output, Tensor taps, int[] shape, {_SETTINGS}) -> Tensor",
    _real_backward,
    _fake_backward,
)
torch.library.register_autograd(_FORWARD, _backward, setup_context=_remember, lib=operators.library)
