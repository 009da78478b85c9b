"""FusionPlan against unfused float64 formulas."""

import pytest
import torch
from chains import ACTIVATIONS, profiled, randn
from reference import assert_close, in_float64
from torch.nn import functional as F

import torch_miconv as mc
from torch_miconv.fusion import (
    Activation,
    ActivationBackward,
    Add,
    BatchNormBackward,
    BatchNormInference,
    BatchNormTraining,
    Bias,
    Conv,
    FusionPlan,
)

SHAPE = (5, 8, 4, 3)
WEIGHT = (8, 8, 3, 3)
EPS = 1e-3

each_mode = pytest.mark.parametrize("mode", ["spatial", "per_activation"])
each_layout = pytest.mark.parametrize("channels_last", [False, True])


def vectors(device, mode, *names):
    shape = SHAPE[1:] if mode == "per_activation" else SHAPE[1:2]
    return {name: torch.rand(shape, device=device) + 0.5 for name in names}


def spread(vector):
    return vector if vector.dim() > 1 else vector[:, None, None]


def axes(mode):
    return (0,) if mode == "per_activation" else (0, 2, 3)


def normalized(x, scale, shift, mean, variance):
    return (x - spread(mean)) / (spread(variance) + EPS).sqrt() * spread(scale) + spread(shift)


def batch_normalized(x, scale, shift, mode):
    return normalized(x, scale, shift, x.mean(axes(mode)), x.var(axes(mode), correction=0))


def kernels(run):
    """The launches that a plan lists, each with its kernels."""
    lines = (line.strip().removeprefix("miconv::") for line in str(run).splitlines() if "miconv::" in line)
    return [tuple(line.split(": ")) for line in lines]


@each_layout
@each_mode
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("add_after", [False, True])
def test_the_whole_forward_chain(device, mode, channels_last, training, add_after):
    x, residual = (randn(SHAPE, device, channels_last=channels_last) for _ in range(2))
    given = {"x": x, "residual": residual, "weight": randn(WEIGHT, device), "bias": randn(8, device)}
    given |= vectors(device, mode, "scale", "shift")
    exact = {name: in_float64(tensor.requires_grad_()) for name, tensor in given.items()}
    mean, variance = vectors(device, mode, "mean", "variance").values()

    z = 0.3 * F.conv2d(exact["x"], exact["weight"], padding=1) + spread(exact["bias"])
    if training:
        v = batch_normalized(z, exact["scale"], exact["shift"], mode)
        statistics = {"running_mean": mean.clone(), "running_variance": variance.clone(), "momentum": 0.25}
    else:
        v = normalized(z, exact["scale"], exact["shift"], mean.double(), variance.double())
        statistics = {"mean": mean, "variance": variance}
    added = -0.5 * exact["residual"]
    expected = F.elu(v, 0.4) + added if add_after else F.elu(v + added, 0.4)

    ends = (Activation("ELU"), Add()) if add_after else (Add(), Activation("ELU"))
    norm = (BatchNormTraining if training else BatchNormInference)(mode)
    run = FusionPlan(Conv(WEIGHT, padding=1), Bias(), norm, *ends).compile(x)
    arguments = {name: tensor for name, tensor in given.items() if name != "x"}
    y = run(x, **arguments, **statistics, conv_scale=0.3, residual_scale=-0.5, eps=EPS, alpha=0.4)
    if training:
        assert_close(y.saved_mean, z.mean(axes(mode)))
        assert_close(y.saved_invstd, (z.var(axes(mode), correction=0) + EPS).rsqrt())
        assert_close(statistics["running_mean"], 0.75 * mean + 0.25 * z.mean(axes(mode)))
        assert_close(statistics["running_variance"], 0.75 * variance + 0.25 * z.var(axes(mode)))
        y = y.output
    assert_close(y, expected)
    assert y.stride() == x.stride()

    dy = torch.randn_like(y)
    y.backward(dy)
    expected.backward(dy.double())
    for name in given.keys() - ({"bias"} if training else set()):
        assert_close(given[name].grad, exact[name].grad, what=name)


@pytest.mark.parametrize("mode", ACTIVATIONS)
def test_each_activation_forward_and_backward(device, mode):
    parameters, formula = ACTIVATIONS[mode]
    x, dy = 2 * randn(SHAPE, device), randn(SHAPE, device)
    exact_x = x.double().requires_grad_()
    exact_y = formula(exact_x)
    (exact_dx,) = torch.autograd.grad(exact_y, exact_x, dy.double())
    y = FusionPlan(Activation(mode)).compile(x)(x, **parameters)
    assert_close(y, exact_y)
    backward = FusionPlan(ActivationBackward(mode, **parameters)).compile(dy)
    assert_close(backward(dy, input=x), exact_dx)
    if mode in ("abs", "power", "silu", "gelu", "gelu_tanh", "hardswish", "mish", "snake"):
        with pytest.raises(ValueError, match=f"ActivationBackward: this {mode} has no derivative"):
            backward(dy, output=y)
    else:
        assert_close(backward(dy, output=y), exact_dx)


