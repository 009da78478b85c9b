"""A convolution seen as the GEMM of csrc/gpu/sm90: its sizes, its tiles and the step that runs it."""

import dataclasses
import enum
import functools
import math
from typing import NamedTuple

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument, Program, View
from torch_miconv.passes import repacking
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import ceil_div, dense_strides
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu.common import (
    FAST_MATH,
    MAX_COUNT,
    kernel_unit,
    kernel_units,
    tallied_samples,
    tally_rows,
)
from torch_miconv.solvers.gpu.sm90 import tensor_map, windows
from torch_miconv.solvers.gpu.sm90.windows import Taps, Window

HALO_TAPS = 3
HALO_LINES = 8
MAX_PHASES = 16
BAND = 16
CLUSTER_SIZES = (2, 3, 4, 6, 8)
_GPCS = 8  # groups of pairs of multiprocessors. A cluster stays within one.
_PATCH_ROWS = 16
TENSORS = ("sums", "second_result", "residual", "second_residual")  # of an epilogue, beside its result
# For moments of each sample no tile spans two. With more tiles than this for that, a pass takes them sooner.
_MOST_TILES_FOR_MOMENTS = 1.1
_SOURCE = "gpu/sm90/igemm_sm90.cu"
_FLAGS = (*FAST_MATH, "--split-compile=0")


class GemmConfig(NamedTuple):
    tile_m: int
    tile_n: int
    teams: int  # 1: the warpgroups share a tile; 2: they take tiles in turn
    taps: int  # that share one load of the pixels
    splits: int  # of each tile that is left over after the last full wave
    resident: int  # 1: each thread block loads its weights once, and keeps them in shared memory


class Storing(enum.IntEnum):
    ROW_VECTORS = 0
    ROW_ELEMENTS = 1
    COLUMN_VECTORS = 2
    COLUMN_ELEMENTS = 3


def gemm_units(device: Device) -> list[Unit]:
    halves = (torch.bfloat16, torch.float16)
    banded = (_banded(unit) for unit in kernel_units(_SOURCE, device, halves, *_FLAGS))
    plain = kernel_units(_SOURCE, device, (*halves, torch.float32), *_FLAGS)
    return [*plain, *(unit for unit in banded if "_weights" not in unit.name)]


def _banded(unit: Unit) -> Unit:
    return unit._replace(name=f"{unit.name}_banded", flags=(*unit.flags, "-DMICONV_BANDED"))


def joins_in_cluster(tiles: int, splits: int, cores: int) -> bool:
    """Whether the parts of each tile run as one cluster, which adds them with no second launch."""
    stranded = _GPCS * (splits - 2 + splits % 2)  # at most, in the corners that no whole cluster fits
    return splits in CLUSTER_SIZES and tiles * splits <= cores - stranded


def _lies_by_pixels(view: View) -> bool:
    return view.strides[1] == 1 and tensor_map.even_pitch(view, 0) is not None


def _as_rows(view: View, by_pixels: bool) -> View:
    """With the pitch of the GEMM's rows as its pixels' stride. Unless they are pixels, rows are offsets."""
    pitch = tensor_map.even_pitch(view, 0) or view.sizes[1] if by_pixels else 1
    return view._replace(strides=(0, 1 if by_pixels else view.strides[1], pitch, pitch, pitch))


@functools.lru_cache(1)  # for the refusal, the estimates and the launch in turn
def windows_of(direction: Direction, g: Geometry) -> tuple[Window, ...]:
    over = windows.over_output if direction is Direction.BACKWARD_DATA else windows.over_input
    return tuple(over(g, axis) for axis in range(3))


