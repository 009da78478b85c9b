"""Passes on slices of channels, forward and backward."""

import copy

import pytest
import torch
from chains import randn
from reference import BOUNDS, DTYPES, assert_close, in_float64
from torch import nn
from torch.nn import functional as F

import torch_miconv as mc
from torch_miconv.passes.frame import pitch_of


class OverChannels(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


NORMS = {
    "batch": lambda axes, width: getattr(nn, f"BatchNorm{axes}d")(width),
    "running": lambda axes, width: getattr(nn, f"BatchNorm{axes}d")(width).eval(),
    "group": lambda axes, width: nn.GroupNorm(2, width),
    "layer": lambda axes, width: OverChannels(width),
}


class Sliced(nn.Module):
    """The norm's input, its result, their gradients and the one that joins its own are all slices."""

    def __init__(self, kind, axes, before, width):
        super().__init__()
        layer = getattr(nn, f"Conv{axes}d")
        self.first, self.second = layer(8, before, 1), layer(8, width, 1)
        self.norm, self.last = NORMS[kind](axes, width), layer(before + 2 * width, 8, 1)

    def forward(self, x):
        parts = [self.first(x), self.second(x)]
        return self.last(torch.cat([*parts, F.silu(self.norm(parts[1]))], 1))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("before", "width", "shape"),
    [(8, 24, (3, 37)), (16, 520, (2, 9, 7)), (3, 16, (1, 3, 4, 5)), (8, 10, (2, 5, 6))],
    ids=str,
)
@pytest.mark.parametrize("kind", NORMS)
def test_a_norm_between_two_slices(device, kind, before, width, shape, dtype):
    stock = Sliced(kind, len(shape) - 1, before, width).to(device, dtype)
    exact, model = in_float64(stock), mc.fuse(copy.deepcopy(stock))
    x, dy = (randn((shape[0], 8, *shape[1:]), device, dtype) for _ in range(2))
    found = []
    for net, given in ((model, x.requires_grad_()), (exact, in_float64(x).detach().requires_grad_())):
        y = net(given)
        found.append((y, *torch.autograd.grad(y, (given, *net.norm.parameters()), dy.to(y.dtype))))
    for ours, expected in zip(*found, strict=True):
        assert_close(ours, expected, 4 * BOUNDS[dtype])
    with torch.no_grad():
        assert_close(model(x), exact(in_float64(x)), 4 * BOUNDS[dtype])


def test_which_slices_a_pass_reads_in_place(device):
    x = randn((2, 24, 5, 6), device, channels_last=True)
    assert [pitch_of(each) for each in (x[:, 8:16], x[:1, :8], x[:, 8:, :1, :1])] == [24, 24, 720]
    assert not any(map(pitch_of, (x, x[:, :8, 1:], x[:, ::2], x.contiguous()[:, :8], x[:, :1])))
    assert [pitch_of(each) for each in (x[:, 1:9], x[:, :7])] == [24 * x.is_cpu] * 2
