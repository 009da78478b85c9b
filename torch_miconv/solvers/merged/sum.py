"""Two 1×1 layers, each at any stride, of which one is the other's residual. See sum.cu."""

import math
from typing import NamedTuple

from torch_miconv.native.program import Argument, View
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.sm90.tensor_map import im2col_refusal, pixel_map, weight_map
from torch_miconv.solvers.gpu.sm90.windows import Window, over_input
from torch_miconv.solvers.merged.base import CYCLES_PER_SECOND, Group, GroupProgram, Member, MergingSolver

_TILE, _STEP_CHANNELS, _MOST_STAGES = 128, 64, 6


class _SumCycles(NamedTuple):
    """Fitted to an H200's times."""

    step: float = 580
    tile: float = 2000  # besides its steps
    lone_step: float = 720  # where no other thread block fills the waits
    lone_tile: float = 3600
    memory: float = 0.75  # the time for a byte, as a share of the other solvers' estimate
    launch: float = 6300


_CYCLES = _SumCycles()


class SumConfig(NamedTuple):
    resident: int  # thread blocks on a multiprocessor, which share its stages


def _windows(layer: Member) -> list[Window]:
    return [over_input(layer.problem.geometry.in_3d(), axis) for axis in range(3)]


def _takes(group: Group) -> bool:
    first, second = group[:2]
    if len(group) > 2 or not all(layer.samples_pixels for layer in group) or first.is_seen:
        return False
    if any(im2col_refusal(layer.problem.geometry.in_3d().input, _windows(layer)) for layer in group):
        return False
    bare = first.activation == "identity" and "residual" not in first.tensors
    joins = second.tensors.get("residual") == first.result != second.tensors["source"]
    return bare and joins and second.activation in ("identity", "clipped_relu")


def _layout(group: Group) -> dict[str, int]:
    g = group[1].problem.geometry
    pixels, column_tiles = g.n * math.prod(g.output), ceil_div(g.k, _TILE)
    tiles = ceil_div(pixels, _TILE) * column_tiles
    return {"pixels": pixels, "made": g.k, "column_tiles": column_tiles, "tiles": tiles}


def _steps(group: Group) -> list[int]:
    return [ceil_div(layer.problem.geometry.c, _STEP_CHANNELS) for layer in group]


class PointwiseSum(MergingSolver):
    name = "pointwise_sum"
    source, activations = "gpu/merged/sum.cu", ("clipped_relu",)
    most_share = 0.85  # the separate layers' estimates are high where they are small

    def estimates(self, group: Group, device: Device) -> dict[SumConfig, float]:
        if not _takes(group):
            return {}
        layout, c = _layout(group), _CYCLES
        row = layout["made"] + sum(layer.problem.geometry.c for layer in group)
        moving = c.memory * 2 * layout["pixels"] * row / common.MEMORY_BYTES_PER_SECOND
        rounds, steps = ceil_div(layout["tiles"], device.cores), sum(_steps(group))

        def seconds(resident: int) -> float:
            step, tile = (c.step, c.tile) if min(rounds, resident) > 1 else (c.lone_step, c.lone_tile)
            cycles = rounds * (steps * step + tile)
            return c.launch / CYCLES_PER_SECOND + common.overlapped(cycles / CYCLES_PER_SECOND, moving)

        return {SumConfig(resident): seconds(resident) for resident in (2, 1)}

    def program(self, group: Group, device: Device, config: SumConfig) -> GroupProgram:
        program, layout, arguments = GroupProgram(), _layout(group), dict[str, Argument]()
        for name, layer in zip(("first", "second"), group, strict=True):
            arguments |= pixel_map(f"{name}_source", program.source(layer), _windows(layer), _TILE)
            arguments |= program.layer(name, layer, with_residual=False)
            weights = arguments[f"{name}_weights"]
            assert isinstance(weights, View)
            arguments |= weight_map(f"{name}_map", weights, 1, _TILE, 1)
        program.step(
            self.unit(device, group[1].layout[0], "clipped_relu"),
            "sum",
            result=program.result(group[1]),
            positions=group[1].problem.geometry.in_3d().output,
            steps=_steps(group),
            stages=_MOST_STAGES // config.resident,
            thread_blocks=min(layout["tiles"], config.resident * device.cores),
            **layout,
            **arguments,
        )
        return program
