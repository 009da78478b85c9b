"""What a forced solver's output must be. Each `*_check` prepares one problem for any number of solvers."""

import dataclasses
import itertools
import math

import torch
import torch.nn.functional as F
from forcing import (
    all_configs,
    assert_equal,
    exact,
    guarded,
    make_problem,
    operands,
    place,
    run,
    sample,
    strides_of,
    taken_out,
)
from reference import BOUNDS, TF32_BOUND, assert_close

from torch_miconv.problem import Direction
from torch_miconv.problem.epilogue import ACTIVATIONS, Epilogue, Scalars
from torch_miconv.solvers.merged.base import SeveralLayers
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
    "snake": lambda x, a, b, g: x + b * (a * x).sin().square(),
    "identity": lambda x, a, b, g: x,
    "logistic": lambda x, a, b, g: x.sigmoid(),
    "tanh": lambda x, a, b, g: b * (a * x).tanh(),
    "relu": lambda x, a, b, g: x.relu(),
    "softrelu": lambda x, a, b, g: F.softplus(x, threshold=100),
    "abs": lambda x, a, b, g: x.abs(),
    "power": lambda x, a, b, g: torch.where(a + b * x > 1e-6, (a + b * x) ** g, 0),
    "clipped_relu": lambda x, a, b, g: x.relu().clamp(max=a),
    "leaky_relu": lambda x, a, b, g: torch.where(x > 0, x, a * x),
    "elu": lambda x, a, b, g: torch.where(x > 0, x, a * x.expm1()),
    "clamp": lambda x, a, b, g: x.clamp(min=a).clamp(max=b),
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
    ours = (solver for solver in SOLVERS if solver.name != "torch" and not isinstance(solver, SeveralLayers))
    return [solver for solver in ours if solver.serves(device)]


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


def parameter_epilogues(dtype):
    """With alpha or beta per channel, which every solver takes in its own store."""
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    return [
        Epilogue(activation="leaky_relu", alpha=dtype),
        Epilogue(wide, add="before", activation="leaky_relu", alpha=wide, keep_sums=True, statistics=True),
        Epilogue(scale=wide, add="after", activation="tanh", alpha=torch.float16, beta=dtype),
        Epilogue(dtype, activation="clipped_relu", alpha=wide),
        Epilogue(dtype, add="before", activation="clamp", beta=torch.bfloat16),
        Epilogue(activation="elu", alpha=torch.float64),
        Epilogue(activation="power", alpha=wide, beta=wide),
    ]


def rich_epilogues(dtype, shape, channels_last):
    """Each feature alone, and then all of them together."""
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    own, other = ("last", "first") if channels_last else ("first", "last")
    wider, odd, longer = (strides_of(shape, f"{own}:{view}") for view in ("channels", "odd_channels", "time"))
    norm = {"scale": wide, "shift": dtype, "mean": wide, "variance": dtype}
    return [
        *parameter_epilogues(dtype),
        Epilogue(dtype, per_sample=("bias",)),
        Epilogue(wide, shift=dtype, per_sample=("shift",), activation="silu", statistics=True),
        Epilogue(**norm, per_sample=("mean", "variance", "scale"), add="after", activation="relu"),
        Epilogue(dtype, statistics=True, per_sample=("statistics",)),
        Epilogue(add="before", activation="elu", alpha=wide, statistics=True, per_sample=("statistics",)),
        Epilogue(wide, add="before", second_add="before", second_residual_scale=-0.3, activation="gelu"),
        Epilogue(add="before", second_add="after", activation="relu"),
        Epilogue(**norm, second_add="before"),
        Epilogue(dtype, add="before", second_activation="leaky_relu", alpha=dtype),
        Epilogue(activation="abs", second_activation="silu", keep_sums=True),
        Epilogue(destination_strides=wider),
        Epilogue(dtype, activation="relu", destination_strides=odd),
        Epilogue(add="before", residual_strides=wider, destination_strides=longer),
        Epilogue(add="after", activation="tanh", residual_strides=strides_of(shape, other)),
        Epilogue(add="before", destination_strides=strides_of(shape, f"{other}:channels")),
        Epilogue(
            dtype, **norm, add="after", activation="tanh", keep_sums=True, statistics=True, alpha=wide,
            beta=dtype, per_sample=("scale", "statistics"), second_add="before", second_residual_scale=2.0,
            second_activation="elu", destination_strides=wider, second_residual_strides=odd,
            residual_strides=longer,
        ),
    ]  # fmt: skip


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


