"""A portable implicit GEMM on the ordinary multiply-add units, for any card, dtype, layout and grouping."""

import enum
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_miconv.native import extension
from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Program, View
from torch_miconv.passes import repacking
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import accumulator_dtype
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu import common, repack
from torch_miconv.solvers.gpu.common import GpuSolver

_SOURCE, _VARIANTS = "gpu/portable/igemm_tiled.cu", "gpu/portable/igemm_tiled.def"
_DEPTH = 16  # of a step
_RUN = 4  # channels that are loaded together
_BLOCKS_PER_CORE = 2
_LEAST_STEPS_PER_SPLIT = 4
_MOST_STEPS_PER_SPLIT = 2048  # longer sums lose too much in float32
# Besides its own multiply-adds, a step costs this many for each row and column that it loads.
_FMAS_PER_LINE = 440
_STEPS_PER_TILE = 2.3
_LEAST_BLOCKS = 1.5  # a multiprocessor with a single block cannot hide its latencies


class TiledConfig(NamedTuple):
    tile_m: int
    tile_n: int
    splits: int


class SquareStoring(enum.IntEnum):
    ELEMENTS = 0
    ROWS = 1
    COLUMNS = 2


class _Sizes(NamedTuple):
    """Of the GEMM of one group and one phase."""

    gemm_m: int
    gemm_n: int
    gemm_k: int
    phases: int

    @staticmethod
    def of(problem: Problem) -> "_Sizes":
        g = problem.geometry
        c, k = g.c // g.groups, g.k // g.groups
        if problem.direction is Direction.BACKWARD_DATA:
            pixels, phases = g.n * math.prod(map(ceil_div, g.input, g.stride)), math.prod(g.stride)
            return _Sizes(pixels, c, ceil_div(g.taps * ceil_div(k, _RUN) * _RUN, phases), phases)
        pixels, columns = g.n * math.prod(g.output), g.taps * ceil_div(c, _RUN) * _RUN
        return (
            _Sizes(pixels, k, columns, 1)
            if problem.direction is Direction.FORWARD
            else _Sizes(k, columns, pixels, 1)
        )


def _whole_runs(view: View, axis: int, channels: int) -> bool:
    others = tuple(i for i in range(5) if i != axis)
    return view.strides[axis] == 1 and channels % _RUN == 0 and repacking.strides_divide(view, others, _RUN)


def _needs_64_bit_offsets(problem: Problem) -> bool:
    operands = zip(problem.shapes, (problem.first_strides, problem.second_strides), strict=False)
    return any(sum(map(operator.mul, sizes, strides)) >= 2**32 for sizes, strides in operands)


def _step_seconds(tile_m: int, tile_n: int, wide: bool = False) -> float:
    fmas = tile_m * tile_n * _DEPTH * (1 + wide) + (tile_m + tile_n) * _FMAS_PER_LINE
    return fmas / common.FMAS_PER_CORE_SECOND


@functools.cache
def _least_step_seconds() -> float:
    return min(_step_seconds(m, n) for m, n, *_ in extension.variants(_VARIANTS))


