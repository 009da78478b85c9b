"""The common 2-D depthwise layers on Hopper, fed by TMA. csrc/gpu/sm90/strips/strip.h tells how."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from torch_miconv.native import extension
from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument, Program
from torch_miconv.passes import repacking
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.layout import Sizes, ceil_div, even_part
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.common import GpuSolver
from torch_miconv.solvers.gpu.sm90.solver import readable
from torch_miconv.solvers.gpu.sm90.tensor_map import LINE_BYTES, box_map

_SOURCE = "gpu/sm90/depthwise_sm90.cu"
_WARP, _SCHEDULERS = 32, 4
_MOST_STAGES, _LEAST_STAGES, _BARRIER_BYTES = 16, 4, 256
_SHARED_BYTES, _RESERVED_BYTES = 228 << 10, 1 << 10  # of a multiprocessor, and by the driver for each block
_BOX_SIDE = 256
_VECTOR, _SECTOR = 8, 16  # in channels

# Fitted on an H200, which has the multiprocessors of an H100.
_STEP_INSTRUCTIONS, _EPILOGUE_INSTRUCTIONS = 64, 5  # the latter for each value
_TABLE_ENTRY_SECONDS, _SHARE_SECONDS = 1e-7, 8e-9
_TRAFFIC_PER_SPLIT_LINE = 0.08

# Of an H100 SXM. TMA streams rows at the rate of a plain copy (benchmarks/norm.py), which loads that threads
# issue do not reach. Without the tensor cores, the card holds its highest clock.
_TMA_BYTES_PER_SECOND, _CYCLES_PER_SECOND = 3.0e12, 1.98e9


class StripConfig(NamedTuple):
    columns: int  # to a thread
    lanes: int  # threads across the channels
    slots: int  # threads across the columns


class _StripVariant(NamedTuple):
    side: int
    stride: int
    channels: int
    columns: int
    threads: int


@functools.cache
def _variants(filter_: Sizes, stride: Sizes) -> dict[int, _StripVariant]:
    """By a thread's columns."""
    rows = map(_StripVariant._make, extension.variants("gpu/sm90/depthwise_sm90.def"))
    return {v.columns: v for v in rows if (filter_, stride) == ((v.side,) * 2, (v.stride,) * 2)}


def _result_size(problem: Problem) -> Sizes:
    """Of the image whose rows and columns the threads share out."""
    return problem.geometry.input if problem.direction is Direction.BACKWARD_DATA else problem.geometry.output


def _whole_lines(count_bytes: int) -> int:
    return ceil_div(count_bytes, LINE_BYTES) * LINE_BYTES


@functools.cache
def _scheduler_load(blocks: int, warps: int) -> float:
    """The time that a multiprocessor takes over one instruction of each warp that computes, in cycles.

    Warps go to the schedulers in turn, each block's feeding warp too.
    """
    places = Counter(i % _SCHEDULERS for i in range(blocks * (warps + 1)) if i % (warps + 1) < warps)
    return 1.265 * (0.7 * max(places.values()) + 0.3 * blocks * warps / _SCHEDULERS + 0.42)


