"""Steps of csrc/gpu/portable/repack.cu, and the layouts that they take."""

import functools
import math

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument, Program, View
from torch_miconv.problem import ALIGNMENT_BYTES
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div, is_dense


@functools.cache
def repack_unit(device: Device) -> Unit:
    return Unit.of("gpu/portable/repack.cu", device)


def repack(
    program: Program, device: Device, kernel: str, loose: View, packed: View, **arguments: Argument
) -> None:
    name = f"repack_{kernel}_{8 * loose.dtype.itemsize}"
    program.step(repack_unit(device), name, loose=loose, packed=packed, **arguments)


def vector_elements(view: View) -> int:
    return ALIGNMENT_BYTES // view.dtype.itemsize


def strides_divide(view: View, axes: tuple[int, ...], elements: int) -> bool:
    """Whether every step along those axes moves by a positive multiple of `elements`."""
    return all(view.sizes[i] == 1 or (view.strides[i] > 0 and view.strides[i] % elements == 0) for i in axes)


def has_aligned_pixels(view: View) -> bool:
    """Whether each pixel's channels are adjacent and start a whole number of vectors into the tensor."""
    return (view.strides[1] == 1 or view.sizes[1] == 1) and strides_divide(
        view, (0, 2, 3, 4), vector_elements(view)
    )


def has_aligned_planes(view: View, elements: int) -> bool:
    """Whether each channel's pixels are adjacent and start a multiple of `elements` into the tensor."""
    return is_dense((1, 1, *view.sizes[2:]), view.strides) and strides_divide(view, (0, 1), elements)


def transpose(
    program: Program, device: Device, kernel: str, loose: View, packed: View, aligned: bool, margin: int = 0
) -> None:
    """`packed` may be wider, by whole vectors. Its pixels are then zeros but for those from `margin` on."""
    vector, plane = vector_elements(loose), math.prod(loose.sizes[2:])
    run = next(
        (run for run in (vector, 4) if aligned and plane % run == 0 and has_aligned_planes(loose, run)), 1
    )
    # A warp's lanes spread over channels, for whole lines of the one tensor, and over pixels, for whole
    # sectors of the other.
    lanes = 8 if loose.strides[1] == 1 else 2 if run == 1 else 4 if kernel.startswith("from") else 8
    vectors = ceil_div(loose.sizes[1], vector)
    repack(
        program,
        device,
        kernel,
        loose,
        packed,
        run=run,
        margin=margin,
        lanes=min(lanes, 1 << (vectors - 1).bit_length()),
    )
