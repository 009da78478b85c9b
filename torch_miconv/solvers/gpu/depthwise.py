"""Convolutions with one input channel to a group, on any GPU. csrc/gpu/depthwise/patch.h tells how."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from torch_miconv import extension
from torch_miconv.device import Device
from torch_miconv.epilogue import accumulator_dtype
from torch_miconv.extension import Unit
from torch_miconv.geometry import Geometry
from torch_miconv.layout import ceil_div
from torch_miconv.problem import FLOAT_DTYPES, Direction, Problem
from torch_miconv.program import Program
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu import common, repack
from torch_miconv.solvers.gpu.common import GpuSolver

_SOURCE = "gpu/depthwise.cu"
_THREADS = 128
_PATCH = (1, 4, 8)  # one row high where a chunk is one tap
_TABLE_BYTES = 62 << 10
_MOST_ROWS_APART = 4
_UNROLLED_TAPS = 3  # chunks up to this size take a whole block of filter rows at once


class DepthwiseConfig(NamedTuple):
    taps: int  # in a chunk of a filter row
    step: int  # in taps, from one pixel of a patch to the next
    channels: int  # to a thread
    lanes: int  # threads across the channels
    blocks: int  # to a multiprocessor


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

    def __init__(self, problem: Problem, axes: Sequence[_Axis], taps: int, filter_rows: int) -> None:
        g = problem.geometry
        self.backward_weights = problem.direction is Direction.BACKWARD_WEIGHTS
        self.channels = g.c if problem.direction is Direction.BACKWARD_DATA else g.k
        self.patch = (1, 1, _PATCH[2]) if taps == 1 else _PATCH
        self.interleave = [1, 1, 1] if taps == 1 else [1, axes[1].interleave, axes[2].interleave]
        self.patches = [
            ceil_div(axis.positions, extent * strands) * strands
            for axis, extent, strands in zip(axes, self.patch, self.interleave, strict=True)
        ]
        self.all_patches = g.n * math.prod(self.patches)
        self.chunks = ceil_div(axes[2].taps, taps)
        self.planes = axes[0].taps * (g.k // self.channels)
        if self.backward_weights:
            self.parts, self.table_bytes = axes[0].taps * ceil_div(axes[1].taps, filter_rows) * self.chunks, 0
        else:
            self.parts = math.prod(axis.phases for axis in axes)
            rows = max(axes[1].taps, filter_rows if taps <= _UNROLLED_TAPS else 0)
            entries = self.planes * rows * self.chunks * taps
            self.table_bytes = entries * accumulator_dtype(problem.dtype).itemsize
        self._most_workers = max(common.PARTIAL_SUMS_BYTES // (8 * math.prod(g.w_shape)), 1)
        self._cores = problem.device.cores

    def grid(self, config: DepthwiseConfig) -> tuple[int, int, int]:
        """The blocks across the channels, the workers for each of those, and each worker's rounds."""
        channel_blocks = ceil_div(self.channels, config.lanes * config.channels)
        all_rounds = ceil_div(self.all_patches, _THREADS // config.lanes)
        workers = max(config.blocks * self._cores // (channel_blocks * self.parts), 1)
        rounds = ceil_div(all_rounds, min(workers, self._most_workers))
        return channel_blocks, ceil_div(all_rounds, rounds), rounds


def _axes(problem: Problem) -> list[_Axis]:
    g = problem.geometry.in_3d()
    return [_Axis.of(g, axis, problem.direction is Direction.BACKWARD_DATA) for axis in range(3)]


def _variants(problem: Problem, axes: Sequence[_Axis]) -> Iterator[tuple[int, ...]]:
    """The general variant, and those that pad this filter's rows the least."""
    general, *blocked = extension.variants("gpu/depthwise.def")
    yield general
    _, height, width = axes
    rows_fit = (
        height.taps_apart == width.taps_apart
        if problem.direction is Direction.BACKWARD_WEIGHTS
        else height.taps_apart <= _MOST_ROWS_APART
    )
    if problem.dtype != torch.float64 and (rows_fit or height.positions == 1):
        fitting = (variant for variant in blocked if variant[1] == width.taps_apart)
        yield from sorted(fitting, key=lambda variant: ceil_div(width.taps, variant[0]) * (variant[0] + 2))[
            :2
        ]


class Depthwise(GpuSolver[DepthwiseConfig]):
    name = "depthwise"

    def shape_refusal(self, problem: Problem) -> str | None:
        g = problem.geometry
        if g.c != g.groups:
            return f"needs one input channel to a group, got {g.c // g.groups}"
        if _Plan(problem, _axes(problem), 1, 1).table_bytes > _TABLE_BYTES:
            return f"needs one channel's weights to fit {_TABLE_BYTES >> 10} KiB of shared memory"
        pixel_strides = (problem.first_strides[-1], problem.second_strides[-1], problem.result_strides[-1])
        if max(pixel_strides) * g.stride[-1] * g.dilation[-1] * problem.dtype.itemsize >= 2**31:
            return "needs neighbouring pixels fewer than 2^31 bytes apart"
        return None

    def estimate(self, problem: Problem) -> dict[DepthwiseConfig, float]:
        g, axes, operands = problem.geometry, _axes(problem), Operands(Program(), problem)
        along_channels = operands.first.strides[1] == 1 and g.c > 1
        in_pairs = (
            problem.aligned
            and g.k == g.c
            and g.c % 2 == 0
            and all(
                view.strides[1] == 1 and repack.strides_divide(view, (0, 2, 3, 4), 2)
                for view in (operands.x, operands.y)
            )
        )
        fits_pairs = 2 * _Plan(problem, axes, 1, 1).table_bytes <= _TABLE_BYTES
        channels = 2 if in_pairs and fits_pairs else 1
        memory, found = common.memory_seconds(problem), {}
        for taps, step, filter_rows in _variants(problem, axes):
            plan = _Plan(problem, axes, taps, filter_rows)
            rows = min(plan.patch[1], axes[1].positions)
            tap_rows = min(filter_rows, axes[1].taps) if plan.backward_weights else axes[1].taps
            loads = ((rows - 1) * axes[1].taps_apart + tap_rows) * ((_PATCH[2] - 1) * step + taps)
            chunk = rows * tap_rows * taps * _PATCH[2] * channels + loads * (2 + channels)
            patch = (
                chunk * (1 if plan.backward_weights else plan.planes * plan.chunks)
                + 150
                + 50 * rows * channels
            )
            options = (32, 16, 8, 4, 2, 1) if along_channels else (1,)
            fitting = [lanes for lanes in options if lanes * channels * plan.table_bytes <= _TABLE_BYTES]
            for lanes in [count for count in fitting if count < 2 * plan.channels][:3]:
                # A warp's load is slower the more lines it touches.
                scatter = 1 + 0.03 * 32 / lanes if along_channels else 1.5
                for per_core in (2, 3, 6):
                    config = DepthwiseConfig(taps, step, channels, lanes, per_core)
                    channel_blocks, workers, rounds = plan.grid(config)
                    blocks = ceil_div(channel_blocks * plan.parts * workers, problem.device.cores)
                    instructions = max(blocks, 2) * _THREADS * (rounds * patch * scatter + 400)
                    busy = instructions / common.FMAS_PER_CORE_SECOND / 0.7
                    found[config] = common.LAUNCH_SECONDS * (1 + plan.backward_weights) + common.overlapped(
                        busy, memory
                    )
        return found

    def emit(self, program: Program, operands: Operands, problem: Problem, config: DepthwiseConfig) -> None:
        g, table = problem.geometry, extension.variants("gpu/depthwise.def")
        plan = _Plan(
            problem, _axes(problem), config.taps, next(row[2] for row in table if row[:2] == config[:2])
        )
        channel_blocks, workers, _ = plan.grid(config)
        program.step(
            common.kernel_unit(_SOURCE, problem.device, problem.dtype, plan.backward_weights),
            f"depthwise_{config.taps}_{config.step}_{config.channels}",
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
        return common.kernel_units(_SOURCE, device, FLOAT_DTYPES)
