"""What a channels-last region must not show, and the passes and copies that it must not make."""

import collections
import copy

import pytest
import torch
from blocks import build
from chains import profiled, randn
from graphs import Capture
from networks import operators
from reference import BOUNDS, DTYPES, assert_close, reference
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

import torch_miconv as mc
from torch_miconv.chain import autograd
from torch_miconv.native.schedule import Schedule
from torch_miconv.passes.copying import laid_out
from torch_miconv.rewrite.graph.matcher import find_chains
from torch_miconv.selection import dispatch


class Foreign(nn.Module):
    """`body` takes three tensors from outside, whose gradients go back there."""

    def __init__(self, body):
        super().__init__()
        self.first, self.wide, self.last = (
            nn.Conv2d(4, 4, 3, padding=1),
            nn.Conv2d(8, 4, 1),
            nn.Conv2d(4, 4, 1),
        )
        self.body = body

    def forward(self, x, y, z):
        return self.last(self.body(self, x, y, z))


BODIES = {
    "input and residual": lambda self, x, y, z: F.silu(self.first(x) + y) + z,
    "part of a cat": lambda self, x, y, z: self.wide(torch.cat([self.first(x), y.sin()], 1)) * z,
    "input of a channel norm": lambda self, x, y, z: self.first(F.normalize(x + y + z, dim=1)),
}


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_gradients_leave_in_stocks_format(device, name, twice):
    stock = Foreign(BODIES[name]).to(device)
    inputs = [randn((1, 4, 5, 6), device).requires_grad_() for _ in range(3)]
    dy = randn((1, 4, 5, 6), device)
    ours, theirs = (
        torch.autograd.grad(model(*inputs), inputs, dy, create_graph=twice)
        for model in (mc.fuse(copy.deepcopy(stock)), stock)
    )
    for gradient, expected in zip(ours, theirs, strict=True):
        assert gradient.is_contiguous() and expected.is_contiguous()
        assert_close(gradient, expected, 1e-5)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_inner_layers_run_channels_last(device, axes):
    block, inputs = build("resnet", axes, device)
    with dispatch.watch() as selections, torch.no_grad():
        assert mc.fuse(block)(*inputs).is_contiguous()
    assert [each.problem.channels_last for each in selections] == [True, True, True, False]


def launches(name, device, samples=1):
    block, inputs = build(name, 2, device, samples=samples)
    fused = mc.fuse(block.eval(), freeze=True)
    with torch.no_grad():
        fused(*inputs)
        names, called = profiled(lambda: fused(*inputs))
    kinds = (
        "conv" if each.endswith(("forward", "backward_data")) else each
        for each in names
        if each != "allocate"
    )
    return collections.Counter(kinds), called


def test_a_group_norm_is_one_pass_after_its_moments(device):
    assert launches("resnet", device)[0] == {"conv": 4, "norm.moments": 3, "norm.group": 3}


def test_squeeze_and_excite_is_a_mean_and_one_pass(device):
    layers = {"conv": 4} if device == "cpu" else {"conv": 2, "gate": 1}
    assert launches("excite", device)[0] == {**layers, "mean": 1, "norm.inference": 1}


class Excited(nn.Module):
    def __init__(self, channels, hidden, bias):
        super().__init__()
        self.stem = nn.Conv2d(4, channels, 1)
        squeeze, expand = nn.Conv2d(channels, hidden, 1, bias=bias), nn.Conv2d(hidden, channels, 1, bias=bias)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, nn.LeakyReLU(0.3), expand, nn.Sigmoid())

    def forward(self, x):
        return self.gate(x := self.stem(x)) * x


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "sizes", [(3, 1, True), (40, 10, False), (1100, 70, True), (132, 200, True), (66, 28, True)], ids=str
)
@torch.no_grad()
def test_a_gate_of_each_size(device, sizes, dtype):
    stock, x = Excited(*sizes).to(device, dtype), randn((3, 4, 2, 2), device, dtype)
    stock.gate[3].weight.mul_(8)  # so that the gate matters
    model = mc.fuse(copy.deepcopy(stock))
    for _ in range(2):
        assert_close(model(x), reference(stock, x), 2 * BOUNDS[dtype])
    assert ("gate" in profiled(lambda: model(x))[0]) == (x.is_cuda and dtype is not torch.float64)


