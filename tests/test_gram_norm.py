"""A 1×1 layer with a training batch norm, whose bare output is never stored."""

import copy

import pytest
import torch
from networks import flattened, lively, operators
from reference import assert_close, in_float64, relative_error
from test_merging import on_hopper
from torch import nn
from torchvision.models import get_model

import torch_miconv as mc
from torch_miconv.problem.geometry import resolve
from torch_miconv.solvers.merged.gram import GramNorm

ACTIVATIONS = {"relu": nn.ReLU, "relu6": nn.ReLU6, "none": nn.Identity}


class Widening(nn.Module):
    def __init__(self, inputs, outputs, activation="relu", residual=False, axes=2, **norm):
        super().__init__()
        conv = getattr(nn, f"Conv{axes}d")
        self.first, self.widen = conv(4, inputs, 1), conv(inputs, outputs, 1, bias=False)
        self.norm, self.act = getattr(nn, f"BatchNorm{axes}d")(outputs, **norm), ACTIVATIONS[activation]()
        self.side = conv(4, outputs, 1) if residual else None
        self.last = conv(outputs, inputs, 1)

    def forward(self, x):
        side = self.side(x) if self.side else None
        narrow = self.first(x).relu()
        wide = self.norm(self.widen(narrow))
        return self.last(self.act(wide if side is None else wide + side)) + narrow


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setattr(GramNorm, "saved_seconds", lambda solver, g: 1.0)


def lively_block(*arguments, **settings):
    block = lively(Widening(*arguments, **settings)).cuda()
    if block.norm.affine:
        block.norm.weight.data *= 4  # so that some outputs reach the ceiling
    return block


def step(block, x, penalty=False):
    block.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        y = block(x)
    # The gradient has a mean, and a part that follows the output.
    loss = (y.double() * (torch.arange(y.numel(), device="cuda").cos().view(y.shape) + 0.5 + y / 4)).sum()
    if penalty:
        loss = torch.autograd.grad(loss, block.first.weight, create_graph=True)[0].square().sum()
    loss.backward()
    named = {name: each.grad for name, each in block.named_parameters() if each.grad is not None}
    return {"y": y, **named, **{name: each.double() for name, each in block.named_buffers()}}


def check(block, x, penalty=False):
    fused, exact = mc.fuse(copy.deepcopy(block)), in_float64(block)
    for _ in range(3):
        ours, stock, right = (step(*pair, penalty) for pair in ((fused, x), (block, x), (exact, x.double())))
        assert ours.keys() == right.keys()
        for name, value in ours.items():
            assert_close(value, right[name], max(1e-2, 2 * relative_error(stock[name], right[name])), name)
    assert {"miconv::gram_norm.moments", "miconv::gram_norm.gradients"} <= set(operators(step, fused, x))
    return fused


@on_hopper
@pytest.mark.parametrize(
    ("inputs", "outputs", "activation", "residual", "pixels"),
    [
        (8, 8, "relu", False, (3, 5)),
        (16, 96, "relu6", False, (61, 59)),
        (24, 144, "relu6", True, (17, 19)),
        (40, 136, "none", True, (5, 7, 9)),
        (64, 256, "none", False, (1001,)),
        (64, 256, "relu", True, (97, 101)),
        (120, 264, "relu", False, (13, 11)),
        (128, 512, "relu", True, (45, 47)),
    ],
)
def test_a_step_is_as_accurate_as_stock(forced, inputs, outputs, activation, residual, pixels):
    block = lively_block(inputs, outputs, activation, residual, len(pixels))
    fused = check(block, torch.randn(5, 4, *pixels, device="cuda"))
    assert "`gram_norm` has trained 1 layers" in mc.report(fused)


@on_hopper
@pytest.mark.parametrize("case", ["bare norm", "large mean", "frozen input", "frozen weight", "penalty"])
def test_other_norms_inputs_and_gradients(forced, case):
    bare = {"affine": False, "track_running_stats": False} if case == "bare norm" else {}
    block = lively_block(32, 72, "relu6", **bare)
    block.first.bias.data += 20 * (case == "large mean")
    block.first.requires_grad_(case != "frozen input")
    block.widen.requires_grad_(case != "frozen weight")
    check(block, torch.randn(8, 4, 50, 50, device="cuda"), case == "penalty")


@on_hopper
def test_it_repeats_its_bits_passes_a_nan_on_and_can_be_switched_off(forced, monkeypatch):
    block, x = mc.fuse(lively_block(64, 256, track_running_stats=False)), torch.randn(9, 4, 60, 60).cuda()
    first, *later = (flattened(step(block, x).values()) for _ in range(4))
    assert all(torch.equal(each, first) for each in later)
    x[3, 1, 5, 5] = torch.nan
    assert step(block, x)["y"].isnan().all()
    with mc.options(solvers=["pointwise", "igemm_sm90", "igemm_tiled"]):
        assert not any("gram_norm" in name for name in operators(step, block, x))


@pytest.mark.parametrize(
    ("name", "batch", "size", "count"),
    [
        ("resnet50", 128, 224, 8),
        ("resnet50", 2, 224, 0),
        ("mobilenet_v2", 32, 384, 6),
        ("resnext50_32x4d", 64, 320, 5),
    ],
)
def test_it_pays_for_widening_layers_on_many_pixels(name, batch, size, count):
    solver, taken = GramNorm(), []

    def ask(conv, inputs):
        settings = conv.stride, conv.padding, conv.dilation, conv.groups, None
        g = resolve(inputs[0].shape, conv.weight.shape, *settings)
        assert not solver.takes(g, torch.float16)
        taken.append(solver.takes(g, torch.bfloat16) and solver.saved_seconds(g) > 0 and g.k > g.c)

    with torch.device("meta"):
        model = get_model(name)
        for each in model.modules():
            if isinstance(each, nn.Conv2d):
                each.register_forward_pre_hook(ask)
        model(torch.empty(batch, 3, size, size))
    assert sum(taken) == count
