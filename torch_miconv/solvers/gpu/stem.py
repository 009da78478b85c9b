"""Convolutions with very few input channels, on Hopper.

The padded image is folded, space to depth, so that the stride becomes 1. A tensor map with overlapping
strides then presents all the pixels under one filter row as a single wide pixel. A 7×7 stride-2 filter over
3 channels thus becomes a 4×1 filter over 64.
"""

import itertools
import math
from typing import NamedTuple

from torch_miconv.native.program import Program, View
from torch_miconv.passes import repacking
from torch_miconv.problem import ALIGNMENT_BYTES, Direction, Problem
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import Sizes, ceil_div
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu.sm90.gemm import Gemm
from torch_miconv.solvers.gpu.sm90.solver import HopperSolver, readable, window_refusal
from torch_miconv.solvers.gpu.sm90.tensor_map import LINE_BYTES

_MAX_CHANNELS = 16
# Writing and reading back a byte of the folded image costs as much as loading this many from L2.
_FOLDED_BYTE_COST = 6


class Folding(NamedTuple):
    block: Sizes  # the pixels that become one
    channels: int  # of a folded pixel, padded to whole vectors
    filter: Sizes  # in folded pixels
    image: Sizes
    geometry: Geometry  # over the wide pixels


def _folding(g: Geometry, block: Sizes, itemsize: int) -> Folding:
    vector = ALIGNMENT_BYTES // itemsize
    channels = ceil_div(math.prod(block) * g.c, vector) * vector
    filter_ = tuple(map(ceil_div, g.filter, block))
    image = tuple(p + r - 1 for p, r in zip(g.output, filter_, strict=True))
    wide = g._replace(
        c=channels * filter_[2],
        input=(*image[:2], g.output[2]),
        filter=(*filter_[:2], 1),
        stride=(1, 1, 1),
        pad_low=(0, 0, 0),
    )
    return Folding(block, channels, filter_, image, wide)


def _best_folding(problem: Problem) -> Folding:
    """Depth and height each fold by their stride, or by the whole filter, which repeats pixels."""
    g, itemsize = problem.geometry.in_3d(), problem.dtype.itemsize
    least = tuple(map(min, g.stride, g.filter))

    def bytes_moved_per_output(folding: Folding) -> int:
        lines = folding.geometry.taps * ceil_div(folding.geometry.c * itemsize, LINE_BYTES)
        return lines * LINE_BYTES + folding.channels * itemsize * _FOLDED_BYTE_COST

    blocks = itertools.product({least[0], g.filter[0]}, {least[1], g.filter[1]}, least[2:])
    foldings = (_folding(g, block, itemsize) for block in blocks)
    # A folded image that repeats pixels must stay smaller than y, to bound the workspace.
    return min((f for f in foldings if f.block == least or f.channels <= g.k), key=bytes_moved_per_output)


class Stem(HopperSolver):
    name = "stem"

    def shape_refusal(self, problem: Problem) -> str | None:
        g = problem.geometry
        if problem.direction is Direction.BACKWARD_DATA:
            return "leaves backward-data to the implicit GEMM"
        if g.c > _MAX_CHANNELS or g.groups > 1:
            return (
                f"needs one group of at most {_MAX_CHANNELS} input channels, got {g.groups} with {g.c} in all"
            )
        if g.taps == 1 or max(g.dilation) > 1:
            return "needs a filter larger than 1×1 and no dilation"
        return window_refusal(problem.direction, _best_folding(problem).geometry)

    def lower(self, program: Program, operands: Operands, problem: Problem) -> Gemm:
        g, folding = problem.geometry.in_3d(), _best_folding(problem)
        x = program.scratch(problem.dtype, (g.n, folding.channels, *folding.image), channels_last=True)
        w = program.scratch(problem.dtype, (g.k, folding.channels, *folding.filter), channels_last=True)
        repacking.repack(
            program, problem.device, "fold", operands.x, x, block=folding.block, step=g.stride, pad=g.pad_low
        )
        wide_x, wide_w = (
            x._replace(sizes=folding.geometry.x_shape),
            w._replace(sizes=folding.geometry.w_shape),
        )
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return Gemm(
                problem.direction, folding.geometry, wide_x, readable(program, problem, operands.y), wide_w
            )
        self._fold_weights(program, problem, "fold", operands.w, w, folding)
        return Gemm(problem.direction, folding.geometry, wide_x, wide_w, operands.result)

    def restore_weights(self, program: Program, operands: Operands, problem: Problem, lowered: View) -> None:
        folding = _best_folding(problem)
        folded = lowered._replace(sizes=(problem.geometry.k, folding.channels, *folding.filter))
        self._fold_weights(program, problem, "unfold", operands.w, folded, folding)

    @staticmethod
    def _fold_weights(
        program: Program, problem: Problem, kernel: str, w: View, folded: View, folding: Folding
    ) -> None:
        repacking.repack(
            program, problem.device, kernel, w, folded, block=folding.block, step=folding.block, pad=(0, 0, 0)
        )
