"""Describes tensor maps, through which TMA loads boxes of a tensor. See tensor_map.h."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_miconv.native.program import Argument, View
from torch_miconv.problem import ALIGNMENT_BYTES
from torch_miconv.problem.layout import Sizes, ceil_div, even_step
from torch_miconv.solvers.gpu.sm90.windows import Window

LINE_BYTES = 128
_MAX_STEP, _BOX_SIDE = 8, 256
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # by the number of axes: the width of each corner and each tap's distance


class PixelReading(enum.IntEnum):
    ROWS = 0  # a matrix [pixels, channels]
    IM2COL_1D = 1
    IM2COL_2D = 2
    IM2COL_3D = 3
    PLANES = 4  # a matrix [channels, pixels] for each image


def _im2col_axes(sizes: Sizes, windows: Sequence[Window]) -> int:
    """How many spatial axes, from the last back, a map must describe."""
    return next((3 - i for i in (0, 1) if sizes[i] > 1 or not windows[i].is_identity(1)), 1)


def im2col_refusal(sizes: Sizes, windows: Sequence[Window]) -> str | None:
    """Why TMA cannot walk these windows over a tensor with these spatial sizes."""
    if (step := max(window.step for window in windows)) > _MAX_STEP:
        return f"needs a stride of at most {_MAX_STEP}, got {step}"
    axes = _im2col_axes(sizes, windows)
    limit = 1 << _CORNER_BITS[axes] - 1
    for size, window in zip(sizes, windows, strict=True):
        if not (
            -limit <= window.lower < limit
            and -limit <= window.upper(size) < limit
            and window.reach < 2 * limit - 1
        ):
            return (
                f"needs padding and a dilated filter that overhang a {axes}-D image by at most {limit} pixels"
            )
    return None


def even_pitch(view: View, first_axis: int) -> int | None:
    """The one stride that steps through the spatial axes, and the batch too if `first_axis` is 0, or None."""
    axes = [i for i in (0, 2, 3, 4) if i >= first_axis]
    return even_step(tuple(view.sizes[i] for i in axes), tuple(view.strides[i] for i in axes))


def _map(name: str, view: View, axes: Sequence[tuple[int, int]], box: Sizes) -> dict[str, Argument]:
    """`axes` are (size, stride), the fastest first."""
    strides = [stride * view.dtype.itemsize if size > 1 else ALIGNMENT_BYTES for size, stride in axes[1:]]
    sizes = [size for size, _ in axes]
    return {name: view, f"{name}_sizes": sizes, f"{name}_strides_bytes": strides, f"{name}_box": box}


def pixel_map(name: str, view: View, windows: Sequence[Window], lines: int) -> dict[str, Argument]:
    """Loads one line of channels for each of `lines` consecutive positions."""
    box = (LINE_BYTES // view.dtype.itemsize, lines)
    batch, channels, *spatial = zip(view.sizes, view.strides, strict=True)
    pitch = even_pitch(view, 0)
    if pitch is not None and all(map(Window.is_identity, windows, view.sizes[2:])):
        matrix = _map(name, view, [channels, (view.numel // view.sizes[1], pitch)], box)
        return {**matrix, f"{name}_reading": PixelReading.ROWS}
    order = (2, 1, 0)[: _im2col_axes(view.sizes[2:], windows)]
    return {
        **_map(name, view, [channels, *(spatial[i] for i in order), batch], box),
        f"{name}_reading": PixelReading(len(order)),
        f"{name}_lower": [windows[i].lower for i in order],
        f"{name}_upper": [windows[i].upper(view.sizes[2 + i]) for i in order],
        f"{name}_steps": [windows[i].step for i in order],
    }


def plane_map(name: str, view: View) -> dict[str, Argument]:
    """Loads one line of pixels for each of as many channels."""
    line = LINE_BYTES // view.dtype.itemsize
    batch, channels, *_ = zip(view.sizes, view.strides, strict=True)
    axes = [(math.prod(view.sizes[2:]), 1), channels, batch]
    return {**_map(name, view, axes, (line, line, 1)), f"{name}_reading": PixelReading.PLANES}


def box_map(name: str, view: View, channels: int, width: int, height: int) -> dict[str, Argument]:
    """Loads a box of one 2-D image."""
    axes = list(zip(view.sizes, view.strides, strict=True))
    return _map(name, view, [axes[i] for i in (1, 4, 3, 0)], (channels, width, height, 1))


def patch_map(
    name: str, view: View, groups: int, samples: int, pixels: int, lines: int
) -> dict[str, Argument]:
    """One line of a group's channels, for each of `lines` of a sample's evenly spaced `pixels`."""
    channels, pitch = view.sizes[1] // groups, even_pitch(view, 0) or 0
    axes = [(channels, 1), (pixels, pitch), (samples, pixels * pitch), (groups, channels)]
    return _map(name, view, axes, (LINE_BYTES // view.dtype.itemsize, lines, 1, 1))


class PlaneBox(NamedTuple):
    """The pixels of one plane that a stage holds. A single row may come in `number` of TMA's boxes."""

    height: int
    width: int  # of one of those
    number: int
    steps: Sizes  # between the pixels that it takes, in height and width
    line_bytes: int
    in_squares: bool = False  # of a channels-first row, which the kernel transposes

    @staticmethod
    def of(height: int, width: int, steps: Sizes, line_bytes: int) -> "PlaneBox | None":
        most = _BOX_SIDE // steps[1]
        if height * steps[0] > _BOX_SIDE or (height > 1 and width > most) or max(steps) > _MAX_STEP:
            return None
        if width <= most:
            return PlaneBox(height, width, 1, steps, line_bytes)
        number = ceil_div(width, most - most % 8)  # each must start where the swizzle does
        return PlaneBox(1, ceil_div(width, 8 * number) * 8, number, steps, line_bytes)

    @staticmethod
    def squares(width: int, line_bytes: int) -> "PlaneBox":
        """For 16-bit values."""
        return PlaneBox(1, line_bytes // 2, ceil_div(width, line_bytes // 2), (1, 1), line_bytes, True)

    @property
    def lines(self) -> int:
        return self.height * self.width * self.number

    def map(self, name: str, view: View) -> dict[str, Argument]:
        axes = list(zip(view.sizes, view.strides, strict=True))
        height, width = self.height * self.steps[0], self.width * self.steps[1]
        box = (self.line_bytes // view.dtype.itemsize, width, height, 1, 1)
        order = (4, 1, 3, 2, 0) if self.in_squares else (1, 4, 3, 2, 0)
        return _map(name, view, [axes[i] for i in order], box) | {
            f"{name}_steps": self.steps[::-1],
            f"{name}_line_bytes": self.line_bytes,
            f"{name}_boxes": (
                self.number,
                self.height * self.width * self.line_bytes,
                width,
                self.in_squares,
            ),
        }


def weight_map(name: str, w: View, groups: int, lines: int, taps: int) -> dict[str, Argument]:
    """Loads one line of c for each of `lines` values of k, for each of `taps` taps, within one group."""
    k, c, *filter_ = w.sizes
    axes = [
        (c, 1),
        (k // groups, w.strides[0]),
        (math.prod(filter_), even_pitch(w, 2) or 0),
        (groups, k // groups * w.strides[0]),
    ]
    return _map(name, w, axes, (LINE_BYTES // w.dtype.itemsize, lines, taps, 1))
