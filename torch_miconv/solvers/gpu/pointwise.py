"""1×1 convolution as a plain GEMM, which on Hopper reads either layout in place where it is aligned."""

import math

from torch_miconv.native.program import Program
from torch_miconv.passes import repacking
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu.common import is_hopper
from torch_miconv.solvers.gpu.igemm_sm90 import IgemmSm90
from torch_miconv.solvers.gpu.igemm_tiled import IgemmTiled
from torch_miconv.solvers.gpu.sm90.gemm import Gemm
from torch_miconv.solvers.gpu.sm90.solver import gemm_in_place, readable

# Planes are padded to whole lines. Below this many pixels that wastes more than a repack costs.
_LEAST_PLANE = 48


def _subsampled(program: Program, operands: Operands, problem: Problem) -> Gemm:
    """A strided convolution whose x needs a repack, which then copies only the pixels that are read."""
    g, x = problem.geometry.in_3d(), operands.x
    steps = (stride * step for stride, step in zip(x.strides[2:], g.stride, strict=True))
    x = x._replace(sizes=(*x.sizes[:2], *g.output), strides=(*x.strides[:2], *steps))
    first, second = readable(program, problem, x), readable(program, problem, operands.second)
    return Gemm(
        problem.direction, g._replace(input=g.output, stride=(1, 1, 1)), first, second, operands.result
    )


def _refusal(problem: Problem) -> str | None:
    g = problem.geometry
    return (
        "needs a 1×1 filter and no padding" if g.taps > 1 or any(g.pad_low) or max(g.pad_high) > 0 else None
    )


class PortablePointwise(IgemmTiled):
    """With one tap, the tiled kernels' gather is a plain GEMM's load."""

    name = "pointwise"

    def serves(self, device: Device) -> bool:
        return super().serves(device) and not is_hopper(device)

    def shape_refusal(self, problem: Problem) -> str | None:
        return _refusal(problem) or super().shape_refusal(problem)


class HopperPointwise(IgemmSm90):
    name = "pointwise"

    def serves(self, device: Device) -> bool:
        return is_hopper(device)

    def shape_refusal(self, problem: Problem) -> str | None:
        return _refusal(problem) or super().shape_refusal(problem)

    def lower(self, program: Program, operands: Operands, problem: Problem) -> Gemm:
        g = problem.geometry
        if (
            max(g.stride) > 1
            and operands.x is operands.first
            and not repacking.has_aligned_pixels(operands.x)
        ):
            return _subsampled(program, operands, problem)
        backward_weights = problem.direction is Direction.BACKWARD_WEIGHTS
        images = (operands.first, operands.second) if backward_weights else (operands.first,)
        planar = (
            problem.aligned
            and g.input == g.output
            and max(g.stride) == 1
            and math.prod(g.input) >= _LEAST_PLANE
            and all(repacking.has_aligned_planes(view, repacking.vector_elements(view)) for view in images)
        )
        if not planar:
            return gemm_in_place(program, operands, problem)
        second = operands.second if backward_weights else readable(program, problem, operands.w, weights=True)
        return Gemm(problem.direction, g.in_3d(), operands.first, second, operands.result, planar=True)
