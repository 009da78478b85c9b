"""The steps that a haloed tile of forward or backward-data takes. csrc/gpu/sm90/halo/script.h runs them.

A step loads one line of channels of one plane. Under a stride it loads every stride-th pixel, and so meets
only some of the taps. None of this depends on the size of the image.
"""

import functools
import itertools
from typing import NamedTuple

from torch_miconv.problem.layout import Sizes, ceil_div
from torch_miconv.solvers.gpu.sm90.windows import Window

SLICE_BYTES = 32
_MOST_STEPS, _MOST_TAPS, _MOST_VALUE = 48, 128, 2**15 - 1


class ScriptStep(NamedTuple):
    depth: int
    height: int
    width: int
    channel: int
    first_tap: int
    taps: int
    slices: int
    plane_tap: int
    first_product: int
    loads: int
    releases: int
    stores: int
    phase_depth: int
    phase_height: int
    phase_width: int
    column: int


class Script(NamedTuple):
    steps: tuple[int, ...]
    taps: tuple[int, ...]
    products: int
    most_products: int  # of one step
    loads: int
    stores: int
    slide_tap_step: int


def _by_residue(window: Window, phase: int) -> dict[int, list[tuple[int, int]]]:
    """The taps that meet each residue's pixels, and how many of those pixels in."""
    found: dict[int, list[tuple[int, int]]] = {}
    for tap, distance in window.taps_of(phase):
        found.setdefault(distance % window.step, []).append((tap, distance // window.step))
    return found


@functools.lru_cache(1024)
def script_for(
    windows: tuple[Window, ...],
    filter_: Sizes,
    summed_bytes: int,
    itemsize: int,
    columns: range,
    line: int,
    pitch: int,
    slides: bool,
    keeps: bool,
) -> Script | None:
    """`pitch` is the pixels of a stage's row. If it `keeps`, steps on the same pixels share a stage."""
    steps, taps, products, plane = (
        list[ScriptStep](),
        dict[tuple[int, ...], int](),
        0,
        filter_[1] * filter_[2],
    )
    for phase in itertools.product(*(range(len(window.phases)) for window in windows)):
        planes = sorted(windows[0].taps_of(phase[0]), key=lambda tap: tap[1])[: 1 if slides else None]
        rows, lines = (_by_residue(windows[axis], phase[axis]).items() for axis in (1, 2))
        for column in columns:
            own = []
            for (t, d), (h, down), (w, across) in itertools.product(planes, rows, lines):
                pairs = (
                    ((i * pitch + j) * line // 16, r * filter_[2] + s) for r, i in down for s, j in across
                )
                first = taps.setdefault(tuple(itertools.chain(*pairs)), sum(map(len, taps)) // 2)
                origin = (d + windows[0].lower, h + windows[1].lower, w + windows[2].lower)
                for start in range(0, summed_bytes, line):
                    slices = 1 << (ceil_div(min(line, summed_bytes - start), SLICE_BYTES) - 1).bit_length()
                    met = (first, len(down) * len(across), slices, t * plane, products)
                    own.append(ScriptStep._make((*origin, start // itemsize, *met, 1, 1, 0, *phase, column)))
                    products += len(down) * len(across) * slices
            *before, last = own or [ScriptStep._make((*[0] * 12, *phase, column))]
            steps += [*before, last._replace(stores=True)]
            if len(steps) > _MOST_STEPS:
                return None
    loading = [index for index, step in enumerate(steps) if step.loads]
    for one, other in itertools.pairwise(loading if keeps else ()):
        if steps[one][:4] == steps[other][:4]:
            steps[one], steps[other] = steps[one]._replace(releases=False), steps[other]._replace(loads=False)
    values, listed = tuple(itertools.chain(*steps)), tuple(itertools.chain(*taps))
    if len(listed) > 2 * _MOST_TAPS or max(map(abs, (*values, *listed, plane * filter_[0]))) > _MOST_VALUE:
        return None
    counts = (sum(step.loads for step in steps), sum(step.stores for step in steps))
    most = max(step.taps * step.slices for step in steps)
    return Script(values, listed, products, most, *counts, plane if windows[0].distance_step > 0 else -plane)
