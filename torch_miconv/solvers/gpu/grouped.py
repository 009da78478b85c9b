"""Narrow groups on Hopper's matrix units: neighbouring groups merge into one with a block-diagonal filter."""

from torch_miconv.native.program import Program, View
from torch_miconv.passes import repacking
from torch_miconv.problem import ALIGNMENT_BYTES, Direction, Problem
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu.sm90.gemm import BAND, Gemm
from torch_miconv.solvers.gpu.sm90.solver import HopperSolver, readable, window_refusal

_MERGED_CHANNELS = 64  # the narrowest tile
_MOST_MERGED_CHANNELS = 256


def _groups_to_merge(problem: Problem) -> int | None:
    """As many as fit the narrowest tile, or else as few as make the merged groups aligned."""
    g, vector = problem.geometry, ALIGNMENT_BYTES // problem.dtype.itemsize
    c, k = g.c // g.groups, g.k // g.groups
    counts = [
        count
        for count in range(2, min(g.groups, _MOST_MERGED_CHANNELS // max(c, k)) + 1)
        if g.groups % count == 0
        and count * c % vector == 0
        and (count * k % vector == 0 or count == g.groups)
    ]
    return max(
        (count for count in counts if count * max(c, k) <= _MERGED_CHANNELS),
        default=min(counts, default=None),
    )


class Grouped(HopperSolver):
    name = "grouped"

    def shape_refusal(self, problem: Problem) -> str | None:
        g = problem.geometry
        if g.groups == 1 or g.c == g.groups:
            return "needs several groups of at least 2 input channels"
        if _groups_to_merge(problem) is None:
            return f"needs groups that merge into narrow, aligned ones, got {g.groups} of {g.c // g.groups}"
        return window_refusal(problem.direction, g)

    def lower(self, program: Program, operands: Operands, problem: Problem) -> Gemm:
        g = problem.geometry.in_3d()
        merged = g._replace(groups=g.groups // (_groups_to_merge(problem) or 1))
        first = readable(program, problem, operands.first)
        w = program.scratch(problem.dtype, merged.w_shape, channels_last=True)
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return Gemm(problem.direction, merged, first, readable(program, problem, operands.y), w)
        repacking.repack(program, problem.device, "to_diagonal", operands.w, w, group_k=g.k // g.groups)
        narrow = g.c == g.k and BAND % (g.c // g.groups) == 0 and g.c // merged.groups <= _MERGED_CHANNELS
        banded = narrow and problem.dtype.itemsize == 2
        return Gemm(problem.direction, merged, first, w, operands.result, banded=banded)

    def restore_weights(self, program: Program, operands: Operands, problem: Problem, lowered: View) -> None:
        g = problem.geometry
        repacking.repack(
            program, problem.device, "from_diagonal", operands.w, lowered, group_k=g.k // g.groups
        )
