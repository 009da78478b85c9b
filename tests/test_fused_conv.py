"""FusedConv against the modules that it stands for."""

import copy
import pickle

import pytest
import torch
from chains import ACTIVATIONS, Unfused, assert_same_step, batch_norm, profiled, randn, step
from reference import DTYPES, assert_close, in_float64
from torch import nn

import torch_miconv as mc
from torch_miconv.chain.autograd import run_stage
from torch_miconv.chain.ops import module_reader
from torch_miconv.fusion import Activation
from torch_miconv.native import launch_graph

NORMS = ("none", "inference", "training")


def blocks(conv, norm, mode="relu", add_after=False):
    """A fused block, and its unfused twin."""
    parameters, formula = ACTIVATIONS[mode]
    unfused = Unfused(conv, norm, formula, add_after)
    return mc.FusedConv(conv, norm, Activation(mode, **parameters), add_after_activation=add_after), unfused


def small_block(device, norm, mode="relu", add=None, dtype=torch.float32, channels_last=True, channels=16):
    """Both blocks, and their inputs."""
    module = None if norm == "none" else batch_norm(channels).train(norm == "training").to(device, dtype)
    conv = nn.Conv2d(channels, channels, 3, padding=1, device=device, dtype=dtype)
    inputs = [randn((3, channels, 5, 4), device, dtype, channels_last) for _ in range(2 if add else 1)]
    return *blocks(conv, module, mode, add == "after"), *inputs


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("add", [None, "before", "after"])
@pytest.mark.parametrize("mode", ["identity", "relu", "silu"])
@pytest.mark.parametrize("norm", NORMS)
def test_each_chain(device, norm, mode, add, channels_last):
    fused, unfused, *inputs = small_block(device, norm, mode, add, channels_last=channels_last)
    assert assert_same_step(fused, unfused, *inputs)["y"].stride() == inputs[0].stride()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_each_dtype(device, norm, dtype):
    assert_same_step(*small_block(device, norm, "silu", "before", dtype))


CONVS = {
    "1-D": lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=2),
    "3-D": lambda: nn.Conv3d(4, 6, 2, stride=(1, 2, 1), bias=False),
    "grouped": lambda: nn.Conv2d(4, 6, 3, groups=2),
    "depthwise": lambda: nn.Conv2d(4, 4, 3, groups=4),
    "circular": lambda: nn.Conv2d(4, 6, (2, 3), padding="same", padding_mode="circular"),
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
    "ours": lambda: mc.Conv2d(4, 6, 1, stride=2),
    "parametrized": lambda: nn.utils.parametrize.register_parametrization(
        nn.Conv2d(4, 6, 3), "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", CONVS)
def test_each_convolution(device, kind, training):
    conv = CONVS[kind]().to(device)
    axes = len(conv.kernel_size)
    norm = batch_norm(conv.out_channels, axes).to(device).train(training)
    assert_same_step(*blocks(conv, norm, "elu"), randn((2, 4, *(7, 6, 5)[:axes]), device))


@pytest.mark.parametrize(
    "settings",
    [{"momentum": None}, {"momentum": 0.7, "eps": 0.1}, {"affine": False}, {"track_running_stats": False}],
    ids=str,
)
def test_norm_settings_over_several_steps(device, settings):
    fused, unfused = blocks(nn.Conv2d(3, 5, 1, device=device), batch_norm(5, **settings).to(device))
    for training in (True, True, True, False):
        for block in (fused, unfused):
            block.train(training).zero_grad()
        x = randn((4, 3, 3, 3), device)
        assert_same_step(fused, unfused, x)
        unfused(x)


@pytest.mark.parametrize("frozen", ["conv", "norm", "conv norm"])
@pytest.mark.parametrize("norm", NORMS[1:])
@pytest.mark.parametrize("mode", ["identity", "relu", "gelu"])
def test_frozen_parameters(device, mode, norm, frozen):
    fused, unfused, *inputs = small_block(device, norm, mode, "before")
    for block in (fused, unfused):
        for name in frozen.split():
            getattr(block, name).requires_grad_(False)
    assert_same_step(fused, unfused, *inputs)


def penalty_gradients(block, x, reuse_input):
    """The gradients of a loss on the gradients."""
    x = x.detach().requires_grad_()
    y = block(x, x) if reuse_input else block(x)
    sources = [x, *(p for p in block.parameters() if p.requires_grad)]
    first = torch.autograd.grad(y.sin().sum(), sources, create_graph=True)
    return *first, *torch.autograd.grad(sum(g.square().sum() for g in first), sources, materialize_grads=True)


