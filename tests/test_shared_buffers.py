"""A `cat` whose parts come from several calls: in training, across PyTorch's operators, and compiled."""

import copy

import pytest
import torch
import torchvision
from chains import randn
from graphs import Capture, declared_backend, operator_counts
from networks import operators
from reference import assert_close, in_float64
from test_joining import (
    Model,
    edits_a_part_after_its_cat,
    edits_a_part_between_two_cats,
    edits_the_cat,
    repeats_a_part,
    widens_a_part,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch_miconv as mc
from torch_miconv.passes import copying
from torch_miconv.rewrite.graph.stretch import Stretch
from torch_miconv.rewrite.inductor import direct


class Net(Model):
    def __init__(self, body):
        super().__init__(body)
        self.wide_norms = nn.ModuleList(nn.BatchNorm2d(8 * parts) for parts in (2, 3))
        self.half_wide, self.over_channels = nn.Conv2d(4, 8, 3, padding=1), nn.LayerNorm(8)
        self.side = nn.Conv2d(8, 8, 1)

    def attend(self, h):
        """PyTorch's operators, between two of our layers. None of them copies."""
        return self.side(torch.special.expit(self.side(h)))


def skips_an_attention(self, h, x):
    skip = self.a(h).relu()
    return self.two(torch.cat([self.b(self.attend(skip)), skip], 1))


def skips_a_group_norm(self, h, x):
    skip = self.a(h) + h
    return self.two(torch.cat([self.attend(F.silu(self.norm(skip))), skip], 1))


def skips_a_channel_norm(self, h, x):
    def normed(h):
        return self.over_channels(h.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    skip = self.a(h)
    return self.two(torch.cat([skip, F.gelu(normed(self.attend(normed(skip))))], 1))


def grows_under_norms(self, h, x):
    parts = [h, self.attend(F.relu(self.batch_norm(h)))]
    for norm, layer in zip(self.wide_norms, (self.two, self.three), strict=True):
        parts.append(layer(F.relu(norm(torch.cat(parts, 1)))))
    return self.four(torch.cat(parts, 1))


def grows_between_attentions(self, h, x):
    parts = [h, self.attend(h)]
    for layer in (self.two, self.three):
        parts.append(self.attend(layer(torch.cat(parts, 1))))
    return self.four(torch.cat(parts, 1))


def nests_a_cat(self, h, x):
    return self.three(torch.cat([self.attend(h), torch.cat([self.a(h), self.b(h).relu()], 1)], 1))


def splits_a_part(self, h, x):
    parts = list(self.a(h).chunk(2, 1))
    return self.two(torch.cat([*parts, self.attend(self.half_wide(parts[1]))], 1))


def pools_into_a_part(self, h, x):
    small = F.max_pool2d(self.a(h), 2)
    return self.two(torch.cat([small, self.attend(small)], 1))


def takes_a_foreign_part(self, h, x):
    skip = self.a(h)
    return self.three(torch.cat([torch.special.expit(x), skip, self.attend(skip)], 1))


def widens_the_first_part(self, h, x):
    narrow = F.conv2d(h, self.a.weight[:1], padding=1) + h
    return self.two(torch.cat([narrow, self.attend(narrow)], 1))


def shows_a_part(self, h, x):
    skip = self.a(h)
    return self.two(torch.cat([skip, self.attend(skip)], 1)) * skip.flatten(2).square().mean()


def shows_the_cat(self, h, x):
    skip = self.a(h).relu()
    return torch.cat([skip, self.attend(skip)], 1).sin()[:, 4:12]


def edits_a_piece(self, h, x):
    whole = self.a(h)
    first, second = whole[:, :4], whole[:, 4:]
    second.mul_(2)
    return self.two(torch.cat([first, second, self.half_wide(whole.chunk(2, 1)[1])], 1))


def recomputes(self, h, x):
    return checkpoint(skips_an_attention, self, h, x, use_reentrant=False)


IN_PLACE = [
    skips_an_attention, skips_a_group_norm, skips_a_channel_norm, grows_under_norms, grows_between_attentions,
    nests_a_cat, splits_a_part, pools_into_a_part,
]  # fmt: skip
OTHERS = [takes_a_foreign_part, widens_the_first_part, shows_a_part, shows_the_cat, edits_a_piece, recomputes]
TRAPS = [
    edits_a_part_after_its_cat,
    edits_a_part_between_two_cats,
    edits_the_cat,
    repeats_a_part,
    widens_a_part,
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def step(run, model, x):
    x = x.detach().requires_grad_()
    y = run(x)
    found = torch.autograd.grad(y.square().sum(), (x, *model.parameters()), allow_unused=True)
    return y, found[0], torch.cat([each.flatten() for each in found[1:] if each is not None])


def assert_alike(run, model, stock, shape, device, bound=1e-5, channels_last=False, modes=(True, False)):
    dtype, exact = stock.stem.weight.dtype, in_float64(stock)
    for _ in range(3):
        x = randn(shape, device, dtype, channels_last=channels_last)
        if True in modes:
            for ours, expected in zip(step(run, model, x), step(exact, exact, in_float64(x)), strict=True):
                assert_close(ours, expected, bound)
        if False in modes:
            with torch.no_grad():
                assert_close(run(x), exact(in_float64(x)), bound)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("body", [*IN_PLACE, *OTHERS])
def test_results_and_gradients(device, body, training):
    stock = Net(body).to(device).train(training)
    model = mc.fuse(copy.deepcopy(stock))
    for shape in ((2, 8, 6, 6), (2, 8, 8, 10), (2, 8, 12, 4), (1, 8, 4, 4)):
        assert_alike(model, model, stock, shape, device, 2e-5)


@pytest.fixture
def moves(monkeypatch):
    """Lists our copies of images in a call, and PyTorch's `cat`s. On the CPU, our copies are Python's."""
    found = []
    for name in ("_copy", "_copy_with"):
        function = getattr(copying, name)
        monkeypatch.setattr(copying, name, lambda *args, f=function: found.append("copy") or f(*args))

    def moves(function):
        found.clear()
        return [*(name for name in operators(function) if name in ("aten::cat", "miconv::copy")), *found]

    return moves


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("body", IN_PLACE)
def test_no_part_is_copied(device, body, samples, learns, moves):
    model = mc.fuse(Net(body).to(device).train(learns))
    x = randn((samples, 8, 6, 6), device, channels_last=True)
    with torch.set_grad_enabled(learns):
        model(x)
        assert moves(lambda: model(x)) == []


@pytest.mark.parametrize("body", IN_PLACE)
def test_gradients_are_read_where_they_lie(device, body, moves):
    """The CPU's convolutions gather a gradient that joins theirs, and a split's pieces' are put together."""
    model = mc.fuse(Net(body).to(device))
    y = model(randn((2, 8, 6, 6), device, channels_last=True))
    joins = {skips_an_attention: 1, grows_between_attentions: 3, splits_a_part: 1, pools_into_a_part: 1}
    expected = ["aten::cat"] * (body is splits_a_part) + ["copy"] * joins.get(body, 0) * y.is_cpu
    assert moves(lambda: y.backward(torch.ones_like(y))) == expected


def test_each_of_densenets_blocks_trains_in_one_buffer(device, moves):
    """Only its readers tell how wide a pooled part is. That is copied by its own `cat`, and by the next."""
    stock = torchvision.models.DenseNet(8, (3, 4, 5), 16, num_classes=3).to(device, torch.float64)
    model, x = mc.fuse(copy.deepcopy(stock)), randn((2, 3, 32, 32), device, torch.float64)
    for ours, expected in zip(step(model, model, x), step(stock, stock, x), strict=True):
        assert_close(ours, expected, 1e-10)
    assert len(moves(lambda: model(x))) == 2 * 2


def test_a_new_size_is_not_recorded_again(device, monkeypatch):
    stock = Net(skips_an_attention).to(device).eval()
    model = mc.fuse(copy.deepcopy(stock))
    for size in (6, 8, 10):
        assert_alike(model, model, stock, (2, 8, size, size + 1), device, modes=[False])
    monkeypatch.delattr(Stretch, "_run_in_turn")
    assert_alike(model, model, stock, (2, 8, 14, 9), device, modes=[False])


@pytest.mark.parametrize(
    "body", [skips_an_attention, skips_a_group_norm, splits_a_part, grows_between_attentions]
)
def test_compiled_stretches_share_a_buffer(device, body, moves):
    stock = Net(body).to(device, torch.float64).eval()
    run = torch.compile(stock, backend=Capture(lower=True))
    assert_alike(run, stock, stock, (2, 8, 6, 6), device, 1e-10, True, [False])
    x = randn((2, 8, 6, 6), device, torch.float64, channels_last=True)
    with torch.no_grad():
        assert body is grows_between_attentions or moves(lambda: run(x)) == []


def mixes_dtypes(self, h, x):
    """Under autocast, a sum with the input is float32."""
    narrow = self.a(h)
    wide = self.b(narrow) + x
    return self.three(torch.cat([narrow, wide, self.attend(wide)], 1)) + wide


@pytest.mark.parametrize("body", [mixes_dtypes, skips_a_group_norm, widens_the_first_part])
@torch.no_grad()
def test_compiled_parts_keep_their_dtypes_and_widths(device, body):
    stock, x = Net(body).to(device).eval(), randn((2, 8, 6, 6), device)
    exact = in_float64(stock)(in_float64(x))
    with torch.autocast(device, torch.bfloat16):
        for run in (torch.compile(stock, backend=Capture(lower=True)), mc.fuse(copy.deepcopy(stock))):
            for _ in range(2):
                y = run(x)
                assert y.dtype is stock(x).dtype
                assert_close(y, exact, 2e-2)


def compiled(body, device, **options):
    stock = Net(body).to(device, torch.float64)
    model = copy.deepcopy(stock)
    return torch.compile(model, backend=declared_backend(), fullgraph=True, **options), model, stock


@pytest.fixture
def graphs(monkeypatch):
    """The operators of the graphs that Inductor goes on to lower."""
    found, make_direct = [], direct.make_direct

    def watched(graph):
        make_direct(graph)
        found.append(operator_counts(graph))

    monkeypatch.setattr(direct, "make_direct", watched)
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield found


@pytest.mark.parametrize(
    "body", [skips_an_attention, *(pytest.param(each, marks=pytest.mark.slow) for each in IN_PLACE[1:-1])]
)
def test_compiled_training_copies_no_part(device, body, graphs, moves):
    run, model, stock = compiled(body, device)
    assert_alike(run, model, stock, (2, 8, 6, 6), device, 1e-10, modes=[True])
    assert len(graphs) == 2 and not {"aten.cat", "miconv._cat"} & graphs[0].keys()
    assert graphs[0]["aten.copy_"] == 9 * (body is grows_under_norms)  # the norms' buffers
    x = randn((2, 8, 6, 6), device, torch.float64).requires_grad_()
    assert moves(lambda: run(x)) == []


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("body", [*IN_PLACE, *OTHERS, *TRAPS])
def test_compiled_results_and_gradients(device, body, dynamic):
    run, model, stock = compiled(body, device, dynamic=dynamic)
    for shape in ((2, 8, 6, 10), (3, 8, 12, 4))[: 1 + dynamic]:
        assert_alike(run, model, stock, shape, device, 1e-10, channels_last=dynamic)
