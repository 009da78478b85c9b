"""Random problems against float64, and repeated launches against their own bits.

A slice runs by default. `pytest -m slow tests/test_soak.py` runs 10,000 problems on each device, and 1,000
repeats of each GPU kernel.
"""

import dataclasses
import functools
import itertools
import math
import random

import pytest
import torch
from chains import norm_block, randn
from forcing import Trials, all_configs, make_problem, operands
from geometries import FAMILIES, random_geometry
from hypothesis import assume, given
from hypothesis import strategies as st
from solver_checks import (
    FIRST,
    LAST,
    MIXED,
    VIEWS,
    epilogue_check,
    epilogues,
    integer_check,
    precisions,
    real_check,
    solvers_on,
    takes,
)
from torch import nn

from torch_miconv.chain.pooling import max_pool2d
from torch_miconv.passes.norm import channel_sum
from torch_miconv.problem import Direction
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import conv, depthwise
from torch_miconv.problem.epilogue import ACTIVATIONS, Epilogue
from torch_miconv.solvers.registry import solvers_for

PROBLEMS, CHUNK = 10_000, 100
FEWEST_FOR_A_NORM = 256  # among fewer distinct results, one sum that cancels can decide the relative error


def random_problem(rng, device):
    geometry, direction = random_geometry(rng, rng.choice(FAMILIES)), rng.choice(list(Direction))
    precision, layouts = rng.choice(precisions(device)), rng.choice([LAST, FIRST, LAST, rng.choice(MIXED)])
    layouts = [f"{order}:{rng.choice(VIEWS)}" if rng.random() < 0.15 else order for order in layouts]
    # On three multiprocessors, even a small problem takes each thread block through several tiles.
    device = device._replace(cores=rng.choice((device.cores, 3)))
    problem = make_problem(direction, geometry, precision, device, layouts, aligned=rng.random() < 0.9)
    expanded = 0 in problem.first_strides + problem.second_strides
    if expanded or math.prod(problem.shapes[2]) < FEWEST_FOR_A_NORM:
        return problem, integer_check
    if direction is Direction.BACKWARD_WEIGHTS or rng.random() < 0.5:
        return problem, rng.choice((integer_check, integer_check, real_check))
    epilogue = rng.choice(epilogues(problem.dtype))
    if rng.random() < 0.5:
        epilogue = epilogue._replace(activation=rng.choice(ACTIVATIONS))
    return dataclasses.replace(problem, epilogue=epilogue), epilogue_check


def random_runs(rng, problem):
    """Each solver that takes the problem, with its default config and with one other."""
    for solver in solvers_on(problem.device):
        if solver.name != "igemm_triton" and takes(solver, problem):
            default = solver.default_config(problem)
            others = [config for config in all_configs(solver, problem) if config != default]
            for config in (default, *rng.sample(others, min(len(others), 1))):
                yield solver, config


def try_a_random_problem(rng, device, trials):
    problem, prepare_check = random_problem(rng, Device.of(torch.device(device)))
    check = prepare_check(problem)
    for solver, config in random_runs(rng, problem):
        with trials(solver, problem, config):
            check(solver, config)


@given(rng=st.randoms(use_true_random=False))
def test_a_random_problem(device, rng):
    trials = Trials()
    try_a_random_problem(rng, device, trials)
    assume(trials.count)
    trials.verdict()


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, PROBLEMS, CHUNK))
def test_many_random_problems(device, first_seed):
    trials = Trials()
    for seed in range(first_seed, first_seed + CHUNK):
        try_a_random_problem(random.Random(seed), device, trials)
    trials.verdict()


