"""Picks the solver and config for a problem: the stored one, else a timed one, else the cheapest estimate."""

from typing import NamedTuple

import torch

from torch_miconv.native import extension, toolchain
from torch_miconv.problem import Problem
from torch_miconv.selection import card_records, database
from torch_miconv.selection.auditioning import audition, is_due
from torch_miconv.selection.calibration import calibrated
from torch_miconv.selection.candidates import Choice, cheapest, offer
from torch_miconv.selection.options import Options, allowed_solvers, find_mode, heeds_timings
from torch_miconv.selection.search import EFFORTS, search
from torch_miconv.selection.timing import capturing
from torch_miconv.solvers.gpu.igemm_triton import IgemmTriton
from torch_miconv.solvers.registry import solvers_for
from torch_miconv.support import torch_state
from torch_miconv.support.notices import warn_once


class _Pick(NamedTuple):
    choice: Choice
    leader: Choice | None = None  # the cheapest estimate, if its timings decide


def stored_choice(problem: Problem, options: Options) -> Choice | None:
    return None if torch_state.deterministic() else database.lookup(problem, options)


def _within_reach(problem: Problem, options: Options) -> Options:
    """With no GPU compiler, Triton stands in for the kernels that were not built beforehand."""
    device = problem.device
    if device.type != "cuda" or toolchain.gpu_compiler(device.vendor):
        return options
    needed = set(cheapest(problem, options).units(problem)).difference(extension.loaded_units())
    if all(map(extension.built, needed)) or IgemmTriton.name not in allowed_solvers(options):
        return options
    if isinstance(offer(solvers_for(device)[IgemmTriton.name], problem, options), str):
        return options
    warn_once(f"{toolchain.missing_gpu_compiler(device)} Until then, convolutions run on Triton alone.")
    return options._replace(solvers=(IgemmTriton.name,))


def _pick(problem: Problem, options: Options, device: torch.device) -> _Pick:
    options, mode = _within_reach(problem, options), find_mode(options)
    if stored := stored_choice(problem, options):
        return _Pick(stored)
    leader = cheapest(problem, options)
    times = mode != "heuristic" and not torch_state.deterministic() and not capturing(device)
    if times and is_due(leader.solver, problem, timed=False):
        return _Pick(leader)  # which is checked first
    if times and problem.geometry.flops and (trials := search(problem, options, device, EFFORTS[mode])):
        database.store(problem, options, *trials[0], mode)
        return _Pick(trials[0].choice)
    if not heeds_timings(options, problem.device):
        return _Pick(leader)
    return _Pick(next((choice for choice, _ in calibrated(leader, problem, options)), leader), leader)


def choose(problem: Problem, options: Options, device: torch.device) -> Choice:
    """On an unmeasured card, a solver auditions before its first use outside CUDA graph capture."""
    while True:
        for name, fault in card_records.faults(problem.device).items():
            warn_once(
                f"torch_miconv has switched off its solver {name}, which failed a check on this card: "
                f"{fault}. Please report this, with the output of `miconv check --solvers {name}`."
            )
        choice, leader = _pick(problem, options, device)
        solver, timed = (leader or choice).solver, leader is not None
        if not is_due(solver, problem, timed) or capturing(device):
            return choice
        audition(solver, problem, device, timed)
