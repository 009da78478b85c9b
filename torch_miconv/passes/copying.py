"""Copies outside autograd, which a launch graph can replay. On the CPU they are PyTorch's."""

import math

import torch
from torch import Tensor

from torch_miconv.native.launch_graph import run, run_foreign
from torch_miconv.native.program import NativeLaunch, Program, View
from torch_miconv.passes.channel_walk import GPU_ACCESS_BYTES
from torch_miconv.passes.frame import Frame, cached_pass, is_readable, pitch_of, unit
from torch_miconv.passes.repacking import has_aligned_pixels, has_aligned_planes, transpose, vector_elements
from torch_miconv.problem import FLOAT_DTYPES
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import Sizes, dense_strides, even_step, three_axes
from torch_miconv.support.torch_state import is_lazy

_MOST_ELEMENTS = 2**31 - 2**12  # the kernels count in 32 bits, to the end of a block
_MOST_STEPS = 16  # of a transposition that takes one sample at a time


def laid_out(x: Tensor, channels_last: bool) -> Tensor:
    """As `dense`."""
    if is_readable(x, channels_last):
        return x
    if _has_kernel(x, x):
        return copied(x, dense_strides(x.shape, channels_last))
    return run_foreign(lambda x: _copy_with(x, dense_strides(x.shape, channels_last)), (x,), any_size=True)[0]


def framed(channels_last: bool, **images: Tensor | None) -> tuple[Frame, list[Tensor]]:
    """Those that are given, of one shape, for a pass that reads slices of channels where they lie."""
    given = {name: x for name, x in images.items() if x is not None}
    pitches = {name: pitch for name, x in given.items() if channels_last and (pitch := pitch_of(x))}
    found = [x if name in pitches else laid_out(x, channels_last) for name, x in given.items()]
    return Frame.of(found[0], channels_last)._replace(pitches=tuple(pitches.items())), found


def _copy_with(x: Tensor, strides: Sizes) -> list[Tensor]:
    return [x.new_empty_strided(x.shape, strides).copy_(x.detach())]


def copied(x: Tensor, strides: Sizes) -> Tensor:
    """A new tensor with those strides, which leave no gaps."""
    if not _has_kernel(x, x):
        return run_foreign(lambda x: _copy_with(x, strides), (x,))[0]
    layouts = (x.shape, x.stride()), (x.shape, strides)
    return run(_launch(*layouts, x.dtype, x.device, _is_aligned(x), True), (x,))[0]


def copy_into(destination: Tensor, x: Tensor) -> None:
    """The destination is like x, or larger by a whole factor along each axis, where it repeats elements."""
    if not _has_kernel(x, destination):
        run_foreign(_copy, (x, destination), any_size=True)
        return
    layouts = (x.shape, x.stride()), (destination.shape, destination.stride())
    aligned = _is_aligned(x) and _is_aligned(destination)
    run(_launch(*layouts, x.dtype, x.device, aligned, False), (x, destination))


def _copy(x: Tensor, destination: Tensor) -> list[Tensor]:
    x, destination = x.detach(), destination.data  # which leaves autograd's count of edits as it is
    for axis in reversed(range(x.dim())):
        if (size := x.shape[axis]) != destination.shape[axis]:
            x, destination = x.unsqueeze(axis + 1), destination.unflatten(axis, (size, -1))
    destination.copy_(x)
    return []


def _has_kernel(x: Tensor, destination: Tensor) -> bool:
    fits = 1 <= x.dim() <= 5 and 0 < destination.numel() <= _MOST_ELEMENTS
    return x.is_cuda and fits and x.dtype in FLOAT_DTYPES and not is_lazy(x)


def _is_aligned(x: Tensor) -> bool:
    return x.data_ptr() % GPU_ACCESS_BYTES == 0


@cached_pass
def _launch(
    source: tuple[Sizes, Sizes],
    destination: tuple[Sizes, Sizes],
    dtype: torch.dtype,
    device: torch.device,
    aligned: bool,
    allocates: bool,
) -> NativeLaunch:
    program = Program()
    views = (
        program.input(dtype, *source),
        (program.output if allocates else program.input)(dtype, *destination),
    )
    _append_copy(program, Device.of(device), *views, aligned)
    return program.load("copy")


def _append_copy(program: Program, device: Device, source: View, destination: View, aligned: bool) -> None:
    if aligned and source.sizes == destination.sizes and source.dtype.itemsize <= 4:
        for way, loose, packed in (("to", source, destination), ("from", destination, source)):
            if parts := _transposable(loose, packed):
                for each in parts:
                    transpose(program, device, f"{way}_channels_last", *each, aligned=True)
                return
    repeats = [whole // part for whole, part in zip(destination.sizes, source.sizes, strict=True)]
    axes = sorted(
        zip(destination.sizes, repeats, source.strides, destination.strides, strict=True),
        key=lambda axis: (axis[0] > 1, -axis[3]),
    )
    axes = [axis if axis[0] > 1 else (1, 1, 0, 0) for axis in axes]
    *outer, (size, *inner) = axes
    lanes = 1
    if aligned and inner == [1, 1, 1]:
        lanes = math.gcd(vector_elements(source), size, *(step for axis in outer for step in axis[2:]))
    axes = [*((*axis[:2], axis[2] // lanes, axis[3] // lanes) for axis in outer), (size // lanes, *inner)]  # type: ignore[list-item]
    names = ("sizes", "repeats", "source_strides", "destination_strides")
    program.step(
        unit("copy", device),
        "copy",
        source=source,
        destination=destination,
        access_bytes=lanes * source.dtype.itemsize,
        **dict(zip(names, zip(*axes, strict=True), strict=True)),
    )


def _transposable(loose: View, packed: View) -> list[tuple[View, View]]:
    """The parts of a copy between the two formats as repack.cu takes them, if it does."""
    (samples, channels, *plane), vector = packed.sizes, vector_elements(packed)
    pitch = even_step(tuple(plane), packed.strides[2:])
    if loose.strides[1] == 1 or channels % vector or not pitch or not has_aligned_pixels(packed):
        return []
    packed = packed._replace(strides=(*packed.strides[:4], pitch))  # whatever the last axis's size
    is_even = samples == 1 or packed.strides[0] == pitch * math.prod(plane)
    if is_even and (samples > _MOST_STEPS or has_aligned_planes(loose, 1)):
        return [(loose, packed)]
    steps = loose.strides[0] % vector == 0 and samples <= _MOST_STEPS
    return [(_frames(loose, at), _frames(packed, at)) for at in range(samples)] if steps else []


def _frames(view: View, sample: int) -> View:
    """One sample, with its frames as the batch."""
    (_, channels, frames, *image), strides = view.sizes, view.strides
    return view._replace(
        offset_bytes=view.offset_bytes + sample * strides[0] * view.dtype.itemsize,
        sizes=(frames, channels, *three_axes(tuple(image), 1)),
        strides=(strides[2], strides[1], *three_axes(strides[3:], 0)),
    )
