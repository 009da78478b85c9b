"""Two 1×1 layers in a row, with any shortcut into the first; or a gate and a 1×1 layer. See pair.cu."""

import itertools
import math
from typing import Any, NamedTuple

import torch

from torch_miconv.native import extension
from torch_miconv.native.program import Argument, View
from torch_miconv.problem.architectures import architecture_of
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.sm90.tensor_map import LINE_BYTES, weight_map
from torch_miconv.solvers.merged.base import CYCLES_PER_SECOND, Group, GroupProgram, Member, MergingSolver

_CHUNK, _TEAM_ROWS, _BLOCK_BYTES = 64, 64, 64 * LINE_BYTES
_RING_STAGES, _MOST_STAGES = 4, 8
_AFFINE_BYTES, _SIGNALS_BYTES, _ALIGNMENT_BYTES = 8, 144, 1024
_CACHED_BYTES = 48 << 20  # a larger tensor is not in the second-level cache, and gains from a prefetch


class _PairCycles(NamedTuple):
    """For which one warp holds its scheduler. Fitted to an H200's times for the layers of five families."""

    gelu: float = 420  # for a chunk, by the unit's activation
    clipped_relu: float = 480
    identity: float = 240
    tile: float = 54
    column: float = 6.7  # of a tile's result
    request: float = 100  # that a team waits for each of a stage's boxes
    one_slot: float = 1.18  # a factor, where fewer than four teams each wait for a residual's chunk
    keeping: float = 0.97  # a factor, with no ring of weights
    refill: float = 6.4  # of the whole card's, as all thread blocks read the same weights
    alone: float = 2.8  # a factor, for a team with no other to hide its waits
    sharing: float = 1.7  # a factor, where instructions and products overlap
    memory: float = 0.81  # the time for a byte, as a share of the other solvers' estimate
    launch: float = 6300


_CYCLES = _PairCycles()


class PairConfig(NamedTuple):
    columns: int
    teams: int
    resident: int  # thread blocks on a multiprocessor
    slots: int  # chunks of the hidden tensor that a team has in shared memory, on their way in or out
    keeps_weights: bool  # all of them, in shared memory


class _Pair(NamedTuple):
    first: Member  # or the gate
    second: Member
    shortcut: Member | None  # whose result is the first layer's residual
    activation: str  # of the unit

    @property
    def reads_residual(self) -> bool:
        return "residual" in self.first.tensors and not self.shortcut


def _pair_of(group: Group) -> _Pair | None:
    *before, first, second = group
    if not second.is_pointwise or second.activation not in ("identity", "clipped_relu"):
        return None
    if second.tensors["source"] != first.result:
        return None
    if first.kind == "gate":
        return None if first.is_seen or before else _Pair(first, second, None, "identity")
    if not first.is_pointwise or not first.scalars.alpha >= 0:
        return None
    for shortcut in before:
        bare = (
            shortcut.is_pointwise and shortcut.activation == "identity" and "residual" not in shortcut.tensors
        )
        if not bare or shortcut.is_seen or first.tensors.get("residual") != shortcut.result:
            return None
    on_chip = not (first.is_seen or "residual" in first.tensors)
    fits = first.activation == "clipped_relu" or (first.activation == "gelu" and on_chip)
    return _Pair(first, second, next(iter(before), None), first.activation) if fits else None


