"""A convolution's launch for an input of another size. See native/resizing.py."""

from typing import NamedTuple

from torch import Tensor

from torch_miconv.native.program import Launch, Origin
from torch_miconv.problem import Direction
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.geometry import Geometry
from torch_miconv.selection.dispatch import launch_for
from torch_miconv.selection.options import Options


class _Extent(NamedTuple):
    """output = (input + margin) // stride."""

    stride: int
    margin: int
    rounds: bool  # if not, the far side's padding is unknown, and so is the output where that leaves a rest
    single: bool  # whether the result has one pixel, which may broadcast


def origin_of(
    direction: Direction, g: Geometry, even: Geometry | None, last: bool, epilogue: Epilogue, options: Options
) -> Origin | None:
    """`even` is `g` itself where that is padded alike on both sides."""
    if direction is Direction.BACKWARD_WEIGHTS:
        return None
    forward = direction is Direction.FORWARD
    axes = [
        _Extent(u, 2 * low - (r - 1) * d - 1 + u, True, p == 1)
        if forward and even is g
        else _Extent(u, p * u - h, False, (p if forward else h) == 1)
        for h, r, p, u, d, low in zip(*g[4:], strict=True)
    ]
    return Origin(_launch, (direction, g._replace(input=(), output=()), axes, last, epilogue, options), True)


def _launch(
    inputs: tuple[Tensor, ...],
    direction: Direction,
    g: Geometry,
    axes: list[_Extent],
    last: bool,
    epilogue: Epilogue,
    options: Options,
) -> Launch | None:
    given, forward = tuple(inputs[0].shape[2:]), direction is Direction.FORWARD
    made = []
    for size, (stride, margin, rounds, single) in zip(given, axes, strict=True):
        result, rest = divmod(size + margin, stride) if forward else (size * stride - margin, 0)
        if min(size, result) < 1 or (result == 1) != single or (rest and not rounds):
            return None
        made.append(result)
    x, y = (given, tuple(made)) if forward else (tuple(made), given)
    return launch_for(direction, Geometry(*g[:4], x, g.filter, y, *g[7:]), inputs, last, epilogue, options)
