"""Whether a side's results differ from stock's by more than rounding explains.

A model amplifies rounding by its own factor. To learn that, stock runs again with each weight moved by the
error that one convolution may have. Unlike a run in float64, this suits a model that names its dtypes, and it
draws the same random numbers.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_miconv.comparison.workload import Results, Runner, Workload
from torch_miconv.conv.checks import autocast_dtype
from torch_miconv.problem import FLOAT_DTYPES
from torch_miconv.support.accuracy import error_bound
from torch_miconv.support.torch_state import tf32_allowed

_TRIALS, _MARGIN = 3, 3.0
LOST = 0.5  # an error this large leaves no signal


class Differences(NamedTuple):
    """Relative to the size of what was expected: for the worst output, and for all gradients as one."""

    output: float
    gradient: float

    @staticmethod
    def of(results: Results, expected: Results) -> "Differences":
        outputs = [_difference([a], [b]) for a, b in zip(results.outputs, expected.outputs, strict=False)]
        alike = len(results.outputs) == len(expected.outputs)
        worst = max(outputs, default=0.0) if alike else math.inf
        return Differences(worst, _difference(results.gradients, expected.gradients))


def _difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Values that are not finite must match. For integers, it is the root of the share that differs."""
    if [each.shape for each in results] != [each.shape for each in expected]:
        return math.inf
    error = size = 0.0
    for result, wanted in zip(results, expected, strict=True):
        if not (wanted.is_floating_point() or wanted.is_complex()):
            result, wanted = result == wanted, torch.ones_like(wanted)
        wide = torch.promote_types(wanted.dtype, torch.float64)
        result, wanted = result.to(wide), wanted.to(wide)
        same = (result == wanted) | (result.isnan() & wanted.isnan())
        error = math.hypot(error, torch.linalg.vector_norm((result - wanted).masked_fill(same, 0)))
        size = math.hypot(size, torch.linalg.vector_norm(wanted.nan_to_num(0, 0, 0)))
    if not error:
        return 0.0
    return error / size if size and not math.isnan(error) else math.inf


def bound_for(workload: Workload) -> float:
    """The error that one convolution may have in the coarsest precision in use."""
    kinds = {(autocast_dtype(t), t.is_cuda) for t in workload.tensors() if t.dtype in FLOAT_DTYPES}
    tf32 = tf32_allowed()
    bounds = (error_bound(dtype, tf32 and gpu and dtype == torch.float32) for dtype, gpu in kinds)
    return max(bounds, default=error_bound(torch.float32))


class Judge:
    def __init__(self, workload: Workload, expected: Results, rerun: Callable[[Runner], Results]) -> None:
        """`rerun` makes the calls that gave `expected`."""
        self._workload, self._expected, self._rerun = workload, expected, rerun
        self._bound = bound_for(workload)
        self._explained, self._trials = [self._bound] * 2, 0

    def verdict(self, differences: Differences, compiled: bool) -> tuple[bool | None, str]:
        """Whether the side agrees with stock. If that cannot be told, None and the reason."""
        if not any(y.nan_to_num(0, 0, 0).any() for y in self._expected.outputs):
            return None, "stock's output holds no tensor with a finite value other than zero"
        if self._explains(differences) and max(differences) < LOST:
            return True, ""
        if compiled and self._expected.drew_random_numbers:
            return None, "the model draws random numbers, and compiled code draws others"
        while self._trials < _TRIALS and not self._explains(differences):
            self._try_other_rounding()
        if not self._explains(differences):
            return False, ""
        if differences.output >= LOST:
            return None, "stock's own output changes as much with rounding, or from call to call"
        return True, ""

    def _explains(self, differences: Differences) -> bool:
        return all(found <= most for found, most in zip(differences, self._explained, strict=True))

    def _try_other_rounding(self) -> None:
        self._trials += 1
        runner, generator = Runner(self._workload), torch.Generator().manual_seed(self._trials)
        with torch.no_grad():
            for weight in runner.model.parameters():
                if weight.is_floating_point() and not nn.parameter.is_lazy(weight):
                    noise = torch.randn(weight.shape, generator=generator, device="cpu")
                    weight.addcmul_(weight.clone(), noise.to(weight), value=self._bound)
        moved = Differences.of(self._rerun(runner), self._expected)
        self._explained = [max(a, _MARGIN * b) for a, b in zip(self._explained, moved, strict=True)]
