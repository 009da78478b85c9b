"""What a forced solver's output must be. Each `*_check` prepares one problem for any number of solvers."""

import itertools
import math

import torch
import torch.nn.functional as F
from forcing import all_configs, assert_equal, exact, operands, place, run, sample
from reference import BOUNDS, TF32_BOUND, assert_close

from torch_miconv.epilogue import ACTIVATIONS, CHANNEL_VECTORS, Epilogue, Scalars
from torch_miconv.solvers.registry import SOLVERS

LAST, FIRST = ("last",) * 3, ("first",) * 3
MIXED = [
    ("last", "first", "last"),
    ("first", "last", "last"),
    ("last", "last", "first"),
    ("first", "last", "first"),
]
VIEWS = ("channels", "odd_channels", "crop", "step", "expanded", "loose")
NAIVE_FLOPS = {"cpu": 1e6, "cuda": 2e8}

FORMULAS = {
    "identity": lambda x, a, b, g: x,
    "logistic": lambda x, a, b, g: x.sigmoid(),
    "tanh": lambda x, a, b, g: b * (a * x).tanh(),
    "relu": lambda x, a, b, g: x.relu(),
    "softrelu": lambda x, a, b, g: F.softplus(x, threshold=100),
    "abs": lambda x, a, b, g: x.abs(),
    "power": lambda x, a, b, g: torch.where(a + b * x > 1e-6, (a + b * x) ** g, 0),
    "clipped_relu": lambda x, a, b, g: x.clamp(0, a),
    "leaky_relu": lambda x, a, b, g: F.leaky_relu(x, a),
    "elu": lambda x, a, b, g: F.elu(x, a),
    "clamp": lambda x, a, b, g: x.clamp(a, b),
    "silu": lambda x, a, b, g: F.silu(x),
    "gelu": lambda x, a, b, g: F.gelu(x),
    "gelu_tanh": lambda x, a, b, g: F.gelu(x, approximate="tanh"),
    "hardswish": lambda x, a, b, g: x * (x / 6 + 0.5).clamp(0, 1),  # on a GPU, PyTorch's sixth is a float
    "hardsigmoid": lambda x, a, b, g: (x / 6 + 0.5).clamp(0, 1),
    "mish": lambda x, a, b, g: F.mish(x),
}


def precisions(device):
    return ("float32", "bfloat16", "float16", "float64") + ("tf32",) * (device.type == "cuda")


def solvers_on(device):
    return [solver for solver in SOLVERS if solver.serves(device) and solver.name != "torch"]


def takes(solver, problem):
    too_slow = solver.name == "naive" and problem.geometry.flops > NAIVE_FLOPS[problem.device.type]
    return not too_slow and not solver.refusal(problem)


def one_config(solver, problem, turn):
    configs = all_configs(solver, problem)
    return configs[turn % len(configs)]


def epilogues(dtype):
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    norm = {"scale": wide, "shift": dtype, "mean": wide, "variance": dtype}
    forms = itertools.cycle(
        [
            Epilogue(dtype),
            Epilogue(**norm, add="before"),
            Epilogue(wide, **norm, add="after", keep_sums=True),
            Epilogue(torch.float16, mean=torch.bfloat16, variance=torch.float64, statistics=True),
        ]
    )
    return [form._replace(activation=name) for name, form in zip(ACTIVATIONS, forms, strict=False)] + [
        Epilogue(statistics=True),
        Epilogue(dtype, statistics=True),
        Epilogue(add="before"),
        Epilogue(activation="relu"),
        Epilogue(**norm, activation="relu"),
        Epilogue(wide, activation="clipped_relu"),
        Epilogue(wide, add="before", activation="relu"),
        Epilogue(wide, add="after", activation="clipped_relu"),
        Epilogue(wide, add="after"),
        Epilogue(**norm, add="before", activation="relu", keep_sums=True, statistics=True),
    ]


