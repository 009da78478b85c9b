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
