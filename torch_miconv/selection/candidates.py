"""What each solver makes of a problem, without timing anything."""

import math
from typing import Any, NamedTuple

from torch_miconv.native.extension import BINDING, Unit
from torch_miconv.problem import Problem
from torch_miconv.selection import card_records
from torch_miconv.selection.options import Options, allowed_solvers
from torch_miconv.solvers.base import NativeSolver, Solver
from torch_miconv.solvers.registry import solvers_for
from torch_miconv.support import text, torch_state


class NotApplicableError(RuntimeError):
    """No solver that the options allow can take the problem."""


class Choice(NamedTuple):
    solver: Solver[Any]
    config: Any

    def cost(self, problem: Problem) -> float:
        return self.solver.cost(problem, self.config)

    def workspace_bytes(self, problem: Problem) -> int:
        return self.solver.workspace_bytes(problem, self.config)

    def fits(self, problem: Problem, options: Options) -> bool:
        return options.workspace_limit is None or self.workspace_bytes(problem) <= options.workspace_limit

    def units(self, problem: Problem) -> list[Unit]:
        """The libraries that preparing this choice would build."""
        if not isinstance(self.solver, NativeSolver):
            return []
        return [BINDING, *(step[0] for step in self.solver.program(problem, self.config).steps)]

    @property
    def settings(self) -> dict[str, int]:
        """The config as plain data."""
        return {name: int(value) for name, value in self.config._asdict().items()}

    def __str__(self) -> str:
        return f"{self.solver.name} {text.settings(self.settings)}".rstrip()


def by_cost(solver: Solver[Any], problem: Problem, options: Options) -> list[Choice]:
    """The configs that fit the workspace limit, cheapest first. Spare ones if no primary one does."""
    for configs in (solver.primary_configs, solver.spare_configs):
        choices = (Choice(solver, config) for config in configs(problem))
        if fitting := [choice for choice in choices if choice.fits(problem, options)]:
            return sorted(fitting, key=lambda choice: choice.cost(problem))
    return []


def offer(solver: Solver[Any], problem: Problem, options: Options) -> Choice | str:
    """A solver's default choice within the workspace limit, or its reason for having none."""
    if refusal := solver.refusal(problem):
        return refusal
    if fault := card_records.faults(problem.device).get(solver.name):
        return f"is switched off, since it failed a check on this card: {fault}"
    if torch_state.deterministic() and not solver.repeatable:
        return "does not repeat its results bit for bit"
    default = Choice(solver, solver.default_config(problem))
    if default.fits(problem, options):
        return default
    if others := by_cost(solver, problem, options):
        return others[0]
    return f"needs {text.size(default.workspace_bytes(problem))} of workspace, which is over workspace_limit"


def offers(problem: Problem, options: Options) -> list[Choice]:
    """The default choice of each allowed solver that applies. The first is the cheapest."""
    solvers = solvers_for(problem.device)
    answers = {
        name: offer(solvers[name], problem, options) for name in allowed_solvers(options, problem.device)
    }
    choices = [answer for answer in answers.values() if isinstance(answer, Choice)]
    if not choices:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in answers.items())
        raise NotApplicableError(f"no solver takes {problem}{reasons}")
    return sorted(choices, key=lambda choice: _rank(choice, problem))


def _rank(choice: Choice, problem: Problem) -> tuple[int, float]:
    return choice.solver.tier(problem), choice.cost(problem)


def cheapest(problem: Problem, options: Options) -> Choice:
    """The first of the `offers`, without asking a solver that cannot win."""
    solvers, best, rank = solvers_for(problem.device), None, (math.inf, math.inf)
    bounds = {
        name: (solvers[name].tier(problem), solvers[name].least_cost(problem))
        for name in allowed_solvers(options, problem.device)
    }
    for name in sorted(bounds, key=bounds.__getitem__):
        if bounds[name] < rank:
            answer = offer(solvers[name], problem, options)
            if isinstance(answer, Choice) and _rank(answer, problem) < rank:
                best, rank = answer, _rank(answer, problem)
    return best or offers(problem, options)[0]  # which raises, with every reason
