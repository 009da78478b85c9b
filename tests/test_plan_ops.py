"""Group norms, channel norms, scales, Snake, upsampling and padding in plans and FusedConv."""

import copy

import pytest
import torch
from chains import Unfused, assert_same_step, profiled, randn, step
from reference import BOUNDS, DTYPES, assert_close, in_float64
from torch import nn
from torch.nn import functional as F

import torch_miconv as mc
from torch_miconv.fusion import (
    Activation,
    Add,
    Bias,
    ChannelNorm,
    Conv,
    FusionPlan,
    GroupNorm,
    Pad,
    Scale,
    Snake,
    Upsample,
)

# Narrow and wide, with tails of vectors, and with more rows than one task takes.
SHAPES = [(3, 6), (2, 2, 700), (1, 24, 7, 9), (3, 70, 5, 1), (2, 8, 3, 17, 23), (1, 1100, 2, 3)]


def check(ops, formula, x, bound=None, **tensors):
    """The result and every gradient."""
    given = {name: each.requires_grad_() for name, each in {"x": x, **tensors}.items()}
    exact = {name: in_float64(each) for name, each in given.items()}
    y, expected = FusionPlan(*ops).compile(x)(x, **tensors), formula(**exact)
    dy = torch.randn_like(y)
    pairs = zip(
        (y, *torch.autograd.grad(y, list(given.values()), dy)),
        (expected, *torch.autograd.grad(expected, list(exact.values()), dy.double())),
        strict=True,
    )
    for name, (ours, theirs) in zip(("y", *given), pairs, strict=True):
        assert_close(ours, theirs, bound or 2 * BOUNDS[x.dtype], name)


def spread(vector, x):
    return vector[(..., *[None] * (x.dim() - 2))]


def vectors(x, *names):
    return {name: torch.rand(x.shape[1], device=x.device, dtype=x.dtype) + 0.5 for name in names}


def group_norm(x, groups, scale=None, shift=None):
    """On contiguous data, since stock's channels-last kernel loses a small deviation from a large mean."""
    return F.group_norm(x.contiguous(), groups, scale, shift)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_group_norm(device, dtype, shape, last):
    x = randn(shape, device, dtype, last)
    tensors = vectors(x, "scale", "shift") | {"factor": randn(shape[:2], device, dtype), "residual": x.cos()}

    def formula(x, scale, shift, factor, residual):
        return F.silu(group_norm(x, 2, scale, shift) * spread(factor, x) + residual)

    check([GroupNorm(2), Scale(per_sample=True), Add(), Activation("silu")], formula, x, **tensors)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("groups", [1, 4, None])
def test_group_norm_keeps_a_small_deviation_from_a_large_mean(device, groups, last):
    x = 1000 + 0.1 * randn((2, 8, 150, 151), device, channels_last=last)
    x += 500 * torch.arange(2, device=device).view(2, 1, 1, 1)
    check(
        [GroupNorm(groups)], lambda x: group_norm(x, groups or 8), x, 1e-3
    )  # as the mean is rounded to float32


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(70, 96, 7, 7), (40, 64, 14, 14), (3, 520, 1, 3)], ids=str)
def test_group_norm_of_many_small_planes(device, shape, last):
    x = randn(shape, device, torch.bfloat16, last)

    def formula(x, scale, shift):
        return group_norm(x, 8, scale, shift)

    check([GroupNorm(8)], formula, x, **vectors(x, "scale", "shift"))
    x = x.detach()
    x[1, 9, 0, 0] = x[2, 0, -1, -1] = torch.nan
    assert torch.equal(
        FusionPlan(GroupNorm()).compile(x)(x).isnan(), x.mean((2, 3), True).isnan().expand(shape)
    )


@pytest.mark.slow
def test_a_group_of_a_hundred_million_values(device):
    x = torch.randn(1, 10000, 2500, 4, device=device).mul_(0.1).add_(1000).permute(0, 3, 1, 2)
    variance, mean = torch.var_mean(x.double(), correction=0)
    y = FusionPlan(GroupNorm(1)).compile(x)(x)[..., ::50, :]
    assert_close(y, (x[..., ::50, :].double() - mean) / (variance + 1e-5).sqrt(), 1e-3)


def test_norms_take_values_whose_squares_overflow_float16(device):
    x = 2e4 * randn((2, 16, 9, 9), device, torch.float16, True).clamp(-3, 3)
    for op, exact in (
        (GroupNorm(4), group_norm(x.double(), 4)),
        (ChannelNorm("unit"), F.normalize(x.double())),
    ):
        assert_close(FusionPlan(op).compile(x)(x), exact)


KINDS = {
    "layer": lambda x: F.layer_norm(x.movedim(1, -1), x.shape[1:2]).movedim(-1, 1),
    "rms": lambda x: F.rms_norm(x.movedim(1, -1), x.shape[1:2], eps=1e-5).movedim(-1, 1),
    "unit": F.normalize,
}


