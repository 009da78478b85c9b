"""The convolutions of torch.nn.functional, with the same arguments."""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from torch_miconv.conv import operators
from torch_miconv.conv.autograd import convolve
from torch_miconv.conv.checks import PerAxis, check_call, runs_eagerly
from torch_miconv.support import torch_state
from torch_miconv.support.notices import warn_of_quantization, warn_once

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """See `torch.nn.functional.conv1d`."""
    return convolution(1, input, weight, bias, stride, padding, dilation, groups, None)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """See `torch.nn.functional.conv2d`."""
    return convolution(2, input, weight, bias, stride, padding, dilation, groups, None)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """See `torch.nn.functional.conv3d`."""
    return convolution(3, input, weight, bias, stride, padding, dilation, groups, None)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """See `torch.nn.functional.conv_transpose1d`."""
    return convolution(1, input, weight, bias, stride, padding, dilation, groups, _given(output_padding))


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """See `torch.nn.functional.conv_transpose2d`."""
    return convolution(2, input, weight, bias, stride, padding, dilation, groups, _given(output_padding))


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """See `torch.nn.functional.conv_transpose3d`."""
    return convolution(3, input, weight, bias, stride, padding, dilation, groups, _given(output_padding))


def convolution(axes: int, input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """Any of the six, with settings as `check_call` takes them."""
    if not runs_eagerly(input, weight, bias):
        return _indirect(axes, (input, weight, bias), settings)
    call, batch, weight, bias = check_call(axes, input, weight, bias, *settings)
    output = convolve(call, batch, weight, bias)
    if not call.geometry.c:  # PyTorch gives no output channels for no input channels
        output = output[:, :0]
    return output if input.dim() > axes + 1 else output.squeeze(0)


def _given(output_padding: PerAxis) -> PerAxis:
    if output_padding is None:
        raise TypeError("argument 'output_padding' must be made of ints, but found NoneType")
    return output_padding


def _indirect(axes: int, tensors: tuple[Any, Any, Any], settings: tuple[Any, ...]) -> Tensor:
    """A call that is being traced or transformed, or whose tensors the kernels cannot read as they are."""
    input, weight, _ = tensors
    if not torch_state.capturing() and input is not None and weight is not None and operators.takes(*tensors):
        return operators.convolution(axes, *tensors, *settings)
    name, settings = operators.stock_form(axes, *settings)
    stock = getattr(torch, name)
    if torch.compiler.is_compiling() or torch_state.needs_stock_operators():
        return stock(*tensors, *settings)
    ours = globals()[name]
    opaque = [type(tensor).__name__ for tensor in tensors if torch_state.dispatches_itself(tensor)]
    if not opaque:
        if isinstance(input, torch.fx.Proxy) and "quantization" in type(input.tracer).__module__:
            warn_of_quantization()
        if has_torch_function_variadic(*tensors):
            return handle_torch_function(ours, tensors, *tensors, *settings)
        if any(map(_is_subclass, tensors)):
            return ours(*(t.as_subclass(Tensor) if _is_subclass(t) else t for t in tensors), *settings)
    output = stock(*tensors, *settings)  # which also words the error for what is no tensor
    if not output.is_meta:
        kind = opaque[0] if opaque else f"{input.dtype} on {input.device.type}"
        warn_once(f"torch_miconv has no kernels for {kind}, and uses PyTorch's convolution there.")
    return output


def _is_subclass(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and type(value) not in (Tensor, torch.nn.Parameter)
