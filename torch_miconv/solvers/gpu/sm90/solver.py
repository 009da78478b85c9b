"""What the solvers that run on the Hopper GEMM have in common."""

import abc
from collections.abc import Sequence

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Program, View
from torch_miconv.passes import repacking
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import pixel_pitch
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu import common, repack
from torch_miconv.solvers.gpu.common import MAX_COUNT, GpuSolver
from torch_miconv.solvers.gpu.sm90 import cost, tensor_map
from torch_miconv.solvers.gpu.sm90.gemm import MAX_PHASES, Gemm, GemmConfig, gemm_units, windows_of

_LEAST_COPIED_WEIGHTS = 2**18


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
        and repacking.has_aligned_pixels(view)
        and not (weights and tensor_map.even_pitch(view, 2) is None)
    ):
        return view
    return repack.to_channels_last(program, problem.device, view, problem.aligned)


def _scatters(problem: Problem, result: View) -> bool:
    """Whether to store a weight gradient's elements one by one would take longer than a copy of it."""
    movable = (
        result.sizes[1] % repacking.vector_elements(result) == 0 and result.numel >= _LEAST_COPIED_WEIGHTS
    )
    return problem.direction is Direction.BACKWARD_WEIGHTS and result.strides[1] != 1 and movable


def gemm_in_place(program: Program, operands: Operands, problem: Problem) -> Gemm:
    """The problem as it stands, with whichever operands need it repacked."""
    first = readable(program, problem, operands.first)
    second = readable(program, problem, operands.second, weights=operands.second is operands.w)
    result = operands.result
    if _scatters(problem, result):
        result = program.scratch(result.dtype, result.sizes, channels_last=True)
    return Gemm(problem.direction, problem.geometry.in_3d(), first, second, result)


def wgmma_refusal(problem: Problem) -> str | None:
    return common.hopper_refusal(problem.device) or common.precision_refusal(problem)


class HopperSolver(GpuSolver[GemmConfig]):
    @abc.abstractmethod
    def lower(self, program: Program, operands: Operands, problem: Problem) -> Gemm:
        """Append the steps that prepare the operands, and return the GEMM over them."""

    def restore_weights(self, program: Program, operands: Operands, problem: Problem, lowered: View) -> None:
        """Append the step that makes the weight gradient, where the GEMM wrote it in another form."""
        repacking.transpose(program, problem.device, "from_channels_last", operands.w, lowered, aligned=True)

    def limits(self, problem: Problem) -> str | None:
        return wgmma_refusal(problem) or super().limits(problem)

    def stores_whole(self, problem: Problem) -> bool:
        """The tensors may differ in pitch where they are channels-last, and otherwise not at all."""
        epilogue, shape = problem.epilogue, problem.shapes[2]
        slices = (epilogue.destination_strides, epilogue.residual_strides, epilogue.second_residual_strides)
        if common.has_sample_vectors(problem):
            return False
        if not problem.channels_last:
            return not any(slices) and not (epilogue.needs_finish(shape[0]) and repack.has_phases(problem))
        return all(
            strides[1] == 1 and (pixel_pitch(shape, strides) or MAX_COUNT) < MAX_COUNT
            for strides in filter(None, slices)
        )

    def estimate(self, problem: Problem) -> dict[GemmConfig, float]:
        program = Program()
        operands = Operands(program, problem, whole=True)
        with repack.phases_in_channels_last(program, operands, problem):
            gemm = self.lower(program, operands, problem)
        preparing = common.repacking_seconds(program)
        found = cost.estimates(gemm, problem.device.cores, problem.epilogue)
        return {config: seconds + preparing for config, seconds in found.items()}

    def emit(self, program: Program, operands: Operands, problem: Problem, config: GemmConfig) -> None:
        with repack.phases_in_channels_last(program, operands, problem):
            gemm = self.lower(program, operands, problem)
            gemm.emit(program, operands, problem, config)
        if gemm.result is not operands.result:
            self.restore_weights(program, operands, problem, gemm.result)

    def units(self, device: Device) -> Sequence[Unit]:
        return (repacking.repack_unit(device), *gemm_units(device)) if common.is_hopper(device) else ()
