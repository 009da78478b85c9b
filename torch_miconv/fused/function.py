"""A chain on tensors, differentiable to any order."""

from typing import Any

import torch
from torch import Tensor

from torch_miconv import functional, ops
from torch_miconv.autograd import Call, check_saved, readable
from torch_miconv.checks import check_call, runs_eagerly
from torch_miconv.fused import composite, compute
from torch_miconv.fused import ops as fused_ops
from torch_miconv.fused.chain import Chain, ConvSettings, Running, Tensors
from torch_miconv.fused.compute import Forward, Packed, Wanted
from torch_miconv.fused.recorded import recorded_backward

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))

Result = tuple[Tensor, Tensor | None]  # y, and the batch's statistics as in Forward


def run_forking_chain(
    conv: ConvSettings | None, chain: Chain, tensors: Tensors, running: Running | None = None
) -> tuple[Tensor, Tensor]:
    """y, and a stand-in for x to give to its later readers, which must not write to it.

    Their gradient joins the chain's own in the convolution's epilogue, which spares autograd an addition.
    """
    branch = [tensors.x]
    return run_chain(conv, chain, tensors, running, branch=branch)[0], branch[0]


def run_chain(
    conv: ConvSettings | None,
    chain: Chain,
    tensors: Tensors,
    running: Running | None = None,
    packed: Packed | None = None,
    branch: list[Tensor] | None = None,
) -> Result:
    """`packed` is as in `launch_for`, for a frozen weight. `branch` belongs to `run_forking_chain`."""
    x, weight = tensors[:2]
    if not (runs_eagerly(x, x if conv is None else weight) and _PLAIN_TYPES.issuperset(map(type, tensors))):
        if ops.takes(*tensors) and (conv is None or x.dim() == weight.dim()):
            return fused_ops.run(conv, chain, tensors, running)
        return _run_unfused(conv, chain, tensors, running)
    call = None
    if conv is not None:
        if x.dim() != weight.dim():  # with no batch axis, what follows takes another axis for the channels
            x = functional._convolution(weight.dim() - 2, x, weight, tensors.bias, *conv)
            return run_chain(None, chain, tensors._replace(x=x, weight=None, bias=None), running)
        call, cast_x, cast_weight, _ = check_call(x.dim() - 2, x, weight, None, *conv)
        if cast_x is not x or cast_weight is not weight:
            tensors = Tensors(cast_x, cast_weight, *tensors[2:])
            packed = packed if cast_weight is weight else None
    x, residual = tensors.x, tensors.residual
    shape = compute.result_shape(call, x)
    if 0 in shape or not 2 <= len(shape) <= 5:
        return _run_unfused(conv, chain, tensors, running)
    if residual is not None and (residual.shape != shape or residual.dtype != x.dtype):
        _check_broadcast(residual, shape, x.device)
        head = chain._replace(add=None, activation="identity")
        y, statistics = run_chain(conv, head, tensors._replace(residual=None), running, packed)
        return composite.add_and_activate(chain, y, residual), statistics
    if torch.is_grad_enabled():
        wanted = [tensor is not None and tensor.requires_grad for tensor in tensors]
        if wanted[5] or wanted[6]:  # the kernels treat given statistics as constants
            return _run_unfused(conv, chain, tensors, running)
        if True in wanted:
            result = compute.forward(call, chain, tensors, wanted, running)
            run = (call, chain, wanted, result)
            if branch and branch[0] is x and call is not None and wanted[0]:
                y, branch[0] = _Forked.apply(run, *tensors)
                return y, result.statistics
            return _Fused.apply(run, *tensors), result.statistics
    result = compute.forward(call, chain, tensors, None, running, packed)
    return result.y, result.statistics


def _check_broadcast(residual: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    """Fails where the addition would, but before any running statistic has moved."""
    sizes = zip(reversed(residual.shape), reversed(shape), strict=False)
    if any(a != b and 1 not in (a, b) for a, b in sizes) or (residual.dim() and residual.device != device):
        raise RuntimeError(
            f"Add: cannot add a residual {list(residual.shape)} on {residual.device} "
            f"to a result {list(shape)} on {device}"
        )


def _run_unfused(
    conv: ConvSettings | None, chain: Chain, tensors: Tensors, running: Running | None
) -> Result:
    x, weight = tensors[:2]
    if conv is not None:
        x = functional._convolution(weight.dim() - 2, x, weight, None, *conv)
    if chain.norm == "training":
        compute.check_batch(x.shape, chain.scalars.eps)
    y, statistics = composite.normalize(chain, Tensors(x, *tensors[1:]))
    y = composite.add_and_activate(chain, y.to(x.dtype), tensors.residual)
    if running and statistics is not None:
        compute.update_running(running, statistics)
    elif running and running.count is not None:  # an empty batch is counted, and no more
        running.count.add_(1)
    return y, statistics


class _Fused(torch.autograd.Function):
    """Records a result that has been computed already."""

    @staticmethod
    def forward(ctx: Any, run: tuple[Call | None, Chain, Wanted, Forward], *tensors: Any) -> Tensor:
        ctx.call, ctx.chain, wanted, result = run
        kept_tensors, kept_result = compute.kept(ctx.chain, Tensors._make(tensors), result, wanted)
        ctx.save_for_backward(*kept_tensors, *kept_result)
        return result.y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, gradient)


class _Forked(torch.autograd.Function):
    """The same, and x passes through it as a second result."""

    @staticmethod
    def forward(ctx: Any, run: tuple[Call, Chain, Wanted, Forward], *tensors: Any) -> tuple[Tensor, Tensor]:
        return _Fused.forward(ctx, run, *tensors), tensors[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, joining: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, gradient, joining)


def _gradients(ctx: Any, gradient: Tensor, joining: Tensor | None = None) -> Tensors:
    saved, count, wanted = ctx.saved_tensors, len(Tensors._fields), ctx.needs_input_grad[1:]
    call, tensors, result = ctx.call, Tensors._make(saved[:count]), Forward._make(saved[count:])
    if call is not None:
        check_saved(call, tensors.x, tensors.weight, gradient)
    plain = readable(gradient)
    if plain is None or torch.is_grad_enabled():
        gradients = recorded_backward(call, ctx.chain, tensors, result, gradient, wanted)
    elif joining is not None and (joins := readable(joining)) is not None:
        return compute.backward(call, ctx.chain, tensors, result, plain, wanted, joins)
    else:
        gradients = compute.backward(call, ctx.chain, tensors, result, plain, wanted)
    return gradients if joining is None else gradients._replace(x=gradients.x + joining)
