"""A program of passes and finishers over tensors of one frame."""

import copy
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument, NativeLaunch, Program, View
from torch_miconv.passes.channel_walk import GPU_ACCESS_BYTES, plan_sample_walk, plan_walk
from torch_miconv.passes.frame import Frame, enriched, unit
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import Epilogue, accumulator_dtype
from torch_miconv.problem.layout import Sizes, dense_strides, pixel_pitch

Arguments = dict[str, Argument]
MAP_FIELDS = 4  # of float32, in csrc/gpu/common/channel_map.h

BARE: Arguments = {"scaled": True, "no_gain": True}  # an epilogue that applies none of the scalars


def finishing_pass(
    program: Program,
    device: Device,
    x: View,
    channels_last: bool,
    epilogue: Arguments,
    declare_moments: Callable[[torch.dtype, Sizes], View] | None,
) -> View | None:
    """Append the pass that applies any epilogue to x. Returns its moments, which are per sample."""
    walk = plan_sample_walk(device, x.dtype, x.sizes, channels_last)
    sizes = (x.sizes[0] * walk["chunks"], 3, x.sizes[1])
    moments = declare_moments(accumulator_dtype(x.dtype), sizes) if declare_moments else None
    program.step(enriched(unit("norm", device, x.dtype)), "finish", x=x, moments=moments, **walk, **epilogue)
    return moments


def mask_bytes(shape: Sizes, dtype: torch.dtype) -> int:
    """A ReLU's mask has a byte for each of the GPU's accesses, with a bit for each element."""
    return math.prod(shape) // (GPU_ACCESS_BYTES // dtype.itemsize)


class Mapping(NamedTuple):
    """The subject of a pass that takes its first input through an affine map and an activation, no more."""

    frame: Frame
    activation: str
    program: "PassProgram"  # whose last step does that


class PassProgram(Program):
    """Its walks keep the samples `apart`, or take the batch as one."""

    def __init__(self, frame: Frame, rich: bool = False, apart: bool = False) -> None:
        super().__init__()
        self.device, self._frame = Device.of(frame.device), frame
        self.full = (frame.dtype, tuple(frame.shape), dense_strides(frame.shape, frame.channels_last))
        self.wide = accumulator_dtype(frame.dtype)
        self.mask = (torch.uint8, (mask_bytes(frame.shape, frame.dtype),))
        self.statistics_unit = unit("statistics", self.device)
        self.norm_unit = enriched(unit("norm", self.device, frame.dtype), rich)
        batch, self.channels, *spatial = frame.shape
        self.count = batch * math.prod(spatial)
        outer, inner = (self.count, 1) if frame.channels_last else (batch, math.prod(spatial))
        self.samples = batch if apart else 1
        sizes = (outer, self.channels, inner)
        self._plan = functools.partial(plan_walk, self.device, frame.dtype, *sizes, samples=self.samples)
        self._activation: str | None = None  # of a `Mapping`

    def image(self, name: str) -> View:
        """Declare the next input, which is full-size and may be one of the frame's slices."""
        return self.input(*self.full[:2], self._frame.strides(name))

    def walk(
        self,
        library: Unit,
        kernel: str,
        arguments: Arguments,
        fields: int = 0,
        backwards: bool = False,
        light: bool = False,
        into_slice: bool = False,
    ) -> Arguments:
        """Append a pass. Returns what a finisher needs to find its partials, of `fields` values each."""
        walk = self._plan(backwards, light=light, gapped=into_slice or bool(self._frame.pitches))
        partials = (
            self.scratch(self.wide, (walk.partial_rows, fields, walk.partial_columns)) if fields else None
        )
        self.step(library, kernel, **walk.arguments, **arguments, partials=partials)
        return {"partials": partials, "adjacent": walk.adjacent}

    def normalize(self, x: View, arguments: Arguments, epilogue: Epilogue) -> None:
        """Append the pass that applies an epilogue with no moments to x."""
        writes = self._walks_destination(epilogue)
        if (epilogue._replace(destination_strides=None) if writes else epilogue).needs_finish(x.sizes[0]):
            finishing_pass(self, self.device, x, self._frame.channels_last, arguments, None)
        else:
            light = epilogue.activation in ("identity", "relu", "clipped_relu", "leaky_relu")
            self.walk(self.norm_unit, "normalize", {"x": x, **arguments}, 0, True, light, writes)
            if not (writes or epilogue.add or arguments.get("mask")):
                self._activation = epilogue.activation

    def folding(self, library: Unit) -> Program:
        """A `Mapping` that makes each sample's and channel's map in place of its result."""
        other = copy.copy(self)
        other._outputs, other._activation = [], None
        maps = other.output(torch.float32, (self._frame.shape[0], self.channels, MAP_FIELDS))
        other._outputs += self._outputs[1:]
        other.steps = [*self.steps[:-1], (library, "fold_maps", self.steps[-1][2] | {"maps": maps})]
        return other

    def load(self, label: str) -> NativeLaunch:
        launch = super().load(label)
        return (
            launch._replace(subject=Mapping(self._frame, self._activation, self))
            if self._activation
            else launch
        )

    def _walks_destination(self, epilogue: Epilogue) -> bool:
        """Whether there is one that the GPU's usual walk can write."""
        (dtype, shape, _), strides = self.full, epilogue.destination_strides
        vectors, ragged = divmod(self.channels * dtype.itemsize, GPU_ACCESS_BYTES)
        if not strides or strides[1] != 1 or not self._frame.channels_last or self.device.type == "cpu":
            return False
        pitch = pixel_pitch(shape, strides)
        return bool(pitch and not ragged and max(pitch, vectors * self.count) < 2**31)

    def input_gradient(self, arguments: Arguments, joins: bool) -> None:
        """Append a norm's last pass backward. If it `joins` another gradient, that is the next input."""
        joining = self.image("joining") if joins else None
        self.walk(self.norm_unit, "joined_" * joins + "input_gradient", arguments | {"joining": joining})

    def reduce(self, kernel: str, arguments: Arguments, library: Unit | None = None) -> None:
        sizes = {"channels": self.channels, "count": self.count, "samples": self.samples}
        self.step(
            library or self.statistics_unit, kernel, doubles=self.wide.itemsize == 8, **sizes, **arguments
        )

    def batch_statistics(self, statistics: View) -> Arguments:
        """The arguments that make a pass normalise by [3, C] statistics."""
        second_row = statistics.offset_bytes + self.channels * self.wide.itemsize
        mean = statistics._replace(strides=(0, *statistics.strides[1:]))  # the same for each sample
        return {"mean": mean, "invstd": mean._replace(offset_bytes=second_row)}
