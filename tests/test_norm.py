"""The batch-norm, activation and channel-sum kernels, on each way of walking a tensor."""

import pytest
import torch
from chains import ACTIVATIONS, Unfused, assert_same_step, batch_norm, norm_block, randn, step
from forcing import guarded, run_guarded, strides_of
from reference import BOUNDS, DTYPES, assert_close, in_float64
from solver_checks import FORMULAS, EpilogueCase, rich_epilogues
from torch import nn

from torch_miconv.passes import channel_walk
from torch_miconv.passes.frame import Frame
from torch_miconv.passes.norm import (
    Batch,
    Evidence,
    Gradients,
    backward_launch,
    channel_sum,
    forward_launch,
)
from torch_miconv.passes.sample_norm import moments_launch
from torch_miconv.problem.device import supported_cpu_isas
from torch_miconv.problem.epilogue import Epilogue, Scalars, accumulator_dtype
from torch_miconv.selection import dispatch

# Shape, and whether it is channels-last.
WALKS = {
    "whole vectors": ((3, 32, 5, 7), True),
    "folded rows": ((4, 6, 6, 6), True),
    "odd rows": ((3, 5, 3, 7), True),
    "wide rows": ((2, 1160, 2, 3), True),
    "long columns": ((5, 8, 41, 39), True),
    "small planes": ((9, 8, 7, 7), False),
    "tiny planes": ((6, 3, 1, 3), False),
    "whole planes": ((3, 5, 16, 24), False),
    "odd planes": ((2, 3, 17, 19), False),
    "many odd planes": ((33, 8, 17, 17), False),
    "long planes": ((2, 2, 9001), False),
    "volume": ((2, 16, 3, 4, 5), True),
    "features": ((37, 21), False),
    "one channel": ((4, 1, 6, 5), True),
}


class Tail(nn.Module):
    """A block with no convolution."""

    def __init__(self, norm, mode, add_after=False):
        super().__init__()
        self.norm, self.add_after = norm, add_after
        self.mode = mode

    def forward(self, x, residual=None):
        return norm_block(x, self.norm, self.mode, residual, self.add_after)


def check(device, shape, channels_last, dtype, mode, add=None, training=True):
    norm = batch_norm(shape[1], len(shape) - 2).train(training)
    norm.to(device, torch.float64 if dtype == torch.float64 else torch.float32)
    inputs = [randn(shape, device, dtype, channels_last) for _ in range(2 if add else 1)]
    unfused = Unfused(None, norm, ACTIVATIONS[mode][1], add == "after")
    results = assert_same_step(Tail(norm, mode, add == "after"), unfused, *inputs)
    assert results["y"].dtype == dtype
    assert results["y"].is_contiguous() == inputs[0].is_contiguous()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("walk", WALKS)
