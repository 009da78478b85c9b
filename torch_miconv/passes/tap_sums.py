"""The GPU's kernel for chain/folding.py."""

import functools

import torch

from torch_miconv.native.program import NativeLaunch, Program
from torch_miconv.passes.frame import CACHED_PASSES, unit
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import Sizes, three_axes

MOST_ELEMENTS = 2**31 - 2**10  # the kernel counts in 32 bits, to the end of a block


@functools.lru_cache(CACHED_PASSES)
def tap_sums_launch(
    shape: Sizes, strides: Sizes, dtype: torch.dtype, device: torch.device, steps: Sizes, grows: bool
) -> NativeLaunch:
    """From (filter,) to [its flipped sums over windows of `steps`], which overhang its ends if it `grows`."""
    program = Program()
    taps = (size + (step - 1 if grows else 1 - step) for size, step in zip(shape[2:], steps, strict=True))
    source, result = program.input(dtype, shape, strides), program.output(dtype, (*shape[:2], *taps))
    library = unit("tap_sums", Device.of(device))
    program.step(library, "tap_sums", source=source, result=result, steps=three_axes(steps, 1))
    return program.load("tap_sums")
