"""A stage's tensors as its launches take them. Kernels trust their arguments, so these are checked."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from torch_miconv.chain.staging import Stage, Tensors
from torch_miconv.native.launch_graph import run, viewed
from torch_miconv.passes import norm
from torch_miconv.passes.copying import framed, laid_out
from torch_miconv.passes.frame import Frame
from torch_miconv.problem import FLOAT_DTYPES
from torch_miconv.problem.epilogue import INPUTS, Epilogue
from torch_miconv.problem.layout import Sizes, dense_strides, even_step, is_dense
from torch_miconv.support.torch_state import is_lazy

Wanted = Collection[str]

VECTORS = tuple(name for name in INPUTS if name in Epilogue._fields)
RESIDUALS = ("residual", "second_residual")
# These may have any shape that `vector_kind` accepts.
_BROADCAST = ("lift", "factor", "term", "alpha", "beta")
# Where a stage has no scale or shift of its own, the epilogue's serve for these.
_STAND_INS = {"factor": "scale", "term": "shift"}
_ROLES = {"x": "input", "y": "output", "joining": "gradient"}


def checked(name: str, vector: Tensor, sizes: Sizes, device: torch.device) -> Tensor:
    if vector.shape != sizes or vector.device != device or vector.dtype not in FLOAT_DTYPES:
        op = {"bias": "Bias", "alpha": "Activation", "beta": "Activation"}.get(name, "BatchNorm")
        raise RuntimeError(
            f"{op}: expected {name} to hold {' by '.join(map(str, sizes))} floating-point "
            f"values on {device}, but got {list(vector.shape)} of {vector.dtype} on {vector.device}"
        )
    return vector.clone() if is_lazy(vector) else vector.contiguous()


def vector_of(name: str, vector: Tensor, shape: Sizes, device: torch.device, apart: bool = False) -> Tensor:
    """As [C] or, where the samples are kept `apart`, perhaps as [N, C]."""
    sizes: Sizes = (shape[1],)
    if name not in _BROADCAST:
        return checked(name, vector, sizes, device)
    if vector.numel() == 1 and shape[1] > 1:  # a pass repeats it
        vector = checked(name, viewed(vector, vector.view(1)), (1,), device)
        frame = Frame.of(vector, False)._replace(shape=(1, shape[1]))
        vector = run(norm.forward_launch(frame, Epilogue(), None, False, (0, 0)), (vector,))[0]
    elif apart and vector.numel() > shape[1]:
        sizes = (shape[0], shape[1])
    vector = viewed(vector, vector.squeeze()) if vector.shape != sizes else vector
    if vector.dim() == 2 and vector.dtype in FLOAT_DTYPES:
        vector = laid_out(vector, False)
    if vector.shape != sizes and vector.numel() == sizes[0] * (*sizes, 1)[1]:  # it had an axis of one
        vector = viewed(vector, vector.view(sizes))
    return checked(name, vector, sizes, device)


def gradient_for(vector: Tensor, gradient: Tensor) -> Tensor:
    """From the gradient of `vector_of`."""
    if gradient.numel() != vector.numel():  # the sum, as of one channel
        frame = Frame.of(gradient, False)._replace(shape=(gradient.numel(), 1))
        (gradient,) = run(norm.channel_sum_launch(frame), (gradient,))
    if gradient.shape == vector.shape:
        return gradient
    return viewed(gradient, gradient.as_strided(vector.shape, dense_strides(vector.shape)))


def check_alike(name: str, tensor: Tensor, shape: Sizes, like: Tensor) -> None:
    if tensor.shape != shape or tensor.dtype != like.dtype or tensor.device != like.device:
        raise RuntimeError(
            f"expected the {name} to be {list(shape)} of {like.dtype} on {like.device}, "
            f"but got {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )


def framed_with(dy: Tensor, channels_last: bool, **others: Tensor | None) -> tuple[Frame, list[Tensor]]:
    """As `framed`, for a backward pass."""
    for name, tensor in others.items():
        if tensor is not None:
            check_alike(_ROLES[name], tensor, dy.shape, dy)
    return framed(channels_last, dy=dy, **others)


def slice_strides(x: Tensor) -> Sizes | None:
    """Those of a channels-last tensor with evenly spaced pixels. Axes of one element get a dense one's."""
    (samples, channels, *pixels), strides = x.shape, x.stride()
    pitch = even_step(tuple(pixels), strides[2:])
    if pitch is None or (channels > 1 and strides[1] != 1) or is_lazy(x):
        return None
    if math.prod(pixels) == 1:
        pitch = strides[0] if samples > 1 else channels
    even = dense_strides((samples, pitch, *pixels), True)
    return (strides[0] if samples > 1 else even[0], *even[1:]) if pitch >= channels else None


def overwritten(x: Tensor, epilogue: Epilogue) -> int | None:
    """For a pass: the input whose place the result may take. That costs the CPU no further cache lines."""
    return 0 if x.is_cpu and not epilogue.destination_strides else None


def kernel_name(name: str) -> str:
    """Of a vector in a stage that takes the batch as one."""
    return _STAND_INS.get(name, name)


def epilogue_of(
    stage: Stage,
    tensors: Tensors,
    shape: Sizes,
    like: Tensor,
    forward: bool,
    names: Collection[str] = VECTORS,
) -> tuple[Epilogue, list[Tensor]]:
    """The epilogue that does the stage with those of its vectors that it `names`, and its inputs.

    Only the kernels that go `forward` read a second residual, or one that is a slice.
    """
    inputs = {
        kernel_name(name): vector_of(name, tensor, shape, like.device)
        for name, tensor in tensors.items()
        if kernel_name(name) in names
    }
    fields: dict[str, object] = {name: vector.dtype for name, vector in inputs.items()}
    if "destination" in tensors:
        inputs["destination"] = tensors["destination"]
        fields["destination_strides"] = slice_strides(tensors["destination"])
    joins = {"residual": stage.add, "second_residual": forward and stage.second_add}
    for name in filter(joins.get, tensors):
        check_alike(name.replace("_", " "), residual := tensors[name], shape, like)
        strides = slice_strides(residual) if forward and stage.channels_last else None
        # The CPU's kernels find the residual by the result's strides.
        if like.is_cpu and strides != fields.get("destination_strides"):
            strides = None
        if strides and (like.is_cpu or not is_dense(shape, strides, True)):
            inputs[name], fields[f"{name}_strides"] = residual, strides
        else:
            inputs[name] = laid_out(residual, stage.channels_last)
        fields[name.replace("residual", "add")] = joins[name]
    if "second_add" in fields:
        fields["second_residual_scale"] = float(stage.settings["second_residual_scale"])
    epilogue = Epilogue(activation=stage.activation)._replace(**fields)  # type: ignore[arg-type]
    return epilogue, [inputs[name] for name in epilogue.inputs]
