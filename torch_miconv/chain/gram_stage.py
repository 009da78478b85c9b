"""A 1×1 layer with a training batch norm that the solver `gram_norm` takes. It stands in for compute.py."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from torch_miconv.chain import compute
from torch_miconv.chain.inputs import Wanted, check_alike, vector_of
from torch_miconv.chain.moved import Use
from torch_miconv.chain.ops.batch_norm import RUNNING
from torch_miconv.chain.staging import Stage, Tensors
from torch_miconv.conv.autograd import Call
from torch_miconv.native.launch_graph import run
from torch_miconv.passes.copying import laid_out
from torch_miconv.passes.frame import Frame, is_readable
from torch_miconv.problem import Direction
from torch_miconv.problem.epilogue import Epilogue, Scalars
from torch_miconv.selection.merging import trains_by_gram
from torch_miconv.solvers.merged import gram

_TENSORS = {"x", "weight", "scale", "shift", "residual", *RUNNING}
_KEPT = ("x", "weight", "scale", "shift", "table", "statistics")


def takes(stage: Stage, tensors: Tensors, use: Use, parameter: Tensor) -> bool:
    """Backward reads the activation from its output. Stock lets a program overwrite a clipped ReLU's."""
    call, x, settings = stage.call, tensors["x"], stage.settings
    if not (stage.training and x.is_cuda and call and call.direction is Direction.FORWARD):
        return False
    readable = ("relu", "clipped_relu") if use == Use.CONVOLVED else ("relu",)
    return (
        tensors.keys() <= _TENSORS
        and (stage.activation == "identity" or (stage.activation in readable and stage.add != "after"))
        and stage.scalars._replace(eps=0, alpha=1) == Scalars()
        and (stage.channels_last and settings["x_last"] and not settings.get("measures"))
        and (is_readable(x, True) and is_readable(tensors["weight"], False))
        and ("running_mean" not in tensors or _updates_in_kernel(stage, tensors))
        and trains_by_gram(call.geometry, x, call.options, parameter)
    )


def _updates_in_kernel(stage: Stage, tensors: Tensors) -> bool:
    buffers = compute.running_buffers(tensors, len(tensors["weight"]), tensors["x"].device)
    return bool(buffers) and stage.settings.get("momentum") is not None


def _frame(call: Call, x: Tensor) -> Frame:
    return Frame.of(x, True)._replace(shape=call.shapes[2])


def forward(stage: Stage, tensors: Tensors, wanted: Wanted) -> Tensors:
    call, x, momentum = stage.call, tensors["x"], stage.settings.get("momentum")
    assert call
    shape, buffers = call.shapes[2], compute.running_buffers(tensors, len(tensors["weight"]), x.device)
    for name in tensors.keys() & {"scale", "shift"}:  # before the running statistics change
        vector_of(name, tensors[name], shape, x.device)
    launch = gram.moments_launch(_frame(call, x), x.shape[1], compute.batch_of(buffers, momentum))
    mean, variance, table, statistics = run(
        launch, (x, tensors["weight"], *buffers), (*stage.scalars, momentum or 0.0)
    )
    (y,) = compute.convolve(stage, call, tensors | {"mean": mean, "variance": variance}, shape, False)
    return {"y": y, "table": table, "statistics": statistics}


def kept(stage: Stage, names: Collection[str], wanted: Wanted) -> list[str]:
    return [name for name in names if name in _KEPT or (name == "y" and stage.activation != "identity")]


def gradients(
    stage: Stage, saved: Tensors, gradient: Tensor, joining: Tensor | None, wanted: Wanted
) -> Tensors:
    call = stage.call
    assert call
    x, weight, shape = laid_out(saved["x"], True), laid_out(saved["weight"], False), call.shapes[2]
    dy = laid_out(gradient, True)
    vectors = {
        name: vector_of(name, saved[name], shape, x.device) for name in saved.keys() & {"scale", "shift"}
    }
    scale, shift = (getattr(vectors.get(name), "dtype", None) for name in ("scale", "shift"))
    asked = gram.Asked(scale, shift, "y" in saved, "x" in wanted, (weight.shape, weight.stride()))
    inputs = [x, weight, dy, saved["table"].contiguous(), saved["statistics"].contiguous()]
    inputs += [vectors["scale"]] if "scale" in vectors else []
    if "y" in saved:
        check_alike("output", saved["y"], shape, dy)
        inputs.append(laid_out(saved["y"], True))
    ceiling = stage.scalars.alpha if stage.activation == "clipped_relu" else math.nan
    launch = gram.gradients_launch(_frame(call, x), x.shape[1], asked)
    made = dict(zip(asked.outputs, run(launch, tuple(inputs), (ceiling,)), strict=True))
    found = {name.removesuffix("_gradient"): made[name] for name in made} | {
        "residual": made.get("passed", dy)
    }
    if "x" in wanted:
        square = Call(Direction.FORWARD, call.geometry._replace(k=call.geometry.c), True, call.options)
        further = () if joining is None else (laid_out(joining, True),)
        epilogue = Epilogue(torch.float32, add="before" if further else None)
        (rest,) = square.run((x, made["feedback"], made["feedback_bias"], *further), epilogue)
        operands = (found["residual"], made["scaled_weights"], made["gradient_bias"], rest)
        backward = Call(Direction.BACKWARD_DATA, call.geometry, True, call.options)
        (found["x"],) = backward.run(operands, Epilogue(torch.float32, add="before"))
    return {name: found[name] for name in wanted}
