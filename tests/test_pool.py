"""Max pooling against PyTorch's, which it matches exactly."""

import functools
import itertools

import pytest
import torch
from chains import profiled, randn
from reference import DTYPES
from torch.nn import functional as F

from torch_miconv.chain.pooling import max_pool2d


def small_integers(shape, device, dtype=torch.float32):
    """They tie often, and add up exactly."""
    return (2 * randn(shape, device, dtype, channels_last=True)).round()


def with_gradient(pool, x, *settings):
    x = x.detach().requires_grad_()
    y = pool(x, *settings)
    dy = (torch.arange(y.numel(), device=x.device) % 7).view(y.shape).to(y.dtype)
    return y, torch.autograd.grad(y, x, dy)[0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 8, 3, 4), (1, 40, 9, 6), (3, 16, 38, 41)], ids=str)
def test_each_window(device, shape, dtype):
    x = small_integers(shape, device, dtype)
    for window, padding, ceil_mode in itertools.product((2, 3), (0, 1), (False, True)):
        settings = (window, 2, padding, 1, ceil_mode)
        ours, stock = with_gradient(max_pool2d, x, *settings), with_gradient(F.max_pool2d, x, *settings)
        torch.testing.assert_close(ours, stock, rtol=0, atol=0, check_stride=True)
        assert torch.equal(max_pool2d(x, *settings), stock[0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 8, 3, 4), (1, 40, 9, 6)], ids=str)
def test_each_window_at_stride_one(device, shape, dtype):
    x = small_integers(shape, device, dtype)
    x[0, 0, 1, 2], x[0, 1] = torch.nan, -torch.inf
    for window, padding, ceil_mode in (
        (1, 0, False),
        (2, 1, True),
        (3, 0, True),
        (5, 2, False),
        (13, 6, False),
    ):
        settings = (window, 1, padding, 1, ceil_mode)
        assert profiled(functools.partial(max_pool2d, x, *settings))[0] == ["max_pool_sliding"]
        ours, stock = max_pool2d(x, *settings), F.max_pool2d(x, *settings)
        torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("start", [0, 3, 8])
@pytest.mark.parametrize("settings", [(2, 2, 0), (5, 1, 2)], ids=str)
def test_a_slice_of_channels(device, start, settings):
    x = small_integers((2, 24, 6, 7), device)[:, start : start + 8]
    ours, stock = with_gradient(max_pool2d, x, *settings), with_gradient(F.max_pool2d, x, *settings)
    torch.testing.assert_close((*ours, max_pool2d(x, *settings)), (*stock, stock[0]), rtol=0, atol=0)


def test_values_that_are_not_finite(device):
    x = small_integers((2, 8, 7, 7), device)
    x[x == 2], x[x == -2], x[0, 0] = torch.nan, torch.inf, -torch.inf
    ours, stock = with_gradient(max_pool2d, x, 3, 2, 1), with_gradient(F.max_pool2d, x.contiguous(), 3, 2, 1)
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)


def test_second_and_batched_derivatives(device):
    x = randn((2, 4, 5, 6), device, torch.float64, channels_last=True).requires_grad_()
    pool = functools.partial(max_pool2d, kernel_size=3, stride=2, padding=1)
    assert torch.autograd.gradcheck(pool, x, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: pool(x).sin(), x, fast_mode=True)


@pytest.mark.parametrize(
    ("settings", "channels_last", "launches"),
    [
        ((2,), True, ["max_pool"]),
        (([3, 3], (2, 2), [1]), True, ["max_pool"]),
        ((2,), False, []),
        ((3,), True, []),
        (((2, 3), 2), True, []),
        ((3, 2, 1, 2), True, []),
    ],
)
def test_pytorch_takes_the_other_cases(device, settings, channels_last, launches):
    x = randn((2, 8, 9, 9), device, channels_last=channels_last)
    assert torch.equal(max_pool2d(x, *settings), F.max_pool2d(x, *settings))
    assert profiled(lambda: max_pool2d(x, *settings))[0] == launches
