"""Forwards made at random of present-day ops, views, joins and escapes. Each must do what stock does."""

import copy
import random

import pytest
import torch
from graphs import Capture
from networks import assert_same_state, flattened, lively
from reference import assert_close
from torch import nn

import torch_miconv as mc
from torch_miconv.support.torch_state import hint

# {a} and {b} are tensors [N, 8, 6, 6] that exist. {conv} and the like are the model's layers.
EXPRESSIONS = [
    "{conv}({a})", "{conv}({a})", "{act}({conv}({a}))", "{conv}({act}({a})) + {a}",
    "{b} + {act}({conv}({a}))", "{norm}({a})", "{act}({norm}({conv}({a})))",
    "{norm}({conv}({a}) + {vector})", "{norm}({a} + {b})", "{act}({norm}({a}) * {vector} + {vector2})",
    "{conv}({a}) * {vector} + {number}", "{act}({a})", "({conv}({a}) + {b}) / {number}",
    "{conv}({a}) * {number} + {b}", "{vector} * {a}", "{vector} + {a} - {number}",
    "({a} + {vector}) * {number} + {vector2}", "{a} * {b}", "{a} + {b} + {a}", "{a} / (2 + {vector} ** 2)",
    "{a} + {channel} * torch.sin({channel2} * {a}) ** 2", "F.normalize({a}, dim=1) * {number} * {vector}",
    "self.across({a}.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)",
    "F.layer_norm({a}.transpose(1, 2), (6,)).transpose(1, 2)",
    "{conv}({a}.mean((2, 3), keepdim=True)).sigmoid() * {a}", "{a} + F.adaptive_avg_pool2d({b}, 1)",
    "self.wide(torch.cat([{a}, {conv}({b})], 1))",
    "self.wide(torch.cat([{conv}({a}), {act}({norm}({b}))], 1))",
    "self.wide(torch.cat([{a}, {a}], 1)) + self.wider(torch.cat([{a}, {a}, {conv}({b})], 1))",
    "self.wider(torch.cat([torch.cat([{a}, {b}], 1), self.wide(torch.cat([{a}, {b}], 1))], 1))",
    "self.wide(torch.cat([*{conv}({a}).chunk(2, 1), {b}], 1))", "torch.cat({a}.split([3, 5], 1)[::-1], 1)",
    "torch.cat([{a}.chunk(2, 1)[0], self.narrow({a}.chunk(2, 1)[0])], 1)",
    "torch.cat([{a}[:, :, 2:], {b}[:, :, :2]], 2)", "torch.cat([{a}, {b}], 1)[:, 4:12]",
    "F.avg_pool2d({conv}(F.interpolate({a}, scale_factor=2)), 2)",
    "F.max_pool2d(F.interpolate({a}, scale_factor=2.0, mode='bilinear'), 2)",
    "{conv}(F.pad({a}, (2, 0, 0, 1)))[..., 1:, 2:]", "F.pad({a}, (1, 0, 1, 0), 'reflect')[..., :6, :6]",
    "{a}.contiguous()", "{a}.clone()", "{a}.to({b}.dtype)",
    "{a}.contiguous().view(-1, 8, 36).view(-1, 8, 6, 6)", "{a}.mT", "{a} * {b}.shape[1]",
    "{a} + {b}.stride(1)",
    "{conv}({a}) + {a} + {b}", "({b} + ({conv}({a}) + {a})) / {number}", "{act}({conv}({a}) + {a} + {b})",
    "({conv}({a}) + {b}).relu() + {a}", "{act}({norm}({a})) + {a} + {b}",
    "{conv}({act}({a})) + {conv}({act}({a}))",
    "self.wider(torch.cat([p := {conv}({a}), p := F.max_pool2d(p, 5, 1, 2), F.max_pool2d(p, 3, 1, 1)], 1))",
    "self.wide(torch.cat([F.interpolate({a}[..., ::2, 3:], scale_factor=2), {conv}({b})], 1))",
    "self.wider(torch.cat([{b}, (p := {conv}({a})), self.wide(torch.cat([{b}, p], 1))], 1))",
    "{conv}(torch.cat([{b}[:, :, -2:], {act}({conv}({a}))], 2))[:, :, 2:]", "{a}[:, :, -6:].clone()",
    "{b}.mT + {conv}({a})", "{b}.transpose(0, 1).contiguous().transpose(0, 1) + {conv}({a})",
    "{b}.flatten(2).mT.contiguous().mT.view(-1, 8, 6, 6) + {conv}({a})",
    "{act}({a}.view(1, -1, 8, 6, 6).permute(0, 2, 1, 3, 4)).permute(0, 2, 1, 3, 4).reshape(-1, 8, 6, 6)",
    "self.video({a}.reshape(1, -1, 8, 6, 6).permute(0, 2, 1, 3, 4)).permute(0, 2, 1, 3, 4).flatten(0, 1)",
    "{a}.unflatten(0, (-1, 1)).permute(0, 2, 1, 3, 4).clone()[:, :, 0]",
    "{conv}(torch.sin({a}).clamp(-0.5, max=0.7))", "(-{a}) ** 2", "{act}({conv}({a}) * {conv}({b}) + {a})",
    "{a} * {conv}({b})[:, :1].sigmoid()", "{conv}({a}) / ({conv}({b}).abs() + 1)",
    "{conv}(torch.cat([{a}[:, :, :1].repeat(1, 1, 2, 1), {a}], 2))[:, :, 2:]",
    "{conv}(F.pad({a}, (2, 1, 0, 3), 'reflect'))[..., 3:, 1:7]",
    "{conv}(F.pad({a}, (0, 1, 2, 1), 'replicate'))[..., 1:7, 1:]",
    "{act}({a} * torch.rsqrt({a}.pow(2).mean(1, keepdim=True) + 1e-3))",
    "((p := {a}.movedim(1, -1)) / (0.1 + (p**2).mean(-1, True)).sqrt() * self.across[0].weight)"
    ".movedim(-1, 1)",
    "F.conv2d({a}, {conv}.weight * self.channel.view(-1, 1, 1, 1), padding='same', groups={conv}.groups)",
]  # fmt: skip
IN_PLACE = [
    "{a} += {conv}({b}); {new} = {a}",
    "{a} *= {vector}; {new} = {b}",
    "{a} /= {number}; {new} = {conv}({a})",
    "{new} = {conv}({a}); {new} *= {number}; {new} += {vector}",
    "{new} = F.silu({a}, inplace=True)",
    "half = {a}.chunk(2, 1)[0]; {a}.mul_(0.5); {new} = torch.cat([self.narrow(half), half], 1)",
    "{a}[:, :4].mul_(2); {new} = {norm}({a})",
    "both = torch.cat([{a}, {b}], 1); {a}.add_(1); {new} = self.wide(both)",
    "one = torch.cat([{a}, (p := {conv}({b}))], 1); {a}.add_(1); "
    "{new} = self.wider(torch.cat([{a}, p, self.wide(one)], 1))",
    "{new} = {conv}({a}) + {a}; {new} += {conv}({b}) + {b}",
    "p, q = {a}.chunk(2, 1); {new} = torch.cat([q, self.narrow(p)], 1)",
    "p, q = torch.split({conv}({a}), [4, 4], dim=1); {new} = self.wide(torch.cat([p, q, p * q, q], 1))",
    "kept = {a}.contiguous(); {a}.tanh_(); {new} = {conv}(kept)",
]
VECTORS = ["self.channel", "self.channel[None]", "code[:, :, None, None]", "self.single"]


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(
            [nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, 1, 1, groups=8)]
        )
        self.norms = nn.ModuleList([nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True), nn.BatchNorm2d(8)])
        self.acts = nn.ModuleList([nn.ELU(0.7), nn.SiLU(), nn.Tanh()])
        self.narrow, self.wide, self.wider = (
            nn.Conv2d(4, 4, 1),
            nn.Conv2d(16, 8, 3, padding=1),
            nn.Conv2d(24, 8, 1),
        )
        self.video = nn.Conv3d(8, 8, 3, padding=1, groups=2)
        self.across = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU())
        self.channel, self.single = nn.Parameter(torch.rand(8, 1, 1) + 0.5), nn.Parameter(torch.tensor(0.8))


