"""Implicit GEMM on Hopper: TMA gathers the pixels, and wgmma multiplies them."""

import math

from torch_miconv.native.program import Program
from torch_miconv.problem import ALIGNMENT_BYTES, Problem
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu.common import MAX_COUNT
from torch_miconv.solvers.gpu.sm90.gemm import HALO_LINES, Gemm, GemmConfig
from torch_miconv.solvers.gpu.sm90.solver import HopperSolver, gemm_in_place, window_refusal


class IgemmSm90(HopperSolver):
    name = "igemm_sm90"

    def shape_refusal(self, problem: Problem) -> str | None:
        g, vector = problem.geometry, ALIGNMENT_BYTES // problem.dtype.itemsize
        c, k = g.c // g.groups, g.k // g.groups
        if g.groups > 1 and (c % vector or k % vector):
            return f"needs each group's channels divisible by {vector}, got {c} and {k}"
        return window_refusal(problem.direction, g)

    def config_fits(self, problem: Problem, config: GemmConfig) -> bool:
        """The number of pixels bears on no config, as long as they still fit 32 bits with their halos."""
        g = problem.geometry
        small = HALO_LINES * g.n * max(math.prod(g.input), math.prod(g.output)) < MAX_COUNT
        return small and not self.shape_refusal(problem)

    def lower(self, program: Program, operands: Operands, problem: Problem) -> Gemm:
        return gemm_in_place(program, operands, problem)