def placed_sample(problem, integers=True):
    """The operands as the problem lays them out, and their result in float64."""
    first, second, expected = sample(problem.direction, problem.geometry, problem.device.type, integers)
    inputs = operands(problem, first, second)
    if 0 in problem.first_strides + problem.second_strides:
        expected = exact(problem.direction, problem.geometry, *inputs)
    return inputs, expected


def integer_check(problem):
    inputs, expected = placed_sample(problem)

    def check(solver, config):
        compare = assert_close if solver.name == "winograd" else assert_equal
        compare(run(solver, problem, config, inputs)[0], expected)

    return check


def real_check(problem):
    inputs, expected = placed_sample(problem, integers=False)
    if problem.dtype.itemsize > 2:  # fill the low bits, which an operand rounded in passing would lose
        inputs = place(inputs[0] * math.pi, problem.first_strides, problem), inputs[1]
        expected = expected * math.pi

    def check(solver, config):
        result = run(solver, problem, config, inputs)[0]
        assert_close(result, expected, TF32_BOUND if problem.tf32 else BOUNDS[problem.dtype])
        return result

    return check


def check_moments(moments, result):
    count, mean, squares = moments.double().unbind(1)
    values = result.double().transpose(0, 1).flatten(1)
    overall = (count * mean).sum(0) / values.shape[1]
    variance = (squares + count * (mean - overall) ** 2).sum(0) / values.shape[1]
    errors = count.sum(0) - values.shape[1], overall - values.mean(1), variance - values.var(1, correction=0)
    size, count_error, mean_error, variance_error = torch.stack(
        [values.square().mean(), *(error.abs().max() for error in errors)]
    ).tolist()
    assert count_error == 0, "the count is wrong"
    assert mean_error <= 1e-4 * size**0.5, "the mean is wrong"
    assert variance_error <= 1e-4 * size, "the variance is wrong"


def epilogue_check(problem):
    epilogue = problem.epilogue
    inputs, sums = placed_sample(problem)
    scaled = epilogue.activation not in ("identity", "relu")  # bring the sums to where the activation bends
    conv_scale = 2 / (1 + sums.square().mean().sqrt().item()) if scaled else 1.0
    scalars = Scalars(
        conv_scale, residual_scale=0.5 if scaled else 1.0, eps=0.25, alpha=0.75, beta=1.5, gamma=2.0
    )
    vectors = {
        name: (torch.rand(sums.shape[1], device=sums.device) + 0.25).to(dtype)
        for name in CHANNEL_VECTORS
        if (dtype := getattr(epilogue, name))
    }
    residual = [place(torch.randn_like(sums), problem.result_strides, problem)] if epilogue.add else []
    inputs = (*inputs, *vectors.values(), *residual)

    along = {name: vector.double().view(-1, *[1] * (sums.dim() - 2)) for name, vector in vectors.items()}
    value = conv_scale * sums + along.get("bias", 0) - along.get("mean", 0)
    if epilogue.variance:
        value = value / (along["variance"] + scalars.eps).sqrt()
    value = value * along.get("scale", 1) + along.get("shift", 0)
    added = {epilogue.add: scalars.residual_scale * residual[0].double()} if residual else {}
    value = FORMULAS[epilogue.activation](value + added.get("before", 0), *scalars[3:])
    expected = value + added.get("after", 0)

    def check(solver, config):
        result, *others = run(solver, problem, config, inputs, scalars)
        assert_close(result, expected)
        if epilogue.keep_sums:
            assert_close(others.pop(0), sums, what="in the kept sums")
        assert len(others) <= epilogue.statistics, "returned an output that nobody asked for"
        if others:
            check_moments(others[0], result)

    return check


def check_integers(trials, solver, problem, configs):
    check = integer_check(problem)
    for config in configs:
        with trials(solver, problem, config):
            check(solver, config)


def check_epilogue(solver, problem, config):
    epilogue_check(problem)(solver, config)
