"""1-D convolutions whose stride is longer than TMA can step, on the Hopper GEMM.

In channels-last, the pixels under the filter are one wide pixel, and neighbouring wide pixels overlap. So
forward and backward-weights are 1×1 layers over a padded copy of x. Backward-data folds each stride's pixels
into one, which gives stride 1, and the finishing pass crops its result.
"""

import dataclasses

from torch_miconv.native.program import Program, View
from torch_miconv.passes import repacking
from torch_miconv.passes.pass_program import BARE, finishing_pass
from torch_miconv.problem import ALIGNMENT_BYTES, Direction, Problem
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu.common import MAX_COUNT
from torch_miconv.solvers.gpu.sm90.gemm import Gemm, GemmConfig
from torch_miconv.solvers.gpu.sm90.solver import HopperSolver, readable

_LEAST_STRIDE, _MOST_FOLDED_TAPS = 9, 2**14


def _whole(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


class LongStride(HopperSolver):
    name = "long_stride"

    def shape_refusal(self, problem: Problem) -> str | None:
        g, vector = problem.geometry.in_3d(), ALIGNMENT_BYTES // problem.dtype.itemsize
        one_row = {*g.input[:2], *g.filter[:2], *g.output[:2]} == {1} and not any(g.pad_low[:2])
        if not one_row or g.groups > 1 or g.dilation[2] > 1 or g.stride[2] < _LEAST_STRIDE:
            return f"needs an undilated 1-D layer of one group, with a stride of at least {_LEAST_STRIDE}"
        if problem.direction is not Direction.BACKWARD_DATA and g.c % vector:
            return f"needs input channels divisible by {vector}, got {g.c}"
        if g.n * (g.input[2] + 2 * g.pad_low[2] + 2 * g.stride[2]) * g.c >= MAX_COUNT:
            return "needs fewer than 2^30 input elements"
        return "needs a shorter filter" if g.taps > _MOST_FOLDED_TAPS * g.stride[2] else None

    def stores_whole(self, problem: Problem) -> bool:
        return problem.direction is Direction.BACKWARD_DATA or super().stores_whole(problem)

    def lower(self, program: Program, operands: Operands, problem: Problem) -> Gemm:
        if problem.direction is Direction.BACKWARD_DATA:
            return self._folded(program, operands, problem)
        g, dtype, vector = problem.geometry.in_3d(), problem.dtype, repacking.vector_elements(operands.x)
        margin = _whole(g.pad_low[2] + 1, vector)
        width = _whole(margin + g.input[2] + max(g.pad_high[2], 0), vector)
        x = program.scratch(dtype, (g.n, g.c, 1, 1, width), channels_last=True)
        repacking.transpose(
            program, problem.device, "to_channels_last", operands.x, x, problem.aligned, margin
        )
        wide = g._replace(
            c=g.c * g.taps, input=g.output, filter=(1, 1, 1), stride=(1, 1, 1), pad_low=(0, 0, 0)
        )
        x = x._replace(
            offset_bytes=x.offset_bytes + (margin - g.pad_low[2]) * g.c * dtype.itemsize,
            sizes=wide.x_shape,
            strides=(*x.strides[:4], g.c * g.stride[2]),
        )
        w = program.scratch(dtype, g.w_shape, channels_last=True)
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            y = readable(program, problem, operands.y)
            return Gemm(problem.direction, wide, x, y, w._replace(sizes=wide.w_shape))
        repacking.transpose(program, problem.device, "to_channels_last", operands.w, w, problem.aligned)
        return Gemm(problem.direction, wide, x, w._replace(sizes=wide.w_shape), operands.result)

    def restore_weights(self, program: Program, operands: Operands, problem: Problem, lowered: View) -> None:
        w = lowered._replace(sizes=operands.w.sizes)
        repacking.transpose(program, problem.device, "from_channels_last", operands.w, w, aligned=True)

    @staticmethod
    def _folded(program: Program, operands: Operands, problem: Problem) -> Gemm:
        g, vector = problem.geometry.in_3d(), repacking.vector_elements(operands.x)
        stride = g.stride[2]
        folded = g._replace(
            c=g.c * stride,
            input=(1, 1, ceil_div(g.pad_low[2] + g.input[2], stride)),
            filter=(1, 1, ceil_div(g.taps, stride)),
            stride=(1, 1, 1),
            pad_low=(0, 0, 0),
        )
        w = program.scratch(
            problem.dtype, (g.k, _whole(folded.c, vector), *folded.filter), channels_last=True
        )
        block = (1, 1, stride)
        repacking.repack(
            program, problem.device, "fold", operands.w, w, block=block, step=block, pad=(0, 0, 0)
        )
        x = program.scratch(problem.dtype, folded.x_shape, channels_last=True)
        y = readable(program, problem, operands.y)
        return Gemm(problem.direction, folded, y, w._replace(sizes=folded.w_shape), x)

    def emit(self, program: Program, operands: Operands, problem: Problem, config: GemmConfig) -> None:
        if problem.direction is not Direction.BACKWARD_DATA:
            return super().emit(program, operands, problem, config)
        g, gemm = problem.geometry.in_3d(), self._folded(program, operands, problem)
        epilogue, operands.epilogue = operands.epilogue | {"result": operands.result}, BARE
        gemm.emit(program, operands, dataclasses.replace(problem, epilogue=Epilogue()), config)
        x = gemm.result._replace(
            offset_bytes=gemm.result.offset_bytes + g.pad_low[2] * g.c * problem.dtype.itemsize,
            sizes=g.x_shape,
            strides=(gemm.result.strides[0], 1, 0, 0, g.c),
        )
        moments = program.output if problem.epilogue.statistics else None
        finishing_pass(program, problem.device, x, problem.channels_last, epilogue, moments)