def test_a_bound_is_found_in_a_rounded_output(device):
    x = torch.tensor([[-1.0, 0.5, 2.0]], device=device, dtype=torch.bfloat16)
    y = FusionPlan(Activation("clamp", alpha=0.1, beta=0.7)).compile(x)(x)
    backward = FusionPlan(ActivationBackward("clamp", alpha=0.1, beta=0.7)).compile(x)
    assert backward(torch.ones_like(x), output=y).tolist() == [[0, 1, 0]]


@each_layout
@each_mode
@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("evidence", ["none", "recomputed", "input", "output"])
def test_the_backward_chain(device, mode, channels_last, saved, evidence):
    x, residual, dy = (randn(SHAPE, device, channels_last=channels_last) for _ in range(3))
    arguments = {"x": x, **vectors(device, mode, "scale", "shift")}
    leaves = [tensor.double().requires_grad_() for tensor in (*arguments.values(), residual)]
    v = batch_normalized(*leaves[:3], mode) + leaves[3] * (evidence in ("input", "output"))
    y = v if evidence == "none" else F.leaky_relu(v, 0.2)
    expected = torch.autograd.grad(y, leaves, dy.double())
    if saved:
        forward = FusionPlan(BatchNormTraining(mode, running=False)).compile(x)
        _, arguments["saved_mean"], arguments["saved_invstd"] = forward(x, scale=None, shift=None, eps=EPS)
    if evidence in ("input", "output"):
        arguments[evidence] = (v if evidence == "input" else y).detach().float()
    ops = () if evidence == "none" else (ActivationBackward("leaky_relu", alpha=0.2),)
    results = FusionPlan(*ops, BatchNormBackward(mode)).compile(dy)(dy, **arguments, eps=EPS)
    assert results.output.stride() == dy.stride()
    present = [result for result in results if result is not None]
    assert len(present) == 3 + (evidence in ("input", "output"))
    for result, exact in zip(present, expected, strict=False):
        assert_close(result, exact)


def test_a_transposed_convolution_feeds_a_backward_op(device):
    dy, weight, y = randn(SHAPE, device), randn(WEIGHT, device), randn((5, 8, 10, 8), device).relu()
    conv = Conv(WEIGHT, stride=2, transposed=True, output_padding=1)
    result = FusionPlan(conv, ActivationBackward("relu")).compile(dy)(dy, weight=weight, output=y)
    assert_close(
        result, F.conv_transpose2d(dy.double(), weight.double(), stride=2, output_padding=1) * (y > 0)
    )


def test_a_long_chain_runs_as_the_fewest_launches(device):
    x, skip, weight, second = (randn(shape, device) for shape in (SHAPE, SHAPE, WEIGHT, (4, 8, 1, 1)))
    bias = randn(4, device)
    ops = Conv(WEIGHT, padding="same"), Activation("relu"), Add(), Conv(second.shape, name="second"), Bias()
    run = FusionPlan(*ops, Activation("tanh", name="last")).compile(x)
    arguments = {
        "weight": weight,
        "residual": skip,
        "second_weight": second,
        "bias": bias,
        "last_alpha": 0.01,
    }
    hidden = F.conv2d(x.double(), weight.double(), padding=1).relu() + skip
    assert_close(run(x, **arguments), (0.01 * F.conv2d(hidden, second.double(), bias.double())).tanh())
    launches, _ = profiled(lambda: run(x, **arguments))
    assert len(launches) == 2
    assert launches == [launch[0] for launch in kernels(run)]


@pytest.mark.parametrize(
    ("ops", "label", "expected"),
    [
        ((BatchNormInference(), Add(), Activation("relu")), "inference", "normalize"),
        ((BatchNormTraining(), Add(), Activation("relu")), "training", "moments, finish_moments, normalize"),
        ((ActivationBackward("relu"),), "backward", "activation_gradient"),
        (
            (ActivationBackward("relu"), BatchNormBackward()),
            "backward",
            "activation_gradient, finish_sums, input_gradient",
        ),
    ],
)
def test_pass_counts(device, ops, label, expected):
    x = randn(SHAPE, device)
    run = FusionPlan(*ops).compile(x)
    assert kernels(run) == [(f"norm.{label}", expected)]
    arguments = {
        "normalize": {"residual": x, **vectors(device, "spatial", "scale", "shift", "mean", "variance")},
        "moments": {
            "residual": x,
            **vectors(device, "spatial", "scale", "shift", "running_mean", "running_variance"),
        },
        "activation_gradient": {"input": x},
    }[expected.partition(",")[0]]
    if len(ops) == 2:
        arguments |= {"x": x, **vectors(device, "spatial", "scale", "shift", "saved_mean", "saved_invstd")}
    assert profiled(lambda: run(x, **arguments))[0] == [f"norm.{label}"]


