"""Picks the solver and config for a problem."""

import functools
import warnings

from torch_miconv.device import Device
from torch_miconv.problem import Problem
from torch_miconv.selection.candidates import Choice, offers
from torch_miconv.selection.options import Options, allowed_solvers

_MEASURED_ARCHITECTURES = ("sm_90",)


@functools.cache
def _warn_if_unmeasured(device: Device) -> None:
    if device.type == "cuda" and device.architecture not in _MEASURED_ARCHITECTURES:
        warnings.warn(
            f"torch_miconv's kernels have not been measured on {device.architecture}, and may be slower than "
            "PyTorch's. To time both and keep the faster, run under "
            'torch_miconv.options(solvers=torch_miconv.solver_names(), find="measure").',
            stacklevel=2,
        )


def choose(problem: Problem, options: Options) -> Choice:
    if "torch" not in allowed_solvers(options):
        _warn_if_unmeasured(problem.device)
    return offers(problem, options)[0]