# Teams of one thread to 128, and planes whose sizes are odd, even, and multiples of 4 and of 8.
PIXELS = [
    (2, 3, 700),
    *SHAPES[2:],
    (2, 96, 70, 71),
    (1, 776, 5, 9),
    (3, 2048, 2, 4),
    (2, 3072, 3, 1),
    (5, 40, 1, 1),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", PIXELS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_channel_norm(device, dtype, shape, kind):
    def formula(x, scale, shift):
        return F.gelu(KINDS[kind](x) * spread(scale, x) + spread(shift, x))

    for last in (True, False):
        x = randn(shape, device, dtype, last)
        check([ChannelNorm(kind), Activation("gelu")], formula, x, **vectors(x, "scale", "shift"))


@pytest.mark.parametrize("last", [False, True])
def test_channel_norm_at_a_large_mean_and_at_zero(device, last):
    check(
        [ChannelNorm()], KINDS["layer"], 1000 + 0.1 * randn((2, 96, 5, 5), device, channels_last=last), 2e-3
    )
    x = randn((2, 8, 5, 5), device, channels_last=last)
    x[0, :, 2] = 0
    check([ChannelNorm("unit")], lambda x: F.normalize(x), x)


@pytest.mark.parametrize("size", [1, 300, 1e6, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_snake_has_a_true_sine_far_from_zero(device, dtype, size):
    x = size * randn((2, 5, 300), device, dtype)
    given = {"alpha": torch.full((5,), 2.0).to(x), "beta": torch.full((5,), size).to(x)}  # alpha x is exact
    square = (FusionPlan(Snake()).compile(x)(x, **given).double() - x) / size
    error = (square - torch.sin(2 * x.double()) ** 2).abs().max()
    assert error <= min(max(size, 4) * 4 * torch.finfo(dtype).eps, 1.001)  # the argument's own last place


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_snake_after_a_convolution(device, dtype):
    x, weight = randn((2, 6, 40), device, dtype), randn((6, 6, 3), device, dtype) / 8

    def formula(x, weight, alpha, beta):
        y = F.conv1d(x, weight, padding=1)
        return y + spread(beta, y) * torch.sin(spread(alpha, y) * y) ** 2

    check([Conv(weight.shape, padding=1), Snake()], formula, x, weight=weight, **vectors(x, "alpha", "beta"))


@pytest.mark.parametrize(
    ("op", "formula", "stock"),
    [
        (Upsample(2), lambda x: F.interpolate(x, scale_factor=2), False),
        (Upsample((1, 3)), lambda x: F.interpolate(x, scale_factor=(1, 3)), False),
        (Upsample(9), lambda x: F.interpolate(x, scale_factor=9), True),
        (Pad((4, 0, 0, 7)), lambda x: F.pad(x, (4, 0, 0, 7)), False),
        (Pad((1, -1)), lambda x: F.pad(x, (1, -1)), True),
        (Pad((1, 2, 0, 1), "reflect"), lambda x: F.pad(x, (1, 2, 0, 1), "reflect"), True),
    ],
)
def test_a_plan_may_begin_before_its_convolution(device, op, formula, stock):
    x, weight = randn((2, 4, 5, 6), device), randn((6, 2, 3, 2), device)
    ops, given = (
        [op, Conv(weight.shape, padding=(1, 0), groups=2), Bias(), GroupNorm(3)],
        {"bias": randn(6, device)},
    )

    def whole(x, weight, bias):
        return group_norm(F.conv2d(formula(x), weight, bias, padding=(1, 0), groups=2), 3)

    check(ops, whole, x, weight=weight, **given)
    run = FusionPlan(*ops).compile(x)
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile:
        run(x, weight=weight, **given)
    shapes = [
        each.input_shapes[0]
        for each in profile.events()
        if each.name.startswith(("aten::pad", "aten::upsample"))
    ]
    assert (list(x.shape) in shapes) == stock


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (GroupNorm(3), r"GroupNorm: the channels of \[2, 4, 5\] do not make 3 equal groups"),
        (GroupNorm(0), "GroupNorm: groups must be positive or None"),
        (ChannelNorm("batch"), "ChannelNorm: unknown kind 'batch'; valid are layer, rms, unit"),
        (Pad((1, 1), "mirror"), "Pad: unknown mode 'mirror'"),
        (Pad((1, 1, 1)), "Pad: Padding length must be divisible by 2"),
        (Upsample(0), "Upsample: factor must be positive"),
        (Upsample(1.5), "Upsample: argument 'factor' must be made of ints"),
        (Upsample((2, 2)), "Upsample: Input and scale_factor must have the same number"),
    ],
)
def test_a_bad_step_is_named(op, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FusionPlan(op).compile(torch.randn(2, 4, 5))


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize(
    "norm", [nn.GroupNorm(4, 8), nn.InstanceNorm2d(8, affine=True), nn.InstanceNorm2d(8)], ids=str
)
def test_fused_conv(device, norm, samples):
    conv, norm = nn.Conv2d(8, 8, 3, padding=1, bias=isinstance(norm, nn.GroupNorm)), copy.deepcopy(norm)
    unfused = Unfused(conv, norm, nn.PReLU(8)).to(device)
    fused = mc.FusedConv(conv, norm, nn.PReLU(8)).to(device)
    inputs = [randn((samples, 8, 6, 5), device) for _ in range(2)]
    assert_same_step(fused, unfused, *inputs)
    assert not [name for name in profiled(lambda: step(fused, inputs))[1] if "_norm" in name or "var" in name]


def test_wrong_norms_in_a_model_are_errors(device):
    for norm, error, message in (
        (nn.GroupNorm(2, 6), RuntimeError, "scale to hold 4"),
        (nn.GroupNorm(3, 6, affine=False), RuntimeError, "divisible by 3"),
        (nn.InstanceNorm2d(4), ValueError, "more than 1 spatial element"),
    ):
        with pytest.raises(error, match=message):
            mc.fuse(nn.Sequential(nn.Conv2d(4, 4, 3), norm).to(device))(randn((2, 4, 3, 3), device))
