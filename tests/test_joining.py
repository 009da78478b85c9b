"""Parts of a `cat` that share its buffer, and gradients that meet in our kernels."""

import copy

import pytest
import torch
from blocks import build
from chains import profiled, randn
from networks import operators
from reference import assert_close, in_float64
from torch import nn
from torch.nn import functional as F

import torch_miconv as mc


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.stem, self.a, self.b, self.head = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(4))
        self.two, self.three, self.four = (nn.Conv2d(8 * parts, 8, 1) for parts in (2, 3, 4))
        self.norm, self.batch_norm, self.body = nn.GroupNorm(2, 8), nn.BatchNorm2d(8), body

    def forward(self, x):
        return self.head(self.body(self, self.stem(x).tanh(), x))


def unet(self, h, x):
    skip = F.silu(self.norm(self.a(h)))
    return self.two(torch.cat([self.batch_norm(self.b(skip)).relu(), skip], 1))


def pyramid(self, h, x):
    parts = [F.interpolate(self.a(h)[..., :3, :3], scale_factor=2)]
    for _ in range(3):
        parts.append(F.max_pool2d(parts[-1], 5, 1, 2))
    return self.four(torch.cat(parts, 1))


def edits_a_part_between_two_cats(self, h, x):
    first = self.two(torch.cat([x := x * 2, h], 1))
    x.mul_(3)
    return self.three(torch.cat([x, h, first], 1))


def edits_a_part_after_its_cat(self, h, x):
    both = torch.cat([part := self.a(h), self.b(h)], 1)
    part.add_(1)
    return self.two(both) + part


def edits_the_cat(self, h, x):
    both = torch.cat([part := self.a(h), self.b(h)], 1)
    both.mul_(2)
    return self.two(both) + part


def repeats_a_part(self, h, x):
    return self.three(torch.cat([part := self.a(h), h, part], 1)) + self.two(torch.cat([h, part], 1))


def widens_a_part(self, h, x):
    narrow = F.conv2d(h, self.a.weight[:1], padding=1) + h
    return self.two(torch.cat([narrow, self.b(h)], 1))


def step(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), (x, model.stem.weight, model.stem.bias))


@pytest.mark.parametrize(
    "body",
    [
        unet, pyramid, edits_a_part_between_two_cats, edits_a_part_after_its_cat, edits_the_cat,
        repeats_a_part, widens_a_part,
    ],
)  # fmt: skip
def test_a_cat_behaves_as_in_stock(device, body):
    stock = Model(body).to(device)
    model, exact = mc.fuse(copy.deepcopy(stock)), in_float64(stock)
    for _ in range(2):
        x = randn((2, 8, 6, 6), device)
        for ours, expected in zip(step(model, x), step(exact, in_float64(x)), strict=True):
            assert_close(ours, expected, 1e-5)
        with torch.no_grad():
            assert_close(model(x), exact(in_float64(x)), 1e-5)


def copies(function):
    launches, called = profiled(function)
    return launches.count("copy") + len(called & {"copy_", "cat"})


def test_poolings_and_an_upsampling_write_into_their_slices(device):
    model, x = mc.fuse(Model(pyramid).to(device)), randn((2, 8, 6, 6), device)
    with torch.no_grad():
        model(x)
        names = operators(model, x)
    assert names.count("miconv::max_pool_sliding") == 3
    assert names.count("miconv::copy" if x.is_cuda else "aten::copy_") == 1  # the upsampling
    assert not [name for name in names if "cat" in name.split("::") or "upsample" in name]


def test_training_joins_without_copies(device):
    model, x = mc.fuse(Model(unet).to(device)), randn((2, 8, 6, 6), device)
    y = model(x)
    assert not copies(lambda: model(x))
    assert not profiled(y.sum().backward)[1] & {"add", "add_"}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("norm", ["norm", "batch_norm"])
def test_a_skip_connections_gradient_joins_a_norms(device, norm, channels_last):
    stock = Model(lambda self, h, x: self.a(F.silu(getattr(self, norm)(h))) + h.contiguous()).to(device)
    model, x = mc.fuse(copy.deepcopy(stock)), randn((2, 8, 6, 6), device, channels_last=channels_last)
    for _ in range(2):
        for ours, expected in zip(step(model, x), step(in_float64(stock), in_float64(x)), strict=True):
            assert_close(ours, expected, 1e-5)
    assert not profiled(model(x).sum().backward)[1] & {"add", "add_"}


@pytest.mark.parametrize("depth", [1, 2], ids=["alone", "on a tape"])
def test_one_samples_skip_connection_stays_channels_last(device, depth):
    def body(self, h, x):
        later = h = h.sin()
        for layer in (self.a, self.b)[:depth]:
            later = layer(later).relu()
        return self.two(torch.cat([h, later], 1))

    model, x = mc.fuse(Model(body).to(device)), randn((1, 8, 6, 6), device, channels_last=True)
    assert [model(x).stride() for _ in range(3)] == [(288, 1, 48, 8)] * 3


@pytest.mark.parametrize("learns", [False, True])
def test_one_sample_stays_channels_last_after_an_unseen_contiguous(device, learns):
    model = mc.fuse(Model(lambda self, h, x: F.max_pool2d(h.contiguous(), 2)).to(device))
    x = randn((1, 8, 6, 6), device, channels_last=True)
    with torch.set_grad_enabled(learns):
        assert model(x).is_contiguous()
        assert "aten::max_pool2d" not in operators(model, x)


def test_a_dense_block_keeps_one_buffer(device):
    block, inputs = build("dense", 2, device)
    mc.fuse(block)(*inputs)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        y = block(*inputs)
    wide = [x.untyped_storage().data_ptr() for x in kept if len(x) == 2 and x.dim() == 4 and x.shape[1] > 8]
    assert len(wide) == 6 and len(set(wide)) == 2
    # The input of each block has the gradient of its first `cat`, and that of the residual.
    names = operators(y.sum().backward)
    shared = len(list(block.inner.parameters())) + 2  # each layer is used twice
    assert names.count("aten::add") + names.count("aten::add_") <= 2 + shared


@pytest.mark.parametrize("learns", [False, True])
def test_a_mean_of_branches_is_an_epilogue(device, learns):
    def body(self, h, x):
        total = self.a(F.elu(h)) + h
        total += self.b(F.elu(h)) + h
        return total / 2

    model, x = mc.fuse(Model(body).to(device)), randn((2, 8, 6, 6), device)
    with torch.set_grad_enabled(learns):
        model(x)
        launches = profiled(lambda: model(x))[0]
    passes = [name for name in launches if name.startswith("norm")]
    assert len(passes) == 2  # the activations
