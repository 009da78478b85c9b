"""What the GPU solvers share: the rates behind their estimates, and the limits of their indices."""

import abc
import functools
import math
from collections.abc import Sequence

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument, Program, View
from torch_miconv.passes.frame import enriched
from torch_miconv.problem import FLOAT_DTYPES, Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import accumulator_dtype
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.base import Config, NativeSolver, Operands, own_share

# Of an H100 SXM. Estimates only rank one problem's candidates, so other cards need no figures of their own.
MEMORY_BYTES_PER_SECOND = 2.7e12
FMAS_PER_CORE_SECOND = 2.2e11
LAUNCH_SECONDS = 3.7e-6
MERGING_SECONDS = 5e-6  # that a thread block of `halo` takes to merge its lanes' moments
_MATRIX_FLOPS_PER_SECOND = 6.6e14

PARTIAL_SUMS_BYTES = 56 << 20  # the most workspace that split sums may take

# Pixels, channels and weights are numbered in 32 bits, with room for padding to whole tiles.
MAX_COUNT = 2**30

MATRIX_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# The approximate exponential and division err far less than a TF32 or 16-bit product.
FAST_MATH = ("--use_fast_math", "--ftz=false")


def memory_seconds(problem: Problem, bytes_per_second: float = MEMORY_BYTES_PER_SECOND) -> float:
    return sum(map(math.prod, problem.shapes)) * problem.dtype.itemsize / bytes_per_second


def traffic_seconds(problem: Problem) -> float:
    """As `memory_seconds`, with the epilogue's own tensors."""
    epilogue = problem.epilogue
    further = sum(
        map(bool, (epilogue.add, epilogue.second_add, epilogue.second_activation, epilogue.keep_sums))
    )
    return memory_seconds(problem) + further * _result_seconds(problem)


def moments_seconds(problem: Problem) -> float:
    """Of the pass that takes the moments which a solver does not."""
    return LAUNCH_SECONDS + _result_seconds(problem)


def _result_seconds(problem: Problem) -> float:
    return math.prod(problem.shapes[2]) * problem.dtype.itemsize / MEMORY_BYTES_PER_SECOND


def repacking_seconds(program: Program) -> float:
    """Of steps that each fill some workspace."""
    return len(program.steps) * LAUNCH_SECONDS + 2 * program.workspace_bytes / MEMORY_BYTES_PER_SECOND


def overlapped(a: float, b: float, c: float = 0.0) -> float:
    """The time of activities that run side by side, and hinder each other most when they are equal."""
    return (a**4 + b**4 + c**4) ** 0.25


@functools.cache
def _kernel_unit(
    source: str, device: Device, dtype: torch.dtype, weights: bool, rich: bool, *flags: str
) -> Unit:
    """The weight gradient is built apart from the other directions, so that inference never waits for it."""
    unit = Unit.of(source, device, dtype, (f"-DMICONV_BACKWARD_WEIGHTS={weights:d}", *flags))
    return unit._replace(name=f"{unit.name}_weights") if weights else enriched(unit, rich)


def kernel_unit(source: str, problem: Problem, *flags: str) -> Unit:
    weights = problem.direction is Direction.BACKWARD_WEIGHTS
    epilogue = problem.epilogue
    rich = bool(epilogue.has_parameters or epilogue.second_add or epilogue.second_activation)
    return _kernel_unit(source, problem.device, problem.dtype, weights, rich, *flags)


def kernel_units(
    source: str, device: Device, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES, *flags: str
) -> list[Unit]:
    kinds = ((False, False), (True, False), (False, True))
    return [_kernel_unit(source, device, dtype, *kind, *flags) for dtype in dtypes for kind in kinds]


def is_hopper(device: Device) -> bool:
    return device.architecture == "sm_90"


def hopper_refusal(device: Device) -> str | None:
    return None if is_hopper(device) else f"needs a Hopper GPU (sm_90), got {device.architecture}"


def precision_refusal(problem: Problem) -> str | None:
    """Of a solver that multiplies on NVIDIA's matrix units."""
    if problem.dtype.itemsize != 2 and not problem.tf32:
        return f"needs bfloat16, float16 or float32 with TF32 allowed, got strict {problem.dtype}"
    return None