class _StripPlan:
    """How a config covers a problem."""

    def __init__(self, problem: Problem, config: StripConfig) -> None:
        g, (_, lanes, slots) = problem.geometry, config
        self.problem, self.config = problem, config
        self.variant = v = _variants(g.filter, g.stride)[config.columns]
        self.weights = problem.direction is Direction.BACKWARD_WEIGHTS
        self.height, self.width = _result_size(problem)
        self.channels, self.columns = lanes * v.channels, slots * v.columns  # of a block
        self.channel_blocks, self.strips = ceil_div(g.c, self.channels), ceil_div(self.width, self.columns)
        self.warps = ceil_div(lanes * slots, _WARP)
        resident = v.threads // _WARP // (self.warps + 1)

        rows = g.n * self.height
        self.band = ceil_div(
            rows, max(resident * problem.device.cores // (self.channel_blocks * self.strips), 1)
        )
        self.shares = self.strips * ceil_div(rows, self.band)  # the blocks that have the same channels

        self.span = (self.columns - 1) * v.stride + v.side
        self.source_bytes = _whole_lines(2 * self.channels * self.span * v.stride)
        self.stage_bytes = self.source_bytes + self.weights * _whole_lines(2 * self.channels * self.columns)
        table_bytes = (
            0 if self.weights else 4 * (v.side**2 + 2 + 2 * problem.epilogue.has_parameters) * self.channels
        )
        self.ring_offset = _whole_lines(_BARRIER_BYTES + table_bytes)
        room = _SHARED_BYTES // resident - _RESERVED_BYTES - self.ring_offset
        self.stages = min(room // self.stage_bytes, _MOST_STAGES)

    def fits(self) -> bool:
        partial_bytes = self.weights * 4 * self.shares * math.prod(self.problem.geometry.w_shape)
        return self.stages >= _LEAST_STAGES and partial_bytes <= common.PARTIAL_SUMS_BYTES

    def shared_bytes(self) -> int:
        """At the end, each thread hands in its sums for every tap, or its moments."""
        totals = 4 * (self.variant.side**2 if self.weights else 3) * self.variant.channels
        ring_end = self.ring_offset + self.stages * self.stage_bytes
        return max(ring_end, _BARRIER_BYTES + totals * (self.warps * _WARP + 1))

    def seconds(self, memory_seconds: float, with_epilogue: bool) -> float:
        side, stride, channels, columns, _ = self.variant
        images = (self.band + self.height - math.gcd(self.band, self.height)) / self.height
        steps = self.band + images * (ceil_div(side, stride) - 1)
        step = stride * ((columns - 1) * stride + side) * (channels + 2) + _STEP_INSTRUCTIONS
        row = channels * columns * (side**2 + with_epilogue * _EPILOGUE_INSTRUCTIONS)
        blocks = ceil_div(self.channel_blocks * self.shares, self.problem.device.cores)
        cycles = (self.band * row + steps * step) * _scheduler_load(blocks, self.warps)
        busy = cycles / _CYCLES_PER_SECOND
        if self.channel_blocks > 1 and 2 * self.channels % LINE_BYTES:
            memory_seconds *= 1 + _TRAFFIC_PER_SPLIT_LINE * LINE_BYTES / (2 * self.channels)
        table = side**2 * channels / self.config.slots * _TABLE_ENTRY_SECONDS
        adding = self.weights * (common.LAUNCH_SECONDS / 3 + table + self.shares * _SHARE_SECONDS)
        return common.LAUNCH_SECONDS + table + adding + common.overlapped(busy, memory_seconds)


def _configs(problem: Problem) -> Iterator[StripConfig]:
    """For several widths in channels, the widest strips of which one to four blocks fit a multiprocessor."""
    g, width = problem.geometry, _result_size(problem)[1]
    unit = _VECTOR if g.c % _SECTOR else _SECTOR
    widths = dict.fromkeys(even_part(g.c, most, unit) for most in (_BOX_SIDE, 128, 64, 32))
    for v in _variants(g.filter, g.stride).values():
        widest = ((_BOX_SIDE - v.side) // v.stride + 1) // v.columns
        for lanes in (channels // v.channels for channels in widths):
            for blocks in range(1, 5):
                if most := min((v.threads // _WARP // blocks - 1) * _WARP // lanes, widest):
                    yield StripConfig(v.columns, lanes, even_part(ceil_div(width, v.columns), most))


class DepthwiseSm90(GpuSolver[StripConfig]):
    name = "depthwise_sm90"

    def shape_refusal(self, problem: Problem) -> str | None:
        g = problem.geometry
        if refusal := common.hopper_refusal(problem.device):
            return refusal
        if not g.c == g.k == g.groups or g.c % _VECTOR or problem.dtype.itemsize != 2:
            return f"needs bfloat16 or float16, and a multiple of {_VECTOR} groups of one channel"
        if not _variants(g.filter, g.stride) or g.dilation != (1, 1):
            return "needs an undilated 3×3 or 5×5 filter at stride 1 or 2, or a 7×7 one at stride 1"
        if problem.direction is Direction.BACKWARD_DATA and g.stride != (1, 1):
            return "needs stride 1 in backward-data"
        operands = Operands(Program(), problem)
        weights = problem.direction is Direction.BACKWARD_WEIGHTS
        in_place = (operands.x, operands.y) if weights else (operands.result,)  # a source may be repacked
        if not (problem.aligned and all(map(repacking.has_aligned_pixels, in_place))):
            return "needs aligned, channels-last images"
        return None if self._estimates(problem) else "needs too much workspace for so wide an image"

    def stores_whole(self, problem: Problem) -> bool:
        return not problem.epilogue.needs_finish(problem.geometry.n)

    def estimate(self, problem: Problem) -> dict[StripConfig, float]:
        # A residual is read as it is needed, with no load ahead.
        memory = common.memory_seconds(problem, _TMA_BYTES_PER_SECOND) * (3 if problem.epilogue.add else 1)
        with_epilogue = problem.epilogue != Epilogue()
        plans = (_StripPlan(problem, config) for config in dict.fromkeys(_configs(problem)))
        readable(program := Program(), problem, Operands(program, problem).first)
        copying = common.repacking_seconds(program)
        return {plan.config: plan.seconds(memory, with_epilogue) + copying for plan in plans if plan.fits()}

    def emit(self, program: Program, operands: Operands, problem: Problem, config: StripConfig) -> None:
        g, plan = problem.geometry, _StripPlan(problem, config)
        side, stride, *_ = plan.variant
        backward_data = problem.direction is Direction.BACKWARD_DATA
        own: dict[str, Argument]
        if plan.weights:
            own = box_map("gradient", operands.y, plan.channels, plan.columns, 1)
            own["gradient_offset"] = plan.source_bytes
            own["partials"] = common.partial_sums(program, plan.shares, operands.result)
        else:
            own = {"weights": operands.w, "backward_data": backward_data}
            if common.tallied_samples(problem) > 1:
                own["image_bands"] = bands = ceil_div(plan.height - 1, plan.band) + 1
                own["moments"] = operands.moments(g.n * bands * plan.strips * config.slots)
            elif problem.epilogue.statistics:
                own["moments"] = operands.moments(plan.shares)
        source = readable(program, problem, operands.first)
        program.step(
            common.kernel_unit(_SOURCE, problem),
            f"strips_{side}_{stride}_{config.columns}",
            **box_map("source", source, plan.channels, plan.span, stride),
            result=operands.result,
            sizes=(g.n, g.c, plan.height, plan.width),
            pad=[side - 1 - pad for pad in g.pad_low] if backward_data else g.pad_low,
            threads=(config.lanes, config.slots),
            blocks=(plan.channel_blocks, plan.strips),
            band=plan.band,
            ring=(plan.stages, plan.stage_bytes, plan.ring_offset),
            shared_bytes=plan.shared_bytes(),
            **own,
            **operands.epilogue,
        )

    def units(self, device: Device) -> Sequence[Unit]:
        own = common.kernel_units(_SOURCE, device, (torch.bfloat16, torch.float16))
        return (repacking.repack_unit(device), *own) if common.is_hopper(device) else ()
