"""The passes over a tensor that batch norm, activations and bias gradients need, as cached programs."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from torch_miconv.native.launch_graph import run
from torch_miconv.native.program import NativeLaunch, View
from torch_miconv.passes.copying import framed
from torch_miconv.passes.frame import Frame, Purpose, cached_pass, is_channels_last
from torch_miconv.passes.pass_program import BARE, Arguments, PassProgram, finishing_pass
from torch_miconv.problem.epilogue import Epilogue, pixel_stride
from torch_miconv.problem.layout import Sizes


def channel_sum(x: Tensor) -> Tensor:
    """The sum over every axis but the channels, outside autograd."""
    if not x.numel():
        return x.new_zeros(x.shape[1])
    frame, (x,) = framed(is_channels_last(x), x=x)
    return run(channel_sum_launch(frame), (x,))[0]


@cached_pass
def channel_sum_launch(frame: Frame) -> NativeLaunch:
    program = PassProgram(frame)
    x, total = program.image("x"), program.output(frame.dtype, (program.channels,))
    partials = program.walk(program.statistics_unit, "channel_sum", {"x": x}, fields=1)
    program.reduce("finish_sums", {**partials, "shift_gradient": total})
    return program.load("channel_sum")


@cached_pass
def statistics_launch(frame: Frame) -> NativeLaunch:
    """From (x,) to [statistics]."""
    program = PassProgram(frame)
    x, statistics = program.image("x"), program.output(program.wide, (3, program.channels))
    partials = program.walk(program.statistics_unit, "moments", {"x": x}, fields=3)
    program.reduce("finish_moments", {**partials, "statistics": statistics, "cumulative": False})
    return program.load("norm.statistics")


class Batch(NamedTuple):
    """Asks for normalisation by the batch's own statistics."""

    moment_rows: int = 0  # of the partial moments that a convolution took, if it did
    running: tuple[torch.dtype, torch.dtype] | None = None  # of the running mean and variance to update
    counted: bool = False  # whether a count of batches follows them
    cumulative: bool = False  # whether that count, already advanced, replaces the momentum


def finish_batch(program: PassProgram, batch: Batch, given: Arguments) -> View:
    """Append the step from partial moments to the statistics, an output. The running ones are its inputs."""
    vector = (program.channels,)
    statistics = program.output(program.wide, (3, *vector))
    for name, dtype in zip(("running_mean", "running_variance"), batch.running or (), strict=False):
        given[name] = program.input(dtype, vector)
    given["batches"] = program.input(torch.int64, (1,)) if batch.counted else None
    program.reduce("finish_moments", given | {"statistics": statistics, "cumulative": batch.cumulative})
    return statistics


@cached_pass
def forward_launch(
    frame: Frame, epilogue: Epilogue, batch: Batch | None, masked: bool, x_strides: Sizes | None = None
) -> NativeLaunch:
    """From (x, *epilogue inputs, [moments], [running mean, variance, [count]]) to
    [[y], [second result], [mask], [statistics], [moments of y]].

    With a `batch`, the momentum follows the epilogue's scalars. With `x_strides`, x is any slice whose
    pixels are evenly spaced, which takes the slower finishing pass.
    """
    if batch and {"bias", "mean", "variance"} & set(epilogue.per_sample):
        raise ValueError("a training batch norm takes only its scale and shift per sample")
    if x_strides:
        pixel_stride("x", frame.shape, x_strides)
    program = PassProgram(frame, epilogue.has_parameters)
    x = program.input(*program.full[:2], x_strides or frame.strides("x"))
    finish = functools.partial(finishing_pass, program, program.device, x, frame.channels_last)
    arguments = program.epilogue(epilogue, *program.full)
    arguments["mask"] = program.output(*program.mask) if masked else None
    if batch:
        if batch.moment_rows:
            moments = program.input(program.wide, (batch.moment_rows, 3, program.channels))
            given: Arguments = {"partials": moments, "adjacent": 1}
        elif x_strides:
            given = {"partials": finish(BARE, program.scratch), "adjacent": 1}
        else:
            given = program.walk(program.statistics_unit, "moments", {"x": x}, fields=3)
        statistics = finish_batch(program, batch, given | {"bias": arguments.get("bias")})
        arguments |= program.batch_statistics(statistics)
    if x_strides or epilogue.statistics or epilogue.keep_sums:
        finish(arguments, program.output if epilogue.statistics else None)
    else:
        program.normalize(x, arguments, epilogue)
    launch = program.load("norm.training" if batch else "norm.inference")
    gates = (
        frame.shape[0] == 1 and epilogue == Epilogue(scale=frame.dtype) and not (batch or masked or x_strides)
    )
    return launch._replace(subject=Purpose("gate", frame)) if gates else launch


