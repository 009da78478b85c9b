"""Picks the solver and config for a problem: the stored one, else a timed one, else the cheapest estimate."""

import torch

from torch_miconv.native import extension, toolchain
from torch_miconv.problem import Problem
from torch_miconv.selection import database
from torch_miconv.selection.candidates import Choice, cheapest, offers
from torch_miconv.selection.options import Options, allowed_solvers, find_mode
from torch_miconv.selection.search import EFFORTS, search
from torch_miconv.selection.timing import capturing
from torch_miconv.solvers.gpu.igemm_triton import IgemmTriton
from torch_miconv.support import torch_state
from torch_miconv.support.notices import warn_once

_MEASURED_ARCHITECTURES = ("sm_90",)


def stored_choice(problem: Problem, options: Options) -> Choice | None:
    return None if torch_state.deterministic() else database.lookup(problem, options)


def _within_reach(problem: Problem, options: Options) -> Options:
    """With no GPU compiler, Triton stands in for the kernels that were not built beforehand."""
    device = problem.device
    if device.type != "cuda" or toolchain.gpu_compiler(device.vendor):
        return options
    choices = offers(problem, options)
    if all(map(extension.built, set(choices[0].units(problem)).difference(extension.loaded_units()))):
        return options
    if all(choice.solver.name != IgemmTriton.name for choice in choices):
        return options
    warn_once(f"{toolchain.missing_gpu_compiler(device)} Until then, convolutions run on Triton alone.")
    return options._replace(solvers=(IgemmTriton.name,))


def choose(problem: Problem, options: Options, device: torch.device) -> Choice:
    facts, mode = problem.device, find_mode(options)
    unmeasured = facts.type == "cuda" and facts.architecture not in _MEASURED_ARCHITECTURES
    if unmeasured and "torch" not in allowed_solvers(options):
        warn_once(
            f"torch_miconv's kernels have not been measured on {facts.architecture}, and may be slower than "
            "PyTorch's. To time both and keep the faster, run under "
            'torch_miconv.options(solvers=torch_miconv.solver_names(), find="measure").'
        )
    options = _within_reach(problem, options)
    if stored := stored_choice(problem, options):
        return stored
    estimated = cheapest(problem, options)
    if mode == "heuristic" or torch_state.deterministic() or capturing(device) or not problem.geometry.flops:
        return estimated
    if not (trials := search(problem, options, device, EFFORTS[mode])):
        return estimated
    database.store(problem, options, *trials[0], mode)
    return trials[0].choice
