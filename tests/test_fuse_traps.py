"""Forwards that a careless tracer gets wrong. Each must behave as it does in stock PyTorch."""

import copy
import enum
import functools
import itertools
import pickle
import random
import types

import pytest
import torch
from networks import assert_same_state, flattened, is_fused, lively, operators, seeded
from reference import assert_close
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import prune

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


class Style(enum.Enum):
    NOISY = 1

    def gain(self):
        return random.random()


class Lookup:
    def __getattr__(self, name):
        if name != "gain":
            raise AttributeError(name)
        return random.random()


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.other = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.norm, self.skip, self.drop = nn.BatchNorm2d(4), nn.Identity(), nn.Dropout(0.5)
        self.branching, self.maybe, self.popping = Branching(), Maybe(), Popping()
        self.attention = nn.MultiheadAttention(4, 1)
        self.offset = nn.Parameter(torch.randn(4, 1, 1))
        self.cfg, self.log, self.calls = types.SimpleNamespace(k=2, sizes=(2,)), [], 0
        self.style, self.lookup = Style.NOISY, Lookup()

    @property
    def on_cpu(self):
        return self.conv.weight.is_cpu

    @property
    def index(self):
        return self.conv.weight.device.index

    @functools.cached_property
    def gain(self):
        return self.norm.running_mean.abs().max().item()

    def head(self, x):
        return self.norm(self.conv(x))

    def noise(self):
        return random.random()


def build(forward, device="cpu"):
    stock = lively(type("Model", (Base,), {"forward": forward})()).to(device, torch.float64)
    stock.seen_mean = stock.norm.running_mean
    return mc.fuse(copy.deepcopy(stock)), stock


def runs_fused(model, x):
    """Whether no norm is PyTorch's. That of `head` is, unless the model's own forward was traced."""
    ran = operators(model, x.clone())
    return "aten::batch_norm" not in ran and any(name.startswith("miconv::") for name in ran)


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


def extends_a_list(self, x):
    parts = alias = [x]
    parts += self.head(x).chunk(2, 1)
    return torch.cat(alias, 1)


def repeats_a_list(self, x):
    parts = alias = [self.head(x)]
    parts *= x.shape[0]
    return torch.cat(alias, 1)


def gets_none_from_a_function(self, x):
    t = self.head(x).flatten(2).permute(2, 0, 1)
    w, out = self.attention.in_proj_weight, self.attention.out_proj.weight
    y, weights = F.multi_head_attention_forward(
        t, t, t, 4, 1, w, None, None, None, False, 0.0, out, None, need_weights=False
    )
    return y if weights is None else y + t


def _or_else(value, other):
    return other if value is None else value


def _present(values):
    return (value for value in values if value is not None)


def seeks_none_in_a_generator(self, x):
    values = []
    present = _present(values)
    values += [self.head(x), x.device.index]
    return sum(present)


def seeks_none_on_either_side(self, x):
    return self.head(x) * (2 if (x.device.index if self.cfg.k else self.cfg) is None else 3)


def seeks_none_in_an_argument(self, x, mask=None):
    y, _ = self.head(x).max(1)
    return y if mask is None else y * mask


def seeks_none_in_a_tensor(self, x):
    first, second = self.head(x).chunk(2, 1)
    return first if second is None else first * second


def formats_a_dtype(self, x):
    torch._assert(x.dim() == 4, f"got {x.shape}")
    return self.head(x) * (2 if f"{x.dtype}" == "torch.float64" else 3)


def reads_a_view_of_the_statistics(self, x):
    mean = self.norm.running_mean.view(4, 1, 1)
    y = self.head(x)
    return y + x * mean.clone()


def edits_the_skip_afterwards(self, x):
    skip = x * 2
    skip += F.silu(self.head(x) + skip)
    return skip


def adds_a_thousand_times(self, x):
    total = x * 0
    for _ in range(1000):
        total += x
    total += self.head(x)
    return total


def named(*functions):
    return {function.__name__: function for function in functions}


