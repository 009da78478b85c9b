"""An inverted residual block on the CPU, in float32. See csrc/cpu/inverted.cpp."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.cpu import tiled
from torch_miconv.solvers.cpu.layer import LANES
from torch_miconv.solvers.merged.base import Group, GroupProgram, MergingSolver
from torch_miconv.solvers.merged.block import ACTIVATIONS, Block, block_of, emit_block

_RUN = 7  # results of the depthwise filter in registers
_CHUNK_VECTORS = 12  # of hidden channels that are projected at once
_LEAST_WIDTH = 24  # shorter rows use the weights too little, and so go by channels
_LEAST_PIXELS, _MOST_PIXELS = 48, 512  # of a band that goes by channels
_MOST_BYTES = 2 << 20  # of its worker's scratch, which is mostly weights that stream

# Cycles for each vector: of a product's term, of an epilogue, and to pack weights or write a result. The
# activation's own cost is left out, as it is from the estimates of the separate layers.
_TERM_CYCLES, _EPILOGUE_CYCLES, _MOVE_CYCLES = 0.52, 2, 3


class BandConfig(NamedTuple):
    rows: int  # of the result, in a worker's item
    by_rows: bool = True  # or by channels


class _BandPlan:
    def __init__(self, block: Block, device: Device, config: BandConfig) -> None:
        g, first, lanes = block.depthwise.problem.geometry, block.expand.problem.geometry, LANES[device.isa]
        (side, stride, _), width, terms = block.variant, g.output[1], first.c * first.taps
        self.made = block.project.problem.geometry.k if block.project else 0
        self.stem = block.expand.kind == "stem"
        vectors, made_vectors = ceil_div(g.c, lanes), ceil_div(self.made, lanes)
        runs = ceil_div(width, _RUN) * _RUN
        reach = max(g.pad_low[1] + g.input[1], (runs - 1) * stride + side)
        self.plane = reach | 1  # odd, for the cache's sets
        rows = min(config.rows, g.output[0])
        source_rows = min((config.rows - 1) * stride + side, g.input[0])
        self.source_pixels = source_rows * g.input[1]
        self.items = g.n * ceil_div(g.output[0], rows)
        self.workers = min(device.cores, self.items)

        weights = vectors * (terms + side**2 + 2) + made_vectors * (g.c + 1)
        if config.by_rows:
            expanded, filtered, pixels = vectors * side, vectors, width
        else:
            expanded, filtered, pixels = 4 * source_rows, _CHUNK_VECTORS, rows * width
        held = (expanded + 1) * self.plane + filtered * (pixels + _RUN | 1) + pixels * made_vectors
        copied = (
            self.stem * first.c * first.filter[0] * ((g.input[1] - 1) * first.stride[1] + first.filter[1])
        )
        self.floats = lanes * (weights + held + ceil_div(side * copied, lanes))

        source_row = g.input[1] * vectors * (terms * _TERM_CYCLES + _EPILOGUE_CYCLES) + copied / lanes
        result_row = runs * vectors * (side**2 * _TERM_CYCLES + _EPILOGUE_CYCLES)
        result_row += width * (made_vectors * g.c * _TERM_CYCLES + (made_vectors or vectors) * _MOVE_CYCLES)
        item = source_rows * source_row + rows * result_row
        self.cycles = weights * 2 * _MOVE_CYCLES + ceil_div(self.items, self.workers) * item

    def fits(self, config: BandConfig) -> bool:
        if config.by_rows:
            return 4 * self.floats <= tiled.CACHE_BYTES
        return 4 * self.floats <= _MOST_BYTES and self.source_pixels <= _MOST_PIXELS


def _goes_by_rows(block: Block) -> bool:
    return block.expand.layout[1][-1] >= _LEAST_WIDTH or block.expand.kind == "stem"


class CpuInvertedResidual(MergingSolver):
    name = "inverted_residual"
    device_types = ("cpu",)
    source, activations = "cpu/inverted.cpp", ACTIVATIONS

    def serves(self, device: Device) -> bool:
        return device.type == "cpu"

    def estimates(self, group: Group, device: Device) -> dict[Any, float]:
        block = block_of(group)
        if not block or block.variant[0] not in (3, 5) or block.variant[1] > 2:
            return {}
        g = block.depthwise.problem.geometry
        counts = {device.cores * times // math.gcd(device.cores, g.n) for times in (1, 2)} | {1}
        configs = (BandConfig(ceil_div(g.output[0], count), _goes_by_rows(block)) for count in sorted(counts))
        plans = {config: _BandPlan(block, device, config) for config in configs}
        return {
            config: tiled.call_seconds(plan.cycles) for config, plan in plans.items() if plan.fits(config)
        }

    def is_proven(self, group: Group) -> bool:
        return math.prod(group[0].layout[1][2:]) >= _LEAST_PIXELS

    def program(self, group: Group, device: Device, config: BandConfig) -> GroupProgram:
        block, program = block_of(group), GroupProgram()
        assert block
        plan = _BandPlan(block, device, config)
        emit_block(
            program,
            block,
            device,
            (self.unit(device, torch.float32, block.depthwise.activation), "inverted"),
            plan.items,
            scratch=program.scratch(torch.float32, (plan.workers, plan.floats + -plan.floats % 16)),
            side=block.variant[0],
            stride=block.variant[1],
            geometry=block.expand.problem.geometry,
            stem=plan.stem,
            **config._asdict(),
            plane=plan.plane,
            made=plan.made,
        )
        return program

    def units(self, device: Device) -> Sequence[Unit]:
        return [self.unit(device, torch.float32, name) for name in self.activations]

    def folding_unit(self, device: Device, group: Group) -> Unit:
        return self.unit(device, torch.float32, group[0].activation)
