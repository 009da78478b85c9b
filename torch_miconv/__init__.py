"""Drop-in convolutions and fused blocks for PyTorch, on their own CPU and GPU kernels."""

from torch_miconv.problem import Problem
from torch_miconv.selection.choose import NotApplicableError
from torch_miconv.solvers.registry import solver_names

__all__ = ["NotApplicableError", "Problem", "solver_names"]
