"""Picks the solver and config for a problem."""

from typing import Any, NamedTuple

from torch_miconv.problem import Problem
from torch_miconv.selection.options import Options
from torch_miconv.solvers.base import Solver
from torch_miconv.solvers.registry import solvers_for


class NotApplicableError(RuntimeError):
    """No solver that the options allow can take the problem."""


class Choice(NamedTuple):
    solver: Solver[Any]
    config: Any


def choose(problem: Problem, options: Options) -> Choice:
    solvers = solvers_for(problem.device)
    refusals = {name: solvers[name].refusal(problem) for name in options.solvers or solvers}
    choices = [
        Choice(solvers[name], solvers[name].default_config(problem))
        for name, why in refusals.items()
        if not why
    ]
    if not choices:
        reasons = "".join(f"\n  {name}: {why}" for name, why in refusals.items())
        raise NotApplicableError(f"no solver takes {problem}{reasons}")
    return min(
        choices,
        key=lambda choice: (choice.solver.name == "naive", choice.solver.cost(problem, choice.config)),
    )
