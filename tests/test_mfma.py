"""igemm_mma's AMD half on an NVIDIA card: its waves of 64 lanes, its copies through registers and its
fragments, against emulated_mfma.h. That shows its indexing, and nothing about AMD's compiler or hardware."""

import dataclasses
import functools
import itertools
import zlib
from pathlib import Path

import pytest
import torch
from forcing import Trials, all_configs, make_problem
from solver_checks import FIRST, LAST, check_epilogue, check_integers, epilogues, one_config

from torch_miconv.native import extension, toolchain
from torch_miconv.problem import Direction
from torch_miconv.problem.architectures import gpu_named
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import EDGES
from torch_miconv.solvers.gpu.igemm_mma import IgemmMma
from torch_miconv.solvers.gpu.mma.gemm import variants

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available() or torch.version.hip, reason="needs an NVIDIA GPU"),
]

HEADER = Path(__file__).with_name("emulated_mfma.h")


@functools.cache
def ported(unit, card):
    """An AMD card's unit, for this card. The macro's value makes a change to the header rebuild it."""
    own = unit.flags[len(toolchain.target_flags(unit.device)) :]
    if "igemm_mma" not in unit.source:
        return extension.Unit.of(unit.source, card, flags=own)
    emulation = (f"-DMICONV_EMULATED_MFMA={zlib.crc32(HEADER.read_bytes())}", "-include", str(HEADER))
    return extension.Unit.of(unit.source, card, flags=(*own, *emulation))._replace(
        name=f"{unit.name}_emulated"
    )


class Emulated(IgemmMma):
    def program(self, problem, config):
        program, card = super().program(problem, config), Device.of(torch.device("cuda"))
        program.steps = [(ported(unit, card), kernel, arguments) for unit, kernel, arguments in program.steps]
        return program


@pytest.mark.parametrize("direction", Direction, ids=str)
@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_every_variant_on_cuda(precision, direction):
    solver, trials, seen = Emulated(), Trials(), set()
    for turn, (geometry, layout) in enumerate(itertools.product(EDGES, (LAST, FIRST))):
        problem = make_problem(direction, geometry, precision, gpu_named("gfx90a", 3), layout)
        if solver.refusal(problem):
            continue
        configs = all_configs(solver, problem)
        kinds = {(config[:4], config.splits > 1, config.persistent): config for config in configs}
        new = [config for kind, config in kinds.items() if kind not in seen]
        seen.update(kinds)
        for config in new or [one_config(solver, problem, turn)]:
            check_integers(trials, solver, problem, [config])
            if direction is not Direction.BACKWARD_WEIGHTS:
                forms = epilogues(problem.dtype)
                fused = dataclasses.replace(problem, epilogue=forms[trials.count // 2 % len(forms)])
                with trials(solver, fused, config):
                    check_epilogue(solver, fused, config)
    trials.verdict()
    assert {kind[0] for kind in seen} == {v[:4] for v in variants()}