def test_each_walk(device, walk, dtype):
    check(device, *WALKS[walk], dtype, "relu", "before")
    check(device, *WALKS[walk], dtype, "silu")
    check(device, *WALKS[walk], dtype, "relu", training=False)
    x = torch.randint(-2, 3, WALKS[walk][0], device=device)
    stored = torch.empty_like(randn(x.shape, device, dtype, WALKS[walk][1])).copy_(x)
    assert torch.equal(channel_sum(stored), x.sum((0, *range(2, x.dim()))).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", ACTIVATIONS)
def test_each_activation(device, mode, dtype):
    for add in (None, "before", "after"):
        for training in (True, False):
            check(device, *WALKS["whole vectors"], dtype, mode, add, training)


@pytest.mark.slow
@pytest.mark.parametrize("isa", supported_cpu_isas()[1:])
def test_narrower_instruction_sets(isa, monkeypatch, request):
    def forget():
        forward_launch.cache_clear()
        backward_launch.cache_clear()
        dispatch.forget_launches()

    monkeypatch.setenv("MICONV_CPU_ISA", isa)
    forget()
    request.addfinalizer(forget)
    for walk in WALKS.values():
        check("cpu", *walk, torch.float32, "gelu", "before")


@pytest.mark.parametrize("channels_last", [False, True])
def test_large_mean_and_small_deviation(device, channels_last):
    x = 1000 + 0.1 * randn((8, 16, 40, 40), device, channels_last=channels_last)
    norm = nn.BatchNorm2d(16, momentum=1.0, device=device)
    exact_norm = in_float64(norm)
    # The mean itself is a float32, whose rounding is up to 3e-5, or 3e-4 of the deviation.
    assert_close(Tail(norm, "identity")(x), exact_norm(x.double()), 4e-4)
    assert_close(norm.running_var, exact_norm.running_var)


def test_blocks_that_each_take_a_span_of_rows(device, monkeypatch):
    monkeypatch.setattr(channel_walk, "_GPU_WAVES_FOR_SPANS", 0)
    x = randn((3, 328, 23, 29), device, channels_last=True)
    launch = forward_launch.__wrapped__(Frame.of(x, True), Epilogue(activation="relu"), None, False)
    assert torch.equal(run_guarded(launch, (x,), Scalars())[0], x.relu())


@pytest.mark.parametrize("rows", [1, 37, 513, 2112])
def test_moments_from_any_number_of_partials(device, rows):
    x = torch.randn(2 * rows, 21, 3, device=device) + 5
    variance, mean = torch.var_mean(x.view(rows, 2, 21, 3), (1, 3), correction=0)
    partials = torch.stack((torch.full_like(mean, 6), mean, 6 * variance), 1)
    launch = forward_launch(Frame.of(x, False), Epilogue(), Batch(rows), False)
    statistics = launch((x, partials), Scalars(eps=1e-5))[1]
    assert_close(statistics[0], x.double().mean((0, 2)))
    assert_close(statistics[2], x.double().var((0, 2)))


def test_long_sums_keep_their_digits(device):
    x = torch.full((1 << 21, 2), 0.1, device=device)
    assert_close(channel_sum(x), x.double().sum(0))
    halves = torch.tensor([60000.0, -60000.0], device=device).repeat_interleave(64)[:, None].half()
    assert channel_sum(halves).item() == 0


VIEWS = {
    "misaligned": lambda x: torch.cat((x.new_zeros(1), x.flatten()))[1:].view(x.shape),
    "sliced": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "expanded": lambda x: x[:1].expand(x.shape),
    "other layout": lambda x: x.contiguous(memory_format=torch.channels_last),
    "negated": lambda x: torch.complex(x, x).conj().imag,
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(device, view):
    norm = batch_norm(8).to(device)
    exact_block = in_float64(Unfused(None, norm, torch.relu))
    x, residual, dy = (VIEWS[view](randn((3, 8, 4, 4), device)) for _ in range(3))
    exact, _ = step(exact_block, map(in_float64, (x, residual)), dy)
    for name, result in step(Tail(norm, "relu"), (x, residual), dy)[0].items():
        assert_close(result.float(), exact[name], what=name)
    assert_close(channel_sum(dy), dy.double().sum((0, 2, 3)))


@pytest.mark.parametrize("mode", ACTIVATIONS)
def test_nan_is_kept_and_stays_where_it_belongs(device, mode):
    x = randn((2, 8, 3, 3), device, channels_last=True)
    x[1, 2, 0, 1] = torch.nan
    block = Tail(batch_norm(8).to(device), mode)
    assert torch.equal(block.eval()(x).isnan(), x.isnan())
    assert torch.equal(
        block.train()(x).isnan(), x.isnan().sum((0, 2, 3), keepdim=True).bool().expand(x.shape)
    )


def test_the_same_call_gives_the_same_bits(device):
    x, dy = (randn((6, 24, 33, 31), device, channels_last=True) for _ in range(2))
    first, second = (step(Tail(nn.BatchNorm2d(24, device=device), "silu"), [x], dy)[0] for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("shape", [(2**28 + 8, 8), (1, 1, 2**31 + 64), (1, 1, 2**31 + 1)], ids=str)
def test_more_than_2_to_the_31_elements(device, shape):
    if device == "cpu" or torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs a GPU with 30 GiB free")
    x = torch.zeros(shape, device=device, dtype=torch.bfloat16)
    x.view(-1)[-1] = 4096
    assert channel_sum(x)[-1] == 4096
    norm = nn.BatchNorm1d(shape[1], momentum=1.0, device=device)
    y = Tail(norm, "relu")(x.requires_grad_())
    count = x.numel() // shape[1]
    assert norm.running_var[-1].item() == pytest.approx(4096**2 / count, rel=1e-4)
    assert y.view(-1)[-1].item() == pytest.approx(4096 / (4096**2 / count + norm.eps) ** 0.5, rel=1e-2)
    assert y.view(-1)[-2] == 0
    y.backward(x.detach())
    assert norm.bias.grad[-1] == 4096
    assert x.grad.view(-1)[-64:].isfinite().all()


def laid_out(values, dtype, layout):
    strides = strides_of(values.shape, layout)
    return guarded(values.shape, strides, dtype, values.device)[0].copy_(values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mode", ["silu", "gelu", "gelu_tanh", "snake"])
def test_each_16_bit_value_through_an_activation(device, mode, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    x = torch.where(x.abs() < (500 if mode == "snake" else 60000), x, 0).view(1, 8, -1)
    launch = forward_launch(Frame.of(x, False), Epilogue(activation=mode), None, False)
    expected = FORMULAS[mode](x.double(), 0.75, 1.5, None)
    error = (launch((x,), Scalars(alpha=0.75, beta=1.5))[0] - expected).abs()
    assert (error - expected.abs() * torch.finfo(dtype).eps / 2).max() <= 1e-4


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("walk", WALKS)
def test_rich_epilogue_forward(device, walk, dtype):
    shape, last = WALKS[walk]
    order = "last" if last else "first"
    x = laid_out(torch.randn(shape, device=device), dtype, order)
    frame = Frame.of(x, last)
    for turn, epilogue in enumerate(rich_epilogues(dtype, shape, last)):
        case = EpilogueCase(epilogue, x.double(), dtype, x.stride())
        part = laid_out(x, dtype, f"{order}:{('channels', 'odd_channels', 'time')[turn % 3]}")
        for given, strides in ((x, None), (part, part.stride())):
            launch = forward_launch(frame, epilogue, None, False, strides)
            case.check(run_guarded(launch, (given, *case.inputs), case.scalars), with_moments=True)
    exact = torch.var_mean(x.double().reshape(*shape[:2], -1), 2, correction=0)[::-1]
    assert_close(run_guarded(moments_launch(frame), (x,), Scalars(3.0))[0], torch.stack(exact, 1))


@pytest.mark.parametrize("last", [False, True])
def test_rich_epilogue_keeps_a_small_deviation_from_a_large_mean(device, last):
    x = 1000 + 0.1 * randn((3, 16, 90, 91), device, channels_last=last)
    x += torch.arange(3, device=device).view(3, 1, 1, 1)
    mean, variance = (each.contiguous() for each in moments_launch(Frame.of(x, last))((x,))[0].unbind(1))
    assert_close(variance.float(), x.double().var((2, 3), correction=0), 1e-4)
    epilogue = Epilogue(mean=x.dtype, variance=x.dtype, per_sample=("mean", "variance"))
    y = forward_launch(Frame.of(x, last), epilogue, None, False)((x, mean.float(), variance.float()))[0]
    assert_close(y, nn.functional.instance_norm(x.double(), eps=0), 4e-4)  # as the mean is rounded


def test_rich_epilogue_with_a_training_norm(device):
    """From a slice into a slice, with a shift per sample and, on a GPU, the ReLU's mask."""
    shape, masked = (3, 16, 5, 7), device == "cuda"
    x, y = (laid_out(torch.randn(shape, device=device), torch.float32, "last:channels") for _ in range(2))
    shift = torch.randn(shape[:2], device=device)
    epilogue = Epilogue(
        shift=x.dtype, activation="relu", per_sample=("shift",), destination_strides=y.stride()
    )
    launch = forward_launch(Frame.of(x, True), epilogue, Batch(), masked, x.stride())
    *mask, statistics = run_guarded(launch, (x, shift, y), Scalars(eps=1e-5))
    normalized = nn.functional.batch_norm(x.double(), None, None, training=True)
    assert_close(y, (normalized + shift[..., None, None]).relu())
    assert_close(statistics[0], x.double().mean((0, 2, 3)))
    if masked:
        bits = (y > 0).permute(0, 2, 3, 1).reshape(-1, 4) * 2 ** torch.arange(4, device=device)
        assert torch.equal(mask[0].long(), bits.sum(1))


def check_parameter_gradients(device, shape, last, dtype, mode, training):
    wide, order, along = accumulator_dtype(dtype), "last" if last else "first", (-1, *[1] * (len(shape) - 2))
    x, residual, dy = (laid_out(torch.randn(shape).to(device), dtype, order) for _ in range(3))
    scale, shift, alpha, beta = torch.rand(4, shape[1], dtype=wide).to(device) + 0.25
    alpha, beta = (alpha - 0.5).to(dtype), beta + 0.5
    adds = shape[0] % 2  # with a residual, the second pass reads t; without, it applies the activation itself
    epilogue = Epilogue(
        None, wide, wide, add="before" if adds else None, activation=mode, alpha=dtype, beta=wide
    )
    given, frame, scalars = (
        (scale, shift, alpha, beta, residual)[: 4 + adds],
        Frame.of(x, last),
        Scalars(eps=0.1, gamma=2.0),
    )
    y, *statistics = forward_launch(frame, epilogue, Batch() if training else None, False)(
        (x, *given), scalars
    )
    wanted = Gradients(x=True, scale=True, shift=True, alpha=True)
    launch = backward_launch(frame, epilogue, Evidence(x=True, statistics=training), wanted)
    gradients = run_guarded(launch, (dy, x, *statistics, *given), scalars)

    leaves = [tensor.double().requires_grad_() for tensor in (x, scale, shift, alpha)]
    v = nn.functional.batch_norm(leaves[0], None, None, training=True, eps=0.1) if training else leaves[0]
    v = v * leaves[1].view(along) + leaves[2].view(along) + adds * residual.double()
    exact = FORMULAS[mode](v, leaves[3].view(along), beta.double().view(along), 2.0)
    assert_close(y, exact.detach())
    assert gradients[3].dtype == dtype
    expected = torch.autograd.grad(exact, leaves, dy.double())
    for name, gradient, value in zip(("x", "scale", "shift", "alpha"), gradients, expected, strict=True):
        assert_close(gradient, value, BOUNDS[gradient.dtype] * 2, f"in the gradient of {name}")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_rich_epilogue_backward(device, dtype, training):
    for walk in WALKS.values():
        check_parameter_gradients(device, *walk, dtype, "leaky_relu", training)
    for mode in ("tanh", "elu", "power", "clipped_relu", "clamp"):
        for walk in ("whole vectors", "odd planes"):
            check_parameter_gradients(device, *WALKS[walk], dtype, mode, training)


def test_rich_epilogue_has_prelu_gradients_at_zero_and_nan(device):
    x = torch.tensor([[0.0, torch.nan, 2.0, -3.0, torch.inf, 0.0, 1.0, -0.0]], device=device)
    dy = torch.tensor([[1.0, 1.0, torch.inf, 2.0, 1.0, torch.inf, torch.nan, 3.0]], device=device)
    alpha = torch.linspace(-1, 1, 8, device=device)
    epilogue = Epilogue(activation="leaky_relu", alpha=x.dtype)
    launch = backward_launch(Frame.of(x, False), epilogue, Evidence(x=True), Gradients(x=True, alpha=True))
    gradients = launch((dy, x, alpha))
    expected = torch.autograd.grad(torch.prelu(x.requires_grad_(), alpha.requires_grad_()), (x, alpha), dy)
    torch.testing.assert_close(gradients, list(expected), equal_nan=True)


def test_rich_epilogue_refuses_what_it_cannot_do():
    frame, prelu = (
        Frame.of(torch.empty(2, 3, 4, 5), False),
        Epilogue(activation="leaky_relu", alpha=torch.float32),
    )
    with pytest.raises(ValueError, match="destination needs evenly spaced pixels"):
        forward_launch(frame, Epilogue(destination_strides=(96, 32, 8, 1)), None, False)
    with pytest.raises(ValueError, match="only its scale and shift per sample"):
        forward_launch(frame, Epilogue(torch.float32, per_sample=("bias",)), Batch(), False)
    with pytest.raises(ValueError, match="the activation's input"):
        backward_launch(frame, prelu, Evidence(y=True), Gradients(alpha=True))
    with pytest.raises(ValueError, match="one dense residual"):
        backward_launch(frame, Epilogue(second_add="before"), Evidence(x=True), Gradients(x=True))
