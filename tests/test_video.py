"""Causal video decoders: frames that are cached between calls, and frames as a batch of images."""

import collections
import copy

import pytest
import torch
from chains import profiled, randn
from networks import lively
from reference import assert_close, in_float64, relative_error
from torch import nn
from torch.nn import functional as F

import torch_miconv as mc


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.image = nn.Conv3d(3, 8, 1), nn.Conv2d(8, 8, 3, padding=1)
        self.causal = nn.ModuleList(nn.Conv3d(8, 8, 3) for _ in range(3))
        self.gamma = nn.Parameter(torch.rand(8, 1, 1, 1) + 0.5)

    def layer(self, at, x, cache):
        wide = x if x.dtype is torch.float64 else x.float()
        x = F.silu(F.normalize(wide, dim=1).to(x.dtype) * 8**0.5 * self.gamma)
        before, cache[at] = cache[at], x[:, :, -2:].clone()
        if before is None:
            return self.causal[at](F.pad(x, (1, 1, 1, 1, 2, 0)))
        return self.causal[at](F.pad(torch.cat([before, x], 2), (1, 1, 1, 1, 2 - before.shape[2], 0)))

    def forward(self, x, cache):
        x = self.stem(x)
        x = self.layer(0, x, cache) + x
        samples, channels, frames, height, width = x.shape
        x = x.permute(0, 2, 1, 3, 4).reshape(samples * frames, channels, height, width)
        wide = x if x.dtype is torch.float64 else x.float()
        x = self.image(F.interpolate(wide, scale_factor=2.0, mode="nearest-exact").type_as(x))
        x = x.view(samples, frames, *x.shape[1:]).permute(0, 2, 1, 3, 4)
        return self.layer(2, self.layer(1, x, cache) + x, cache)


@pytest.mark.parametrize(
    ("samples", "dtype"), [(1, torch.bfloat16), (2, torch.float32), (5, torch.float32)], ids=str
)
@torch.no_grad()
def test_the_caller_sees_stocks_caches(device, samples, dtype):
    stock = lively(Decoder()).to(device, dtype).eval()
    models = mc.fuse(copy.deepcopy(stock), freeze=True), stock, in_float64(stock)
    caches = [[None] * 3 for _ in models]
    for _ in range(4):
        x = randn((samples, 3, 3, 4, 6), device, dtype)
        found = [
            [model(given, cache), *cache]
            for model, given, cache in zip(models, (x, x, in_float64(x)), caches, strict=True)
        ]
        for ours, theirs, exact in zip(*found, strict=True):
            assert (ours.dtype, ours.stride()[1:]) == (theirs.dtype, theirs.stride()[1:])
            assert_close(ours, exact, max(1e-5, 2 * relative_error(theirs, exact)))
        for cache in caches:  # which no later call may have written, and which it must read anew
            cache[0].mul_(0.5)
    launches, called = profiled(lambda: models[0](x, caches[0]))
    counts = collections.Counter(name for name in launches if not name.endswith(("forward", "data")))
    # One copy goes into each cache, and one out of it. The norms of many samples take one more.
    copies = {} if device == "cpu" else {"copy": 6 + 3 * (samples > 4), "tap_sums": 1}
    assert counts == {"norm.channel": 3 * samples if samples < 5 else 3, "allocate": 3, **copies}
    assert not called & {"cat", "_to_copy", "constant_pad_nd", "_upsample_nearest_exact2d", "silu", "add"}


def test_gradients_reach_earlier_frames(device):
    stock = lively(Decoder()).to(device)
    x = randn((1, 3, 4, 4, 6), device).requires_grad_()

    def gradients(model, x):
        cache = [None] * 3
        total = sum(model(frames, cache).square().sum() for frames in x.split(2, 2))
        return torch.autograd.grad(total + cache[1].sin().sum(), (x, *model.parameters()))

    exact = gradients(in_float64(stock), in_float64(x.detach()).requires_grad_())
    for ours, expected in zip(gradients(mc.fuse(copy.deepcopy(stock)), x), exact, strict=True):
        assert_close(ours, expected, 1e-5)


class Casts(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        x = self[1](F.normalize(x.float(), dim=1).type_as(x))
        return self[2](F.interpolate(x.to(torch.float32), scale_factor=2).to(x.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@torch.no_grad()
def test_casts_go_only_where_they_round_nothing(device, dtype):
    stock = Casts(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))).to(device, dtype).eval()
    model, x = mc.fuse(copy.deepcopy(stock), freeze=True), randn((2, 8, 4, 6), device, dtype)
    assert_close(model(x), stock(x), 2e-2 if dtype is torch.bfloat16 else 1e-6)
    assert ("_to_copy" in profiled(lambda: model(x))[1]) == (dtype is torch.float64)
