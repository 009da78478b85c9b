"""The `halo` solver."""

from collections.abc import Sequence

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Program, View
from torch_miconv.passes import repacking
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.common import GpuSolver
from torch_miconv.solvers.gpu.halo import gather, weight_gradient
from torch_miconv.solvers.gpu.halo.gather import GatherPlan
from torch_miconv.solvers.gpu.halo.ring import STREAMING, HaloConfig, comes_in_squares, halo_unit
from torch_miconv.solvers.gpu.halo.weight_gradient import GradientPlan
from torch_miconv.solvers.gpu.sm90.solver import readable, wgmma_refusal

_MOST_NARROWER_SIDE, _MOST_WIDER_SIDE, _MOST_STRIDE = 96, 384, 8


def _sources(program: Program, operands: Operands, problem: Problem) -> list[View]:
    """The operands that are images, repacked where need be."""
    images = (operands.first, operands.second)[: 1 + (problem.direction is Direction.BACKWARD_WEIGHTS)]
    return [
        view if comes_in_squares(problem, index) else readable(program, problem, view)
        for index, view in enumerate(images)
    ]


class Halo(GpuSolver[HaloConfig]):
    name = "halo"

    def limits(self, problem: Problem) -> str | None:
        return wgmma_refusal(problem) or super().limits(problem)

    def shape_refusal(self, problem: Problem) -> str | None:
        g = problem.geometry
        if g.groups > 1 or min(g.c, g.k) > _MOST_NARROWER_SIDE or max(g.c, g.k) > _MOST_WIDER_SIDE:
            return f"needs one group, of at most {_MOST_NARROWER_SIDE} by {_MOST_WIDER_SIDE} channels"
        if max(g.stride) > _MOST_STRIDE:
            return f"needs a stride of at most {_MOST_STRIDE}, got {max(g.stride)}"
        return (
            None if self._estimates(problem) else "needs a smaller filter, for its tiles to fit shared memory"
        )

    def config_fits(self, problem: Problem, config: HaloConfig) -> bool:
        return config in gather.configs(problem) and GatherPlan(problem, config).fits()

    def stores_whole(self, problem: Problem) -> bool:
        return not common.has_sample_vectors(problem)

    def least_cost(self, problem: Problem) -> float:
        return 1.5 * common.LAUNCH_SECONDS + common.memory_seconds(problem) * STREAMING

    def estimate(self, problem: Problem) -> dict[HaloConfig, float]:
        program = Program()
        _sources(program, Operands(program, problem, whole=True), problem)
        weights = problem.direction is Direction.BACKWARD_WEIGHTS
        kind = GradientPlan if weights else GatherPlan
        plans = (
            kind(problem, config) for config in (weight_gradient if weights else gather).configs(problem)
        )
        return {
            plan.config: plan.seconds() + common.repacking_seconds(program) for plan in plans if plan.fits()
        }

    def emit(self, program: Program, operands: Operands, problem: Problem, config: HaloConfig) -> None:
        sources = _sources(program, operands, problem)
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            GradientPlan(problem, config).emit(program, sources[0], sources[1], operands.result)
        else:
            GatherPlan(problem, config).emit(program, operands, sources[0])

    def units(self, device: Device) -> Sequence[Unit]:
        kinds = ((False, False), (False, True), (True, False))
        own = [halo_unit(device, dtype, *kind) for dtype in common.MATRIX_DTYPES for kind in kinds]
        return (repacking.repack_unit(device), *own) if common.is_hopper(device) else ()
