"""Forward and backward-data from haloed tiles: the configs, and how each covers a problem."""

import functools
import itertools
import math
from collections.abc import Iterator

from torch_miconv.native import extension
from torch_miconv.native.program import Argument, Program, View
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.epilogue import ACTIVATIONS
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.halo import ring
from torch_miconv.solvers.gpu.halo.ring import GROUPS, HaloConfig
from torch_miconv.solvers.gpu.halo.script import SLICE_BYTES, script_for
from torch_miconv.solvers.gpu.sm90.gemm import windows_of
from torch_miconv.solvers.gpu.sm90.tensor_map import PlaneBox

_TABLE_BYTES, _MOMENTS_BYTES = 16, 12  # for each channel
_MOST_COLUMN_TILES = 5
_MAPPED_LINES, _NOTES_BYTES = 32, 16 * ring.MOST_STAGES  # as in halo/prologue.h

# Cycles of a multiprocessor. A store has a fixed part, and one for each of the tile's values.
_STEP_CYCLES, _STORE_CYCLES, _CYCLES_PER_VALUE = 150, 500, 0.05
_BY_ELEMENTS = 5
_STRIDED_REREADS = 1.15  # where each tile of columns gathers a strided source again
_WEIGHT_BYTES_PER_CYCLE = 50
_MAPPING_CYCLES, _MAPPED_BYTES_PER_CYCLE = 850, 34  # what a prologue adds to a stage, on an H200


@functools.cache
def _shapes() -> dict[tuple[int, int, int], bool]:
    """Whether each takes moments, by its columns, blocks and planes."""
    return {
        (n, blocks, planes): bool(moments)
        for weights, n, blocks, planes, moments in extension.variants(ring.VARIANTS)
        if not weights
    }


def configs(problem: Problem) -> Iterator[HaloConfig]:
    g, (first, _, result) = problem.geometry.in_3d(), problem.shapes
    made, summed_bytes = result[1], first[1] * problem.dtype.itemsize
    rows = windows_of(problem.direction, g)[1].positions
    slides = (g.filter[0], g.stride, g.dilation[0]) == (3, (1, 1, 1), 1)
    widths = {n for n, _, _ in _shapes()}
    widest = min((n for n in widths if n >= made), default=max(widths))
    for n, blocks, planes in _shapes():
        tiles = ceil_div(made, n)
        if planes > 1 and not (slides and tiles == 1 and n <= max(widest, 16)):
            continue
        if planes == 1 and n != widest and (n < 32 or n > widest or tiles > _MOST_COLUMN_TILES):
            continue
        layouts = (0,) if rows == 1 else (2, 4) if blocks == 2 else (2,)
        lines = [line for line in ring.LINES if line < 2 * summed_bytes or line == SLICE_BYTES][
            -2 - (n > 64) :
        ]
        for across, line in itertools.product(layouts, lines):
            yield HaloConfig(n, blocks, planes, across, line)


