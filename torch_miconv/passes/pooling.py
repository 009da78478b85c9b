"""Max pooling, for the windows that follow a stem: 2×2 or 3×3 at stride 2, on channels-last images."""

import functools
from typing import Any, NamedTuple

from torch_miconv.native.program import NativeLaunch, Program
from torch_miconv.passes.channel_walk import GPU_ACCESS_BYTES
from torch_miconv.passes.frame import CACHED_PASSES, Frame, unit
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import Sizes, dense_strides

STRIDE = 2
_MOST_ELEMENTS = 2**31 - 1  # the kernels count in 32 bits
_SQUARES: dict[Any, int] = {form: side for side in range(4) for form in (side, (side,), (side, side))}


class Pooling(NamedTuple):
    frame: Frame
    window: int
    padding: int
    ceil_mode: bool
    pooled_shape: Sizes


def describe(
    frame: Frame,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Pooling | None:
    """From the arguments of `max_pool2d`. None where the kernels do not apply."""
    if len(frame.shape) != 4:
        return None
    settings = (kernel_size, kernel_size if stride is None else stride, padding, dilation)
    sides = (_SQUARES.get(tuple(value) if isinstance(value, list) else value) for value in settings)
    return _pooling(frame, *sides, ceil_mode)


@functools.lru_cache(CACHED_PASSES)
def _pooling(
    frame: Frame,
    window: int | None,
    stride: int | None,
    padding: int | None,
    dilation: int | None,
    ceil_mode: bool,
) -> Pooling | None:
    batch, channels, height, width = frame.shape
    if window not in (2, 3) or padding not in (0, 1) or (stride, dilation) != (STRIDE, 1):
        return None
    if min(height, width) < window or not 0 < batch * channels * height * width <= _MOST_ELEMENTS:
        return None
    if frame.device.type == "cuda" and channels * frame.dtype.itemsize % GPU_ACCESS_BYTES:
        return None
    # Rounding up adds a window only if it starts before the far padding.
    starts = (
        min(size + 2 * padding - window + bool(ceil_mode), size + padding - 1) for size in (height, width)
    )
    pooled_shape = (batch, channels, *(last // STRIDE + 1 for last in starts))
    return Pooling(frame, window, padding, bool(ceil_mode), pooled_shape)


def _program(
    pooling: Pooling, kernel: str, inputs: tuple[str, ...], outputs: tuple[str, ...]
) -> NativeLaunch:
    frame, window, padding, _, pooled_shape = pooling
    program, views = Program(), {}
    for name in (*inputs, *outputs):
        shape = tuple(frame.shape) if name == "image" else pooled_shape
        declare = program.input if name in inputs else program.output
        views[name] = declare(frame.dtype, shape, dense_strides(shape, channels_last=True))
    program.step(unit("pool", Device.of(frame.device)), kernel, window=window, padding=padding, **views)
    return program.load(kernel)


@functools.lru_cache(CACHED_PASSES)
def forward_launch(pooling: Pooling, with_taps: bool) -> NativeLaunch:
    return _program(pooling, "max_pool", ("image",), ("pooled", "taps") if with_taps else ("pooled",))


@functools.lru_cache(CACHED_PASSES)
def backward_launch(pooling: Pooling) -> NativeLaunch:
    return _program(pooling, "max_pool_gradient", ("pooled", "taps"), ("image",))
