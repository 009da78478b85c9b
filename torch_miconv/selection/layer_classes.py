"""The classes of layers within which one timing stands for all, and the layers that are timed."""

from torch_miconv.problem import Problem
from torch_miconv.problem.edge_shapes import conv, depthwise

_FEW_CHANNELS, _NARROW_CHANNELS = 4, 32

# Each fills a large card for some tens of microseconds, within 40 MB in 16 bits.
PROBES = (
    conv(16, 96, 384, (48, 48), 1),
    conv(32, 768, 512, (16, 16), 1),
    conv(16, 128, 128, (48, 48), 3, padding=1),
    conv(32, 256, 384, (24, 24), 3, stride=2, padding=1),
    conv(8, 32, 32, (128, 128), 3, padding=1),
    conv(8, 3, 48, (160, 160), 3, padding=1),
    conv(8, 64, 3, (128, 128), 3, padding=1),
    conv(16, 256, 256, (32, 32), 3, padding=1, groups=16),
    depthwise(16, 192, (48, 48), 3, padding=1),
    depthwise(16, 384, (24, 24), 7, padding=3),
)


def _kind(problem: Problem) -> str:
    g = problem.geometry
    if g.groups > 1:
        return "depthwise" if g.c == g.groups else "grouped"
    if min(g.c, g.k) <= _FEW_CHANNELS:
        return "few-channel"
    if g.taps == 1:
        return "pointwise"
    return "narrow" if min(g.c, g.k) <= _NARROW_CHANNELS else "dense"


def class_of(problem: Problem) -> str:
    """Such as "dense channels-last"."""
    last = problem.first_strides[1] == 1 if problem.shapes[0][1] > 1 else problem.channels_last
    return f"{_kind(problem)} channels-{'last' if last else 'first'}"
