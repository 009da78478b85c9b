"""A list of kernel calls over shared buffers: described in Python once, then run by one native call."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torch_miconv.native import extension
from torch_miconv.native.extension import Unit
from torch_miconv.problem import FLOAT_DTYPES
from torch_miconv.problem.epilogue import ACTIVATIONS, Epilogue, Scalars
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import Sizes, ceil_div, dense_strides, is_dense, three_axes
from torch_miconv.support import torch_state

# Buffer slots, as in csrc/common/kernel.h: the inputs, then the outputs, then the workspace.
FIRST_OUTPUT_SLOT = 16
WORKSPACE_SLOT = 31
_SCRATCH_ALIGNMENT_BYTES = 256


class View(NamedTuple):
    """A tensor inside one of a program's buffers, always as [N, C, D, H, W]."""

    slot: int
    offset_bytes: int
    dtype: torch.dtype
    sizes: Sizes
    strides: Sizes  # in elements

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def is_dense(self, channels_last: bool = False) -> bool:
        return is_dense(self.sizes, self.strides, channels_last)


Argument = int | Sequence[int] | View | Geometry | None
Layout = tuple[Sizes, Sizes]  # sizes and strides


class Launch(Protocol):
    """Allocates the outputs and fills them, on the current stream of the first input's device."""

    def __call__(
        self, inputs: tuple[torch.Tensor, ...], scalars: tuple[float, ...] = ...
    ) -> list[torch.Tensor]: ...


def _view(slot: int, offset_bytes: int, dtype: torch.dtype, sizes: Sizes, strides: Sizes | None) -> View:
    sizes, strides = tuple(sizes), tuple(dense_strides(sizes) if strides is None else strides)
    if len(sizes) == 1:  # a vector lies along C
        sizes, strides = (1, *sizes), (0, *strides)
    sizes, strides = sizes[:2] + three_axes(sizes[2:], 1), strides[:2] + three_axes(strides[2:], 0)
    return View(slot, offset_bytes, dtype, sizes, strides)


def padded_bytes(elements: int, dtype: torch.dtype) -> int:
    return ceil_div(elements * dtype.itemsize, _SCRATCH_ALIGNMENT_BYTES) * _SCRATCH_ALIGNMENT_BYTES


def _integers(argument: Argument) -> Sequence[int]:
    if isinstance(argument, View):
        slot, offset_bytes, dtype, sizes, strides = argument
        code = FLOAT_DTYPES.index(dtype) if dtype.is_floating_point else -1  # a mask or a counter
        return (slot, offset_bytes, code, *sizes, *strides)
    if isinstance(argument, Geometry):
        g = argument.in_3d()
        return (g.n, g.c, g.k, g.groups, *g.input, *g.filter, *g.output, *g.stride, *g.dilation, *g.pad_low)
    if argument is None:
        return ()
    return argument if hasattr(argument, "__len__") else (argument,)  # type: ignore[return-value]


class Program:
    """Describing a program builds and allocates nothing, so it works for a device that is absent."""

    def __init__(self) -> None:
        self.steps: list[tuple[Unit, str, dict[str, Argument]]] = []
        self.workspace_bytes = 0
        self._inputs: list[Layout] = []
        self._outputs: list[tuple[Sizes, Sizes, torch.dtype]] = []

    def input(self, dtype: torch.dtype, sizes: Sizes, strides: Sizes | None = None) -> View:
        """Declare the launch's next input. A kernel may also write to it."""
        self._inputs.append((tuple(sizes), tuple(dense_strides(sizes) if strides is None else strides)))
        return _view(len(self._inputs) - 1, 0, dtype, *self._inputs[-1])

    def output(self, dtype: torch.dtype, sizes: Sizes, strides: Sizes | None = None) -> View:
        """Declare the launch's next output."""
        self._outputs.append(
            (tuple(sizes), tuple(dense_strides(sizes) if strides is None else strides), dtype)
        )
        return _view(FIRST_OUTPUT_SLOT + len(self._outputs) - 1, 0, dtype, sizes, strides)

    def scratch(self, dtype: torch.dtype, sizes: Sizes, channels_last: bool = False) -> View:
        """Reserve a dense, uninitialised tensor in the workspace."""
        view = _view(WORKSPACE_SLOT, self.workspace_bytes, dtype, sizes, dense_strides(sizes, channels_last))
        self.workspace_bytes += padded_bytes(view.numel, dtype)
        return view

    def epilogue(
        self, epilogue: Epilogue, dtype: torch.dtype, sizes: Sizes, strides: Sizes, outputs: bool = True
    ) -> dict[str, Argument]:
        """Declare an epilogue's inputs and outputs, given a dense result. Returns what its C++ half reads."""
        result = dtype, sizes, strides
        found: dict[str, Argument] = {
            name: self.input(*epilogue.layout_of(name, *result)) for name in epilogue.inputs
        }
        if outputs:
            found["result"] = found.pop("destination", None) or self.output(*result)
            found["sums"] = self.output(*result) if epilogue.keep_sums else None
        if epilogue.second_activation:
            found["second_result"] = self.output(*result)
            found["second_activation"] = ACTIVATIONS.index(epilogue.second_activation)
        if epilogue.second_add:
            found["second_add_after"] = epilogue.second_add == "after"
            found["second_scale_bits"] = struct.unpack("q", struct.pack("d", epilogue.second_residual_scale))
        return found | {
            "add_after": epilogue.add == "after",
            "activation": ACTIVATIONS.index(epilogue.activation),
        }

    def step(self, unit: Unit, kernel: str, /, **arguments: Argument) -> None:
        """Append a call of a kernel that `unit` registers. The kernel reads its arguments by name."""
        self.steps.append((unit, kernel, arguments))

    def description(self) -> "Description":
        steps = [
            (kernel, {name: _integers(value) for name, value in arguments.items()})
            for _, kernel, arguments in self.steps
        ]
        units, filled = [unit for unit, _, _ in self.steps], [0 not in sizes for sizes, _ in self._inputs]
        return Description(units, steps, self._inputs, filled, self._outputs, self.workspace_bytes)

    def load(self, label: str) -> "NativeLaunch":
        return self.description().load(label)