class Evidence(NamedTuple):
    """Which of the forward's tensors a backward launch takes."""

    x: bool = False
    y: bool = False
    mask: bool = False
    statistics: bool = False  # marks a training norm
    input: bool = False  # the activation's


class Gradients(NamedTuple):
    """Which gradients a backward launch returns."""

    x: bool = False
    t: bool = False  # at the activation's input
    bias: bool = False
    scale: bool = False
    shift: bool = False
    alpha: bool = False  # needs the activation's input, from `x` or `input`
    beta: bool = False  # likewise

    def named(self, outputs: list[Tensor]) -> dict[str, Tensor]:
        return dict(zip(itertools.compress(self._fields, self), outputs, strict=True))


@cached_pass
def backward_launch(
    frame: Frame, epilogue: Epilogue, evidence: Evidence, wanted: Gradients, joins: bool = False
) -> NativeLaunch:
    """From (dy, *evidence, *epilogue inputs, [a gradient that `joins` x's]) to the wanted gradients."""
    if epilogue.needs_finish(frame.shape[0]):
        raise ValueError("the backward pass takes one dense residual at most, and vectors per channel")
    has_input = (evidence.x or evidence.input) and not (evidence.y or evidence.mask)
    for name in ("alpha", "beta"):
        if getattr(wanted, name) and not (has_input and getattr(epilogue, name)):
            raise ValueError(f"the gradient of {name} needs it as a vector, and the activation's input")
    rich = epilogue.has_parameters
    program = PassProgram(frame, rich)
    dy = program.image("dy")
    x = program.image("x") if evidence.x else None
    y = program.image("y") if evidence.y else None
    mask = program.input(*program.mask) if evidence.mask else None
    norm: Arguments = {}
    if evidence.statistics:
        norm = program.batch_statistics(program.input(program.wide, (3, program.channels)))
    input = program.input(*program.full) if evidence.input else None
    norm |= program.epilogue(epilogue, *program.full, outputs=False)
    dx, t = (program.output(*program.full) if want else None for want in wanted[:2])
    sums: Arguments = {
        f"{name}_gradient": program.output(getattr(epilogue, name), (program.channels,))
        for name in Gradients._fields[2:]
        if getattr(wanted, name)
    }
    second_pass = evidence.statistics and wanted.x
    if evidence.statistics:
        sums["corrections"] = program.scratch(program.wide, (1, 2, program.channels))
    if second_pass and t is None and (y or mask or input or epilogue.add):  # it reads none of these
        t = program.scratch(frame.dtype, tuple(frame.shape), frame.channels_last)

    first = {**norm, "dy": dy, "x": x, "y": y, "mask": mask, "input": input, "t": t}
    first["dx"] = None if second_pass else dx
    if epilogue.activation == "identity" and sums and not (any(evidence) or dx or t or rich):  # a bias alone
        partials = program.walk(program.statistics_unit, "channel_sum", {"x": dy}, 1, backwards=True)
    else:
        fields = 2 + 2 * rich if sums else 0
        partials = program.walk(program.norm_unit, "activation_gradient", first, fields, backwards=True)
    if sums:
        program.reduce("finish_sums", {**norm, **partials, **sums}, program.norm_unit if rich else None)
    if second_pass:
        source: Arguments = {"dy": t, "activation": 0} if t else {"dy": dy}
        second = {**norm, **source, "x": x, "dx": dx, "corrections": sums["corrections"]}
        program.input_gradient(second, joins)
    return program.load("norm.backward")
