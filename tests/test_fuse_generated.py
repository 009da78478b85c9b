"""Forwards put together at random from what has fooled tracers. Fused, each must do what stock does."""

import copy
import functools
import random

import pytest
import torch
from networks import assert_same_state, flattened, lively, operators
from reference import assert_close
from torch import nn

import torch_miconv as mc
from torch_miconv.rewrite import capturing

# {a} and {b} are tensors that exist, and {new} is one to come. {conv} and the like are the model's layers.
PLAIN = [
    "{new} = {act}({norm}({conv}({a})))",
    "{new} = {norm}({conv}({a}))",
    "{new} = {conv}({a})",
    "{new} = {norm}({a})",
    "{new} = {act}({norm}({conv}({a})) + {b})",
    "{new} = {b} + {act}({conv}({a}))",
    "{new} = self.block({a})",
    "{new} = {a} + {b}",
    "{new} = {a}.mT",
    "{new} = {a}.contiguous(memory_format=torch.channels_last)",
    "{new} = {a} + self.offset",
    "{new} = {a} * self.gain",
    "{new} = {a} * {norm}.running_mean.clone().view(-1, 1, 1)",
    "{new} = {a} * self.doubled",
    "{new} = F.conv2d({a}, {conv}.weight, padding='same')",
    "parts.append({a}); {new} = parts[0] + parts[-1]",
    "parts += [{a}, {b}]; {new} = parts.pop()",
    "first, second = {a}.chunk(2, 1); {new} = torch.cat([second, first], 1)",
]
IN_PLACE = [
    "{a} += {b}; {new} = {a}",
    "{a} += {norm}({conv}({b})); {new} = {a}",
    "{new} = {conv}({a}); {new} += {b}; {new}.relu_()",
    "{new} = {conv}({a}); {a}.mul_(0.5); {new} = {new} + {b}",
    "{new} = F.relu({a}, inplace=True)",
    "{a}[:, 0] = 1; {new} = {b}",
    "{conv}.weight.data.mul_(0.9); {new} = {a}",
]
TRACEABLE_TESTS = ["self.training", "self.gain > 1", "self.absent is None", "{a} is None", "len(parts) > 1"]
RISKY = [
    "alias = parts; alias += {a}.chunk(1); {new} = parts[-1] * len(parts)",
    "{new} = {a} * self.cached",
    "{new} = {a} + self.seen",
    "{new} = self.maybe({a}); {new} = {b} if {new} is None else {new}",
    "{new} = or_else(self.maybe({a}), {b})",
]
RISKY_TESTS = [
    "{a}.device.type == 'cpu'", "{a}.device.type != 'cuda'", "{a}.device.index is None", "{a}.is_cuda",
    "{a}.device == {b}.device", "{a}.dtype == torch.float64", "{a}.dtype is torch.float64",
    "{a}.dtype.is_floating_point", "{a}.int().dtype.is_floating_point", "{a}.dtype.is_complex",
    "str({a}.device) == 'cpu'", "{a}.grad_fn is None", "{a} is {b}", "self.place is None",
    "{a}.shape[0] > 1", "{a}.is_contiguous()", "isinstance({a}, nn.Parameter)", "hasattr(self, 'late')",
]  # fmt: skip
HOOKS = [
    lambda model, module, args, y: y * 2,
    lambda model, module, args, y: setattr(model, "seen", y.detach().mean()),
    lambda model, module, args, y: setattr(model, "gain", 3 - model.gain),
    lambda model, module, args, y: setattr(model, "late", True),
    lambda model, module, args, y: setattr(model.norms[1], "eps", 1 - model.norms[1].eps),
    lambda model, module, args, y: setattr(model.convs[1], "bias", nn.Parameter(model.convs[1].bias + 1)),
]


def or_else(value, other):
    return other if value is None else value


