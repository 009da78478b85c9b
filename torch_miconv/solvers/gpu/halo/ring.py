"""What both haloed-tile kernels have: a config, a library, and a ring of stages in shared memory."""

import functools
import math
from typing import NamedTuple

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.passes.frame import enriched
from torch_miconv.problem import ALIGNMENT_BYTES, Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.gpu.common import FAST_MATH
from torch_miconv.solvers.gpu.sm90.tensor_map import PlaneBox

VARIANTS = "gpu/sm90/halo.def"
GROUPS = 4  # warpgroups that multiply
SECTOR_PIXELS = 16  # squares start at a multiple of this
LINES = (32, 64, 128)  # the bytes of a pixel that a stage may hold
SHARED_BYTES, BARRIER_BYTES, MOST_STAGES = 227 << 10, 256, 8

# Of an H100 SXM under load. Shared memory hands the matrix units 128 bytes a cycle.
CYCLES_PER_SECOND = 1.65e9
FEW_STAGES = 0.15  # over their number squared, the time that is lost to waiting
STREAMING = 0.9  # the share of the usual time that traffic takes when TMA reads whole lines
_ONE_TAP = 1.2  # the same for a 1×1 layer that is not narrow
CYCLES_PER_LINE = {32: 1.5, 64: 1.6, 128: 2.2}  # that TMA takes to bring one from L2


class HaloConfig(NamedTuple):
    columns: int  # of one product, for each open plane
    blocks: int  # of 64 pixels to a warpgroup
    planes: int  # 3: a tile slides along the depth, with three planes of results open
    across: int  # blocks side by side in a tile; 0 where they are strips of one row
    line: int  # the bytes of a pixel that a stage holds; of x in backward-weights
    y_line: int = 0  # backward-weights only


def product_cycles(columns: int) -> float:
    """For 64 rows: the longer of multiplying and of reading both operands."""
    return max(columns / 2, 16 + columns / 4)


def comes_in_squares(problem: Problem, operand: int) -> bool:
    """Whether the first or second operand is a channels-first row that a tile reads where it lies."""
    g, (*outer, _) = problem.geometry, problem.shapes[operand]
    *strides, pixel_stride = (problem.first_strides, problem.second_strides)[operand]
    is_x = operand == 0 and problem.direction is not Direction.BACKWARD_DATA
    if problem.dtype.itemsize != 2 or not problem.aligned or pixel_stride != 1 or (is_x and g.stride[-1] > 1):
        return False
    return math.prod((*g.input[:-1], *g.filter[:-1], *g.output[:-1])) == 1 and all(
        size == 1 or (stride > 0 and 2 * stride % ALIGNMENT_BYTES == 0)
        for size, stride in zip(outer, strides, strict=True)
    )


def turning_cycles(box: PlaneBox) -> float:
    """That shared memory spends on transposing a box."""
    return box.in_squares * 2 * box.lines * box.line_bytes / 128


def whole_swizzles(count_bytes: int) -> int:
    return ceil_div(count_bytes, 1024) * 1024


@functools.cache
def halo_unit(
    device: Device, dtype: torch.dtype, weights: bool, moments: bool, prologue: bool = False
) -> Unit:
    flags = (f"-DMICONV_BACKWARD_WEIGHTS={weights:d}", f"-DMICONV_MOMENTS={moments:d}", *FAST_MATH)
    unit = Unit.of("gpu/sm90/halo.cu", device, dtype, (*flags, *["-DMICONV_PROLOGUE"] * prologue))
    name = unit.name + "_weights" * weights + "_moments" * moments + "_prologue" * prologue
    return enriched(unit._replace(name=name), not weights)


def streaming(problem: Problem) -> float:
    """One tap has no halo to reuse, so only a very narrow layer streams better than in the GEMM."""
    g, (first, _, result) = problem.geometry, problem.shapes
    weights = problem.direction is Direction.BACKWARD_WEIGHTS
    narrow = g.c * g.k <= 32**2 if weights else min(g.c, g.k) <= 32 and (first[1] <= 64 or result[1] <= 16)
    return STREAMING if g.taps > 1 or narrow else _ONE_TAP