def generate(chance):
    statements = ["{new} = " + each for each in EXPRESSIONS] + IN_PLACE * (chance.random() < 0.4)
    lines = ["def forward(self, t0, code):", "  t1 = self.convs[0](t0)"]
    for count in range(2, chance.randint(4, 9)):
        names = {
            "a": f"t{chance.randrange(max(count - 2, 1), count)}",
            "b": f"t{chance.randrange(count)}",
            "new": f"t{count}",
            "number": chance.choice([0.5, -2, 3]),
            **{name: chance.choice(VECTORS) for name in ("vector", "vector2")},
            **{name: chance.choice(VECTORS[:2]) for name in ("channel", "channel2")},
            **{kind: f"self.{kind}s[{chance.randrange(3)}]" for kind in ("conv", "norm", "act")},
        }
        lines.append("  " + chance.choice(statements).format(**names))
    escaping = f"t{chance.randrange(count + 1)}" if chance.random() < 0.4 else "t0"
    return "\n".join([*lines, f"  return self.convs[1](t{count}), {escaping}"])


def outcome(model, inputs, backward):
    leaves = [each.detach().requires_grad_(backward) for each in inputs]
    results = model(*(each.clone() for each in leaves))
    if backward:
        sum(each.sin().sum() for each in results).backward()
    return results, [each.grad for each in leaves if each.grad is not None]