class Maybe(nn.Module):
    def forward(self, x):
        return x if x.mean() > 0 else None


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)])
        self.norms = nn.ModuleList([nn.BatchNorm2d(4), nn.BatchNorm2d(4)])
        self.acts = nn.ModuleList([nn.ReLU(), nn.SiLU(inplace=True), nn.Identity()])
        self.block = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Tanh())
        self.maybe, self.offset = Maybe(), nn.Parameter(torch.randn(4, 1, 1))
        self.gain, self.absent, self.seen = 2, None, torch.zeros(())

    @property
    def doubled(self):
        return self.offset * 2

    @property
    def place(self):
        return self.offset.device.index

    @functools.cached_property
    def cached(self):
        return self.norms[0].running_var.sum().item()


def generate(chance):
    """The source of a forward, and whether the tracer has to take it."""
    risky, in_place = chance.random() < 0.5, chance.random() < 0.5
    statements = PLAIN + IN_PLACE * in_place + RISKY * risky
    lines = ["def forward(self, t0):", "  parts = [t0]", "  t1 = self.norms[0](self.convs[0](t0))"]
    for count in range(2, chance.randint(4, 8)):
        names = {
            "a": f"t{chance.randrange(max(count - 2, 0), count)}",
            "b": f"t{chance.randrange(count)}",
            "new": f"t{count}",
            **{
                kind: f"self.{kind}s[{chance.randrange(2 + (kind == 'act'))}]"
                for kind in ("conv", "norm", "act")
            },
        }
        first, second = (statement.format(**names) for statement in chance.sample(statements, 2))
        if chance.random() < 0.3:
            test = chance.choice(RISKY_TESTS if risky else TRACEABLE_TESTS).format(**names)
            lines += [f"  if {test}:", f"    {first}", "  else:", f"    {second}"]
        else:
            lines.append(f"  {first}")
    return "\n".join([*lines, f"  return t{count}, t{chance.randrange(count)}"]), not risky


def outcome(model, x, backward):
    given = x.clone()
    results = model(given)
    if backward:
        sum(each.square().sum() for each in results).backward()
    return [*results, given]


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("first_seed", range(0, 240, 30))
def test_a_generated_forward_behaves_as_in_stock(device, first_seed, dynamo, monkeypatch):
    if first_seed and not dynamo:  # which takes most of the time
        monkeypatch.setattr(capturing, "CAPTURES_PER_KIND", 0)
    fused = 0
    for seed in range(first_seed, first_seed + 30):
        chance, scope = (
            random.Random(seed),
            {"torch": torch, "nn": nn, "F": nn.functional, "or_else": or_else},
        )
        source, traceable = generate(chance)
        exec(source, scope)
        stock = lively(type("Model", (Base,), {"forward": scope["forward"]})()).to(device, torch.float64)
        model = mc.fuse(copy.deepcopy(stock), freeze=chance.random() < 0.5)
        if hooked := chance.random() < 0.4:
            hook, place = chance.choice(HOOKS), chance.choice(["convs.0", "norms.0", "acts.0", "block.1"])
            for each in (model, stock):
                each.get_submodule(place).register_forward_hook(functools.partial(hook, each))
        for training, grad in [(False, False)] * 4 + [(True, False)] + [(True, True), (False, True)] * 2:
            x = torch.randn(2, 4, 5, 5, device=device, dtype=torch.float64)
            with torch.set_grad_enabled(grad):
                try:
                    expected = outcome(stock.train(training), x, grad)
                except RuntimeError:  # autograd refuses many edits in place, and we need not
                    assert grad, source
                    break
                results = outcome(model.train(training), x, grad)
            assert [each.stride() for each in results] == [each.stride() for each in expected], source
            assert_close(flattened(results), flattened(expected), 1e-9, source)
            assert_same_state(model, stock, 1e-8)
        with torch.no_grad():
            is_traced = "aten::batch_norm" not in operators(model, x)
        assert is_traced or hooked or not traceable, source + mc.report(model)
        fused += is_traced
    assert fused >= 5
