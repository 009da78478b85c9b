"""Blocks of present-day networks by every route, against stock in float64."""

import copy

import pytest
import torch
from blocks import BLOCKS, build
from chains import profiled
from graphs import Capture, has_stock_layers, operator_counts
from reference import BOUNDS, DTYPES, assert_close, in_float64, relative_error

import torch_miconv as mc
from torch_miconv.selection.options import default_solvers


def step(block, inputs, call=None):
    """What a forward and a backward produce, by name.

    A parameter of one element gets twelve gradients, since one rounding error is often thrice another.
    """
    single = [name for name, p in block.named_parameters() if p.numel() == 1]
    draws = [_draw(block, inputs, call, frequency) for frequency in range(1, 13 if single else 2)]
    return draws[0] | {name: torch.stack([each[name] for each in draws]) for name in single}


def _draw(block, inputs, call, frequency):
    """The gradient is the same for each copy of a block."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = (block if call is None else call)(*inputs)
    wave = (torch.arange(y.numel(), device=y.device) * frequency).cos()
    y.backward(wave.view(y.shape).bfloat16().to(y.dtype))
    named = {"y": y.detach(), "x": inputs[0].grad, "code": inputs[1].grad}
    named |= {name: p.grad for name, p in block.named_parameters()} | dict(block.named_buffers())
    block.zero_grad()
    return {name: value.clone() for name, value in named.items() if value is not None}


def assert_like_stock(ours, stock, exact):
    """Within twice one convolution's bound or thrice stock's own error, and laid out as stock's."""
    assert ours.keys() == exact.keys()
    assert (ours["y"].dtype, ours["y"].stride()) == (stock["y"].dtype, stock["y"].stride())
    for name, value in ours.items():
        if not value.is_floating_point():
            assert torch.equal(value, exact[name]), name
        elif exact[name].norm() > 1e-9:  # or else a norm cancels it
            bound = max(2 * BOUNDS[ours["y"].dtype], 3 * relative_error(stock[name], exact[name]))
            assert_close(value, exact[name], bound, name)


def check_training(block, inputs, wrap=mc.fuse, steps=3):
    fused, exact = copy.deepcopy(block), in_float64(block)
    call = wrap(fused)
    for _ in range(steps):  # the second replays the forward, and the third the backward too
        wide = step(exact, [in_float64(x) for x in inputs])
        assert_like_stock(step(fused, inputs, call), step(block, inputs), wide)
    return call


@torch.no_grad()
def check_inference(block, inputs, wrap=mc.fuse, **settings):
    fused, exact = wrap(copy.deepcopy(block.eval()), **settings), in_float64(block)
    for turn in range(3):
        given = [x * (1 + turn) for x in inputs]
        results = fused(*given), block(*given), exact(*map(in_float64, given))
        assert_like_stock(*({"y": y} for y in results))
    return fused


@pytest.mark.parametrize(
    ("axes", "samples", "channels_last"), [(1, 3, False), (2, 1, False), (2, 2, True), (3, 2, False)]
)
@pytest.mark.parametrize("name", BLOCKS)
def test_fuse(device, name, axes, samples, channels_last):
    block, inputs = build(name, axes, device, samples=samples, channels_last=channels_last)
    trained = check_training(block, inputs)
    fused = check_inference(block, inputs, freeze=samples == 1)
    gone = set(block.gone) - {"copy_"}
    learning = [x.detach().requires_grad_() for x in inputs]
    assert not gone & profiled(lambda: trained(*learning))[1]
    with torch.no_grad():
        assert not set(block.gone) & profiled(lambda: fused(*inputs))[1]


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype is not torch.float32], ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_each_dtype(device, name, dtype):
    block, inputs = build(name, 2, device, dtype)
    check_training(block, inputs, steps=1)
    check_inference(block, inputs)


@pytest.mark.parametrize("name", BLOCKS)
def test_autocast(device, name):
    block, inputs = build(name, 2, device)
    with torch.autocast(device, torch.bfloat16):
        check_training(block, inputs, steps=1)
        check_inference(block, inputs, freeze=True)


@pytest.mark.parametrize("name", BLOCKS)
def test_second_derivatives(device, name):
    block, inputs = build(name, 2, device, torch.float64)

    def penalty(model):
        x = inputs[0].detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x, inputs[1]).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, *model.parameters()), materialize_grads=True)

    torch.testing.assert_close(penalty(mc.fuse(copy.deepcopy(block))), penalty(block), rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("name", BLOCKS)
def test_backend(device, name):
    block, inputs = build(name, 2, device)
    torch.compiler.reset()
    capture = Capture(lower=True)
    check_training(block, inputs, lambda model: torch.compile(model, backend=capture, fullgraph=True), 1)
    counts = operator_counts(*capture.graphs)
    assert not has_stock_layers(counts)
    assert not [name for name in counts if name.startswith("aten.") and name.endswith(("_norm", "sin"))]
    assert name != "rms" or "aten.rsqrt" not in counts


@pytest.mark.parametrize(
    ("axes", "autocasts", "dynamic"),
    [
        (1, False, False),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(2, True, True), (3, False, True)]),
    ],
)
@pytest.mark.parametrize(
    "name",
    [each if each in ("next", "snakes") else pytest.param(each, marks=pytest.mark.slow) for each in BLOCKS],
)
def test_the_backend_infers_with_the_launches_of_fuse(device, name, axes, autocasts, dynamic):
    # Only the backend's result is channels-last, and on AVX-512 that alone can make `planar` the faster.
    solvers = [each for each in default_solvers() if each != "planar"]
    block, inputs = build(name, axes, device)
    torch.compiler.reset()
    with mc.options(solvers=solvers), torch.autocast(device, torch.bfloat16, autocasts), torch.no_grad():
        runs = [
            check_inference(block, inputs, torch.compile, backend=Capture(lower=True), dynamic=dynamic),
            check_inference(block, inputs),
        ]
        compiled, fused = (
            [
                each
                for each in profiled(lambda run=run: run(*inputs))[0]
                if each not in ("allocate", "copy", "tap_sums", "stage_forward")
            ]
            for run in runs
        )
    assert autocasts or compiled == fused
