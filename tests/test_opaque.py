"""Where no gradient is wanted, the compile backend runs the stretches of `fuse`."""

import copy
import gc
import weakref

import pytest
import torch
from chains import profiled, randn
from graphs import Capture, declared_backend, operator_counts
from networks import assert_same_state, train_step
from reference import assert_close
from test_joining import Model, repeats_a_part, unet
from torch import nn
from torch.nn import functional as F

from torch_miconv.rewrite.inductor import opaque


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def dense(self, h, x):
    parts = [h]
    for layer in (self.a, self.two, self.three):
        parts.append(F.leaky_relu(layer(torch.cat(parts, 1)), 0.2))
    return self.four(torch.cat(parts, 1)) * 0.2 + h


def interrupted(self, h, x):
    """A slice, a norm's moments and a part of a `cat` all outlast one of PyTorch's operators."""
    first, second = self.a(h).chunk(2, 1)
    seen = self.b(h)
    both = self.two(torch.cat([seen, h], 1))
    waves = both.view(len(x), -1).sin().view(both.shape) * seen
    return self.three(torch.cat([second, self.norm(both), first, waves], 1))


def gated(self, h, x):
    return self.a(h).tanh() * self.b(h).sigmoid()


def assert_infers_alike(run, stock, x, bound=1e-10):
    with torch.no_grad():
        for _ in range(3):
            y, expected = run(x.normal_()), stock(x)
            assert_close(y, expected, bound)
            assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())


def made(body, device, dtype=torch.float64):
    return Model(body).to(device, dtype).eval(), randn((2, 8, 6, 6), device, dtype)


@pytest.mark.parametrize("body", [dense, unet])
def test_a_cat_takes_no_copy(device, body):
    (stock, x), capture = made(body, device), Capture(lower=True)
    assert_infers_alike(run := torch.compile(stock, backend=capture), stock, x)
    assert capture.counts()["miconv._stretch"] == 1 and "aten.cat" not in capture.counts()
    with torch.no_grad():
        launches, called = profiled(lambda: run(x))
    assert "copy" not in launches and "cat" not in called


def test_a_product_of_images_is_left_to_the_compiler(device):
    (stock, x), capture = made(gated, device), Capture(lower=True)
    assert_infers_alike(torch.compile(stock, backend=capture), stock, x)
    assert capture.counts()["aten.mul"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_takes_results_that_were_slices_and_serves_each_size(device, dynamic):
    stock, _ = made(interrupted, device)
    run = torch.compile(stock, backend=declared_backend(), dynamic=dynamic, fullgraph=True)
    for turn, shape in enumerate(
        [(2, 8, 6, 7), (3, 8, 9, 5), (4, 8, 11, 12), (2, 8, 6, 7)][: 1 + 3 * dynamic]
    ):
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_infers_alike(run, stock, randn(shape, device, torch.float64))


def test_a_size_that_is_read_on_the_way_ends_no_stretch(device):
    def body(self, h, x):
        return self.a(h).relu() if h.shape[-1] > 2 and (h := self.b(h)).size(2) > 2 else h

    (stock, _), capture = made(body, device), Capture(lower=True)
    run = torch.compile(stock, backend=capture, dynamic=True)
    for shape in ((2, 8, 6, 7), (3, 8, 9, 5)):
        assert_infers_alike(run, stock, randn(shape, device, torch.float64))
    assert capture.counts()["miconv._stretch"] == 1


def test_a_frozen_part_of_a_training_step_is_a_stretch(device):
    def body(self, h, x):
        return self.two(torch.cat([self.a(h).relu(), F.max_pool2d(self.b(h), 3, 1, 1)], 1))

    (stock, x), capture = made(body, device), Capture(lower=True)
    for frozen in (stock.stem, stock.a):
        frozen.requires_grad_(False)
    run = torch.compile(model := copy.deepcopy(stock), backend=capture)
    for _ in range(2):
        results = run(x), stock(x)
        assert_close(*results, 1e-10)
        sum(each.square().sum() for each in results).backward()
        assert_same_state(model, stock, 1e-10)
    assert operator_counts(capture.graphs[0])["miconv._stretch"] == 1


def test_one_dimensional_layers_train_channels_last(device):
    stock = nn.Sequential(nn.Conv1d(4, 8, 3), nn.ELU(), nn.Conv1d(8, 8, 3), nn.ELU(), nn.Conv1d(8, 4, 3))
    stock, capture = stock.to(device, torch.float64), Capture(lower=True)
    run = torch.compile(model := copy.deepcopy(stock), backend=capture)
    y, expected = (
        train_step(each, randn((2, 4, 9), device, torch.float64).fill_(1).cumsum(2)) for each in (run, stock)
    )
    assert_close(y, expected, 1e-10)
    assert_same_state(model, stock, 1e-10)
    stages = capture.graphs[0].find_nodes(op="call_function", target=torch.ops.miconv.stage_forward.default)
    assert [node.meta["val"][0].stride(1) for node in stages] == [1, 1, 1] and y.is_contiguous()


def test_like_graphs_keep_their_own_stretches_for_as_long_as_they_live(device):
    gc.collect()
    before = set(opaque._STRETCHES)
    stocks = [made(body, device)[0] for body in (unet, repeats_a_part)]
    runs = [torch.compile(stock, backend=Capture(lower=True)) for stock in stocks]
    for run, stock in [*zip(runs, stocks, strict=True)] * 2:
        assert_infers_alike(run, stock, randn((2, 8, 6, 6), device, torch.float64))
        gc.collect()
    assert len(set(opaque._STRETCHES) - before) == 2


def test_no_reference_cycle_holds_a_first_calls_tensors(device):
    """CUDA graphs do not allow that."""
    stock, x = made(interrupted, device)
    run = torch.compile(stock, backend=Capture(lower=True), dynamic=True)
    with torch.no_grad():
        run(randn((3, 8, 9, 5), device, torch.float64))
        gc.collect()
        gc.disable()
        try:
            y = weakref.ref(run(x := randn((2, 8, 13, 7), device, torch.float64)))
            alive = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape[2:] == (13, 7)]
            assert y() is None and len(alive) == 1 and alive[0] is x
        finally:
            gc.enable()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("body", [dense, interrupted])
def test_reduce_overhead_replays_stretches_on_cuda(body):
    stock, x = made(body, "cuda", torch.float32)
    torch._dynamo.utils.counters.clear()
    run = torch.compile(stock, backend=declared_backend(), mode="reduce-overhead")
    for _ in range(2):
        assert_infers_alike(run, stock, x, 1e-4)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    with torch.no_grad():
        assert not profiled(lambda: run(x))[0]


@pytest.mark.slow
def test_inductors_cache_serves_a_graph_with_a_stretch(device, monkeypatch):
    counters = torch._dynamo.utils.counters
    for _ in range(2):
        torch.compiler.reset(), counters.clear()
        monkeypatch.setattr(opaque, "_STRETCHES", {})  # as in a new process
        stock, x = made(dense, device)
        assert_infers_alike(torch.compile(stock, backend=declared_backend()), stock, x)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
