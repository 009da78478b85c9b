"""What the compile backend does besides fusing chains: pooling, batching small jobs, and merging calls."""

import copy

import pytest
import torch
from chains import profiled, randn
from graphs import Capture, declared_backend, operator_counts
from networks import assert_same_state, is_fused, lively, train_step
from reference import assert_close
from test_fuse import Block
from torch import nn
from torchvision.models.resnet import BasicBlock

import torch_miconv as mc
from torch_miconv.native.launch_graph import Replay
from torch_miconv.rewrite.inductor import direct
from torch_miconv.rewrite.inductor.last_pass import LastPass
from torch_miconv.selection import dispatch

miconv = torch.ops.miconv


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class WithLastPass(Capture):
    def keep(self, module, inputs):
        LastPass()(module.graph)
        module.recompile()
        return super().keep(module, inputs)


def train_both(stock, capture, x, steps=1, model=None, **arguments):
    """Returns the compiled model."""
    model = model or copy.deepcopy(stock)
    run = torch.compile(model, backend=capture, fullgraph=True, **arguments)
    for _ in range(steps):
        y, expected = train_step(run, x.normal_()), train_step(stock, x)
        assert_close(y, expected, 1e-10)
        assert y.stride() == expected.stride()
        assert_same_state(model, stock, 1e-10)
    return run


def blocks(device, *others):
    model = lively(nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), BasicBlock(4, 4), BasicBlock(4, 4), *others))
    return model.to(device, torch.float64, memory_format=torch.channels_last)


def image(device, channels_last=True):
    return randn((2, 4, 7, 6), device, torch.float64, channels_last)


def test_the_last_pass_joins_gradients_and_merges_calls(device):
    stock, capture, x = blocks(device, nn.MaxPool2d(2)), WithLastPass(lower=True), image(device)
    run = train_both(stock, capture, x, steps=4)
    assert {name for name in capture.counts() if name.startswith("miconv")} == {"miconv._direct"}
    assert not operator_counts(capture.graphs[1])["aten.add"]
    assert is_fused(run, x)
    with mc.options(solvers=["torch"]):
        for _ in range(4):
            assert_close(run(x), stock(x), 1e-10)
        assert "convolution" in profiled(lambda: run(x))[1]


def test_a_large_backward_pass_frees_its_inputs_in_parts(device, monkeypatch):
    calls = []
    for small_bytes in (1 << 20, 0):
        monkeypatch.setattr(direct, "_SMALL_BYTES", small_bytes)
        train_both(blocks(device), capture := WithLastPass(lower=True), image(device), steps=4)
        calls.append([operator_counts(graph)["miconv._direct"] for graph in capture.graphs])
    (forward, backward), (large_forward, large_backward) = calls
    assert large_forward == forward and large_backward > backward


def test_strides_may_be_dynamic_where_sizes_are_not(device):
    stock = blocks(device)
    model, capture = copy.deepcopy(stock), WithLastPass(lower=True)
    for step in (1, 2, 3):
        x = randn((2 * step, 4, 7, 6), device, torch.float64, channels_last=True)[::step]
        train_both(stock, capture, x, 4, model)
    assert len(capture.graphs) == 4


def test_dynamic_shapes_get_merged_calls(device, monkeypatch):
    stock, replays = blocks(device), []
    run = torch.compile(model := copy.deepcopy(stock), backend=declared_backend(), dynamic=True)
    monkeypatch.setattr(Replay, "run", lambda *a, run=Replay.run: replays.append(1) or run(*a))
    for turn, shape in enumerate([(2, 4, 7, 6), (3, 4, 5, 9), (3, 4, 8, 8)] * 3):
        x = randn(shape, device, torch.float64, channels_last=True)
        replays.clear()
        assert_close(train_step(run, x), train_step(stock, x), 1e-10)
        assert_same_state(model, stock, 1e-10)
        assert turn < 6 or len(replays) == 2


@pytest.mark.parametrize("last_pass", [False, True])
def test_options_steer_a_compiled_backward_pass(device, last_pass):
    run = torch.compile(blocks(device), backend=(WithLastPass if last_pass else Capture)(lower=True))
    for solver in ("naive", "torch", "naive"):
        y = run(image(device)).sum()
        with mc.options(solvers=[solver, "naive"]), dispatch.watch() as selections:
            y.backward()
        assert {each.options.solvers for each in selections} == {(solver, "naive")}
    with dispatch.watch() as selections:
        run(image(device)).sum().backward()
    assert {each.options.solvers for each in selections} == {None}