@pytest.mark.parametrize(("name", "convolutions", "copies"), [("dense", 10, 1), ("partial", 4, 0)])
@pytest.mark.parametrize("samples", [1, 2])
def test_parts_are_joined_without_copies(device, name, convolutions, copies, samples):
    """On the CPU, one copy gathers the dense block's last residual: a slice, for a result that is none."""
    found, called = launches(name, device, samples)
    assert found == {"conv": convolutions} and "cat" not in called
    block, inputs = build(name, 2, device, samples=samples)
    with torch.no_grad():
        mc.fuse(block.eval(), freeze=True)(*inputs)
        assert operators(block, *inputs).count("aten::copy_") == copies * (device == "cpu")


def test_an_activation_is_a_second_result(device):
    stock = Foreign(lambda self, x, y, z: self.wide(torch.cat([F.elu(h := self.first(x)), h + y], 1)))
    model, inputs = mc.fuse(copy.deepcopy(stock.to(device))), [randn((2, 4, 5, 6), device) for _ in range(3)]
    with torch.no_grad():
        assert_close(model(*inputs), reference(stock, *inputs))
    assert launches("snakes", device)[0] == {"conv": 3}


def test_weight_norm_runs_once_when_frozen_and_again_after_an_edit():
    stock = nn.Sequential(
        weight_norm(nn.Conv1d(4, 8, 3)), nn.ELU(), weight_norm(nn.ConvTranspose1d(8, 4, 4, 2))
    )
    model, x = mc.fuse(copy.deepcopy(stock).eval(), freeze=True), torch.randn(2, 4, 9)
    with torch.no_grad():
        for _ in range(2):
            assert_close(model(x), reference(stock, x))
            assert not [name for name in profiled(lambda: model(x))[1] if "norm" in name]
            for each in (model, stock):
                each[0].parametrizations.weight.original0.data.mul_(2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_weight_norms_hook_runs_once_when_frozen_and_still_renews_the_weight(mode):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.utils.weight_norm(nn.Conv1d(4, 8, 3)), nn.ELU(), nn.Conv1d(8, 4, 1)).eval()

    model, stock, x = mc.fuse(make(), freeze=True), make(), torch.randn(2, 4, 9)
    edits = (
        lambda conv: conv.weight_g.data.mul_(2),
        lambda conv: conv.weight.data.zero_(),
        lambda conv: None,
    )
    with mode():
        for edit in edits:
            assert_close(model(x), stock(x), 1e-5)
            assert not [name for name in profiled(lambda: model(x))[1] if "norm" in name]
            assert_close(model[0].weight, stock[0].weight)
            edit(model[0]), edit(stock[0])


class Normed(nn.Module):
    """Stock's instance norm is contiguous whatever its input is. Only the first one's is foreign."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(4))

    def forward(self, x):
        h = self.convs[0](F.instance_norm(x))
        h = self.convs[1](F.instance_norm(h).relu()) + h
        return self.convs[3](F.instance_norm(self.convs[2](h)))


def test_a_channels_last_model_copies_only_the_gradient_that_leaves(device, monkeypatch):
    stock = Normed().to(device, memory_format=torch.channels_last)
    x = randn((2, 4, 5, 6), device).to(memory_format=torch.channels_last).requires_grad_()
    model, dy, copies = mc.fuse(copy.deepcopy(stock)), torch.randn_like(x), []
    monkeypatch.setattr(autograd, "laid_out", lambda t, last: copies.append(last) or laid_out(t, last))
    ours, theirs = (torch.autograd.grad(each(x), x, dy)[0] for each in (model, stock))
    assert copies.count(False) == 1 and ours.stride() == theirs.stride()
    assert_close(ours, theirs, 1e-4)


class Measured(nn.Module):
    """Its residual ends in a launch whose first output leaves the launch graph, and whose second does not."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = (
            nn.Conv2d(8, 8, 1),
            nn.Conv2d(8, 8, 3, padding=1),
            nn.GroupNorm(2, 8),
        )

    def forward(self, x):
        return self.norm(self.second(x) + self.first(x)), self.norm(self.first(x))


