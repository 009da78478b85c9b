"""Implicit GEMM on the matrix units of NVIDIA's cards from sm_80 on, and of AMD's CDNA 2 and 3."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Program
from torch_miconv.passes import repacking
from torch_miconv.problem import ALIGNMENT_BYTES, Direction, Problem
from torch_miconv.problem.architectures import architecture_of
from torch_miconv.problem.device import Device
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu import common, repack
from torch_miconv.solvers.gpu.common import GpuSolver
from torch_miconv.solvers.gpu.mma import cost
from torch_miconv.solvers.gpu.mma.gemm import MmaConfig, MmaGemm, gemm_unit
from torch_miconv.solvers.gpu.mma.lowering import MOST_COPIES, groups_to_merge, lowered
from torch_miconv.solvers.gpu.sm90.solver import window_refusal

_CDNA = ("gfx90a", "gfx942")
_COPY_BYTES = (16, 8, 4)
_MOST_TAP_BITS, _MOST_PHASES = 12, 16  # see csrc/gpu/mma/window.h


def has_kernels(device: Device) -> bool:
    return device.architecture in _CDNA or "tf32" in architecture_of(device).matrix_types


def multiplies(problem: Problem) -> bool:
    """Whether the card's matrix units take the precision here. AMD's multiply floats whole."""
    floats = problem.dtype == torch.float32 and (problem.tf32 or problem.device.vendor == "amd")
    return has_kernels(problem.device) and (problem.dtype.itemsize == 2 or floats)


def _runs(problem: Problem) -> list[int]:
    """The elements in each size of copy that suits the problem. Narrow ones are for odd widths."""
    g, size = problem.geometry, problem.dtype.itemsize
    vector = ALIGNMENT_BYTES // size
    widest = math.gcd(g.c // g.groups, g.k // g.groups, vector)
    padded = g.n * max((g.c + vector) * math.prod(g.input), (g.k + vector) * math.prod(g.output))
    return [
        run
        for run in (copy // size for copy in _COPY_BYTES)
        if run == vector or (widest < vector and (g.c % run == 0 or g.k % run == 0))
        if groups_to_merge(problem, run) and padded <= MOST_COPIES * run
    ]


class IgemmMma(GpuSolver[MmaConfig]):
    name = "igemm_mma"

    def shape_refusal(self, problem: Problem) -> str | None:
        g = problem.geometry
        if not has_kernels(problem.device):
            return f"needs sm_80 or later, {' or '.join(_CDNA)}, got {problem.device.architecture}"
        if not multiplies(problem):
            return common.precision_refusal(problem)
        if 1 < g.groups == g.c:
            return "needs at least 2 input channels to a group"
        if sum((taps - 1).bit_length() for taps in g.filter) > _MOST_TAP_BITS:
            return f"needs at most {2**_MOST_TAP_BITS} taps, with each axis rounded up to a power of two"
        if problem.direction is Direction.BACKWARD_DATA and max(g.stride) > _MOST_PHASES:
            return f"needs a stride of at most {_MOST_PHASES}, got {max(g.stride)}"
        if not _runs(problem):
            return "needs groups that come in, or merge into, multiples of 4 bytes, and 2^32 copies at most"
        return None

    def config_fits(self, problem: Problem, config: MmaConfig) -> bool:
        return config.copy // problem.dtype.itemsize in _runs(problem)

    def tier(self, problem: Problem) -> int:
        """On Hopper it competes only where TMA cannot gather, or cannot read the pixels as they lie."""
        g = problem.geometry
        if not common.is_hopper(problem.device) or window_refusal(problem.direction, g):
            return 0
        narrow = problem.dtype.itemsize == 2 and g.groups == 1 and math.gcd(g.c, g.k, 8) in (2, 4)
        return not (narrow and problem.first_strides[1] == 1)

    def least_cost(self, problem: Problem) -> float:
        g = problem.geometry
        pixels = g.n * min(math.prod(g.output), math.prod(g.input) // math.prod(g.stride))
        product_bytes = pixels * math.prod(g.w_shape) * problem.dtype.itemsize
        return common.LAUNCH_SECONDS + product_bytes * cost.SECONDS_PER_PRODUCT_BYTE / problem.device.cores

    def stores_whole(self, problem: Problem) -> bool:
        """Its store knows no samples, and has 32 bits for the bytes to a slice's next channel or pixel."""
        epilogue = problem.epilogue
        slices = epilogue.destination_strides, epilogue.residual_strides, epilogue.second_residual_strides
        near = all(max(strides[1:]) * problem.dtype.itemsize < 2**32 for strides in slices if strides)
        return near and not (epilogue.per_sample and problem.geometry.n > 1)

    @staticmethod
    @contextlib.contextmanager
    def _gemm(program: Program, operands: Operands, problem: Problem, run: int) -> Iterator[MmaGemm]:
        with contextlib.ExitStack() as stack:
            if not problem.epilogue.needs_finish(problem.geometry.n):
                stack.enter_context(repack.phases_in_channels_last(program, operands, problem))
            yield stack.enter_context(lowered(program, operands, problem, run))

    def estimate(self, problem: Problem) -> dict[MmaConfig, float]:
        found: dict[MmaConfig, float] = {}
        for run in _runs(problem):
            program = Program()
            with self._gemm(program, Operands(program, problem), problem, run) as gemm:
                estimates = cost.estimates(gemm, problem)
            around = common.LAUNCH_SECONDS + common.repacking_seconds(program)
            found |= {config: around + seconds for config, seconds in estimates.items()}
        return found

    def emit(self, program: Program, operands: Operands, problem: Problem, config: MmaConfig) -> None:
        with self._gemm(program, operands, problem, config.copy // problem.dtype.itemsize) as gemm:
            gemm.emit(program, operands, problem, config)

    def units(self, device: Device) -> Sequence[Unit]:
        if not has_kernels(device):
            return ()
        gemms = (
            gemm_unit(device, dtype, direction, rich)
            for dtype in common.MATRIX_DTYPES
            for direction in Direction
            for rich in (False, True)[: 1 if direction is Direction.BACKWARD_WEIGHTS else 2]
        )
        return (repacking.repack_unit(device), *gemms)
