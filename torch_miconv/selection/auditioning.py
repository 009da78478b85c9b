"""On a card that we have not measured, checks a solver at its first use, and times it beside stock."""

import dataclasses
import functools
import itertools
import random
import threading
import time
from collections.abc import Iterable
from typing import Any

import torch

from torch_miconv.native import extension
from torch_miconv.native.toolchain import BuildError
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.edge_shapes import EDGES
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.geometry import Geometry
from torch_miconv.selection import card_records, layer_classes
from torch_miconv.selection.candidates import Choice, cheapest
from torch_miconv.selection.card_records import Audition, Timing
from torch_miconv.selection.options import Options, default_solvers
from torch_miconv.selection.timing import random_inputs, seconds_per_call
from torch_miconv.solvers.base import NoConfig, Solver
from torch_miconv.solvers.naive import Naive
from torch_miconv.solvers.stock import Stock
from torch_miconv.support import torch_state
from torch_miconv.support.accuracy import error_bound, relative_error

_CHECK_SECONDS = 0.3  # after which a solver that has passed the least number of problems has passed
_LEAST_CHECKED = 4
_HOPELESS = 4.0  # a solver is not timed on a layer where its estimate is this many times the cheapest
_COPIED_BYTES = 64 << 20  # with its copy, more than the last cache of most cards

_lock = threading.RLock()
_given_up: set[object] = set()  # for want of memory or a compiler, which says nothing of the solver


def is_due(solver: Solver[Any], problem: Problem, timed: bool) -> bool:
    """Whether the solver has yet to be checked for this problem or, if that is asked, to be timed."""
    if not card_records.is_unmeasured(problem.device) or isinstance(solver, Naive | Stock):
        return False
    subject = card_records.subject_of(solver, problem)
    if not problem.geometry.flops or (problem.device, subject) in _given_up:
        return False
    known = card_records.auditions(problem.device).get(subject)
    return known is None or (timed and known.timings is None and not known.fault)


def audition(solver: Solver[Any], problem: Problem, device: torch.device, timed: bool) -> None:
    """Do what `is_due`, on tensors of its own, and store the outcome."""
    subject = card_records.subject_of(solver, problem)
    with _lock, torch_state.without_autocast():
        if not is_due(solver, problem, timed):  # another thread was first
            return
        _wait(device)  # a fault of earlier work must not count as the solver's
        try:
            known = card_records.auditions(problem.device).get(subject)
            known = known or Audition(*subject, *_check(solver, problem, device))
            card_records.store(problem.device, known)
            if timed and not known.fault:
                card_records.store(problem.device, _timed(known, solver, problem, device))
        except (BuildError, torch.OutOfMemoryError):
            _given_up.add((problem.device, subject))


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _taken(solver: Solver[Any], like: Problem, geometries: Iterable[Geometry]) -> list[Problem]:
    """In both layouts, with the direction and precision of a problem."""
    problems = (
        Problem.dense(like.direction, geometry, like.dtype, like.device, last, like.tf32)
        for geometry, last in itertools.product(geometries, (True, False))
    )
    return [problem for problem in dict.fromkeys(problems) if not solver.refusal(problem)]


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def _check(solver: Solver[Any], like: Problem, device: torch.device) -> tuple[int, str | None]:
    """How many small problems agreed with `naive`, each with the next config, and the first that did not."""
    problems = _taken(solver, like, (*EDGES, *(g._replace(n=1) for g in layer_classes.PROBES)))
    random.Random(0).shuffle(problems)
    spent, fused = 0.0, Epilogue(like.dtype, add="before", activation="silu")
    for turn, problem in enumerate(problems):
        if turn >= _LEAST_CHECKED and spent > _CHECK_SECONDS:
            return turn, None
        with_epilogue = dataclasses.replace(problem, epilogue=fused)
        if (
            turn % 2
            and like.direction is not Direction.BACKWARD_WEIGHTS
            and not solver.refusal(with_epilogue)
        ):
            problem = with_epilogue
        configs = solver.configs(problem)
        choice, judge = Choice(solver, configs[turn % len(configs)]), Choice(Naive(), NoConfig())
        extension.libraries([*choice.units(problem), *judge.units(problem)])
        began, inputs = time.perf_counter(), random_inputs(problem, device)
        expected = judge.solver.prepare(problem, judge.config)(inputs)[0]
        _wait(device)
        try:
            result = solver.prepare(problem, choice.config)(inputs)[0]
            error = relative_error(result, expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as fault:  # whatever it is, the solver does not work here
            return turn, f"{choice}: {problem}: {_first_line(fault)}"
        if not error <= error_bound(problem.dtype, problem.tf32):
            return turn, f"{choice}: {problem}: error {error:.1e}"
        spent += time.perf_counter() - began
    return len(problems), None


def _seconds(choice: Choice, problem: Problem, device: torch.device) -> float:
    call = functools.partial(choice.solver.prepare(problem, choice.config), random_inputs(problem, device))
    call()
    return seconds_per_call(call, device)


@functools.cache  # for the next solver of the class
def _stock_seconds(problem: Problem, device: torch.device) -> float | None:
    try:
        return _seconds(Choice(Stock(), NoConfig()), problem, device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # MIOpen lacks kernels for some cards and dtypes
        return None


@functools.cache
def _seconds_per_byte(device: torch.device) -> float:
    source, copy = torch.zeros(2, _COPIED_BYTES // 4, dtype=torch.float32, device=device)
    return seconds_per_call(lambda: copy.copy_(source), device) / (2 * _COPIED_BYTES)


def _timed(known: Audition, solver: Solver[Any], like: Problem, device: torch.device) -> Audition:
    rows: dict[str, list[tuple[float, float, float]]] = {}
    for problem in _taken(solver, like, layer_classes.PROBES):
        choice = Choice(solver, solver.default_config(problem))
        best = cheapest(problem, Options(default_solvers()))
        if choice.cost(problem) > _HOPELESS * best.cost(problem):
            continue
        try:
            ours = _seconds(choice, problem, device)
        except (BuildError, torch.OutOfMemoryError):
            raise
        except Exception as fault:
            return known._replace(fault=f"{choice}: {problem}: {_first_line(fault)}")
        if stock := _stock_seconds(problem, device):
            rows.setdefault(layer_classes.class_of(problem), []).append((choice.cost(problem), ours, stock))
    sums = {
        name: [*map(sum, zip(*its, strict=True)), _seconds_per_byte(device)] for name, its in rows.items()
    }
    return known._replace(timings={name: Timing(*values) for name, values in sums.items()})
