"""What the passes share: their libraries, and the tensors that they walk over."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, ParamSpec, cast

import torch
from torch import Tensor

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import NativeLaunch, Origin
from torch_miconv.passes.channel_walk import GPU_ACCESS_BYTES
from torch_miconv.problem import FLOAT_DTYPES
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import Sizes, dense_strides, is_dense, pixel_pitch, suggests_channels_last
from torch_miconv.support.torch_state import is_lazy

CACHED_PASSES = 2048
_MOST_COUNTED = 2**31  # in 32 bits, as a slice's vectors and its pitch are

_Parameters = ParamSpec("_Parameters")


def cached_pass(function: Callable[_Parameters, NativeLaunch]) -> Callable[_Parameters, NativeLaunch]:
    """Caches a function from plain data to a launch, which a launch graph can then make at other sizes."""

    @functools.lru_cache(CACHED_PASSES)
    @functools.wraps(function)
    def cached(*arguments: Any, **keywords: Any) -> NativeLaunch:
        return function(*arguments, **keywords)._replace(
            origin=None if keywords else Origin(again, arguments)
        )

    def again(inputs: object, *arguments: Any) -> NativeLaunch:
        return cached(*arguments)

    return cast(Any, cached)


class Purpose(NamedTuple):
    """The subject of a pass that only takes each sample's mean or moments, or multiplies by a gate [N, C]."""

    kind: Literal["mean", "moments", "gate"]
    frame: "Frame"


def pass_units(device: Device) -> list[Unit]:
    """Every library that the passes may load on this device."""
    norms = (enriched(unit("norm", device, dtype), rich) for dtype in FLOAT_DTYPES for rich in (False, True))
    pixel_norms = (unit("pixel_norm", device, dtype) for dtype in FLOAT_DTYPES)
    copies = [
        unit(stem, device) for stem in ("cast", "copy", "gate", "repack", "tap_sums") if device.type == "cuda"
    ]
    return [unit("statistics", device), unit("pool", device), *norms, *pixel_norms, *copies]


@functools.cache
def unit(stem: str, device: Device, dtype: torch.dtype | None = None) -> Unit:
    return Unit.of(f"cpu/{stem}.cpp" if device.type == "cpu" else f"gpu/portable/{stem}.cu", device, dtype)


def enriched(plain: Unit, rich: bool = True) -> Unit:
    """The unit whose epilogue takes alpha and beta per channel. For `norm`, it has the finishing pass."""
    return plain._replace(name=f"{plain.name}_rich", flags=(*plain.flags, "-DMICONV_RICH")) if rich else plain


class Frame(NamedTuple):
    """What the full-size tensors of a pass have in common. They are [N, C, *spatial], and not empty."""

    shape: Sizes
    channels_last: bool
    dtype: torch.dtype
    device: torch.device
    threads: int
    pitches: tuple[tuple[str, int], ...] = ()  # by name, for those that are slices; see `pitch_of`

    @staticmethod
    def of(x: Tensor, channels_last: bool) -> "Frame":
        return Frame(x.shape, channels_last, x.dtype, x.device, torch.get_num_threads())

    def strides(self, name: str) -> Sizes:
        samples, channels, *plane = self.shape
        return dense_strides((samples, dict(self.pitches).get(name, channels), *plane), self.channels_last)


def is_channels_last(x: Tensor) -> bool:
    """PyTorch has no such format for 1-D data. There it means that a pixel's channels are adjacent."""
    if x.dim() == 3:
        return bool(x.stride(1) == 1 and 1 < x.shape[1] <= x.stride(2))
    return suggests_channels_last(x.shape, x.stride())


def is_ordered(x: Tensor) -> bool:
    """Whether its axes lie in the order of one of the two formats, gaps aside. A pointwise op keeps that."""
    steps = [step for size, step in zip(x.shape, x.stride(), strict=True) if size != 1]
    return 0 not in steps and (is_channels_last(x) or all(a > b for a, b in itertools.pairwise(steps)))


def is_readable(x: Tensor, channels_last: bool) -> bool:
    """Whether it lies as every pass reads it: with no gaps and, on a GPU, aligned."""
    aligned = x.is_cpu or x.data_ptr() % GPU_ACCESS_BYTES == 0
    return aligned and is_dense(x.shape, x.stride(), channels_last) and not is_lazy(x)


def pitch_of(x: Tensor) -> int:
    """Between the pixels of a channels-last slice of channels, if a pass can read it there. Or zero."""
    if x.dim() < 3 or x.shape[1] < 2 or x.stride(1) != 1 or is_lazy(x):
        return 0
    channels, pitch = x.shape[1], pixel_pitch(x.shape, x.stride()) or 0
    aligned = (x.data_ptr() | (channels | pitch) * x.element_size()) % GPU_ACCESS_BYTES == 0
    counted = x.numel() * x.element_size() // GPU_ACCESS_BYTES < _MOST_COUNTED
    return pitch if channels < pitch < _MOST_COUNTED and (x.is_cpu or (aligned and counted)) else 0


def dense(x: Tensor, channels_last: bool) -> Tensor:
    """The tensor, or else PyTorch's copy of it, as a pass reads it."""
    if is_readable(x, channels_last):
        return x
    return x.new_empty_strided(x.shape, dense_strides(x.shape, channels_last)).copy_(x)