FUSED = {
    **named(
        added_in_place, added_into_the_input, added_into_an_alias, multiplied_in_place,
        activated_with_no_assignment, second_user, added_to_itself, norm_used_twice,
        statistics_read_before_the_add, branch_that_goes_unused, branch_that_is_detached, size_added_in_place,
        seeks_none_in_an_argument, seeks_none_in_a_tensor, reads_a_view_of_the_statistics,
        edits_the_skip_afterwards, adds_a_thousand_times,
    ),
    "torch_random": lambda self, x: self.head(x) * torch.rand(1).item(),
    "broadcasting_add": lambda self, x: F.relu(self.head(x) + self.offset),
    "add_that_enlarges": lambda self, x: F.relu(self.head(x[:, :, :1]) + x),
    "add_of_a_number": lambda self, x: F.relu(self.head(x) + x.shape[0]),
    "add_with_alpha": lambda self, x: torch.add(self.head(x), x, alpha=2),
    "add_to_another_layout": lambda self, x: x.contiguous(memory_format=torch.channels_last) + self.head(x),
    "add_to_a_transposed_tensor": lambda self, x: F.silu(x.mT + self.head(x)),
    "add_to_a_plane": lambda self, x: x[:1, :1] + self.head(x.contiguous(memory_format=torch.channels_last)),
    "add_to_an_expanded_tensor": lambda self, x: x.mT[:, :1].expand_as(x) + self.head(x),
    "dropout": lambda self, x: F.relu(self.drop(self.skip(self.head(x)))),
    "no_batch_axis": lambda self, x: F.relu(self.conv(x[0]) + self.head(x)[1]),
    "training_flag": lambda self, x: self.head(x) * (2 if self.training else 3),
    "statistics_by_another_name": lambda self, x: self.head(x) + x * self.seen_mean.clone()[:, None, None],
    "cached_property": lambda self, x: self.head(x) / self.gain,
}  # fmt: skip
CAPTURED = {
    **named(
        without_grad, with_autocast, asks_for_a_type, gets_none_from_attention, extends_a_list,
        repeats_a_list, gets_none_from_a_function, seeks_none_in_a_generator, seeks_none_on_either_side,
        formats_a_dtype,
    ),
    "dtype_in_a_set": lambda self, x: self.head(x) if x.dtype in {torch.float64} else x,
    "flag_by_identity": lambda self, x: self.head(x) if x.is_contiguous() is True else x,
    "type_of_the_device": lambda self, x: self.head(x) * (2 if x.device.type in ("cpu", "cuda") else 3),
    "index_of_the_device": lambda self, x: self.head(x) * (2 if x.device.index is None else 3),
    "flag_of_the_dtype": lambda self, x: self.head(x) * (2 if x.long().dtype.is_floating_point else 3),
    "flag_of_the_dtype_by_identity": lambda self, x: self.head(x) * (2 if x.dtype.is_signed is True else 3),
    "flag_of_a_property": lambda self, x: self.head(x) * (2 if self.on_cpu is True else 3),
    "none_from_a_property": lambda self, x: self.head(x) * (2 if self.index is None else 3),
    "none_in_a_helper": lambda self, x: self.head(x) * _or_else(x.device.index, 2),
    "name_of_the_class": lambda self, x: self.head(x) * (2 if x.__class__.__name__ == "Tensor" else 3),
}  # fmt: skip
REFUSED = {
    **named(logs, counts, reads_what_a_child_wrote, gets_none_from_a_child, lends_a_list, catches),
    "python_random": lambda self, x: F.relu(self.head(x)) * random.random(),
    "python_random_in_a_helper": lambda self, x: F.relu(self.head(x)) * self.noise(),
    "python_random_in_an_enum": lambda self, x: self.head(x) * self.style.gain(),
    "python_random_in_getattr": lambda self, x: self.head(x) * self.lookup.gain,
    "branches_on_values": lambda self, x: F.relu(self.head(x)) if x.mean() > 0 else self.other(x),
}
TRAPS = FUSED | CAPTURED | REFUSED
if torch.__version__ < "2.14":  # whose Dynamo cannot repeat a list in place
    REFUSED["repeats_a_list"] = CAPTURED.pop("repeats_a_list")


@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_behaves_as_in_stock(device, name):
    model, stock = build(TRAPS[name], device)
    assert_alike(model, stock, device)
    x = torch.rand(2, 4, 5, 5, device=device).double()
    model(x.clone())  # a forward that never settles is given up after its second capture
    assert runs_fused(model, -x if name == "gets_none_from_a_child" else x) == (name not in REFUSED)


@torch.no_grad()
def test_a_norms_vectors_may_have_any_shape(device):
    """PyTorch only counts their elements."""

    def forward(self, x):
        return F.batch_norm(
            self.conv(x), self.norm.running_mean, self.norm.running_var, self.offset[..., None]
        )

    (model, stock), x = build(forward, device), torch.randn(2, 4, 5, 5, device=device).double()
    stock.offset.data = stock.offset.data.flatten()
    expected = F.batch_norm(stock.conv(x), stock.norm.running_mean, stock.norm.running_var, stock.offset)
    assert_close(model(x), expected, 1e-10)
    assert runs_fused(model, x)


def test_a_list_that_was_given_comes_back_itself():
    def forward(self, tensors):
        return [self.head(each) for each in tensors], tensors

    tensors = [torch.randn(2, 4, 5, 5).double()]
    assert build(forward)[0](tensors)[1] is tensors


