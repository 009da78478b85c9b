"""Forwards that a careless tracer gets wrong. Each must behave as it does in stock PyTorch."""

import copy
import random
import types

import pytest
import torch
from networks import assert_same_state, flattened, is_fused, lively, operators, seeded
from reference import assert_close
from torch import Tensor, nn
from torch.nn import functional as F

import torch_miconv as mc

SETTINGS = {"gain": 2.0}
OFFSET = 1.0


class Branching(nn.Module):
    """No tracer can look inside."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
        self.positive = None

    def forward(self, x):
        self.positive = bool(x.mean() > 0)
        return self.body(x) if self.positive else -self.body(x)


class Maybe(nn.Module):
    def forward(self, x):
        return x if x.mean() > 0 else None


class Popping(nn.Module):
    def forward(self, tensors):
        return tensors.pop() if tensors[0].mean() > 0 else tensors.pop(0)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.other = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.norm, self.skip, self.drop = nn.BatchNorm2d(4), nn.Identity(), nn.Dropout(0.5)
        self.branching, self.maybe, self.popping = Branching(), Maybe(), Popping()
        self.attention = nn.MultiheadAttention(4, 1)
        self.offset = nn.Parameter(torch.randn(4, 1, 1))
        self.cfg, self.log, self.calls = types.SimpleNamespace(k=2), [], 0

    def head(self, x):
        return self.norm(self.conv(x))

    def noise(self):
        return random.random()


def build(forward, device="cpu"):
    stock = lively(type("Model", (Base,), {"forward": forward})()).to(device, torch.float64)
    return mc.fuse(copy.deepcopy(stock)), stock


def assert_alike(model, stock, device="cpu"):
    for training, shift in ((True, 1), (True, -1), (False, 1)):
        x, results = torch.randn(2, 4, 5, 5, device=device, dtype=torch.float64) + shift, []
        for each in (model, stock):
            random.seed(2)
            given = x.clone()
            y = seeded(each.train(training), given)
            if y.requires_grad:
                y.square().sum().backward()
            results.append((y.requires_grad, y.dtype, y.stride(), flattened([y, given, *each.log])))
        assert results[0][:3] == results[1][:3]
        assert_close(results[0][3], results[1][3], 1e-10)
        assert_same_state(model, stock, 1e-10)
        assert model.calls == stock.calls


def added_in_place(self, x):
    y = self.head(x)
    y += x
    return y.relu_()


def added_into_the_input(self, x):
    x += self.head(x.clone())
    return F.relu(x)


def added_into_an_alias(self, x):
    shortcut = self.other(x)
    alias = shortcut.view(shortcut.shape)
    shortcut += self.head(x)
    return alias * 2


def multiplied_in_place(self, x):
    y = alias = self.head(x)
    y *= 2
    return F.relu(y) + alias


def activated_with_no_assignment(self, x):
    y = self.head(x)
    F.relu(y, True)
    return y


def second_user(self, x):
    y = self.conv(x)
    return F.relu(self.norm(y)) + y


def added_to_itself(self, x):
    y = self.head(x)
    return y + y


def norm_used_twice(self, x):
    a = self.head(x)
    b = F.avg_pool2d(self.norm(self.other(x)), 1)
    return a + b


def statistics_read_before_the_add(self, x):
    y = self.head(x)
    return y + x * self.norm.running_mean.clone().view(4, 1, 1)


def without_grad(self, x):
    with torch.no_grad():
        y = self.head(x)
    return F.relu(y)


def with_autocast(self, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        square = x.float() @ x.float()
    return F.relu(self.head(square.double()))


def asks_for_a_type(self, x):
    y = self.head(x)
    return F.relu(y) if isinstance(y, Tensor) and isinstance(x, Tensor) else y


def logs(self, x):
    y = self.head(x)
    self.log.append(y.detach())
    return F.relu(y)


def counts(self, x):
    self.calls += 1
    return F.relu(self.head(x)) * self.calls


def reads_what_a_child_wrote(self, x):
    y = self.branching(x)
    return F.relu(self.head(y)) if self.branching.positive else y


def gets_none_from_a_child(self, x):
    y = self.maybe(x)
    return F.relu(self.head(x)) if y is None else y * 2


def gets_none_from_attention(self, x):
    tokens = self.head(x).flatten(2).permute(2, 0, 1)
    y, weights = self.attention(tokens, tokens, tokens, need_weights=False)
    return y if weights is None else -y


def lends_a_list(self, x):
    tensors = [x, self.head(x)]
    self.popping(tensors)
    return tensors[-1] * len(tensors)


def branch_that_goes_unused(self, x):
    x = x * self.offset
    self.other(x)
    return self.head(x)


def branch_that_is_detached(self, x):
    x = x * self.offset
    return self.other(self.conv(x).detach()) + x


def size_added_in_place(self, x):
    start = end = x.shape[0]
    end += x.shape[0]
    return self.head(x)[:, start:end]


def catches(self, x):
    try:
        y = self.head(x).view(7, -1)
    except RuntimeError:
        y = x
    return y * 2


TRAPS = {
    **{each.__name__: each for each in (
        added_in_place, added_into_the_input, added_into_an_alias, multiplied_in_place,
        activated_with_no_assignment, second_user, added_to_itself, norm_used_twice,
        statistics_read_before_the_add, without_grad, with_autocast, asks_for_a_type, logs, counts,
        reads_what_a_child_wrote, gets_none_from_a_child, gets_none_from_attention,
        lends_a_list, catches, branch_that_goes_unused, branch_that_is_detached, size_added_in_place,
    )},
    "python_random": lambda self, x: F.relu(self.head(x)) * random.random(),
    "python_random_in_a_helper": lambda self, x: F.relu(self.head(x)) * self.noise(),
    "torch_random": lambda self, x: self.head(x) * torch.rand(1).item(),
    "branches_on_values": lambda self, x: F.relu(self.head(x)) if x.mean() > 0 else self.other(x),
    "dtype_in_a_set": lambda self, x: self.head(x) if x.dtype in {torch.float64} else x,
    "flag_by_identity": lambda self, x: self.head(x) if x.is_contiguous() is True else x,
    "broadcasting_add": lambda self, x: F.relu(self.head(x) + self.offset),
    "add_that_enlarges": lambda self, x: F.relu(self.head(x[:, :, :1]) + x),
    "add_of_a_number": lambda self, x: F.relu(self.head(x) + x.shape[0]),
    "add_with_alpha": lambda self, x: torch.add(self.head(x), x, alpha=2),
    "add_to_another_layout": lambda self, x: x.contiguous(memory_format=torch.channels_last) + self.head(x),
    "dropout": lambda self, x: F.relu(self.drop(self.skip(self.head(x)))),
    "no_batch_axis": lambda self, x: F.relu(self.conv(x[0]) + x[1]),
    "training_flag": lambda self, x: self.head(x) * (2 if self.training else 3),
}  # fmt: skip


@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_behaves_as_in_stock(device, name):
    assert_alike(*build(TRAPS[name], device), device)


@pytest.mark.parametrize(
    "mutate", [lambda z: z.mul_(0), lambda z: F.relu(z, True), lambda z: z[0].zero_(), nn.ReLU(True)]
)
def test_a_convolution_is_not_delayed_past_a_change_of_its_input(mutate):
    def forward(self, x):
        z = x * 1
        y = self.conv(z)
        mutate(z)
        return y + z

    model, stock = build(forward)
    x = torch.randn(2, 4, 5, 5).double()
    with torch.no_grad():
        assert_close(model(x), stock(x))
    assert "may change or read its tensors" in mc.report(model)


def test_settings_that_are_edited_later_count(monkeypatch):
    model, stock = build(lambda self, x: F.relu(self.head(x)) * self.cfg.k * SETTINGS["gain"] + OFFSET)
    for edit in (
        lambda m: None,
        lambda m: setattr(m.cfg, "k", 3),
        lambda m: monkeypatch.setitem(SETTINGS, "gain", 5.0),
        lambda m: monkeypatch.setitem(globals(), "OFFSET", -1.0),
        lambda m: setattr(m, "head", m.other),
    ):
        edit(model), edit(stock)
        assert_alike(model, stock)
        assert "aten::relu" not in operators(model, torch.randn(2, 4, 5, 5).double())
        stock.load_state_dict(model.state_dict())


def test_a_hook_may_write_what_forward_then_reads():
    def forward(self, x):
        self.head(x)
        return x if self.seen is None else self.seen

    model, stock = build(lambda self, x: self.head(x) if not hasattr(self, "seen") else forward(self, x))
    for each in (model, stock):
        each.seen = None
        each.conv.register_forward_hook(lambda conv, args, y, owner=each: setattr(owner, "seen", y))
    assert_alike(model, stock)


def test_a_hook_may_refill_a_dict_that_forward_holds(device):
    def forward(self, x):
        store = self.store
        self.other(x)
        return self.head(store["y"])

    stock = type("Model", (Base,), {"forward": forward})().to(device, torch.float64)
    stock.store = {"y": torch.ones(2, 4, 5, 5, device=device, dtype=torch.float64)}
    model = mc.fuse(copy.deepcopy(stock))
    for each in (model, stock):
        each.other.register_forward_hook(lambda conv, args, y, store=each.store: store.update(y=y))
    assert_alike(model, stock, device)


def test_tracing_has_no_side_effects():
    random.seed(0)
    states = random.getstate(), torch.get_rng_state()
    for name in ("logs", "counts", "python_random", "torch_random"):
        model = type("Model", (Base,), {"forward": TRAPS[name]})()
        torch.set_rng_state(states[1])
        mc.report(mc.fuse(model))
        assert (model.log, model.calls, model.norm.num_batches_tracked) == ([], 0, 0)
        assert random.getstate() == states[0] and torch.equal(torch.get_rng_state(), states[1])


def test_chains_on_both_sides_of_control_flow_are_fused(device):
    def forward(self, x):
        return F.silu(self.other(self.branching(F.relu(self.head(x)) - 0.4)))

    model, stock = build(forward, device)
    assert_alike(model, stock, device)
    x = torch.randn(2, 4, 5, 5, device=device).double()
    assert is_fused(model, x)
    assert not {"aten::relu", "aten::silu"} & set(operators(model, x))


def test_an_add_in_place_keeps_the_dtype_that_autocast_gave(device):
    model, stock = (each.float() for each in build(added_in_place, device))
    x = torch.randn(2, 4, 5, 5, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert model(x).dtype == stock(x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("without_grad", "has a `with` or `try` statement"),
        ("python_random_in_a_helper", "calls Random.random"),
        ("logs", "changes a list or dict"),
        ("branches_on_values", "backend='miconv'"),
        ("second_user", "its result has a second user"),
    ],
)
def test_the_report_gives_the_reason(name, reason):
    assert reason in mc.report(build(TRAPS[name])[0])