@pytest.mark.parametrize("norm", [*NORMS, "frozen"])
@pytest.mark.parametrize("mode", ACTIVATIONS)
def test_second_derivatives(device, mode, norm):
    for add in (None, "before", "after"):
        fused, unfused, x, *_ = small_block(device, norm, mode, add, torch.float64, channels=2)
        if norm == "frozen":
            for block in (fused, unfused):
                block.norm.requires_grad_(False)
        for ours, exact in zip(
            *(penalty_gradients(block, x, add) for block in (fused, unfused)), strict=True
        ):
            torch.testing.assert_close(ours, exact, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_forked_input_gets_both_gradients_from_one_kernel(device, transposed):
    x, weight = (
        randn(shape, device, torch.float64).requires_grad_() for shape in ((2, 3, 4, 4), (3, 3, 3, 3))
    )
    conv = {
        "stride": 1,
        "padding": 1,
        "dilation": 1,
        "groups": 1,
        "output_padding": 0 if transposed else None,
    }

    def block(x, weight):
        y, _, branch = run_stage(
            x, (("Conv", {"weight": weight, **conv}), ("Activation", {"mode": "tanh"})), fork=True
        )
        return y * branch

    assert torch.autograd.gradcheck(block, (x, weight), fast_mode=True)
    assert torch.autograd.gradgradcheck(block, (x, weight), fast_mode=True)
    y = block(x, weight).sum()
    assert not profiled(y.backward)[1] & {"add", "add_"}


@pytest.mark.parametrize("norm", NORMS)
def test_batched_gradients(device, norm):
    fused, unfused, x, residual = small_block(device, norm, "relu", "before", torch.float64, channels=2)
    dys = randn((2, *x.shape), device, torch.float64)
    y, exact_y = (block(x.requires_grad_(), residual) for block in (fused, unfused))
    (exact,) = torch.autograd.grad(exact_y, x, dys, is_grads_batched=True)
    assert_close(torch.autograd.grad(y, x, dys, retain_graph=True, is_grads_batched=True)[0], exact)
    assert_close(torch.vmap(lambda dy: torch.autograd.grad(y, x, dy)[0])(dys), exact)


def test_a_change_of_dtype_before_backward_is_an_error(device):
    fused, _, x = small_block(device, "training")
    y = fused(x)
    fused.double()
    with pytest.raises(RuntimeError, match="changed its shape, dtype or device"):
        y.sum().backward()


@pytest.mark.parametrize("norm", NORMS[1:])
def test_it_compiles_as_one_graph(device, norm):
    fused, unfused, *inputs = small_block(device, norm, "relu", "before")
    fused.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(fused, unfused, *inputs)


def test_second_derivatives_rerun_no_convolution(device):
    fused, _, x = small_block(device, "training", "silu")
    y = fused(x.requires_grad_())
    launches, _ = profiled(lambda: torch.autograd.grad(y.sum(), x, create_graph=True))
    assert not [name for name in launches if name.endswith(".forward")]


@pytest.mark.parametrize("norm", NORMS)
def test_passes(device, norm):
    fused, _, x, residual = small_block(device, norm, "relu", "before")
    dy = step(fused, (x, residual))[1]
    fused.zero_grad()
    launches, operators = profiled(lambda: step(fused, (x, residual), dy))
    ours = [name if name.startswith("norm.") else name.rpartition(".")[2] for name in launches]
    assert ours == [
        "forward",
        *["norm.training"] * (norm == "training"),
        "norm.backward",
        "backward_data",
        "backward_weights",
    ]
    assert not {
        name
        for name in operators
        if any(word in name for word in ("norm", "relu", "add", "sum", "conv", "mul"))
    }


@pytest.mark.parametrize(
    ("norm", "mode", "add", "kept"),
    [
        ("training", "relu", None, 1),
        ("training", "silu", "after", 1),
        ("training", "identity", "before", 1),
        ("none", "relu", "before", 1),
        ("none", "identity", "before", 0),
    ],
)
def test_backward_keeps_little(device, norm, mode, add, kept):
    fused, _, x, *residual = small_block(device, norm, mode, add)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        fused(x, *residual)
    assert sum(tensor.shape == x.shape and tensor is not x for tensor in saved) == kept


@pytest.mark.parametrize("norm", NORMS)
def test_the_result_may_be_overwritten(device, norm):
    fused, unfused, x = small_block(device, norm, "clipped_relu")
    for block in (fused, unfused):
        block(x).mul_(2).square().sum().backward()
    assert_close(fused.conv.weight.grad, unfused.conv.weight.grad)


@pytest.mark.parametrize("norm", NORMS)
def test_only_a_like_call_replays_the_launches(device, norm, monkeypatch):
    fused, unfused, x, residual = small_block(device, norm, "relu", "before")
    recorded = []
    monkeypatch.setattr(
        launch_graph, "record", lambda *a, record=launch_graph.record: recorded.append(1) or record(*a)
    )

    def check(*inputs):
        recorded.clear()
        fused.zero_grad()
        assert_same_step(fused, unfused, *inputs)
        unfused(*inputs)
        return len(recorded)

    check(x, residual)
    assert check(x.cos(), residual.sin()) == 0
    shifted = x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x)
    for others in (
        (x[:2], residual[:2]),
        (x.contiguous(), residual),
        (x, shifted),
        (shifted, residual),
        (x,),
    ):
        check(*others)
        check(*others)
    assert check(x, residual) == 0
    for block in (fused, unfused):
        block.conv.weight.requires_grad_(False)
    check(x, residual)
    with mc.options(solvers="naive"):
        assert profiled(lambda: fused(x.requires_grad_(), residual.requires_grad_()))[0][0] == "naive.forward"


