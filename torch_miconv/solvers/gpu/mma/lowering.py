"""The forms in which a convolution reaches the GEMM, and the steps that put its operands into them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

from torch_miconv.native.program import Program, View
from torch_miconv.passes import repacking
from torch_miconv.problem import ALIGNMENT_BYTES, Direction, Problem
from torch_miconv.problem.layout import Sizes, ceil_div, extent, pixel_pitch
from torch_miconv.solvers.base import Operands
from torch_miconv.solvers.gpu import repack
from torch_miconv.solvers.gpu.mma.gemm import MmaGemm

_MERGED_CHANNELS = 32  # the narrowest tile
_MOST_MERGED_CHANNELS = 256
_ONES, _ZEROS = (1, 1, 1), (0, 0, 0)
MOST_COPIES = 2**32  # that an offset can count


def groups_to_merge(problem: Problem, run: int) -> int | None:
    """As many as fit the narrowest tile, or else as few as come in whole copies. None if no number does."""
    g = problem.geometry
    c, k = g.c // g.groups, g.k // g.groups
    if g.groups == 1:
        return 1
    counts = [
        count
        for count in range(1, max(min(g.groups, _MOST_MERGED_CHANNELS // max(c, k)), 1) + 1)
        if g.groups % count == 0 and count * c % run == 0 and count * k % run == 0
        if count == 1 or count * c * problem.dtype.itemsize % ALIGNMENT_BYTES == 0
    ]
    return max((n for n in counts if n * max(c, k) <= _MERGED_CHANNELS), default=min(counts, default=None))


def _fold(
    program: Program, problem: Problem, kernel: str, loose: View, packed: View, block: Sizes = _ONES
) -> None:
    repacking.repack(program, problem.device, kernel, loose, packed, block=block, step=block, pad=_ZEROS)


def _padded(program: Program, view: View, channels: int, plane: Sizes) -> View:
    vector = repacking.vector_elements(view)
    sizes = (view.sizes[0], ceil_div(channels, vector) * vector, *plane)
    return program.scratch(view.dtype, sizes, channels_last=True)


def _readable(program: Program, problem: Problem, view: View, run: int, even: bool = False) -> View:
    """An operand as the GEMM reads it: itself, or else a copy."""
    channels = view.sizes[1]
    if channels % run:  # this copy pads with zeros
        packed = _padded(program, view, channels, view.sizes[2:])
        _fold(program, problem, "fold", view, packed)
        return packed._replace(sizes=view.sizes)
    in_place = (
        problem.aligned
        and (view.strides[1] == 1 or channels == 1)
        and repacking.strides_divide(view, (0, 2, 3, 4), run)
        and extent(view.sizes, view.strides) <= MOST_COPIES * run
        and not (even and pixel_pitch(view.sizes, view.strides) is None)
    )
    return view if in_place else repack.to_channels_last(program, problem.device, view, problem.aligned)


def _folds(problem: Problem, run: int) -> bool:
    """Whether so few channels would leave much of each copy empty, and the stride has more to put there."""
    g = problem.geometry
    strided = max(map(min, g.stride, g.filter)) > 1 and max(g.dilation) == 1
    return problem.direction is not Direction.BACKWARD_DATA and g.groups == 1 and g.c < run and strided


@contextlib.contextmanager
def lowered(program: Program, operands: Operands, problem: Problem, run: int) -> Iterator[MmaGemm]:
    """The GEMM's step belongs in the block. The steps that it needs before and after are appended here."""
    direction, g = problem.direction, problem.geometry.in_3d()
    x, w, y = direction.by_name(operands.first, operands.second, operands.result)
    given, weights = w, direction is Direction.BACKWARD_WEIGHTS
    copy_weights: Callable[[], None] | None = None
    if _folds(problem, run):  # space to depth: a 7×7 filter at stride 2 on 3 channels becomes 4×4 on 16
        block = tuple(map(min, g.stride, g.filter))
        filter_ = tuple(map(ceil_div, g.filter, block))
        image = tuple(p + r - 1 for p, r in zip(g.output, filter_, strict=True))
        x, w = (_padded(program, view, math.prod(block) * g.c, s) for view, s in ((x, image), (w, filter_)))
        repacking.repack(
            program, problem.device, "fold", operands.x, x, block=block, step=g.stride, pad=g.pad_low
        )
        g = g._replace(c=x.sizes[1], input=image, filter=filter_, stride=_ONES, pad_low=_ZEROS)
        kernel = "unfold" if weights else "fold"
        copy_weights = functools.partial(_fold, program, problem, kernel, given, w, block)
    else:
        if direction is not Direction.BACKWARD_DATA:
            x = _readable(program, problem, x, run)
        if (count := groups_to_merge(problem, run) or 1) > 1:  # into one block-diagonal filter
            group_k, g = g.k // g.groups, g._replace(groups=g.groups // count)
            w = program.scratch(problem.dtype, g.w_shape, channels_last=True)
            kernel = "from_diagonal" if weights else "to_diagonal"
            copy_weights = functools.partial(
                repacking.repack, program, problem.device, kernel, given, w, group_k=group_k
            )
        elif not weights:
            w = _readable(program, problem, w, run)
    if direction is not Direction.FORWARD:
        y = _readable(program, problem, y, run, even=weights)
    if copy_weights and not weights:
        copy_weights()
    yield MmaGemm(direction, g, *direction.by_role(x, w, y), run)
    if copy_weights and weights:
        copy_weights()
