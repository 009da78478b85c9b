"""The sizes of a convolution, and the checks that derive them from PyTorch's arguments.

Three tensors take part: x [N, C, *input], w [K, C / groups, *filter] and y [N, K, *output]. Along each axis,
output position p meets input position p·stride − pad_low + r·dilation through filter tap r. A transposed
convolution has the same geometry, read from y to x.
"""

import math
import operator
from typing import Any, NamedTuple

import torch

from torch_miconv.problem.layout import Sizes, three_axes

# Kernels add up to three coordinates, or multiply an element count by 8 bytes, in signed 64-bit integers.
_LARGEST = 2**60 - 1


class Geometry(NamedTuple):
    n: int
    c: int
    k: int
    groups: int
    input: Sizes
    filter: Sizes
    output: Sizes
    stride: Sizes
    dilation: Sizes
    pad_low: Sizes

    @property
    def x_shape(self) -> Sizes:
        return (self.n, self.c, *self.input)

    @property
    def w_shape(self) -> Sizes:
        return (self.k, self.c // self.groups, *self.filter)

    @property
    def y_shape(self) -> Sizes:
        return (self.n, self.k, *self.output)

    @property
    def pad_high(self) -> Sizes:
        """How far the last window overhangs the input; negative where it stops short of the end."""
        axes = zip(
            self.input, self.filter, self.output, self.stride, self.dilation, self.pad_low, strict=True
        )
        return tuple((p - 1) * u + (r - 1) * d + 1 - h - low for h, r, p, u, d, low in axes)

    @property
    def has_even_padding(self) -> bool:
        """Whether `pad_low` on both sides gives the same output size."""
        return all(
            0 <= low - high < u for low, high, u in zip(self.pad_low, self.pad_high, self.stride, strict=True)
        )

    @property
    def taps(self) -> int:
        return math.prod(self.filter)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.y_shape) * (self.c // self.groups) * self.taps

    def in_3d(self) -> "Geometry":
        """The same convolution with axes of size 1 put in front."""
        sizes = (three_axes(values, 1) for values in self[4:9])
        return Geometry._make((*self[:4], *sizes, three_axes(self.pad_low, 0)))


def integer(name: str, value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"argument '{name}' must be made of ints, but found {type(value).__name__}")
    return operator.index(value)


def integers(name: str, value: Any) -> Sizes:
    """One int or several, perhaps NumPy's, as a tuple of Python's."""
    return tuple(integer(name, item) for item in (value if isinstance(value, tuple | list) else (value,)))


def _per_axis(name: str, value: int | Sizes, axes: int) -> Sizes:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, axes):
        raise RuntimeError(
            f"expected {name} to be a single integer value or a list of {axes} values to match the "
            f"convolution dimensions, but got {name}={list(values)}"
        )
    return values * (axes // len(values))


def resolve(
    input_shape: Sizes,
    weight_shape: Sizes,
    stride: int | Sizes,
    padding: int | Sizes | str,
    dilation: int | Sizes,
    groups: int,
    output_padding: int | Sizes | None = None,
) -> Geometry:
    """Check a batched call's shapes as PyTorch does. An `output_padding` marks the call as transposed."""
    axes = len(weight_shape) - 2
    if axes < 1:
        raise RuntimeError("weight should have at least three dimensions")
    if len(input_shape) != len(weight_shape):
        raise RuntimeError(
            f"Expected {axes + 2}-dimensional input for {axes + 2}-dimensional weight {list(weight_shape)}, "
            f"but got {len(input_shape)}-dimensional input of size {list(input_shape)} instead"
        )
    if groups <= 0:
        raise RuntimeError("non-positive groups is not supported")
    stride, dilation = _per_axis("stride", stride, axes), _per_axis("dilation", dilation, axes)
    n, channels, *given = input_shape
    k, group_c, *filter_ = weight_shape
    reach = [(r - 1) * d + 1 for r, d in zip(filter_, dilation, strict=True)]
    if padding == "same":
        if any(u != 1 for u in stride):
            raise RuntimeError("padding='same' is not supported for strided convolutions")
        total = tuple(max(e - 1, 0) for e in reach)
    elif padding == "valid":
        total = (0,) * axes
    elif isinstance(padding, str):
        raise RuntimeError(f"Invalid padding string: '{padding}'")
    else:
        total = tuple(2 * p for p in _per_axis("padding", padding, axes))
    if any(p < 0 for p in total):
        raise RuntimeError("negative padding is not supported")
    if min(stride) <= 0:
        raise RuntimeError("non-positive stride is not supported")
    if min(dilation) <= 0:
        raise RuntimeError("dilation should be greater than zero")
    if k < groups or k % groups:
        need = f"at least {groups}" if k < groups else f"divisible by {groups}"
        raise RuntimeError(
            f"Given groups={groups}, expected weight to be {need} at dimension 0, "
            f"but got weight of size {list(weight_shape)} instead"
        )
    expected = group_c * groups if output_padding is None else k
    if channels != expected:
        raise RuntimeError(
            f"Given groups={groups}, weight of size {list(weight_shape)}, expected input{list(input_shape)} "
            f"to have {expected} channels, but got {channels} channels instead"
        )
    if any(r == 0 for r in filter_):
        raise RuntimeError(
            f"kernel size should be greater than zero, but got a weight of size {list(weight_shape)}"
        )
    if any(h == 0 for h in given) and n != 0 and channels != 0:
        raise RuntimeError(
            f"Only zero batch or zero channel inputs are supported, but got input shape: {list(input_shape)}"
        )
    if output_padding is None:
        padded = [h + p for h, p in zip(given, total, strict=True)]
        if any(h < e for h, e in zip(padded, reach, strict=True)):
            raise RuntimeError(
                f"Calculated padded input size per channel: {padded}. Kernel size: {reach}. "
                "Kernel size can't be greater than actual input size"
            )
        input_, output = given, [(h - e) // u + 1 for h, e, u in zip(padded, reach, stride, strict=True)]
    else:
        extra = _per_axis("output_padding", output_padding, axes)
        if min(extra) < 0:
            raise RuntimeError("negative output_padding is not supported")
        if any(o >= max(u, d) for o, u, d in zip(extra, stride, dilation, strict=True)):
            raise RuntimeError("output padding must be smaller than either stride or dilation")
        padded = [(p - 1) * u + e + o for p, u, e, o in zip(given, stride, reach, extra, strict=True)]
        input_, output = [h - p for h, p in zip(padded, total, strict=True)], given
        if any(h <= 0 for h in input_):
            raise RuntimeError(f"Calculated output size per channel: {input_}. Output size is too small")
    low = tuple(p // 2 for p in total)
    geometry = Geometry(
        n, group_c * groups, k, groups, tuple(input_), tuple(filter_), tuple(output), stride, dilation, low
    )
    counts = (math.prod(max(size, 1) for size in shape) for shape in (geometry.x_shape, geometry.y_shape))
    # A symbolic size is left alone: a comparison would narrow the range that an exported program accepts.
    if any(type(size) is int and size > _LARGEST for size in (*counts, *padded, *stride, *dilation)):
        raise RuntimeError(f"the sizes of this convolution overflow 64-bit arithmetic: {geometry}")
    return geometry