def test_only_a_launchs_result_takes_the_place_of_its_input(device):
    stock, x = Measured().to(device), randn((2, 8, 20, 20), device, channels_last=True)
    model = mc.fuse(copy.deepcopy(stock))
    with torch.no_grad():
        for _ in range(3):
            for y, expected in zip(model(x), reference(stock, x), strict=True):
                assert_close(y, expected, 1e-5)


def test_a_frozen_upsampling_folds_its_filter_once():
    assert not launches("upsampling", "cpu")[1] & {"flip", "add"}


def test_a_replay_goes_on_around_what_no_kernel_takes(device, monkeypatch):
    """A product of two images and a pooling, both PyTorch's."""
    stock = Foreign(lambda self, x, y, z: self.first(F.avg_pool2d(self.first(x) * y, 2)).tanh()).to(device)
    model, runs = mc.fuse(copy.deepcopy(stock)), []
    monkeypatch.setattr(Schedule, "run", lambda *a, run=Schedule.run: runs.append(1) or run(*a))
    with torch.no_grad():
        for _ in range(3):
            inputs = [randn((2, 4, 6, 6), device) for _ in range(3)]
            assert_close(model(*inputs), reference(stock, *inputs))
    assert len(runs) == 2


def _adds_to_padded(self, x, y, z):
    x += F.conv2d(F.pad(x, (2, 0, 2, 0)), self.first.weight)
    return x


def _scales_upsampled(self, x, y, z):
    h = self.first(F.interpolate(x, scale_factor=2))
    return h + x.mul_(2).mean()


def _adds_to_permuted(self, x, y, z):
    x += F.linear(x.permute(0, 2, 3, 1), self.last.weight.flatten(1)).permute(0, 3, 1, 2)
    return x


def _adds_to_summand(self, x, y, z):
    x += F.silu(self.first(y.mean((2, 3), keepdim=True)) + x)
    return x


def _permutes_without_gradients(self, x, y, z):
    h = F.linear(x.permute(0, 2, 3, 1), self.last.weight.flatten(1))
    with torch.no_grad():
        h = h.permute(0, 3, 1, 2)
    return h + x


@pytest.mark.parametrize(
    "body",
    [_adds_to_padded, _scales_upsampled, _adds_to_permuted, _adds_to_summand, _permutes_without_gradients],
)
def test_backward_reads_only_what_stocks_does(device, body):
    stock = Foreign(body).to(device)
    x, y, z = (randn((2, 4, 5, 6), device).requires_grad_() for _ in range(3))
    ours, theirs = (
        torch.autograd.grad(model(x.clone(), y, z).square().sum(), (x, model.last.weight))
        for model in (mc.fuse(copy.deepcopy(stock)), stock)
    )
    for gradient, expected in zip(ours, theirs, strict=True):
        assert_close(gradient, expected, 1e-5)


@pytest.mark.parametrize("norm", [F.instance_norm, lambda x: F.group_norm(x, 2)], ids=["instance", "group"])
def test_a_norms_input_may_be_overwritten_where_stock_reads_a_copy(device, norm):
    stock = Foreign(lambda self, x, y, z: x.add_(self.first(norm(x)))).to(device)
    x = randn((2, 4, 5, 6), device, channels_last=True).requires_grad_()

    def gradient(model):
        return torch.autograd.grad(model(x.clone(), x, x).square().sum(), x)[0]

    if norm is F.instance_norm or x.is_cuda:
        assert_close(gradient(mc.fuse(copy.deepcopy(stock))), gradient(stock), 1e-5)
        return
    for model in (mc.fuse(copy.deepcopy(stock)), stock):
        with pytest.raises(RuntimeError, match="inplace"):
            gradient(model)


