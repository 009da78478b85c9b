"""5×5 and 7×7 depthwise layers on Hopper's matrix units. csrc/gpu/sm90/depthwise_mma.cu tells how."""

from collections.abc import Sequence

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument, Program
from torch_miconv.passes import repacking
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import Sizes, ceil_div
from torch_miconv.solvers.base import NoConfig, Operands
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.common import GpuSolver
from torch_miconv.solvers.gpu.halo import ring
from torch_miconv.solvers.gpu.sm90.tensor_map import box_map

_SOURCE = "gpu/sm90/depthwise_mma.cu"
_HEIGHT, _WIDTH, _CHANNELS = 7, 8, 32  # of a patch
_PIXEL_BYTES, _SWIZZLE_BYTES = 2 * _CHANNELS, 512

# Cycles of a multiprocessor for one task, by the filter's side, and the time for a thread block to start.
_TASK_CYCLES = {5: 800, 7: 1300}
_START_SECONDS = 2e-6
_STRAY_ACCESSES = 2.5  # a residual or the bare sums move by half sectors


def _result_size(problem: Problem) -> Sizes:
    return problem.geometry.input if problem.direction is Direction.BACKWARD_DATA else problem.geometry.output


def _shares(problem: Problem) -> tuple[Sizes, int, int, int]:
    """The patches across and down, the tasks, the chunks of channels, and the thread blocks of each chunk."""
    g, (height, width) = problem.geometry, _result_size(problem)
    counts, chunks = (ceil_div(width, _WIDTH), ceil_div(height, _HEIGHT)), ceil_div(g.c, _CHANNELS)
    tasks = ceil_div(g.n * counts[0] * counts[1], 2)
    return counts, tasks, chunks, min(tasks, problem.device.cores // chunks) or 1


class DepthwiseMma(GpuSolver[NoConfig]):
    name = "depthwise_mma"

    def shape_refusal(self, problem: Problem) -> str | None:
        g = problem.geometry
        if refusal := common.hopper_refusal(problem.device):
            return refusal
        if not g.c == g.k == g.groups or g.c % 8 or problem.dtype.itemsize != 2:
            return "needs bfloat16 or float16, and a multiple of 8 groups of one channel"
        if g.filter not in ((5, 5), (7, 7)) or max(*g.stride, *g.dilation) > 1:
            return "needs an undilated 5×5 or 7×7 filter at stride 1"
        operands = Operands(Program(), problem)
        if not (problem.aligned and all(map(repacking.has_aligned_pixels, (operands.x, operands.y)))):
            return "needs aligned, channels-last images"
        return None

    def config_fits(self, problem: Problem, config: NoConfig) -> bool:
        return not self.shape_refusal(problem)

    def estimate(self, problem: Problem) -> dict[NoConfig, float]:
        (_, tasks, chunks, workers), epilogue = _shares(problem), problem.epilogue
        cycles = ceil_div(tasks, workers) * _TASK_CYCLES[problem.geometry.filter[0]]
        busy = ceil_div(chunks * workers, problem.device.cores) * (
            _START_SECONDS + cycles / ring.CYCLES_PER_SECOND
        )
        memory = common.memory_seconds(problem) * (
            _STRAY_ACCESSES if epilogue.add or epilogue.keep_sums else 1
        )
        seconds = common.LAUNCH_SECONDS * (1.5 if problem.direction is Direction.BACKWARD_WEIGHTS else 1)
        seconds += common.overlapped(busy, memory) + epilogue.statistics * common.moments_seconds(problem)
        return {NoConfig(): seconds}

    def emit(self, program: Program, operands: Operands, problem: Problem, config: NoConfig) -> None:
        g, (counts, tasks, chunks, workers) = problem.geometry, _shares(problem)
        side, backward_data = g.filter[0], problem.direction is Direction.BACKWARD_DATA
        height, width = _HEIGHT + side - 1, _WIDTH + side - 1
        stage_bytes = 2 * ceil_div((height * width + 1) * _PIXEL_BYTES, _SWIZZLE_BYTES) * _SWIZZLE_BYTES
        own: dict[str, Argument]
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            stages, stage_bytes = 6, stage_bytes + 2 * _HEIGHT * _WIDTH * _PIXEL_BYTES
            other, own = operands.y, {"partials": common.partial_sums(program, workers, operands.result)}
        else:
            stages, other, own = 2 * ring.GROUPS, operands.result, operands.epilogue
        program.step(
            common.kernel_unit(_SOURCE, problem, *common.FAST_MATH),
            f"depthwise_mma_{side}",
            **box_map("source", operands.first, _CHANNELS, width, height),
            **box_map("other", other, _CHANNELS, _WIDTH, _HEIGHT),
            weights=operands.w,
            backward_data=backward_data,
            ring=(stages, stage_bytes, ring.SHARED_BYTES - ring.BARRIER_BYTES),
            chunks=chunks,
            counts=counts,
            tasks=tasks,
            workers=workers,
            sizes=(g.n, g.c, *_result_size(problem)),
            pad=[side - 1 - pad for pad in g.pad_low] if backward_data else g.pad_low,
            **own,
        )

    def units(self, device: Device) -> Sequence[Unit]:
        dtypes = (torch.bfloat16, torch.float16) if common.is_hopper(device) else ()
        return common.kernel_units(_SOURCE, device, dtypes, *common.FAST_MATH)
