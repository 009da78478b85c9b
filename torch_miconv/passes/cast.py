"""Casting an operand for autocast, and its gradient back."""

import torch
from torch import Tensor

from torch_miconv.native.program import Launch, NativeLaunch, Program
from torch_miconv.passes.frame import cached_pass, unit
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import Sizes, is_dense
from torch_miconv.support.torch_state import is_lazy


def cast_launch(x: Tensor, dtype: torch.dtype) -> Launch:
    """From (x,) to [x as `dtype`], outside autograd. A GPU's is native, so that a replay can merge it."""
    if (
        x.is_cuda
        and x.numel()
        and not is_lazy(x)
        and any(is_dense(x.shape, x.stride(), last) for last in (False, True))
    ):
        return _gpu_cast_launch(x.shape, x.stride(), x.dtype, dtype, x.device)
    return lambda inputs, scalars=(): [inputs[0].detach().to(dtype)]


@cached_pass
def _gpu_cast_launch(
    shape: Sizes, strides: Sizes, source: torch.dtype, result: torch.dtype, device: torch.device
) -> NativeLaunch:
    program = Program()
    views = {
        "source": program.input(source, shape, strides),
        "result": program.output(result, shape, strides),
    }
    program.step(unit("cast", Device.of(device)), "cast", **views)
    return program.load("cast")