def test_second_derivatives_under_autocast(device):
    fused, unfused, x = small_block(device, "none", "tanh")
    exact = penalty_gradients(in_float64(unfused), x.double(), False)
    with torch.autocast(device, torch.bfloat16):
        for ours, expected in zip(penalty_gradients(fused, x, False), exact, strict=True):
            assert ours.dtype == torch.float32
            assert_close(ours, expected, 2e-2)


def test_parameters_are_read_at_each_call(device):
    fused, unfused, x = small_block(device, "inference")
    with torch.no_grad():
        fused(x)
        for block in (fused, unfused):
            block.conv.weight.data.mul_(2)
            block.norm.running_mean.data.add_(1)
            block.norm.eps = 0.5
        assert_close(fused(x), in_float64(unfused)(x.double()))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast(device, norm, residual_dtype):
    fused, unfused, x, residual = small_block(device, norm, "silu", "before")
    exact = in_float64(unfused)(x.double(), residual.double())
    with torch.autocast(device, torch.bfloat16):
        y = fused(x, residual.to(residual_dtype))
    y.sum().backward()
    assert (y.dtype, fused.conv.weight.grad.dtype) == (residual_dtype, torch.float32)
    assert_close(y, exact, 1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_autocast_casts_a_weight_as_pytorch_does(device, dtype, channels_last):
    fused, _, x = small_block(device, "none", "relu", channels_last=channels_last)
    cast = copy.deepcopy(fused)
    cast.conv.weight.data = cast.conv.weight.data.to(dtype)
    for _ in range(3):  # the later calls are replays
        for block in (fused, cast):
            block.zero_grad()
        with torch.autocast(device, dtype):
            y, expected = fused(x), cast(x)
        (y + expected).sum().backward()
        assert torch.equal(y, expected)
        assert torch.equal(fused.conv.weight.grad, cast.conv.weight.grad.float())


@pytest.mark.parametrize("norm", NORMS)
def test_a_residual_may_broadcast(device, norm):
    fused, unfused, x = small_block(device, norm)
    assert_same_step(fused, unfused, x, randn((16, 1, 1), device))


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_tensors_that_are_only_marked_as_negated(device, autocast):
    fused, unfused, x, residual = small_block(device, "inference", "silu", "before")
    for parameter in ("conv.weight", "conv.bias", "norm.weight"):
        given = {parameter: torch._neg_view(-fused.get_parameter(parameter))}
        with torch.autocast(device, torch.bfloat16, autocast):
            y = torch.func.functional_call(fused, given, (x, torch._neg_view(-residual)))
        assert_close(y, unfused(x, residual), 1e-2)


def test_no_batch_axis(device):
    fused, unfused, x, residual = small_block(device, "none", "relu", "before", channels_last=False)
    assert_same_step(fused, unfused, x[0], residual[0])


def test_no_batch_axis_under_a_transform(device):
    conv = nn.Conv2d(4, 4, 1).to(device, torch.float64)
    x = torch.randn(2, 4, 4, 4, device=device, dtype=torch.float64)
    assert_close(torch.vmap(mc.FusedConv(conv, None, "relu"))(x), conv(x).relu())


def test_an_empty_batch_is_counted_and_changes_nothing_else(device):
    fused, unfused, x = small_block(device, "training")
    ours, stock = (step(block, [x[:0]])[0] for block in (fused, unfused))
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_errors_leave_the_statistics_untouched(device, momentum):
    fused = mc.FusedConv(nn.Conv2d(3, 4, 3), batch_norm(4, momentum=momentum), "relu").to(device)
    before, x = copy.deepcopy(fused.state_dict()), randn((2, 3, 5, 5), device)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        fused(x[:1, :, :3, :3])
    with pytest.raises(RuntimeError, match=r"Add: .*\[2, 4, 2, 2\]"):
        fused(x, randn((2, 4, 2, 2), device))
    with pytest.raises(ValueError, match="expected 4D input"):
        fused(x[0])
    with pytest.raises(RuntimeError, match=r"BatchNorm: expected scale to hold 5"):
        mc.FusedConv(nn.Conv2d(3, 5, 3, device=device), fused.norm)(x)
    torch.testing.assert_close(fused.state_dict(), before, rtol=0, atol=0)


def test_strided_running_statistics_are_updated(device):
    fused, unfused, x = small_block(device, "training")
    fused.norm.running_mean = fused.norm.running_mean.repeat_interleave(2)[::2]
    assert_same_step(fused, unfused, x)


@pytest.mark.parametrize(
    "module",
    [
        *(
            nn.Identity(),
            nn.ReLU(),
            nn.ReLU6(),
            nn.Sigmoid(),
            nn.Tanh(),
            nn.SiLU(),
            nn.Hardswish(),
            nn.Hardsigmoid(),
        ),
        *(
            nn.Mish(),
            nn.Softplus(),
            nn.LeakyReLU(0.1),
            nn.ELU(0.5),
            nn.GELU(),
            nn.GELU("tanh"),
            nn.Hardtanh(0, 2),
        ),
    ],
    ids=repr,
)
def test_activation_modules_match_at_their_kinks(device, module):
    conv = nn.Conv1d(1, 1, 1, bias=False, device=device).requires_grad_(False)
    conv.weight.fill_(1)
    assert isinstance(module, nn.Identity) or module_reader(module)(module, None)
    x = torch.arange(-7.0, 8, device=device).view(1, 1, -1)
    assert_same_step(mc.FusedConv(conv, None, module), Unfused(conv, None, module), x)


def test_other_modules_and_hooks_are_called(device):
    conv, norm = nn.Conv2d(4, 4, 1, device=device), nn.GroupNorm(2, 4, device=device)
    conv.register_forward_hook(lambda module, inputs, y: y.square())
    x, residual = (randn((2, 4, 3, 3), device) for _ in range(2))
    for after in (False, True):
        conv.zero_grad(), norm.zero_grad()
        unfused = Unfused(conv, norm, nn.functional.softsign, after)
        assert_same_step(
            mc.FusedConv(conv, norm, nn.Softsign(), add_after_activation=after), unfused, x, residual
        )


def test_names_copies_and_wrong_arguments():
    conv, x = nn.Conv2d(2, 2, 1), torch.randn(1, 2, 3, 3)
    block = mc.FusedConv(conv, activation="Sigmoid")
    assert_close(pickle.loads(pickle.dumps(block))(x), conv(x).sigmoid())
    assert list(block.state_dict()) == ["conv.weight", "conv.bias"]
    with pytest.raises(ValueError, match=r"unknown mode 'rleu'; valid are identity"):
        mc.FusedConv(conv, activation="rleu")
    with pytest.raises(TypeError, match="activation must be"):
        mc.FusedConv(conv, activation=nn.ReLU)
    with pytest.raises(TypeError, match="conv must be"):
        mc.FusedConv(nn.Linear(2, 2))


def test_forward_mode_and_meta(device):
    fused, unfused, x = small_block(device, "inference", "silu")
    tangent = torch.randn_like(x)
    exact = torch.func.jvp(in_float64(unfused), (x.double(),), (tangent.double(),))[1]
    assert_close(torch.func.jvp(fused, (x,), (tangent,))[1], exact)
    assert fused.to("meta").train()(x.to("meta")).shape == x.shape
