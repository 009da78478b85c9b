"""Convolutions with one input channel to a group, on any GPU. See csrc/gpu/portable/depthwise/patch.h."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_miconv.native import extension
from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Program
from torch_miconv.passes import repacking
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import accumulator_dtype
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.common import GpuSolver

_SOURCE = "gpu/portable/depthwise.cu"
_THREADS = 128
_MOST_ROWS_APART = 4
_SECTOR_BYTES = 32

# Fitted on an H100: the overheads, and the time and traffic that each line under a warp's load adds.
_PATCH_INSTRUCTIONS, _BLOCK_INSTRUCTIONS = 230, 1000
_INSTRUCTION_SECONDS = _THREADS / common.FMAS_PER_CORE_SECOND / 0.7  # for a whole block
_SLOWDOWN_PER_LINE, _TRAFFIC_PER_LINE = 0.012, 0.05
_UNROLLED_TAPS = 3  # chunks up to this size take a whole block of filter rows at once


class DepthwiseConfig(NamedTuple):
    taps: int  # in a chunk of a filter row
    step: int  # in taps, from one pixel of a patch to the next
    height: int  # of a patch
    channels: int  # to a thread
    lanes: int  # threads across the channels
    waves: int  # of thread blocks


class _Variant(NamedTuple):
    taps: int
    step: int
    filter_rows: int
    height: int
    width: int


class _Axis(NamedTuple):
    """As AxisWalk in axis_walk.h, for the largest phase."""

    phases: int
    positions: int
    taps: int
    interleave: int
    taps_apart: int

    @staticmethod
    def of(g: Geometry, axis: int, backward_data: bool) -> "_Axis":
        common_factor = math.gcd(g.stride[axis], g.dilation[axis])
        apart, interleave = g.stride[axis] // common_factor, g.dilation[axis] // common_factor
        if backward_data:
            positions = ceil_div(g.input[axis], g.stride[axis])
            return _Axis(g.stride[axis], positions, ceil_div(g.filter[axis], apart), interleave, 1)
        return _Axis(1, g.output[axis], g.filter[axis], interleave, apart)


class _Plan:
    """How one variant covers a problem."""

    def __init__(self, problem: Problem, axes: Sequence[_Axis], variant: _Variant) -> None:
        g, (depth, height, width) = problem.geometry, axes
        self.variant, self._height, self._cores = variant, height, problem.device.cores
        self.backward_weights = problem.direction is Direction.BACKWARD_WEIGHTS
        self.channels = g.c if problem.direction is Direction.BACKWARD_DATA else g.k
        self.interleave = [
            1,
            height.interleave if variant.height > 1 else 1,
            width.interleave if variant.taps > 1 else 1,
        ]
        self.patches = [
            min(ceil_div(axis.positions, extent * strands) * strands, axis.positions)
            for axis, extent, strands in zip(
                axes, (1, variant.height, variant.width), self.interleave, strict=True
            )
        ]
        self._all_patches = g.n * math.prod(self.patches)
        chunks = ceil_div(width.taps, variant.taps)
        small = variant.taps <= _UNROLLED_TAPS
        if self.backward_weights:
            self.parts = depth.taps * ceil_div(height.taps, variant.filter_rows) * chunks
            self._chunks, self._tap_rows, self.table_bytes = 1, min(variant.filter_rows, height.taps), 0
        else:
            self.parts = math.prod(axis.phases for axis in axes)
            self._chunks, self._tap_rows = depth.taps * (g.k // self.channels) * chunks, height.taps
            entries = self._chunks * max(height.taps, small * variant.filter_rows) * variant.taps
            self.table_bytes = entries * accumulator_dtype(problem.dtype).itemsize
        # Blocks that a multiprocessor has registers for.
        self._resident = (
            2 if self.backward_weights and variant.height > 1 and (variant.step > 1 or not small) else 3
        )
        self._most_workers = max(common.PARTIAL_SUMS_BYTES // (8 * math.prod(g.w_shape)), 1)

    def grid(self, config: DepthwiseConfig) -> tuple[int, int, int]:
        """The blocks across the channels, the workers for each of those, and each worker's rounds."""
        channel_blocks = ceil_div(self.channels, config.lanes * config.channels)
        all_rounds = ceil_div(self._all_patches, _THREADS // config.lanes)
        workers = max(config.waves * self._resident * self._cores // (channel_blocks * self.parts), 1)
        rounds = ceil_div(all_rounds, min(workers, self._most_workers))
        return channel_blocks, ceil_div(all_rounds, rounds), rounds

    def busy_seconds(self, config: DepthwiseConfig) -> float:
        """From the instructions of the busiest multiprocessor."""
        taps, step, _, height, width = self.variant
        rows = min(height, self._height.positions)
        loads = ((rows - 1) * self._height.taps_apart + self._tap_rows) * ((width - 1) * step + taps)
        chunk = rows * self._tap_rows * taps * width * config.channels + loads * (3 + config.channels)
        patch = chunk * self._chunks + _PATCH_INSTRUCTIONS + 6 * rows * width
        block = _BLOCK_INSTRUCTIONS + self.table_bytes * config.lanes * config.channels / 16
        channel_blocks, workers, rounds = self.grid(config)
        full, left = divmod(ceil_div(channel_blocks * self.parts * workers, self._cores), self._resident)
        # Fewer blocks than fit hide less latency, and a warp's load is slower the more lines it touches.
        blocks = full * self._resident + (left and (left + self._resident) / 2)
        scatter = 1 + _SLOWDOWN_PER_LINE * 32 / config.lanes
        return blocks * (rounds * patch * scatter + block) * _INSTRUCTION_SECONDS


def _most_table_bytes(problem: Problem) -> int:
    """The whole KiB that each thread's three moments leave of the 64 that every card offers a block."""
    return (61 if problem.dtype == torch.float64 else 62) << 10


def _axes(problem: Problem) -> list[_Axis]:
    g = problem.geometry.in_3d()
    return [_Axis.of(g, axis, problem.direction is Direction.BACKWARD_DATA) for axis in range(3)]


def _all_variants() -> list[_Variant]:
    return [_Variant(*row) for row in extension.variants("gpu/portable/depthwise.def")]


def _variants(problem: Problem, axes: Sequence[_Axis]) -> list[_Variant]:
    """The general variant, and those that pad this filter's rows the least."""
    general, *blocked = _all_variants()
    if problem.dtype == torch.float64:
        return [general]
    _, height, width = axes
    backward_weights = problem.direction is Direction.BACKWARD_WEIGHTS
    rows_fit = (
        height.taps_apart == width.taps_apart if backward_weights else height.taps_apart <= _MOST_ROWS_APART
    )
    fitting = [
        v
        for v in blocked
        if v.step == width.taps_apart and (v.height == 1 or rows_fit or height.positions == 1)
    ]
    tall = rows_fit and height.positions > 1
    fitting.sort(key=lambda v: ((v.height > 1) != tall, ceil_div(width.taps, v.taps) * (v.taps + 2)))
    return [general, *fitting[:2]]


class Depthwise(GpuSolver[DepthwiseConfig]):
    name = "depthwise"

    def shape_refusal(self, problem: Problem) -> str | None:
        g = problem.geometry
        if g.c != g.groups:
            return f"needs one input channel to a group, got {g.c // g.groups}"
        if _Plan(problem, _axes(problem), _all_variants()[0]).table_bytes > _most_table_bytes(problem):
            return (
                f"needs one channel's weights to fit {_most_table_bytes(problem) >> 10} KiB of shared memory"
            )
        pixel_strides = (problem.first_strides[-1], problem.second_strides[-1], problem.result_strides[-1])
        if max(pixel_strides) * g.stride[-1] * g.dilation[-1] * problem.dtype.itemsize >= 2**31:
            return "needs neighbouring pixels fewer than 2^31 bytes apart"
        return None

    def least_cost(self, problem: Problem) -> float:
        weights = problem.direction is Direction.BACKWARD_WEIGHTS
        # What `busy_seconds` counts for one patch in a block that has its multiprocessor to itself.
        lone_block = (
            (1.5 if weights else 2) * (_PATCH_INSTRUCTIONS + _BLOCK_INSTRUCTIONS) * _INSTRUCTION_SECONDS
        )
        return common.LAUNCH_SECONDS * (1 + weights) + max(lone_block, common.memory_seconds(problem))

    def estimate(self, problem: Problem) -> dict[DepthwiseConfig, float]:
        g, axes, operands = problem.geometry, _axes(problem), Operands(Program(), problem)
        along_channels = operands.first.strides[1] == 1 and g.c > 1
        in_pairs = (
            problem.aligned
            and g.k == g.c
            and g.c % 2 == 0
            and all(
                view.strides[1] == 1 and repacking.strides_divide(view, (0, 2, 3, 4), 2)
                for view in (operands.x, operands.y)
            )
        )
        room = _most_table_bytes(problem)
        fits_pairs = 2 * _Plan(problem, axes, _all_variants()[0]).table_bytes <= room
        channels = 2 if in_pairs and fits_pairs else 1
        memory, found = common.memory_seconds(problem), {}
        crosses = along_channels != (operands.result.strides[1] == 1) and g.c > 1
        if crosses and problem.direction is not Direction.BACKWARD_WEIGHTS:
            # Each value has a sector to itself.
            accesses = operands.result.numel * (1 + bool(problem.epilogue.add))
            memory += accesses * _SECTOR_BYTES / common.MEMORY_BYTES_PER_SECOND
        for variant in _variants(problem, axes):
            plan = _Plan(problem, axes, variant)
            options = (32, 16, 8, 4, 2, 1) if along_channels else (1,)
            fitting = [lanes for lanes in options if lanes * channels * plan.table_bytes <= room]
            for lanes, waves in itertools.product(
                [count for count in fitting if count < 2 * plan.channels][:3], (1, 2)
            ):
                config = DepthwiseConfig(variant.taps, variant.step, variant.height, channels, lanes, waves)
                launches = common.LAUNCH_SECONDS * (1 + plan.backward_weights)
                found[config] = launches + common.overlapped(
                    plan.busy_seconds(config), memory * (1 + _TRAFFIC_PER_LINE * 32 / lanes)
                )
        return found

    def emit(self, program: Program, operands: Operands, problem: Problem, config: DepthwiseConfig) -> None:
        g = problem.geometry
        variant = next(v for v in _all_variants() if (v.taps, v.step, v.height) == config[:3])
        plan = _Plan(problem, _axes(problem), variant)
        channel_blocks, workers, _ = plan.grid(config)
        program.step(
            common.kernel_unit(_SOURCE, problem),
            f"depthwise_{config.taps}_{config.step}_{config.height}_{config.channels}",
            geometry=g,
            backward_data=problem.direction is Direction.BACKWARD_DATA,
            first=operands.first,
            second=operands.second,
            result=operands.result,
            multiplier=g.k // g.c,
            channels=plan.channels,
            interleave=plan.interleave,
            patches=plan.patches,
            lanes=config.lanes,
            channel_blocks=channel_blocks,
            parts=plan.parts,
            workers=workers,
            shared_bytes=plan.table_bytes * config.lanes * config.channels,
            partials=common.partial_sums(program, workers, operands.result)
            if plan.backward_weights
            else None,
            moments=operands.moments(workers * plan.parts) if problem.epilogue.statistics else None,
            **operands.epilogue,
        )

    def units(self, device: Device) -> Sequence[Unit]:
        return common.kernel_units(_SOURCE, device)