def has_sample_vectors(problem: Problem) -> bool:
    """Those are the only part of an epilogue that no fast solver does in its own store."""
    return problem.geometry.n > 1 and any(name != "statistics" for name in problem.epilogue.per_sample)


def tallied_samples(problem: Problem) -> int:
    """How many equal parts of the batch have moments of their own."""
    return problem.geometry.n if problem.epilogue.statistics and problem.epilogue.per_sample else 1


def tally_teams(problem: Problem, workers: int) -> int:
    """How many equal parts of the batch get workers of their own.

    A worker stops to merge its moments after each sample, so it should meet few.
    """
    samples = tallied_samples(problem)
    alone = workers * max(memory_seconds(problem), problem.geometry.flops / _MATRIX_FLOPS_PER_SECOND)
    divisors = (teams for teams in range(1, min(samples, workers) + 1) if samples % teams == 0)
    return min(divisors, key=lambda teams: (alone / (workers // teams) + samples * MERGING_SECONDS) / teams)


def tally_rows(
    operands: Operands, wanted: bool, samples: int, tiles: int, workers: int, teams: int = 1
) -> dict[str, Argument]:
    """For csrc/gpu/common/tally_rows.h, where each team's workers take its samples' `tiles` in turn."""
    rows = min(tiles // samples, workers)
    return {
        "tally_rows": (tiles // samples, rows),
        "moments": operands.moments(teams * samples * rows) if wanted else None,
    }


def partial_sums(program: Program, count: int, result: View) -> View:
    """Workspace for `count` partial sums of the result, each laid out as the result."""
    return program.scratch(accumulator_dtype(result.dtype), (count, result.numel))


@functools.lru_cache(1)  # each solver asks in turn
def index_refusal(problem: Problem) -> str | None:
    g = problem.geometry
    axes = zip(g.input, g.filter, g.dilation, g.stride, g.pad_low, strict=True)
    reaches = [h + p + 16 * (r * d + u) for h, r, d, u, p in axes]
    phased = problem.direction is Direction.BACKWARD_DATA
    pixels = (
        math.prod(ceil_div(h, u) * u for h, u in zip(g.input, g.stride, strict=True))
        if phased
        else math.prod(g.input)
    )
    if max(g.n * pixels, g.n * math.prod(g.output), math.prod(g.w_shape), g.c, *reaches) >= MAX_COUNT:
        return "needs fewer than 2^30 pixels and weights"
    return None


class GpuSolver(NativeSolver[Config]):
    """A solver that estimates all its configs in one go."""

    device_types = ("cuda",)

    @abc.abstractmethod
    def shape_refusal(self, problem: Problem) -> str | None:
        """Why the solver cannot take a problem that 32-bit indices can."""

    @abc.abstractmethod
    def estimate(self, problem: Problem) -> dict[Config, float]:
        """The seconds of each valid config."""

    def limits(self, problem: Problem) -> str | None:
        return index_refusal(problem) or self.shape_refusal(problem)

    def config_fits(self, problem: Problem, config: Config) -> bool:
        """For `keeps_config`, in forward and backward-data, once 32-bit indices can take the problem."""
        return False

    def keeps_config(self, problem: Problem, config: Config) -> bool:
        if problem.direction is Direction.BACKWARD_WEIGHTS or index_refusal(problem):
            return False
        return self.config_fits(problem if self.stores_whole(problem) else own_share(problem), config)

    @functools.lru_cache(16)  # noqa: B019 (solvers live as long as the process)
    def _estimates(self, problem: Problem) -> dict[Config, float]:
        return self.estimate(problem if self.stores_whole(problem) else own_share(problem))

    def primary_configs(self, problem: Problem) -> Sequence[Config]:
        return list(self._estimates(problem))

    def cost(self, problem: Problem, config: Config) -> float:
        return self._estimates(problem)[config]

    def default_config(self, problem: Problem) -> Config:
        estimates = self._estimates(problem)
        return min(estimates, key=estimates.__getitem__)
