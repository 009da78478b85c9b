"""1×1 convolutions: igemm's main loop with one tap, over pixels that are merged into long rows."""

from collections.abc import Iterable

from torch_miconv.problem import Problem
from torch_miconv.solvers.cpu import few_pixels
from torch_miconv.solvers.cpu.igemm import Igemm
from torch_miconv.solvers.cpu.layer import Layer
from torch_miconv.solvers.cpu.tiled import Tiling


class Pointwise(Igemm):
    name = "pointwise"

    def shape_limits(self, problem: Problem) -> str | None:
        g = problem.geometry
        return None if g.taps == 1 else f"needs a filter of one tap, got {'×'.join(map(str, g.filter))}"

    def tilings(self, problem: Problem, layer: Layer) -> Iterable[Tiling]:
        return [*super().tilings(problem, layer), *few_pixels.tilings(problem, layer)]
