"""Max pooling of channels-last images: 2×2 or 3×3 at stride 2, and with no gradient a square at stride 1."""

import functools
from typing import Any, NamedTuple

from torch_miconv.native.program import NativeLaunch, Program
from torch_miconv.passes.channel_walk import GPU_ACCESS_BYTES
from torch_miconv.passes.frame import CACHED_PASSES, Frame, unit
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import Sizes, dense_strides

STRIDE = 2
_MOST_WINDOW = 15
MOST_ELEMENTS = 2**31 - 1  # the kernels count in 32 bits
_SQUARES: dict[Any, int] = {
    form: side for side in range(_MOST_WINDOW + 1) for form in (side, (side,), (side, side))
}


class Pooling(NamedTuple):
    frame: Frame
    window: int
    stride: int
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
    if not window or padding is None or 2 * padding > window or dilation != 1:
        return None
    if stride is None or not (stride == 1 or (stride == STRIDE and window in (2, 3))):
        return None
    if min(height, width) + 2 * padding * (stride == 1) < window or 0 in frame.shape:
        return None
    if batch * channels * (height + 1) * (width + 1) > MOST_ELEMENTS:
        return None
    if frame.device.type == "cuda" and channels * frame.dtype.itemsize % GPU_ACCESS_BYTES:
        return None
    # Rounding up adds a window only if it starts before the far padding.
    extra = 2 * padding - window + (stride - 1) * bool(ceil_mode)
    starts = (size + min(extra, padding - 1) for size in (height, width))
    pooled_shape = (batch, channels, *(last // stride + 1 for last in starts))
    return Pooling(frame, window, stride, padding, bool(ceil_mode), pooled_shape)


def _program(pooling: Pooling, kernel: str, inputs: dict[str, int], outputs: tuple[str, ...]) -> NativeLaunch:
    """The inputs come with their pitches, or with zero if they are dense."""
    frame, window, _, padding, _, pooled_shape = pooling
    program, views = Program(), {}
    for name in (*inputs, *outputs):
        shape = tuple(frame.shape) if name == "image" else pooled_shape
        declare = program.input if name in inputs else program.output
        strides = dense_strides((shape[0], inputs.get(name) or shape[1], *shape[2:]), channels_last=True)
        views[name] = declare(frame.dtype, shape, strides)
    program.step(unit("pool", Device.of(frame.device)), kernel, window=window, padding=padding, **views)
    return program.load(kernel)


@functools.lru_cache(CACHED_PASSES)
def forward_launch(pooling: Pooling, with_taps: bool, pitch: int = 0, pooled_pitch: int = 0) -> NativeLaunch:
    """From (x,) to [y, [taps]], or with a `pooled_pitch` from (x, y) to [[taps]]."""
    kernel = "max_pool" if pooling.stride == STRIDE else "max_pool_sliding"
    if pooled_pitch:
        return _program(pooling, kernel, {"image": pitch, "pooled": pooled_pitch}, ("taps",) * with_taps)
    launch = _program(pooling, kernel, {"image": pitch}, ("pooled", "taps") if with_taps else ("pooled",))
    return launch._replace(subject=None if with_taps else pooling)


@functools.lru_cache(CACHED_PASSES)
def backward_launch(pooling: Pooling, pooled_pitch: int = 0) -> NativeLaunch:
    return _program(pooling, "max_pool_gradient", {"pooled": pooled_pitch, "taps": 0}, ("image",))