# Many tiles with short sums, and few tiles with long ones.
BUSY_SHAPES = {
    "naive": [conv(2, 8, 8, (15, 14), 3)],
    "pointwise": [conv(9, 64, 264, (56, 56), 1), conv(4, 1024, 136, (14, 14), 1)],
    "igemm_sm90": [conv(9, 64, 64, (56, 56), 3, padding=1), conv(4, 264, 264, (14, 14), 3, padding=1)],
    "igemm_tiled": [conv(4, 32, 72, (56, 56), 3, stride=2), conv(2, 256, 64, (7, 7), 3, padding=1)],
    "stem": [conv(4, 3, 64, (160, 160), 7, stride=2, padding=3), conv(2, 3, 96, (64, 64), 16, stride=16)],
    "grouped": [conv(n, 128, 128, (28, 28), 3, padding=1, groups=32) for n in (17, 1)],
    "depthwise": [depthwise(4, 96, (28, 28), r, stride=u, padding=r // 2) for r in (3, 5, 7) for u in (1, 2)],
}
BUSY_SHAPES["depthwise_sm90"] = BUSY_SHAPES["depthwise"]
# By columns, by columns of odd width, by small planes, by whole planes and by odd ones.
NORM_SHAPES = [
    ((16, 64, 28, 28), True),
    ((15, 21, 27, 27), True),
    ((64, 96, 7, 7), False),
    ((16, 32, 32, 32), False),
    ((8, 24, 33, 31), False),
]


def distinct_runs(name, device, precision):
    """A run for each kernel, and for each mix of split sums, statistics and resident weights."""
    solver, seen = solvers_for(device)[name], set()
    for geometry, direction, layouts, statistics in itertools.product(
        BUSY_SHAPES[name], Direction, (LAST, FIRST), (False, True)
    ):
        if statistics and direction is not Direction.FORWARD:
            continue
        epilogue = Epilogue(statistics=statistics)
        problem = make_problem(direction, geometry, precision, device, layouts, epilogue=epilogue)
        for config in () if solver.refusal(problem) else all_configs(solver, problem):
            features = set()
            for unit, kernel, arguments in solver.program(problem, config).steps:
                modes = (bool(arguments.get(mode)) for mode in ("partials", "moments", "resident_steps"))
                features |= {(unit, kernel), (direction, statistics, *modes)}
            if features - seen:
                seen |= features
                yield solver, problem, config


def convolutions(name, precision, device):
    for solver, problem, config in distinct_runs(name, Device.of(torch.device(device)), precision):
        inputs = operands(problem, *(torch.randn(shape, device=device) for shape in problem.shapes[:2]))
        label = f"{config}: {problem} statistics={problem.epilogue.statistics}"
        yield label, functools.partial(solver.prepare(problem, config), inputs)


def with_gradients(function, leaves, dy):
    y = function()
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def norm_passes(precision, device):
    for shape, channels_last in NORM_SHAPES:
        x, residual, dy = (randn(shape, device, getattr(torch, precision), channels_last) for _ in range(3))
        yield f"channel sum of {shape}", lambda dy=dy: [channel_sum(dy)]
        for training, mode, added in ((True, "relu", [residual]), (True, "silu", []), (False, "relu", [])):
            norm = nn.BatchNorm2d(shape[1], device=device).train(training)
            leaves = [leaf.requires_grad_() for leaf in (x, *added, *norm.parameters())]
            block = functools.partial(norm_block, x, norm, mode, *added)
            yield f"{mode} of {shape} {training=}", functools.partial(with_gradients, block, leaves, dy)


def poolings(precision, device):
    x = randn((8, 64, 56, 56), device, getattr(torch, precision), channels_last=True).requires_grad_()
    dy = randn((8, 64, 28, 28), device, x.dtype, channels_last=True)
    for window, padding in ((2, 0), (3, 1)):
        pool = functools.partial(max_pool2d, x, window, 2, padding)
        yield f"{window=}", functools.partial(with_gradients, pool, [x], dy)


def bytes_of(dense):
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def any_bit_changes(call, repeats):
    """The answer stays on the device. Comparing wipes each output, so the next cannot inherit its bits."""
    first = [bytes_of(output) for output in call()]
    changed = [torch.zeros_like(bits) for bits in first]
    for _ in range(repeats):
        for output, bits, so_far in zip(call(), first, changed, strict=True):
            so_far.bitwise_or_(bytes_of(output).bitwise_xor_(bits))
    return torch.cat(changed).bool().any()


KERNELS = {
    **{
        f"{name}-{precision}": functools.partial(convolutions, name, precision)
        for name, precision in [
            *itertools.product(BUSY_SHAPES, ["bfloat16"]),
            *itertools.product(("pointwise", "igemm_sm90"), ["tf32"]),
            ("igemm_tiled", "float32"),
        ]
    },
    "norm-bfloat16": functools.partial(norm_passes, "bfloat16"),
    "norm-float32": functools.partial(norm_passes, "float32"),
    "pool-bfloat16": functools.partial(poolings, "bfloat16"),
}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("repeats", [5, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", KERNELS)
def test_repeats_give_the_same_bits_on_cuda(family, repeats):
    changes = {label: any_bit_changes(call, repeats) for label, call in KERNELS[family]("cuda")}
    if not changes:
        pytest.skip(f"{family} does not run on this GPU")
    unstable = list(itertools.compress(changes, torch.stack(list(changes.values())).tolist()))
    assert not unstable, "\n".join([f"{len(unstable)} of {len(changes)} launches varied:", *unstable])
