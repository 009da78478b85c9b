"""A stage's forward and backward, outside autograd.

Forward makes "y" and, as need be, "sums" (the convolution's bare output), "mask" (a bit for each value that a
ReLU let through), a training norm's "statistics" or the "table" of a stage that keeps its samples apart, the
"second" result, and the moments that it has "measured" of y. `wanted` names the tensors whose gradients will
be asked for. y may go into a "destination" among the tensors.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torch_miconv.chain import pixel_stage, sample_stage
from torch_miconv.chain.inputs import (
    RESIDUALS,
    Wanted,
    checked,
    epilogue_of,
    framed_with,
    gradient_for,
    kernel_name,
    overwritten,
    slice_strides,
)
from torch_miconv.chain.ops.batch_norm import RUNNING, update_running
from torch_miconv.chain.staging import Stage, Tensors
from torch_miconv.conv.autograd import Call, operand_gradients
from torch_miconv.native.launch_graph import run, spoil
from torch_miconv.passes import norm, sample_norm
from torch_miconv.passes.channel_walk import GPU_ACCESS_BYTES
from torch_miconv.passes.copying import framed, laid_out
from torch_miconv.passes.frame import Frame, is_channels_last
from torch_miconv.passes.norm import Batch, Evidence, Gradients
from torch_miconv.passes.pass_program import mask_bytes
from torch_miconv.problem import Direction
from torch_miconv.problem.epilogue import Epilogue, Scalars, accumulator_dtype
from torch_miconv.problem.layout import Sizes, dense_strides, is_dense

_SUMMED = (
    "bias",
    "lift",
    "scale",
    "factor",
    "shift",
    "term",
    "alpha",
    "beta",
)  # the vectors that have gradients
SHELTERED = ("mean", "variance", "residual", "lift", "term")
_UNREAD = (*RUNNING, "moments", "measured", "second_residual", "buffer")  # by backward


def _family(stage: Stage) -> Any:
    """The module that computes a stage whose passes are not those of passes/norm.py."""
    return sample_stage if stage.keeps_samples_apart else pixel_stage if "ChannelNorm" in stage.ops else None


def _evidence(stage: Stage, wanted: Wanted, masked: bool) -> Evidence:
    """The least that backward needs. Its x is the input of what follows the convolution."""
    if not wanted:
        return Evidence()
    if _family(stage):
        return Evidence(x=True)
    if stage.second_add == "before" and stage.activation != "identity":
        raise RuntimeError("no kernel takes the gradient of an activation after two residuals")
    for_norm = stage.training or "scale" in wanted or "factor" in wanted
    # ReLU alone is read from its output: PyTorch lets a program overwrite that of most other activations.
    is_last = stage.activation == "relu" and not stage.second_add
    if is_last and (stage.add == "before" or not (stage.add or for_norm)):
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
        made["mask"] = ((mask_bytes(shape, x.dtype),), (1,), torch.uint8)
    if stage.training:
        made["statistics"] = ((3, shape[1]), (shape[1], 1), accumulator_dtype(x.dtype))
    if stage.settings.get("second"):
        made["second"] = made["y"]
    tables = {
        "table": sample_norm.TABLE_ROWS
        * ("GroupNorm" in stage.ops or (stage.keeps_samples_apart and bool(wanted))),
        "measured": 2 * bool(stage.settings.get("measures")),
    }
    for name in filter(tables.get, tables):
        sizes = (shape[0], tables[name], shape[1])
        made[name] = (sizes, dense_strides(sizes), accumulator_dtype(x.dtype))
    return made


def forward(stage: Stage, tensors: Tensors, wanted: Wanted = ()) -> Tensors:
    """Run a stage whose result is not empty. Only running statistics are changed, and only on success."""
    layout = layouts(stage, tensors["x"], wanted)
    names, shape = [name for name in layout if name != "measured"], layout["y"][0]
    if stage.keeps_samples_apart and "table" not in layout:
        outputs = sample_stage.scale(stage, tensors)
    elif family := _family(stage):
        outputs = family.forward(stage, tensors)
    elif stage.call and not stage.training:
        outputs = convolve(stage, stage.call, tensors, shape, "sums" in layout)
    else:
        outputs = _normalize(stage, tensors, shape, layout)
    outputs = [tensors["destination"], *outputs] if "destination" in tensors else outputs
    made, partials = dict(zip(names, outputs, strict=False)), outputs[len(names) :]
    if "measured" in layout:
        last, rows = stage.channels_last, sum(map(len, partials))
        frame, given = (Frame.of(made["y"], last), partials) if rows else framed(last, x=made["y"])
        (made["measured"],) = run(sample_norm.moments_launch(frame, rows), tuple(given))
    return made


def convolve(stage: Stage, call: Call, tensors: Tensors, shape: Sizes, keep_sums: bool) -> list[Tensor]:
    """Partial moments follow the other outputs, if they are wanted and the solver takes them."""
    x, (epilogue, given) = tensors["x"], epilogue_of(stage, tensors, shape, tensors["x"], True)
    epilogue = epilogue._replace(keep_sums=keep_sums)
    if second := stage.settings.get("second"):
        epilogue = epilogue._replace(second_activation=second)
    # On the CPU, a pass of its own takes the moments of several samples sooner than the finishing pass.
    if stage.settings.get("measures") and not (x.is_cpu and shape[0] > 1):
        epilogue = epilogue._replace(statistics=True, per_sample=("statistics",) * (shape[0] > 1))
    # Written over the residual that it has just read, a result costs the CPU no further cache lines.
    reuses = x.is_cpu and epilogue.add and not epilogue.destination_strides
    return call.run((x, tensors["weight"], *given), epilogue, stage.scalars, -1 if reuses else None)


def _normalize(stage: Stage, tensors: Tensors, shape: Sizes, made: Collection[str]) -> list[Tensor]:
    x, call, last, momentum = tensors["x"], stage.call, stage.channels_last, stage.settings.get("momentum")
    epilogue, given = epilogue_of(stage, tensors, shape, x, True)
    buffers = running_buffers(tensors, shape[1], x.device)
    z, *moments = call.run((x, tensors["weight"]), Epilogue(statistics=True)) if call else [x]
    frame, (z,) = framed(last, x=z)
    batch = batch_of(buffers, momentum, moments[0].shape[0] if moments else 0)
    launch = norm.forward_launch(frame, epilogue, batch if stage.training else None, "mask" in made)
    if batch.cumulative:
        spoil()
        buffers[2].add_(1)
    outputs = run(
        launch, (z, *given, *moments, *buffers), (*stage.scalars, momentum or 0.0), overwritten(z, epilogue)
    )
    if "running_mean" in tensors and not buffers:
        spoil()
        update_running({**tensors, "momentum": momentum}, outputs[-1])
    at = "destination" not in tensors
    return [*outputs[:at], *[z] * ("sums" in made), *outputs[at:]]


def batch_of(buffers: list[Tensor], momentum: float | None, moment_rows: int = 0) -> Batch:
    if not buffers:
        return Batch(moment_rows)
    return Batch(moment_rows, (buffers[0].dtype, buffers[1].dtype), len(buffers) > 2, momentum is None)


def running_buffers(tensors: Tensors, channels: int, device: torch.device) -> list[Tensor]:
    """The running statistics, checked, if the kernel can update them where they lie."""
    buffers = {name: tensors[name] for name in RUNNING if name in tensors}
    moved = [checked(n, t, (channels,), device) is not t for n, t in buffers.items() if n != "batches"]
    if (count := buffers.get("batches")) is not None:
        moved.append(count.dtype is not torch.int64 or count.device != device or count.numel() != 1)
    return [] if any(moved) else list(buffers.values())


def kept(stage: Stage, names: Collection[str], wanted: Wanted) -> list[str]:
    """Of the tensors that forward took and made, those that backward reads."""
    evidence = _evidence(stage, wanted, "mask" in names)
    redone = stage.add == "before" and stage.activation != "identity" and not (evidence.y or evidence.mask)
    needed = {"x": evidence.x or "weight" in names, "residual": redone, "y": evidence.y}
    return [name for name in names if needed.get(name, name not in _UNREAD)]


def shelter(saved: Tensors) -> Tensors:
    """Copies of what a program may change before backward, as stock PyTorch's gradients would not notice."""
    with torch.enable_grad():  # a second derivative reaches the residual through its copy
        return {name: saved[name].clone() for name in SHELTERED if name in saved}


