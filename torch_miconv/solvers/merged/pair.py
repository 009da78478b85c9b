"""Two 1×1 layers in a row, or a gate and the 1×1 layer that reads its product. See pair.cu."""

import itertools
import math
from typing import Any, NamedTuple

from torch_miconv.native import extension
from torch_miconv.native.program import Argument, View
from torch_miconv.problem.architectures import architecture_of
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.sm90.tensor_map import LINE_BYTES, weight_map
from torch_miconv.solvers.merged.base import CYCLES_PER_SECOND, Group, GroupProgram, MergingSolver

_CHUNK, _TEAM_ROWS, _BLOCK_BYTES = 64, 64, 64 * LINE_BYTES
_MOST_STAGES, _AFFINE_BYTES, _SIGNALS_BYTES, _ALIGNMENT_BYTES = 4, 8, 144, 1024

# A warp's instructions for one chunk, by the unit's activation, from the machine code.
_CHUNK_INSTRUCTIONS = {"gelu": 460, "clipped_relu": 400, "identity": 260}
_CACHE_BYTES_PER_SECOND = 5e12


class PairConfig(NamedTuple):
    columns: int
    teams: int
    resident: int  # thread blocks on a multiprocessor
    looks_ahead: int  # whether the next tile's hidden values are brought into the cache


def _activation_of(group: Group) -> str | None:
    """That of the unit which takes the group, if any does."""
    first, second = group[:2]
    if len(group) > 2 or not second.is_pointwise or second.activation not in ("identity", "clipped_relu"):
        return None
    if second.tensors.get("residual") == first.result:
        return None
    if first.kind == "gate":
        return None if first.is_seen else "identity"
    if not first.is_pointwise or not first.scalars.alpha >= 0:
        return None
    on_chip = not (first.is_seen or "residual" in first.tensors)
    return (
        first.activation
        if first.activation == "clipped_relu" or (first.activation == "gelu" and on_chip)
        else None
    )


class _PairPlan:
    def __init__(self, group: Group, device: Device, config: PairConfig) -> None:
        first, g = group[0], group[1].problem.geometry
        self.group, self.device, self.config = group, device, config
        self.channels, self.hidden, self.made = first.problem.geometry.c if first.problem else 0, g.c, g.k
        self.sample_pixels = math.prod(g.output)
        self.pixels = g.n * self.sample_pixels
        self.slices, self.blocks = 2 * ceil_div(self.channels, 32), ceil_div(self.channels, 64)
        self.chunks, self.tiles = ceil_div(g.c, _CHUNK), ceil_div(self.pixels, _TEAM_ROWS * config.teams)
        self.thread_blocks = min(self.tiles, config.resident * device.cores)
        self.stage_bytes = self.blocks * _BLOCK_BYTES + config.columns * LINE_BYTES
        self.stages_at = config.teams * self.blocks * _BLOCK_BYTES
        table_bytes = (config.columns + bool(self.channels) * self.chunks * _CHUNK) * _AFFINE_BYTES
        fixed = self.stages_at + table_bytes + _SIGNALS_BYTES + _ALIGNMENT_BYTES
        room = (architecture_of(device).shared_kib + 1 << 10) // config.resident - 1024
        self.stages = min((room - fixed) // self.stage_bytes, _MOST_STAGES)
        self.table_at = self.stages_at + self.stages * self.stage_bytes
        self.signals_at = self.table_at + table_bytes
        self.shared_bytes = fixed + self.stages * self.stage_bytes

    def seconds(self, activation: str) -> float:
        (first, second), (columns, teams, resident, _) = self.group, self.config
        tiles = ceil_div(self.tiles, self.device.cores)
        # Cycles of one team's tile, on the tensor cores and in instructions.
        products = self.chunks * (32 * self.slices + 2 * columns)
        issued = self.chunks * _CHUNK_INSTRUCTIONS[activation] + 100 + 6 * columns
        alone = products + 1.5 * issued + 300 * self.chunks + 1500
        cycles = common.overlapped(
            tiles * teams * products, tiles * teams * issued, ceil_div(tiles, resident) * alone
        )
        hidden_tensors = (first.kind == "gate") + first.is_seen + ("residual" in first.tensors)
        row = self.channels + hidden_tensors * self.hidden + (1 + ("residual" in second.tensors)) * self.made
        cached = 2 * (self.pixels * row + self.tiles * self.hidden * (self.channels + self.made))
        moving = max(2 * self.pixels * row / common.MEMORY_BYTES_PER_SECOND, cached / _CACHE_BYTES_PER_SECOND)
        return common.LAUNCH_SECONDS + common.overlapped(1.1 * cycles / CYCLES_PER_SECOND, moving)


def _matrix_map(name: str, view: Any, lines: int) -> dict[str, Argument]:
    channels = view.sizes[1]
    matrix: View = view._replace(
        sizes=(view.numel // channels, channels, 1, 1, 1), strides=(channels, 1, 0, 0, 0)
    )
    return weight_map(name, matrix, 1, lines, 1)


class PointwisePair(MergingSolver):
    name = "pointwise_pair"
    source, activations = "gpu/merged/pair.cu", tuple(_CHUNK_INSTRUCTIONS)

    def estimates(self, group: Group, device: Device) -> dict[Any, float]:
        rows = sorted(extension.variants("gpu/merged/pair.def"))
        if not (activation := _activation_of(group)) or group[1].layout[1][1] > rows[-1][0]:
            return {}
        columns, *limits = next(row for row in rows if row[0] >= group[1].layout[1][1])
        reads = activation != "gelu"
        counts = range(1, limits[reads] + 1)
        configs = (
            PairConfig(columns, teams, resident, ahead)
            for teams, resident, ahead in itertools.product(counts, counts, range(1 + reads))
            if teams * resident <= limits[reads]
        )
        plans = (_PairPlan(group, device, config) for config in configs)
        return {plan.config: plan.seconds(activation) for plan in plans if plan.stages >= 2}

    def program(self, group: Group, device: Device, config: PairConfig) -> GroupProgram:
        (first, second), program = group, GroupProgram()
        plan, (dtype, shape, _) = _PairPlan(group, device, config), first.layout
        arguments = {"source": program.source(first), **program.layer("second", second)}
        arguments |= _matrix_map("second_map", arguments["second_weights"], config.columns)
        if first.kind == "gate":
            arguments["gate"] = program.tensor(first.tensors["gate"], dtype, shape[:2])
        else:
            arguments |= program.layer("first", first)
            arguments |= _matrix_map("first_map", arguments["first_weights"], _CHUNK)
            arguments |= _matrix_map("source_map", arguments["source"], _TEAM_ROWS)
        program.step(
            self.unit(device, dtype, str(_activation_of(group))),
            f"pair_{config.columns}",
            kept=program.result(first) if first.is_seen else None,
            result=program.result(second),
            **arguments,
            **{name: getattr(plan, name) for name in _PLANNED},
            teams=config.teams,
            looks_ahead=config.looks_ahead,
        )
        return program


_PLANNED = (
    "sample_pixels", "pixels", "tiles", "slices", "blocks", "hidden", "chunks", "made", "channels", "stages",
    "stage_bytes", "stages_at", "table_at", "signals_at", "shared_bytes", "thread_blocks",
)  # fmt: skip