class GatherPlan:
    """`prologue` is the activation of one, if there is one."""

    def __init__(self, problem: Problem, config: HaloConfig, prologue: str | None = None) -> None:
        g, (first, _, result) = problem.geometry.in_3d(), problem.shapes
        self.problem, self.config, self.windows = problem, config, windows_of(problem.direction, g)
        n, blocks, planes, across, line, _ = config
        self.prologue = prologue
        self.in_squares = ring.comes_in_squares(problem, 0)
        if self.in_squares:
            self.windows = (*self.windows[:2], self.windows[2].aligned_to(ring.SECTOR_PIXELS))
        self.column_tiles, self.product_bytes = ceil_div(result[1], n), n * planes * SLICE_BYTES
        self.tile = (8 * GROUPS * blocks // across, 8 * across) if across else (1, 64 * GROUPS * blocks)
        self.stages = 0
        if not (box := self._box()):
            return
        lines = ceil_div(box.lines, _MAPPED_LINES) * _MAPPED_LINES if prologue else box.lines
        self.box, self.pixel_bytes = box, ring.whole_swizzles(lines * line)
        self.tallies = problem.epilogue.statistics and _shapes()[n, blocks, planes] and self.column_tiles == 1
        self.table_bytes = self.column_tiles * n * _TABLE_BYTES
        self.own_bytes = self.table_bytes + self.tallies * 4 * GROUPS * n * _MOMENTS_BYTES
        self.own_bytes += _NOTES_BYTES if prologue else 0
        room = ring.SHARED_BYTES - ring.BARRIER_BYTES - self.own_bytes
        itemsize, shapeless = problem.dtype.itemsize, tuple(w._replace(positions=0) for w in self.windows)
        given = (shapeless, g.filter, first[1] * itemsize, itemsize, range(0, result[1], n), line)
        for resident in (True, False):
            if not (script := script_for(*given, box.width * box.number, planes > 1, resident)):
                return
            self.script, self.resident_bytes = script, resident * script.products * self.product_bytes
            streamed = 0 if resident else ring.whole_swizzles(script.most_products * self.product_bytes)
            self.stage_bytes = self.pixel_bytes + streamed
            self.stages = min((room - self.resident_bytes) // self.stage_bytes, ring.MOST_STAGES)
            if self.stages >= 2:
                break
        self.counts = [ceil_div(self.windows[axis].positions, self.tile[axis - 1]) for axis in (2, 1)]
        self.teams = common.tally_teams(problem, problem.device.cores) if self.tallies else 1
        samples, self.workers = g.n // self.teams, problem.device.cores // self.teams  # of each team
        self.run = self._best_run(samples * math.prod(self.counts)) if planes > 1 else 1
        self.counts.append(ceil_div(self.windows[0].positions, self.run))
        self.items = samples * math.prod(self.counts)

    def _box(self) -> PlaneBox | None:
        height, width = (
            side + w.reach // w.step for side, w in zip(self.tile, self.windows[1:], strict=True)
        )
        if self.in_squares:
            return PlaneBox.squares(width, self.config.line)
        return PlaneBox.of(height, width, tuple(w.step for w in self.windows[1:]), self.config.line)

    def _stores_in_fours(self) -> bool:
        """Whether a channels-first result's pixels lie in fours. Some kernels can then store them so."""
        return len(self.windows[2].phases) == 1 and self.problem.shapes[2][-1] % 4 == 0

    def _best_run(self, columns: int) -> int:
        """Each run of tiles along the depth loads two more planes, but short ones fill the last wave."""
        depth, cores = self.windows[0].positions, self.workers
        runs = (ceil_div(depth, parts) for parts in range(1, min(depth, 16) + 1))
        return min(runs, key=lambda run: ceil_div(columns * ceil_div(depth, run), cores) * (run + 2))

    def fits(self) -> bool:
        return self.stages >= 2

    def _prologue_arguments(self, source: View, maps: View, notes_at: int) -> dict[str, Argument]:
        box, (_, channels, *size) = self.box, source.sizes
        rows = (box.height, box.width * box.number, *box.steps)
        return {
            "maps": maps,
            "prologue_activation": ACTIVATIONS.index(str(self.prologue)),
            "prologue": (*size, channels, *rows, self.pixel_bytes, box.line_bytes, notes_at),
        }

    def seconds(self) -> float:
        problem, script, (n, blocks, planes, _, line, _) = self.problem, self.script, self.config
        epilogue, made = problem.epilogue, problem.shapes[2][1]
        products = script.products * GROUPS * blocks * ring.product_cycles(n * planes)
        products += script.loads * (_STEP_CYCLES + ring.turning_cycles(self.box))
        loading = script.loads * self.box.lines * ring.CYCLES_PER_LINE[line]
        loading += (not self.resident_bytes) * script.products * self.product_bytes / _WEIGHT_BYTES_PER_CYCLE
        in_runs = problem.channels_last and made % min(n // 4, 16 // problem.dtype.itemsize) == 0
        gaps = 1 if problem.channels_last else len(self.windows[2].phases)  # between the pixels of a sector
        values = math.prod(self.tile) * n * (1 if in_runs else _BY_ELEMENTS * gaps)
        storing = script.stores * (_STORE_CYCLES + values * _CYCLES_PER_VALUE)
        tile = common.overlapped(products + storing * (0.3 if n < 64 else 0.6), loading, storing)
        if self.prologue:
            tile += script.loads * (_MAPPING_CYCLES + self.pixel_bytes / _MAPPED_BYTES_PER_CYCLE)
        tile *= 1 + ring.FEW_STAGES / self.stages**2
        busy = ceil_div(self.items, self.workers) * (self.run + planes - 1) * tile / ring.CYCLES_PER_SECOND
        whole_lines = line >= min(problem.shapes[0][1] * problem.dtype.itemsize, ring.LINES[-1])
        reads_once = whole_lines and self.column_tiles == 1
        # Where an activation has parameters per channel, four warpgroups hide it better than the GEMM does.
        streaming = ring.streaming(problem) if reads_once or not epilogue.has_parameters else 1
        memory = common.traffic_seconds(problem) * (streaming if reads_once else max(streaming, 1))
        seconds = 1.5 * common.LAUNCH_SECONDS + common.overlapped(busy, memory)
        seconds *= _STRIDED_REREADS if self.column_tiles > 1 and self.windows[1].step > 1 else 1
        if self.tallies:
            merges = min(common.tallied_samples(problem) // self.teams, ceil_div(self.items, self.workers))
            seconds += (merges - 1) * common.MERGING_SECONDS
        return seconds + (epilogue.statistics and not self.tallies) * common.moments_seconds(problem)

    def emit(self, program: Program, operands: Operands, source: View, maps: View | None = None) -> None:
        problem, script, (n, blocks, planes, across, line, _) = self.problem, self.script, self.config
        unit, name = (
            ring.halo_unit(problem.device, problem.dtype, False, self.tallies, bool(maps)),
            f"{n}_{blocks}_{planes}",
        )
        packed = program.scratch(
            problem.dtype, (script.products * self.product_bytes // problem.dtype.itemsize,)
        )
        program.step(
            unit,
            f"halo_pack_{name}",
            steps=script.steps,
            taps=script.taps,
            packed=packed,
            weights=operands.w,
            transposed=problem.direction is Direction.BACKWARD_DATA,
            slide_tap_step=script.slide_tap_step,
        )
        pitch, thread_blocks = self.box.width * self.box.number, min(self.items, self.workers)
        corners = [
            (i // across * 8, i % across * 8) if across else (0, 64 * i) for i in range(GROUPS * blocks)
        ]
        ring_bytes, samples = self.stages * self.stage_bytes, common.tallied_samples(problem) // self.teams
        table_at = ring_bytes + self.resident_bytes
        barriers_at = table_at + self.own_bytes
        steps, group = [len(window.phases) for window in self.windows], (1, 0) if across else (0, 8)
        program.step(
            unit,
            f"halo_{name}",
            steps=script.steps,
            taps=script.taps,
            packed=packed,
            result=operands.result,
            **self.box.map("source", source),
            **common.tally_rows(operands, self.tallies, samples, self.items, thread_blocks, self.teams),
            **operands.epilogue,
            **(self._prologue_arguments(source, maps, barriers_at - _NOTES_BYTES) if maps else {}),
            ring=(self.stages, self.stage_bytes, barriers_at, self.box.in_squares or bool(maps)),
            counts=self.counts,
            items=self.items,
            run=self.run,
            depth=self.windows[0].positions,
            tile=self.tile,
            source_step=[window.step for window in self.windows],
            result_size=operands.result.sizes[2:],
            result_step=steps,
            group=group,
            rows=[
                (corner[i] + half * group[i]) * steps[1 + i]
                for corner in corners[:blocks]
                for half in (0, 1)
                for i in (0, 1)
            ],
            blocks=[value for h, w in corners for value in (h, w, (h * pitch + w) * line)],
            line_bytes=line,
            group_bytes=(pitch if across else 8) * line,
            weights_at=ring_bytes if self.resident_bytes else self.pixel_bytes,
            table_at=table_at,
            shares_at=table_at + self.table_bytes,
            resident_bytes=self.resident_bytes,
            loads=script.loads,
            in_fours=not problem.channels_last and self._stores_in_fours(),
            thread_blocks=thread_blocks,
            teams=self.teams,
            team_samples=problem.geometry.n // self.teams,
            shared_bytes=barriers_at + ring.BARRIER_BYTES,
        )