def _edits_a_viewed_weight(self, x, y, z):
    weight = self.first.weight * 2
    view = weight.transpose(0, 1)
    weight.mul_(3)
    return F.conv2d(x, view)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_derived_weight_follows_an_edit_of_its_base(device, freeze):
    stock, inputs = Foreign(_edits_a_viewed_weight).to(device).eval(), [randn((2, 4, 5, 6), device)] * 3
    with torch.no_grad():
        assert_close(mc.fuse(copy.deepcopy(stock), freeze=freeze)(*inputs), reference(stock, *inputs))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda self, x, y, z: self.first(x[:1]).add_(y), "broadcast shape"),
        (lambda self, x, y, z: self.first(x[:1]).mul_(y), "broadcast shape"),
        (lambda self, x, y, z: (y[:, :, :1, :1] * 2).mul_(self.first(x)), "broadcast shape"),
        (lambda self, x, y, z: (y.long() * 2).add_(self.first(x)), "can't be cast"),
    ],
)
def test_a_result_must_fit_what_it_overwrites(device, body, message):
    for model in (Foreign(body), mc.fuse(Foreign(body))):
        with pytest.raises(RuntimeError, match=message):
            model.to(device)(*[randn((2, 4, 5, 6), device)] * 3)


def _leaves_autocast(self, x, y, z):
    h = self.first(x) * y[:1, :, :1, :1]
    with torch.autocast(x.device.type, enabled=False):
        return self.last(h)


def test_a_convolution_outside_autocast_gets_stocks_dtype(device):
    stock, inputs = Foreign(_leaves_autocast).to(device), [randn((2, 4, 5, 6), device)] * 3
    with torch.no_grad(), torch.autocast(inputs[0].device.type):
        ours, theirs = mc.fuse(copy.deepcopy(stock))(*inputs), stock(*inputs)
    assert ours.dtype == theirs.dtype
    assert_close(ours, theirs, 2e-2)


def test_a_snake_may_divide_by_zero(device):
    stock = Foreign(lambda self, x, y, z: (h := self.first(x)) + torch.sin(2 * h) ** 2 / 0)
    assert not mc.fuse(stock.to(device))(*[randn((2, 4, 5, 6), device)] * 3).isfinite().any()


def _pads_and_casts(self, x, y, z):
    h = F.interpolate(self.first(F.pad(x, [1, 0, 2, 0])).float(), scale_factor=2).type_as(x)
    return self.first(h.to(x.device))


def test_dynamos_padding_and_idle_casts_are_taken_in(device):
    found = []

    def backend(module, _):
        found.extend([name for name, _ in match.chain] for match in find_chains(module.graph))
        return module

    stock, inputs = Foreign(_pads_and_casts).to(device), [randn((2, 4, 5, 6), device)] * 3
    assert torch.equal(torch.compile(stock, backend=backend)(*inputs), stock(*inputs))
    assert found == [["Pad", "Conv"], ["Upsample", "Conv"], ["Conv"]]


@pytest.mark.parametrize(("widths", "pads"), [((1, 0, 0, 1), False), ((0, 2), True)])
def test_the_backend_takes_in_causal_padding(device, widths, pads):
    stock, capture = Foreign(lambda self, x, y, z: self.first(F.pad(x, widths))).to(device), Capture(True)
    x = randn((2, 4, 5, 6), device).requires_grad_()
    torch.compiler.reset()
    ours, theirs = (
        (y := model(x, x, x), *torch.autograd.grad(y.square().sum(), (x, stock.first.weight)))
        for model in (torch.compile(stock, backend=capture), stock)
    )
    for found, expected in zip(ours, theirs, strict=True):
        assert_close(found, expected, 1e-5)
    assert ("aten.constant_pad_nd" in capture.counts()) == pads


