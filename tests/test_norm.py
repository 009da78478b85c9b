"""The batch-norm, activation and channel-sum kernels, on each way of walking a tensor."""

import pytest
import torch
from chains import ACTIVATIONS, Unfused, assert_same_step, batch_norm, randn, step
from reference import DTYPES, assert_close, in_float64
from torch import nn

from torch_miconv import passes
from torch_miconv.device import supported_cpu_isas
from torch_miconv.fused.block import run_block
from torch_miconv.fused.chain import Nonlinearity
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
        self.activation = Nonlinearity(mode, **ACTIVATIONS[mode][0])

    def forward(self, x, residual=None):
        return run_block(x, None, self.norm, self.activation, residual, self.add_after)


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
    assert torch.equal(passes.channel_sum(stored), x.sum((0, *range(2, x.dim()))).to(dtype))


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
        passes.forward_launch.cache_clear()
        passes.backward_launch.cache_clear()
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


def test_long_sums_keep_their_digits(device):
    x = torch.full((1 << 21, 2), 0.1, device=device)
    assert_close(passes.channel_sum(x), x.double().sum(0))
    halves = torch.tensor([60000.0, -60000.0], device=device).repeat_interleave(64)[:, None].half()
    assert passes.channel_sum(halves).item() == 0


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
    assert_close(passes.channel_sum(dy), dy.double().sum((0, 2, 3)))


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
    assert passes.channel_sum(x)[-1] == 4096
    norm = nn.BatchNorm1d(shape[1], momentum=1.0, device=device)
    y = Tail(norm, "relu")(x.requires_grad_())
    count = x.numel() // shape[1]
    assert norm.running_var[-1].item() == pytest.approx(4096**2 / count, rel=1e-4)
    assert y.view(-1)[-1].item() == pytest.approx(4096 / (4096**2 / count + norm.eps) ** 0.5, rel=1e-2)
    assert y.view(-1)[-2] == 0
    y.backward(x.detach())
    assert norm.bias.grad[-1] == 4096
    assert x.grad.view(-1)[-64:].isfinite().all()
