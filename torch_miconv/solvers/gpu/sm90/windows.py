"""Where each direction's filter taps fall in the tensor that it reads, one spatial axis at a time."""

import math
from typing import NamedTuple

from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import ceil_div


class Taps(NamedTuple):
    """The taps that one phase meets: `number` of them from `first` on, the first `distance` pixels in."""

    number: int
    first: int
    distance: int


class Window(NamedTuple):
    """Position i reads the source at lower + i·step + a tap's distance."""

    positions: int
    lower: int = 0
    step: int = 1
    phases: tuple[Taps, ...] = (Taps(1, 0, 0),)
    tap_step: int = 1  # from one of a phase's taps to the next, in the filter
    distance_step: int = 0  # and in the source

    def upper(self, source_size: int) -> int:
        """The last position, counted from the source's last pixel."""
        return self.lower + (self.positions - 1) * self.step + 1 - source_size

    @property
    def reach(self) -> int:
        """The largest distance."""
        return max(t.distance + max((t.number - 1) * self.distance_step, 0) for t in self.phases)

    def taps_of(self, phase: int) -> list[tuple[int, int]]:
        """The number and the distance of each tap that a phase meets."""
        number, first, distance = self.phases[phase]
        return [(first + i * self.tap_step, distance + i * self.distance_step) for i in range(number)]

    def aligned_to(self, pixels: int) -> "Window":
        """The same, with `lower` moved down to a multiple."""
        skew = self.lower % pixels
        phases = tuple(taps._replace(distance=taps.distance + skew) for taps in self.phases)
        return self._replace(lower=self.lower - skew, phases=phases)

    def is_identity(self, source_size: int) -> bool:
        return (self.positions, self.lower, self.step, self.reach) == (source_size, 0, 1, 0)


def over_input(g: Geometry, axis: int) -> Window:
    """Forward and backward-weights read x at each of y's positions."""
    taps, positions = g.filter[axis], g.output[axis]
    step, distance_step = g.stride[axis] if positions > 1 else 1, g.dilation[axis] if taps > 1 else 0
    return Window(positions, -g.pad_low[axis], step, (Taps(taps, 0, 0),), 1, distance_step)


def over_output(g: Geometry, axis: int) -> Window:
    """Backward-data reads y. With stride u, x at i·u + a takes y at i + t through each tap s for which
    t = (a + pad_low − s·dilation) / u is whole. Each a is a phase, and all phases share one window."""
    stride, dilation, size = g.stride[axis], g.dilation[axis], g.input[axis]
    common = math.gcd(stride, dilation)
    tap_step = stride // common
    found = []
    for phase in range(stride):
        start = phase + g.pad_low[axis]
        first = next((s for s in range(tap_step) if (start - s * dilation) % stride == 0), g.filter[axis])
        found.append(
            Taps(len(range(first, g.filter[axis], tap_step)), first, (start - first * dilation) // stride)
        )
    distance_step = -dilation // common if g.filter[axis] > tap_step else 0
    lower = min(t.distance + (t.number - 1) * distance_step for t in found if t.number)
    phases = tuple(t._replace(distance=t.distance - lower) if t.number else Taps(0, 0, 0) for t in found)
    return Window(ceil_div(size, stride), lower, 1, phases, tap_step, distance_step)
