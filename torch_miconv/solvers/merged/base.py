"""The questions that a solver of several layers answers. selection/merging.py asks them."""

import abc
import dataclasses
import functools
import math
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument, Launch, Program, View
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import ACTIVATIONS, CHANNEL_VECTORS, Epilogue, Scalars
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import Sizes, ceil_div, is_dense
from torch_miconv.solvers.base import NoConfig, Solver
from torch_miconv.solvers.gpu.common import FAST_MATH, MAX_COUNT, is_hopper

DTYPES = (torch.bfloat16, torch.float16)
OCTET = 8  # the channels in 16 bytes
CYCLES_PER_SECOND = 1.75e9
_STEM_CHANNELS = 3
_FIELDS = (*CHANNEL_VECTORS, "add", "activation")  # of an epilogue, that the kernels have


def maps_each_pixel(g: Geometry) -> bool:
    """Whether it is a 1×1 layer with no stride, padding or groups."""
    return g.taps == g.groups == math.prod(g.stride) == 1 and g.input == g.output and not any(g.pad_low)


class Member(NamedTuple):
    """A recorded launch: a convolution, max pooling, a mean over the pixels, or a product with a gate [N, C].

    Tensors are numbered as in the recording. Images are dense, aligned and channels-last, but for
    the source of a stem, which is a convolution that `is_stem`.
    """

    kind: Literal["convolution", "stem", "pool", "mean", "gate"]
    tensors: dict[str, int]  # "source", and "gate" or else "weights" and those of the epilogue
    result: int
    layout: tuple[torch.dtype, Sizes, Sizes]  # of the result
    seconds: Callable[[], float]  # of the launch alone
    problem: Any = None  # of a convolution
    scalars: Scalars = Scalars()
    is_seen: bool = False  # whether anything outside its group reads the result
    pooling: Any = None
    seen_stride: int = 1  # if more, that reads only every so many rows and columns of a 2-D result

    @property
    def activation(self) -> str:
        """The kernels take a ReLU as one that is clipped at infinity."""
        name = self.problem.epilogue.activation
        return "clipped_relu" if name == "relu" else name

    @property
    def is_pointwise(self) -> bool:
        return self.problem is not None and maps_each_pixel(self.problem.geometry)

    @property
    def samples_pixels(self) -> bool:
        """Whether it is a 1×1 layer at any stride that meets no padding."""
        g = self.problem.geometry if self.kind == "convolution" else None
        if not g or g.taps > 1 or g.groups > 1 or any(g.pad_low):
            return False
        return bool(g.output == tuple(map(ceil_div, g.input, g.stride)))


Group = Sequence[Member]  # each is the source of the next, though the first may be its residual instead


def _ends_plainly(problem: Problem) -> bool:
    g, epilogue = problem.geometry, problem.epilogue
    dtypes = (torch.float32,) if problem.device.type == "cpu" else DTYPES
    if problem.direction is not Direction.FORWARD or problem.dtype not in dtypes:
        return False
    return (
        Epilogue(**{name: getattr(epilogue, name) for name in _FIELDS}) == epilogue
        and (epilogue.add != "after" or epilogue.activation == "identity")
        and g.k % OCTET == 0
        and all(0 < math.prod(shape) < MAX_COUNT for shape in problem.shapes)
        and is_dense(g.y_shape, problem.result_strides, True)
    )


def is_plain(problem: Problem) -> bool:
    """Whether a convolution may be a `Member`."""
    g = problem.geometry
    dense = is_dense(g.x_shape, problem.first_strides, True) and is_dense(g.w_shape, problem.second_strides)
    return problem.aligned and g.c % OCTET == 0 and dense and _ends_plainly(problem)


def is_stem(problem: Problem) -> bool:
    """Whether it takes an image's few channels at stride 2. Its operands may lie in any way."""
    g = problem.geometry
    if (
        g.c > _STEM_CHANNELS
        or (g.stride, g.dilation, g.groups) != ((2, 2), (1, 1), 1)
        or problem.epilogue.add
    ):
        return False
    operands = zip(problem.shapes, (problem.first_strides, problem.second_strides), strict=False)
    return _ends_plainly(problem) and all(sum(map(operator.mul, *each)) < MAX_COUNT for each in operands)


