"""PyTorch's ops that do not care for the format, on tensors that may have been moved. See moved.py."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional as F

from torch_miconv.chain.joining import empty, place_for
from torch_miconv.chain.moved import (
    alias,
    is_moved,
    looks_last,
    mark,
    mark_of,
    restored,
    stock_is_channels_last,
)
from torch_miconv.chain.op import Values, call
from torch_miconv.chain.ops.upsample import upsample
from torch_miconv.chain.pooling import max_pool2d, pool_into, pooling_of
from torch_miconv.conv.checks import autocast_state, runs_eagerly
from torch_miconv.native.launch_graph import is_recording, run, run_foreign, viewed
from torch_miconv.passes.copying import copy_into, framed
from torch_miconv.passes.frame import is_channels_last
from torch_miconv.passes.sample_norm import mean_launch

UNARY = ("neg", "abs", "sin", "cos", "exp", "log", "sqrt", "rsqrt", "square", "pow", "clamp", "clip", "erf")


def carried(function: Callable[..., Any] | str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function or a method whose results keep the input's format, and stay unseen."""
    moved = mark_of(x) if isinstance(function, str) else is_moved(x)  # the methods are pointwise
    if function in UNARY and isinstance(moved, tuple) and looks_last(moved, x.shape):
        moved = False
    function = _padded if moved and function is F.pad else function
    if torch.compiler.is_compiling() or not is_recording():
        return mark(call(function, x, *args, **kwargs), moved)
    return mark(run_foreign(lambda x: [call(function, x, *args, **kwargs)], (x,), any_size=True)[0], moved)


def cloned(x: Any) -> Any:
    """A copy that may be seen."""
    return restored(x) if is_moved(x) else carried("clone", x)


def _needs_no_gradient(x: Any) -> bool:
    """Whether it is an ordinary channels-last image too."""
    if not runs_eagerly(x, x) or (torch.is_grad_enabled() and x.requires_grad):
        return False
    return bool(x.numel()) and is_channels_last(x)


def upsampled(x: Any, values: Values, **where: Any) -> Any:
    """The op Upsample with no convolution after it. `where` is as `place_for` takes it."""
    factors = values["factors"]
    plain = _needs_no_gradient(x) and (
        x.element_size() <= 4 if values.get("widened") else not autocast_state()
    )
    if not plain or (isinstance(factors, tuple) and len(factors) != x.dim() - 2):
        return carried(upsample, x, values)
    steps = factors if isinstance(factors, tuple) else (factors,) * (x.dim() - 2)
    shape = (*x.shape[:2], *map(operator.mul, x.shape[2:], steps))
    y = place(shape, x) if (place := place_for(**where)) else None
    copy_into(y := empty(x, shape) if y is None else y, x)
    return mark(y, x.dim() == 3 or is_moved(x))


def _padded(x: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """`F.pad`, which on a GPU or in 1-D would leave a reflected or replicated image contiguous."""
    sizes, lows, highs = x.shape[2:], pad[-2::-2], pad[::-2]
    plain = mode in ("reflect", "replicate") and _needs_no_gradient(x)
    if not plain or value or autocast_state() or len(pad) != 2 * len(sizes) or min(pad) < 0:
        return F.pad(x, pad, mode, value)
    if mode == "reflect" and any(map(operator.ge, map(max, lows, highs), sizes)):
        return F.pad(x, pad, mode, value)
    y = empty(x, (*x.shape[:2], *map(sum, zip(sizes, lows, highs, strict=True))))
    inner: Any = [slice(low, low + size) for low, size in zip(lows, sizes, strict=True)]
    copy_into(y[(..., *inner)], x)
    for axis, (size, low, high) in enumerate(zip(sizes, lows, highs, strict=True), 2):
        part, end = y[(..., *inner[axis - 1 :])], low + size
        for start, width, mirrored, edge in ((0, low, low + 1, low), (end, high, end - 1 - high, end - 1)):
            if width and mode == "reflect":
                part.narrow(axis, start, width).copy_(part.narrow(axis, mirrored, width).flip(axis))
            elif width:
                part.narrow(axis, start, width).copy_(part.narrow(axis, edge, 1))
    return y


def pooled(
    x: Any, /, *args: Any, place: Any = None, span: Any = None, buffer: Any = None, **kwargs: Any
) -> Any:
    """`max_pool2d`, with the arguments of `place_for`."""
    if (pooling := pooling_of(x, *args, **kwargs)) is None:
        return carried(max_pool2d, x, *args, **kwargs)
    place = place_for(place, span, buffer)
    return mark(pool_into(pooling, x, place(pooling.pooled_shape, x) if place else None), is_moved(x))


def sliced(function: Callable[..., Any] | str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The same for views, of which a launch graph can be told."""
    result = call(function, x, *args, **kwargs)
    for each in () if torch.compiler.is_compiling() else result if isinstance(result, tuple) else (result,):
        splits_channels = function is not operator.getitem and each.shape[1:2] != x.shape[1:2]
        mark(viewed(x, each, any_size=splits_channels), mark_of(x))
    return result


def contiguous(x: Any) -> Any:
    """With an unseen result, it need only change what stock would have."""
    if mark_of(x) is True:
        return x
    moves = is_moved(x) or (runs_eagerly(x, x) and is_channels_last(x))
    return mark(viewed(x, alias(x), any_size=True)) if moves else x.contiguous()


def reduced(function: Callable[..., Any] | str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function whose result, small as a rule, is put back into stock's format, and may be seen."""
    result = call(function, x, *args, **kwargs)
    return (
        result.clone(memory_format=torch.contiguous_format)
        if is_moved(x) and function != "repeat"
        else result
    )


def pixel_mean(rank: int, function: Callable[..., Any] | str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As `reduced`, for a call that at this rank is the mean over all pixels, with the axes kept."""
    plain = runs_eagerly(x, x) and x.dim() == rank and x.numel() and not (rank == 5 and autocast_state())
    if not plain or (torch.is_grad_enabled() and x.requires_grad):
        return reduced(function, x, *args, **kwargs)
    frame, given = framed(is_channels_last(x), x=x)
    return run(mean_launch(frame, rank > 3 and stock_is_channels_last(x)), tuple(given))[0]