class _PairPlan:
    def __init__(self, pair: _Pair, device: Device, config: PairConfig) -> None:
        g, layers = pair.second.problem.geometry, (pair.first, pair.shortcut)
        self.pair, self.device, self.config = pair, device, config
        self.channels = [each.problem.geometry.c if each and each.problem else 0 for each in layers]
        self.hidden, self.made, self.sample_pixels = g.c, g.k, math.prod(g.output)
        self.width, self.kept_stride = g.output[-1], pair.first.seen_stride
        self.pixels = g.n * self.sample_pixels
        self.slices = [2 * ceil_div(channels, 32) for channels in self.channels]
        self.first_blocks, self.blocks = itertools.accumulate(
            ceil_div(channels, 64) for channels in self.channels
        )
        self.chunks, self.tiles = ceil_div(g.c, _CHUNK), ceil_div(self.pixels, _TEAM_ROWS * config.teams)
        self.thread_blocks = min(self.tiles, config.resident * device.cores)
        self.looks_ahead = pair.first.kind == "gate" and 2 * self.pixels * g.c > _CACHED_BYTES
        self.stage_bytes = self.blocks * _BLOCK_BYTES + config.columns * LINE_BYTES
        self.stages_at = config.teams * self.blocks * _BLOCK_BYTES
        table_bytes = (config.columns + sum(map(bool, self.channels)) * self.chunks * _CHUNK) * _AFFINE_BYTES
        patch_bytes = config.teams * config.slots * _BLOCK_BYTES
        fixed = self.stages_at + patch_bytes + table_bytes + _SIGNALS_BYTES + _ALIGNMENT_BYTES
        room = (architecture_of(device).shared_kib + 1 << 10) // config.resident - 1024
        most, steps = (room - fixed) // self.stage_bytes, self.chunks + (pair.first.kind != "gate")
        self.stages = steps if config.keeps_weights else min(most, _RING_STAGES)
        self.fits = steps <= min(most, _MOST_STAGES) if config.keeps_weights else most >= 2
        self.patches_at = self.stages_at + self.stages * self.stage_bytes
        self.patches = (
            self.pixels,
            g.c,
            self.chunks,
            self.thread_blocks * config.teams * _TEAM_ROWS,
            config.slots,
        )
        self.table_at = self.patches_at + patch_bytes
        self.signals_at = self.table_at + table_bytes
        self.shared_bytes = fixed + self.stages * self.stage_bytes

    def seconds(self) -> float:
        (first, second, _, activation), (columns, teams, resident, slots, keeps), c = (
            self.pair,
            self.config,
            _CYCLES,
        )
        tiles = ceil_div(self.tiles, self.device.cores)
        products = self.chunks * (32 * sum(self.slices) + 2 * columns)  # a team's tile, on the tensor cores
        issued = self.chunks * getattr(c, activation) + c.tile + c.column * columns
        alone = products + c.alone * issued + self.chunks * c.request * (1 + self.blocks)
        busy = tiles * teams * c.sharing * common.overlapped(products, issued)
        cycles = common.overlapped(
            busy, ceil_div(tiles, resident) * alone, self.tiles * self.chunks * c.refill
        )
        reads_hidden = first.kind == "gate" or self.pair.reads_residual
        row = sum(self.channels) + (reads_hidden + first.is_seen / first.seen_stride**2) * self.hidden
        row += (1 + ("residual" in second.tensors)) * self.made
        moving = c.memory * 2 * self.pixels * row / common.MEMORY_BYTES_PER_SECOND
        waits = self.pair.reads_residual and slots == 1 and teams * resident < 4
        factor = (c.one_slot if waits else 1) * (c.keeping if keeps else 1)
        return c.launch / CYCLES_PER_SECOND + factor * common.overlapped(cycles / CYCLES_PER_SECOND, moving)


def _matrix_map(name: str, view: Any, lines: int) -> dict[str, Argument]:
    channels = view.sizes[1]
    matrix: View = view._replace(
        sizes=(view.numel // channels, channels, 1, 1, 1), strides=(channels, 1, 0, 0, 0)
    )
    return weight_map(name, matrix, 1, lines, 1)


class PointwisePair(MergingSolver):
    name = "pointwise_pair"
    source, activations = "gpu/merged/pair.cu", ("gelu", "clipped_relu", "identity")
    most_share = 0.88  # the separate layers' estimates are high where memory bounds them

    def estimates(self, group: Group, device: Device) -> dict[Any, float]:
        if not (pair := _pair_of(group)):
            return {}
        kind = 3 if pair.shortcut else 1 if pair.activation == "gelu" else 2
        rows = (row for row in extension.variants("gpu/merged/pair.def") if row[kind])
        if not (row := min((row for row in rows if row[0] >= pair.second.layout[1][1]), default=None)):
            return {}
        plans = (
            _PairPlan(pair, device, PairConfig(row[0], teams, resident, slots, keeps))
            for teams in range(1, row[kind] + 1)
            for resident in range(1, row[kind] // teams + 1)
            for slots in ((1, 2) if pair.reads_residual else (int(pair.first.is_seen),))
            for keeps in (False, True)
        )
        return {plan.config: plan.seconds() for plan in plans if plan.fits}

    def is_proven(self, group: Group) -> bool:
        return len(group) == 2 or group[0].layout[0] is torch.bfloat16

    def program(self, group: Group, device: Device, config: PairConfig) -> GroupProgram:
        pair, program = _pair_of(group), GroupProgram()
        assert pair
        (first, second, shortcut, activation), plan = pair, _PairPlan(pair, device, config)
        dtype, shape, _ = first.layout
        arguments = {"first_source": program.source(first), **program.layer("second", second)}
        arguments |= _matrix_map("second_map", arguments["second_weights"], config.columns)
        if first.kind == "gate":
            arguments["gate"] = program.tensor(first.tensors["gate"], dtype, shape[:2])
        for name, member in (("first", first), ("shortcut", shortcut)):
            if member and member.problem:
                arguments[f"{name}_source"] = source = program.source(member)
                arguments |= program.layer(name, member, with_residual=not shortcut)
                arguments |= _matrix_map(f"{name}_map", arguments[f"{name}_weights"], _CHUNK)
                arguments |= _matrix_map(f"{name}_source_map", source, _TEAM_ROWS)
        program.step(
            self.unit(device, dtype, activation),
            f"pair_{config.columns}" + "_shortcut" * bool(shortcut),
            kept=program.result(first) if first.is_seen else None,
            result=program.result(second),
            **arguments,
            **{name: getattr(plan, name) for name in _PLANNED},
            teams=config.teams,
            keeps_weights=config.keeps_weights,
        )
        return program


_PLANNED = (
    "sample_pixels", "pixels", "tiles", "slices", "blocks", "hidden", "chunks", "made", "channels", "stages",
    "stage_bytes", "stages_at", "table_at", "signals_at", "shared_bytes", "thread_blocks", "first_blocks",
    "looks_ahead", "width", "kept_stride", "patches", "patches_at",
)  # fmt: skip
