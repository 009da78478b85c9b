"""A chain's forward and backward, outside autograd. `call` is its convolution, or None if it has none."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv import passes
from torch_miconv.autograd import Call, operand_gradients
from torch_miconv.channel_walk import GPU_ACCESS_BYTES
from torch_miconv.epilogue import CHANNEL_VECTORS, Epilogue, accumulator_dtype
from torch_miconv.fused.chain import Chain, Running, Tensors
from torch_miconv.launch_graph import run, spoil
from torch_miconv.layout import Sizes, dense_strides
from torch_miconv.passes import Batch, Evidence, Frame, Gradients, dense, is_channels_last
from torch_miconv.problem import FLOAT_DTYPES, Direction
from torch_miconv.selection.dispatch import launch_for
from torch_miconv.torch_state import is_lazy

Wanted = Sequence[bool]  # for each of Tensors, whether its gradient is needed

_SCALE = Tensors._fields.index("scale")
WITH_MOMENTS = Epilogue(statistics=True)
_PLAIN = Epilogue()
_WITH_RESIDUAL = Epilogue(add="before")
_NOTHING = Evidence()


class Forward(NamedTuple):
    y: Any
    sums: Tensor | None = None  # the convolution's bare output
    mask: Tensor | None = None  # a bit for each value that a ReLU let through
    statistics: Tensor | None = None  # [3, C]: the batch's mean, inverse deviation and unbiased variance


def result_shape(call: Call | None, x: Tensor) -> Sizes:
    if call is None:
        return x.shape
    return call.geometry.y_shape if call.direction is Direction.FORWARD else call.geometry.x_shape


def _evidence(chain: Chain, wanted: Wanted | None, masked: bool) -> Evidence:
    """The least that backward needs. Its x is the input of what follows the convolution."""
    if wanted is None:
        return _NOTHING
    training = chain.norm == "training"
    for_norm = training or wanted[_SCALE]
    # ReLU alone is read from its output: PyTorch lets a program overwrite that of most other activations.
    if chain.activation == "relu" and (chain.add == "before" or not (chain.add or for_norm)):
        return Evidence(for_norm, not masked, masked, training)
    return Evidence(for_norm or chain.activation != "identity", False, False, training)


def _can_mask(chain: Chain, tensors: Tensors, channels: int, channels_last: bool) -> bool:
    """Whether y comes from a GPU pass with whole accesses."""
    x = tensors.x
    by_pass = chain.norm == "training" or tensors.weight is None
    return by_pass and channels_last and x.is_cuda and channels * x.element_size() % GPU_ACCESS_BYTES == 0


def _checked(name: str, vector: Tensor, channels: int, device: torch.device) -> Tensor:
    if vector.shape != (channels,) or vector.device != device or vector.dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            f"{'Bias' if name == 'bias' else 'BatchNorm'}: expected {name} to hold {channels} floating-point "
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


def _epilogue_inputs(
    chain: Chain, tensors: Tensors, shape: Sizes, like: Tensor, channels_last: bool, keep_sums: bool = False
) -> tuple[Epilogue, list[Tensor]]:
    """The epilogue that does the chain, and its checked inputs."""
    inputs: list[Tensor] = []
    dtypes: list[Any] = []
    channels, device = shape[1], like.device
    for name, vector in zip(CHANNEL_VECTORS, tensors[2:7], strict=False):
        if vector is None:
            dtypes.append(None)
        else:
            inputs.append(_checked(name, vector, channels, device))
            dtypes.append(vector.dtype)
    add = None
    if tensors.residual is not None:
        add = chain.add
        inputs.append(_full_size("residual", tensors.residual, shape, like, channels_last))
    return Epilogue(*dtypes)._replace(add=add, activation=chain.activation, keep_sums=keep_sums), inputs


def check_batch(shape: Sizes, eps: float) -> None:
    """PyTorch's conditions for taking a batch's statistics."""
    if shape[0] == 1 and math.prod(shape[2:]) == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {list(shape)}"
        )
    if eps <= 0:
        raise ValueError(f"batch_norm eps must be positive during training, but got {eps}")


def forward(
    call: Call | None,
    chain: Chain,
    tensors: Tensors,
    wanted: Wanted | None = None,
    running: Running | None = None,
) -> Forward:
    """Run a chain whose result is not empty. Nothing is changed but `running`, and that only on success."""
    x, weight = tensors[:2]
    shape = result_shape(call, x)
    channels_last = is_channels_last(x) if call is None else call.channels_last
    training = chain.norm == "training"
    evidence = _evidence(
        chain, wanted, wanted is not None and _can_mask(chain, tensors, shape[1], channels_last)
    )
    in_epilogue = call is not None and not training
    epilogue, given = _epilogue_inputs(chain, tensors, shape, x, channels_last, in_epilogue and evidence.x)
    if call is not None and in_epilogue:
        inputs = (x, weight, *given)
        launch = launch_for(call.direction, call.geometry, inputs, channels_last, epilogue, call.options)
        # Written over the residual that it has just read, a result costs the CPU no further cache lines.
        return Forward(*run(launch, inputs, chain.scalars, -1 if x.is_cpu and epilogue.add else None))

    buffers = _buffers(running, shape[1], x.device) if running else ()
    if training:
        check_batch(shape, chain.scalars.eps)
    if call is None:
        z, moments = dense(x, channels_last), []
    else:
        inputs = (x, weight)
        launch = launch_for(call.direction, call.geometry, inputs, channels_last, WITH_MOMENTS, call.options)
        z, *moments = run(launch, inputs)
    batch = None
    scalars: tuple[float, ...] = chain.scalars
    if running and buffers:
        cumulative = running.momentum is None
        dtypes = (running.mean.dtype, running.variance.dtype)
        batch = Batch(moments[0].shape[0] if moments else 0, dtypes, running.count is not None, cumulative)
        scalars = (*scalars, running.momentum or 0.0)
    elif training:
        batch = Batch(moments[0].shape[0] if moments else 0)
    launch = passes.forward_launch(Frame.of(z, channels_last), epilogue, batch, evidence.mask)
    if batch and batch.cumulative:
        spoil()
        buffers[2].add_(1)
    outputs = run(launch, (z, *given, *moments, *buffers), scalars)
    if running and not buffers:
        spoil()
        update_running(running, outputs[-1])
    sums = z if call is not None and evidence.x else None
    return Forward(outputs[0], sums, outputs[1] if evidence.mask else None, outputs[-1] if training else None)


def _buffers(running: Running, channels: int, device: torch.device) -> tuple[Tensor, ...]:
    """The running statistics, checked, if the kernel can update them where they lie."""
    mean, variance, count, _ = running
    in_place = _checked("running_mean", mean, channels, device) is mean
    in_place &= _checked("running_variance", variance, channels, device) is variance
    if count is None:
        return (mean, variance) if in_place else ()
    in_place &= count.dtype is torch.int64 and count.device == device and count.numel() == 1
    return (mean, variance, count) if in_place else ()


def update_running(running: Running, statistics: Tensor | None) -> None:
    """Fold a batch's statistics into the running ones. An empty batch has none, and is only counted."""
    mean, variance, count, momentum = running
    if count is not None:
        count.add_(1)
    if statistics is None:
        return
    share: Any = momentum
    if momentum is None:
        assert count is not None
        share = count.to(statistics).reciprocal()
    for buffer, batch in ((mean, statistics[0]), (variance, statistics[2])):
        buffer.copy_((1 - share) * buffer.to(batch.dtype) + share * batch.detach())


