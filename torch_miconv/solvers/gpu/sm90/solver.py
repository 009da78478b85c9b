"""What the solvers that run on the Hopper GEMM have in common."""

import abc
from collections.abc import Sequence

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Program, View
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.geometry import Geometry
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu import common, repack
from torch_miconv.solvers.gpu.common import GpuSolver
from torch_miconv.solvers.gpu.sm90 import cost, tensor_map
from torch_miconv.solvers.gpu.sm90.gemm import MAX_PHASES, Gemm, GemmConfig, gemm_units, windows_of


def window_refusal(direction: Direction, g: Geometry) -> str | None:
    """Why TMA cannot gather this direction's pixels."""
    if direction is Direction.BACKWARD_DATA and max(g.stride) > MAX_PHASES:
        return f"needs a stride of at most {MAX_PHASES}, got {max(g.stride)}"
    g = g.in_3d()
    sizes = g.output if direction is Direction.BACKWARD_DATA else g.input
    return tensor_map.im2col_refusal(sizes, windows_of(direction, g))


def readable(program: Program, problem: Problem, view: View, weights: bool = False) -> View:
    """An operand with aligned pixels: itself, or else a copy."""
    if (
        problem.aligned
        and repack.has_aligned_pixels(view)
        and not (weights and tensor_map.even_pitch(view, 2) is None)
    ):
        return view
    return repack.to_channels_last(program, problem.device, view, problem.aligned)


def gemm_in_place(program: Program, operands: Operands, problem: Problem) -> Gemm:
    """The problem as it stands, with whichever operands need it repacked."""
    first = readable(program, problem, operands.first)
    second = readable(program, problem, operands.second, weights=operands.second is operands.w)
    return Gemm(problem.direction, problem.geometry.in_3d(), first, second, operands.result)


class HopperSolver(GpuSolver[GemmConfig]):
    @abc.abstractmethod
    def lower(self, program: Program, operands: Operands, problem: Problem) -> Gemm:
        """Append the steps that prepare the operands, and return the GEMM over them."""

    def restore_weights(self, program: Program, operands: Operands, problem: Problem, lowered: View) -> None:
        """Append the step that makes the weight gradient, where the GEMM wrote it in a form of its own."""
        raise NotImplementedError

    def limits(self, problem: Problem) -> str | None:
        if problem.device.architecture != "sm_90":
            return f"needs a Hopper GPU (sm_90), got {problem.device.architecture}"
        if problem.dtype.itemsize != 2 and not problem.tf32:
            return f"needs bfloat16, float16 or float32 with TF32 allowed, got strict {problem.dtype}"
        return super().limits(problem)

    def estimate(self, problem: Problem) -> dict[GemmConfig, float]:
        program = Program()
        operands = Operands(program, problem)
        with repack.phases_in_channels_last(program, operands, problem):
            gemm = self.lower(program, operands, problem)
        repacking = (
            len(program.steps) * common.LAUNCH_SECONDS
            + 2 * program.workspace_bytes / common.MEMORY_BYTES_PER_SECOND
        )
        epilogue = problem.epilogue
        found = cost.estimates(gemm, problem.device.cores, epilogue.statistics, epilogue.add is not None)
        return {config: seconds + repacking for config, seconds in found.items()}

    def emit(self, program: Program, operands: Operands, problem: Problem, config: GemmConfig) -> None:
        with repack.phases_in_channels_last(program, operands, problem):
            gemm = self.lower(program, operands, problem)
            gemm.emit(program, operands, problem, config)
        if gemm.result is not operands.result:
            self.restore_weights(program, operands, problem, gemm.result)

    def units(self, device: Device) -> Sequence[Unit]:
        return (repack.repack_unit(device), *gemm_units(device)) if device.architecture == "sm_90" else ()
