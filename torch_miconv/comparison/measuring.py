"""The time and the memory of a call."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from torch_miconv.comparison.workload import Runner
from torch_miconv.rewrite.conversion import PLANS
from torch_miconv.selection.options import current_options, find_mode, options
from torch_miconv.support import torch_state

TIMING_SECONDS, LEAST_ROUNDS = 3.0, 5


@contextlib.contextmanager
def stock_at_its_best() -> Iterator[None]:
    """Turns cudnn.benchmark on for PyTorch, without changing our own find mode."""
    before = torch.backends.cudnn.benchmark
    with options(find=find_mode(current_options())):
        torch.backends.cudnn.benchmark = True
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = before


def wait_for(gpus: Sequence[torch.device]) -> None:
    for gpu in gpus:
        torch.cuda.synchronize(gpu)


def seconds_of(runner: Runner) -> float:
    """From idle GPUs to idle GPUs."""
    with runner.prepared() as call:
        wait_for(runner.gpus)
        start = time.perf_counter()
        call()
        wait_for(runner.gpus)
        return time.perf_counter() - start


def median_seconds(runners: Sequence[Runner], progress: Callable[[int], object]) -> list[float]:
    """The sides take turns, so that drift falls on all alike."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + TIMING_SECONDS
    while len(rounds) < LEAST_ROUNDS or time.perf_counter() < deadline:
        progress(len(rounds))
        rounds.append(list(map(seconds_of, runners)))
    return [statistics.median(side) for side in zip(*rounds, strict=True)]


def peak_bytes(runner: Runner) -> int:
    """The most that a call takes from PyTorch's allocator, beyond the model and the inputs."""
    return _peak_on_gpus(runner) if runner.gpus else _peak_on_cpu(runner)


def _peak_on_gpus(runner: Runner) -> int:
    """The allocator counts as the host asks, so there is nothing to wait for."""
    with runner.prepared() as call:
        before = sum(map(torch.cuda.memory_allocated, runner.gpus))
        for gpu in runner.gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        call()
        return sum(map(torch.cuda.max_memory_allocated, runner.gpus)) - before


def _peak_on_cpu(runner: Runner) -> int:
    """What a frozen model keeps counts too. It takes packed weights in one call, and scratch in the next."""
    every = (vars(module)[PLANS] for module in runner.model.modules() if PLANS in vars(module))
    frozen = [plans for plans in every if plans.freeze.active]
    for plans in frozen:
        plans.release()
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(runner.prepared()) for _ in range(2 if frozen else 1)]
        with torch_state.cpu_allocations() as changes:
            for call in calls:
                call()
    return max(itertools.accumulate(changes, initial=0))
