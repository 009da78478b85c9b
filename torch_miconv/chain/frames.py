"""A video's frames as a batch of images, and back. In channels-last both are views. See moved.py."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_miconv.chain.moved import Mark, is_moved, mark, mark_of, restored
from torch_miconv.chain.op import call

FRAMES_FIRST = (0, 2, 1, 3, 4)  # the permutation, and the order in which its inverse leaves stock's axes
_CHANNELS_FIRST = (1, 0, 2, 3)  # the order of one video's frames as a batch, which in stock is a view too

Steps = Sequence[tuple[Any, ...]]  # each is a function or a method, and its further arguments


def regrouped(x: Any, steps: Steps) -> Any:
    """In a graph, that permutation with the reshape after it or before it. The result is unseen if x is."""
    if is_moved(x):
        shape = _applied(torch.empty((), device="cpu").expand(x.shape), steps).shape
        if moved := _mark_after(x, shape):
            pixels = x.movedim(1, -1)
            pixels = pixels.flatten(0, 1) if x.dim() == 5 else pixels.unflatten(0, (shape[0], shape[2]))
            return mark(pixels.movedim(-1, 1), moved)
    return _applied(restored(x), steps)


def _applied(x: Any, steps: Steps) -> Any:
    for function, *arguments in steps:
        x = call(function, x, *arguments)
    return x


def _mark_after(x: Tensor, shape: torch.Size) -> Mark:
    """False if the steps do something else, or stock's order is not known."""
    video, images = (x.shape, shape) if x.dim() == 5 else (shape, x.shape)
    if len(video) != 5 or images != (video[0] * video[2], video[1], *video[3:]):
        return False
    samples, channels, frames, height, width = video
    if min(channels, height * width) < 2 or not x.numel():
        return False
    if x.dim() == 5:
        is_view = samples == 1 and frames > 1
        return (_CHANNELS_FIRST if is_view else True) if mark_of(x) is True else mark_of(x) == FRAMES_FIRST
    if mark_of(x) is True:
        return FRAMES_FIRST if frames > 1 else True
    return mark_of(x) == _CHANNELS_FIRST and samples == 1
