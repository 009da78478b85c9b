"""Fused chains as operators under torch.ops.miconv. See torch_miconv/ops.py, whose pattern they follow.

`fused` takes a chain as the user wrote it, and decomposes into `fused_forward`. The gradient of that is
`fused_backward` and then the convolution's two. None of them changes a tensor: a training norm returns the
batch's statistics, and the running ones are updated outside.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_miconv import ops, passes, torch_state
from torch_miconv.autograd import Call, operand_gradients
from torch_miconv.checks import has_kernels
from torch_miconv.epilogue import ACTIVATIONS, Scalars, accumulator_dtype
from torch_miconv.fused import composite, compute
from torch_miconv.fused.chain import Chain, ConvSettings, Running, Tensors
from torch_miconv.fused.compute import Forward, Wanted
from torch_miconv.fused.recorded import recorded_backward
from torch_miconv.layout import Sizes, dense_strides, suggests_channels_last
from torch_miconv.problem import Direction

_VECTORS = "Tensor? bias, Tensor? scale, Tensor? shift, Tensor? mean, Tensor? variance"
_TENSORS = f"Tensor input, Tensor? weight, {_VECTORS}, Tensor? residual"
_CHAIN = (
    "str? norm, str? add, str activation, float conv_scale, float residual_scale, float eps, float alpha, "
    "float beta, float gamma"
)
_CHAIN_START, _CHAIN_END = 8, 17  # among the arguments; each operator begins with eight tensors


def run_chain(
    conv: ConvSettings | None, chain: Chain, tensors: Tensors, running: Running | None
) -> tuple[Tensor, Tensor | None]:
    settings = ops.listed(*(conv or ConvSettings()))
    y, statistics = torch.ops.miconv.fused(*tensors, *_flat(chain), *settings)
    if chain.norm != "training":
        return y, None
    if running:
        compute.update_running(running, statistics if statistics.numel() else None)
    return y, statistics


def _flat(chain: Chain) -> tuple[Any, ...]:
    return chain.norm, chain.add, chain.activation, *chain.scalars


def _split(arguments: Sequence[Any]) -> tuple[Sequence[Any], Chain, Sequence[Any]]:
    """An operator's tensors, its chain, and the arguments that follow."""
    norm, add, activation, *scalars = arguments[_CHAIN_START:_CHAIN_END]
    for name, value, valid in (
        ("norm", norm, (None, "inference", "training")),
        ("add", add, (None, "before", "after")),
        ("activation", activation, ACTIVATIONS),
    ):
        if value not in valid:
            raise ValueError(f"unknown {name} {value!r}: valid are {', '.join(map(str, valid))}")
    return arguments[:_CHAIN_START], Chain(norm, add, activation, Scalars(*scalars)), arguments[_CHAIN_END:]


def _fused(*arguments: Any) -> tuple[Tensor, Tensor]:
    given, chain, settings = _split(arguments)
    y, statistics = _decompose(chain, Tensors._make(given), settings)
    return y, y.new_empty(0) if statistics is None else statistics


def _decompose(chain: Chain, tensors: Tensors, settings: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    x, weight, residual = tensors.x, tensors.weight, tensors.residual
    call = None if weight is None else ops.resolve_call(x, weight, None, *settings)
    shape = compute.result_shape(call, x)
    wanted = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors]
    if chain.norm == "training":
        compute.check_batch(shape, chain.scalars.eps)
    if 0 in shape or not 2 <= len(shape) <= 5 or wanted[5] or wanted[6] or torch_state.under_transform():
        z = x if call is None else torch.ops.miconv.convolution(x, weight, None, *settings)
        y, statistics = composite.normalize(chain, tensors._replace(x=z))
        return composite.add_and_activate(chain, y.to(x.dtype), residual), statistics
    if residual is not None and (residual.shape != shape or residual.dtype != x.dtype):
        head = chain._replace(add=None, activation="identity")
        y, statistics = _decompose(head, tensors._replace(residual=None), settings)
        return composite.add_and_activate(chain, y, residual), statistics

    channels_last = call.channels_last if call else suggests_channels_last(x.shape, x.stride())
    channels_last = channels_last and not (chain.norm and len(shape) == 3)
    moved = ops.prefers_channels_last(x)
    if moved:
        residual = None if residual is None else ops.as_channels_last(residual)
        tensors = Tensors(ops.as_channels_last(x), *tensors[1:7], residual)
    geometry = ops.resolved(call)[:-1] if call else ([1], [1], [0], [1], 1)  # which nothing reads
    transposed = call is not None and call.direction is Direction.BACKWARD_DATA
    y, *rest = _FORWARD(*tensors, *_flat(chain), wanted, transposed, *geometry, moved or channels_last)
    statistics = rest[-1] if chain.norm == "training" else None
    return ops.as_channels_first(y) if moved and not channels_last else y, statistics