def computed(stage: Stage, wanted: Wanted) -> list[str]:
    """The gradients that `tail_backward` returns. The others are that of y itself."""
    linear, scalars = stage.activation == "identity", stage.scalars
    scales = "eps" in stage.settings or "Factor" in stage.ops or scalars.conv_scale != 1 or scalars.gain != 1
    x_passes = linear and not scales
    residual_passes = (linear or stage.add == "after") and scalars.residual_scale == 1
    x = ("x" in wanted or "weight" in wanted) and not x_passes
    residual = "residual" in wanted and not residual_passes
    second = "second_residual" in wanted and stage.settings["second_residual_scale"] != 1
    vectors = [name for name in _SUMMED if name in wanted]
    return ["x"] * x + vectors + ["residual"] * residual + ["second_residual"] * second


def joins(stage: Stage, names: Collection[str]) -> bool:
    """Whether its kernels can add another gradient to that of x, given the names of its tensors."""
    by_norm = stage.training or "GroupNorm" in stage.ops
    return bool(stage.call) or (by_norm and "alpha" not in names and "beta" not in names)


def tail_backward(stage: Stage, saved: Tensors, gradient: Tensor, wanted: Wanted) -> Tensors:
    """The gradients of all but the convolution. That of its output stands for x's.

    With no convolution, a stage that `joins` may find the other gradient among the saved, as "joining".
    """
    names = computed(stage, wanted)
    by_kernel = "residual" in names and stage.add == "before" and stage.activation != "identity"
    asked = (*(name for name in names if name not in RESIDUALS), *["t"] * by_kernel)
    by_family = getattr(_family(stage), "backward", _normalize_backward)
    found = dict(zip(asked, by_family(stage, saved, gradient, asked), strict=True)) if asked else {}
    for name in names:
        if name in RESIDUALS:
            t = found["t"] if name == "residual" and by_kernel else gradient
            found[name] = _scaled(t, stage.settings.get(f"{name}_scale", 1), stage.channels_last)
        elif name != "x":
            found[name] = gradient_for(saved[name], found[name])
    return {name: found[name] for name in names}