class GroupProgram(Program):
    """Its tensors have the recording's numbers, and one that two layers read is declared once."""

    def __init__(self) -> None:
        super().__init__()
        self.read: dict[int, View] = {}
        self.made: list[int] = []
        self.scalars: tuple[float, ...] = ()

    def tensor(self, number: int, dtype: torch.dtype, sizes: Sizes, strides: Sizes | None = None) -> View:
        if number not in self.read:
            self.read[number] = self.input(dtype, sizes, strides)
        return self.read[number]

    def source(self, layer: Member) -> View:
        problem = layer.problem
        layout = (problem.dtype, problem.shapes[0], problem.first_strides) if problem else layer.layout
        return self.tensor(layer.tensors["source"], *layout)

    def result(self, layer: Member) -> View:
        self.made.append(layer.result)
        return self.output(*layer.layout)

    def layer(self, prefix: str, layer: Member, with_residual: bool = True) -> dict[str, Argument]:
        """A convolution's weights and epilogue, for csrc/common/merged_layer.h."""
        problem, epilogue, scalars = layer.problem, layer.problem.epilogue, layer.scalars
        names = [name for name in epilogue.inputs if with_residual or name != "residual"]
        layouts = {name: epilogue.layout_of(name, *layer.layout) for name in names}
        layouts["weights"] = (problem.dtype, problem.shapes[1], problem.second_strides)
        found: dict[str, Argument] = {
            name: self.tensor(layer.tensors[name], *layouts[name]) for name in layouts
        }
        if epilogue.activation == "relu":
            scalars = scalars._replace(alpha=math.inf)
        found["scalars"] = struct.unpack(f"{len(scalars)}q", struct.pack(f"{len(scalars)}d", *scalars))
        found["activation"] = ACTIVATIONS.index(layer.activation)
        return {f"{prefix}_{name}": value for name, value in found.items()}


def folding_unit(device: Device) -> Unit:
    return Unit.of("gpu/merged/fold.cu", device)


def folded(layer: Member, unit: Unit, numbers: Iterator[int]) -> tuple[GroupProgram, Member]:
    """A program that folds a convolution's vectors into two new ones, and the layer that reads those."""
    program, epilogue, vector = GroupProgram(), layer.problem.epilogue, (torch.float32, layer.layout[1][1:2])
    names = [name for name in epilogue.inputs if name in CHANNEL_VECTORS]
    views = {
        name: program.tensor(layer.tensors[name], *epilogue.layout_of(name, *layer.layout)) for name in names
    }
    program.made, program.scalars = [next(numbers), next(numbers)], layer.scalars
    program.step(
        unit,
        "fold",
        folded_scale=program.output(*vector),
        folded_shift=program.output(*vector),
        **views,
    )
    tensors = {name: number for name, number in layer.tensors.items() if name not in names}
    epilogue = Epilogue(None, torch.float32, torch.float32, add=epilogue.add, activation=epilogue.activation)
    return program, layer._replace(
        tensors=tensors | dict(zip(("scale", "shift"), program.made, strict=True)),
        problem=dataclasses.replace(layer.problem, epilogue=epilogue),
        scalars=layer.scalars._replace(conv_scale=1.0, gain=1.0, offset=0.0),
    )


class SeveralLayers(Solver[NoConfig]):
    """It has a name and units as any solver, and refuses each single problem."""

    device_types = ("cuda",)

    def serves(self, device: Device) -> bool:
        return is_hopper(device)

    def refusal(self, problem: Problem) -> str:
        return "takes several layers of a fused model at once"

    def primary_configs(self, problem: Problem) -> Sequence[NoConfig]:
        return ()

    def cost(self, problem: Problem, config: NoConfig) -> float:
        return math.inf

    def least_cost(self, problem: Problem) -> float:
        return math.inf

    def prepare(self, problem: Problem, config: NoConfig) -> Launch:
        raise ValueError(f"{self.name} {self.refusal(problem)}")


class MergingSolver(SeveralLayers):
    """It replaces launches that have been recorded in inference."""

    source: ClassVar[str]
    activations: ClassVar[tuple[str, ...]]  # each has a unit of its own
    most_share: ClassVar[float] = 1.0  # of the separate launches' estimate, that its own may be

    @abc.abstractmethod
    def estimates(self, group: Group, device: Device) -> dict[Any, float]:
        """The seconds of each valid config. There is none if the solver does not take the group."""

    @abc.abstractmethod
    def program(self, group: Group, device: Device, config: Any) -> GroupProgram:
        """It makes the last layer's result, and each other that is seen."""

    def is_proven(self, group: Group) -> bool:
        """Whether such groups have been timed. Others are merged only where the options name the solver."""
        return True

    def unit(self, device: Device, dtype: torch.dtype, activation: str) -> Unit:
        return _unit(self.source, device, dtype, activation)

    def units(self, device: Device) -> Sequence[Unit]:
        own = (self.unit(device, dtype, name) for dtype in DTYPES for name in self.activations)
        return [*own, folding_unit(device)]

    def folding_unit(self, device: Device, group: Group) -> Unit:
        return folding_unit(device)


@functools.cache
def _unit(source: str, device: Device, dtype: torch.dtype, activation: str) -> Unit:
    flags = ("-O2",) if device.type == "cpu" else FAST_MATH
    unit = Unit.of(source, device, dtype, (*flags, f"-DMICONV_ACTIVATION={activation}"))
    return unit._replace(name=f"{unit.name}_{activation}")
