"""What a card's auditions make of the estimates, and how to tell the user."""

import math
from collections.abc import Iterator

from torch_miconv.problem import Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.selection import card_records
from torch_miconv.selection.candidates import Choice, offer
from torch_miconv.selection.card_records import Timing
from torch_miconv.selection.layer_classes import class_of
from torch_miconv.selection.options import Options, allowed_solvers
from torch_miconv.solvers.gpu.common import LAUNCH_SECONDS
from torch_miconv.solvers.registry import solvers_for
from torch_miconv.solvers.stock import Stock

_STOCK_MARGIN = 1.05  # a tie goes to our kernels, which a launch graph runs without Python


def _timings(name: str, problem: Problem) -> dict[str, Timing]:
    subject = card_records.subject_of(solvers_for(problem.device)[name], problem)
    known = card_records.auditions(problem.device).get(subject)
    return (known and known.timings) or {}


def _overall(timings: dict[str, Timing]) -> Timing:
    estimated, ours, stock, seconds_per_byte = map(sum, zip(*timings.values(), strict=True))
    return Timing(estimated, ours, stock, seconds_per_byte / len(timings))


def _pass_seconds(problem: Problem, timing: Timing) -> float:
    """Of reading and writing the result again, for an epilogue that stock's convolution lacks."""
    if problem.epilogue._replace(statistics=False) == Epilogue():
        return 0.0
    return (
        LAUNCH_SECONDS + 2 * math.prod(problem.shapes[2]) * problem.dtype.itemsize * timing.seconds_per_byte
    )


def calibrated(leader: Choice, problem: Problem, options: Options) -> list[tuple[Choice, float]]:
    """The cheapest estimate and its timed rivals, stock among them, with their seconds here, fastest first.

    Empty if the leader has no timing. Where none is of the problem's class, those of all its classes serve.
    """
    if not (own := _timings(leader.solver.name, problem)):
        return []
    solvers, kind = solvers_for(problem.device), class_of(problem)
    timed = {leader: own.get(kind) or _overall(own)}
    for name in allowed_solvers(options):
        if name != leader.solver.name and (timing := _timings(name, problem).get(kind)):  # noqa: SIM102
            if isinstance(rival := offer(solvers[name], problem, options), Choice):
                timed[rival] = timing
    found = [(each, each.cost(problem) * timing.ours / timing.estimated) for each, timing in timed.items()]
    if Stock.name in allowed_solvers(options, problem.device):  # noqa: SIM102
        if isinstance(stock := offer(solvers[Stock.name], problem, options), Choice):
            timing = timed[leader]
            seconds = _STOCK_MARGIN * leader.cost(problem) * timing.stock / timing.estimated
            found.append((stock, seconds + _pass_seconds(problem, timing)))
    return sorted(found, key=lambda pair: pair[1])


def outcomes(device: Device) -> Iterator[tuple[str, str]]:
    """For `miconv info`: each audition's subject, and what came of it."""
    for subject, (*_, checked, fault, timings) in sorted(card_records.auditions(device).items()):
        speeds = [f"{name} {each.stock / each.ours:.2f}×" for name, each in (timings or {}).items()]
        against = f"; speed against PyTorch's: {', '.join(speeds)}" if speeds else ""
        yield " ".join(subject), f"SWITCHED OFF: {fault}" if fault else f"passed {checked} checks{against}"


def summary(device: Device) -> str:
    """For `report`: the outcome in one line, or nothing for a card that has had no audition."""
    if not card_records.is_unmeasured(device) or not (known := card_records.auditions(device)):
        return ""
    faults, speeds = card_records.faults(device), dict[tuple[str, ...], float]()
    for each in known.values():
        for name, timing in (each.timings or {}).items() if each.solver not in faults else ():
            key = (name, each.direction, each.precision)
            speeds[key] = max(speeds.get(key, 0.0), timing.stock / timing.ours)
    parts = []
    if passed := sorted({each.solver for each in known.values()} - set(faults)):
        parts.append(f"{', '.join(passed)} passed a check")
    if faults:
        parts.append(f"{', '.join(faults)} failed one, and cannot run")
    if lost := sorted({key[0].split()[0] for key, speed in speeds.items() if speed * _STOCK_MARGIN < 1}):
        parts.append(f"PyTorch's kernels were faster, and may run, on {', '.join(lost)} layers")
    return f"On {device.architecture}, {'; '.join(parts)}. See `miconv info`."
