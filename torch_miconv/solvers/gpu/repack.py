"""Steps that copy an operand into the form which a matrix kernel reads."""

import functools
import math

from torch_miconv.device import Device
from torch_miconv.extension import Unit
from torch_miconv.layout import ceil_div, is_dense
from torch_miconv.problem import ALIGNMENT_BYTES
from torch_miconv.program import Argument, Program, View


@functools.cache
def repack_unit(device: Device) -> Unit:
    return Unit.of("gpu/repack.cu", device)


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


def to_channels_last(program: Program, device: Device, view: View, aligned: bool) -> View:
    """A copy with aligned pixels at an even pitch."""
    n, channels, *plane = view.sizes
    vector = vector_elements(view)
    vectors = ceil_div(channels, vector)
    packed = program.scratch(view.dtype, (n, vectors * vector, *plane), channels_last=True)._replace(
        sizes=view.sizes
    )
    runs = (
        run
        for run in (vector, 4)
        if aligned and math.prod(plane) % run == 0 and has_aligned_planes(view, run)
    )
    run = next(runs, 1)
    # A warp's lanes spread over channels, for whole lines written, and over pixels, for whole sectors read.
    lanes = 2 if run == 1 and view.strides[1] != 1 else 8
    repack(
        program,
        device,
        "channels_last",
        view,
        packed,
        run=run,
        lanes=min(lanes, 1 << (vectors - 1).bit_length()),
    )
    return packed
