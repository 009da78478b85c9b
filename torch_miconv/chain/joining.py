"""`cat` with an unseen result. Its parts may lie in their slices of a buffer already."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_miconv.chain.moved import entering, mark, restored, stock_is_channels_last
from torch_miconv.conv.checks import runs_eagerly
from torch_miconv.native.launch_graph import allocated, is_recording, viewed
from torch_miconv.passes.copying import copy_into
from torch_miconv.problem.layout import Sizes, dense_strides
from torch_miconv.support import torch_state

# From a result's shape, and a tensor of its dtype and device, to a channels-last slice that takes it.
Place = Callable[[Sizes, Tensor], Tensor | None]
Span = tuple[int, int, int]  # a part's first channel, its channels, and those of the whole buffer


def empty(like: Tensor, shape: Sizes) -> Tensor:
    """An uninitialised channels-last tensor."""
    if is_recording():
        return allocated(like, shape, True)
    return like.new_empty_strided(shape, dense_strides(shape, True))


def _widened(shape: Sizes, channels: int) -> Sizes:
    return (shape[0], channels, *shape[2:])


def span_of(buffer: Tensor | None, span: Span, shape: Sizes, like: Tensor) -> Tensor | None:
    """With its first two arguments, a Place. Without a buffer, it makes one."""
    start, width, total = span
    if shape[1] != width or len(shape) < 3:
        return None
    buffer = empty(like, _widened(shape, total)) if buffer is None else buffer
    if (buffer.shape, buffer.dtype, buffer.device) != (_widened(shape, total), like.dtype, like.device):
        return None
    return viewed(buffer, buffer[:, start : start + width], any_size=True)


def place_for(
    place: Place | None = None, span: Span | None = None, buffer: Tensor | None = None
) -> Place | None:
    """A span, which is settled for a whole graph, comes before what a launch graph wishes."""
    return functools.partial(span_of, buffer, span) if span else place


def buffer_of(part: Any, span: Span) -> Tensor | None:
    """The one that `span_of` made, if a part went there, or else a new one."""
    start, _, total = span
    if not runs_eagerly(part, part):
        return None
    strides = dense_strides(shape := _widened(part.shape, total), True)
    found = (part.stride(), part.storage_offset(), part.untyped_storage().nbytes())
    if found != (strides, start, math.prod(shape) * part.element_size()):
        return empty(part, shape)
    return viewed(part, part.detach().as_strided(shape, strides, 0), any_size=True)


def fill(place: Tensor, part: Tensor) -> None:
    """Copy a part into its slice, unless it was written there."""
    steps = zip(place.shape, place.stride(), part.stride(), strict=True)
    if place.data_ptr() != part.data_ptr() or any(size > 1 and a != b for size, a, b in steps):
        copy_into(place, part)


def are_joinable(parts: Sequence[Any], dim: int) -> bool:
    """Whether they are ordinary images that are alike but for their size along `dim`."""
    first = parts[0]
    if not all(runs_eagerly(part, part) and part.numel() for part in parts) or not 0 <= dim < first.dim():
        return False
    kinds = {(part.shape[:dim], part.shape[dim + 1 :], part.dim(), part.dtype, part.device) for part in parts}
    return len(kinds) == 1 and 3 <= first.dim() <= 5


def _moves(parts: Sequence[Tensor]) -> bool:
    """Whether stock would join them into a contiguous tensor."""
    return parts[0].dim() == 3 or not all(map(stock_is_channels_last, parts))


def mark_joined(result: Tensor, parts: Sequence[Tensor]) -> Tensor:
    return mark(result, _moves(parts))


def concatenated(parts: Sequence[Any], dim: int) -> Tensor:
    """`torch.cat`. The result is channels-last."""
    if not are_joinable(parts, dim):
        return torch.cat([restored(part) for part in parts], dim)
    sizes, first = [part.shape[dim] for part in parts], parts[0]
    shape = (*first.shape[:dim], sum(sizes), *first.shape[dim + 1 :])
    # PyTorch's own is slow on a GPU with five axes.
    if is_recording() or (first.is_cuda and first.dim() == 5):
        return _filled(empty(first, shape), parts, dim)
    axis = 0 if dim == 0 else -1 if dim == 1 else dim - 1
    given = map(entering, parts) if _moves(parts) else parts
    return mark_joined(torch.cat([part.movedim(1, -1) for part in given], axis).movedim(-1, 1), parts)


def concatenated_in(parts: Sequence[Any], buffer: Tensor | None, bounds: Sizes) -> Tensor:
    """Along the channels, in a buffer that was laid out for parts between these bounds."""
    if buffer is None:
        return concatenated(parts, 1)
    if not is_recording() and _lie_in(buffer, parts, bounds):
        return _made_of(buffer.narrow(1, bounds[0], bounds[-1] - bounds[0]), parts, 1)
    if are_joinable([*parts, buffer], 1):
        found = list(itertools.accumulate([part.shape[1] for part in parts], initial=bounds[0]))
        if found[-1] == bounds[-1] and set(bounds).issubset(found):
            return _filled(viewed(buffer, buffer[:, bounds[0] : bounds[-1]], any_size=True), parts, 1)
    return concatenated(parts, 1)


def _lie_in(buffer: Tensor, parts: Sequence[Any], bounds: Sizes) -> bool:
    """Whether each part is its slice, which halves a `cat`'s host time."""
    (samples, _, *image), first, kind = buffer.shape, buffer.data_ptr(), (buffer.dtype, buffer.stride())
    return len(parts) == len(bounds) - 1 and all(
        runs_eagerly(part, part)
        and part.data_ptr() == first + start * buffer.itemsize
        and part.shape == (samples, stop - start, *image)
        and (part.dtype, part.stride()) == kind
        for part, (start, stop) in zip(parts, itertools.pairwise(bounds), strict=True)
    )


def fill_slices(result: Tensor, parts: Sequence[Tensor], dim: int) -> Tensor:
    for place, part in zip(result.split([part.shape[dim] for part in parts], dim), parts, strict=True):
        fill(viewed(result, place, any_size=dim == 1), part)
    return result


def _filled(result: Tensor, parts: Sequence[Tensor], dim: int) -> Tensor:
    return _made_of(fill_slices(result, parts, dim), parts, dim)


def _made_of(result: Tensor, parts: Sequence[Tensor], dim: int) -> Tensor:
    moves = _moves(parts)
    if torch.is_grad_enabled() and any(part.requires_grad for part in parts):
        sizes = [part.shape[dim] for part in parts]
        result = _record((result, sizes, dim), *(map(entering, parts) if moves else parts))
    return mark(result, moves)


class _Joined(torch.autograd.Function):
    """Records a `cat` that has been made already."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], *parts: Tensor) -> Tensor:
        result, ctx.sizes, ctx.dim = done
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split(ctx.sizes, ctx.dim)


_record = torch_state.direct_apply(_Joined)
