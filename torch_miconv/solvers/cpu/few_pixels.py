"""The plans of csrc/cpu/few_pixels.cpp, which reads the weights as they lie."""

import math
from collections.abc import Iterable

from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.layout import ceil_div, even_part, is_dense
from torch_miconv.solvers.cpu.layer import Layer
from torch_miconv.solvers.cpu.tiled import Boxes, Columns, Tiling, WorkPlan, share

TILE = 2  # that marks such a tiling
_MOST_PIXELS, _MOST_TERMS = 4, 1 << 15


def _takes(problem: Problem, layer: Layer) -> bool:
    g, strides = layer.geometry, problem.second_strides
    if g.groups > 1 or math.prod(layer.cells) > _MOST_PIXELS or g.taps * layer.channels > _MOST_TERMS:
        return False
    if g.taps > 1:
        dense = is_dense(problem.shapes[1], strides) or is_dense(problem.shapes[1], strides, True)
        return dense and layer.direction is Direction.FORWARD and layer.addressable(problem.first_strides)
    plain = g.input == g.output and max(g.stride) == 1 and not any(g.pad_low)
    return plain and (layer.direction is Direction.BACKWARD_WEIGHTS or 1 in strides[:2])


def tilings(problem: Problem, layer: Layer) -> Iterable[Tiling]:
    if _takes(problem, layer):
        vectors = ceil_div(layer.columns, layer.lanes)
        block = even_part(vectors, min(ceil_div(vectors, layer.cores), 512))
        yield Tiling(1, block, layer.channels, math.prod(layer.cells), tile=TILE)


def plan(layer: Layer, tiling: Tiling) -> WorkPlan:
    taps, lanes = layer.geometry.taps, layer.lanes
    vectors, terms = ceil_div(layer.columns, lanes), taps * layer.channels
    cycles = tiling.block * (terms * (1 + 1.3 * tiling.box) + 4 * lanes * tiling.box)
    cycles += (taps > 1) * tiling.box * (2 * terms + 10 * taps)
    scratch = tiling.box * (vectors + ceil_div(terms, lanes)) * lanes
    work = share(layer, ceil_div(vectors, tiling.block), cycles, scratch)
    return WorkPlan(*work, Columns.of(layer), Boxes.of(layer.cells, tiling.box), {})
