"""Every registered solver, forced onto every problem that it takes. Select with -k "igemm and cpu_avx512"."""

import dataclasses
import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from forcing import Trials, all_configs, assert_equal, exact, make_problem, operands, place, run, sample
from geometries import FAMILIES, LARGE, geometries
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from reference import BOUNDS, TF32_BOUND, assert_close

from torch_miconv.device import Device, supported_cpu_isas
from torch_miconv.edge_shapes import EDGES
from torch_miconv.epilogue import ACTIVATIONS, CHANNEL_VECTORS, Epilogue, Scalars
from torch_miconv.problem import Direction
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
    "hardswish": lambda x, a, b, g: F.hardswish(x),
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


@dataclasses.dataclass(frozen=True)
class Target:
    """A solver in one direction and precision on one device."""

    solver: object
    device: Device
    direction: Direction
    precision: str

    def __str__(self):
        where = "_".join(filter(None, (self.device.type, self.device.isa)))
        return f"{self.solver.name}-{where}-{self.direction}-{self.precision}"

    def problems(self, layouts, shapes=EDGES, **fields):
        """Those that the solver takes. The layouts are used in turn."""
        for geometry, layout in zip(shapes, itertools.cycle(layouts)):
            problem = make_problem(self.direction, geometry, self.precision, self.device, layout, **fields)
            if takes(self.solver, problem):
                yield problem

    def alternating(self):
        """Each shape once: in both layouts by turns, or in the one that the solver takes."""
        either = [*self.problems([FIRST, LAST]), *self.problems([LAST, FIRST])]
        return list({problem.geometry: problem for problem in either}.values())


@functools.cache
def targets(every_isa=False):
    cpu = Device.of(torch.device("cpu"))
    devices = [cpu, Device.of(torch.device("cuda"))] if torch.cuda.is_available() else [cpu]
    pairs = [(solver, device) for device in devices for solver in solvers_on(device)]
    for other in (cpu._replace(isa=isa) for isa in supported_cpu_isas() if every_isa and isa != cpu.isa):
        pairs += [(solver, other) for solver in solvers_on(other) if solver.name != "naive"]
    candidates = (
        Target(solver, device, direction, precision)
        for solver, device in pairs
        for direction in Direction
        for precision in precisions(device)
        # All kernels of an instruction set share its conversions, so one of them tests those of a narrow one.
        if device in devices
        or precision == "float32"
        or (solver.name, direction) == ("igemm", Direction.FORWARD)
    )
    return [target for target in candidates if any(target.problems([LAST])) or any(target.problems([FIRST]))]


def bound(problem):
    return TF32_BOUND if problem.tf32 else BOUNDS[problem.dtype]


def check_integers(trials, solver, problem, configs):
    first, second, expected = sample(problem.direction, problem.geometry, problem.device.type)
    inputs = operands(problem, first, second)
    if 0 in problem.first_strides + problem.second_strides:
        expected = exact(problem.direction, problem.geometry, *inputs)
    for config in configs:
        with trials(solver, problem, config):
            result = run(solver, problem, config, inputs)[0]
            if solver.name == "winograd":
                assert_close(result, expected)
            else:
                assert_equal(result, expected)


def one_config(solver, problem, turn):
    configs = all_configs(solver, problem)
    return configs[turn % len(configs)]


@pytest.fixture
def trials():
    return Trials()


@pytest.mark.parametrize(
    ("target", "layout"),
    [
        pytest.param(target, layout, id=f"{target}-{layout[0]}")
        for target in targets(every_isa=True)
        for layout in (LAST, FIRST)
        if any(target.problems([layout]))
    ],
)
def test_every_config_is_exact_on_integers(trials, target, layout):
    for problem in target.problems([layout], EDGES + LARGE * (target.device.type == "cuda")):
        check_integers(trials, target.solver, problem, all_configs(target.solver, problem))
    trials.verdict()


@pytest.mark.parametrize("target", [t for t in targets() if t.precision != "float16"], ids=str)
def test_views_mixed_layouts_and_offset_pointers(trials, target):
    layouts = MIXED + [
        tuple(f"{order}:{view}" if viewed else order for viewed in which)
        for view in VIEWS
        for order in ("last", "first")
        for which in ((True, False, False), (False, True, True))
    ]
    problems = [
        *target.problems(layouts),
        *target.problems(layouts[::-1]),
        *target.problems([LAST, FIRST], EDGES[::2], aligned=False),
        *target.alternating()[:1],
    ]
    for turn, problem in enumerate(problems):
        check_integers(trials, target.solver, problem, [one_config(target.solver, problem, turn)])
    trials.verdict()


@pytest.mark.parametrize("target", targets(), ids=str)
def test_real_numbers_are_close_and_repeatable(trials, target):
    solver = target.solver
    for turn, problem in enumerate(target.alternating()):
        first, second, expected = sample(problem.direction, problem.geometry, problem.device.type, False)
        inputs = operands(problem, first, second)
        if problem.dtype.itemsize > 2:  # fill the low bits, which an operand rounded in passing would lose
            inputs[0].mul_(math.pi)
            expected = expected * math.pi
        config = one_config(solver, problem, turn)
        with trials(solver, problem, config):
            result = run(solver, problem, config, inputs)[0]
            assert_close(result, expected, bound(problem))
            assert_equal(run(solver, problem, config, inputs)[0], result)
    trials.verdict()


