"""A chain on tensors, differentiable to any order."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.chain import compute, operators
from torch_miconv.chain.formulas import differentiable_backward, run_formulas
from torch_miconv.chain.op import Chain, Link
from torch_miconv.chain.ops import OPS
from torch_miconv.chain.staging import Stage, Tensors, fit, split, stages
from torch_miconv.conv.autograd import check_saved, readable
from torch_miconv.conv.checks import PLAIN_TYPES, autocast, autocast_dtype, autocast_state, runs_eagerly
from torch_miconv.conv.operators import takes
from torch_miconv.native.launch_graph import LaunchGraph, Outcome, run
from torch_miconv.passes.cast import cast_launch
from torch_miconv.selection import dispatch
from torch_miconv.support import torch_state

_KEY_TYPES = frozenset((int, float, bool, str, tuple, type(None), functools.partial))
_forwards = LaunchGraph(4096)


class _Note(NamedTuple):
    """What like calls share."""

    stage: Stage
    made: tuple[str, ...]  # by forward, which includes an operand that it cast
    wanted: tuple[str, ...]
    kept: list[str]
    backwards: LaunchGraph


@functools.cache
def _stages(names: tuple[str, ...]) -> list[slice]:
    return stages([OPS[name] for name in names])


def run_chain(x: Tensor, chain: Sequence[Link]) -> Tensor:
    if chain and torch.compiler.is_compiling():  # our operator stages it, out of Dynamo's sight
        return _run_indirectly(x, tuple(chain))[0]
    for stage in _stages(tuple([name for name, _ in chain])):
        x = run_stage(x, tuple(chain[stage]))[0]
    return x


def run_stage(x: Tensor, chain: Chain, fork: bool = False) -> tuple[Tensor, Tensor | None, Tensor]:
    """The result, a training norm's statistics, and x.

    With `fork`, that x is for its later readers, which must not write to it. Their gradient then joins the
    stage's own in the convolution's epilogue, which spares autograd an addition.
    """
    if not runs_eagerly(x, x):
        return *_run_indirectly(x, chain), x
    branch, has_conv, differentiable = x, chain[0][0] == "Conv", torch.is_grad_enabled()
    if has_conv and differentiable and torch_state.any_autocast_enabled():
        x = autocast(x)
    tensors, key = {"x": x}, [differentiable, autocast_state(), dispatch.ambient()]
    for op, values in chain:
        key += (op, *values)
        for name, value in values.items():
            if type(value) in _KEY_TYPES:
                key.append(value)
            elif type(value) in PLAIN_TYPES and name in OPS[op].tensors:
                tensors[name] = value
                key.append(Tensor)
            elif isinstance(value, Tensor):
                return *_run_indirectly(branch, chain), branch
            else:
                key.append(tuple(value) if isinstance(value, list) else value)
    # What is made of a frozen weight must not outlive it.
    packed = getattr(tensors.get("weight"), dispatch.PACKED, None)
    graph = (
        _forwards
        if packed is None
        else packed.get(LaunchGraph) or packed.setdefault(LaunchGraph, LaunchGraph())
    )
    results, note = graph(tuple(key), list(tensors.values()), lambda: _forward(x, chain))
    if not results:
        y, statistics, _ = run_stage(x, chain[:note]) if note else (x, None, x)
        return *run_formulas(y, chain[note:], statistics), branch
    made = dict(zip(note.made, results, strict=True))
    y = made["y"]
    if note.wanted:
        saved = tensors | made
        saved = {name: saved[name] for name in note.kept}
        if "mean" in saved or "residual" in saved:
            saved |= (copies := compute.shelter(saved))
            tensors |= copies
        given = ((note, y, saved, tensors.get("weight")), *map(tensors.__getitem__, note.wanted))
        if fork and has_conv and x is branch and "x" in note.wanted:
            y, branch = _record_forked(*given)
        else:
            y = _record(*given)
    return y, made.get("statistics"), branch


def _run_indirectly(x: Tensor, chain: Chain) -> tuple[Tensor, Tensor | None]:
    tensors = [value for _, values in chain for value in values.values() if isinstance(value, Tensor)]
    return operators.run_chain(x, chain) if takes(x, *tensors) else run_formulas(x, chain)


def _forward(x: Tensor, chain: Chain) -> Outcome:
    """What it made, and a _Note. Or nothing, and the number of ops that the kernels take."""
    tensors, settings = split(x, chain)
    wanted = tuple(
        name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()
    )
    casts = {}
    if (
        "weight" in tensors
    ):  # It is cast outside autograd, and its gradient back, which spares the graph a node.
        for name in ("x", "weight"):
            if (dtype := autocast_dtype(operand := tensors[name])) != operand.dtype or torch_state.is_lazy(
                operand
            ):
                (casts[name],) = run(cast_launch(operand, dtype), (operand,))
        tensors |= casts
        chain = (("Conv", chain[0][1] | {"weight": tensors["weight"]}), *chain[1:])
    count, flow = fit(tensors["x"], chain)
    if count < len(chain):
        return (), count
    stage = Stage.of([name for name, _ in chain], settings, flow.call, flow.channels_last)
    made = compute.forward(stage, tensors, wanted) | (casts if wanted else {})
    kept = compute.kept(stage, tensors | made, wanted)
    return list(made.values()), _Note(stage, tuple(made), wanted, kept, LaunchGraph())


class _Fused(torch.autograd.Function):
    """Records a result that has been computed already."""

    @staticmethod
    def forward(ctx: Any, done: tuple[_Note, Tensor, Tensors, Tensor | None], *wanted: Tensor) -> Tensor:
        ctx.note, y, saved, weight = done
        ctx.uncast_weight = weight if "weight" in ctx.note.made else None
        ctx.save_for_backward(*saved.values())
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, gradient, None)


class _Forked(torch.autograd.Function):
    """The same, and x passes through it as a second result."""

    @staticmethod
    def forward(ctx: Any, done: Any, *wanted: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return _Fused.forward(ctx, done, *wanted), wanted[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, joining: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, joining, *[None] * (len(ctx.note.wanted) - 1)
        return None, *_gradients(ctx, gradient, joining)


_record, _record_forked = map(torch_state.direct_apply, (_Fused, _Forked))


def _gradients(ctx: Any, gradient: Tensor, joining: Tensor | None) -> Sequence[Tensor]:
    (stage, _, wanted, kept, graph), uncast, tensors = ctx.note, ctx.uncast_weight, ctx.saved_tensors
    incoming: list[Any] = [readable(each) for each in (gradient, joining) if each is not None]

    def checked() -> Tensors:
        saved = dict(zip(kept, tensors, strict=True))
        if stage.call:
            check_saved(stage.call, saved["x"], saved["weight"], gradient)
        return saved

    def by_kernels() -> Outcome:
        found = compute.backward(stage, checked(), incoming[0], wanted, *incoming[1:])
        if uncast is not None and "weight" in found:
            (found["weight"],) = run(cast_launch(found["weight"], uncast.dtype), (found["weight"],))
        return list(found.values()), None

    if not torch.is_grad_enabled() and all(each is not None for each in incoming):
        return graph((len(incoming), dispatch.ambient()), (*incoming, *tensors), by_kernels)[0]
    saved = checked()
    if uncast is not None:
        with torch_state.without_transforms(), torch.enable_grad():
            saved["weight"] = uncast.to(saved["weight"].dtype)
    found = differentiable_backward(stage, saved, gradient, wanted)
    return list((found if joining is None else found | {"x": found["x"] + joining}).values())
