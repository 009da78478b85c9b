"""Small convolutions on the edges of tiles, vectors and splits. Together they reach every kernel variant."""

from collections.abc import Sequence
from typing import Any

from torch_miconv.problem.geometry import Geometry, resolve
from torch_miconv.problem.layout import Sizes


def conv(
    n: int,
    c: int,
    k: int,
    size: Sequence[int],
    filter_: int | Sizes,
    stride: int | Sizes = 1,
    padding: int | Sizes | str = 0,
    dilation: int | Sizes = 1,
    groups: int = 1,
) -> Geometry:
    filter_ = (filter_,) * len(size) if isinstance(filter_, int) else filter_
    return resolve((n, c, *size), (k, c // groups, *filter_), stride, padding, dilation, groups)


def depthwise(
    n: int, c: int, size: Sizes, filter_: int | Sizes, multiplier: int = 1, **settings: Any
) -> Geometry:
    return conv(n, c, c * multiplier, size, filter_, groups=c, **settings)


POINTWISE = [
    conv(1, 8, 8, (1, 1), 1),
    conv(1, 16, 24, (7, 9), 1),
    conv(1, 64, 64, (8, 8), 1),
    conv(1, 56, 72, (5, 13), 1),
    conv(1, 120, 136, (127,), 1),
    conv(2, 128, 128, (8, 8), 1),
    conv(3, 136, 120, (1, 43), 1),
    conv(1, 248, 264, (15, 17), 1),
    conv(1, 264, 256, (257,), 1),
    conv(2, 7, 9, (3, 5), 1),
    conv(2, 17, 15, (2, 3, 4), 1),
    conv(2, 63, 65, (4, 4), 1),
    conv(1, 129, 127, (3, 11), 1),
    conv(2, 32, 64, (9, 10), 1, stride=2),
    conv(2, 16, 32, (4, 5, 6), 1, stride=(2, 1, 3)),
    conv(2, 16, 16, (5, 5), 1, padding=1),
    conv(2, 64, 128, (6, 6), 1, groups=2),
    conv(1, 2056, 32, (3, 3), 1),  # a long sum in each direction
    conv(1, 32, 2056, (3, 3), 1),
    conv(5, 16, 32, (41, 40), 1),
]
DENSE = [
    conv(1, 8, 8, (3, 3), 3),
    conv(2, 16, 16, (1, 1), 3, padding=1),
    conv(1, 64, 64, (8, 8), 3, padding=1),
    conv(2, 32, 48, (12, 13), 3, padding=1),
    conv(1, 72, 56, (9, 15), 3),
    conv(1, 128, 136, (7, 7), 3, padding=1),
    conv(1, 24, 264, (5, 6), 3, padding=2),
    conv(1, 264, 24, (6, 5), 3, padding=(0, 1)),
    conv(3, 17, 15, (7, 9), 3, padding=1),
    conv(1, 58, 45, (6, 11), 3, padding=1),
    conv(2, 64, 32, (14, 14), 3, stride=2, padding=1),
    conv(2, 16, 64, (11, 9), 3, stride=2),
    conv(2, 16, 24, (13, 14), (2, 5), stride=(3, 2), padding=(3, 1)),
    conv(2, 24, 48, (8, 8), 2, stride=2),
    conv(1, 16, 16, (15, 16), 3, stride=2, padding=2, dilation=2),
    conv(1, 32, 16, (9, 9), 3, padding=12, dilation=12),
    conv(2, 16, 16, (7, 8), (4, 2), padding="same", dilation=(1, 3)),
    conv(1, 8, 8, (19, 18), 17, padding=3),
    conv(2, 40, 32, (129,), 5, padding=2),
    conv(1, 16, 16, (300,), 11, stride=9, padding=140, dilation=5),
    conv(2, 16, 24, (3, 5, 6), 3, padding=1),
    conv(1, 32, 16, (5, 6, 7), (3, 1, 2), stride=(2, 1, 2), padding=(1, 0, 1), dilation=(1, 1, 2)),
    conv(1, 520, 16, (4, 4), 3, padding=1),
    conv(3, 16, 16, (37, 40), 3, padding=1),
    conv(2, 32, 32, (7, 17, 18), 3, padding=(2, 1, 0)),
    conv(2, 32, 24, (700,), 11, padding=25, dilation=5),
    conv(2, 24, 40, (1100,), 8, stride=4, padding=2),
    conv(2, 16, 24, (200,), 20, stride=10, padding=5),
    conv(3, 8, 17, (157,), 9, stride=12, padding=11),
    conv(1, 96, 96, (3, 9, 17), 3, padding=(0, 1, 1)),
]
GROUPED = [
    conv(2, 32, 32, (9, 9), 3, padding=1, groups=16),
    conv(2, 128, 128, (8, 17), 3, padding=1, groups=32),
    conv(2, 64, 64, (14, 13), 3, stride=2, padding=1, groups=8),
    conv(1, 80, 80, (7, 7), 3, padding=1, groups=5),
    conv(2, 72, 72, (6, 9), 3, padding=1, groups=3),
    conv(1, 128, 128, (9, 8), 3, stride=2, padding=1, groups=4),
    conv(1, 128, 256, (5, 5), 3, padding=1, groups=2),
    conv(2, 9, 15, (8, 7), 3, padding=2, dilation=2, groups=3),
    conv(2, 32, 8, (33,), 5, padding=2, groups=8),
    conv(1, 16, 32, (4, 5, 6), 3, padding=1, groups=4),
]
DEPTHWISE = [
    depthwise(2, 8, (1, 1), 3, padding=1),
    depthwise(2, 64, (16, 16), 3, padding=1),
    depthwise(3, 72, (7, 7), 3, padding=1),
    depthwise(1, 15, (9, 33), 3),
    depthwise(2, 136, (14, 15), 3, stride=2, padding=1),
    depthwise(2, 17, (11, 8), 3, stride=2, padding="valid"),
    depthwise(2, 40, (13, 17), 5, padding=2),
    depthwise(2, 24, (14, 14), 5, stride=2, padding=2),
    depthwise(2, 96, (15, 14), 7, padding=3),
    depthwise(1, 32, (15, 18), 7, stride=2, padding=3),
    depthwise(2, 16, (7, 7), 13, padding=6),
    depthwise(2, 8, (20, 35), 31, padding=15),
    depthwise(2, 16, (10, 11), 3, padding=2, dilation=2),
    depthwise(2, 16, (9, 10), (2, 4), padding="same"),
    depthwise(2, 8, (9, 9), 3, stride=(1, 3), padding=4, multiplier=3),
    depthwise(2, 16, (8, 19), 2, stride=2),
    depthwise(2, 16, (7, 29), 1, stride=3),
    depthwise(2, 32, (257,), 31, padding=15),
    depthwise(2, 264, (31,), 4, stride=2, padding=3),
    depthwise(1, 24, (4, 6, 7), 3, stride=(1, 2, 2), padding=1),
    depthwise(4, 16, (56, 65), 3, padding=1),
]
STEM = [
    conv(2, 3, 64, (32, 32), 7, stride=2, padding=3),
    conv(2, 3, 32, (31, 33), 3, stride=2, padding=1),
    conv(1, 3, 64, (9, 65), 3, padding=1),
    conv(2, 3, 96, (16, 20), 4, stride=4),
    conv(1, 3, 136, (32, 48), 16, stride=16),
    conv(2, 1, 17, (12, 11), 5, padding=2),
    conv(2, 4, 24, (10, 10), 3, padding=2, dilation=2),
    conv(2, 2, 16, (130,), 10, stride=5),
    conv(1, 3, 32, (4, 12, 14), (3, 7, 7), stride=(1, 2, 2), padding=(1, 3, 3)),
    conv(1, 1, 32, (6, 7, 9), 3, padding=1),
    conv(2, 1, 34, (620,), 100, stride=32),
    conv(2, 3, 16, (131,), 40, stride=17, padding=20),
    conv(2, 64, 3, (11, 16), 3, padding=1),
    conv(2, 24, 1, (9, 9), 1),
    conv(1, 1, 1, (5, 5), 2),
]
EDGES = POINTWISE + DENSE + GROUPED + DEPTHWISE + STEM
