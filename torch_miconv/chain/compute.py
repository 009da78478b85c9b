"""A stage's forward and backward, outside autograd.

Forward makes "y" and, as need be, "sums" (the convolution's bare output), "mask" (a bit for each value that a
ReLU let through) and "statistics". `wanted` names the tensors whose gradients will be asked for.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from torch_miconv.chain.ops.batch_norm import RUNNING, update_running
from torch_miconv.chain.staging import Stage, Tensors
from torch_miconv.conv.autograd import Call, operand_gradients
from torch_miconv.conv.operators import result_shape
from torch_miconv.native.launch_graph import run, spoil
from torch_miconv.passes.channel_walk import GPU_ACCESS_BYTES
from torch_miconv.passes.frame import Frame, dense
from torch_miconv.passes.norm import (
    Batch,
    Evidence,
    Gradients,
    backward_launch,
    channel_sum_launch,
    forward_launch,
    mask_bytes,
)
from torch_miconv.problem import FLOAT_DTYPES, Direction
from torch_miconv.problem.epilogue import INPUTS, Epilogue, Scalars, accumulator_dtype
from torch_miconv.problem.layout import Sizes, dense_strides
from torch_miconv.selection.dispatch import launch_for
from torch_miconv.support.torch_state import is_lazy

Wanted = Collection[str]

_WITH_MOMENTS = Epilogue(statistics=True)
_PLAIN = Epilogue()
_WITH_RESIDUAL = Epilogue(add="before")
_VECTORS = tuple(name for name in INPUTS if name in Epilogue._fields)
_SUMMED = Gradients._fields[2:]  # the vectors that have gradients


def _evidence(stage: Stage, wanted: Wanted, masked: bool) -> Evidence:
    """The least that backward needs. Its x is the input of what follows the convolution."""
    if not wanted:
        return Evidence()
    for_norm = stage.training or "scale" in wanted
    # ReLU alone is read from its output: PyTorch lets a program overwrite that of most other activations.
    if stage.activation == "relu" and (stage.add == "before" or not (stage.add or for_norm)):
        return Evidence(for_norm, not masked, masked, stage.training)
    return Evidence(for_norm or stage.activation != "identity", False, False, stage.training)


def layouts(stage: Stage, x: Tensor, wanted: Wanted) -> dict[str, tuple[Sizes, Sizes, torch.dtype]]:
    """The sizes, strides and dtype of each tensor that forward makes, in its order."""
    shape = result_shape(stage.call) if stage.call else tuple(x.shape)
    by_gpu_pass = (stage.training or not stage.call) and x.is_cuda
    masked = by_gpu_pass and stage.channels_last and shape[1] * x.element_size() % GPU_ACCESS_BYTES == 0
    evidence = _evidence(stage, wanted, masked)
    made = {"y": (shape, dense_strides(shape, stage.channels_last), x.dtype)}
    if evidence.x and stage.call:
        made["sums"] = made["y"]
    if evidence.mask:
        made["mask"] = ((mask_bytes(shape, x.dtype),), (1,), torch.uint8)
    if stage.training:
        made["statistics"] = ((3, shape[1]), (shape[1], 1), accumulator_dtype(x.dtype))
    return made


def _checked(name: str, vector: Tensor, channels: int, device: torch.device) -> Tensor:
    if vector.shape != (channels,) or vector.device != device or vector.dtype not in FLOAT_DTYPES:
        op = {"bias": "Bias", "alpha": "Activation", "beta": "Activation"}.get(name, "BatchNorm")
        raise RuntimeError(
            f"{op}: expected {name} to hold {channels} floating-point "
            f"values on {device}, but got {list(vector.shape)} of {vector.dtype} on {vector.device}"
        )
    return vector.clone() if is_lazy(vector) else vector.contiguous()


def _full_size(name: str, tensor: Tensor, shape: Sizes, like: Tensor, channels_last: bool) -> Tensor:
    if tensor.shape != shape or tensor.dtype != like.dtype or tensor.device != like.device:
        raise RuntimeError(
            f"expected the {name} to be {list(shape)} of {like.dtype} on {like.device}, "
            f"but got {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )
    return dense(tensor, channels_last)


def _is_shared(name: str, tensors: Tensors, shape: Sizes) -> bool:
    """Whether it is a parameter of the activation, with one value for many channels."""
    return name in Scalars._fields and tensors[name].shape == (1,) and shape[1] > 1


def _epilogue(stage: Stage, tensors: Tensors, shape: Sizes, like: Tensor) -> tuple[Epilogue, list[Tensor]]:
    """The epilogue that does the stage, and its checked inputs."""
    inputs = {}
    for name in filter(tensors.__contains__, _VECTORS):
        shared = _is_shared(name, tensors, shape)
        inputs[name] = vector = _checked(name, tensors[name], 1 if shared else shape[1], like.device)
        if shared:  # a pass repeats it
            frame = Frame.of(vector, False)._replace(shape=(1, shape[1]))
            (inputs[name],) = run(forward_launch(frame, _PLAIN, None, False, (0, 0)), (vector,))
    add, dtypes = stage.add if "residual" in tensors else None, {name: v.dtype for name, v in inputs.items()}
    if add:
        inputs["residual"] = _full_size("residual", tensors["residual"], shape, like, stage.channels_last)
    epilogue = Epilogue(add=add, activation=stage.activation)._replace(**dtypes)  # type: ignore[arg-type]
    return epilogue, [inputs[name] for name in epilogue.inputs]


def forward(stage: Stage, tensors: Tensors, wanted: Wanted = ()) -> Tensors:
    """Run a stage whose result is not empty. Only running statistics are changed, and only on success."""
    x, call, last, scalars = tensors["x"], stage.call, stage.channels_last, tuple(stage.scalars)
    made = layouts(stage, x, wanted)
    shape = made["y"][0]
    epilogue, given = _epilogue(stage, tensors, shape, x)
    if call and not stage.training:
        inputs, epilogue = (x, tensors["weight"], *given), epilogue._replace(keep_sums="sums" in made)
        launch = launch_for(call.direction, call.geometry, inputs, last, epilogue, call.options)
        # Written over the residual that it has just read, a result costs the CPU no further cache lines.
        return dict(
            zip(made, run(launch, inputs, scalars, -1 if x.is_cpu and epilogue.add else None), strict=True)
        )

    buffers = _buffers(tensors, shape[1], x.device)
    if call:
        inputs = (x, tensors["weight"])
        z, *moments = run(
            launch_for(call.direction, call.geometry, inputs, last, _WITH_MOMENTS, call.options), inputs
        )
    else:
        z, moments = dense(x, last), []
    batch, momentum = Batch(moments[0].shape[0] if moments else 0), stage.settings.get("momentum")
    if buffers:
        batch = Batch(
            batch.moment_rows, (buffers[0].dtype, buffers[1].dtype), len(buffers) > 2, momentum is None
        )
    launch = forward_launch(Frame.of(z, last), epilogue, batch if stage.training else None, "mask" in made)
    if batch.cumulative:
        spoil()
        buffers[2].add_(1)
    outputs = run(launch, (z, *given, *moments, *buffers), (*scalars, momentum or 0.0))
    if "running_mean" in tensors and not buffers:
        spoil()
        update_running({**tensors, "momentum": momentum}, outputs[-1])
    return dict(zip(made, (outputs[0], *[z] * ("sums" in made), *outputs[1:]), strict=True))


def _buffers(tensors: Tensors, channels: int, device: torch.device) -> list[Tensor]:
    """The running statistics, checked, if the kernel can update them where they lie."""
    buffers = [tensors[name] for name in RUNNING if name in tensors]
    in_place = [
        _checked(name, each, channels, device) is each
        for name, each in zip(RUNNING[:2], buffers, strict=False)
    ]
    counts = [
        count.dtype is torch.int64 and count.device == device and count.numel() == 1 for count in buffers[2:]
    ]
    return buffers if all(in_place + counts) else []


def kept(stage: Stage, names: Collection[str], wanted: Wanted) -> list[str]:
    """Of the tensors that forward took and made, those that backward reads."""
    evidence = _evidence(stage, wanted, "mask" in names)
    redone = stage.add == "before" and stage.activation != "identity" and not (evidence.y or evidence.mask)
    needed = {"x": evidence.x or "weight" in names, "residual": redone, "y": evidence.y}
    return [name for name in names if needed.get(name, name not in RUNNING)]


def shelter(saved: Tensors) -> Tensors:
    """Copies of what a program may change before backward, as stock PyTorch's gradients would not notice."""
    with torch.enable_grad():  # a second derivative reaches the residual through its copy
        return {name: saved[name].clone() for name in ("mean", "variance", "residual") if name in saved}