@pytest.mark.parametrize("edit", ["__code__", "__defaults__", "builtin", "type"])
def test_a_reloaded_forward_runs(edit, monkeypatch):
    """IPython's autoreload swaps the parts of a function, and keeps the function."""

    def forward(self, x, gain=2):
        return F.relu(self.head(x)) * abs(gain) * x.long().mul(self.cfg.sizes[0]).element_size()

    model, stock = build(forward)
    assert_alike(model, stock)
    if edit == "builtin":
        monkeypatch.setitem(globals(), "abs", lambda value: -value)
    elif edit == "type":
        model.cfg.sizes = stock.cfg.sizes = (2.0,)
    else:
        setattr(forward, edit, getattr(lambda self, x, gain=3: torch.tanh(self.head(x)) * gain, edit))
    assert_alike(model, stock)
    assert runs_fused(model, torch.randn(2, 4, 5, 5).double())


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


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "rewrite",
    [nn.utils.spectral_norm, nn.utils.weight_norm, lambda conv: prune.l1_unstructured(conv, "weight", 3)],
)
def test_a_weight_that_a_hook_sets_is_read_after_the_hook(device, rewrite):
    pair = build(lambda self, x: F.conv_transpose2d(F.relu(self.conv(x)), self.conv.weight), device)
    for each in pair:
        torch.manual_seed(0)
        rewrite(each.conv)
        with torch.no_grad():
            for parameter in each.parameters():
                parameter.add_(0.1)
    assert_alike(*pair, device)


MIDWAY = {
    "eps": lambda model, turn: setattr(model.norm, "eps", 0.5 + turn),
    "mode": lambda model, turn: model.norm.train(turn % 2 == 1),
    "weight": lambda model, turn: setattr(model.conv, "weight", nn.Parameter(model.conv.weight * 2)),
    "statistics": lambda model, turn: setattr(model.norm, "running_mean", model.norm.running_mean + 1),
    "child": lambda model, turn: setattr(model, "skip", (nn.Tanh, nn.Softsign)[turn % 2]()),
    "hook": lambda model, turn: model.norm.register_forward_hook(lambda module, args, y: y * 2),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("edit", MIDWAY)
def test_a_hook_may_edit_the_layers_that_follow_it(device, edit, grad):
    def forward(self, x):
        first = x.cos()
        y = self.head(self.other(x))
        return torch.cat([self.skip(y) + first, x[:, :2].mul(2)], dim=1)

    def hook(model, turns, *args):
        MIDWAY[edit](model, next(turns))

    model, stock = build(forward, device)
    for each in (model, stock):
        each.other.register_forward_hook(functools.partial(hook, each, itertools.count()))
    with torch.set_grad_enabled(grad):
        for _ in range(4):
            x = torch.randn(2, 4, 5, 5, device=device).double()
            assert_close(model(x), stock(x), 1e-10)
        assert_same_state(model, stock, 1e-10)
        assert runs_fused(model, x) or edit not in ("weight", "statistics")


@pytest.mark.parametrize("way", ["hook", "later_hook", "function"])
def test_code_deep_inside_a_torch_nn_module_is_noticed(way):
    def forward(self, x):
        return self.encoder(self.head(x).flatten(2).transpose(1, 2)) + self.features

    def keep(model, *args):
        model.features = args[-1].detach()
        return args[-1]

    model, stock = build(forward)
    for each in (model, stock):
        torch.manual_seed(0)
        each.encoder, each.features = nn.TransformerEncoderLayer(4, 1, 4).double(), torch.zeros(())
    assert runs_fused(mc.fuse(model).eval(), torch.randn(2, 4, 5, 5).double())
    for each in (model, stock):
        if way == "function":
            each.encoder.activation = functools.partial(keep, each)
        else:
            each.encoder.linear1.register_forward_hook(functools.partial(keep, each))
    assert_alike(mc.fuse(model) if way == "hook" else model, stock)


def test_a_cached_property_is_first_computed_by_the_first_call():
    model, stock = build(TRAPS["cached_property"])
    assert "gain" not in vars(model)
    for each in (model, stock):
        each.norm.running_mean.add_(1)
    assert_alike(model, stock)


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_forward_that_is_set_on_the_module_is_fused(ours_first):
    from ultralytics.nn.tasks import DetectionModel

    config = {"nc": 2, "backbone": [[-1, 1, "Conv", [8, 3]], [-1, 1, "C2f", [8]]], "head": []}
    stock, x = lively(DetectionModel(config, ch=4, verbose=False)).eval(), torch.randn(2, 4, 6, 6)
    model = copy.deepcopy(stock)
    model = mc.fuse(model).fuse(verbose=False) if ours_first else mc.fuse(model.fuse(verbose=False))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(each(x), stock(x))
        assert "Error" not in mc.report(each) and "fused: conv + silu" in mc.report(each)
        assert is_fused(each, x) and not {"aten::silu", "aten::silu_"} & set(operators(each, x))
    first = mc.revert(model).model[0]
    assert first.forward == first.forward_fuse


@pytest.mark.parametrize("name", ["add_that_enlarges", "add_to_a_transposed_tensor"])
def test_the_report_does_not_count_an_add_that_ran_by_itself(name):
    model, _ = build(TRAPS[name])
    assert "aten::add" in operators(model, torch.randn(2, 4, 5, 5).double())
    assert " 0 adds" in mc.report(model) and "conv + batch norm; no further, as its add" in mc.report(model)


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
        ("branches_on_values", "branches on a tensor's values"),
        ("second_user", "its result has a second user"),
    ],
)
def test_the_report_gives_the_reason(name, reason):
    assert reason in mc.report(build(TRAPS[name])[0])
