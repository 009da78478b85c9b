"""A problem as the CPU kernels see it. csrc/cpu/window.h explains cells, phases and slabs."""

import functools
import math
from typing import NamedTuple

import torch

from torch_miconv.native.program import View
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import Sizes, ceil_div, even_step

LANES = {"avx512": 16, "avx2": 8, "portable": 4}


class Layer(NamedTuple):
    geometry: Geometry  # in 3-D, with the pixels of a plain 1×1 convolution along the width
    direction: Direction
    dtype: torch.dtype
    cores: int
    lanes: int
    registers: int  # for vectors
    narrow_core: (
        bool  # AVX-512 without its bfloat16 part: an Intel core that issues 4 or 5 instructions at once
    )
    columns: int  # per group: the channels that lie along the lanes
    channels: int  # per group: the other ones
    cells: Sizes  # along the batch, depth, height and width
    strides: Sizes  # source positions per cell
    phases: Sizes  # result positions per cell
    reach: Sizes  # the source positions that a cell's taps span
    overhangs: bool  # whether some cell reads padding
    first_last: bool  # whether the first operand's channels are adjacent
    other_last: bool  # the same for the result, or for y in the weight gradient

    def slab_pixels(self, box: Sizes) -> int:
        axes = zip(box[1:], self.strides, self.reach, self.geometry.filter, strict=True)
        return box[0] * math.prod(min((size - 1) * u + reach, size * taps) for size, u, reach, taps in axes)

    def adjacent_rows(self, box: Sizes) -> tuple[int, int]:
        """At most how many rows a slab has whose cells are adjacent, and how long they are."""
        stride, reach, taps = self.strides[2], self.reach[2], self.geometry.filter[2]
        by_step = min(stride, reach), box[3] + (reach - 1) // stride
        segments, length = min(by_step, (taps, box[3]), key=math.prod)
        return self.slab_pixels((*box[:3], 1)) // min(reach, taps) * segments, length

    def spans(self, box: Sizes) -> int:
        """At most how many cover a box; see csrc/cpu/spans.h."""
        by_rows = math.prod(box[:3]) * ceil_div(box[3], self.lanes)
        return min(by_rows, ceil_div(math.prod(self.adjacent_rows(box)), self.lanes))

    def addressable(self, strides: Sizes) -> bool:
        """Whether a kernel can count its way through the padding of a tensor without overflow."""
        g = self.geometry
        return max(*g.stride, *self.reach, *g.pad_low) * max(strides) < 1 << 50

    def shaped(self, view: View) -> View:
        """A view of x or y, with the pixels merged as in `geometry`."""
        g = self.geometry
        if g.taps > 1 or view.sizes in (g.x_shape, g.y_shape) or not _is_plain(g):
            return view
        step = next(
            (s for n, s in zip(view.sizes[:1:-1], view.strides[:1:-1], strict=True) if n > 1), view.strides[0]
        )
        return view._replace(sizes=(g.n, view.sizes[1], *g.input), strides=(*view.strides[:2], 0, 0, step))


def _is_plain(g: Geometry) -> bool:
    return g.input == g.output and g.taps == 1 and max(g.stride) == 1 and not any(g.pad_low)


def _merge_pixels(g: Geometry, strides: tuple[Sizes, Sizes], merge_batch: bool) -> Geometry:
    """Long rows of pixels can be cut anywhere, so that no tile is left half empty."""
    for n, sizes in ((1, (g.n, *g.input)), (g.n, (1, *g.input)))[not merge_batch :]:
        if all(even_step(sizes, (each[0], *each[2:])) is not None for each in strides):
            row = (1, 1, math.prod(sizes))
            return g.in_3d()._replace(n=n, input=row, output=row)
    return g.in_3d()


def uses_dot_product(problem: Problem) -> bool:
    """A stem with a small filter would spend more time on staging pairs than they save, and is widened.

    So is every layer on a core with AMX, whose dot product is slower than its float32 multiply-adds.
    """
    g = problem.geometry
    worthwhile = (g.c // g.groups > 4 or g.taps > 16) and not problem.device.amx
    return problem.dtype == torch.bfloat16 and problem.device.bf16_dot and worthwhile


@functools.lru_cache(16)
def layer_of(problem: Problem) -> Layer:
    given, direction = problem.geometry, problem.direction
    gradient = direction is Direction.BACKWARD_WEIGHTS
    strides = (problem.first_strides, problem.second_strides if gradient else problem.result_strides)
    # The weight gradient's dot product pairs images, so it needs to tell them apart.
    merge_batch = not (gradient and uses_dot_product(problem))
    g = _merge_pixels(given, strides, merge_batch) if _is_plain(given) else given.in_3d()
    ones: Sizes = (1, 1, 1)
    reach = tuple((r - 1) * d + 1 for r, d in zip(g.filter, g.dilation, strict=True))
    if direction is Direction.BACKWARD_DATA:
        columns, channels, steps, phases = g.c, g.k, ones, g.stride
        cells = tuple(map(ceil_div, g.input, g.stride))
        lowest = [-((e - 1 - low) // u) for e, low, u in zip(reach, g.pad_low, g.stride, strict=True)]
        highest = tuple(map(ceil_div, g.pad_low, g.stride))
        reach = tuple(high - low + 1 for low, high in zip(lowest, highest, strict=True))
        overhangs = min(lowest) < 0 or any(
            n + h > p for n, h, p in zip(cells, highest, g.output, strict=True)
        )
    else:
        columns, channels, steps, phases, cells = g.k, g.c, g.stride, ones, g.output
        overhangs = max(*g.pad_low, *g.pad_high) > 0
    return Layer(
        g,
        direction,
        problem.dtype,
        problem.device.cores,
        LANES[problem.device.isa],
        32 if problem.device.isa == "avx512" or problem.device.architecture in ("aarch64", "arm64") else 16,
        problem.device.isa == "avx512" and not problem.device.bf16_dot,
        columns // g.groups,
        channels // g.groups,
        (g.n, *cells),
        steps,
        phases,
        reach,
        overhangs,
        strides[0][1] == 1 or problem.shapes[0][1] == 1,
        strides[1][1] == 1 or columns == 1,
    )
