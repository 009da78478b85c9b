"""The convolutions of torch.nn.functional, with the same arguments."""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from torch_miconv import ops
from torch_miconv.autograd import convolve
from torch_miconv.checks import PerAxis, check_call, runs_eagerly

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
    return _convolution(1, input, weight, bias, stride, padding, dilation, groups, None)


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
    return _convolution(2, input, weight, bias, stride, padding, dilation, groups, None)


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
    return _convolution(3, input, weight, bias, stride, padding, dilation, groups, None)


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
    return _convolution(1, input, weight, bias, stride, padding, dilation, groups, output_padding)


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
    return _convolution(2, input, weight, bias, stride, padding, dilation, groups, output_padding)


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
    return _convolution(3, input, weight, bias, stride, padding, dilation, groups, output_padding)


def _convolution(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
    output_padding: PerAxis | None,
) -> Tensor:
    if not runs_eagerly(input, weight, bias):
        return _indirect(axes, input, weight, bias, stride, padding, dilation, groups, output_padding)
    call, batch, weight, bias = check_call(
        axes, input, weight, bias, stride, padding, dilation, groups, output_padding
    )
    output = convolve(call, batch, weight, bias)
    return output if input.dim() > axes + 1 else output.squeeze(0)


def _indirect(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
    output_padding: PerAxis | None,
) -> Tensor:
    """A call that is being traced or transformed, or whose tensors the kernels cannot read."""
    if ops.takes(input, weight, bias):
        return ops.convolution(axes, input, weight, bias, stride, padding, dilation, groups, output_padding)
    if output_padding is None:
        name, settings = f"conv{axes}d", (stride, padding, dilation, groups)
    else:
        name, settings = f"conv_transpose{axes}d", (stride, padding, output_padding, groups, dilation)
    if has_torch_function_variadic(input, weight, bias):
        return handle_torch_function(globals()[name], (input, weight, bias), input, weight, bias, *settings)
    return getattr(torch, name)(input, weight, bias, *settings)
