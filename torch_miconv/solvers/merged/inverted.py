"""An inverted residual block: expand, depthwise, and perhaps the projection or a mean. See inverted.cu."""

import itertools
import math
from typing import Any, NamedTuple

from torch_miconv.native import extension
from torch_miconv.problem.architectures import architecture_of
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.merged.base import (
    CYCLES_PER_SECOND,
    OCTET,
    Group,
    GroupProgram,
    MergingSolver,
)
from torch_miconv.solvers.merged.block import ACTIVATIONS, Block, block_of, emit_block

_WIDTH, _STRIPS, _PIECE_BYTES, _WARP_CHANNELS = 7, 4, 16, 16
_STRIPS_BYTES, _AFFINE_BYTES = 128, 8
_MOST_STRIPS_DOWN = 8  # unless the batch is too small to fill the card

# The instructions of each activation with its affine map, from the machine code.
_ACTIVATION_INSTRUCTIONS = {"clipped_relu": 3, "silu": 4, "hardswish": 5}


class _InvertedCycles(NamedTuple):
    """For which one warp holds its scheduler. Fitted to an H200's times for the blocks of three families."""

    start: float = 420
    weights: float = 41  # for each plane of the expansion's
    band: float = 150
    copy: float = 72
    product: float = 7.8
    activating: float = 1.3  # for each instruction
    tap: float = 1.9
    store: float = 37  # of a row, to global memory
    part: float = 270  # of the projection, and for each slice of its sum
    part_slice: float = 69
    cramped: float = 0.042  # a share, added with the fewest registers
    slab: float = 0.047  # a share, added as several thread blocks split a pixel's channels
    alone: float = 1.4  # a factor, for a warp with no other to hide its waits
    launch: float = 7200
    mean: float = 5200


_CYCLES = _InvertedCycles()


class InvertedConfig(NamedTuple):
    most_warps: int  # on a multiprocessor, which sets a thread's registers
    warps: int
    rows: int  # of a strip
    band: int  # rows between two barriers