@dataclasses.dataclass(unsafe_hash=True)
class Gemm:
    """Over operands that TMA can read: with aligned pixels or, if `planar`, aligned planes.

    `g` is 3-D. In a planar GEMM each image's pixels are padded to whole lines. In a banded one each group
    has at most 64 channels of 16 bits, and its weights are zero but for BAND × BAND blocks on the diagonal.
    """

    direction: Direction
    g: Geometry
    first: View
    second: View
    result: View
    planar: bool = False
    banded: bool = False

    def __post_init__(self) -> None:
        direction, g = self.direction, self.g
        self.backward_data = direction is Direction.BACKWARD_DATA
        self.backward_weights = direction is Direction.BACKWARD_WEIGHTS
        self.line = tensor_map.LINE_BYTES // self.result.dtype.itemsize
        self.group_c, self.group_k = g.c // g.groups, g.k // g.groups
        # The channels of a group in the first operand and in the result.
        self.summed, self.made = (
            (self.group_k, self.group_c) if self.backward_data else (self.group_c, self.group_k)
        )
        if self.planar:
            plane = ceil_div(math.prod(g.input), self.line) * self.line
            self.windows: tuple[Window, ...] = (Window(1), Window(1), Window(plane))
        else:
            self.windows = windows_of(direction, g)
        self.phases = math.prod(len(window.phases) for window in self.windows)
        self._rows = g.n * self.windows[0].positions * self.windows[1].positions
        self.halo = self._halo()

    def _halo(self) -> int:
        """The extra positions that let a filter row's three taps share pixels; 0 if they cannot."""
        g, window = self.g, self.windows[2]
        if (g.filter[2], g.stride[2]) != (HALO_TAPS, 1) or window.reach > HALO_LINES:
            return 0
        if self._rows * (window.positions + window.reach) >= MAX_COUNT:
            return 0
        if self.backward_weights and self.result.dtype == torch.float32:
            return 0
        wider = [*self.windows[:2], window._replace(positions=window.positions + window.reach)]
        return 0 if tensor_map.im2col_refusal(self.first.sizes[2:], wider) else window.reach

    def positions(self, taps: int) -> int:
        return self._rows * (self.windows[2].positions + (self.halo if taps > 1 else 0))

    def tile_counts(self, tile_m: int, tile_n: int, taps: int) -> tuple[int, int]:
        """Down and across one phase of one group."""
        if self.backward_weights:
            columns = self.g.taps * ceil_div(self.group_c, self.line) * self.line
            return ceil_div(self.group_k, tile_m), ceil_div(columns, tile_n)
        return ceil_div(self.positions(taps), tile_m), ceil_div(self.made, tile_n)

    def steps(self, taps: int) -> int:
        """Of one tile, summed over the phases."""
        if self.backward_weights:
            return ceil_div(self.positions(taps), self.line)
        return ceil_div(self.summed, self.line) * self.g.taps // taps

    def _weight_box_lines(self, tile_n: int) -> int:
        if not self.backward_data:
            return min(tile_n, ceil_div(self.made, 8) * 8)
        # TF32 transposes whole blocks.
        return (
            self.line // 2
            if 2 * self.summed <= self.line and self.result.dtype != torch.float32
            else self.line
        )

    def lines_per_step(self, tile_m: int, tile_n: int, taps: int) -> tuple[int, int]:
        """Of A and of B."""
        halo = HALO_LINES if taps > 1 else 0
        if self.backward_weights:
            return tile_m, self.line + halo if halo else tile_n
        boxes = tile_n // self.line if self.backward_data else 1
        return tile_m + halo, taps * boxes * self._weight_box_lines(tile_n)

    def storing(self, taps: int) -> Storing:
        if self.result.strides[1] == 1:
            columns = self.group_c if self.backward_weights else self.made
            return (
                Storing.ROW_ELEMENTS
                if columns % repacking.vector_elements(self.result)
                else Storing.ROW_VECTORS
            )
        if self.backward_weights:
            return Storing.ROW_ELEMENTS
        in_fours = taps == 1 and self.phases == 1 and math.prod(self.result.sizes[2:]) % 4 == 0
        return Storing.COLUMN_VECTORS if in_fours else Storing.COLUMN_ELEMENTS

    def emit(self, program: Program, operands: Operands, problem: Problem, config: GemmConfig) -> None:
        device = problem.device
        tile_m, tile_n, teams, taps, splits, resident = config
        m_tiles, n_tiles = self.tile_counts(tile_m, tile_n, taps)
        column_tiles, samples = n_tiles * self.g.groups, tallied_samples(problem)
        statistics = problem.epilogue.statistics and splits == 1 and column_tiles <= device.cores
        sample_tiles = ceil_div(self.positions(taps) // samples, tile_m)
        if statistics and samples > 1 and samples * sample_tiles <= m_tiles * _MOST_TILES_FOR_MOMENTS:
            m_tiles = sample_tiles
        else:
            statistics, samples = statistics and samples == 1, 1
        tiles = m_tiles * column_tiles * self.phases * samples
        split_tiles = tiles % device.cores if splits > 1 else 0
        blocks = min(tiles + split_tiles * (splits - 1), device.cores)
        clustered = joins_in_cluster(tiles, splits, device.cores)
        if statistics or resident:
            blocks -= blocks % column_tiles  # so that each thread block stays with one set of channels
        walk = list(self.windows)
        if taps > 1:
            walk[2] = walk[2]._replace(positions=walk[2].positions + self.halo)
        own = (
            self._weight_gradient(config, walk)
            if self.backward_weights
            else self._gather(config, walk, operands.epilogue, samples)
        )
        unit = kernel_unit(_SOURCE, problem, *_FLAGS)
        program.step(
            _banded(unit) if self.banded else unit,
            f"igemm_sm90_{tile_m}x{tile_n}_{teams}_{taps}",
            tile_m=tile_m,
            tile_n=tile_n,
            m_tiles=m_tiles,
            n_tiles=n_tiles,
            groups=self.g.groups,
            whole_tiles=tiles - split_tiles,
            split_tiles=split_tiles,
            splits=splits,
            blocks=blocks,
            partials=program.scratch(torch.float32, (split_tiles * splits, tile_m, tile_n))
            if split_tiles and not clustered
            else None,
            clustered=clustered,
            phases=self.phases,
            **tally_rows(
                operands, statistics, samples, tiles // column_tiles, max(blocks // column_tiles, 1) * teams
            ),
            resident_steps=resident * self.steps(taps),
            down_first=self.backward_weights and tile_n > tile_m,
            positions=[window.positions for window in walk],
            storing=self.storing(taps),
            **own,
        )

    def _gather(
        self, config: GemmConfig, walk: list[Window], epilogue: dict[str, Argument], samples: int
    ) -> dict[str, Argument]:
        result, halo = self.result, config.taps > 1
        if self.planar:
            source = tensor_map.plane_map("a", self.first)
            flat = (0, 0, tensor_map.even_pitch(result, 2) or 0)
            result = result._replace(
                sizes=(*result.sizes[:2], 1, 1, math.prod(result.sizes[2:])),
                strides=(*result.strides[:2], *flat),
            )
        else:
            source = tensor_map.pixel_map("a", self.first, walk, config.tile_m + (HALO_LINES if halo else 0))
        if halo:
            walk = [*walk[:2], walk[2]._replace(phases=(Taps(1, 0, walk[2].phases[0].distance),))]
        axes = {
            f"axis_{i}": (
                self.g.filter[i],
                window.tap_step,
                window.distance_step,
                *(value for taps in window.phases for value in taps),
            )
            for i, window in enumerate(walk)
        }
        box = (self._weight_box_lines(config.tile_n), 1 if self.backward_data else config.taps)
        by_pixels = _lies_by_pixels(result)
        tensors = {"result": self.result} | {name: epilogue.get(name) for name in TENSORS}
        if by_pixels:
            pixels = dense_strides((result.sizes[0], 1, *result.sizes[2:]))
            result = result._replace(strides=(pixels[0], 1, *pixels[2:]))
        even_rows = by_pixels and not halo and self.phases == 1 and not self.planar
        sample_rows = self.positions(config.taps) // samples
        return {
            **epilogue,
            **{name: _as_rows(view, by_pixels) for name, view in tensors.items() if isinstance(view, View)},
            **source,
            **tensor_map.weight_map("b", self.second, self.g.groups, *box),
            **(self._result_map(samples, sample_rows) if even_rows else {}),
            **axes,
            "sample_rows": sample_rows,
            "frame": result,
            "summed": self.summed,
            "only_phase_steps": self.g.taps // config.taps if self.phases == 1 else 0,
            "even_rows": even_rows,
            "transposed": self.backward_data,
        }

    def _result_map(self, samples: int, rows: int) -> dict[str, Argument]:
        """Through which TMA stores a 16-bit result, if its address and the epilogue allow."""
        if self.result.dtype.itemsize != 2:
            return {}
        return tensor_map.patch_map("c", self.result, self.g.groups, samples, rows, _PATCH_ROWS)

    def _weight_gradient(self, config: GemmConfig, walk: list[Window]) -> dict[str, Argument]:
        x, y = self.first, self.second
        if self.planar:
            maps = tensor_map.plane_map("a", y) | tensor_map.plane_map("b", x)
        else:
            # The halo's extra positions lie outside y, where it reads as zero.
            maps = tensor_map.pixel_map("a", y, [Window(window.positions) for window in walk], self.line)
            maps |= tensor_map.pixel_map("b", x, walk, self.line + (HALO_LINES if config.taps > 1 else 0))
        return {
            **maps,
            "frame": self.result,
            "result": _as_rows(self.result, False),
            "taps": config.taps,
            "steps": self.steps(config.taps),
            "dilation": [window.distance_step for window in walk],
            "tap_stride": tensor_map.even_pitch(self.result, 2) or 0,
        }
