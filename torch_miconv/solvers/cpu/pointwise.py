"""1×1 convolutions: igemm's main loop with one tap, over pixels that are merged into long rows."""

import math
from collections.abc import Iterable, Sequence

from torch_miconv.native.extension import Unit
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div, even_part
from torch_miconv.solvers.base import Packing
from torch_miconv.solvers.cpu.igemm import Igemm
from torch_miconv.solvers.cpu.layer import Layer
from torch_miconv.solvers.cpu.tiled import DTYPES, Boxes, Columns, Tiling, WorkPlan, share, unit_of

_FEW_PIXELS = 2  # the tile of a tiling for csrc/cpu/few_pixels.cpp
_MOST_PIXELS, _MOST_CHANNELS = 4, 1 << 15


class Pointwise(Igemm):
    name = "pointwise"

    def shape_limits(self, problem: Problem) -> str | None:
        g = problem.geometry
        return None if g.taps == 1 else f"needs a filter of one tap, got {'×'.join(map(str, g.filter))}"

    def kernel_for(self, problem: Problem, config: Tiling) -> tuple[Unit, str]:
        if config.tile != _FEW_PIXELS:
            return super().kernel_for(problem, config)
        suffix = "_weights" * (problem.direction is Direction.BACKWARD_WEIGHTS)
        return unit_of("few_pixels", problem.device, problem.dtype, 1), f"few_pixels{suffix}"

    def units(self, device: Device) -> Sequence[Unit]:
        return [*super().units(device), *(unit_of("few_pixels", device, dtype, 1) for dtype in DTYPES)]

    def packing(self, problem: Problem, config: Tiling) -> Packing | None:
        return None if config.tile == _FEW_PIXELS else super().packing(problem, config)

    def tilings(self, problem: Problem, layer: Layer) -> Iterable[Tiling]:
        yield from super().tilings(problem, layer)
        g, pixels = layer.geometry, math.prod(layer.cells)
        plain = g.groups == 1 and g.input == g.output and max(g.stride) == 1 and not any(g.pad_low)
        readable = layer.direction is Direction.BACKWARD_WEIGHTS or 1 in problem.second_strides[:2]
        if plain and readable and pixels <= _MOST_PIXELS and layer.channels <= _MOST_CHANNELS:
            vectors = ceil_div(layer.columns, layer.lanes)
            block = even_part(vectors, min(ceil_div(vectors, layer.cores), 512))
            yield Tiling(1, block, layer.channels, pixels, tile=_FEW_PIXELS)

    def plan(self, problem: Problem, layer: Layer, tiling: Tiling) -> WorkPlan:
        if tiling.tile != _FEW_PIXELS:
            return super().plan(problem, layer, tiling)
        vectors, x_vectors = ceil_div(layer.columns, layer.lanes), ceil_div(layer.channels, layer.lanes)
        cycles = tiling.block * (layer.channels * (1 + 1.3 * tiling.box) + 4 * layer.lanes * tiling.box)
        scratch = tiling.box * (vectors + x_vectors) * layer.lanes
        work = share(layer, ceil_div(vectors, tiling.block), cycles, scratch)
        return WorkPlan(*work, Columns.of(layer), Boxes.of(layer.cells, tiling.box), {})
