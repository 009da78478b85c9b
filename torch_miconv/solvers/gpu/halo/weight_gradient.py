"""Backward-weights from haloed tiles. See csrc/gpu/sm90/halo/weight_gradient.h.

Along the width a tile keeps to the pixels of x, one residue of the stride at a time, and the columns of a
product shift y. Its rows shift x down the image. An image of one row has no such shifts, so there they move x
along the row, by as many taps as the columns hold.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch_miconv.native import extension
from torch_miconv.native.program import Program, View
from torch_miconv.problem import Problem
from torch_miconv.problem.layout import Sizes, ceil_div
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.halo import ring
from torch_miconv.solvers.gpu.halo.ring import GROUPS, HaloConfig
from torch_miconv.solvers.gpu.sm90.tensor_map import PlaneBox

_RUN = 16  # pixels that one product sums over
_MOST_PATTERNS, _MOST_VALUE = 32, 2**15 - 1
_TILE_CYCLES, _SPLITTING_BYTES_PER_CYCLE = 100, 40


class _Patch(NamedTuple):
    x_rows: int
    x_columns: int
    y_columns: int  # from the first that any patch reads
    number: int
    row_shifts: int
    column_shifts: int


class _Patterns(NamedTuple):
    """Each has an origin in x and its patches. The first position meets y at `y_origin` and on."""

    each: tuple[tuple[Sizes, tuple[_Patch, ...]], ...]
    y_origin: int
    lead: int  # positions before the first pixel of x
    reaches: Sizes  # down and across x, and across y
    shifts: Sizes  # likewise
    tap_steps: Sizes


def _by_residue(taps: int, stride: int, dilation: int, pad: int) -> dict[int, list[tuple[int, int]]]:
    """Tap t joins position p of y with the pixel p + its distance, among those of one residue of x."""
    found: dict[int, list[tuple[int, int]]] = {}
    for tap in range(taps):
        distance, residue = divmod(tap * dilation - pad, stride)
        found.setdefault(residue, []).append((tap, distance))
    return found


@functools.lru_cache(256)
def _patterns(axes: tuple[Sizes, ...], one_row: bool, rows: int, columns: int) -> _Patterns:
    """`axes` are (taps, stride, dilation, padding). A product's rows and columns have so many shifts."""
    (depth, _, spacing, front), (height, *_), (width, *_) = axes
    tap_steps, gaps = zip(*((u // math.gcd(u, d), d // math.gcd(u, d)) for _, u, d, _ in axes), strict=True)
    down, across = (_by_residue(*axis) for axis in axes[1:])
    found: list[tuple[Sizes, list[_Patch]]] = []
    for t, (h, hs), (w, ws) in itertools.product(range(depth), down.items(), across.items()):
        patches, plane = [], t * height * width
        if one_row:  # the columns hold the first taps in falling order, and each row as many more
            span = min(columns, len(ws))
            for first in range(0, len(ws), rows * span):
                top = ws[0][0] + (first + span - 1) * tap_steps[2]
                held = min(rows, ceil_div(len(ws) - first, span)), span
                patches.append(_Patch(0, first * gaps[2], -ws[span - 1][1], top, *held))
        for i, j in () if one_row else itertools.product(range(0, len(hs), rows), range(0, len(ws), columns)):
            (r, below), (s, beside) = hs[i], ws[min(j + columns, len(ws)) - 1]
            held = min(rows, len(hs) - i), min(columns, len(ws) - j)
            patches.append(_Patch(below - hs[0][1], 0, -beside, plane + r * width + s, *held))
        origin = (t * spacing - front, hs[0][1] * axes[1][1] + h, w)
        found += [(origin, patches[first : first + GROUPS]) for first in range(0, len(patches), GROUPS)]
    every = [patch for _, patches in found for patch in patches]
    shifts = (0, columns * gaps[2], gaps[2]) if one_row else (gaps[1], 0, gaps[2])
    least = min(patch.y_columns for patch in every)
    reaches = (
        max(patch.x_rows + (patch.row_shifts - 1) * shifts[0] for patch in every),
        lead := max(patch.x_columns + (patch.row_shifts - 1) * shifts[1] for patch in every),
        max(patch.y_columns + (patch.column_shifts - 1) * shifts[2] for patch in every) - least,
    )
    each = tuple(
        ((d, h, w - lead * axes[2][1]), tuple(p._replace(y_columns=p.y_columns - least) for p in patches))
        for (d, h, w), patches in found
    )
    steps = (columns * tap_steps[2] if one_row else tap_steps[1] * width, -tap_steps[2])
    return _Patterns(each, least - lead, lead, reaches, shifts, steps)


def _lines(channels: int, itemsize: int) -> list[int]:
    return [line for line in ring.LINES if line < 2 * channels * itemsize or line == ring.LINES[0]][-2:]


def configs(problem: Problem) -> Iterator[HaloConfig]:
    g, itemsize = problem.geometry.in_3d(), problem.dtype.itemsize
    widths = sorted(n for weights, n, *_ in extension.variants(ring.VARIANTS) if weights)
    taps = max(map(len, _by_residue(g.filter[2], g.stride[2], g.dilation[2], 0).values()))
    for line, y_line in itertools.product(_lines(g.c, itemsize), _lines(g.k, itemsize)):
        whole = [n for n in widths if 2 * n % y_line == 0]
        enough = [n for n in whole if 2 * n // y_line >= taps][:1] or whole[-2:]
        for n, blocks in itertools.product(enough, (1, 2)):
            yield HaloConfig(n, blocks, 1, 2 * (g.output[1] > 1), line, y_line)


class GradientPlan:
    def __init__(self, problem: Problem, config: HaloConfig) -> None:
        g, itemsize = problem.geometry.in_3d(), problem.dtype.itemsize
        self.problem, self.config, self.g, self.stages = problem, config, g, 0
        n, blocks, _, across, line, y_line = config
        axes = tuple(zip(g.filter, g.stride, g.dilation, g.pad_low, strict=True))
        one_row = not across and g.taps == g.filter[2]
        self.patterns = patterns = _patterns(axes, one_row, 128 // line, 2 * n // y_line)
        self.runs = 64 * GROUPS * blocks // _RUN
        self.tile = height, width = (self.runs, _RUN) if across else (1, self.runs * _RUN)
        x = PlaneBox.of(height + patterns.reaches[0], width + patterns.reaches[1], g.stride[1:], line)
        y = PlaneBox.of(height, width + patterns.reaches[2], (1, 1), y_line)
        self.skews = [0, 0]  # how many pixels early the boxes of x and y start
        if ring.comes_in_squares(problem, 0):
            self.skews[0] = -patterns.lead % ring.SECTOR_PIXELS
            x = PlaneBox.squares(width + patterns.reaches[1] + self.skews[0], line)
        if ring.comes_in_squares(problem, 1):
            self.skews[1] = patterns.y_origin % ring.SECTOR_PIXELS
            y = PlaneBox.squares(width + patterns.reaches[2] + self.skews[1], y_line)
        values = (
            g.taps,
            *g.pad_low,
            patterns.lead * g.stride[2] + self.skews[0],
            g.filter[0] * g.dilation[0],
        )
        if not (x and y) or len(patterns.each) > _MOST_PATTERNS or max(values) > _MOST_VALUE:
            return
        self.x, self.y, self.y_at = x, y, ring.whole_swizzles(x.lines * line)
        self.stage_bytes = self.y_at + ring.whole_swizzles(y.lines * y_line)
        self.shift_lines = (patterns.shifts[0] * x.width * x.number + patterns.shifts[1], patterns.shifts[2])
        # Shifts past a patch's own still read, to no effect, and must stay in shared memory. So must a whole
        # operand from any start, as compute-sanitizer does not see that the shifts overlap.
        self.overhang = max(max(self.shift_lines[0], _RUN) * 128, max(self.shift_lines[1], _RUN) * 2 * n)
        room = ring.SHARED_BYTES - ring.BARRIER_BYTES - self.overhang
        self.stages = min(room // self.stage_bytes, ring.MOST_STAGES)
        self.parts = (len(patterns.each), ceil_div(g.c * itemsize, line), ceil_div(g.k * itemsize, y_line))
        positions = ceil_div(g.input[2], g.stride[2]) + patterns.lead
        self.counts = (ceil_div(positions, width), ceil_div(g.output[1], height), g.output[0])
        self.tiles = g.n * math.prod(self.counts)
        self.shares = min(self.tiles, problem.device.cores // math.prod(self.parts)) or 1
        self.patches = max(len(patches) for _, patches in patterns.each)
        self.sharers = GROUPS // self.patches
        self.partial_bytes = 4 * self.shares * self.sharers * math.prod(g.w_shape)

    def fits(self) -> bool:
        return self.stages >= 2 and self.partial_bytes <= common.PARTIAL_SUMS_BYTES

    def seconds(self) -> float:
        problem, (n, _, _, _, line, y_line) = self.problem, self.config
        products = self.runs * self.patches * ring.product_cycles(n) + _TILE_CYCLES
        products += (problem.dtype.itemsize == 4) * self.stage_bytes / _SPLITTING_BYTES_PER_CYCLE
        products += ring.turning_cycles(self.x) + ring.turning_cycles(self.y)
        loading = self.x.lines * ring.CYCLES_PER_LINE[line] + self.y.lines * ring.CYCLES_PER_LINE[y_line]
        waves = ceil_div(math.prod(self.parts) * self.shares, problem.device.cores)
        cycles = waves * ceil_div(self.tiles, self.shares) * common.overlapped(products, loading)
        busy = cycles * (1 + ring.FEW_STAGES / self.stages**2) / ring.CYCLES_PER_SECOND
        joining = common.LAUNCH_SECONDS / 2 + 2 * self.partial_bytes / common.MEMORY_BYTES_PER_SECOND
        memory = common.memory_seconds(problem) * max(ring.streaming(problem), self.parts[1:] != (1, 1))
        return common.LAUNCH_SECONDS + joining + common.overlapped(busy, memory)

    def emit(self, program: Program, x: View, y: View, result: View) -> None:
        problem, g, (n, _, _, across, line, y_line) = self.problem, self.g, self.config
        listed: list[int] = []
        x_skew, y_skew = self.skews
        for (d, h, w), patches in self.patterns.each:
            listed += (d, h, w - x_skew, len(patches))
            for patch in (*patches, *patches[:1] * (GROUPS - len(patches))):
                x_line = patch.x_rows * self.x.width + patch.x_columns
                listed += (x_line + x_skew, patch.y_columns + y_skew, *patch[3:])
        ring_bytes = self.stages * self.stage_bytes + self.overhang
        program.step(
            ring.halo_unit(problem.device, problem.dtype, True, False),
            f"halo_{n}_0_0",
            **self.x.map("x", x),
            **self.y.map("y", y),
            result=result,
            partials=common.partial_sums(program, self.shares * self.sharers, result),
            ring=(self.stages, self.stage_bytes, ring_bytes, self.x.in_squares or self.y.in_squares),
            patterns=listed,
            parts=self.parts,
            counts=self.counts,
            tiles=self.tiles,
            shares=self.shares,
            tile=self.tile,
            x_step=g.stride,
            y_origin=self.patterns.y_origin - y_skew,
            runs=self.runs,
            line_bytes=(line, y_line),
            pitch=(self.x.width, self.y.width) if across else (_RUN, _RUN),
            shift_lines=self.shift_lines,
            y_at=self.y_at,
            sharers=self.sharers,
            tap_steps=self.patterns.tap_steps,
            taps=g.taps,
            c=g.c,
            k=g.k,
            thread_blocks=math.prod(self.parts) * self.shares,
            shared_bytes=ring_bytes + ring.BARRIER_BYTES,
        )
