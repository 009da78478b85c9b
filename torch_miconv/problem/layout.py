"""Memory formats, worked out from sizes and strides alone."""

import itertools
from collections.abc import Sequence

Sizes = tuple[int, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_part(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest, nearly equal parts of `total` that are multiples and at most about `most`."""
    parts = ceil_div(total, max(most - most % multiple, multiple))
    return min(total, ceil_div(total, parts * multiple) * multiple)


def _fastest_first(rank: int, channels_last: bool) -> Sequence[int]:
    return (1, *range(rank - 1, 1, -1), 0) if channels_last else range(rank - 1, -1, -1)


def dense_strides(sizes: Sizes, channels_last: bool = False) -> Sizes:
    """The strides of a tensor [N, C, *spatial] with no gaps."""
    strides = [0] * len(sizes)
    step = 1
    for axis in _fastest_first(len(sizes), channels_last):
        strides[axis] = step
        step *= max(sizes[axis], 1)
    return tuple(strides)


def is_dense(sizes: Sizes, strides: Sizes, channels_last: bool = False) -> bool:
    """Whether the elements lie as in that format. The stride of a size-1 axis does not matter."""
    wanted = dense_strides(sizes, channels_last)
    return all(size == 1 or a == b for size, a, b in zip(sizes, strides, wanted, strict=True))


def even_step(sizes: Sizes, strides: Sizes) -> int | None:
    """The one stride that steps through all these axes in order, or None if there is none."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0


def pixel_pitch(sizes: Sizes, strides: Sizes) -> int | None:
    """The one stride that steps through the pixels of all samples, if there is one. Zero for a lone pixel."""
    return even_step((sizes[0], *sizes[2:]), (strides[0], *strides[2:]))


def extent(sizes: Sizes, strides: Sizes) -> int:
    """The number of elements of memory from a tensor's first to its last."""
    return 0 if 0 in sizes else 1 + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))


def suggests_channels_last(sizes: Sizes, strides: Sizes) -> bool:
    """The verdict of ATen's `suggest_memory_format`, which settles ambiguous strides as channels-first."""
    if len(sizes) not in (4, 5) or strides[1] == 0:
        return False
    reach = 0
    for axis in _fastest_first(len(sizes), channels_last=True):
        if sizes[axis] == 0 or strides[axis] < reach or (axis == 0 and reach == strides[1]):
            return False
        reach = strides[axis] * sizes[axis]
    return True


def three_axes(values: Sizes, fill: int) -> Sizes:
    """Per-axis values as (depth, height, width), which is how every kernel sees 1-D and 2-D data."""
    return (fill,) * (3 - len(values)) + values
