"""The convolutions as operators under torch.ops.miconv, for whatever traces or watches a program.

`convolution` takes a call as the user wrote it, and stands in exported programs. It decomposes into one of
`conv_forward`, `conv_backward_data` and `conv_backward_weights`, whose gradients are each other. Saved
programs hold these schemas: they may gain arguments with defaults, and must not change otherwise.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_miconv.conv.autograd import Call, compute, operand_gradients
from torch_miconv.conv.checks import (
    CACHED_CALLS,
    PerAxis,
    autocast,
    batched,
    call_key,
    describe_call,
    has_kernels,
)
from torch_miconv.problem import Direction
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import Sizes, dense_strides
from torch_miconv.selection.options import current_options
from torch_miconv.support import torch_state
from torch_miconv.support.notices import warn_of_aot_inductor, warn_of_quantization

library = torch.library.Library("miconv", "FRAGMENT")

# A call's settings. No padding stands for "same"; an output padding marks a transposed convolution.
SETTINGS = "SymInt[] stride, SymInt[]? padding, SymInt[] dilation, SymInt groups, SymInt[]? output_padding"
# A resolved call: the spatial size of its result, the padding before each axis, and the result's format.
RESOLVED = (
    "SymInt[] size, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups, bool channels_last"
)

_TRACEABLE_TYPES = (Tensor, torch.nn.Parameter, type(None), *torch_state.TRACING_TENSOR_TYPES)
# What each operator that does not decompose runs.
KERNELS: dict[Any, Callable[..., Any]] = {}
# It skips our operators in an exported program, and offers no hook. Only a program that quantizes imports it.
_GRAPH_QUANTIZER = "torchao.quantization.pt2e"

_flop_formulas: dict[Any, Callable[..., int]] = {}


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is of no subclass but PyTorch's own for tracing, and on a device that has kernels."""
    return type(tensor) in _TRACEABLE_TYPES and (tensor.is_cpu or tensor.is_cuda)


def takes(input: Tensor, *others: Tensor | None) -> bool:
    """Whether a call that cannot run eagerly belongs here, and not with PyTorch's own convolution."""
    traceable = all(type(tensor) in _TRACEABLE_TYPES for tensor in (input, *others))
    return traceable and has_kernels(input) and not torch_state.needs_stock_operators()