class _InvertedPlan:
    def __init__(self, block: Block, device: Device, config: InvertedConfig) -> None:
        g = block.depthwise.problem.geometry
        self.block, self.device, self.config, self.g = block, device, config, g
        self.filter, self.stride = g.filter[0], g.stride[0]
        self.columns = (_WIDTH - 1) * self.stride + self.filter
        self.planes = block.expand.problem.geometry.c // OCTET
        self.made = block.project.problem.geometry.k if block.project else 0
        self.slabs = ceil_div(g.c, _WARP_CHANNELS * config.warps)
        self.across, self.down = ceil_div(g.output[1], _WIDTH), ceil_div(g.output[0], config.rows)
        self.strips = g.n * self.across * self.down
        self.thread_blocks = ceil_div(self.strips, _STRIPS) * self.slabs
        row_bytes = self.planes * (self.columns * _STRIPS + 1) * _PIECE_BYTES
        self.stage_bytes = config.band * self.stride * row_bytes
        # The planes of a warp's channels start half of the banks apart.
        self.hidden_plane_bytes = config.band * _WIDTH * _STRIPS * _PIECE_BYTES | 64
        self.hidden_bytes = bool(self.made) * 2 * config.warps * self.hidden_plane_bytes
        parts, channels = ceil_div(self.made, 32), _WARP_CHANNELS * config.warps
        sizes = {  # ldmatrix may read a little past the stages and the hidden values
            "stages_at": 2 * self.stage_bytes,
            "hidden_at": 2 * self.hidden_bytes,
            "expansion_at": channels * self.planes * _PIECE_BYTES,
            "projection_at": parts * 32 * channels * 2,
            "table_at": (2 * channels + 32 * parts) * _AFFINE_BYTES,
        }
        *starts, self.shared_bytes = itertools.accumulate(sizes.values(), initial=_STRIPS_BYTES)
        self.starts = dict(zip(sizes, starts, strict=True))
        by_memory = (architecture_of(device).shared_kib + 1 << 10) // (self.shared_bytes + 1024)
        self.resident = min(config.most_warps // config.warps, by_memory)

    def seconds(self) -> float:
        block, (most_warps, warps, rows, band), c = self.block, self.config, _CYCLES
        activation = 2 * c.activating * _ACTIVATION_INSTRUCTIONS[block.depthwise.activation]
        steps = rows + (self.filter - 1) // self.stride
        source_rows = self.stride * (steps if self.down > 1 else rows)  # it skips those of padding
        products = ceil_div(self.planes, 2) * ceil_div(self.columns, 2)
        bands, copies = ceil_div(steps, band), self.columns * self.planes / (8 * warps)
        parts = bands * ceil_div(min(band, rows) * _WIDTH * _STRIPS, 16) * ceil_div(self.made, 32) / warps
        source_row = self.columns * activation + products * c.product
        result_row = _WIDTH * (2 * c.tap * self.filter**2 + activation) + (not self.made) * c.store
        warp = c.start + source_rows * source_row + steps * self.stride * copies * c.copy + rows * result_row
        warp += bands * c.band + parts * (c.part + c.part_slice * warps) + self.planes * c.weights
        warp *= 1 + c.cramped * (most_warps > 16)

        def wave(blocks: int) -> float:
            return common.overlapped(ceil_div(blocks * warps, 4) * warp, c.alone * warp) if blocks else 0

        waves, rest = divmod(ceil_div(self.thread_blocks, self.device.cores), self.resident)
        busy = (waves * wave(self.resident) + wave(rest)) * (1 + c.slab * (1 - 1 / self.slabs))
        first, last = block.expand, block.project or block.depthwise
        moved = 2 * (math.prod(first.problem.shapes[0]) + math.prod(last.layout[1]))
        fixed = (c.launch + bool(block.mean) * c.mean) / CYCLES_PER_SECOND
        return fixed + common.overlapped(busy / CYCLES_PER_SECOND, moved / common.MEMORY_BYTES_PER_SECOND)


class InvertedResidual(MergingSolver):
    name = "inverted_residual"
    source, activations = "gpu/merged/inverted.cu", ACTIVATIONS

    def estimates(self, group: Group, device: Device) -> dict[Any, float]:
        if not (block := block_of(group)):
            return {}
        g = block.depthwise.problem.geometry
        all_warps, height = ceil_div(g.c, _WARP_CHANNELS), g.output[0]
        # A projection sums over all hidden channels, so one thread block must have them.
        slabs = (1,) if block.project else range(1, all_warps + 1)
        sizes = {ceil_div(all_warps, count) for count in slabs if count == 1 or count * 3 <= all_warps}
        down = max(_MOST_STRIPS_DOWN, device.cores // g.n)
        heights = {ceil_div(height, count) for count in (1, 2, 3, 4, 6, 8, 14, 28, 56) if count <= down}
        configs = (
            InvertedConfig(row[-1], *rest)
            for row in extension.variants("gpu/merged/inverted.def")
            if row[:-1] == block.variant
            for rest in itertools.product(sorted(sizes), sorted(heights), (1, 2, 4))
            if rest[0] <= row[-1]
        )
        plans = (_InvertedPlan(block, device, config) for config in configs)
        return {plan.config: plan.seconds() for plan in plans if plan.resident}

    def program(self, group: Group, device: Device, config: InvertedConfig) -> GroupProgram:
        block, program = block_of(group), GroupProgram()
        assert block
        plan = _InvertedPlan(block, device, config)
        unit = self.unit(device, block.depthwise.layout[0], block.depthwise.activation)
        emit_block(
            program,
            block,
            device,
            (unit, "_".join(map(str, ("inverted", *block.variant, config.most_warps)))),
            plan.strips,
            **plan.starts,
            **{name: getattr(plan, name) for name in _PLANNED},
            source_size=plan.g.input,
            result_size=plan.g.output,
            rows=config.rows,
            band=config.band,
            warps=config.warps,
            most_shared_bytes=architecture_of(device).shared_kib << 10,
        )
        return program


_PLANNED = (
    "planes", "slabs", "across", "down", "strips", "made", "stage_bytes", "hidden_plane_bytes",
    "hidden_bytes", "shared_bytes", "thread_blocks",
)  # fmt: skip