# fused_forward returns those of Forward's tensors that exist. `wanted` names the gradients to prepare for.


def _read(arguments: Sequence[Any]) -> tuple[Call | None, Chain, Tensors, Wanted | None]:
    given, chain, (wanted, transposed, *resolved) = _split(arguments)
    x, weight = given[:2]
    direction = Direction.BACKWARD_DATA if transposed else Direction.FORWARD
    call = None if weight is None else ops.call_of(direction, x, weight, *resolved)
    return call, chain, Tensors._make(given), wanted if any(wanted) else None


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _check_chain(chain: Chain, tensors: Tensors, like: Tensor, shape: Sizes) -> None:
    given = [tensor is not None for tensor in (tensors.mean, tensors.variance)]
    if given != [chain.norm == "inference"] * 2:
        raise RuntimeError("BatchNorm: a mean and a variance go with an inference norm, and with no other")
    if not has_kernels(like) or 0 in shape or not 2 <= len(shape) <= 5:
        raise RuntimeError(f"no fused kernel takes {list(shape)} of {like.dtype}")


def _real_forward(*arguments: Any) -> list[Tensor]:
    call, chain, tensors, wanted = _read(arguments)
    x, channels_last = tensors.x, arguments[-1]
    _check_chain(chain, tensors, x, compute.result_shape(call, x))
    if (tensors.residual is None) != (chain.add is None):
        raise RuntimeError("Add: a residual goes with an add")
    if call:
        ops.check_operands(call, x, tensors.weight)
    elif x.stride() != (strides := dense_strides(x.shape, channels_last)):
        # The result's format is read from x, and Inductor is free to choose the strides of size-1 axes.
        tensors = tensors._replace(x=passes.dense(x, channels_last).as_strided(x.shape, strides))
    return _present(compute.forward(call, chain, tensors, wanted))


def _fake_forward(*arguments: Any) -> list[Tensor]:
    call, chain, tensors, wanted = _read(arguments)
    shape = compute.result_shape(call, tensors.x)
    return _present(compute.forward_like(chain, tensors, shape, arguments[-1], wanted))


def _flops(*arguments: Any, out_val: Any = None) -> int:
    call = _read(arguments)[0]
    return call.geometry.flops if call else 0


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.call, ctx.chain, tensors, ctx.wanted = _read(inputs)
    ctx.channels_last = inputs[-1]
    y, *rest = output
    ctx.mark_non_differentiable(*rest)
    ctx.set_materialize_grads(False)
    statistics = rest.pop() if ctx.chain.norm == "training" else None
    mask = rest.pop() if rest and rest[-1].dtype is torch.uint8 else None
    result = Forward(y, rest.pop() if rest else None, mask, statistics)
    kept_tensors, kept_result = compute.kept(ctx.chain, tensors, result, ctx.wanted or [False] * len(tensors))
    ctx.save_for_backward(*compute.sheltered(kept_tensors), *kept_result)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad
    tensors, result, wanted = Tensors._make(saved[:8]), Forward._make(saved[8:]), list(needed[:8])
    call, chain, nothing = ctx.call, ctx.chain, [None] * (len(needed) - 8)
    if not ctx.wanted or any(now and not then for now, then in zip(wanted, ctx.wanted, strict=True)):
        raise RuntimeError("miconv::fused_forward was not told to prepare for this gradient")
    if gradients[0] is None:
        return *[None] * 8, *nothing
    if torch.is_grad_enabled():
        return *recorded_backward(call, chain, tensors, result, gradients[0], wanted), *nothing
    gradient = ops.in_format_of(ctx.channels_last, gradients[0])
    computed = _computed(chain, ctx.wanted)
    outputs: Any = ()
    if any(computed):
        z = result.sums if call else tensors.x
        evidence = (result.y, *(None if each is None else each.contiguous() for each in result[2:]))
        outputs = _BACKWARD(
            gradient, z, *tensors[2:], *_flat(chain), ctx.wanted, *evidence, ctx.channels_last
        )
    outputs = iter(outputs)
    dx, dweight, *vectors, dresidual = [next(outputs) if each else None for each in computed]
    dx, dresidual = gradient if dx is None else dx, gradient if dresidual is None else dresidual
    if call:
        operands = (tensors.x, tensors.weight)
        dx, dweight = operand_gradients(call, *operands, dx, (wanted[0], wanted[1]), ops.convolve)
    pairs = zip((dx, dweight, *vectors, dresidual), wanted, strict=True)
    return *(each if want else None for each, want in pairs), *nothing