def with_traced_strides(module, _):
    """Stock's operators, and the strides that Inductor would keep, which are not always eager's."""
    strides = [
        [*map(hint, node.meta["example_value"].stride())] for node in module.graph.output_node().args[0]
    ]
    return lambda *given: [
        y.new_empty_strided(y.shape, each).copy_(y) for y, each in zip(module(*given), strides, strict=True)
    ]


def check(seed, device, dtype, bound, compiles=False):
    chance, scope = random.Random(seed), {"torch": torch, "F": nn.functional}
    exec(source := generate(chance), scope)
    stock = lively(type("Model", (Base,), {"forward": scope["forward"]})()).to(device, dtype)
    samples, layout = (
        chance.choice([1, 3]),
        chance.choice([torch.contiguous_format] * 2 + [torch.channels_last]),
    )
    model = mc.fuse(copy.deepcopy(stock), freeze=chance.random() < 0.5)
    if compiles:
        torch.compiler.reset()
        (model := copy.deepcopy(stock)).compile(backend=Capture(lower=True), dynamic=seed % 3 == 0)
        stock.compile(backend=with_traced_strides, dynamic=seed % 3 == 0)
    for training in (False, False, False, *[True] * 3 * (not compiles)):
        samples = max(samples, 2 * training)  # stock's instance norm has wrong gradients for one sample
        x, code = (torch.randn(samples, 8, *pixels, device=device, dtype=dtype) for pixels in ((6, 6), ()))
        inputs = x.contiguous(memory_format=layout), code
        with torch.set_grad_enabled(training):
            try:
                expected, slopes = outcome(stock.train(training), inputs, training)
            except RuntimeError:  # autograd refuses many edits in place, and we need not
                assert training, source
                break
            results, gradients = outcome(model.train(training), inputs, training)
        assert [each.stride()[1:] for each in results] == [each.stride()[1:] for each in expected], source
        assert_close(flattened([*results, *gradients]), flattened([*expected, *slopes]), bound, source)
        assert_same_state(model, stock, 10 * bound)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-9), (torch.float32, 3e-4)], ids=str)
@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(at, marks=pytest.mark.slow) for at in range(20, 400, 20))]
)
def test_a_generated_region_behaves_as_in_stock(device, first_seed, dtype, bound):
    for seed in range(first_seed, first_seed + 20):
        check(2 * seed + (dtype is torch.float32), device, dtype, bound)


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(at, marks=pytest.mark.slow) for at in range(2, 60, 2))]
)
def test_a_generated_region_infers_as_in_stock_through_the_backend(device, first_seed):
    for seed in range(first_seed, first_seed + 2):
        check(seed, device, torch.float64, 1e-9, compiles=True)
