"""The questions that a user can ask about one problem: `explain` and `find`."""

from typing import NamedTuple

import torch

from torch_miconv.problem import Problem
from torch_miconv.problem.device import Device
from torch_miconv.selection import database, dispatch
from torch_miconv.selection.calibration import calibrated
from torch_miconv.selection.candidates import Choice, NotApplicableError, offer, offers
from torch_miconv.selection.choose import stored_choice
from torch_miconv.selection.options import allowed_solvers, current_options, find_mode, heeds_timings
from torch_miconv.selection.search import EFFORTS, search
from torch_miconv.selection.timing import capturing
from torch_miconv.solvers.registry import solvers_for
from torch_miconv.support import text


class Verdict(NamedTuple):
    """One solver's answer. `config` is for reading: its fields may change from one release to the next."""

    solver: str
    config: str = ""
    seconds: float | None = None  # estimated in `explain`, measured in `find`; None where unknown
    workspace_bytes: int = 0
    note: str = ""
    applies: bool = True

    @staticmethod
    def of(choice: Choice, problem: Problem, seconds: float | None, note: str = "") -> "Verdict":
        return Verdict(
            choice.solver.name, text.settings(choice.settings), seconds, choice.workspace_bytes(problem), note
        )


class Verdicts(list[Verdict]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("solver", "time", "workspace", "config")]
        for solver, config, seconds, workspace_bytes, note, applies in self:
            time = "-" if seconds is None else text.duration(seconds)
            details = f"{config} ({note})".lstrip() if note else config
            rows.append((solver, time, text.size(workspace_bytes), details) if applies else (solver, note))
        return text.table(rows)


def explain(problem: Problem) -> Verdicts:
    """Every solver's verdict on a problem under the present options, with the one that would run first.

    Nothing is built or timed: the times are estimates.
    """
    options = current_options()
    stored = stored_choice(problem, options)
    try:
        choices = offers(problem, options)
    except NotApplicableError:
        choices = []
    heeds = choices and heeds_timings(options, problem.device)
    scaled = dict(calibrated(choices[0], problem, options) if heeds else ())
    choices = list(dict.fromkeys([*scaled, *choices]))
    if stored:
        choices = [stored, *(choice for choice in choices if choice.solver is not stored.solver)]
    verdicts = Verdicts()
    for choice in choices:
        estimate = scaled.get(choice, None if choice.solver.name == "torch" else choice.cost(problem))
        note = "" if verdicts else "chosen, from the tuning database" if stored else "chosen"
        verdicts.append(Verdict.of(choice, problem, estimate, note))
    for name, solver in solvers_for(problem.device).items():
        answer = offer(solver, problem, options)
        if isinstance(answer, str):
            verdicts.append(Verdict(name, note=answer, applies=False))
        elif name not in allowed_solvers(options, problem.device):
            why = "runs only when it is named" if name == "torch" else "is switched off"
            verdicts.append(Verdict(name, note=why, applies=False))
    return verdicts


def find(problem: Problem) -> Verdicts:
    """Time the solvers on a problem, store the winner, and return each one's best config, fastest first.

    This is a full search, unless the find mode is "measure". A solver that would take far too long comes
    last, with no time.
    """
    options, device = current_options(), torch.device(problem.device.type)
    if device.type not in ("cpu", "cuda") or Device.of(device) != problem.device:
        raise RuntimeError(f"cannot time a problem for {problem.device} on the current device")
    if capturing(device):
        raise RuntimeError("cannot time a problem during CUDA graph capture")
    mode = "measure" if find_mode(options) == "measure" else "search"
    trials = search(problem, options, device, EFFORTS[mode]._replace(every_solver=True))
    if trials:
        database.store(problem, options, *trials[0], mode)
        dispatch.forget_launches()
    best: dict[str, Verdict] = {}
    for choice, seconds in sorted(trials, key=lambda trial: trial.seconds):
        best.setdefault(choice.solver.name, Verdict.of(choice, problem, seconds))
    for choice in offers(problem, options):
        best.setdefault(choice.solver.name, Verdict.of(choice, problem, None, "not timed"))
    return Verdicts(best.values())
