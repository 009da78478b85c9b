"""Run by test_triton.py in a process of its own, since Triton reads TRITON_INTERPRET as it is imported."""

import dataclasses
import itertools
import sys

import torch
from forcing import Trials, make_problem
from solver_checks import FIRST, LAST, check_epilogue, check_integers, epilogues, one_config, rich_epilogues

from torch_miconv.problem import Direction
from torch_miconv.problem.architectures import gpu_named
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import conv
from torch_miconv.solvers.gpu import igemm_triton

SHAPES = [
    conv(2, 72, 40, (9, 8), 1),
    conv(2, 16, 8, (3, 4, 5), 1),
    conv(1, 8, 136, (4, 5), (2, 3), padding="same", dilation=(1, 2)),
    conv(2, 5, 3, (7, 8), (3, 2), stride=(2, 3), padding=(1, 2)),
    conv(1, 16, 16, (13,), 3, stride=4, padding=2, dilation=2, groups=2),
    conv(1, 3, 4, (3, 4, 5), 2, stride=(2, 1, 1), padding=(1, 0, 1)),
    conv(3, 8, 8, (200,), 2, stride=1),
]


class OnCpu(igemm_triton.IgemmTriton):
    """Plans for a GPU, while the tensors stay on the CPU."""

    def for_gpu(self, problem):
        return dataclasses.replace(problem, device=gpu_named("sm_80", 4))

    def primary_configs(self, problem):
        return super().primary_configs(self.for_gpu(problem))

    def prepare(self, problem, config):
        return super().prepare(self.for_gpu(problem), config)


solver, trials, cpu = OnCpu(), Trials(), Device("cpu")


def check_form(turn, geometry, layouts, epilogue):
    problem = make_problem(list(Direction)[turn % 2], geometry, "float32", cpu, layouts, epilogue=epilogue)
    config = one_config(solver, problem, turn)
    with trials(solver, problem, config):
        check_epilogue(solver, problem, config)


# The interpreter's bfloat16 products are wrong.
settings = itertools.cycle(itertools.product(("float16", "float32"), (LAST, FIRST)))
if sys.argv[1] == "plain":
    for turn, (geometry, direction) in enumerate(itertools.product(SHAPES, Direction)):
        precision, layouts = next(settings)
        problem = make_problem(direction, geometry, precision, cpu, layouts)
        check_integers(trials, solver, problem, [one_config(solver, problem, turn)])
    for turn, epilogue in enumerate(epilogues(problem.dtype)):
        check_form(turn, conv(2, 8, 8, (5,), 2), next(settings)[1], epilogue)
else:
    # In each of these, x and y have one shape.
    for geometry, layouts in (
        (conv(3, 8, 8, (2, 3), 1), LAST),
        (conv(2, 6, 6, (5,), 3, padding=1, groups=2), FIRST),
    ):
        forms = rich_epilogues(torch.float32, geometry.y_shape, layouts is LAST)
        for turn, epilogue in enumerate(forms, layouts is LAST):
            check_form(turn, geometry, layouts, epilogue)
trials.verdict()
print(trials.count)
