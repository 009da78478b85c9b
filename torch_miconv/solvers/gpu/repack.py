"""Steps that copy an operand into the form which a matrix kernel reads."""

import contextlib
from collections.abc import Iterator

from torch_miconv.native.program import Program, View
from torch_miconv.passes.repacking import transpose, vector_elements
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.base import Operands


def to_channels_last(program: Program, device: Device, view: View, aligned: bool) -> View:
    """A copy with aligned pixels at an even pitch."""
    n, channels, *plane = view.sizes
    padded = ceil_div(channels, vector_elements(view)) * vector_elements(view)
    packed = program.scratch(view.dtype, (n, padded, *plane), channels_last=True)._replace(sizes=view.sizes)
    transpose(program, device, "to_channels_last", view, packed, aligned)
    return packed


def has_phases(problem: Problem) -> bool:
    return problem.direction is Direction.BACKWARD_DATA and problem.geometry.stride[-1] > 1


@contextlib.contextmanager
def phases_in_channels_last(program: Program, operands: Operands, problem: Problem) -> Iterator[None]:
    """Redirects strided backward-data's channels-first result, within the block, to a channels-last copy.

    Written directly, each phase would fill a part of every sector, which is several times slower than that.
    """
    result, residual = operands.result, operands.epilogue.get("residual")
    movable = result.dtype.itemsize <= 4 and result.sizes[1] % vector_elements(result) == 0
    if not (has_phases(problem) and movable) or result.strides[1] == 1 or problem.epilogue.keep_sums:
        yield
        return
    if isinstance(residual, View):  # each element is read before it is written, so one copy serves as both
        operands.result = operands.epilogue["residual"] = to_channels_last(
            program, problem.device, residual, problem.aligned
        )
    else:
        operands.result = program.scratch(result.dtype, result.sizes, channels_last=True)
    yield
    transpose(program, problem.device, "from_channels_last", result, operands.result, aligned=True)
