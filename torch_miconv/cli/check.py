"""`miconv check`: every solver and config that applies on this device, against `naive`."""

import argparse
import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_miconv.cli import installation
from torch_miconv.cli.common import UsageError, add_device, open_device
from torch_miconv.native import extension
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import EDGES
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.selection.candidates import Choice
from torch_miconv.selection.options import default_solvers
from torch_miconv.selection.timing import random_inputs
from torch_miconv.solvers.base import NoConfig
from torch_miconv.solvers.naive import Naive
from torch_miconv.solvers.registry import solvers_for
from torch_miconv.support import text
from torch_miconv.support.accuracy import error_bound, relative_error

_PRECISIONS = ("float32", "tf32", "float16", "bfloat16", "float64")
_MOST_FAILURES_SHOWN = 10


@dataclasses.dataclass
class _Tally:
    runs: int = 0
    worst: float = 0.0
    failures: list[str] = dataclasses.field(default_factory=list)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("check", help="verify every solver on this device, for a bug report")
    parser.set_defaults(run=run)
    add_device(parser)
    names = [name for name in default_solvers() if name != Naive.name]
    parser.add_argument(
        "--solvers", nargs="+", choices=names, default=names, metavar="NAME", help="default: all"
    )
    parser.add_argument("--dtypes", nargs="+", choices=_PRECISIONS, default=_PRECISIONS, help="default: all")


def _problems(device: Device, precision: str) -> Iterator[Problem]:
    """Each edge shape in each direction: plain in channels-last, and with an epilogue in channels-first."""
    dtype = getattr(torch, precision.replace("tf32", "float32"))
    for geometry, direction, last in itertools.product(EDGES, Direction, (True, False)):
        problem = Problem.dense(direction, geometry, dtype, device, last, precision == "tf32")
        fused = not last and direction is not Direction.BACKWARD_WEIGHTS
        yield (
            dataclasses.replace(problem, epilogue=Epilogue(dtype, add="before", activation="silu"))
            if fused
            else problem
        )


def _choices(problem: Problem, names: Sequence[str]) -> list[Choice]:
    solvers = (solver for name, solver in solvers_for(problem.device).items() if name in names)
    return [
        Choice(solver, config)
        for solver in solvers
        if not solver.refusal(problem)
        for config in (*solver.primary_configs(problem), *solver.spare_configs(problem))
    ]


def _check(problem: Problem, choices: list[Choice], device: torch.device, tallies: dict[str, _Tally]) -> None:
    inputs = random_inputs(problem, device)
    expected = Naive().prepare(problem, NoConfig())(inputs)[0]
    for choice in choices:
        tally = tallies[choice.solver.name]
        tally.runs += 1
        try:
            output = choice.solver.prepare(problem, choice.config)(inputs)[0]
            error = relative_error(output, expected)
            output.fill_(torch.nan)  # the next run is likely to get this memory
        except Exception as fault:  # whatever it is belongs in the report
            tally.failures.append(f"{choice}: {problem}: {str(fault).strip().splitlines()[:1]}")
            continue
        tally.worst = max(tally.worst, error)
        if not error <= error_bound(problem.dtype, problem.tf32):
            tally.failures.append(f"{choice}: {problem}: error {error:.1e}")


def run(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    device = open_device(arguments.device)
    facts = Device.of(device)
    installation.info(arguments)
    work = [
        (precision, problem, choices)
        for precision in arguments.dtypes
        if precision != "tf32" or facts.type == "cuda"
        for problem in _problems(facts, precision)
        if (choices := _choices(problem, arguments.solvers))
    ]
    if not work:
        raise UsageError(f"none of those solvers takes those dtypes on {facts}")
    extension.build(unit for _, problem, choices in work for unit in choices[0].units(problem))
    tallies: dict[str, dict[str, _Tally]] = collections.defaultdict(lambda: collections.defaultdict(_Tally))
    failures = []
    for precision, problem, choices in tqdm(work, "torch_miconv: checking", unit="problem", disable=None):
        try:
            _check(problem, choices, device, tallies[precision])
        except torch.AcceleratorError as fault:  # after which the GPU takes no more work from this process
            failures.append(f"stopped before {problem}: {fault}")
            break
    rows: list[tuple[object, ...]] = [("solver", "dtype", "runs", "worst error", "verdict")]
    for precision, by_solver in tallies.items():
        for name, tally in by_solver.items():
            verdict = f"{len(tally.failures)} FAILED" if tally.failures else "ok"
            rows.append((name, precision, tally.runs, f"{tally.worst:.1e}", verdict))
            failures += tally.failures
    print(f"\nOn {facts}, against naive:\n{text.table(rows)}", *failures[:_MOST_FAILURES_SHOWN], sep="\n")
    return 1 if failures else 0
