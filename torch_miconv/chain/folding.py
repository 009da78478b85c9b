"""The filter of a transposed convolution that does a nearest upsampling and the convolution after it.

Each of its taps is the sum of the taps which meet the same pixel: the flipped sums over a sliding window. So
is the gradient, with the window kept inside.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_miconv.conv.checks import runs_eagerly
from torch_miconv.native.launch_graph import run
from torch_miconv.passes.tap_sums import MOST_ELEMENTS, tap_sums_launch
from torch_miconv.problem.epilogue import accumulator_dtype
from torch_miconv.problem.layout import Sizes
from torch_miconv.support import torch_state


def folded_filter(weight: Tensor, steps: Sizes, groups: int) -> Tensor:
    return _tap_sums(weight, tuple(steps), True).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def _tap_sums(x: Tensor, steps: Sizes, grows: bool) -> Tensor:
    is_plain = x.is_cuda and runs_eagerly(x, x) and torch_state.has_memory(x)
    if is_plain and 0 < x.numel() * math.prod(steps) <= MOST_ELEMENTS:
        return _TapSums.apply(x, steps, grows)
    sums = x.to(accumulator_dtype(x.dtype))
    if grows:
        sums = F.pad(sums, [step - 1 for step in reversed(steps) for _ in range(2)])
    for axis, step in enumerate(steps, 2):
        taps = sums.shape[axis] - step + 1
        sums = sum([sums.narrow(axis, at, taps) for at in range(1, step)], sums.narrow(axis, 0, taps))
    return sums.flip(*range(2, x.dim())).to(x.dtype)


class _TapSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, steps: Sizes, grows: bool) -> Tensor:
        ctx.inverse = steps, not grows
        return run(tap_sums_launch(x.shape, x.stride(), x.dtype, x.device, steps, grows), (x,))[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _tap_sums(gradient, *ctx.inverse), None, None