def _scaled(x: Tensor, gain: float, channels_last: bool) -> Tensor:
    if gain == 1:
        return x
    frame, (x,) = framed(channels_last, x=x)
    return run(norm.forward_launch(frame, Epilogue(), None, False), (x,), Scalars(gain=gain))[0]


def _normalize_backward(
    stage: Stage, saved: Tensors, gradient: Tensor, names: tuple[str, ...]
) -> list[Tensor]:
    z, joining = saved.get("sums" if "Conv" in stage.ops else "x"), saved.get("joining")
    frame, (dy, *inputs) = framed_with(gradient, stage.channels_last, x=z, y=saved.get("y"), joining=joining)
    epilogue, given = epilogue_of(stage, saved, dy.shape, dy, False)
    given += [] if joining is None else [inputs.pop()]
    inputs += [saved[name].contiguous() for name in ("mask", "statistics") if name in saved]
    evidence = Evidence(z is not None, "y" in saved, "mask" in saved, stage.training)
    asked = Gradients(**dict.fromkeys(map(kernel_name, names), True))
    launch = norm.backward_launch(frame, epilogue, evidence, asked, "joining" in saved)
    found = asked.named(run(launch, (dy, *inputs, *given), stage.scalars))
    return [found[kernel_name(name)] for name in names]


def launch_convolution(joining: Tensor | None, call: Call, *operands: Tensor) -> Tensor:
    """For `backward`, outside autograd. `joining` is added to the gradient of x."""
    if joining is None or call.direction is Direction.BACKWARD_WEIGHTS:
        return call.run(operands)[0]
    strides = slice_strides(joining) if joining.is_cuda and call.channels_last else None
    if strides and not is_dense(joining.shape, strides, True):
        return call.run((*operands, joining), Epilogue(add="before", residual_strides=strides))[0]
    return call.run((*operands, laid_out(joining, call.channels_last)), Epilogue(add="before"))[0]


def gradients(stage: Stage, saved: Tensors, dy: Tensor, joining: Tensor | None, wanted: Wanted) -> Tensors:
    """The wanted gradients, by the kernels. `joining` is added to that of x."""
    if stage.channels_last and is_channels_last(dy) and computed(stage, wanted):
        _, (dy,) = framed(True, dy=dy)  # the passes would gather a ragged slice for themselves alone
    given = (stage, saved if joining is None or stage.call else saved | {"joining": joining}, dy, wanted)
    return backward(*given, tail_backward(*given), functools.partial(launch_convolution, joining))


def backward(
    stage: Stage, saved: Tensors, gradient: Tensor, wanted: Wanted, tail: Any, convolve: Any
) -> Tensors:
    """The wanted gradients, given what was `kept` and those of the `tail`."""
    found = dict.fromkeys(("x", *RESIDUALS), gradient) | tail
    if stage.call:
        operands, asked = (saved["x"], saved["weight"]), ("x" in wanted, "weight" in wanted)
        call = stage.call._replace(channels_last=stage.settings.get("x_last", stage.channels_last))
        found["x"], found["weight"] = operand_gradients(call, *operands, found["x"], asked, convolve)
    return {name: found[name] for name in wanted}
