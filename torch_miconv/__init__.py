"""Drop-in convolutions and fused blocks for PyTorch, on their own CPU and GPU kernels."""

from torch_miconv import functional, fusion
from torch_miconv.comparison.comparing import compare
from torch_miconv.fusion import FusedConv
from torch_miconv.modules import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from torch_miconv.problem import Problem
from torch_miconv.rewrite.conversion import convert, revert, reverted
from torch_miconv.rewrite.fusing import fuse
from torch_miconv.rewrite.reporting import report
from torch_miconv.selection.candidates import NotApplicableError
from torch_miconv.selection.options import options
from torch_miconv.selection.queries import explain, find
from torch_miconv.selection.tuning import tune
from torch_miconv.solvers.registry import solver_names
from torch_miconv.support import old_paths

old_paths.keep_resolving()

__version__ = "0.1.0"

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "FusedConv",
    "NotApplicableError",
    "Problem",
    "compare",
    "convert",
    "explain",
    "find",
    "functional",
    "fuse",
    "fusion",
    "options",
    "report",
    "revert",
    "reverted",
    "solver_names",
    "tune",
]
