"""PReLU by every route, against stock in float64."""

import copy

import pytest
import torch
from chains import Unfused, assert_same_step, batch_norm, profiled, randn, step
from graphs import Capture, operator_counts
from networks import assert_same_state, is_fused, lively, operators, train_step
from reference import DTYPES, assert_close, in_float64
from test_fused_conv import NORMS, penalty_gradients
from torch import nn
from torch.nn import functional as F

import torch_miconv as mc
from torch_miconv.fusion import Add, Bias, Conv, FusionPlan, PReLU


def blocks(device, norm, slopes, dtype=torch.float32, add_after=False, channels=16):
    conv, prelu = nn.Conv2d(channels, channels, 3, padding=1), nn.PReLU(slopes)
    nn.init.uniform_(prelu.weight, -0.5, 0.9)
    module = None if norm == "none" else batch_norm(channels).train(norm == "training")
    unfused = Unfused(conv, module, copy.deepcopy(prelu), add_after)
    fused = mc.FusedConv(conv, module, prelu, add_after_activation=add_after)
    return fused.to(device, dtype), unfused.to(device, dtype)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("add", [None, "before", "after"])
@pytest.mark.parametrize("slopes", [1, 16])
@pytest.mark.parametrize("norm", NORMS)
def test_each_chain(device, norm, slopes, add, channels_last):
    fused, unfused = blocks(device, norm, slopes, add_after=add == "after")
    inputs = [randn((3, 16, 5, 4), device, channels_last=channels_last) for _ in range(2 if add else 1)]
    assert "activation.weight" in assert_same_step(fused, unfused, *inputs)
    assert not [name for name in profiled(lambda: step(fused, inputs))[1] if "relu" in name]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_each_dtype(device, norm, dtype):
    assert_same_step(*blocks(device, norm, 16, dtype), randn((3, 16, 5, 4), device, dtype, True))


@pytest.mark.parametrize("slopes", [1, 2])
@pytest.mark.parametrize("norm", NORMS)
def test_second_derivatives(device, norm, slopes):
    x = randn((3, 2, 5, 4), device, torch.float64)
    pair = blocks(device, norm, slopes, torch.float64, channels=2)
    torch.testing.assert_close(*(penalty_gradients(block, x, True) for block in pair), rtol=1e-8, atol=1e-8)


def test_zero_and_nan_behave_as_in_stock(device):
    x = torch.tensor([[-2.0, 0.0, 3.0, torch.nan]], device=device).requires_grad_()
    alpha = torch.tensor([0.5, -1.0, 2.0, 0.25], device=device).requires_grad_()
    results = (FusionPlan(PReLU()).compile(x)(x, alpha=alpha), F.prelu(x, alpha))
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y.sum(), (x, alpha))) for y in results), equal_nan=True
    )


def test_a_plan_runs_it_in_the_convolutions_launch(device):
    x, weight, bias, alpha = (randn(shape, device) for shape in ((2, 4, 9), (4, 4, 3), 4, 4))
    run = FusionPlan(Conv(weight.shape, padding=1), Bias(), Add(), PReLU()).compile(x)
    given = {"weight": weight, "bias": bias, "residual": x.cos(), "alpha": alpha}
    exact = {name: in_float64(tensor) for name, tensor in given.items()}
    y = F.conv1d(x.double(), exact["weight"], exact["bias"], padding=1) + exact["residual"]
    assert_close(run(x, **given), F.prelu(y, exact["alpha"]))
    assert len(profiled(lambda: run(x, **given))[0]) == 1
    with pytest.raises(ValueError, match=r"PReLU: alpha must have shape \[4\]"):
        run(x, **given | {"alpha": alpha[:3]})


class Spelled(nn.Module):
    """As a module, a function and a method."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.PReLU())
        self.up, self.norm, self.slopes = (
            nn.ConvTranspose2d(4, 4, 1),
            nn.BatchNorm2d(4),
            nn.Parameter(torch.ones(4)),
        )

    def forward(self, x):
        return self.norm(F.prelu(self.up(self.stem(x)) + x, self.slopes * 0.5)).prelu(self.slopes)


@pytest.mark.parametrize("route", ["fuse", "frozen", "backend", "export"])
def test_a_model_has_it_fused(device, route):
    torch.compiler.reset()
    stock, x = lively(Spelled()).to(device, torch.float64), randn((2, 4, 5, 5), device, torch.float64)
    model = run = copy.deepcopy(stock)
    if route == "backend":
        run = torch.compile(model, backend=Capture(lower=True), fullgraph=True)
    else:
        assert mc.report(mc.fuse(model, freeze=route == "frozen")).partition("\n\n")[2].count("prelu") == 3
    if route == "export":
        program = torch.export.export(model, (x,))
        assert operator_counts(program.graph)["miconv.chain"] == 3
        model = run = program.module()
    if route == "frozen":
        model.eval(), stock.eval()
    with torch.set_grad_enabled(route != "frozen"):
        for _ in range(3):
            call = (lambda each, x: each(x)) if route == "frozen" else train_step
            assert_close(call(run, x.normal_()), call(stock, x), 1e-10)
            assert_same_state(model, stock, 1e-10)
        assert is_fused(run, x) and not [name for name in operators(call, run, x) if "prelu" in name]


def test_autocast_lowers_it_as_in_stock(device):
    stock, x = lively(Spelled()).to(device), randn((2, 4, 5, 5), device)
    with torch.autocast(device, torch.bfloat16):
        for part in (stock, stock.stem[1:]):
            y, expected = mc.fuse(copy.deepcopy(part))(x), part(x)
            assert y.dtype == expected.dtype == torch.bfloat16
            assert_close(y, expected, 2e-2)


def test_slopes_for_other_channels_are_an_error(device):
    model = mc.fuse(nn.Sequential(nn.Conv2d(4, 4, 1), nn.PReLU(3)).to(device))
    with pytest.raises(RuntimeError, match="parameter numbers = 3"):
        model(randn((2, 4, 5, 5), device))
