"""What the solvers that run on the Hopper GEMM have in common."""

import abc
import functools
import math
from collections.abc import Sequence

import torch

from torch_miconv.device import Device
from torch_miconv.extension import Unit
from torch_miconv.geometry import Geometry
from torch_miconv.problem import Direction, Problem
from torch_miconv.program import Program, View
from torch_miconv.solvers.base import NativeSolver, Operands
from torch_miconv.solvers.gpu import repack
from torch_miconv.solvers.gpu.sm90 import cost, tensor_map
from torch_miconv.solvers.gpu.sm90.gemm import MAX_PHASES, Gemm, GemmConfig, gemm_unit, windows_of

# Pixels, channels and weights are numbered in 32 bits, with room for padding to whole tiles and lines.
_MAX_COUNT = 2**30


def window_refusal(direction: Direction, g: Geometry) -> str | None:
    """Why the copy engine cannot gather this direction's pixels."""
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


class HopperSolver(NativeSolver[GemmConfig]):
    device_types = ("cuda",)

    @abc.abstractmethod
    def shape_refusal(self, problem: Problem) -> str | None:
        """Why the solver cannot lower this geometry."""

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
        g = problem.geometry
        padded = (
            h + 2 * (r * d + u) + p
            for h, r, d, u, p in zip(g.input, g.filter, g.dilation, g.stride, g.pad_low, strict=True)
        )
        counts = (
            g.n * math.prod(g.input),
            g.n * math.prod(g.output),
            g.k * g.c // g.groups * g.taps,
            g.c,
            *padded,
        )
        if max(counts) >= _MAX_COUNT:
            return "needs fewer than 2^30 pixels and weights"
        return self.shape_refusal(problem)

    @functools.lru_cache(16)  # noqa: B019 (solvers live as long as the process)
    def _estimates(self, problem: Problem) -> dict[GemmConfig, float]:
        program = Program()
        gemm = self.lower(program, Operands(program, problem), problem)
        repacking = (
            len(program.steps) * cost.LAUNCH_SECONDS
            + 2 * program.workspace_bytes / cost.MEMORY_BYTES_PER_SECOND
        )
        found = cost.estimates(gemm, problem.device.cores, problem.epilogue.statistics)
        return {config: seconds + repacking for config, seconds in found.items()}

    def primary_configs(self, problem: Problem) -> Sequence[GemmConfig]:
        return list(self._estimates(problem))

    def cost(self, problem: Problem, config: GemmConfig) -> float:
        return self._estimates(problem)[config]

    def default_config(self, problem: Problem) -> GemmConfig:
        estimates = self._estimates(problem)
        return min(estimates, key=estimates.__getitem__)

    def emit(self, program: Program, operands: Operands, problem: Problem, config: GemmConfig) -> None:
        gemm = self.lower(program, operands, problem)
        gemm.emit(program, operands, problem, config)
        if gemm.result is not operands.result:
            self.restore_weights(program, operands, problem, gemm.result)

    def units(self, device: Device) -> Sequence[Unit]:
        if device.architecture != "sm_90":
            return ()
        dtypes = (torch.bfloat16, torch.float16, torch.float32)
        gemms = (gemm_unit(device, dtype, weights) for dtype in dtypes for weights in (False, True))
        return (repack.repack_unit(device), *gemms)
