"""PyTorch's ops that do not care for the format, on tensors that may have been moved. See moved.py."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_miconv.chain.moved import entering, is_moved, mark, restored, stock_is_channels_last
from torch_miconv.conv.checks import autocast_state, runs_eagerly
from torch_miconv.native.launch_graph import allocated, is_recording, run, run_foreign, viewed
from torch_miconv.passes.copying import copy_into, laid_out
from torch_miconv.passes.frame import Frame, is_channels_last
from torch_miconv.passes.sample_norm import mean_launch


def _call(function: Callable[..., Any] | str, x: Any, *args: Any, **kwargs: Any) -> Any:
    return (
        getattr(x, function)(*args, **kwargs) if isinstance(function, str) else function(x, *args, **kwargs)
    )


def carried(function: Callable[..., Any] | str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function or a method whose results keep the input's format, and stay unseen."""
    if torch.compiler.is_compiling() or not is_recording():
        return mark(_call(function, x, *args, **kwargs), is_moved(x))
    return mark(run_foreign(lambda x: [_call(function, x, *args, **kwargs)], (x,))[0], is_moved(x))


def sliced(function: Callable[..., Any] | str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The same for views, of which a launch graph can be told."""
    result = _call(function, x, *args, **kwargs)
    for each in () if torch.compiler.is_compiling() else result if isinstance(result, tuple) else (result,):
        mark(viewed(x, each), is_moved(x))
    return result


def contiguous(x: Any) -> Any:
    """With an unseen result, it need only change what stock would have."""
    if is_moved(x):
        return x
    return mark(viewed(x, x.view_as(x))) if runs_eagerly(x, x) and is_channels_last(x) else x.contiguous()


def reduced(function: Callable[..., Any] | str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function whose result is so much smaller that it is put back into stock's format, and may be seen."""
    result = _call(function, x, *args, **kwargs)
    return result.clone(memory_format=torch.contiguous_format) if is_moved(x) else result


def pixel_mean(rank: int, function: Callable[..., Any] | str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As `reduced`, for a call that at this rank is the mean over all pixels, with the axes kept."""
    plain = runs_eagerly(x, x) and x.dim() == rank and x.numel() and not (rank == 5 and autocast_state())
    if not plain or (torch.is_grad_enabled() and x.requires_grad):
        return reduced(function, x, *args, **kwargs)
    last = is_channels_last(x)
    launch = mean_launch(Frame.of(x, last), rank > 3 and stock_is_channels_last(x))
    return run(launch, (laid_out(x, last),))[0]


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
    """`torch.cat`, with an unseen result, which is channels-last."""
    if not are_joinable(parts, dim):
        return torch.cat([restored(part) for part in parts], dim)
    if not is_recording() or dim > 2:
        axis = 0 if dim == 0 else -1 if dim == 1 else dim - 1
        given = map(entering, parts) if _moves(parts) else parts
        return mark_joined(torch.cat([part.movedim(1, -1) for part in given], axis).movedim(-1, 1), parts)
    sizes, first = [part.shape[dim] for part in parts], parts[0]
    result = allocated(first, (*first.shape[:dim], sum(sizes), *first.shape[dim + 1 :]), True)
    for place, part in zip(result.split(sizes, dim), parts, strict=True):
        copy_into(viewed(result, place), part)
    return mark_joined(result, parts)