@pytest.mark.parametrize("target", targets(), ids=str)
def test_nan_and_inf_are_kept_and_contained(trials, target):
    solver, weights = target.solver, target.direction is Direction.BACKWARD_WEIGHTS
    for turn, problem in enumerate(target.alternating()):
        value = math.inf if turn % 3 == 0 else math.nan
        if math.isnan(value) and not weights:
            with_relu = dataclasses.replace(problem, epilogue=Epilogue(activation="relu"))
            problem = with_relu if takes(solver, with_relu) else problem
        first, second, _ = sample(problem.direction, problem.geometry, problem.device.type)
        inputs = operands(problem, first, second)
        # The last element of the first sample borders on the next row, channel and sample at once.
        at = (0, *[-1] * (first.dim() - 1)) if turn % 2 else tuple(size // 2 for size in first.shape)
        inputs[0][at] = value
        held = exact(problem.direction, problem.geometry, ~inputs[0].isfinite(), torch.ones_like(second)) > 0
        config = one_config(solver, problem, turn)
        with trials(solver, problem, config):
            reached = ~run(solver, problem, config, inputs)[0].isfinite()
            assert bool(reached[held].all()), f"lost the {value} at {at}"
            if problem.device.type == "cpu":
                assert not bool(reached[~held].any()), f"spread the {value} at {at} beyond its windows"
            elif not weights:
                reached[at[0]] = False
                assert not bool(reached.any()), f"carried the {value} at {at} to another sample"
    trials.verdict()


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
        Epilogue(**norm, add="before", activation="relu", keep_sums=True, statistics=True),
    ]


def check_moments(moments, result):
    count, mean, squares = moments.double().unbind(1)
    values = result.double().transpose(0, 1).flatten(1)
    assert_equal(count.sum(0), torch.full_like(count[0], values.shape[1]))
    overall = (count * mean).sum(0) / values.shape[1]
    variance = (squares + count * (mean - overall) ** 2).sum(0) / values.shape[1]
    size = values.square().mean().item()
    assert (overall - values.mean(1)).abs().max().item() <= 1e-4 * size**0.5, "the mean is wrong"
    assert (variance - values.var(1, correction=0)).abs().max().item() <= 1e-4 * size, "the variance is wrong"


def check_epilogue(solver, problem, config):
    epilogue = problem.epilogue
    first, second, sums = sample(problem.direction, problem.geometry, problem.device.type)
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
    inputs = (*operands(problem, first, second), *vectors.values(), *residual)
    result, *others = run(solver, problem, config, inputs, scalars)

    along = {name: vector.double().view(-1, *[1] * (sums.dim() - 2)) for name, vector in vectors.items()}
    value = conv_scale * sums + along.get("bias", 0) - along.get("mean", 0)
    if epilogue.variance:
        value = value / (along["variance"] + scalars.eps).sqrt()
    value = value * along.get("scale", 1) + along.get("shift", 0)
    added = {epilogue.add: scalars.residual_scale * residual[0].double()} if residual else {}
    value = FORMULAS[epilogue.activation](value + added.get("before", 0), *scalars[3:]) + added.get(
        "after", 0
    )
    assert_close(result, value)
    if epilogue.keep_sums:
        assert_close(others.pop(0), sums, what="in the kept sums")
    assert len(others) <= epilogue.statistics
    if others:
        check_moments(others[0], result)


@pytest.mark.parametrize(
    "target", [t for t in targets(every_isa=True) if t.direction is not Direction.BACKWARD_WEIGHTS], ids=str
)
def test_epilogue(trials, target):
    problems = target.alternating()
    if target.device.type == "cuda":
        problems += target.problems([LAST], LARGE)
    forms = epilogues(problems[0].dtype)
    for turn in range(2 * max(len(problems), len(forms))):
        problem = dataclasses.replace(problems[turn // 2 % len(problems)], epilogue=forms[turn % len(forms)])
        if takes(target.solver, problem):
            config = one_config(target.solver, problem, turn)
            with trials(target.solver, problem, config):
                check_epilogue(target.solver, problem, config)
    trials.verdict()


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25, phases=[Phase.generate])
@given(data=st.data())
def test_random_shapes(device, family, direction, data):
    facts = Device.of(torch.device(device))
    geometry = data.draw(geometries(family))
    layouts = data.draw(st.sampled_from([LAST, FIRST, LAST, *MIXED]))
    turn = data.draw(st.integers(0, 1000))
    trials = Trials()
    for precision in ("float32", data.draw(st.sampled_from(precisions(facts)[1:]))):
        problem = make_problem(direction, geometry, precision, facts, layouts)
        for solver in solvers_on(facts):
            if solver.name != "igemm_triton" and takes(solver, problem):
                configs = {solver.default_config(problem), one_config(solver, problem, turn)}
                check_integers(trials, solver, problem, configs)
    if trials.count:
        trials.verdict()
