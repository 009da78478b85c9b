"""What a fused model keeps of its stock self, and how it follows later edits."""

import copy
import inspect
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from networks import assert_same_state, flattened, is_fused, lively, operators, train_step
from reference import assert_close, reference
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import torch_miconv as mc
from torch_miconv.native.launch_graph import Replay
from torch_miconv.rewrite import fusing
from torch_miconv.rewrite.graph import lowering
from torch_miconv.selection import dispatch


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU6())
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU(0.1)

    def forward(self, x, gain=1, *, shortcut=None):
        return self.act(self.norm(self.conv(self.stem(x))) + (x if shortcut is None else shortcut)) * gain


@pytest.fixture
def pair(device):
    stock = lively(Block()).to(device, torch.float64)
    return mc.fuse(copy.deepcopy(stock)), stock, torch.randn(3, 4, 5, 5, device=device, dtype=torch.float64)


def assert_alike(model, stock, x):
    for training in (True, False):
        assert_close(train_step(model.train(training), x), train_step(stock.train(training), x), 1e-10)
        assert_same_state(model, stock, 1e-10)
    with torch.no_grad():
        for _ in range(3):  # by the third call each chain repeats its launch
            assert_close(model(x), stock(x), 1e-10)


def test_the_model_keeps_its_identity():
    model = Block()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert mc.fuse(mc.fuse(model)) is model
    assert isinstance(model, Block) and type(model).__mro__[1] is Block
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    assert inspect.signature(model.forward) == inspect.signature(Block().forward)
    assert repr(model) == repr(Block())


def test_revert_leaves_no_trace():
    model = mc.revert(mc.fuse(Block(), exclude=["stem"]))
    for module, stock in zip(model.modules(), Block().modules(), strict=True):
        assert type(module) is type(stock) and vars(module).keys() == vars(stock).keys()


def test_revert_makes_a_hand_written_block_stock():
    block = lively(mc.FusedConv(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), "silu", add_after_activation=True))
    x = torch.randn(2, 4, 3, 3)
    expected = block(x, x)
    assert "fused: FusedConv" in mc.report(block)
    assert_close(mc.revert(block)(x, x), expected)
    assert not any(name.startswith("miconv") for name in operators(block, x, x))
    assert type(mc.convert(pickle.loads(pickle.dumps(block)))) is mc.FusedConv


def test_arguments_reach_the_plan(pair):
    model, stock, x = pair
    for args, kwargs in (((), {}), ((2,), {}), ((x,), {}), ((), {"shortcut": x * 2}), ((), {"gain": 0.5})):
        assert_close(model(x, *args, **kwargs), stock(x, *args, **kwargs))
        assert is_fused(model, x, *args, **kwargs)
    with pytest.raises(TypeError, match="unexpected keyword argument 'loss'"):
        model(x, loss=1)


def test_an_argument_that_always_changes_is_not_traced_each_time(pair, monkeypatch):
    model, stock, x = pair
    traces = []
    monkeypatch.setattr(fusing, "trace", lambda *a, trace=fusing.trace: traces.append(a[0]) or trace(*a))
    for gain in range(30):
        assert_close(model(x, gain), stock(x, gain))
    assert traces.count(model) == fusing.KEPT_PLANS


def test_a_recomputation_takes_the_route_of_its_first_run(pair, monkeypatch):
    monkeypatch.setattr(fusing, "KEPT_PLANS", 1)
    monkeypatch.setattr(fusing, "MISSES_PER_TRACE", 3)
    for each in pair[:2]:
        for gain in range(3):
            checkpoint(each, pair[2], gain, use_reentrant=False).square().sum().backward()
    assert_same_state(*pair[:2], 1e-10)


@pytest.mark.filterwarnings("ignore:.*has no kernels")
def test_complex_numbers_keep_their_imaginary_part():
    stock = nn.Sequential(nn.Conv2d(2, 2, 1, dtype=torch.cdouble), nn.Tanh())
    x = torch.randn(1, 2, 3, 3, dtype=torch.cdouble)
    torch.testing.assert_close(mc.fuse(copy.deepcopy(stock))(x), stock(x))


def test_a_norm_refuses_an_image_of_bytes(device):
    model = mc.fuse(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()).to(device))
    with pytest.raises(RuntimeError, match=r"floating-point input, but got torch\.uint8"):
        model(torch.ones(2, 3, 4, 4, dtype=torch.uint8, device=device))