def test_merged_calls_take_tensors_that_cannot_be_replayed(device):
    stock, capture = blocks(device), WithLastPass(lower=True)
    model = copy.deepcopy(stock)
    run = train_both(stock, capture, image(device), 4, model)
    for each in (model, stock):
        each[1].bn1.bias.data = torch.linspace(0, 1, 5, device=device, dtype=torch.float64)[1:]  # unaligned
    for x in (image(device) for _ in range(4)):
        assert_close(train_step(run, x), train_step(stock, x), 1e-10)
    assert_same_state(model, stock, 1e-10)


@pytest.mark.parametrize(
    ("pool", "channels_last", "dynamic", "ours"),
    [
        (nn.MaxPool2d(3, 2, 1), True, False, True),
        (nn.MaxPool2d(2, ceil_mode=True), False, False, True),
        (nn.MaxPool2d(3, 1), True, False, False),
        (nn.MaxPool2d(2), True, True, False),
    ],
)
def test_pooling_after_a_chain(device, pool, channels_last, dynamic, ours):
    stock = lively(nn.Sequential(Block().stem, pool, nn.Conv2d(4, 4, 1))).to(device, torch.float64)
    x, capture = image(device, channels_last), Capture(lower=True)
    run = train_both(stock, capture, x, dynamic=dynamic)
    with torch.no_grad():
        assert_close(run.eval()(x), stock.eval()(x), 1e-10)
    counts = capture.counts()
    assert (counts["miconv._max_pool"], counts["miconv._max_pool_backward"]) == (ours, ours)
    assert not [name for name in operator_counts(capture.graphs[-1]) if "pool" in name]  # in a stretch


def test_the_private_operators(device):
    x = image(device).requires_grad_()
    y, taps = miconv._max_pool(x.detach(), True, 3, 1, False)
    torch.library.opcheck(miconv._max_pool, (x, True, 3, 1, False))
    torch.library.opcheck(miconv._max_pool_backward, (y, taps, x.shape, 3, 1, False))
    torch.library.opcheck(miconv._cast, ([y, taps[0].contiguous()], torch.float32))
    with pytest.raises(RuntimeError, match="no pooling kernel takes"):
        miconv._max_pool(x, True, 5, 1, False)
    with pytest.raises(RuntimeError, match="the gradient and the taps should have"):
        miconv._max_pool_backward(y, taps[:1], x.shape, 3, 1, False)


def test_running_statistics_move_together(device):
    stock, capture = blocks(device), Capture(lower=True)
    stock[1].bn1.momentum = 0.5
    train_both(stock, capture, image(device), steps=2)
    counts = operator_counts(capture.graphs[0])
    assert (counts["aten._foreach_mul"], counts["aten._foreach_add"], counts["aten.add"]) == (2, 3, 0)


class Watching(nn.Module):
    """Reads a norm's buffers after it has run, through other tensors on the same memory or directly."""

    def __init__(self, aliased):
        super().__init__()
        self.block = lively(Block()).double()
        norm = self.block.norm
        self.seen = [b.view_as(b) if aliased else b for b in (norm.running_var, norm.num_batches_tracked)]

    def forward(self, x):
        return self.block(x) + self.seen[0].sum() + self.seen[1]


@pytest.mark.parametrize("aliased", [False, True])
def test_buffers_that_the_graph_reads_move_in_their_turn(aliased):
    stock, model = (torch.manual_seed(0) and Watching(aliased) for _ in range(2))
    train_both(stock, Capture(lower=True), image("cpu"), 2, model)


def test_under_inductor_a_step_makes_two_casts_and_two_native_calls(device, monkeypatch):
    stock, x = blocks(device, nn.MaxPool2d(2)).float(), image(device).float()
    model, fused = copy.deepcopy(stock), mc.fuse(stock)
    run = torch.compile(model, backend=declared_backend(), fullgraph=True)

    def step(each):
        with torch.autocast(device, torch.bfloat16):
            y = each(x)
        y.square().sum().backward()
        return y

    for _ in range(4):
        assert_close(step(run), step(fused), 1e-2)
    assert_same_state(model, fused, 2e-2)
    assert profiled(lambda: step(run))[0].count("_cast") == 2
    calls = []
    monkeypatch.setattr(Replay, "run", lambda *a, run=Replay.run: calls.append(1) or run(*a))
    step(run)
    assert len(calls) == 2