def computed(stage: Stage, wanted: Wanted) -> list[str]:
    """The gradients that `tail_backward` returns. The others are that of y itself."""
    linear, scalars = stage.activation == "identity", stage.scalars
    x_passes = linear and "eps" not in stage.settings and scalars.conv_scale == 1
    residual_passes = (linear or stage.add == "after") and scalars.residual_scale == 1
    x = ("x" in wanted or "weight" in wanted) and not x_passes
    residual = "residual" in wanted and not residual_passes
    return ["x"] * x + [name for name in _SUMMED if name in wanted] + ["residual"] * residual


def tail_backward(stage: Stage, saved: Tensors, gradient: Tensor, wanted: Wanted) -> Tensors:
    """The gradients of all but the convolution. That of its output stands for x's."""
    names, last, shape = computed(stage, wanted), stage.channels_last, gradient.shape
    by_kernel = "residual" in names and stage.add == "before" and stage.activation != "identity"
    asked = Gradients("x" in names, by_kernel, *(name in names for name in _SUMMED))
    found: Tensors = {}
    if any(asked):
        dy, z = dense(gradient, last), saved.get("sums" if "Conv" in stage.ops else "x")
        epilogue, given = _epilogue(stage, saved, shape, dy)
        full = [
            _full_size(name, t, shape, dy, last)
            for name, t in (("input", z), ("output", saved.get("y")))
            if t is not None
        ]
        rest = [saved[name].contiguous() for name in ("mask", "statistics") if name in saved]
        evidence = Evidence(z is not None, "y" in saved, "mask" in saved, stage.training)
        launch = backward_launch(Frame.of(dy, last), epilogue, evidence, asked)
        outputs = run(launch, (dy, *full, *rest, *given), stage.scalars)
        found = dict(
            zip(
                (n for n, want in zip(("x", "residual", *_SUMMED), asked, strict=True) if want),
                outputs,
                strict=True,
            )
        )
    for name in names:
        if _is_shared(name, saved, shape):  # the sum, as of one channel
            frame = Frame.of(found[name], False)._replace(shape=(shape[1], 1))
            (found[name],) = run(channel_sum_launch(frame), (found[name],))
    if "residual" in names and stage.scalars.residual_scale != 1:
        found["residual"] = dense(found.get("residual", gradient), last) * stage.scalars.residual_scale
    return {name: found[name] for name in names}


