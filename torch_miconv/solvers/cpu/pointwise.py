"""1×1 convolutions: igemm's main loop with one tap, over pixels that are merged into long rows."""

from torch_miconv.problem import Problem
from torch_miconv.solvers.cpu.igemm import Igemm


class Pointwise(Igemm):
    name = "pointwise"

    def shape_limits(self, problem: Problem) -> str | None:
        g = problem.geometry
        return None if g.taps == 1 else f"needs a filter of one tap, got {'×'.join(map(str, g.filter))}"
