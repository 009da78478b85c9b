"""A norm and its activation, applied by the haloed tiles of the layer after them. See halo/prologue.h."""

from collections.abc import Sequence

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Program
from torch_miconv.passes.pass_program import MAP_FIELDS
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.solvers.base import Operands, own_share
from torch_miconv.solvers.gpu.halo import gather
from torch_miconv.solvers.gpu.halo.gather import GatherPlan
from torch_miconv.solvers.gpu.halo.ring import HaloConfig, halo_unit
from torch_miconv.solvers.gpu.halo.solver import Halo
from torch_miconv.solvers.merged.base import DTYPES, OCTET, SeveralLayers, folding_unit

ACTIVATIONS = ("identity", "relu", "leaky_relu", "silu")
_HALO = Halo()


class HaloPrologue(SeveralLayers):
    """Its problems are those of the convolution, on the pass's own input, which is channels-last."""

    name = "halo_prologue"
    most_share = 0.9

    def estimates(self, problem: Problem, activation: str) -> dict[HaloConfig, float]:
        readable = problem.aligned and problem.shapes[0][1] % OCTET == 0
        if not (readable and problem.dtype in DTYPES and activation in ACTIVATIONS):
            return {}
        if problem.direction is Direction.BACKWARD_WEIGHTS or _HALO.refusal(problem):
            return {}
        own = problem if _HALO.stores_whole(problem) else own_share(problem)
        plans = (GatherPlan(own, config, activation) for config in gather.configs(own))
        return {plan.config: plan.seconds() for plan in plans if plan.fits()}

    def program(self, problem: Problem, activation: str, config: HaloConfig) -> Program:
        """It takes the convolution's inputs, and then the maps."""
        program = Program()
        operands = Operands(program, problem, _HALO.stores_whole(problem))
        maps = program.input(torch.float32, (*problem.shapes[0][:2], MAP_FIELDS))
        GatherPlan(operands.problem, config, activation).emit(program, operands, operands.first, maps)
        operands.finish()
        return program

    def units(self, device: Device) -> Sequence[Unit]:
        own = (
            halo_unit(device, dtype, False, tallies, True) for dtype in DTYPES for tallies in (False, True)
        )
        return [*own, folding_unit(device)]