def backward(
    stage: Stage, saved: Tensors, gradient: Tensor, wanted: Wanted, joining: Tensor | None = None
) -> Tensors:
    """The wanted gradients, given what was `kept`. With a convolution, `joining` is added to that of x."""

    def convolve(way: Call, *inputs: Tensor) -> Tensor:
        epilogue = _PLAIN
        if joining is not None and way.direction is not Direction.BACKWARD_WEIGHTS:
            inputs, epilogue = (*inputs, dense(joining, way.channels_last)), _WITH_RESIDUAL
        return run(
            launch_for(way.direction, way.geometry, inputs, way.channels_last, epilogue, way.options), inputs
        )[0]

    return through_convolution(
        stage, saved, gradient, wanted, tail_backward(stage, saved, gradient, wanted), convolve
    )


def through_convolution(
    stage: Stage,
    saved: Tensors,
    gradient: Tensor,
    wanted: Wanted,
    tail: Tensors,
    convolve: Callable[..., Tensor],
) -> Tensors:
    """Complete the gradients of the `tail`."""
    found: dict[str, Any] = {"x": gradient, "residual": gradient, **tail}
    if stage.call:
        operands, asked = (saved["x"], saved["weight"]), ("x" in wanted, "weight" in wanted)
        found["x"], found["weight"] = operand_gradients(stage.call, *operands, found["x"], asked, convolve)
    return {name: found[name] for name in wanted}
