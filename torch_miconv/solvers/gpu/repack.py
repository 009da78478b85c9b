"""Steps that copy an operand into the form which a matrix kernel reads."""

import contextlib
import functools
import math
from collections.abc import Iterator

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument, Program, View
from torch_miconv.problem import ALIGNMENT_BYTES, Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div, is_dense
from torch_miconv.solvers.base import Operands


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


def _transpose(
    program: Program, device: Device, kernel: str, loose: View, packed: View, aligned: bool
) -> None:
    vector, plane = vector_elements(loose), math.prod(loose.sizes[2:])
    run = next(
        (run for run in (vector, 4) if aligned and plane % run == 0 and has_aligned_planes(loose, run)), 1
    )
    # A warp's lanes spread over channels, for whole lines of the one tensor, and over pixels, for whole
    # sectors of the other.
    lanes = 8 if loose.strides[1] == 1 else 2 if run == 1 else 4 if kernel.startswith("from") else 8
    vectors = ceil_div(loose.sizes[1], vector)
    repack(program, device, kernel, loose, packed, run=run, lanes=min(lanes, 1 << (vectors - 1).bit_length()))


def to_channels_last(program: Program, device: Device, view: View, aligned: bool) -> View:
    """A copy with aligned pixels at an even pitch."""
    n, channels, *plane = view.sizes
    padded = ceil_div(channels, vector_elements(view)) * vector_elements(view)
    packed = program.scratch(view.dtype, (n, padded, *plane), channels_last=True)._replace(sizes=view.sizes)
    _transpose(program, device, "to_channels_last", view, packed, aligned)
    return packed


@contextlib.contextmanager
def phases_in_channels_last(program: Program, operands: Operands, problem: Problem) -> Iterator[None]:
    """Redirects strided backward-data's channels-first result, within the block, to a channels-last copy.

    Written directly, each phase would fill a part of every sector, which is several times slower than that.
    """
    result, residual = operands.result, operands.epilogue.get("residual")
    phased = problem.direction is Direction.BACKWARD_DATA and problem.geometry.stride[-1] > 1
    movable = result.dtype.itemsize <= 4 and result.sizes[1] % vector_elements(result) == 0
    if not (phased and movable) or result.strides[1] == 1 or problem.epilogue.keep_sums:
        yield
        return
    if isinstance(residual, View):  # each element is read before it is written, so one copy serves as both
        operands.result = operands.epilogue["residual"] = to_channels_last(
            program, problem.device, residual, problem.aligned
        )
    else:
        operands.result = program.scratch(result.dtype, result.sizes, channels_last=True)
    yield
    _transpose(program, problem.device, "from_channels_last", result, operands.result, aligned=True)
