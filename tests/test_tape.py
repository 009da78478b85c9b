"""From its second call on, a training model has one node of autograd for several layers."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
from networks import FAMILIES, assert_same_state, flattened, lively, operators, seeded, train_step
from reference import assert_close
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch_miconv as mc


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))
        self.norm, self.group = nn.BatchNorm2d(8), nn.GroupNorm(2, 8)

    def forward(self, x, code):
        h = F.silu(self.group(self.convs[0](x) + code[:, :, None, None]))
        h = torch.tanh(self.norm(self.convs[1](h)) + x)
        return F.silu(self.convs[2](self.convs[1](h).relu()) + h)  # one layer serves twice


def inputs_for(device, dtype=torch.float64):
    shapes = (3, 8, 6, 6), (3, 8)
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def nodes(y):
    seen, open_ = set(), [y.grad_fn]
    while open_:
        if (node := open_.pop()) and node not in seen:
            seen.add(node)
            open_ += [each for each, _ in node.next_functions]
    return [type(node).__name__ for node in seen]


def warm_pair(device, kind=Residual, training=True):
    stock = lively(kind()).to(device, torch.float64).train(training)
    model = mc.fuse(copy.deepcopy(stock))
    for _ in range(2):
        given = inputs_for(device)
        for each in (model, stock):
            each(*given).sum().backward()
            each.zero_grad()
    return model, stock


@pytest.mark.parametrize("family", ["resnet", "mobilenet_v2", "unet"])
@pytest.mark.parametrize("autocast", [False, True])
def test_later_steps_have_fewer_nodes_and_the_same_bits(device, family, autocast):
    model, x = mc.fuse(lively(FAMILIES[family]()).to(device)), torch.randn(4, 3, 32, 32, device=device)
    steps = []
    for _ in range(3):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = seeded(model, x)
        names = nodes(y)
        y.square().mean().backward()
        steps.append((names, flattened([y, *(p.grad for p in model.parameters())])))
        model.zero_grad()
    assert len(steps[1][0]) < len(steps[0][0]) and "_TapedBackward" in steps[1][0]
    assert all(torch.equal(values, steps[0][1]) for _, values in steps)


class Deep(nn.Sequential):
    def __init__(self):
        widths = [8, *range(3, 19)]
        super().__init__(
            *(each for c, k in itertools.pairwise(widths) for each in (nn.Conv2d(c, k, 3), nn.ReLU()))
        )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_casts_many_weights_in_one_launch():
    model, x = mc.fuse(Deep().cuda()), torch.randn(2, 8, 40, 40, device="cuda")

    def step():
        model.zero_grad()
        with torch.autocast("cuda", torch.float16):
            model(x).sum().backward()
        return flattened(p.grad for p in model.parameters())

    first = step()
    assert first.any() and all(torch.equal(step(), first) for _ in range(2))
    assert operators(step).count("miconv::cast") == 4  # 16 weights and the input, and then their gradients


def penalty(model, given):
    y = model(*given)
    slopes = torch.autograd.grad(y.sin().sum(), [*given, model.convs[1].weight], create_graph=True)
    return y, y.sum() + sum(each.square().sum() for each in slopes)


def twice(model, given):
    y = model(*given)
    y.cos().sum().backward(retain_graph=True)
    return y, y.square().sum()


def edited_inputs(model, given):
    """Stock keeps neither the code nor, in evaluation, the running statistics."""
    y = model(given[0], code := given[1].clone())
    code.mul_(2)
    return y, y.square().sum()


def batched(model, given):
    y = model(*given)
    directions = torch.arange(2 * y.numel(), device=y.device).cos().view(2, *y.shape).to(y.dtype)
    (rows,) = torch.autograd.grad(y, given[0], directions, is_grads_batched=True, retain_graph=True)
    return y, (y * rows.sum(0)).sum()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("use", [penalty, twice, edited_inputs, batched])
def test_a_tape_serves_what_autograd_offers(device, use, training):
    (model, stock), given = warm_pair(device, training=training), inputs_for(device)
    found = []
    for each in (model, stock):
        y, loss = use(each, leaves := [t.detach().requires_grad_() for t in given])
        assert ("_TapedBackward" in nodes(y)) == (each is model)
        loss.backward()
        found.append(flattened([y, *(t.grad for t in leaves)]))
    assert_close(*found, 1e-10)
    assert_same_state(model, stock, 1e-9)


def test_a_tape_follows_which_tensors_learn(device):
    (model, stock), given = warm_pair(device), inputs_for(device)
    for frozen in ("convs.0", "norm", "convs.1", "group"):
        given = [each.detach() for each in given]
        for each in (model, stock):
            each.get_submodule(frozen).requires_grad_(False)
            for _ in range(3):
                each.zero_grad()
                each(*given).square().sum().backward()
        assert_same_state(model, stock, 1e-9)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_what_its_first_run_saved(device, reentrant):
    stock = lively(Residual()).to(device, torch.float64)
    model = mc.fuse(copy.deepcopy(stock))
    for _ in range(3):
        given = inputs_for(device)
        for each in (model, stock):
            checkpoint(each, *given, use_reentrant=reentrant).square().sum().backward()
    assert_same_state(model, stock, 1e-9)


def test_among_many_sizes_only_one_that_returns_is_recorded(device):
    model, taped = mc.fuse(Residual().to(device)), []
    for size in (3, 3, 4, 5, 6, 5, 5, 4):
        y = model(torch.randn(2, 8, size, size, device=device), torch.randn(2, 8, device=device))
        taped.append("_TapedBackward" in nodes(y))
    assert taped == [False, True, False, False, False, False, True, True]


def test_an_edited_weight_is_noticed(device):
    model, _ = warm_pair(device)
    y = model(*inputs_for(device))
    model.convs[1].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


class Showing(Residual):
    def forward(self, x, code):
        inner = self.norm(self.convs[0](self.convs[2](x).relu())).relu()
        seen = self.norm.running_mean * 1
        return inner, seen, self.convs[2](self.convs[1](self.convs[1](inner).relu()).relu())


def test_inner_results_that_a_program_sees_stay_in_its_graph(device):
    stock = lively(Showing()).to(device, torch.float64)
    model = mc.fuse(copy.deepcopy(stock))
    for _ in range(3):
        given, found = inputs_for(device), []
        for each in (stock, model):
            inner, seen, y = each(*given)
            names, last = nodes(y), y.grad_fn.name()
            found.append(flattened([seen, *torch.autograd.grad(y.square().sum(), inner)]))
        assert_close(*found, 1e-10)
    assert names.count("_TapedBackward") == 2 and last == "_FusedBackward"


def test_a_tape_keeps_nothing_of_a_step(device):
    model, x = mc.fuse(FAMILIES["resnet"]().to(device)), None
    for _ in range(3):
        x = torch.randn(4, 3, 32, 32, device=device)
        y, kept = train_step(model, x), weakref.ref(x)
        del x
        assert kept() is None and y.grad_fn
    parameter = weakref.ref(model.layer1[0].conv1.weight)
    del model, y
    gc.collect()
    assert parameter() is None
