"""Everything that the choice of a kernel depends on, as frozen data."""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import TypeVar

import torch

from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.geometry import Geometry, integer, integers, resolve
from torch_miconv.problem.layout import Sizes, dense_strides, is_dense, suggests_channels_last
from torch_miconv.support import torch_state

FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
ALIGNMENT_BYTES = 16

T = TypeVar("T")


class Direction(enum.StrEnum):
    """Which of x, w and y is computed from the other two, its operands."""

    FORWARD = "forward"
    BACKWARD_DATA = "backward_data"
    BACKWARD_WEIGHTS = "backward_weights"

    @classmethod
    def _missing_(cls, value: object) -> "Direction":
        for direction in cls:
            if str(value).lower().replace("-", "_") == direction:
                return direction
        raise ValueError(f"unknown direction {value!r}: valid are {', '.join(cls)}")

    def by_role(self, x: T, w: T, y: T) -> tuple[T, T, T]:
        """(x, w, y) as (first operand, second operand, result)."""
        if self is Direction.FORWARD:
            return x, w, y
        return (y, w, x) if self is Direction.BACKWARD_DATA else (x, y, w)

    def by_name(self, first: T, second: T, result: T) -> tuple[T, T, T]:
        """The inverse of `by_role`. Each direction swaps at most one pair, so it is the same permutation."""
        return self.by_role(first, second, result)


@dataclasses.dataclass(frozen=True)
class Problem:
    """One direction of one convolution on one kind of device. Its fields are internal."""

    direction: Direction
    geometry: Geometry
    dtype: torch.dtype
    device: Device
    first_strides: Sizes  # of the operands, in elements; anything goes
    second_strides: Sizes
    channels_last: bool  # of the result, which is dense
    aligned: bool = True  # whether the operands and the residual start at multiples of ALIGNMENT_BYTES
    tf32: bool = False
    epilogue: Epilogue = Epilogue()  # noqa: RUF009

    @functools.cached_property
    def shapes(self) -> tuple[Sizes, Sizes, Sizes]:
        """Of the first operand, the second and the result."""
        g = self.geometry
        return self.direction.by_role(g.x_shape, g.w_shape, g.y_shape)

    @property
    def result_strides(self) -> Sizes:
        return dense_strides(self.shapes[2], self.channels_last)

    @staticmethod
    def dense(
        direction: Direction,
        g: Geometry,
        dtype: torch.dtype,
        device: Device,
        channels_last: bool,
        tf32: bool = False,
    ) -> "Problem":
        """With all three tensors dense in one format. PyTorch has no channels-last format in 1-D."""
        last = channels_last and len(g.input) > 1
        first, second, _ = (
            dense_strides(s, last) for s in direction.by_role(g.x_shape, g.w_shape, g.y_shape)
        )
        return Problem(direction, g, dtype, device, first, second, last, tf32=tf32)

    @staticmethod
    def from_tensors(
        x: torch.Tensor,
        weight: torch.Tensor,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        *,
        direction: str = "forward",
    ) -> "Problem":
        """One direction of the convolution of `x` by `weight`."""
        if not 3 <= weight.dim() <= 5:
            raise RuntimeError(f"weight should have 3 to 5 dimensions, but has size {list(weight.shape)}")
        if x.dim() == weight.dim() - 1:
            x = x.unsqueeze(0)
        if (x.dtype, x.device) != (weight.dtype, weight.device):
            raise RuntimeError(
                f"Input type ({x.dtype} on {x.device}) and weight type ({weight.dtype} on {weight.device}) "
                "should be the same"
            )
        way = Direction(direction)
        pad = padding if isinstance(padding, str) else integers("padding", padding)
        geometry = resolve(
            x.shape,
            weight.shape,
            integers("stride", stride),
            pad,
            integers("dilation", dilation),
            integer("groups", groups),
        )
        channels_last = result_is_channels_last(
            x.shape, x.stride(), x.dtype, x.device, weight.shape, weight.stride()
        )
        first, second, _ = way.by_role(
            x.stride(), weight.stride(), dense_strides(geometry.y_shape, channels_last)
        )
        if way is Direction.BACKWARD_WEIGHTS:
            channels_last = suggests_channels_last(weight.shape, weight.stride())
        operands = way.by_role(x, weight, None)[:2]
        aligned = all(each is None or each.data_ptr() % ALIGNMENT_BYTES == 0 for each in operands)
        tf32 = x.is_cuda and x.dtype == torch.float32 and torch_state.tf32_allowed()
        return Problem(
            way, geometry, x.dtype, Device.of(x.device), first, second, channels_last, aligned, tf32
        )

    def __str__(self) -> str:
        g = self.geometry
        axes = {
            "input": g.input,
            "filter": g.filter,
            "stride": g.stride,
            "pad": g.pad_low,
            "dilation": g.dilation,
        }
        sizes = " ".join(f"{name}={'x'.join(map(str, values))}" for name, values in axes.items())
        return (
            f"{self.direction} n={g.n} c={g.c} k={g.k} {sizes} groups={g.groups} "
            f"{str(self.dtype).removeprefix('torch.')} channels-{'last' if self.channels_last else 'first'} "
            f"on {self.device.isa or self.device.architecture or self.device.type}"
        )


def result_is_channels_last(
    input_shape: Sizes,
    input_strides: Sizes,
    dtype: torch.dtype,
    device: torch.device,
    weight_shape: Sizes,
    weight_strides: Sizes,
) -> bool:
    """PyTorch's rule: when the input or the weight is, except for some float64 convolutions."""
    if dtype == torch.float64 and (device.type == "cuda" or len(input_shape) == 5):
        return False
    if len(input_shape) == 3:  # PyTorch makes the input contiguous, and then both tensors images of one row
        strides = input_strides if is_dense(input_shape, input_strides) else dense_strides(input_shape)
        input_shape, input_strides = _one_row(input_shape, strides)
        weight_shape, weight_strides = _one_row(weight_shape, weight_strides)
    return any(map(suggests_channels_last, (input_shape, weight_shape), (input_strides, weight_strides)))


def _one_row(shape: Sizes, strides: Sizes) -> tuple[Sizes, Sizes]:
    return (*shape[:2], 1, shape[2]), (*strides[:2], shape[2] * strides[2], strides[2])
