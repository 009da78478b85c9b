"""`mc.compare`: what it measures, what it says, and that it leaves everything as it was."""

import copy
import dataclasses
import threading
import time

import pytest
import torch
from networks import lively
from torch import nn

import torch_miconv as mc
from torch_miconv.comparison import comparing, measuring


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(measuring, "TIMING_SECONDS", 0)
    monkeypatch.setattr(measuring, "LEAST_ROUNDS", 3)


def network(*more):
    layers = (nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
    return lively(nn.Sequential(*layers, *more))


def image(device="cpu"):
    return torch.randn(2, 3, 10, 10, device=device)


def after_fusing(monkeypatch, spoil):
    """Has `spoil` edit the last convolution of our side."""

    def fuse(model, **options):
        mc.fuse(model, **options)
        for module in model.modules():
            if isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1):
                spoil(module)

    monkeypatch.setattr(comparing, "fuse", fuse)


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"train": True}], ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_nothing_of_the_callers_changes(device, options, fused):
    model, x = network(nn.Dropout()).to(device), image(device).requires_grad_()
    if fused:
        mc.fuse(model)
    state, types = copy.deepcopy(model.state_dict()), [type(each) for each in model.modules()]
    generator, benchmark = torch.get_rng_state(), torch.backends.cudnn.benchmark
    result = mc.compare(model, x, **options)
    assert result.agrees is True and result.solvers and result.ours.difference < 1e-5
    assert (result.ours.gradient_difference is not None) == ("train" in options)
    assert result.speedup == result.stock.seconds / result.ours.seconds
    for row in ("time", "peak memory", "first call", "output difference"):
        assert f"\n{row} " in str(result)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [type(each) for each in model.modules()] == types and model.training
    assert all(tensor.grad is None for tensor in (x, *model.parameters()))
    assert torch.equal(torch.get_rng_state(), generator) and torch.backends.cudnn.benchmark == benchmark


@dataclasses.dataclass
class Output:
    maps: dict
    labels: torch.Tensor


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.lock = network(), threading.Lock()

    def forward(self, batch, *, scale):
        y = self.body(batch["images"][0].mul_(scale))
        return Output({"y": [y, None]}, y.argmax(1))

    def decode(self, x):
        return torch.distributions.Normal(self.body(x), 1.0)


def test_nested_inputs_and_outputs_and_a_model_that_edits_its_input(device, monkeypatch):
    model, x = Nested().to(device), image(device)
    before = x.clone()
    assert mc.compare(model, {"images": [x]}, kwargs={"scale": 2}).agrees is True
    assert torch.equal(x, before)
    after_fusing(monkeypatch, lambda conv: conv.bias.data.add_(0.01))
    assert mc.compare(model, {"images": [x]}, kwargs={"scale": 2}).agrees is False


def test_a_method(device):
    result = mc.compare(Nested().to(device).decode, image(device))
    assert result.agrees is True and result.description.startswith("Nested.decode: inference, 2x3x10x10")


@pytest.mark.parametrize("factor", [1.002, float("nan")])
def test_a_wrong_output_is_named(device, monkeypatch, factor):
    after_fusing(monkeypatch, lambda conv: conv.weight.data.mul_(factor))
    result = mc.compare(network().to(device), image(device))
    assert result.agrees is False and "DISAGREE" in str(result)


def test_a_wrong_gradient_is_named(device, monkeypatch):
    after_fusing(monkeypatch, lambda conv: conv.weight.register_hook(lambda gradient: gradient * 1.1))
    result = mc.compare(network().to(device), image(device), train=True)
    assert result.ours.difference < 1e-5 and result.agrees is False


def test_an_output_of_zeros_proves_nothing():
    result = mc.compare(network(nn.Threshold(1e9, 0)), image())
    assert result.agrees is None and "cannot be compared" in str(result)


def test_a_loss_is_said_plainly_with_the_layer_to_blame(monkeypatch):
    after_fusing(monkeypatch, lambda conv: conv.register_forward_pre_hook(lambda *_: time.sleep(0.05)))
    result = mc.compare(network(), image())
    assert result.speedup < 1 and result.ours.seconds >= 0.05 and result.layers[0].name == "3"
    assert result.layers[0].ours >= 0.05  # a layer's own hooks count
    assert "SLOWER than stock" in str(result) and "exclude=['3'" in str(result)


def test_excluded_layers_stay_stock():
    model = mc.fuse(network(), exclude=["0", "3"])
    result = mc.compare(model, image())
    assert not result.solvers and "No convolution ran" in str(result)


def test_peak_memory_is_that_of_the_call(device):
    x = torch.randn(4, 16, 64, 64, device=device)
    layers = (nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU())
    model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    result = mc.compare(model, x.contiguous(memory_format=torch.channels_last))
    assert x.nbytes <= result.ours.peak_bytes < 1.5 * x.nbytes and result.stock.peak_bytes >= 2 * x.nbytes


def test_autocast_and_inference_mode_are_the_callers(device):
    model, x = network().to(device), image(device)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        result = mc.compare(model, x)
    assert result.agrees is True and "bfloat16" in result.description and result.ours.difference > 1e-4


def test_a_closure_sees_the_copy():
    model, calls = network(), []
    model[0].register_forward_hook(
        lambda module, x, y: calls.append(module) or y + model[1].running_mean.sum()
    )
    assert mc.compare(model, image(), train=True).agrees is True
    assert calls and model[0] not in calls and not model[1].num_batches_tracked


SHARED = network()


class Borrower(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = SHARED

    def forward(self, x):
        return SHARED(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: mc.compare(torch.relu, image()), TypeError, "expected a torch.nn.Module"),
        (lambda: mc.compare(torch.jit.script(network()), image()), TypeError, "TorchScript"),
        (lambda: mc.compare(network(), image(), kwargs=[1]), TypeError, "kwargs must be a dict"),
        (lambda: mc.compare(network(), image(), train=True, freeze=True), ValueError, "for inference"),
        (lambda: mc.compare(network().to("meta"), image("meta")), ValueError, "not on meta"),
        (lambda: mc.compare(network().requires_grad_(False), image(), train=True), ValueError, "gradient"),
        (lambda: mc.compare(Borrower(), image()), ValueError, "calls the original's 'shared'"),
        (lambda: mc.compare(network(), image()[:, :2]), RuntimeError, "first calls of stock eager"),
    ],
)
def test_refusals(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


@pytest.mark.slow
@pytest.mark.parametrize("train", [False, True])
def test_compile_adds_two_sides(device, train):
    result = mc.compare(network().to(device), image(device), train=train, compile=True)
    assert result.compiled.agrees is True and result.backend.agrees is True
    assert "Its backend is" in str(result) and 'backend="miconv"' in str(result)