def convolution(axes: int, input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    if input.dim() == axes + 2:
        return torch.ops.miconv.convolution(input, weight, bias, *listed(*settings))
    batch = batched(axes, input, settings[-1] is not None)
    return torch.ops.miconv.convolution(batch, weight, bias, *listed(*settings)).squeeze(0)


def listed(
    stride: PerAxis, padding: PerAxis | str, dilation: PerAxis, groups: int, output_padding: PerAxis | None
) -> tuple[Any, ...]:
    """A call's settings as SETTINGS takes them."""
    if isinstance(padding, str):
        if padding not in ("same", "valid") or output_padding is not None:
            raise RuntimeError(f"Invalid padding string: '{padding}'")
        pads = None if padding == "same" else [0]
    else:
        pads = _list(padding)
    extra = None if output_padding is None else _list(output_padding)
    return _list(stride), pads, _list(dilation), groups, extra


def stock_form(
    axes: int, stride: Any, padding: Any, dilation: Any, groups: int, extra: Any
) -> tuple[str, Any]:
    """The name of PyTorch's function for these settings, and its arguments after the bias."""
    if extra is None:
        return f"conv{axes}d", (stride, padding, dilation, groups)
    return f"conv_transpose{axes}d", (stride, padding, extra, groups, dilation)


def _list(value: Any) -> list[int]:
    return list(value) if isinstance(value, tuple | list) else [value]


def define_composite(name: str, schema: str, function: Callable[..., Any]) -> None:
    """An operator that decomposes into others. Under autocast, `function` makes its own casts."""
    library.define(name + schema, tags=torch.Tag.pt2_compliant_tag)

    def called(*arguments: Any) -> Any:
        if _GRAPH_QUANTIZER in sys.modules:
            warn_of_quantization()
        return function(*arguments)

    for key in ("CompositeImplicitAutograd", "AutocastCPU", "AutocastCUDA"):
        library.impl(name, called, key)


def define_kernel(
    name: str,
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    flops: Callable[..., int] | None = None,
) -> Any:
    library.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
    for key in ("CPU", "CUDA"):
        library.impl(name, real, key)

    def traced(*arguments: Any) -> Any:
        if torch_state.compiling_ahead_of_time():
            warn_of_aot_inductor()
        return fake(*arguments)

    torch.library.register_fake(f"miconv::{name}", traced, lib=library)
    packet = getattr(torch.ops.miconv, name)
    KERNELS[packet.default] = real
    if flops:
        _flop_formulas[packet] = flops
    return packet.default


def define_direct(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator for Inductor's code alone, which calls it past the dispatcher and with exact strides."""
    library.define(name + schema, tags=torch.Tag.needs_exact_strides)
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"miconv::{name}", fake, lib=library)
    torch_state.skip_dispatcher(defined := getattr(torch.ops.miconv, name).default, real)
    return defined


def register_flop_formulas() -> None:
    """Done late, and only for a program that uses the flop counter, whose import takes 0.2 s."""
    counter = sys.modules.get("torch.utils.flop_counter")
    while counter and _flop_formulas:
        operator, formula = _flop_formulas.popitem()
        counter.register_flop_formula(operator, get_raw=True)(formula)
        for registry in torch_state.running_flop_registries():
            registry[operator] = counter.flop_registry[operator]


# From a user's call to a direction


def resolve_call(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Call:
    """Check a call whose sizes may be symbolic. Its settings are as SETTINGS takes them."""
    register_flop_formulas()
    return describe_call(*call_key(input, weight, bias, *unlisted(*settings)))


def unlisted(stride: Any, padding: Any, *rest: Any) -> tuple[Any, ...]:
    return stride, "same" if padding is None else padding, *rest


def resolved(call: Call) -> tuple[Any, ...]:
    """A call as RESOLVED takes it."""
    g = call.geometry
    size = call.direction.by_role(g.input, g.filter, g.output)[2]
    return size, g.stride, g.pad_low, g.dilation, g.groups, call.channels_last


def convolve(call: Call, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    if call.direction is Direction.BACKWARD_WEIGHTS:
        return _OPERATORS[call.direction](first, second, *resolved(call))
    return _OPERATORS[call.direction](first, second, *resolved(call), bias)


def _decompose(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    input, weight, bias = autocast(input), autocast(weight), None if bias is None else autocast(bias)
    call = resolve_call(input, weight, bias, *settings)
    if torch_state.needs_stock_operators():  # for a program that was exported earlier
        name, arguments = stock_form(input.dim() - 2, *unlisted(*settings))
        return getattr(torch, name)(input, weight, bias, *arguments)
    if call.geometry.c == 0:  # PyTorch gives no output channels for no input channels
        return convolve(call, input, weight, bias)[:, :0].clone()
    if not prefers_channels_last(input):
        return convolve(call, input, weight, bias)
    output = convolve(call._replace(channels_last=True), as_channels_last(input), weight, bias)
    return output if call.channels_last else as_channels_first(output)


# Inductor moves stock convolutions to channels-last, but not other operators. So while compiling, ours
# convert on the way in and back on the way out. Inductor folds those copies into neighbouring pointwise
# kernels. Between two of our operators they cancel here, and the unused one is dropped as dead code.


def prefers_channels_last(input: Tensor) -> bool:
    return input.dim() in (3, 4, 5) and torch_state.lowering_for_compiler(input)


def as_channels_last(tensor: Tensor) -> Tensor:
    source: Any
    source, version = getattr(tensor, "_miconv_source", (None, None))
    if version == torch_state.version(tensor) and not torch_state.has_gradient_hooks(tensor):
        return source
    sizes, strides = (tuple(map(torch_state.hint, each)) for each in (tensor.shape, tensor.stride()))
    if strides[-1] > sizes[1] > 1 and strides == dense_strides((sizes[0], strides[-1], *sizes[2:]), True):
        return tensor  # a slice of channels, which the kernels read where it lies
    if tensor.dim() == 3:
        return tensor.transpose(1, 2).contiguous().transpose(1, 2)
    layout = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    return tensor.contiguous(memory_format=layout)


def as_channels_first(tensor: Tensor) -> Tensor:
    return note_source(tensor.clone(memory_format=torch.contiguous_format), tensor)


def note_source(tensor: Tensor, source: Tensor) -> Tensor:
    """Until the tensor is changed, `as_channels_last` gives the source in its place."""
    if not tensor.is_inference():  # which has no version to show a later mutation
        vars(tensor)["_miconv_source"] = (source, torch_state.version(tensor))
    return tensor


def made_here(tensor: Tensor) -> Tensor:
    """Marks a result that its operator could write into a slice."""
    vars(tensor)["_miconv_made"] = True
    return tensor


def is_made_here(tensor: Tensor) -> bool:
    return "_miconv_made" in vars(tensor)


def in_format_of(channels_last: bool, gradient: Tensor) -> Tensor:
    """While compiling, has the kernel that produces a gradient write it in the format that ours read."""
    return as_channels_last(gradient) if channels_last and prefers_channels_last(gradient) else gradient


# The three directions


def call_of(direction: Direction, first: Tensor, second: Tensor, *arguments: Any) -> Call:
    """The inverse of `resolved`."""
    size, stride, padding, dilation, groups, channels_last = arguments
    x, w, y = (tuple(shape) for shape in direction.by_name(first.shape, second.shape, (0, 0, *size)))
    n = first.shape[0]
    c = w[1] * groups if direction is Direction.BACKWARD_DATA else x[1]
    k = w[0] if direction is Direction.FORWARD else y[1]
    geometry = Geometry(n, c, k, groups, x[2:], w[2:], y[2:], tuple(stride), tuple(dilation), tuple(padding))
    return Call(direction, geometry, channels_last, current_options())


def check_operands(call: Call, first: Tensor, second: Tensor) -> None:
    """Anyone can call an operator, and kernels trust their arguments."""
    alike = first.dtype == second.dtype and first.device == second.device and has_kernels(first)
    if not (alike and _is_consistent(call, first.shape, second.shape)):
        raise RuntimeError(
            f"miconv::conv_{call.direction}: {list(first.shape)} of {first.dtype} on {first.device} and "
            f"{list(second.shape)} of {second.dtype} on {second.device} are not operands of {call.geometry}"
        )


def takes_padding(g: Geometry) -> bool:
    """Whether a convolution's own arguments give it, or else it is causal: short only at the far end."""
    axes = zip(g.pad_low, g.pad_high, g.filter, g.stride, g.dilation, strict=True)
    return all(
        (0 if low <= (taps - 1) * dilation else low) - max(stride, dilation) < high <= low + 1
        for low, high, taps, stride, dilation in axes
    )


@functools.lru_cache(CACHED_CALLS)
def _is_consistent(call: Call, first: Sizes, second: Sizes) -> bool:
    """Whether some call of a convolution, perhaps after causal padding, resolves to this one."""
    g = call.geometry
    axes = len(g.input)
    if not (1 <= axes <= 3 and all(len(values) == axes for values in g[4:]) and g.groups > 0):
        return False
    if min(*g.stride, *g.dilation) < 1 or min(*g.input, *g.filter, *g.output, *g.pad_low) < 0:
        return False
    return (
        takes_padding(g)
        and g.c % g.groups == g.k % g.groups == 0
        and call.shapes[:2] == (first, second)
        and max(*g.stride, *g.dilation, *g.pad_low, math.prod(call.shapes[2])) < 2**60
    )


def _define_direction(direction: Direction, operands: str) -> Any:
    def real(first: Tensor, second: Tensor, *arguments: Any) -> Tensor:
        call, bias = call_of(direction, first, second, *arguments[:6]), (*arguments, None)[6]
        check_operands(call, first, second)
        wanted = (call.shapes[2][1:2], first.dtype, first.device)
        if bias is not None and (bias.shape, bias.dtype, bias.device) != wanted:
            raise RuntimeError(f"miconv::conv_{direction}: expected a bias of {wanted}")
        return compute(call, first, second, bias)

    def fake(first: Tensor, second: Tensor, *arguments: Any) -> Tensor:
        call = call_of(direction, first, second, *arguments[:6])
        return first.new_empty_strided(call.shapes[2], dense_strides(call.shapes[2], call.channels_last))

    def flops(first: Tensor, second: Tensor, *arguments: Any, out_val: Any = None) -> int:
        return call_of(direction, first, second, *arguments[:6]).geometry.flops

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        first, second = inputs[:2]
        ctx.call = call_of(direction, first, second, *inputs[2:8])
        ctx.save_for_backward(first, second)

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (first, second), wanted = ctx.saved_tensors, ctx.needs_input_grad
        gradient = in_format_of(ctx.call.channels_last, gradient)
        gradients = operand_gradients(ctx.call, first, second, gradient, wanted[:2], convolve)
        bias = [gradient.sum((0, *range(2, gradient.dim()))) if want else None for want in wanted[8:]]
        return *gradients, *[None] * 6, *bias

    bias = "" if direction is Direction.BACKWARD_WEIGHTS else ", Tensor? bias"
    operator = define_kernel(
        f"conv_{direction}", f"({operands}, {RESOLVED}{bias}) -> Tensor", real, fake, flops
    )
    torch.library.register_autograd(operator, backward, setup_context=remember, lib=library)
    return operator


_OPERATORS = {
    direction: _define_direction(direction, operands)
    for direction, operands in (
        (Direction.FORWARD, "Tensor input, Tensor weight"),
        (Direction.BACKWARD_DATA, "Tensor grad_output, Tensor weight"),
        (Direction.BACKWARD_WEIGHTS, "Tensor input, Tensor grad_output"),
    )
}
define_composite(
    "convolution", f"(Tensor input, Tensor weight, Tensor? bias, {SETTINGS}) -> Tensor", _decompose
)