def forward_like(
    chain: Chain, tensors: Tensors, shape: Sizes, channels_last: bool, wanted: Wanted | None = None
) -> Forward:
    """Uninitialised tensors laid out as `forward` returns them, given the shape and format of y."""
    x = tensors.x
    evidence = _evidence(chain, wanted, _can_mask(chain, tensors, shape[1], channels_last))
    y = x.new_empty_strided(shape, dense_strides(shape, channels_last))
    return Forward(
        y,
        x.new_empty_strided(shape, y.stride()) if evidence.x and tensors.weight is not None else None,
        x.new_empty(passes.mask_bytes(shape, x.dtype), dtype=torch.uint8) if evidence.mask else None,
        x.new_empty((3, shape[1]), dtype=accumulator_dtype(x.dtype)) if chain.norm == "training" else None,
    )


def kept(chain: Chain, tensors: Tensors, result: Forward, wanted: Wanted) -> tuple[Tensors, Forward]:
    """The same, with None for each full-size tensor that backward does not read."""
    evidence = _evidence(chain, wanted, result.mask is not None)
    x = tensors.x if evidence.x or tensors.weight is not None else None
    redone = chain.add == "before" and chain.activation != "identity" and not (evidence.y or evidence.mask)
    return (
        Tensors(x, *tensors[1:7], tensors.residual if redone else None),
        result if evidence.y else Forward(None, *result[1:]),
    )


