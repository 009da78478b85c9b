"""Large shapes, and random ones between the edge shapes."""

from torch_miconv.problem.edge_shapes import conv, depthwise

# A GPU needs these before each multiprocessor takes several tiles in turn.
LARGE = [
    conv(23, 136, 264, (56, 55), 1),
    conv(9, 1024, 520, (14, 14), 1),
    conv(21, 64, 136, (56, 57), 3, padding=1),
    conv(33, 256, 256, (15, 14), 3, stride=2, padding=1),
    conv(17, 128, 128, (56, 56), 3, padding=1, groups=32),
    depthwise(17, 144, (56, 56), 3, padding=1),
    depthwise(33, 192, (28, 28), 7, padding=3),
    conv(9, 3, 64, (224, 224), 7, stride=2, padding=3),
    conv(65_537, 8, 8, (2, 2), 3, padding=1),
    depthwise(1, 65_544, (3, 3), 3, padding=1),
]

# For the CPU's `winograd`: each pair of rules, with ragged tiles, chunks and panels.
TOOM_COOK = [
    conv(2, 24, 40, (25, 27), 3, padding=1),
    conv(1, 19, 17, (23, 30), 3, padding=(2, 5), dilation=(2, 3)),
    conv(1, 16, 24, (9, 10, 37), 3, padding=1),
    conv(2, 21, 10, (5, 7, 6), 3, padding=(1, 0, 2), dilation=(1, 1, 2)),
    conv(2, 32, 24, (39, 70), 3, stride=2, padding=1),
    conv(1, 75, 13, (12, 9), 3, stride=2),
    conv(1, 16, 20, (19, 11, 18), 3, stride=2, padding=1),
    conv(1, 16, 16, (3, 9, 9), (1, 3, 3), stride=(1, 2, 2), padding=(0, 1, 1)),
    conv(1, 24, 12, (5, 6, 9), (3, 4, 4), stride=2, padding=1),
    conv(2, 24, 40, (26, 44), 4, stride=2, padding=1),
    conv(1, 36, 34, (21, 13), 4, stride=2, padding=(0, 3), groups=2),
    conv(1, 12, 16, (17, 40), (6, 8), stride=(3, 4), padding=(2, 4)),
    conv(1, 16, 16, (9, 12), 2, padding=1),
    conv(2, 24, 40, (1203,), 16, stride=8, padding=4),
    conv(1, 17, 70, (95,), 10, stride=5, padding=3),
    conv(1, 16, 16, (50,), 2, dilation=4),
    conv(2, 32, 32, (2100,), 3, padding=3, dilation=3),
    conv(1, 16, 16, (3, 41), (1, 4), padding=(1, 2)),
    conv(1, 70, 37, (333,), 7, padding=27, dilation=9),
    conv(2, 32, 24, (1500,), 11, padding=5),
    conv(1, 272, 16, (90,), 12, padding=3, dilation=2),
]
# For the CPU's `planar`: long strides whose phases differ, long filters, and groups that share a block.
FEW_COLUMNS = [
    conv(1, 1, 70, (1400,), 256, stride=64),
    conv(2, 2, 37, (500,), 45, stride=19, padding=7),
    conv(1, 3, 16, (40, 50), 5, stride=(7, 2), padding=2, dilation=(1, 3)),
    conv(1, 70, 3, (40, 45), 3, padding=1),
    conv(1, 200, 15, (33, 35), 1, groups=5),
    conv(40, 9, 2, (1, 1), 1),
    depthwise(1, 3, (70, 40), (41, 1), padding=(20, 0)),
    depthwise(2, 19, (2500,), 12, stride=2),
    conv(2, 5, 59, (37, 41), 1),
    conv(1, 4, 26, (300,), 4, stride=2, padding=1, groups=2),
    conv(1, 45, 30, (14, 41), 5, stride=2, padding=2, groups=5),
    conv(1, 3, 410, (11, 30), 1),
    conv(1, 70, 2, (9, 50), 7, stride=3, padding=3),
]
# For `depthwise`: a last vector that is loaded early, spread cells, short rows, and tiny planes.
RAGGED_DEPTHWISE = [
    depthwise(2, 41, (5, 6, 11), 3, stride=3, padding=1),
    depthwise(1, 291, (9, 20), (4, 6), padding=3),
    depthwise(2, 29, (12, 30), 3, padding=2, dilation=2),
    depthwise(1, 16, (1500,), 7, padding=9, dilation=5),
    depthwise(5, 236, (4, 5), 3, stride=2, padding=1),
]
# For `pointwise`, which reads the weights in place, and for `igemm`, which skips the padding.
FEW_PIXELS = [conv(1, 77, 301, (1, 1), 1), conv(4, 130, 19, (1,), 1), conv(1, 3, 5, (1, 3, 1), 1)]
# For `overlap_add`: patches that overlap, meet, leave gaps and overhang, in several boxes and blocks.
PATCHES = [
    conv(1, 1, 70, (1400,), 256, stride=64),
    conv(1, 75, 40, (16,), 16, stride=8),
    conv(3, 37, 9, (4, 4), 4),
    conv(2, 2, 21, (22, 45), 22, stride=22, padding=10),
    conv(2, 3, 18, (16, 9, 21), (8, 3, 6), stride=(4, 5, 2), padding=(3, 0, 7), dilation=(1, 1, 2)),
    conv(2, 5, 7, (70, 61), 3, stride=2, padding=1),
]
MOSTLY_PADDING = [
    conv(3, 40, 150, (4, 4), 4),
    conv(2, 300, 36, (17, 19), 3, padding=12, dilation=12),
    conv(2, 20, 24, (3, 4, 5), 5, stride=(1, 2, 3), padding=3, groups=2),
    conv(1, 33, 97, (4, 4), 3, stride=2, padding=(0, 1)),
    conv(2, 1, 9, (3, 5, 4), (3, 2, 5), stride=3, padding=(1, 0, 1), dilation=(2, 3, 1)),
    conv(7, 1, 27, (25, 25), 5, padding=(0, 12), dilation=6),
]

