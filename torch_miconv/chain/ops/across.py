"""Ops that a model applies to the last axis, after it has moved the channels there.

Their `axes` are that move as it was written: all axes of a `permute`, the two of a `transpose`, or
None for `movedim(1, -1)`. A graph does not always know its ranks, so only a call can tell whether
the channels come last.
"""

from collections.abc import Callable, Sequence

from torch import Tensor


def puts_channels_last(axes: Sequence[int] | None, rank: int) -> bool:
    """A transpose also does so where it reorders the pixels, but then the result's layout is not ours."""
    if axes is None:
        return rank > 2
    if len(axes) == 2:
        return rank == 3 and sorted(axis + rank * (axis < 0) for axis in axes) == [1, 2]
    return tuple(axes) == (0, *range(2, rank), 1)


def across(function: Callable[[Tensor], Tensor], x: Tensor, axes: Sequence[int] | None) -> Tensor:
    """The function on the last axis, between the move and its inverse."""
    if axes is None:
        return function(x.movedim(1, -1)).movedim(-1, 1)
    if len(axes) == 2:
        return function(x.transpose(*axes)).transpose(*axes)
    return function(x.permute(*axes)).permute(*[list(axes).index(axis) for axis in range(len(axes))])