def test_the_gradients_of_a_residual_block_meet_in_a_convolution(pair):
    model, stock, x = pair
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    assert not {"aten::add", "aten::add_"} & set(operators(model(inputs[0]).backward, x))
    stock(inputs[1]).backward(x)
    assert_close(inputs[0].grad, inputs[1].grad, 1e-10)


def test_checkpoints_move_both_ways(pair):
    model, stock, x = pair
    for source, target in ((model, stock), (stock, model)):
        train_step(source.train(), x, torch.optim.SGD(source.parameters(), 0.1))
        torch.save(source.state_dict(), file := io.BytesIO())
        file.seek(0)
        target.load_state_dict(torch.load(file), strict=True)
        assert_close(model.eval()(x), stock.eval()(x))


def fused_adamw_step(model):
    for parameter in model.parameters():
        parameter.grad = parameter.detach().cos()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def replace_conv(model):
    torch.manual_seed(3)
    model.conv = nn.Conv2d(4, 4, 3, padding=1).to(model.conv.weight)


def add_spectral_norm(model):
    torch.manual_seed(3)
    parametrizations.spectral_norm(model.conv)


EDITS = {
    "fused_adamw": fused_adamw_step,
    "data": lambda m: (m.conv.weight.data.mul_(2), m.norm.running_mean.data.add_(1)),
    "new_parameter": lambda m: setattr(m.conv, "bias", nn.Parameter(m.conv.weight.new_ones(4))),
    "slope": lambda m: setattr(m.act, "negative_slope", 0.5),
    "eps": lambda m: setattr(m.norm, "eps", 0.5),
    "no_momentum": lambda m: setattr(m.norm, "momentum", None),
    "no_tracking": lambda m: setattr(m.norm, "track_running_stats", False),
    "padding_mode": lambda m: setattr(m.stem[0], "padding_mode", "reflect"),
    "activation": lambda m: setattr(m, "act", nn.Softsign()),
    "conv": replace_conv,
    "appended": lambda m: m.stem.append(nn.Tanh()),
    "instance_forward": lambda m: setattr(m.stem, "forward", torch.sin),
    "forward_hook": lambda m: m.norm.register_forward_hook(lambda module, args, y: y * 2),
    "pre_hook": lambda m: m.stem[2].register_forward_pre_hook(lambda module, args: args[0] - 1),
    "backward_hook": lambda m: m.conv.register_full_backward_hook(lambda module, dx, dy: (dx[0] * 2,)),
    "pruning": lambda m: prune.l1_unstructured(m.conv, "weight", 0.5),
    "weight_norm": lambda m: parametrizations.weight_norm(m.conv),
    "spectral_norm": add_spectral_norm,
    "part_reverted": lambda m: mc.revert(m.stem),
}


@pytest.mark.parametrize("edit", EDITS)
def test_results_follow_an_edit(pair, edit):
    assert_alike(*pair)
    for each in pair[:2]:
        EDITS[edit](each)
    assert_alike(*pair)


def test_hooks_for_all_modules_fire_and_fusion_resumes(pair):
    model, _, x = pair
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(module)):
        model(x)
    assert set(seen) == set(model.modules())
    with model.norm.register_forward_hook(lambda *args: None):
        assert not is_fused(model, x) and "has a hook" in mc.report(model)
    assert is_fused(model, x) and "has a hook" not in mc.report(model)


def test_a_patched_class_counts(pair, monkeypatch):
    assert_alike(*pair)
    monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda self, x: x * 3)
    assert_alike(*pair)


def test_a_norm_in_eval_mode_inside_a_training_model(pair):
    model, stock, x = pair
    model.norm.eval(), stock.norm.eval()
    assert_close(train_step(model, x), train_step(stock, x))
    assert_same_state(model, stock, 1e-10)
    assert is_fused(model, x)


def test_a_wrong_rank_raises_as_in_stock_and_moves_no_statistic(pair):
    model, stock, x = pair
    for each in (model, stock):
        with pytest.raises(ValueError, match=r"expected 4D input \(got 3D input\)"):
            each(x[0])
    assert_same_state(model, stock, 0)


def test_excluded_modules_and_sync_batch_norm_stay_stock():
    model = Block()
    model.norm = nn.SyncBatchNorm(4)
    stock, x = copy.deepcopy(lively(model).eval()), torch.randn(2, 4, 5, 5)
    names = operators(mc.fuse(mc.fuse(model), exclude=["stem"]), x)
    assert (names.count("aten::conv2d"), names.count("aten::batch_norm")) == (1, 2)
    assert_close(model(x), stock(x))
    assert mc.report(model).splitlines()[-4:] == [
        "stem.0  stock: excluded",
        "stem.1  stock: excluded",
        "conv    converted",
        "norm    stock: its statistics are shared between processes",
    ]