FAMILIES = ("pointwise", "three_by_three", "dense", "grouped", "depthwise", "square_depthwise", "stem")


def random_geometry(rng, family):
    axes = 2 if family in ("three_by_three", "square_depthwise") else rng.choice((1, 2, 2, 3))

    def per_axis(low, high):
        values = tuple(rng.randint(low, high) for _ in range(axes))
        return rng.choice((values, values[:1] * axes))

    groups = 1
    c, k = (rng.choice((8 * rng.randint(1, 17), rng.randint(5, 70))) for _ in range(2))
    if family == "grouped":
        groups, (width, other) = rng.randint(2, 9), rng.choices((2, 3, 4, 8, 16, 24), k=2)
        c, k = groups * width, groups * rng.choice((width, other))
    elif family == "depthwise":
        groups, k = c, c * rng.choice((1, 1, 2))
    elif family == "square_depthwise":
        groups = c = k = 8 * rng.randint(1, 40)
    elif family == "stem":
        c, k = rng.sample((rng.randint(1, 4), k), 2)
    filter_, padding = per_axis(1, (9, 5, 3)[axes - 1]), per_axis(0, 3)
    stride, dilation = per_axis(1, rng.choice((1, 3, 3))), per_axis(1, 2)
    if family == "pointwise":
        filter_, padding = (1,) * axes, (0,) * axes
    elif family == "three_by_three":
        filter_, stride, dilation = (3, 3), (1, 1), (1, 1)
    elif family == "square_depthwise":
        filter_, stride, dilation = (rng.choice((3, 3, 5, 7)),) * 2, (rng.choice((1, 1, 2)),) * 2, (1, 1)
    spare = per_axis(0, (140, 17, 5)[axes - 1])
    size = [
        max((r - 1) * d + 1 - 2 * p, 1) + s
        for r, d, p, s in zip(filter_, dilation, padding, spare, strict=True)
    ]
    return conv(rng.randint(1, 3), c, k, size, filter_, stride, padding, dilation, groups)
