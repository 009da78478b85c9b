"""The float64 reference, and the error that a result may have against it."""

import copy

import torch

from torch_miconv.support import accuracy

BOUNDS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
TF32_BOUND = 1e-3
DTYPES = tuple(BOUNDS)


def in_float64(value):
    """A float64 copy of a tensor (a new leaf) or of a module. Anything else comes back as it is."""
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).double()
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().to(torch.float64, copy=True).requires_grad_(value.requires_grad)
    return value


def reference(function, *args, **kwargs):
    """What a stock function or module gives in float64."""
    return in_float64(function)(*map(in_float64, args), **{k: in_float64(v) for k, v in kwargs.items()})


def relative_error(result, expected):
    assert result.shape == expected.shape
    return accuracy.relative_error(result, expected.double())


def assert_close(result, expected, bound=None, what=""):
    """The bound defaults to that of one convolution in the result's dtype. A NaN fails."""
    bound = BOUNDS[result.dtype] if bound is None else bound
    error = relative_error(result, expected)
    assert error <= bound, f"relative error {error:.3g} exceeds {bound:.3g} {what}"
