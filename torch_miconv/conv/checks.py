"""Checks a call as PyTorch would. Kernels trust their arguments, so each route to one passes here."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_miconv.conv.autograd import Call
from torch_miconv.problem import FLOAT_DTYPES, Direction, result_is_channels_last
from torch_miconv.problem.geometry import integer, integers, resolve
from torch_miconv.problem.layout import Sizes
from torch_miconv.selection.options import Options, current_options
from torch_miconv.support import torch_state
from torch_miconv.support.torch_state import is_lazy

PerAxis = int | Sequence[int]

CACHED_CALLS = 4096
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_KEY_TYPES = frozenset((int, tuple, str, type(None)))


def runs_eagerly(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether these are ordinary tensors that the kernels can take, with nothing tracing or transforming."""
    return (
        not torch.compiler.is_compiling()
        and type(input) in PLAIN_TYPES
        and type(weight) in PLAIN_TYPES
        and (bias is None or (type(bias) in PLAIN_TYPES and not is_lazy(bias)))
        and not (is_lazy(input) or is_lazy(weight))
        and has_kernels(input)
        and not torch_state.under_transform()
        and not torch_state.recording()
    )


def has_kernels(input: Tensor) -> bool:
    return (input.is_cpu or input.is_cuda) and input.dtype in FLOAT_DTYPES


def autocast_state() -> tuple[torch.dtype | None, ...]:
    if not torch_state.any_autocast_enabled():
        return ()
    cpu = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return cpu, torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which autocast would hand the tensor to a convolution."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type
    if tensor.is_floating_point() and tensor.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def check_call(
    axes: int, input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> tuple[Call, Tensor, Tensor, Tensor | None]:
    """The call, and its input (with a batch axis), weight and bias after autocast.

    For tensors that pass `runs_eagerly`. The settings are the stride, padding, dilation, groups and output
    padding, of which the last marks the call as transposed.
    """
    if torch_state.any_autocast_enabled():
        input, weight, bias = autocast(input), autocast(weight), None if bias is None else autocast(bias)
    if input.dim() != axes + 2:
        input = batched(axes, input, settings[-1] is not None)
    if not _KEY_TYPES.issuperset(map(type, settings)):
        settings = tuple(tuple(value) if isinstance(value, list) else value for value in settings)
    return _cached_call(*call_key(input, weight, bias, *settings)), input, weight, bias


def call_key(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> tuple[Any, ...]:
    """The arguments of `describe_call`."""
    return (
        (input.shape, input.stride(), input.dtype, input.device),
        (weight.shape, weight.stride(), weight.dtype, weight.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        *settings,
        current_options(),
    )


def batched(axes: int, input: Tensor, transposed: bool) -> Tensor:
    """An input that lacks the batch axis, with it."""
    if input.dim() != axes + 1:
        raise RuntimeError(
            f"Expected {axes + 1}D (unbatched) or {axes + 2}D (batched) input to "
            f"conv{'_transpose' * transposed}{axes}d, but got input of size: {list(input.shape)}"
        )
    return input.unsqueeze(0)


def describe_call(
    input: tuple[Sizes, Sizes, torch.dtype, torch.device],
    weight: tuple[Sizes, Sizes, torch.dtype, torch.device],
    bias: tuple[Sizes, torch.dtype, torch.device] | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
    output_padding: PerAxis | None,
    options: Options,
) -> Call:
    transposed = output_padding is not None
    geometry = resolve(
        input[0],
        weight[0],
        integers("stride", stride),
        padding if isinstance(padding, str) and not transposed else integers("padding", padding),
        integers("dilation", dilation),
        integer("groups", groups),
        integers("output_padding", output_padding) if transposed else None,
    )
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other[-2:] != input[-2:]:
            raise RuntimeError(
                f"Input type ({input[-2]} on {input[-1]}) and {name} type ({other[-2]} on {other[-1]}) "
                "should be the same"
            )
    channels = geometry.c if transposed else geometry.k
    if bias is not None and bias[0] != (channels,):
        raise RuntimeError(
            f"Given weight of size {list(weight[0])}, expected bias to be 1-dimensional with {channels} "
            f"elements, but got bias of size {list(bias[0])} instead"
        )
    direction = Direction.BACKWARD_DATA if transposed else Direction.FORWARD
    last = result_is_channels_last(*input, *weight[:2])
    return Call(direction, geometry, last, options, None if padding == "same" else geometry)


_cached_call = functools.lru_cache(CACHED_CALLS, typed=True)(describe_call)