class Description(NamedTuple):
    """A program as plain data."""

    units: list[Unit]  # of the steps
    steps: list[tuple[str, dict[str, Sequence[int]]]]
    inputs: list[Layout]
    input_has_elements: list[bool]
    outputs: list[tuple[Sizes, Sizes, torch.dtype]]
    workspace_bytes: int

    def load(self, label: str) -> "NativeLaunch":
        """Build what is missing and prepare each kernel. The profiler shows the launch as miconv::`label`."""
        steps = [
            (path, *step) for path, step in zip(extension.libraries(self.units), self.steps, strict=True)
        ]
        native = extension.binding().Program(steps, self.input_has_elements)
        kernels = tuple([kernel for kernel, _ in self.steps])
        return NativeLaunch(
            f"miconv::{label}", kernels, native, self.outputs, self.workspace_bytes, self.inputs
        )


class Origin(NamedTuple):
    """`function(inputs, *arguments)` gives a launch, or None. See resizing.py."""

    function: Callable[..., Any] | None  # None for a launch that takes any size as it is
    arguments: tuple[Any, ...]
    relates_inputs: bool = False  # whether the launch declares its other inputs' sizes from its first one's


class NativeLaunch(NamedTuple):
    label: str
    kernels: tuple[str, ...]
    program: Any  # of the binding
    outputs: list[tuple[Sizes, Sizes, torch.dtype]]
    workspace_bytes: int
    inputs: Sequence[Layout] = ()
    origin: Origin | None = None
    subject: Any = None  # what it computes, for selection/merging.py

    def __call__(
        self, inputs: tuple[torch.Tensor, ...], scalars: tuple[float, ...] = Scalars()
    ) -> list[torch.Tensor]:
        label, _, program, layouts, workspace_bytes, _, _, _ = self
        first = inputs[0]
        allocate = torch_state.allocator(first)
        outputs = [allocate(*layouts[0])] if len(layouts) == 1 else [allocate(*each) for each in layouts]
        workspace = allocate((workspace_bytes,), (1,), torch.uint8) if workspace_bytes else None
        index = first.get_device()
        stream = torch_state.current_stream(index) if index >= 0 else 0
        if torch_state.profiling():
            with torch_state.profiler_range(label):
                program.run(inputs, outputs, workspace, scalars, index, stream)
        else:
            program.run(inputs, outputs, workspace, scalars, index, stream)
        return outputs


class PackedLaunch(NamedTuple):
    """Takes the usual inputs, and uses a packed weight in place of the second."""

    native: NativeLaunch
    weight: torch.Tensor

    def __call__(
        self, inputs: tuple[torch.Tensor, ...], scalars: tuple[float, ...] = Scalars()
    ) -> list[torch.Tensor]:
        return self.native((inputs[0], self.weight, *inputs[2:]), scalars)

    @property
    def subject(self) -> Any:
        return self.native.subject


OWN_LAUNCHES = (NativeLaunch, PackedLaunch)