def test_a_plan_keeps_its_options_and_dtype(device):
    x, weight = randn(SHAPE, device), randn(WEIGHT, device)
    with mc.options(solvers="naive"):
        run = FusionPlan(Conv(WEIGHT)).compile(x)
    assert profiled(lambda: run(x, weight=weight))[0] == ["naive.forward"]
    with torch.autocast(device, torch.bfloat16):
        assert run(x, weight=weight).dtype == torch.float32


def test_float32_parameters_with_bfloat16_data(device):
    x, weight = randn(SHAPE, device, torch.bfloat16), randn(WEIGHT, device, torch.bfloat16)
    given = vectors(device, "spatial", "scale", "shift", "mean", "variance")
    bias = randn(8, device)
    y = FusionPlan(Conv(WEIGHT), Bias(), BatchNormInference()).compile(x)(
        x, weight=weight, bias=bias, eps=EPS, **given
    )
    assert y.dtype == torch.bfloat16
    assert_close(y, normalized(F.conv2d(x.double(), weight.double(), bias.double()), **given))


@each_mode
def test_an_empty_batch(device, mode):
    x = randn(SHAPE, device)[:0]
    given = vectors(device, mode, "scale", "shift")
    assert FusionPlan(BatchNormTraining(mode, running=False)).compile(x)(x, **given).output.shape == x.shape
    results = FusionPlan(BatchNormBackward(mode)).compile(x)(x, x=x, **given)
    assert torch.equal(results.scale_gradient, torch.zeros_like(given["scale"]))


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ((), "at least one op"),
        ((Bias,), "made of ops"),
        ((Conv((8, 3, 3, 3)),), "Conv: .*to have 3 channels"),
        ((Conv((8, 8, 9, 9)),), "Conv: .*Kernel size"),
        ((Conv((8, 8, 3)),), "Conv: .*3-dimensional"),
        ((Conv(WEIGHT, stride=1.5),), "Conv: .*stride"),
        ((Conv(WEIGHT, output_padding=1),), "Conv: output_padding needs transposed"),
        ((Activation("rleu"),), "Activation: unknown mode"),
        ((Activation("clamp", alpha=2, beta=1),), "Activation: .*wrong order"),
        ((BatchNormInference("channel"),), "BatchNormInference: unknown mode"),
        ((Add(), Bias(), Add()), "Add takes 'residual'.*name="),
        ((Bias(name="a b"),), "Bias.*identifier"),
        ((Conv(WEIGHT), BatchNormBackward()), "Conv works on activations, and BatchNormBackward"),
        ((BatchNormTraining("per-activation"),), "BatchNormTraining: needs more than 1 value"),
    ],
)
def test_a_wrong_plan_names_the_op(ops, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FusionPlan(*ops).compile(torch.randn(1, *SHAPE[1:]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"last_bias": ...}, r"Bias\(name='last'\): missing argument 'last_bias'"),
        ({"last_bias": torch.ones(7)}, r"last_bias must have shape \[8\], not \[7\]"),
        ({"last_bias": [1.0] * 8}, "last_bias must be a tensor"),
        ({"last_bias": torch.ones(8, device="meta")}, "last_bias must be on cpu"),
        ({"residual": torch.ones(8, 1, 1)}, "Add: residual must have shape"),
        ({"residual": torch.ones(SHAPE).double()}, "Add: residual must be torch.float32"),
        ({"scale": torch.ones(8, dtype=torch.int64)}, "BatchNormTraining: scale must be torch.float32"),
        ({"running_variance": None}, "BatchNormTraining: running_variance must be a tensor"),
        ({"momentum": None}, "BatchNormTraining: momentum must be a number"),
        ({"eps": -1}, "BatchNormTraining: eps must be positive"),
        ({"gain": 2}, "no op takes the argument 'gain': BatchNormTraining takes scale"),
        ({"": torch.ones(2, 8, 4, 3)}, r"BatchNormTraining: compiled for \[5, 8, 4, 3\]"),
    ],
)
def test_a_wrong_argument_names_the_op_and_moves_no_statistic(change, message):
    x = torch.randn(SHAPE)
    run = FusionPlan(BatchNormTraining(), Add(), Bias(name="last")).compile(x)
    given = vectors("cpu", "spatial", "scale", "shift", "running_mean", "running_variance", "last_bias")
    before = {name: tensor.clone() for name, tensor in given.items()}
    arguments = {
        name: value for name, value in (given | {"residual": x} | change).items() if value is not ...
    }
    with pytest.raises((TypeError, ValueError), match=message):
        run(arguments.pop("", x), **arguments)
    torch.testing.assert_close(given, before, rtol=0, atol=0)
