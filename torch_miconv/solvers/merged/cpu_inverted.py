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
_LEAST_WIDTH = 24  # shorter rows use the weights too little, and their tensors fit in a cache anyway

# Cycles for each vector: of a product's term, of an epilogue, and to pack weights or write a result. The
# activation's own cost is left out, as it is from the estimates of the separate layers.
_TERM_CYCLES, _EPILOGUE_CYCLES, _MOVE_CYCLES = 0.55, 2, 3


class BandConfig(NamedTuple):
    rows: int  # of the result, in a worker's item


class _RowPlan:
    def __init__(self, block: Block, device: Device, config: BandConfig) -> None:
        g, lanes = block.depthwise.problem.geometry, LANES[device.isa]
        (side, stride, _), width, channels = block.variant, g.output[1], block.expand.problem.geometry.c
        self.made = block.project.problem.geometry.k if block.project else 0
        vectors, made_vectors = ceil_div(g.c, lanes), ceil_div(self.made, lanes)
        runs = ceil_div(width, _RUN) * _RUN
        self.plane = (
            max(g.pad_low[1] + g.input[1], (runs - 1) * stride + side) | 1
        )  # odd, for the cache's sets
        weights = vectors * (channels + side**2 + 4) + made_vectors * (g.c + 2)
        self.floats = lanes * (weights + ((side + 1) * vectors + 1) * self.plane + width * made_vectors)
        self.items = g.n * ceil_div(g.output[0], config.rows)
        self.workers = min(device.cores, self.items)

        source_row = g.input[1] * vectors * (channels * _TERM_CYCLES + _EPILOGUE_CYCLES)
        result_row = runs * vectors * (side**2 * _TERM_CYCLES + _EPILOGUE_CYCLES)
        result_row += width * (made_vectors * g.c * _TERM_CYCLES + (made_vectors or vectors) * _MOVE_CYCLES)
        item = min((config.rows - 1) * stride + side, g.input[0]) * source_row + config.rows * result_row
        self.cycles = weights * _MOVE_CYCLES + ceil_div(self.items, self.workers) * item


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
        configs = (BandConfig(ceil_div(g.output[0], count)) for count in sorted(counts))
        plans = {config: _RowPlan(block, device, config) for config in configs}
        return {
            config: tiled.call_seconds(plan.cycles)
            for config, plan in plans.items()
            if 4 * plan.floats <= tiled.CACHE_BYTES
        }

    def is_proven(self, group: Group) -> bool:
        return group[0].layout[1][-1] >= _LEAST_WIDTH

    def program(self, group: Group, device: Device, config: BandConfig) -> GroupProgram:
        block, program = block_of(group), GroupProgram()
        assert block
        plan = _RowPlan(block, device, config)
        emit_block(
            program,
            block,
            device,
            (self.unit(device, torch.float32, block.depthwise.activation), "inverted"),
            plan.items,
            scratch=program.scratch(torch.float32, (plan.workers, plan.floats + -plan.floats % 16)),
            side=block.variant[0],
            stride=block.variant[1],
            rows=config.rows,
            plane=plan.plane,
            made=plan.made,
        )
        return program

    def units(self, device: Device) -> Sequence[Unit]:
        return [self.unit(device, torch.float32, name) for name in self.activations]

    def folding_unit(self, device: Device, group: Group) -> Unit:
        return self.unit(device, torch.float32, group[0].activation)