def replicated(model):
    """As DataParallel copies a model."""
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._modules.update({name: replicas[child] for name, child in module._modules.items()})
        for name, parameter in module._parameters.items():
            setattr(replica, name, None if parameter is None else parameter * 2)
    return replicas[model]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_uses_its_own_modules(pair, duplicate):
    assert_alike(*pair)
    model, stock = duplicate(pair[0]), duplicate(pair[1])
    model.act.negative_slope = stock.act.negative_slope = 0.7
    assert_alike(model, stock, pair[2])
    assert isinstance(model, Block) and is_fused(model, pair[2])


@pytest.mark.parametrize("freeze", [False, True])
def test_a_replica_uses_its_own_weights(pair, freeze):
    model, stock, x = mc.fuse(pair[0].eval(), freeze=freeze), pair[1].eval(), pair[2]
    with torch.no_grad():
        model(x)
        assert_close(replicated(model)(x), replicated(stock)(x), 1e-10)


def test_a_pickle_holds_no_plan(pair):
    model, _, x = pair
    before = len(pickle.dumps(model))
    model(x)
    assert len(pickle.dumps(model)) == before


def test_a_tensor_subclass_runs_the_original_forward(pair):
    class Tagged(torch.Tensor):
        pass

    model, stock, x = pair
    y = model(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert_close(y, stock(x), 1e-10)
    assert is_fused(model, x)


def test_a_slice_of_a_fused_sequential_works(pair):
    model, stock, x = pair
    assert_close(model.stem[:2](x), stock.stem[:2](x))


def test_functions_fuse_as_modules_do(device):
    class Functional(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.scale = nn.Parameter(torch.randn(4, 2, 3)), nn.Parameter(torch.randn(4))
            self.register_buffer("mean", torch.zeros(4))
            self.register_buffer("variance", torch.ones(4))

        def forward(self, x):
            y = F.conv_transpose1d(x, self.weight, padding=[1], groups=x.shape[1] // 2)
            y = F.batch_norm(y, self.mean, self.variance, self.scale, training=self.training)
            return torch.add(x, F.gelu(y, approximate="tanh"))

    stock = Functional().to(device, torch.float64)
    model, x = mc.fuse(copy.deepcopy(stock)), torch.randn(2, 4, 6, device=device, dtype=torch.float64)
    assert_alike(model, stock, x)
    assert "fused: conv + batch norm + gelu_tanh + add" in mc.report(model)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_repeated_launch_is_taken_only_for_tensors_like_the_last(device, freeze, monkeypatch):
    stock, x = lively(Block()).to(device).eval(), torch.randn(2, 4, 6, 6, device=device)
    model, checked = mc.fuse(copy.deepcopy(stock), freeze=freeze), []
    monkeypatch.setattr(
        lowering, "run_stage", lambda *a, run=lowering.run_stage: checked.append(1) or run(*a)
    )
    for other in (x[:1], x.mT, x[..., :4], misaligned(x), torch._neg_view(x), x[:0], x[:1].expand_as(x)):
        for _ in range(3):
            checked.clear()
            assert_close(model(x), reference(stock, x))
        assert not checked
        for _ in range(3):
            assert_close(model(other), reference(stock, other))
    for other in (x.mT, x[:1], x.double(), x.cos()):
        for given in (x, x, x, other, other, other):
            y, expected = model(x, shortcut=given), stock(x, shortcut=given)
            assert y.dtype == expected.dtype
            assert_close(y, expected, 1e-5)


class Residuals(nn.Module):
    """Of the residuals, one ends in its chain, one is read again later, and one is a result."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(20, 20, 3 if i % 2 else 1, padding=i % 2) for i in range(9))

    def forward(self, x):
        a, b, c, d, e, f, g, h, i = self.convs
        first = a(x).relu()
        second = (c(b(first)) + first).relu()
        third = e(d(second)) + second
        fourth = f(third)
        seen = g(fourth) + second
        return i(h(seen)) + seen, seen


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("freeze", [False, True])
def test_merged_chains_reuse_only_memory_that_nobody_sees(device, mode, freeze, monkeypatch):
    stock = Residuals().to(device, memory_format=torch.channels_last).eval()
    model, merged = mc.fuse(copy.deepcopy(stock), freeze=freeze), []
    monkeypatch.setattr(Replay, "run", lambda *a, run=Replay.run: merged.append(1) or run(*a))
    inputs = [torch.randn(n, 20, 17, 17, device=device) for n in (2, 3, 1) for _ in range(8)]

    def run(x):
        with mode():
            return model(x)

    outputs = list(map(run, inputs))
    assert len(merged) >= len(inputs) / 2
    with ThreadPoolExecutor(3) as threads:
        outputs += threads.map(run, inputs)
    for x, results in zip(inputs * 2, outputs, strict=True):
        for result, expected in zip(results, stock(x), strict=True):
            assert_close(result, expected, 1e-5)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_sizes_that_take_turns_are_all_replayed(device, freeze, monkeypatch):
    stock = lively(Block()).to(device).eval()
    model, inputs = (
        mc.fuse(copy.deepcopy(stock), freeze=freeze),
        [torch.randn(2, 4, 5, n, device=device) for n in (4, 9, 6)],
    )
    list(map(model, inputs))
    monkeypatch.setattr(lowering, "run_stage", None)
    for x in inputs * 2:
        assert_close(model(x.normal_()), stock(x), 1e-5)


@torch.no_grad()
def test_a_repeated_launch_follows_the_settings(device):
    model, x = mc.fuse(Block().to(device).eval()), torch.randn(2, 4, 6, 6, device=device)
    assert [model(x).dtype for _ in range(3)] == [torch.float32] * 3
    with mc.options(solvers=["naive"]):
        assert operators(model, x).count("miconv::naive.forward") == 2
    with dispatch.watch() as selections:
        model(x)
    assert len(selections) == 2
    with torch.autocast(device, torch.bfloat16):
        assert model.stem(x).dtype == model(x, shortcut=x.bfloat16()).dtype == torch.bfloat16
    model(x), model(x), model(x)
    model.norm.running_mean.data = torch.zeros(3, device=device)
    with pytest.raises(RuntimeError, match="expected mean to hold 4"):
        model(x)


def test_a_training_call_between_an_eval_call_and_its_backward(pair):
    model, stock, x = pair
    for each in (model, stock):
        y = each.eval()(x)
        if each is model:
            each.train()(x * 3 + 5)
        y.square().sum().backward()
    assert_close(*(flattened(p.grad for p in each.parameters()) for each in (model, stock)), 1e-10)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_saved_tensors_may_come_back_with_other_strides(pair, training, layout):
    def pack(tensor):
        return tensor.detach().transpose(0, -1).repeat_interleave(2, dim=-1)

    model, stock, x = pair
    model.act = stock.act = nn.ReLU()
    x = x.contiguous(memory_format=layout)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept[..., ::2].transpose(0, -1)):
        y = model.train(training)(x)
    for each in (y, stock.train(training)(x)):
        each.square().sum().backward()
    assert_same_state(model, stock, 1e-10)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
@pytest.mark.parametrize("permuted", ["input", "weight"])
def test_a_sequence_has_stock_strides(device, permuted, norm):
    """PyTorch's 1-D result is channels-last where it would be for images of one row."""
    channels = 1 if permuted == "input" else 8
    stock = lively(nn.Sequential(nn.Conv1d(channels, 16, 3), norm(16), nn.ReLU())).to(device)
    stock[0].weight.data = stock[0].weight.data.mT.contiguous().mT
    x = torch.randn(4, 50, channels, device=device).mT
    for rewrite in (mc.convert, mc.fuse):
        model, twin = rewrite(copy.deepcopy(stock)), copy.deepcopy(stock)
        y, expected = train_step(model, x), train_step(twin, x)
        assert y.stride() == expected.stride()
        assert_close(y, expected)
        assert_same_state(model, twin, 1e-4)
        with torch.no_grad():
            assert [model.eval()(x).stride() for _ in range(4)] == [twin.eval()(x).stride()] * 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("rewrite", [mc.convert, mc.fuse])
def test_quantization_says_that_it_needs_revert(rewrite):
    from torch.ao import quantization
    from torch.ao.quantization.quantize_fx import prepare_fx

    model = rewrite(Block().stem.eval())
    with pytest.warns(UserWarning, match="revert"):
        prepare_fx(model, quantization.get_default_qconfig_mapping(), (torch.randn(1, 4, 5, 5),))
    model.qconfig = quantization.default_qconfig
    with pytest.warns(UserWarning, match="revert"):
        quantization.prepare(model)
