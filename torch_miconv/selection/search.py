"""Finds the fastest choice for a problem by timing the candidates."""

import contextlib
import functools
import math
import time
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_miconv.native import extension
from torch_miconv.problem import Problem
from torch_miconv.selection.candidates import Choice, by_cost, offers
from torch_miconv.selection.options import Options
from torch_miconv.selection.timing import random_inputs, seconds_per_call, sustained_seconds
from torch_miconv.solvers.base import NoConfig
from torch_miconv.solvers.naive import Naive
from torch_miconv.support.accuracy import error_bound, relative_error


class Effort(NamedTuple):
    configs: int | None  # the most that are timed of each solver
    hopeless: float  # no candidate is timed whose estimate is this many times the cheapest
    budget_seconds: float  # after which only each solver's default config is still timed
    every_solver: bool = False  # time even a hopeless solver's default config, if that fits the budget


EFFORTS = {"measure": Effort(3, 4.0, 1.0), "search": Effort(None, 20.0, 10.0)}
_FINALISTS = 3
_GIVE_UP_RATIO = 2.0  # a candidate whose first sample is this many times the best gets no second


class Trial(NamedTuple):
    choice: Choice
    seconds: float


@contextlib.contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU allocator raises a plain RuntimeError.
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)):
            raise


def _candidates(problem: Problem, options: Options, effort: Effort) -> tuple[list[Choice], list[Choice]]:
    """The solvers' default choices that are worth timing, and then their other ones."""
    defaults = offers(problem, options)
    limit = effort.hopeless * defaults[0].cost(problem)

    def promising(choice: Choice) -> bool:
        rival = choice.solver.tier(problem) == defaults[0].solver.tier(problem)
        return choice.solver.name == "torch" or (rival and choice.cost(problem) <= limit)

    others = [
        choice
        for default in defaults
        for choice in by_cost(default.solver, problem, options)[: effort.configs]
        if choice != default and promising(choice)
    ]
    affordable = effort.budget_seconds / 100 if effort.every_solver else -math.inf
    firsts = [choice for choice in defaults if promising(choice) or choice.cost(problem) <= affordable]
    return firsts, sorted(others, key=lambda choice: choice.cost(problem))


def _units(problem: Problem, choices: list[Choice]) -> list[extension.Unit]:
    return [unit for choice in choices for unit in choice.units(problem)]


def units_to_time(problem: Problem, options: Options, effort: Effort) -> list[extension.Unit]:
    """The libraries that a search will need, for a caller that builds those of many problems side by side."""
    return _units(problem, _candidates(problem, options, effort)[0])


class _Bench:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.device = problem, device
        self.inputs = random_inputs(problem, device)
        self.seconds: dict[Choice, float] = {}

    def time(self, choice: Choice) -> None:
        with _unless_out_of_memory():
            launch = choice.solver.prepare(self.problem, choice.config)
            launch(self.inputs)
            hopeless = _GIVE_UP_RATIO * min(self.seconds.values(), default=math.inf)
            self.seconds[choice] = seconds_per_call(
                lambda: launch(self.inputs), self.device, hopeless=hopeless
            )

    def confirm_leaders(self, deadline: float) -> None:
        """Time the leaders again, and whatever then overtakes them, lest one lucky moment decide."""
        confirmed: set[Choice] = set()
        while time.perf_counter() < deadline:
            leaders = (choice for choice in self.ranking()[:_FINALISTS] if choice.solver.name != "naive")
            if not (choice := next((choice for choice in leaders if choice not in confirmed), None)):
                return
            confirmed.add(choice)
            with _unless_out_of_memory():
                call = functools.partial(choice.solver.prepare(self.problem, choice.config), self.inputs)
                call()
                self.seconds[choice] = sustained_seconds(call, self.device, self.seconds[choice])

    def ranking(self) -> list[Choice]:
        return sorted(self.seconds, key=lambda choice: (choice.solver.name == "naive", self.seconds[choice]))

    def result(self, choice: Choice) -> Tensor:
        outputs = choice.solver.prepare(self.problem, choice.config)(self.inputs)
        given = dict(zip(self.problem.epilogue.inputs, self.inputs[2:], strict=True))
        return given["destination"].clone() if "destination" in given else outputs[0]

    def winner_is_right(self) -> bool:
        """Whether a rival, if possible of another solver, agrees with it. `naive` settles a dispute."""
        winner, *rivals = self.ranking()
        rivals.sort(key=lambda rival: rival.solver is winner.solver)
        result = self.result(winner)
        bound = 2 * error_bound(self.problem.dtype, self.problem.tf32)  # both sides are rounded
        judges = (*rivals[:1], Choice(Naive(), NoConfig()))
        return any(relative_error(result, self.result(judge)) <= bound for judge in judges)


def search(
    problem: Problem, options: Options, device: torch.device, effort: Effort = EFFORTS["search"]
) -> list[Trial]:
    """The timed candidates, fastest first but for `naive`. Empty if memory did not suffice."""
    firsts, others = _candidates(problem, options, effort)
    extension.libraries(_units(problem, firsts))
    deadline = time.perf_counter() + effort.budget_seconds
    with _unless_out_of_memory():
        bench = _Bench(problem, device)
        for choice in firsts:
            bench.time(choice)
        for choice in others:
            if time.perf_counter() < deadline:
                bench.time(choice)
        bench.confirm_leaders(deadline)
        # A lone candidate is the heuristic's choice, which would run whatever a check said.
        while len(bench.seconds) > 1 and not bench.winner_is_right():
            wrong = bench.ranking()[0]
            warnings.warn(f"{wrong} gave a wrong result for {problem}. Please report this.", stacklevel=2)
            del bench.seconds[wrong]
        return [Trial(choice, bench.seconds[choice]) for choice in bench.ranking()]
    return []