@pytest.mark.parametrize("record", [torch.jit.trace, lambda *given: torch.export.export(*given).module()])
def test_a_recorded_program_pads_unevenly(device, record):
    stock = Foreign(lambda self, x, y, z: self.first(F.pad(x, (1, 0, 2, 0)))).to(device)
    inputs = tuple(randn((2, 4, 5, 6), device) for _ in range(3))
    assert_close(record(mc.fuse(copy.deepcopy(stock)), inputs)(*inputs), reference(stock, *inputs))


@torch.no_grad()
@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("widths", [(3, 1), (0, 2, 3, 1), (1, 1, 2, 0, 2, 3)])
def test_a_mirrored_or_repeated_border_keeps_the_format(device, mode, widths):
    class Padding(nn.Module):
        def forward(self, x):
            return F.pad(x, widths, mode)

    conv = getattr(nn, f"Conv{(axes := len(widths) // 2)}d")
    stock = nn.Sequential(conv(3, 8, 1), Padding(), conv(8, 8, 3)).to(device, torch.float64)
    model = mc.fuse(copy.deepcopy(stock))
    for side in (4, 4, 5, 6, 7):
        x = torch.randn(2, 3, *[side] * axes, device=device, dtype=torch.float64)
        torch.testing.assert_close(model(x), stock(x), check_stride=True)
    assert "pad" not in profiled(lambda: model(x))[1]
    if mode == "reflect":
        with pytest.raises(RuntimeError, match="adding size should be less"):
            model(x[(..., *[slice(2)] * axes)])


class Pooled(nn.Module):
    """A branch whose image is both contiguous and channels-last, and a layer that goes by its strides."""

    def __init__(self, channels, body):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, channels, 1), nn.Conv2d(4, channels, 1)
        self.norm, self.act = nn.BatchNorm2d(channels), nn.SiLU()
        self.last, self.body = nn.Conv2d(channels, 3, 3, padding=2), body

    def forward(self, x):
        y = self.body(self, self.first(x), self.second(x))
        return self.last(y) if self.last.in_channels == 1 else F.interpolate(y, (3, 4), mode="bilinear")


@pytest.mark.parametrize(("channels", "pixels"), [(6, (1, 1)), (1, (3, 5))])
@pytest.mark.parametrize(
    "body",
    [
        lambda m, a, b: a,
        lambda m, a, b: m.norm(a),
        lambda m, a, b: m.norm(a).relu(),
        lambda m, a, b: m.act(a),
        lambda m, a, b: a.sigmoid(),
        lambda m, a, b: a.relu_(),
        lambda m, a, b: F.relu6(a),
        lambda m, a, b: a * 2,
        lambda m, a, b: a + b,
        lambda m, a, b: a.add_(b),
        lambda m, a, b: b + a.tanh(),
        lambda m, a, b: a.tanh() + b,
        lambda m, a, b: a.tanh() + b + a,
    ],
)
def test_an_image_in_both_formats_steers_the_next_layer_as_in_stock(device, body, channels, pixels):
    stock = Pooled(channels, body).to(device)
    model = mc.fuse(copy.deepcopy(stock))
    x = torch.randn(3, 4, *pixels, device=device).to(memory_format=torch.channels_last)
    for training in (True, True, False, False, False):
        with torch.set_grad_enabled(training):
            result, expected = model.train(training)(x), stock.train(training)(x)
        assert result.stride() == expected.stride()
        assert_close(result, expected, 1e-4)


def test_a_head_with_one_output_gives_a_channels_last_gradient(device):
    stock = nn.Sequential(nn.Conv2d(4, 1, 3), nn.Sigmoid()).to(device, memory_format=torch.channels_last)
    x = torch.randn(2, 4, 6, 7, device=device).to(memory_format=torch.channels_last).requires_grad_()
    result, expected = (torch.autograd.grad(m(x).sum(), x)[0] for m in (mc.fuse(copy.deepcopy(stock)), stock))
    assert result.stride() == expected.stride() == x.stride()
    assert_close(result, expected, 1e-4)
