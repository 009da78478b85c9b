"""PyTorch's own convolution as a solver, with our pass for the epilogue.

It takes part when the user names it, and on a card that we have not measured.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_miconv.native.program import Launch
from torch_miconv.passes import norm
from torch_miconv.passes.frame import Frame, is_readable
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.epilogue import Epilogue, Scalars
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import dense_strides
from torch_miconv.solvers.base import NoConfig, Solver
from torch_miconv.support import torch_state

_backward = torch.ops.aten.convolution_backward.default


def stock_sums(
    direction: Direction, g: Geometry, channels_last: bool, like: Tensor | None = None
) -> Callable[[Tensor, Tensor], Tensor]:
    """From a direction's operands to its bare sums, by the call that PyTorch's autograd would make.

    A backward call reads the shape and format of its result from a tensor: `like`, or else an empty one.
    """
    x_shape, padding, amounts = g.x_shape, g.pad_low, []
    if not g.has_even_padding:  # pad x here instead
        sides = list(zip(g.pad_low, g.pad_high, strict=True))
        x_shape = (g.n, g.c, *(h + sum(pair) for h, pair in zip(g.input, sides, strict=True)))
        padding, amounts = (0,) * len(sides), [amount for pair in reversed(sides) for amount in pair]
    settings = (g.stride, padding, g.dilation, False, (0,) * len(padding), g.groups)
    x_layout = (x_shape, dense_strides(x_shape, channels_last))
    w_layout = (g.w_shape, dense_strides(g.w_shape, channels_last))

    def forward(x: Tensor, w: Tensor) -> Tensor:
        return torch.convolution(pad(x, amounts) if amounts else x, w, None, *settings)

    def backward_data(y: Tensor, w: Tensor) -> Tensor:
        x = y.new_empty_strided(*x_layout) if like is None or amounts else like
        x = _backward(y, x, w, None, *settings, (True, False, False))[0]
        return pad(x, [-amount for amount in amounts]) if amounts else x

    def backward_weights(x: Tensor, y: Tensor) -> Tensor:
        x = pad(x, amounts) if amounts else x
        w = y.new_empty_strided(*w_layout) if like is None else like
        return _backward(y, x, w, None, *settings, (False, True, False))[1]

    return dict(zip(Direction, (forward, backward_data, backward_weights), strict=True))[direction]


class Stock(Solver[NoConfig]):
    name = "torch"
    device_types = ("cpu", "cuda")

    def refusal(self, problem: Problem) -> str | None:
        if any(0 in shape for shape in problem.shapes):
            return "needs tensors that are not empty"
        return None

    def tier(self, problem: Problem) -> int:
        return 1

    def primary_configs(self, problem: Problem) -> Sequence[NoConfig]:
        return (NoConfig(),)

    def cost(self, problem: Problem, config: NoConfig) -> float:
        """Unknown, so only timing can prefer it to a kernel of ours other than `naive`."""
        return math.inf

    def prepare(self, problem: Problem, config: NoConfig) -> Launch:
        sums, asked = _laid_out_sums(problem), problem.epilogue
        epilogue = asked._replace(keep_sums=False)
        if asked._replace(bias=None, statistics=False) == Epilogue():  # the caller then takes the moments
            return functools.partial(_with_bias, sums)
        strides = (
            None if problem.aligned else problem.result_strides
        )  # the pass for slices needs no alignment

        def launch(inputs: tuple[Tensor, ...], scalars: tuple[float, ...] = Scalars()) -> list[Tensor]:
            bare = sums(*inputs[:2])
            finish = norm.forward_launch(
                Frame.of(bare, problem.channels_last), epilogue, None, False, strides
            )
            outputs = finish((bare, *inputs[2:]), scalars)
            if asked.keep_sums:
                outputs.insert(not asked.destination_strides, bare)
            return outputs

        return launch


def _laid_out_sums(problem: Problem) -> Callable[[Tensor, Tensor], Tensor]:
    """PyTorch has no channels-last format in 1-D, so such data goes as an image of one row."""
    g, shape, strides = problem.geometry, problem.shapes[2], problem.result_strides
    as_row = len(g.input) == 1 and problem.channels_last
    if as_row:
        g = Geometry._make((*g[:4], *(values[1:] for values in g.in_3d()[4:])))
    sums = stock_sums(problem.direction, g, problem.channels_last)

    def laid_out(first: Tensor, second: Tensor) -> Tensor:
        if first.requires_grad or second.requires_grad:
            first, second = first.detach(), second.detach()
        with torch_state.without_autocast():
            result = (
                sums(first.unsqueeze(2), second.unsqueeze(2)).squeeze(2) if as_row else sums(first, second)
            )
        if result.stride() != strides:
            if not is_readable(result, problem.channels_last):
                return result.new_empty_strided(shape, strides).copy_(result)
            result = result.as_strided(shape, strides)  # those of an axis of one may differ
        return result.detach()  # so that autograd sees no view

    return laid_out


def _with_bias(
    sums: Callable[[Tensor, Tensor], Tensor],
    inputs: tuple[Tensor, ...],
    scalars: tuple[float, ...] = Scalars(),
) -> list[Tensor]:
    """As stock does it, with no kernel of ours."""
    result, given = sums(*inputs[:2]), Scalars(*scalars[: len(Scalars._fields)])
    if given.conv_scale != 1:
        result.mul_(given.conv_scale)
    for bias in inputs[2:]:
        result.add_(bias.detach().view(-1, *[1] * (result.dim() - 2)))
    if (given.gain, given.offset) != (1, 0):
        result.mul_(given.gain).add_(given.offset)
    return [result]
