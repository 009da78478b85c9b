"""A chain on tensors, differentiable to any order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv import functional, ops, torch_state
from torch_miconv.autograd import Call, check_saved, readable
from torch_miconv.checks import autocast, autocast_dtype, autocast_state, check_call, runs_eagerly
from torch_miconv.fused import composite, compute
from torch_miconv.fused import ops as fused_ops
from torch_miconv.fused.chain import Chain, ConvSettings, Running, Tensors
from torch_miconv.fused.compute import Forward, Wanted
from torch_miconv.fused.recorded import recorded_backward
from torch_miconv.launch_graph import LaunchGraph, run
from torch_miconv.passes import cast_launch
from torch_miconv.selection import dispatch

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
_TENSORS = len(Tensors._fields)
_forwards = LaunchGraph(4096)
Slots = Sequence[Any]

Result = tuple[Tensor, Tensor | None]  # y, and the batch's statistics as in Forward


class _Backward(NamedTuple):
    """What the backward passes of like calls share."""

    call: Call | None
    chain: Chain
    wanted: Wanted
    graph: LaunchGraph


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
    branch: list[Tensor] | None = None,
    tell_apart: Callable[[], None] | None = None,
) -> Result:
    """`branch` belongs to `run_forking_chain`."""
    x, weight = tensors[:2]
    if any(vector is not None and vector.dim() != 1 for vector in tensors[3:7]):  # PyTorch only counts them
        vectors = [None if vector is None else vector.reshape(-1) for vector in tensors[3:7]]
        tensors = Tensors._make((*tensors[:3], *vectors, tensors.residual))
    if running and not running.mean.dim() == running.variance.dim() == 1:
        running = running._replace(mean=running.mean.view(-1), variance=running.variance.view(-1))
    if conv is not None and isinstance(x, Tensor) and (x.dim() != weight.dim() or x.shape[1] == 0):
        # With no batch axis, or no input channels, what follows the convolution has other channels.
        x = functional._convolution(weight.dim() - 2, x, weight, tensors.bias, *conv)
        return run_chain(None, chain, tensors._replace(x=x, weight=None, bias=None), running)
    if not (
        runs_eagerly(x, x if conv is None else weight)
        and _PLAIN_TYPES.issuperset(types := tuple(map(type, tensors)))
    ):
        if ops.takes(*tensors):
            return fused_ops.run_chain(conv, chain, tensors, running)
        return _run_unfused(conv, chain, tensors, running)
    if conv is not None and torch_state.any_autocast_enabled() and (cast := autocast(x)) is not x:
        tensors, branch = Tensors(cast, *tensors[1:]), None
        x, types = cast, (type(cast), *types[1:])

    given = (*tensors, *running[:3]) if running else tensors
    key = (
        conv,
        chain,
        types,
        running and (running.momentum, running.count is None),
        x.shape,
        conv and weight.shape,
        torch.is_grad_enabled(),
        autocast_state(),
        dispatch.ambient(),
    )
    packed = getattr(weight, dispatch.PACKED, None)
    graph = (
        _forwards
        if packed is None
        else packed.get(LaunchGraph) or packed.setdefault(LaunchGraph, LaunchGraph())
    )
    slots, backward = _replayed(graph, key, given, lambda: _forward(conv, chain, tensors, running))
    if not slots:
        if tell_apart is not None:
            tell_apart()
        return run_in_parts(conv, chain, tensors, running)
    y, statistics, *saved = slots
    if backward is None:
        return y, statistics
    saved[:_TENSORS] = kept = compute.sheltered(Tensors._make(saved[:_TENSORS]))
    if kept.residual is not None:
        tensors = tensors._replace(residual=kept.residual)
    if branch and conv is not None and backward.wanted[0]:
        y, branch[0] = _record_forked((backward, y, saved), *tensors)
        return y, statistics
    return _record((backward, y, saved), *tensors), statistics


def _forward(
    conv: ConvSettings | None,
    chain: Chain,
    tensors: Tensors,
    running: Running | None,
) -> tuple[Slots, _Backward | None]:
    """y, the statistics and what to save; and the backward pass. Nothing if no kernel takes the chain."""
    wanted = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors]
    x, weight, residual, call = tensors.x, tensors.weight, tensors.residual, None
    if conv is not None:
        # The weight is cast outside autograd, and its gradient back, which spares the graph a node.
        if (dtype := autocast_dtype(weight)) != weight.dtype:
            (weight,) = run(cast_launch(weight, dtype), (weight,))
            tensors = tensors._replace(weight=weight)
        call = check_call(x.dim() - 2, x, weight, None, *conv)[0]
        if chain.norm and x.dim() == 3:  # in 1-D, only a convolution knows channels-last
            call = call._replace(channels_last=False)
    shape = compute.result_shape(call, x)
    if 0 in shape or not 2 <= len(shape) <= 5 or wanted[5] or wanted[6]:  # given statistics are constants
        return (), None
    if residual is not None and (residual.shape != shape or residual.dtype != x.dtype):
        _check_broadcast(residual, shape, x.device)
        return (), None
    if True not in wanted:
        result = compute.forward(call, chain, tensors, None, running)
        return (result.y, result.statistics), None
    result = compute.forward(call, chain, tensors, wanted, running)
    kept_tensors, kept_result = compute.kept(chain, tensors, result, wanted)
    return (result.y, result.statistics, *kept_tensors, *kept_result), _Backward(
        call, chain, wanted, LaunchGraph()
    )


def _replayed(graph: LaunchGraph, key: Any, given: Slots, function: Callable[[], Any]) -> Any:
    """The graph, for slots that may hold None."""

    def present() -> Any:
        slots, note = function()
        return [each for each in slots if each is not None], ([each is not None for each in slots], note)

    tensors, (filled, note) = graph(key, [each for each in given if each is not None], present)
    found = iter(tensors)
    return [next(found) if each else None for each in filled], note


def _check_broadcast(residual: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    """Fails where the addition would, but before any running statistic has moved."""
    sizes = zip(reversed(residual.shape), reversed(shape), strict=False)
    if any(a != b and 1 not in (a, b) for a, b in sizes) or (residual.dim() and residual.device != device):
        raise RuntimeError(
            f"Add: cannot add a residual {list(residual.shape)} on {residual.device} "
            f"to a result {list(shape)} on {device}"
        )


def run_in_parts(
    conv: ConvSettings | None,
    chain: Chain,
    tensors: Tensors,
    running: Running | None,
    residual_first: bool = False,
) -> Result:
    """The kernels may still take all that comes before the residual."""
    if tensors.residual is None:
        return _run_unfused(conv, chain, tensors, running)
    head = chain._replace(add=None, activation="identity")
    y, statistics = run_chain(conv, head, tensors._replace(residual=None), running)
    return composite.add_and_activate(chain, y, tensors.residual, None, residual_first), statistics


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
    if running:
        compute.update_running(running, statistics)
    return y, statistics


class _Fused(torch.autograd.Function):
    """Records a result that has been computed already."""

    @staticmethod
    def forward(ctx: Any, run: tuple[_Backward, Tensor, Slots], *tensors: Any) -> Tensor:
        ctx.shared, y, saved = run
        ctx.uncast_weight = None if saved[1] is tensors[1] else tensors[1]
        ctx.save_for_backward(*saved)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, gradient, None)


class _Forked(torch.autograd.Function):
    """The same, and x passes through it as a second result."""

    @staticmethod
    def forward(ctx: Any, run: tuple[_Backward, Tensor, Slots], *tensors: Any) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return _Fused.forward(ctx, run, *tensors), tensors[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, joining: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, *Tensors(joining)
        return None, *_gradients(ctx, gradient, joining)


_record, _record_forked = map(torch_state.direct_apply, (_Fused, _Forked))


def _gradients(ctx: Any, gradient: Tensor, joining: Tensor | None) -> Slots:
    call, chain, wanted, graph = ctx.shared
    saved, plain = ctx.saved_tensors, readable(gradient)
    joins = None if joining is None else readable(joining)
    by_kernels = plain is not None and (joining is None or joins is not None) and not torch.is_grad_enabled()
    tensors, result = Tensors._make(saved[:_TENSORS]), Forward._make(saved[_TENSORS:])

    def launch() -> tuple[Slots, None]:
        if call is not None:
            check_saved(call, tensors.x, tensors.weight, gradient)
        assert plain is not None
        gradients = compute.backward(call, chain, tensors, result, plain, wanted, joins)
        if gradients.weight is not None and ctx.uncast_weight is not None:
            (wide,) = run(cast_launch(gradients.weight, ctx.uncast_weight.dtype), (gradients.weight,))
            gradients = gradients._replace(weight=wide)
        return gradients, None

    if by_kernels:
        return _replayed(graph, (joins is None, dispatch.ambient()), (plain, *saved, joins), launch)[0]
    if call is not None:
        check_saved(call, tensors.x, tensors.weight, gradient)
    if ctx.uncast_weight is not None:
        with torch_state.without_transforms(), torch.enable_grad():
            tensors = tensors._replace(weight=ctx.uncast_weight.to(tensors.weight.dtype))
    gradients = recorded_backward(call, chain, tensors, result, gradient, wanted)
    return gradients if joining is None else gradients._replace(x=gradients.x + joining)