def sheltered(tensors: Tensors) -> Tensors:
    """What `kept` left, with copies of what a program may change before backward and stock would not miss."""
    if tensors.mean is None and tensors.residual is None:
        return tensors
    with torch.enable_grad():  # a second derivative reaches the residual through its copy
        return Tensors(*tensors[:5], *(None if each is None else each.clone() for each in tensors[5:]))


def passes_through(chain: Chain) -> tuple[bool, bool]:
    """Whether the gradient of y is also that of the convolution's output, and that of the residual."""
    linear = chain.activation == "identity"
    return (
        linear and chain.norm is None and chain.scalars.conv_scale == 1,
        (linear or chain.add == "after") and chain.scalars.residual_scale == 1,
    )


def tail_backward(
    chain: Chain,
    tensors: Tensors,
    result: Forward,
    gradient: Tensor,
    wanted: Wanted,
    channels_last: bool | None = None,
) -> Tensors:
    """The gradients of all but the convolution, given what `kept` left. That of its output stands for x's.

    Those that `passes_through` names are None. The format defaults to that of the kept tensors.
    """
    want_x, want_weight, want_bias, want_scale, want_shift, _, _, want_residual = wanted
    x_passes, residual_passes = passes_through(chain)
    want_residual = want_residual and not residual_passes
    through_activation = chain.add == "before" and chain.activation != "identity"
    gradients = Gradients(
        (want_x or want_weight) and not x_passes,
        want_residual and through_activation,
        want_bias,
        want_scale,
        want_shift,
    )
    z = tensors.x if tensors.weight is None else result.sums
    if channels_last is None:
        channels_last = is_channels_last(next(t for t in (z, result.y, gradient) if t is not None))
        channels_last |= result.mask is not None
    dx = t = dbias = dscale = dshift = None
    if any(gradients):
        dy, shape = dense(gradient, channels_last), gradient.shape
        epilogue, given = _epilogue_inputs(chain, tensors, shape, dy, channels_last)
        inputs = [dy]
        for name, tensor in (("input", z), ("output", result.y)):
            if tensor is not None:
                inputs.append(_full_size(name, tensor, shape, dy, channels_last))
        inputs += [tensor.contiguous() for tensor in result[2:] if tensor is not None]
        evidence = Evidence(
            z is not None, result.y is not None, result.mask is not None, chain.norm == "training"
        )
        launch = passes.backward_launch(Frame.of(dy, channels_last), epilogue, evidence, gradients)
        outputs = iter(run(launch, (*inputs, *given), chain.scalars))
        dx, t, dbias, dscale, dshift = [next(outputs) if want else None for want in gradients[:5]]
    if want_residual and chain.scalars.residual_scale != 1:
        t = (dense(gradient, channels_last) if t is None else t) * chain.scalars.residual_scale
    return Tensors(dx, None, dbias, dscale, dshift, None, None, t)


def backward(
    call: Call | None,
    chain: Chain,
    tensors: Tensors,
    result: Forward,
    gradient: Tensor,
    wanted: Wanted,
    joining: Tensor | None = None,
) -> Tensors:
    """The wanted gradients, given what `kept` left. With a convolution, `joining` is added to that of x."""

    def convolve(way: Call, *inputs: Tensor) -> Tensor:
        epilogue = _PLAIN
        if joining is not None and way.direction is not Direction.BACKWARD_WEIGHTS:
            inputs, epilogue = (*inputs, dense(joining, way.channels_last)), _WITH_RESIDUAL
        return run(
            launch_for(way.direction, way.geometry, inputs, way.channels_last, epilogue, way.options), inputs
        )[0]

    channels_last = None if call is None else call.channels_last
    dx, dweight, *vectors, dresidual = tail_backward(chain, tensors, result, gradient, wanted, channels_last)
    if dx is None:
        dx = gradient
    if call is not None:
        dx, dweight = operand_gradients(call, tensors.x, tensors.weight, dx, (wanted[0], wanted[1]), convolve)
    if dresidual is None and wanted[-1]:
        dresidual = gradient
    return Tensors._make((dx if wanted[0] else None, dweight, *vectors, dresidual))