class EpilogueCase:
    """Inputs for an epilogue over `sums`, and what it must make of them, worked out in float64."""

    def __init__(self, epilogue, sums, dtype, strides, aligned=True):
        self.epilogue, self.sums, self.inputs = epilogue, sums, []
        scaled = epilogue.activation not in (
            "identity",
            "relu",
        )  # bring the sums to where the activation bends
        conv_scale = 2 / (1 + sums.square().mean().sqrt().item()) if scaled else 1.0
        self.scalars = Scalars(conv_scale, 0.5 if scaled else 1.0, eps=0.25, alpha=0.75, beta=1.5, gamma=2.0)
        if scaled:
            self.scalars = self.scalars._replace(gain=0.75, offset=0.125)
        given = self.scalars._asdict()
        for name in epilogue.inputs:
            if name == "destination" or name.endswith("residual"):
                own = getattr(epilogue, f"{name}_strides")
                offset = not aligned or (own == strides_of(sums.shape, "last:odd_channels"))
                tensor, buffer = guarded(sums.shape, own or strides, dtype, sums.device, int(offset))
                if name == "destination":
                    self.destination = tensor, buffer
                else:
                    given[name] = tensor.copy_(torch.randn_like(sums)).double()
            else:
                sizes = sums.shape[:2] if name in epilogue.per_sample else sums.shape[1:2]
                tensor = (torch.rand(sizes, device=sums.device) + 0.25).to(getattr(epilogue, name))
                given[name] = tensor.double().view(*sizes, *[1] * (sums.dim() - 2))
            self.inputs.append(tensor)

        value = conv_scale * sums + given.get("bias", 0) - given.get("mean", 0)
        if epilogue.variance:
            value = value / (given["variance"] + given["eps"]).sqrt()
        value = (value * given.get("scale", 1) + given.get("shift", 0)) * given["gain"] + given["offset"]
        added = {"before": 0, "after": 0, None: 0}
        added[epilogue.add] += given["residual_scale"] * given.get("residual", 0)
        added[epilogue.second_add] += epilogue.second_residual_scale * given.get("second_residual", 0)
        parameters = given["alpha"], given["beta"], given["gamma"]
        self.result = FORMULAS[epilogue.activation](value + added["before"], *parameters) + added["after"]
        self.second_result = FORMULAS[epilogue.second_activation or "identity"](self.result, *parameters)

    def check(self, outputs, with_moments=False, bound=None):
        epilogue, outputs = self.epilogue, list(outputs)
        result = taken_out(*self.destination) if epilogue.destination_strides else outputs.pop(0)
        assert_close(result, self.result, bound)
        if epilogue.keep_sums:
            assert_close(outputs.pop(0), self.sums, what="in the kept sums")
        if epilogue.second_activation:
            assert_close(outputs.pop(0), self.second_result, bound, what="in the second result")
        assert len(outputs) <= epilogue.statistics, "returned an output that nobody asked for"
        assert outputs or not (with_moments and epilogue.statistics), "returned no moments"
        if outputs and "statistics" in epilogue.per_sample:
            check_sample_moments(outputs[0], result)
        elif outputs:
            check_moments(outputs[0], result)


def check_sample_moments(moments, result):
    """Each sample's channels count as channels of their own."""
    by_sample = moments.unflatten(0, (len(result), -1)).permute(1, 2, 0, 3)
    check_moments(by_sample.flatten(2), result.flatten(0, 1)[None])


def epilogue_check(problem):
    epilogue, samples = problem.epilogue, problem.geometry.n
    inputs, sums = placed_sample(problem)
    case = EpilogueCase(epilogue, sums, problem.dtype, problem.result_strides, problem.aligned)
    bound = TF32_BOUND if problem.tf32 and epilogue.has_parameters else None  # Hopper's tanh is approximate
    by_pass = epilogue.needs_finish(samples)

    def check(solver, config):
        outputs = run(solver, problem, config, (*inputs, *case.inputs), case.scalars)
        whole = solver.name in ("igemm_triton", "torch") or solver.stores_whole(problem)
        case.check(outputs, by_pass and not whole, bound)

    return check


def check_integers(trials, solver, problem, configs):
    check = integer_check(problem)
    for config in configs:
        with trials(solver, problem, config):
            check(solver, config)


def check_epilogue(solver, problem, config):
    epilogue_check(problem)(solver, config)


def check_shapes(trials, solver, device, direction, precision, shapes):
    """On the CPU, in both layouts: every config, then one with a NaN, an epilogue and packed weights."""
    for turn, (geometry, layout) in enumerate(itertools.product(shapes, (LAST, FIRST))):
        where = device._replace(cores=(1, 2, 5)[turn % 3])
        problem = make_problem(direction, geometry, precision, where, layout)
        if solver.refusal(problem):
            continue
        configs = all_configs(solver, problem)
        check_integers(trials, solver, problem, configs)
        config = configs[-1 - turn // 2 % len(configs)]
        with trials(solver, problem, config):
            (first, second), _ = placed_sample(problem, integers=False)
            first[tuple(size // 2 for size in first.shape)] = math.nan
            result, expected = (
                run(solver, problem, config, (first, second))[0],
                exact(direction, geometry, first, second),
            )
            assert_equal(result.isnan(), expected.isnan())
            assert_close(result.nan_to_num(), expected.nan_to_num())
            if packing := solver.packing(problem, config):
                assert_equal(packing.bind(second, {})((first, second))[0].nan_to_num(), result.nan_to_num())
            if direction is not Direction.BACKWARD_WEIGHTS:
                forms = epilogues(problem.dtype)
                fused = dataclasses.replace(problem, epilogue=forms[turn % len(forms)])
                check_epilogue(solver, fused, config)
