"""How far a result may lie from the exact one."""

import torch
from torch import Tensor

_BOUNDS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
_TF32_BOUND = 1e-3


def error_bound(dtype: torch.dtype, tf32: bool = False) -> float:
    """The largest `relative_error` of one convolution against float64."""
    return _TF32_BOUND if tf32 else _BOUNDS[dtype]


def relative_error(result: Tensor, expected: Tensor) -> float:
    """‖result − expected‖ / ‖expected‖. It is NaN if either holds one, so test it with `<=`."""
    wide = torch.promote_types(expected.dtype, torch.float32)
    expected = expected.detach().to(wide)
    difference = torch.linalg.vector_norm(result.detach().to(expected) - expected)
    return (difference / torch.linalg.vector_norm(expected)).item() if difference else 0.0
