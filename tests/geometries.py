"""Large shapes, and a strategy for those between the edge shapes."""

from hypothesis import strategies as st

from torch_miconv.edge_shapes import conv, depthwise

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

FAMILIES = ("pointwise", "three_by_three", "dense", "grouped", "depthwise", "stem")
_CHANNELS = st.one_of(st.integers(1, 17).map(lambda eighth: 8 * eighth), st.integers(5, 70))


@st.composite
def geometries(draw, family):
    axes = 2 if family == "three_by_three" else draw(st.sampled_from((2, 1, 3)))

    def per_axis(low, high):
        one = st.integers(low, high)
        return draw(st.one_of(one.map(lambda value: (value,) * axes), st.tuples(*[one] * axes)))

    groups, c, k = 1, draw(_CHANNELS), draw(_CHANNELS)
    if family == "grouped":
        widths = st.sampled_from((4, 2, 3, 8, 16, 24))
        groups, width = draw(st.integers(2, 9)), draw(widths)
        c, k = groups * width, groups * draw(st.one_of(st.just(width), widths))
    elif family == "depthwise":
        groups, k = c, c * draw(st.sampled_from((1, 1, 2)))
    elif family == "stem":
        c, k = draw(st.permutations((draw(st.integers(1, 4)), k)))
    filter_ = per_axis(1, (9, 5, 3)[axes - 1])
    stride, dilation, padding = per_axis(1, 3), per_axis(1, 2), per_axis(0, 3)
    if family == "pointwise":
        filter_, padding = (1,) * axes, (0,) * axes
    elif family == "three_by_three":
        filter_, stride, dilation = (3, 3), (1, 1), (1, 1)
    spare = per_axis(0, (140, 17, 5)[axes - 1])
    size = [
        max((r - 1) * d + 1 - 2 * p, 1) + s
        for r, d, p, s in zip(filter_, dilation, padding, spare, strict=True)
    ]
    return conv(draw(st.integers(1, 3)), c, k, size, filter_, stride, padding, dilation, groups)
