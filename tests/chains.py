"""Unfused float64 definitions of the fused ops, and what the fusion tests share."""

import copy

import torch
from reference import BOUNDS, assert_close, in_float64, relative_error
from torch import nn
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile

from torch_miconv.chain.autograd import run_chain
from torch_miconv.chain.ops import module_reader


def power(x, a, b, g):
    base = a + b * x
    return torch.where(base > 1e-6, base.clamp(min=1e-6) ** g, 0.0)


# Each mode's parameters, and its formula with them.
ACTIVATIONS = {
    "identity": ({}, lambda x: x),
    "logistic": ({}, torch.sigmoid),
    "tanh": ({"alpha": 0.7, "beta": 1.5}, lambda x: 1.5 * torch.tanh(0.7 * x)),
    "relu": ({}, torch.relu),
    "softrelu": ({}, lambda x: torch.logaddexp(x, torch.zeros_like(x))),
    "abs": ({}, torch.abs),
    "power": ({"alpha": 1.0, "beta": 0.5, "gamma": 2.5}, lambda x: power(x, 1.0, 0.5, 2.5)),
    "clipped_relu": ({"alpha": 1.3}, lambda x: F.hardtanh(x, 0.0, 1.3)),
    "leaky_relu": ({"alpha": 0.2}, lambda x: F.leaky_relu(x, 0.2)),
    "elu": ({"alpha": 0.8}, lambda x: F.elu(x, 0.8)),
    "clamp": ({"alpha": -0.3, "beta": 1.1}, lambda x: x.clamp(-0.3, 1.1)),
    "silu": ({}, F.silu),
    "gelu": ({}, F.gelu),
    "gelu_tanh": ({}, lambda x: F.gelu(x, approximate="tanh")),
    "hardswish": ({}, lambda x: x * F.relu6(x + 3) / 6),
    "hardsigmoid": ({}, lambda x: F.relu6(x + 3) / 6),
    "mish": ({}, F.mish),
    "snake": ({"alpha": 1.7, "beta": 0.6}, lambda x: x + 0.6 * torch.sin(1.7 * x) ** 2),
}


def randn(shape, device, dtype=torch.float32, channels_last=False):
    x = torch.randn(shape, device=device, dtype=torch.float64).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def batch_norm(channels, axes=2, **settings):
    """A norm whose every tensor matters."""
    norm = (nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[axes](channels, **settings)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


class Unfused(nn.Module):
    """What FusedConv stands for, on copies of its modules."""

    def __init__(self, conv, norm, activation, add_after=False):
        super().__init__()
        self.conv, self.norm = copy.deepcopy(conv), copy.deepcopy(norm)
        self.activation, self.add_after = activation, add_after

    def forward(self, x, residual=None):
        for module in (self.conv, self.norm):
            x = x if module is None else module(x)
        if residual is None:
            return self.activation(x)
        return self.activation(x) + residual if self.add_after else self.activation(x + residual)


def norm_block(x, norm, mode, residual=None, add_after=False):
    """A block with no convolution."""
    activation = ("Activation", {"mode": mode, **ACTIVATIONS[mode][0]})
    add = [] if residual is None else [("Add", {"residual": residual})]
    return run_chain(
        x, [module_reader(norm)(norm, x)[1], *([activation, *add] if add_after else [*add, activation])]
    )


def step(block, inputs, dy=None):
    """Everything that one forward and backward produce, by name."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = block(*inputs)
    dy = torch.randn_like(y) if dy is None else dy
    y.backward(dy.to(y.dtype))
    results = {"y": y.detach(), **{f"input {i}": x.grad for i, x in enumerate(inputs)}}
    results |= {name: p.grad for name, p in block.named_parameters() if p.requires_grad}
    return results | dict(block.named_buffers()), dy


def assert_same_step(fused, unfused, *inputs):
    """Within one convolution's bound or twice stock's own error, whichever is larger."""
    exact_block = in_float64(unfused)
    ours, dy = step(fused, inputs)
    exact, _ = step(exact_block, map(in_float64, inputs), dy)
    dtype = ours["y"].dtype
    stock = step(unfused, inputs, dy)[0] if dtype.itemsize == 2 else exact
    assert ours.keys() == exact.keys()
    for name, result in ours.items():
        if not result.is_floating_point():
            assert torch.equal(result, exact[name]), name
        elif exact[name].norm() < 1e-9:  # a bias before a training norm
            assert not result.any(), name
        else:
            assert_close(
                result, exact[name], max(BOUNDS[dtype], 2 * relative_error(stock[name], exact[name])), name
            )
    return ours


def profiled(function):
    """The names of the launches and of the ATen operators that a call makes."""
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        function()
    names = [event.name for event in trace.events()]
    launches = [name.removeprefix("miconv::") for name in names if name.startswith("miconv::")]
    return launches, {name.removeprefix("aten::") for name in names if name.startswith("aten::")}
