"""Direct loops with 64-bit indices and float64 sums. It takes every problem, and is the others' reference."""

from collections.abc import Sequence

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Program
from torch_miconv.problem import Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import dense_strides
from torch_miconv.solvers.base import NativeSolver, NoConfig, Operands

_FLOPS_PER_CORE = {"cpu": 2e9, "cuda": 1e10}


class Naive(NativeSolver[NoConfig]):
    name = "naive"
    device_types = ("cpu", "cuda")
    takes_empty = True

    def stores_whole(self, problem: Problem) -> bool:
        return True

    def tier(self, problem: Problem) -> int:
        return 2

    def primary_configs(self, problem: Problem) -> Sequence[NoConfig]:
        return (NoConfig(),)

    def cost(self, problem: Problem, config: NoConfig) -> float:
        return problem.geometry.flops / (_FLOPS_PER_CORE[problem.device.type] * problem.device.cores)

    def emit(self, program: Program, operands: Operands, problem: Problem, config: NoConfig) -> None:
        if operands.result.numel:
            program.step(
                self.units(problem.device)[0],
                f"naive_{problem.direction}",
                geometry=problem.geometry,
                first=operands.first,
                second=operands.second,
                result=operands.result,
                order=dense_strides(operands.result.sizes, problem.channels_last),
                **operands.epilogue,
            )

    def units(self, device: Device) -> Sequence[Unit]:
        if device.type == "cpu":
            return (Unit.of("cpu/naive.cpp", device._replace(isa="portable")),)
        return (Unit.of("gpu/portable/naive.cu", device),)
