"""A chain on tensors, differentiable to any order."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.chain import compute, operators
from torch_miconv.chain.formulas import differentiable_backward, run_formulas
from torch_miconv.chain.op import Chain, Link
from torch_miconv.chain.ops import OPS
from torch_miconv.chain.staging import Stage, Tensors, fit, split, stages, wanted_of
from torch_miconv.conv.autograd import check_saved, readable
from torch_miconv.conv.checks import PLAIN_TYPES, autocast, autocast_dtype, autocast_state, runs_eagerly
from torch_miconv.conv.operators import takes
from torch_miconv.native.launch_graph import LaunchGraph, Outcome, run
from torch_miconv.passes.cast import cast_launch
from torch_miconv.selection import dispatch
from torch_miconv.support import torch_state

_forwards = LaunchGraph(4096)

Pick = Callable[[Sequence[Any]], Any]


class _Note(NamedTuple):
    """What like calls share. The picks are from the given tensors and then those that forward made."""

    stage: Stage
    wanted: tuple[str, ...]
    kept: list[str]
    pick_wanted: Pick
    pick_kept: Pick
    shelters: bool
    casts_weight: bool
    backwards: LaunchGraph


def _pick(places: Sequence[int]) -> Pick:
    return itemgetter(*places) if len(places) > 1 else lambda items: tuple(items[at] for at in places)


@functools.cache
def _sorter(names: tuple[str, ...], types: tuple[type, ...]) -> tuple[Pick, Pick] | None:
    """Picks the tensors among a stage's values, and the rest. None where a value needs a closer look."""
    allowed = {"x", *(name for op in OPS.values() for name in op.tensors)}
    places = [at for at, kind in enumerate(types) if issubclass(kind, Tensor)]
    if not all(types[at] in PLAIN_TYPES and names[at] in allowed for at in places):
        return None
    rest = _pick([at for at in range(len(types)) if at not in places])
    hashable = not any(issubclass(kind, list) for kind in types)
    return _pick(places), rest if hashable else lambda values: repr(rest(values))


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
    branch, has_conv = x, chain[0][0] == "Conv"
    differentiable, autocasts = torch.is_grad_enabled(), autocast_state()
    if autocasts and has_conv and differentiable:
        x = autocast(x)
    names, values = ["x"], [x]
    for op, its in chain:
        names += ("op", *its)
        values += (op, *its.values())  # type: ignore[arg-type]
    if (sorter := _sorter(tuple(names), tuple(map(type, values)))) is None:
        return *_run_indirectly(branch, chain), branch
    given, graph = sorter[0](values), _forwards
    if has_conv and (packed := getattr(chain[0][1]["weight"], dispatch.PACKED, None)) is not None:
        # It holds the packed weight, and must end with that.
        graph = packed.get(LaunchGraph) or packed.setdefault(LaunchGraph, LaunchGraph())
    key = (sorter, sorter[1](values), differentiable, autocasts, dispatch.ambient())
    made, note = graph(key, given, lambda: _forward(x, chain))
    if not made:
        y, statistics, _ = run_stage(x, chain[:note]) if note else (x, None, x)
        return *run_formulas(y, chain[note:], statistics), branch
    y = made[0]
    if note.wanted:
        saved, inputs = note.pick_kept(every := (*given, *made)), note.pick_wanted(every)
        if note.shelters:
            copy_or = compute.shelter(dict(zip(note.kept, saved, strict=True))).get
            saved, inputs = list(map(copy_or, note.kept, saved)), list(map(copy_or, note.wanted, inputs))
        done = (note, y, saved, chain[0][1]["weight"] if note.casts_weight else None)
        if fork and has_conv and x is branch and note.wanted[0] == "x":
            y, branch = _record_forked(done, *inputs)
        else:
            y = _record(done, *inputs)
    return y, made[-1] if note.stage.training else None, branch


def _run_indirectly(x: Tensor, chain: Chain) -> tuple[Tensor, Tensor | None]:
    tensors = [value for _, values in chain for value in values.values() if isinstance(value, Tensor)]
    return operators.run_chain(x, chain) if takes(x, *tensors) else run_formulas(x, chain)


def _forward(x: Tensor, chain: Chain) -> Outcome:
    """What it made, and a _Note. Or nothing, and the number of ops that the kernels take."""
    tensors, settings = split(x, chain)
    wanted, casts = wanted_of(tensors), {}
    if "weight" in tensors:  # cast outside autograd, and its gradient back, which spares the graph a node
        for name in ("x", "weight"):
            if (dtype := autocast_dtype(operand := tensors[name])) != operand.dtype:
                (casts[name],) = run(cast_launch(operand, dtype), (operand,))
        tensors |= casts
        chain = (("Conv", chain[0][1] | {"weight": tensors["weight"]}), *chain[1:])
    count, flow = fit(tensors["x"], chain)
    if count < len(chain):
        return (), count
    stage = Stage.of([name for name, _ in chain], settings, flow.call, flow.channels_last)
    made = compute.forward(stage, tensors, wanted)
    made = {"y": made["y"], **(casts if wanted else {}), **made}
    kept = compute.kept(stage, tensors | made, wanted)
    places = {name: at for at, name in enumerate((*tensors, *made))}
    picks = _pick(list(map(list(tensors).index, wanted))), _pick([places[name] for name in kept])
    flags = "mean" in kept or "residual" in kept, "weight" in casts
    return list(made.values()), _Note(stage, wanted, kept, *picks, *flags, LaunchGraph())


class _Fused(torch.autograd.Function):
    """Records a result that has been computed already."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], *wanted: Tensor) -> Tensor:
        ctx.note, y, saved, ctx.uncast_weight = done
        ctx.save_for_backward(*saved)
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
    (stage, wanted, kept, *_, graph), uncast, tensors = ctx.note, ctx.uncast_weight, ctx.saved_tensors
    incoming: Any = (readable(gradient),) if joining is None else (readable(gradient), readable(joining))

    def checked() -> Tensors:
        saved = dict(zip(kept, tensors, strict=True))
        if stage.call:
            check_saved(stage.call, saved["x"], saved["weight"], gradient)
        return saved

    def by_kernels() -> Outcome:
        given = (stage, checked(), incoming[0], wanted)
        convolve = functools.partial(compute.launch_convolution, None if joining is None else incoming[1])
        found = compute.backward(*given, compute.tail_backward(*given), convolve)
        if uncast is not None and "weight" in found:
            (found["weight"],) = run(cast_launch(found["weight"], uncast.dtype), (found["weight"],))
        return list(found.values()), None

    if not torch.is_grad_enabled() and incoming[0] is not None and incoming[-1] is not None:
        return graph((len(incoming), dispatch.ambient()), (*incoming, *tensors), by_kernels)[0]
    saved = checked()
    if uncast is not None:
        with torch_state.without_transforms(), torch.enable_grad():
            saved["weight"] = uncast.to(saved["weight"].dtype)
    found = differentiable_backward(stage, saved, gradient, wanted)
    return list((found if joining is None else found | {"x": found["x"] + joining}).values())
