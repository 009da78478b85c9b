"""A convolution seen as the GEMM of csrc/gpu/mma: its sizes, its tiles and the step that runs it."""

import functools
import math
from typing import NamedTuple

import torch

from torch_miconv.native import extension
from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument, Program, View
from torch_miconv.passes.frame import enriched
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import ceil_div, even_step
from torch_miconv.solvers.base import Operands

_SOURCE, TABLE = "gpu/mma/igemm_mma.cu", "gpu/mma/igemm_mma.def"
# The approximate exponential and division err far less than a TF32 or 16-bit product.
_NVCC_FLAGS = ("--use_fast_math", "--ftz=false", "--split-compile=0")
MOST_TERMS = 2**16  # longer sums lose too much in float32


class MmaConfig(NamedTuple):
    tile_m: int  # backward-weights turns the tile on its side
    tile_n: int
    line: int  # the bytes of depth in a step
    copy: int  # the bytes that move at a time
    splits: int  # of each tile that is left over after the last full wave
    blocks: int


class MmaVariant(NamedTuple):
    """A row of the table."""

    tile_m: int
    tile_n: int
    line: int
    copy: int
    warps_m: int
    warps_n: int
    stages: int
    blocks: int


@functools.cache
def variants() -> tuple[MmaVariant, ...]:
    return tuple(map(MmaVariant._make, extension.variants(TABLE)))


@functools.cache
def gemm_unit(device: Device, dtype: torch.dtype, direction: Direction, rich: bool) -> Unit:
    """Each direction is built apart, so that inference waits only for its own."""
    flags = _NVCC_FLAGS * (device.vendor == "nvidia")
    unit = Unit.of(_SOURCE, device, dtype, (f"-DMICONV_DIRECTION={list(Direction).index(direction)}", *flags))
    return enriched(unit._replace(name=f"{unit.name}_{direction}"), rich)


def pixel_pitch(view: View) -> int | None:
    """The one stride that steps through the pixels of all samples, if there is one."""
    return even_step((view.sizes[0], *view.sizes[2:]), (view.strides[0], *view.strides[2:]))


class MmaGemm(NamedTuple):
    """Over operands whose channels are adjacent and come in whole, aligned copies of `run` elements.

    `g` is 3-D. With one group, zeros may complete a pixel's last copy.
    """

    direction: Direction
    g: Geometry
    first: View
    second: View
    result: View
    run: int

    @property
    def phases(self) -> int:
        return math.prod(self.g.stride) if self.direction is Direction.BACKWARD_DATA else 1

    def sizes(self) -> tuple[int, int, int]:
        """Of one group and phase: its extent along tile_m, along tile_n, and its mean depth."""
        g = self.g
        c, k = g.c // g.groups, g.k // g.groups
        if self.direction is Direction.BACKWARD_DATA:
            depth = g.taps * ceil_div(k, self.run) * self.run
            return g.n * math.prod(map(ceil_div, g.input, g.stride)), c, ceil_div(depth, self.phases)
        pixels, window = g.n * math.prod(g.output), g.taps * ceil_div(c, self.run) * self.run
        return (pixels, k, window) if self.direction is Direction.FORWARD else (window, k, pixels)

    def plain_pitch(self) -> int | None:
        """Of the gathered tensor, if each position reads just the next of its pixels."""
        g = self.g
        plain = g.taps == 1 and g.input == g.output and max(g.stride) == 1 and not any(g.pad_low)
        return pixel_pitch(self.first) if plain else None

    def emit(self, program: Program, operands: Operands, problem: Problem, config: MmaConfig) -> None:
        tile_m, tile_n, line, copy, splits, blocks = config
        rows, columns, _ = self.sizes()
        row_tiles = ceil_div(rows, tile_m) * self.phases
        tiles = row_tiles * ceil_div(columns, tile_n) * self.g.groups
        split_tiles = self.left_over(tiles, problem.device.cores) if splits > 1 else 0
        epilogue = problem.epilogue
        own: dict[str, Argument]
        if self.direction is Direction.BACKWARD_WEIGHTS:
            tap_stride = even_step(self.result.sizes[2:], self.result.strides[2:])
            own = {"y_pitch": pixel_pitch(self.second), "tap_stride": tap_stride}
        else:
            own = operands.epilogue | {
                "moments": operands.moments(row_tiles) if epilogue.statistics else None
            }
        rich = bool(epilogue.has_parameters or epilogue.second_add or epilogue.second_activation)
        program.step(
            gemm_unit(problem.device, problem.dtype, self.direction, rich),
            f"igemm_mma_{tile_m}x{tile_n}_{line}_{copy}",
            geometry=self.g,
            first=self.first,
            second=self.second,
            result=self.result,
            whole_tiles=tiles - split_tiles,
            split_tiles=split_tiles,
            splits=splits,
            blocks=blocks,
            plain_pitch=self.plain_pitch(),
            partials=program.scratch(torch.float32, (split_tiles * splits, tile_m, tile_n))
            if split_tiles
            else None,
            **own,
        )

    def left_over(self, tiles: int, cores: int) -> int:
        """The tiles that a config may split: those of the last wave, or all if their sums are too long."""
        return tiles if self.sizes()[2] > MOST_TERMS else tiles % cores
