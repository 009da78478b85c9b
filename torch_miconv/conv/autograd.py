"""Differentiable convolution. Each direction's gradients are the other two directions, to any order."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.conv.resized import origin_of
from torch_miconv.native.launch_graph import LaunchGraph, Outcome, current_recording, run
from torch_miconv.passes.norm import channel_sum
from torch_miconv.problem import FLOAT_DTYPES, Direction
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import Sizes, suggests_channels_last
from torch_miconv.selection.dispatch import ambient, launch_for
from torch_miconv.selection.options import Options
from torch_miconv.solvers.stock import stock_sums
from torch_miconv.support import torch_state

_backwards = LaunchGraph(4096)
_PLAIN = Epilogue()
_WITH_BIAS = {dtype: Epilogue(dtype) for dtype in FLOAT_DTYPES}


class Call(NamedTuple):
    """What a convolution needs besides its tensors."""

    direction: Direction
    geometry: Geometry
    channels_last: bool  # of the result
    options: Options
    evenly_padded: Geometry | None = None  # the geometry again, if the far sides have its `pad_low` too

    @property
    def shapes(self) -> tuple[Sizes, Sizes, Sizes]:
        """Of the first operand, the second and the result."""
        return self.direction.by_role(self.geometry.x_shape, self.geometry.w_shape, self.geometry.y_shape)

    def run(self, inputs: tuple[Tensor, ...], epilogue: Epilogue = _PLAIN, *rest: Any) -> list[Tensor]:
        """Outside autograd. The rest is as in `launch_graph.run`."""
        direction, geometry, last, options, even = self
        launch = launch_for(direction, geometry, inputs, last, epilogue, options)
        if not current_recording():
            return launch(inputs, rest[0]) if rest else launch(inputs)
        origin = functools.partial(origin_of, direction, geometry, even, last, epilogue, options)
        return run(launch, inputs, *rest, origin=origin)  # type: ignore[misc]


def compute(call: Call, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None:
        return call.run((first, second))[0]
    return call.run((first, second, bias.contiguous()), _WITH_BIAS[bias.dtype])[0]


def convolve(call: Call, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """Run one direction, and record it for autograd if a gradient is wanted."""
    if torch.is_grad_enabled() and (
        first.requires_grad or second.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _record(call, first, second, bias)
    return compute(call, first, second, bias)


def operand_gradients(
    call: Call,
    first: Tensor,
    second: Tensor,
    gradient: Tensor,
    wanted: tuple[bool, bool],
    convolve: Callable[..., Tensor] = convolve,
) -> list[Tensor | None]:
    """The gradients of the two operands, given that of the result."""
    tensors = call.direction.by_name(first, second, gradient)
    producers = call.direction.by_role(Direction.BACKWARD_DATA, Direction.BACKWARD_WEIGHTS, Direction.FORWARD)
    gradients: list[Tensor | None] = []
    for operand, direction, want in zip((first, second), producers, wanted, strict=False):
        if not want:
            gradients.append(None)
            continue
        # A weight's gradient is laid out as the weight, which spares autograd a copy.
        own_layout = direction is Direction.BACKWARD_WEIGHTS
        last = suggests_channels_last(operand.shape, operand.stride()) if own_layout else call.channels_last
        gradients.append(
            convolve(Call(direction, call.geometry, last, call.options), *direction.by_role(*tensors)[:2])
        )
    return gradients


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(first, second)
        return compute(call, first, second, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        first, second = ctx.saved_tensors
        call, wanted, plain = ctx.call, ctx.needs_input_grad[1:4], readable(gradient)
        gradient = gradient if plain is None else plain

        def gradients() -> Outcome:
            check_saved(call, first, second, gradient)
            route = _stock_convolve if plain is None else convolve
            found = operand_gradients(call, first, second, gradient, wanted[:2], route)
            found.append(_bias_gradient(gradient, plain is not None) if wanted[2] else None)
            return [each for each in found if each is not None], None

        replays = plain is not None and not torch.is_grad_enabled() and gradient.numel()
        key, given = (call, wanted, ambient()), (gradient, first, second)
        found = iter((_backwards(key, given, gradients) if replays else gradients())[0])
        return None, *[next(found) if want else None for want in wanted]


_record = torch_state.direct_apply(Convolution)


def check_saved(call: Call, first: Tensor, second: Tensor, gradient: Tensor) -> None:
    """Assigning to `.data`, as `Module.to` does, can change an operand behind autograd's back."""
    alike = first.dtype == second.dtype == gradient.dtype and first.device == second.device == gradient.device
    if not alike or (first.shape, second.shape) != call.shapes[:2]:
        raise RuntimeError("a convolution's operand changed its shape, dtype or device before backward")


def readable(gradient: Tensor) -> Tensor | None:
    """An incoming gradient as the kernels can read it, or None if they cannot, as under vmap."""
    if torch_state.under_transform() or not torch_state.has_memory(gradient):
        return None
    if type(gradient) is not Tensor:
        gradient = gradient.as_subclass(Tensor)
    return gradient.clone() if torch_state.is_lazy(gradient) else gradient


def _stock_convolve(call: Call, first: Tensor, second: Tensor) -> Tensor:
    return stock_sums(call.direction, call.geometry, call.channels_last)(first, second)


def _bias_gradient(gradient: Tensor, is_readable: bool) -> Tensor:
    if not is_readable or (torch.is_grad_enabled() and gradient.requires_grad):
        return gradient.sum((0, *range(2, gradient.dim())))
    return channel_sum(gradient)
