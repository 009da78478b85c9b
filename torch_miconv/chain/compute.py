"""A stage's forward and backward, outside autograd.

Forward makes "y" and, as need be, "sums" (the convolution's bare output), "mask" (a bit for each value that a
ReLU let through) and "statistics". `wanted` names the tensors whose gradients will be asked for.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torch_miconv.chain.ops.batch_norm import RUNNING, update_running
from torch_miconv.chain.staging import Stage, Tensors
from torch_miconv.conv.autograd import Call, operand_gradients
from torch_miconv.native.launch_graph import run, spoil
from torch_miconv.passes import norm
from torch_miconv.passes.channel_walk import GPU_ACCESS_BYTES
from torch_miconv.passes.frame import Frame, dense
from torch_miconv.passes.norm import Batch, Evidence, Gradients
from torch_miconv.problem import FLOAT_DTYPES, Direction
from torch_miconv.problem.epilogue import INPUTS, Epilogue, Scalars, accumulator_dtype
from torch_miconv.problem.layout import Sizes, dense_strides
from torch_miconv.support.torch_state import is_lazy

Wanted = Collection[str]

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
    shape = stage.call.shapes[2] if stage.call else tuple(x.shape)
    by_gpu_pass = (stage.training or not stage.call) and x.is_cuda
    masked = by_gpu_pass and stage.channels_last and shape[1] * x.element_size() % GPU_ACCESS_BYTES == 0
    evidence = _evidence(stage, wanted, masked)
    made = {"y": (shape, dense_strides(shape, stage.channels_last), x.dtype)}
    if evidence.x and stage.call:
        made["sums"] = made["y"]
    if evidence.mask:
        made["mask"] = ((norm.mask_bytes(shape, x.dtype),), (1,), torch.uint8)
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
            (inputs[name],) = run(norm.forward_launch(frame, Epilogue(), None, False, (0, 0)), (vector,))
    add, dtypes = stage.add if "residual" in tensors else None, {name: v.dtype for name, v in inputs.items()}
    if add:
        inputs["residual"] = _full_size("residual", tensors["residual"], shape, like, stage.channels_last)
    epilogue = Epilogue(add=add, activation=stage.activation)._replace(**dtypes)  # type: ignore[arg-type]
    return epilogue, [inputs[name] for name in epilogue.inputs]


def forward(stage: Stage, tensors: Tensors, wanted: Wanted = ()) -> Tensors:
    """Run a stage whose result is not empty. Only running statistics are changed, and only on success."""
    x, call, last, made = tensors["x"], stage.call, stage.channels_last, layouts(stage, tensors["x"], wanted)
    shape, momentum = made["y"][0], stage.settings.get("momentum")
    epilogue, given = _epilogue(stage, tensors, shape, x)
    if call and not stage.training:
        inputs, epilogue = (x, tensors["weight"], *given), epilogue._replace(keep_sums="sums" in made)
        # Written over the residual that it has just read, a result costs the CPU no further cache lines.
        outputs = call.run(inputs, epilogue, stage.scalars, -1 if x.is_cpu and epilogue.add else None)
        return dict(zip(made, outputs, strict=True))

    buffers = _buffers(tensors, shape[1], x.device)
    z, *moments = call.run((x, tensors["weight"]), Epilogue(statistics=True)) if call else [dense(x, last)]
    batch = Batch(moments[0].shape[0] if moments else 0)
    if buffers:
        dtypes = (buffers[0].dtype, buffers[1].dtype)
        batch = Batch(batch.moment_rows, dtypes, len(buffers) > 2, momentum is None)
    launch = norm.forward_launch(
        Frame.of(z, last), epilogue, batch if stage.training else None, "mask" in made
    )
    if batch.cumulative:
        spoil()
        buffers[2].add_(1)
    y, *rest = run(launch, (z, *given, *moments, *buffers), (*stage.scalars, momentum or 0.0))
    if "running_mean" in tensors and not buffers:
        spoil()
        update_running({**tensors, "momentum": momentum}, rest[-1])
    return dict(zip(made, (y, *[z] * ("sums" in made), *rest), strict=True))


def _buffers(tensors: Tensors, channels: int, device: torch.device) -> list[Tensor]:
    """The running statistics, checked, if the kernel can update them where they lie."""
    buffers = {name: tensors[name] for name in RUNNING if name in tensors}
    moved = [_checked(n, t, channels, device) is not t for n, t in buffers.items() if n != "batches"]
    if (count := buffers.get("batches")) is not None:
        moved.append(count.dtype is not torch.int64 or count.device != device or count.numel() != 1)
    return [] if any(moved) else list(buffers.values())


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
        full = {"input": z, "output": saved.get("y")}
        inputs = [_full_size(name, t, shape, dy, last) for name, t in full.items() if t is not None]
        inputs += [saved[name].contiguous() for name in ("mask", "statistics") if name in saved]
        evidence = Evidence(z is not None, "y" in saved, "mask" in saved, stage.training)
        launch = norm.backward_launch(Frame.of(dy, last), epilogue, evidence, asked)
        found = asked.named(run(launch, (dy, *inputs, *given), stage.scalars))
    for name in names:
        if name == "residual":
            t, scale = found.get("t", gradient), stage.scalars.residual_scale
            found[name] = t if scale == 1 else dense(t, last) * scale
        elif _is_shared(name, saved, shape):  # the sum, as of one channel
            frame = Frame.of(found[name], False)._replace(shape=(shape[1], 1))
            (found[name],) = run(norm.channel_sum_launch(frame), (found[name],))
    return {name: found[name] for name in names}


def launch_convolution(joining: Tensor | None, call: Call, *operands: Tensor) -> Tensor:
    """For `backward`, outside autograd. `joining` is added to the gradient of x."""
    if joining is None or call.direction is Direction.BACKWARD_WEIGHTS:
        return call.run(operands)[0]
    return call.run((*operands, dense(joining, call.channels_last)), Epilogue(add="before"))[0]


def backward(
    stage: Stage, saved: Tensors, gradient: Tensor, wanted: Wanted, tail: Any, convolve: Any
) -> Tensors:
    """The wanted gradients, given what was `kept` and those of the `tail`."""
    found = {"x": gradient, "residual": gradient, **tail}
    if stage.call:
        operands, asked = (saved["x"], saved["weight"]), ("x" in wanted, "weight" in wanted)
        found["x"], found["weight"] = operand_gradients(stage.call, *operands, found["x"], asked, convolve)
    return {name: found[name] for name in wanted}
