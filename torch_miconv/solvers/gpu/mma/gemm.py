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
from torch_miconv.problem.architectures import architecture_of
from torch_miconv.problem.device import Device
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import ceil_div, even_step, pixel_pitch
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu.common import FAST_MATH

_SOURCE, _TABLE = "gpu/mma/igemm_mma.cu", "gpu/mma/igemm_mma.def"
_BESIDE_THE_RING = 3072  # bytes of shared memory, about
MOST_TERMS = 2**16  # longer sums lose too much in float32


class MmaConfig(NamedTuple):
    tile_m: int  # backward-weights turns the tile on its side
    tile_n: int
    line: int  # the bytes of depth in a step
    copy: int  # the bytes that move at a time
    splits: int  # of each tile that is left over after the last full wave
    persistent: int  # 1: a thread block takes many tiles, and loads each while it stores the one before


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

    def resident(self, device: Device) -> int:
        """How many thread blocks a multiprocessor holds."""
        shared_bytes = self.stages * (self.tile_m + self.tile_n) * self.line + _BESIDE_THE_RING
        fitting = architecture_of(device).shared_kib * 1024 // shared_bytes
        return 1 if device.vendor == "amd" else max(min(self.blocks, fitting), 1)


@functools.cache
def variants() -> tuple[MmaVariant, ...]:
    return tuple(map(MmaVariant._make, extension.variants(_TABLE)))


@functools.cache
def gemm_unit(device: Device, dtype: torch.dtype, direction: Direction, rich: bool) -> Unit:
    """Each direction is built apart, so that inference waits only for its own."""
    flags = (*FAST_MATH, "--split-compile=0") * (device.vendor == "nvidia")
    unit = Unit.of(_SOURCE, device, dtype, (f"-DMICONV_DIRECTION={list(Direction).index(direction)}", *flags))
    return enriched(unit._replace(name=f"{unit.name}_{direction}"), rich)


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
        return pixel_pitch(self.first.sizes, self.first.strides) if plain else None

    def stores_by_elements(self) -> bool:
        result = self.result
        if result.strides[1] == 1:
            return result.sizes[1] % self.run > 0
        in_order = self.direction is not Direction.BACKWARD_WEIGHTS and self.phases == 1
        return not (in_order and math.prod(result.sizes[2:]) % 4 == 0)

    def left_over(self, tiles: int, variant: MmaVariant, device: Device) -> int:
        """The tiles that a config may split: those of the last wave, or all if their sums are too long.

        The thread blocks that start together are not dealt out evenly, so they count as one wave.
        """
        whole = tiles <= variant.resident(device) * device.cores or self.sizes()[2] > MOST_TERMS
        return tiles if whole else tiles % device.cores

    def persistent_blocks(self, tasks: int, variant: MmaVariant, device: Device) -> int:
        """Where it adds few rounds, each keeps to one set of channels, and meets each phase in turn."""
        room = variant.resident(device) * device.cores
        if tasks <= room:
            return tasks
        across = ceil_div(self.sizes()[1], variant.tile_n) * self.g.groups
        even = across * next((n for n in range(room // across, 0, -1) if math.gcd(n, self.phases) == 1), 0)
        if even and 25 * ceil_div(tasks, even) <= 26 * ceil_div(tasks, room):
            return even
        return room if self.phases == 1 else tasks

    def emit(self, program: Program, operands: Operands, problem: Problem, config: MmaConfig) -> None:
        tile_m, tile_n, line, copy, splits, persistent = config
        variant = next(v for v in variants() if v[:4] == config[:4])
        rows, columns, _ = self.sizes()
        row_tiles = ceil_div(rows, tile_m) * self.phases
        tiles = row_tiles * ceil_div(columns, tile_n) * self.g.groups
        split_tiles = self.left_over(tiles, variant, problem.device) if splits > 1 else 0
        tasks = tiles + split_tiles * (splits - 1)
        epilogue = problem.epilogue
        own: dict[str, Argument]
        if self.direction is Direction.BACKWARD_WEIGHTS:
            tap_stride = even_step(self.result.sizes[2:], self.result.strides[2:])
            own = {"y_pitch": pixel_pitch(self.second.sizes, self.second.strides), "tap_stride": tap_stride}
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
            blocks=self.persistent_blocks(tasks, variant, problem.device) if persistent else tasks,
            plain_pitch=self.plain_pitch(),
            partials=program.scratch(torch.float32, (split_tiles * splits, tile_m, tile_n))
            if split_tiles
            else None,
            **own,
        )