# fused_backward stops at the convolution: its `input` is the convolution's output, if that was kept.


def _computed(chain: Chain, wanted: Wanted) -> list[bool]:
    """For each of Tensors, whether fused_backward returns its gradient."""
    x_passes, residual_passes = compute.passes_through(chain)
    x = (wanted[0] or wanted[1]) and not x_passes
    return [x, False, *wanted[2:5], False, False, wanted[7] and not residual_passes]


def _real_backward(*arguments: Any) -> list[Tensor]:
    (gradient, z, *rest), chain, (wanted, y, mask, statistics, channels_last) = _split(arguments)
    tensors, shape = Tensors(z, None, *rest), gradient.shape
    _check_chain(chain, tensors, gradient, shape)
    everything = tensors._replace(x=gradient, residual=gradient)
    kept_tensors, kept_result = compute.kept(chain, everything, Forward(gradient, None, mask), wanted)
    needs = zip((kept_tensors.x, kept_tensors.residual, kept_result.y), (z, tensors.residual, y), strict=True)
    rows = ((3, shape[1]), accumulator_dtype(gradient.dtype)) if chain.norm == "training" else None
    bits = ((passes.mask_bytes(shape, gradient.dtype),), torch.uint8) if channels_last else None
    if (
        any((needed is None) != (given is None) for needed, given in needs)
        or _layout(statistics, gradient) != rows
        or (mask is not None and not (gradient.is_cuda and _layout(mask, gradient) == bits))
    ):
        raise RuntimeError("miconv::fused_backward was not given what fused_forward keeps for this chain")
    result = Forward(y, None, mask, statistics)
    return _present(compute.tail_backward(chain, tensors, result, gradient, wanted, channels_last))


def _layout(tensor: Tensor | None, beside: Tensor) -> Any:
    if tensor is None:
        return None
    return tensor.device == beside.device and tensor.is_contiguous() and (tensor.shape, tensor.dtype)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    tensors, chain, (wanted, *_, channels_last) = _split(arguments)
    gradient, strides = tensors[0], dense_strides(tensors[0].shape, channels_last)
    return [
        like.new_empty(like.shape) if 2 <= index < 7 else gradient.new_empty_strided(gradient.shape, strides)
        for index, (like, computed) in enumerate(zip(tensors, _computed(chain, wanted), strict=True))
        if computed
    ]


_FORWARD = ops.define_kernel(
    "fused_forward",
    f"({_TENSORS}, {_CHAIN}, bool[] wanted, bool transposed, {ops.RESOLVED}) -> Tensor[]",
    _real_forward,
    _fake_forward,
    _flops,
)
_BACKWARD = ops.define_kernel(
    "fused_backward",
    f"(Tensor grad_output, Tensor? input, {_VECTORS}, Tensor? residual, {_CHAIN}, bool[] wanted, "
    "Tensor? output, Tensor? mask, Tensor? statistics, bool channels_last) -> Tensor[]",
    _real_backward,
    _fake_backward,
)
torch.library.register_autograd(_FORWARD, _backward, setup_context=_remember, lib=ops.library)
ops.define_composite("fused", f"({_TENSORS}, {_CHAIN}, {ops.SETTINGS}) -> (Tensor, Tensor)", _fused, cast=2)
