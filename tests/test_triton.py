"""igemm_triton with no GPU: compiled for several cards, and run in Triton's interpreter."""

import dataclasses

import pytest
import torch
from processes import ROOT, python
from solver_checks import rich_epilogues

from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.architectures import ARCHITECTURES, gpu_named
from torch_miconv.problem.edge_shapes import conv
from torch_miconv.problem.epilogue import Epilogue, Scalars
from torch_miconv.solvers.gpu.igemm_triton import IgemmTriton, kernel_calls

triton = pytest.importorskip("triton")

POINTERS = dict.fromkeys(("source", "weight", "result", "residual", "bias", "x", "y"), "*bf16") | {
    "partials": "*fp32"
}


def compiled(call, architecture, pointers=POINTERS):
    from torch_miconv.solvers.gpu.triton_kernels import gemm

    kernel, amd = getattr(gemm, call.name), architecture.startswith("gfx")
    types = (
        {name: "i32" for name, value in call.arguments.items() if name.islower() and value is not None}
        | dict.fromkeys((*Scalars._fields, "second_scale"), "fp32")
        | pointers
    )
    constants = {name: call.arguments.get(name) for name in kernel.arg_names if name not in types}
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    aligned = {
        (index,): [["tt.divisibility", 16]] for index, name in enumerate(kernel.arg_names) if name in pointers
    }
    backend = ("hip", architecture) if amd else ("cuda", int(architecture.removeprefix("sm_")))
    target = triton.backends.compiler.GPUTarget(*backend, ARCHITECTURES[architecture].wave_size)
    options = {name: value for name, value in call.arguments.items() if name.startswith("num_")}
    return triton.compile(triton.compiler.ASTSource(kernel, signature, constants, aligned), target, options)


IN_CI = ("gfx1100", "sm_80")
OTHERS = (
    "gfx90a",
    "gfx942",
    "gfx950",
    "gfx1101",
    "gfx1102",
    "gfx1151",
    "gfx1200",
    "sm_103",
    "sm_110",
    "sm_121",
)


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("architecture", [*IN_CI, *(pytest.param(a, marks=pytest.mark.slow) for a in OTHERS)])
def test_kernels_use_the_matrix_units_and_fit(architecture, direction):
    card, geometry = ARCHITECTURES[architecture], conv(64, 256, 256, (28, 28), 3, stride=2, padding=1)
    problem = Problem.dense(direction, geometry, torch.bfloat16, gpu_named(architecture, 100), True)
    if direction is not Direction.BACKWARD_WEIGHTS:
        problem = dataclasses.replace(
            problem, epilogue=Epilogue(torch.bfloat16, add="before", activation="gelu")
        )
    kernel, *_ = [
        compiled(call, architecture) for call in kernel_calls(problem, IgemmTriton().default_config(problem))
    ]
    assembly = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    assert card.matrix_instruction in assembly
    assert any(wide_load in assembly for wide_load in ("load_dwordx4", "load_b128", "cp.async.cg"))
    assert kernel.metadata.shared <= 1024 * card.shared_kib


@pytest.mark.parametrize("architecture", ["gfx942", "sm_80"])
def test_rich_epilogue_compiles(architecture):
    geometry = conv(4, 64, 64, (8, 8), 1)
    problem = Problem.dense(Direction.FORWARD, geometry, torch.bfloat16, gpu_named(architecture, 100), True)
    everything = rich_epilogues(problem.dtype, geometry.y_shape, True)[-1]
    problem = dataclasses.replace(problem, epilogue=everything)
    [call] = kernel_calls(problem, IgemmTriton().default_config(problem))
    names = ("source", "weight", "sums", "second_result", "alphas", "betas")
    kernel = compiled(
        call, architecture, dict.fromkeys((*names, *set(everything.inputs) - {"alpha", "beta"}), "*bf16")
    )
    assert ARCHITECTURES[architecture].matrix_instruction in (kernel.asm.get("amdgcn") or kernel.asm["ptx"])


@pytest.mark.parametrize(("part", "runs"), [("plain", 40), ("rich_epilogue", 20)])
def test_results_in_the_interpreter(part, runs):
    script = "tests/triton_in_interpreter.py"
    assert int(python("-W", "ignore", script, part, TRITON_INTERPRET="1", PYTHONPATH=str(ROOT))) > runs
