"""Stems, and the backward-data of heads: a source of very few channels, read as it lies."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_miconv.native import extension
from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Program, View
from torch_miconv.passes import repacking
from torch_miconv.passes.frame import enriched
from torch_miconv.problem import ALIGNMENT_BYTES, Direction, Problem
from torch_miconv.problem.architectures import architecture_of
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.common import GpuSolver
from torch_miconv.solvers.gpu.sm90.gemm import windows_of

_MOST_CHANNELS = 8
_WARPS, _WARP_PIXELS, _STAGES = 8, 32, 3
_SLICE_BYTES, _TABLE_BYTES, _MOMENTS_BYTES = 32, 16, 12
_MOST_SHARED_BYTES = 98 << 10

# Cycles of an H100's multiprocessor, for one tile: its fixed part, and those for each vector or element that
# it loads, for each slice of the sum (alone, and with each column), and for each column that it stores.
_CYCLES_PER_SECOND = 1.75e9
_TILE_CYCLES, _PIECE_CYCLES, _SLICE_CYCLES, _PRODUCT_CYCLES, _COLUMN_CYCLES = 350, 0.45, 150, 3.0, 14
_BY_ELEMENTS = 6


class ThinConfig(NamedTuple):
    columns: int
    across: int  # warps side by side in a tile


@functools.cache
def _unit(device: Device, dtype: torch.dtype) -> Unit:
    return enriched(Unit.of("gpu/sm80/thin.cu", device, dtype, common.FAST_MATH))


def _has_mma(device: Device) -> bool:
    return device.vendor == "nvidia" and "tf32" in architecture_of(device).matrix_types


class _ThinPlan:
    def __init__(self, problem: Problem, source: View, config: ThinConfig) -> None:
        g, itemsize = problem.geometry.in_3d(), problem.dtype.itemsize
        self.problem, self.config, self.source = problem, config, source
        self.windows = windows = windows_of(problem.direction, g)
        (_, channels, *_, width), vector = source.sizes, ALIGNMENT_BYTES // itemsize
        interleaved = (source.strides[1], source.strides[4]) == (1, channels)
        self.inner = inner = channels if interleaved else 1  # elements from pixel to pixel in a run
        self.in_vectors = (
            problem.aligned
            and source.strides[4] == inner
            and width * inner % vector == 0
            and repacking.strides_divide(source, (0, 2, 3) if interleaved else (0, 1, 2, 3), vector)
        )
        piece = vector if self.in_vectors else 1
        self.tile = (_WARPS // config.across, _WARP_PIXELS * config.across)
        depth, height, span = (
            (side - 1) * w.step + w.reach + 1 for side, w in zip((1, *self.tile), windows, strict=True)
        )
        self.slack = windows[2].lower * inner % piece  # a run starts at a whole vector
        self.box = (ceil_div(self.slack + span * inner, piece), height, depth)
        self.row_pitch, self.pieces = self.box[0] * piece, math.prod(self.box) * (channels // inner)
        self.slices = ceil_div(channels * g.taps * itemsize, _SLICE_BYTES)
        self.tallies = problem.epilogue.statistics and (config.columns, 1) in extension.variants(
            "gpu/sm80/thin.def"
        )
        self.stage_bytes = ceil_div(self.pieces * piece, vector) * ALIGNMENT_BYTES
        sizes = (
            _STAGES * self.stage_bytes,
            self.slices * _SLICE_BYTES // itemsize * 4,
            self.slices * _SLICE_BYTES * config.columns,
            config.columns * _TABLE_BYTES,
            self.tallies * _WARPS * config.columns * _MOMENTS_BYTES,
        )
        *self.starts, self.shared_bytes = itertools.accumulate(sizes)
        self.counts = (
            ceil_div(windows[2].positions, self.tile[1]),
            ceil_div(windows[1].positions, self.tile[0]),
            windows[0].positions,
        )
        self.column_tiles = ceil_div(problem.shapes[2][1], config.columns)
        by_registers = 3 if config.columns <= 32 and not self.tallies else 2
        by_memory = (architecture_of(problem.device).shared_kib + 1 << 10) // (self.shared_bytes + 1024)
        self.resident = min(by_registers, by_memory)
        workers = self.resident * problem.device.cores // self.column_tiles or 1
        self.teams = common.tally_teams(problem, workers) if self.tallies else 1
        self.tiles = g.n // self.teams * math.prod(self.counts)  # of each team, as the workers are
        self.workers = min(self.tiles, workers // self.teams)

    def seconds(self) -> float:
        problem, n, made = self.problem, self.config.columns, self.problem.shapes[2][1]
        in_runs = problem.channels_last and made % min(n // 4, ALIGNMENT_BYTES // problem.dtype.itemsize) == 0
        tile = (
            _TILE_CYCLES + self.pieces * _PIECE_CYCLES + self.slices * (_SLICE_CYCLES + n * _PRODUCT_CYCLES)
        )
        tile += n * _COLUMN_CYCLES * (1 if in_runs else _BY_ELEMENTS)
        in_all = self.teams * self.tiles * self.column_tiles
        tiles = ceil_div(in_all, problem.device.cores) + 2  # its tables count as two
        busy = tiles * tile * (1 + 0.6 / self.resident**2) / _CYCLES_PER_SECOND
        seconds = common.LAUNCH_SECONDS + common.overlapped(busy, common.traffic_seconds(problem))
        return seconds + (problem.epilogue.statistics and not self.tallies) * common.moments_seconds(problem)

    def emit(self, program: Program, operands: Operands) -> None:
        problem, source, windows, inner, w = self.problem, self.source, self.windows, self.inner, operands.w
        made, summed = (1, 0) if problem.direction is Direction.BACKWARD_DATA else (0, 1)
        pitches = (self.box[1] * self.row_pitch, self.row_pitch, inner)
        distances = [
            (each.distance_step * pitch, each.phases[0].distance * pitch)
            for each, pitch in zip(windows, pitches, strict=True)
        ]
        channel_pitch = self.box[2] * pitches[0] if inner == 1 else 1
        samples = common.tallied_samples(problem) // self.teams
        program.step(
            _unit(problem.device, problem.dtype),
            f"thin_{self.config.columns}_{self.tallies:d}",
            source=source,
            weights=w,
            result=operands.result,
            **operands.epilogue,
            **common.tally_rows(operands, self.tallies, samples, self.tiles, self.workers, self.teams),
            **dict(zip(("offsets_at", "weights_at", "table_at", "shares_at"), self.starts, strict=True)),
            column_tiles=self.column_tiles,
            warps_across=self.config.across,
            counts=self.counts,
            box=self.box,
            summed=(source.sizes[1], *w.sizes[:1:-1]),
            tiles=self.tiles,
            slices=self.slices,
            terms=source.sizes[1] * problem.geometry.taps,
            pieces=self.pieces,
            in_vectors=self.in_vectors,
            tile=self.tile,
            step=(windows[0].step, windows[1].step, windows[2].step * inner),
            origin=(windows[0].lower, windows[1].lower, windows[2].lower * inner - self.slack),
            source_size=(*source.sizes[2:4], source.sizes[4] * inner),
            result_size=operands.result.sizes[2:],
            term_strides=(channel_pitch, *(step for step, _ in reversed(distances))),
            first_term=self.slack + sum(first for _, first in distances),
            row_pitch=self.row_pitch,
            stage_bytes=self.stage_bytes,
            source_strides=(*source.strides[:4], source.strides[4] // inner),
            weight_strides=(w.strides[summed], *w.strides[:1:-1], w.strides[made]),
            thread_blocks=self.workers * self.column_tiles,
            teams=self.teams,
            team_samples=problem.geometry.n // self.teams,
            shared_bytes=self.shared_bytes,
        )


class Thin(GpuSolver[ThinConfig]):
    name = "thin"

    def shape_refusal(self, problem: Problem) -> str | None:
        g = problem.geometry
        if not _has_mma(problem.device):
            return f"needs an NVIDIA GPU of sm_80 or later, got {problem.device.architecture}"
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return "leaves backward-weights to others"
        if problem.direction is Direction.BACKWARD_DATA and max(g.stride) > 1:
            return "needs stride 1 in backward-data"
        if g.groups > 1 or problem.shapes[0][1] > _MOST_CHANNELS:
            return f"needs one group, and at most {_MOST_CHANNELS} channels in the tensor that it reads"
        return common.precision_refusal(problem) or (
            None if self._estimates(problem) else "needs a smaller filter, for its tiles to fit shared memory"
        )

    def config_fits(self, problem: Problem, config: ThinConfig) -> bool:
        source = Operands(Program(), problem, whole=True).first
        return _ThinPlan(problem, source, config).shared_bytes <= _MOST_SHARED_BYTES

    def stores_whole(self, problem: Problem) -> bool:
        return not common.has_sample_vectors(problem)

    def estimate(self, problem: Problem) -> dict[ThinConfig, float]:
        source, made = Operands(Program(), problem, whole=True).first, problem.shapes[2][1]
        widths = sorted({n for n, _ in extension.variants("gpu/sm80/thin.def")})
        widest = next((n for n in widths if n >= made), widths[-1])
        configs = (
            ThinConfig(n, across) for n in widths if min(widest, 32) <= n <= widest for across in (1, 2, 8)
        )
        plans = (_ThinPlan(problem, source, config) for config in configs)
        return {plan.config: plan.seconds() for plan in plans if plan.shared_bytes <= _MOST_SHARED_BYTES}

    def emit(self, program: Program, operands: Operands, problem: Problem, config: ThinConfig) -> None:
        _ThinPlan(problem, operands.first, config).emit(program, operands)

    def units(self, device: Device) -> Sequence[Unit]:
        return [_unit(device, dtype) for dtype in common.MATRIX_DTYPES if _has_mma(device)]