class IgemmTiled(GpuSolver[TiledConfig]):
    name = "igemm_tiled"

    def shape_refusal(self, problem: Problem) -> str | None:
        sizes = _Sizes.of(problem)
        tiles = (
            ceil_div(sizes.gemm_m, 64) * ceil_div(sizes.gemm_n, 32) * sizes.phases * problem.geometry.groups
        )
        return "needs fewer than 2^30 tiles" if tiles >= 2**30 else None

    def least_cost(self, problem: Problem) -> float:
        sizes = _Sizes.of(problem)
        fmas = math.prod(sizes) * problem.geometry.groups / problem.device.cores
        steps = min(ceil_div(sizes.gemm_k, _DEPTH), _LEAST_STEPS_PER_SPLIT) + _STEPS_PER_TILE
        one_tile = _LEAST_BLOCKS * steps * _least_step_seconds()
        return common.LAUNCH_SECONDS + max(fmas / common.FMAS_PER_CORE_SECOND, one_tile)

    def estimate(self, problem: Problem) -> dict[TiledConfig, float]:
        gemm_m, gemm_n, gemm_k, phases = _Sizes.of(problem)
        steps, cores, wide = ceil_div(gemm_k, _DEPTH), problem.device.cores, problem.dtype == torch.float64
        partial_bytes = math.prod(problem.shapes[2]) * accumulator_dtype(problem.dtype).itemsize
        most_splits = max(min(steps // _LEAST_STEPS_PER_SPLIT, common.PARTIAL_SUMS_BYTES // partial_bytes), 1)
        huge = _needs_64_bit_offsets(problem)
        memory, found = common.memory_seconds(problem), {}
        for tile_m, tile_n, squares_m, squares_n in extension.variants(_VARIANTS):
            if (wide or huge) and squares_m * squares_n > 1:
                continue
            tiles = ceil_div(gemm_m, tile_m) * ceil_div(gemm_n, tile_n) * phases * problem.geometry.groups
            step = _step_seconds(tile_m, tile_n, wide)
            wanted = (1, 2, *(waves * _BLOCKS_PER_CORE * cores // tiles for waves in (1, 2, 3)))
            for splits in {
                min(max(count, ceil_div(steps, _MOST_STEPS_PER_SPLIT)), most_splits) for count in wanted
            }:
                blocks = max(ceil_div(tiles * splits, cores), _LEAST_BLOCKS)
                busy = blocks * (ceil_div(steps, splits) + _STEPS_PER_TILE) * step
                adding = common.LAUNCH_SECONDS + splits * partial_bytes / common.MEMORY_BYTES_PER_SECOND
                seconds = common.LAUNCH_SECONDS + common.overlapped(busy, memory) + (splits > 1) * adding
                found[TiledConfig(tile_m, tile_n, splits)] = seconds
        return found

    def emit(self, program: Program, operands: Operands, problem: Problem, config: TiledConfig) -> None:
        with repack.phases_in_channels_last(program, operands, problem):
            self._emit_gemm(program, operands, problem, config)

    def _emit_gemm(self, program: Program, operands: Operands, problem: Problem, config: TiledConfig) -> None:
        g, sizes, (tile_m, tile_n, splits) = problem.geometry, _Sizes.of(problem), config
        c, k = g.c // g.groups, g.k // g.groups
        backward_data = problem.direction is Direction.BACKWARD_DATA
        backward_weights = problem.direction is Direction.BACKWARD_WEIGHTS
        first, second, result = operands.first, operands.second, operands.result
        # With the taps innermost, each weight of a step would come from a sector of its own.
        if (
            not backward_weights
            and second.strides[1] != 1
            and c >= 2 * _RUN
            and problem.dtype != torch.float64
        ):
            second = repack.to_channels_last(program, problem.device, second, problem.aligned)
        if result.strides[1] == 1:
            columns = k if problem.direction is Direction.FORWARD else c
            storing = SquareStoring.ROWS if columns % _RUN == 0 else SquareStoring.ELEMENTS
        else:
            in_fours = not backward_weights and sizes.phases == 1 and math.prod(result.sizes[2:]) % _RUN == 0
            storing = SquareStoring.COLUMNS if in_fours else SquareStoring.ELEMENTS
        m_tiles, n_tiles = ceil_div(sizes.gemm_m, tile_m), ceil_div(sizes.gemm_n, tile_n)
        second_runs = _whole_runs(
            second, 0 if backward_data else 1, c if problem.direction is Direction.FORWARD else k
        )
        program.step(
            common.kernel_unit(_SOURCE, problem),
            f"igemm_tiled_{tile_m}x{tile_n}",
            geometry=g,
            backward_data=backward_data,
            first=first,
            first_whole_runs=problem.aligned and _whole_runs(first, 1, k if backward_data else c),
            second=second,
            second_whole_runs=problem.aligned and second_runs,
            result=result,
            storing=storing,
            m_tiles=m_tiles,
            n_tiles=n_tiles,
            groups=g.groups,
            phases=sizes.phases,
            splits=splits,
            blocks=m_tiles * n_tiles * g.groups * sizes.phases * splits,
            partials=common.partial_sums(program, splits, result) if splits > 1 else None,
            moments=operands.moments(m_tiles * sizes.phases)
            if problem.epilogue.statistics and splits == 1
            else None,
            **operands.epilogue,
        )

    def units(self, device: Device) -> Sequence[Unit]:
        return (repacking.repack_unit(device), *common.kernel_units(_SOURCE, device))
