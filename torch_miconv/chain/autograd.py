"""A chain on tensors, differentiable to any order."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.chain import compute, gram_stage, operators
from torch_miconv.chain.formulas import differentiable_backward, replayable_formulas, run_formulas
from torch_miconv.chain.inputs import RESIDUALS
from torch_miconv.chain.joining import place_for
from torch_miconv.chain.moved import Mark, Use, alias, is_moved, mark, mark_of, marks, restored, strides_in
from torch_miconv.chain.op import Chain, Link
from torch_miconv.chain.ops import OPS
from torch_miconv.chain.ops.group_norm import moments_of
from torch_miconv.chain.staging import (
    RESULT,
    Stage,
    Tensors,
    fit,
    held_chain,
    lies_last,
    result_of,
    split,
    wanted_of,
    wants_moments,
    with_moments,
)
from torch_miconv.chain.wishes import Wishes
from torch_miconv.conv.autograd import check_saved, readable
from torch_miconv.conv.checks import PLAIN_TYPES, autocast, autocast_dtype, autocast_state, runs_eagerly
from torch_miconv.conv.operators import takes
from torch_miconv.native.launch_graph import LaunchGraph, Outcome, current_recording, run, viewed
from torch_miconv.passes.cast import cast_launch
from torch_miconv.passes.copying import copied, framed, laid_out
from torch_miconv.passes.frame import is_channels_last
from torch_miconv.passes.sample_norm import moments_launch
from torch_miconv.selection import dispatch
from torch_miconv.support import torch_state

_forwards = LaunchGraph(4096)

Pick = Callable[[Sequence[Any]], Any]


class Note(NamedTuple):
    """What like calls share. The picks are from the given tensors and then those that forward made."""

    stage: Stage
    wanted: tuple[str, ...]
    kept: list[str]
    pick_wanted: Pick
    pick_kept: Pick
    shelters: tuple[str, ...]  # those of the kept that are saved as copies
    joins: bool
    casts_weight: bool
    moved: Mark
    unmoved: tuple[str, ...]  # the wanted gradients that must not be moved with the result
    backwards: LaunchGraph


class Differentiated(NamedTuple):
    """A stage that autograd has recorded, as a launch graph's recording hears of it."""

    note: Note
    inputs: Sequence[Tensor]  # the wanted ones
    y: Tensor
    branch: Tensor | None
    saved: Sequence[Tensor]
    uncast_weight: Tensor | None


class _Cut(NamedTuple):
    links: int  # how many the first stage takes
    measures: bool  # whether the next wants the moments of its result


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


def run_chain(x: Tensor, chain: Sequence[Link]) -> Tensor:
    return run_stage(x, tuple(chain))[0] if chain else x


def run_stage(
    x: Tensor, chain: Chain, fork: bool = False, wishes: Wishes | None = None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The result, a training norm's statistics or the moments that the chain asks for, and x.

    With `fork`, that x is for its later readers, which must not write to it. Their gradient then joins the
    stage's own in the convolution's epilogue or a norm's last pass, which spares autograd an addition.
    `wishes` are for a call that a launch graph records, with gradients off.
    """
    if not runs_eagerly(x, x):
        return *_run_indirectly(x, chain), x
    branch, has_conv = x, chain[0][0] == "Conv"
    differentiable, autocasts = torch.is_grad_enabled(), autocast_state()
    if autocasts and has_conv and differentiable and x.requires_grad:
        x = mark(autocast(x), is_moved(x))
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
    key = (sorter, sorter[1](values), differentiable, autocasts, dispatch.ambient(), marks(given))
    made, note = graph(key, given, lambda: _forward(x, chain, wishes))
    if not made:
        y, statistics, passed = _run_in_parts(x, chain, note, fork and x is branch, wishes)
        return y, statistics, passed if x is branch else branch
    y = made[0]
    if note.wanted:
        saved, inputs = originals = note.pick_kept(every := (*given, *made)), note.pick_wanted(every)
        if note.shelters:
            copy_or = compute.shelter(dict(zip(note.kept, saved, strict=True))).get
            saved, inputs = list(map(copy_or, note.kept, saved)), list(map(copy_or, note.wanted, inputs))
        uncast, forked = chain[0][1]["weight"] if note.casts_weight else None, None
        if fork and note.joins and x is branch:
            y, forked = _record_forked((note, y, saved, uncast), *inputs)
            branch = mark(viewed(x, forked), mark_of(x))
        else:
            y = _record((note, y, saved, uncast), *inputs)
        if recording := current_recording():
            recording.remarks.append(Differentiated(note, originals[1], y, forked, originals[0], uncast))
    reports = note.stage.training or note.stage.settings.get("measures")
    return mark(y, note.moved), made[-1] if reports else None, branch


def _run_in_parts(
    x: Tensor, chain: Chain, cut: _Cut, fork: bool, wishes: Wishes | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """For a chain that is more than one stage, or whose first op no kernel takes as it stands."""
    (name, values), rest = chain[0], chain[cut.links or 1 :]
    if cut.links:
        use = min(result_of(chain).get("use", Use.SEEN), Use.UNSEEN)
        y, statistics, x = run_stage(
            x, (*chain[: cut.links], (RESULT, {"use": use, "measures": cut.measures})), fork
        )
        if use:
            rest = (*rest[:-1], (RESULT, result_of(chain) | {"own_input": True}))
        if cut.measures:
            rest, statistics = with_moments(rest, statistics), None
    elif restated := OPS[name].restate(x, values, rest):
        y, statistics, branch = run_stage(*restated, fork and restated[0] is x, wishes)
        return y, statistics, branch if restated[0] is x else x
    else:
        if notice := values.get("notice"):
            notice()
        y, statistics = replayable_formulas(x, chain[:1], bool(result_of(chain).get("use")))
    if not rest or rest[0][0] == RESULT:
        return y, _moments(y) if rest and rest[0][1].get("measures") else statistics, x
    y, later, _ = run_stage(y, rest, False, wishes)
    return y, statistics if later is None else later, x


def _moments(y: Tensor) -> Tensor:
    if not (runs_eagerly(y, y) and 2 <= y.dim() <= 5 and y.numel()):
        return moments_of(y)
    frame, (y,) = framed(y.dim() > 2 and y.stride(1) == 1, x=y)
    return run(moments_launch(frame), (y,))[0]


def _run_indirectly(x: Tensor, chain: Chain) -> tuple[Tensor, Tensor | None]:
    tensors = [value for _, values in chain for value in values.values() if isinstance(value, Tensor)]
    if not (isinstance(x, Tensor) and takes(x, *tensors)):
        return run_formulas(x, chain)
    chain = tuple([(op, {name: restored(value) for name, value in values.items()}) for op, values in chain])
    return operators.run_chain(restored(x), chain)


def _engine(stage: Stage) -> Any:
    return gram_stage if "gram" in stage.settings else compute


def _forward(x: Tensor, chain: Chain, wishes: Wishes | None) -> Outcome:
    """What it made, and a Note. Or nothing, and a _Cut."""
    operands, casts = {"x": x}, {}
    if chain[0][0] == "Conv":  # cast outside autograd, and its gradient back, which spares the graph a node
        operands["weight"] = chain[0][1]["weight"]
        for name, operand in operands.items():
            if (dtype := autocast_dtype(operand)) != operand.dtype:
                casts[name] = mark(run(cast_launch(operand, dtype), (operand,))[0], is_moved(operand))
        chain = (("Conv", chain[0][1] | {"weight": casts.get("weight", operands["weight"])}), *chain[1:])
    count, flow = fit(casts.get("x", x), chain, marks=True)
    if count < len(chain):
        return (), _Cut(count, bool(count) and wants_moments(flow, chain[count:]))
    tensors, settings = split(flow.x, held_chain(flow))
    wanted = wanted_of(tensors | operands)
    # The format of a convolution's input gradient. An image in both formats does not tell it.
    steers = flow.call.channels_last if flow.call and flow.is_in_both_formats else flow.channels_last
    settings["x_last"] = steers or is_moved(x)
    stage = Stage.of([op.__name__ for op, _ in flow.held], settings, flow.call, lies_last(flow))
    moved = flow.order or stage.channels_last != flow.channels_last
    if span := result_of(chain).get("span"):
        wishes = Wishes(place_for(span=span, buffer=tensors.get("buffer")))
    stage, extra = wishes.granted(stage, tensors, flow) if wishes else (stage, {})
    if "weight" in operands and gram_stage.takes(stage, tensors | extra, flow.use, operands["weight"]):
        stage.settings["gram"] = True
    made = _engine(stage).forward(stage, tensors | extra, wanted)
    if wishes and "second" in made:
        wishes.second = mark(made.pop("second"), moved)
    if flow.order and flow.use == Use.SEEN:
        made["y"] = copied(made["y"], strides_in(flow.order, flow.shape))
    made = {"y": made["y"], **(casts if wanted else {}), **made}
    kept = _engine(stage).kept(stage, tensors | made, wanted)
    # The stage holds the given tensors in their order, though perhaps under other names.
    places = {name: at for at, name in enumerate((*tensors, *made))}
    picks = _pick(list(map(list(tensors).index, wanted))), _pick([places[name] for name in kept])
    shelters = tuple(name for name in compute.SHELTERED if name in kept)
    leaving = RESIDUALS if result_of(chain).get("own_input") and is_channels_last(x) else ("x", *RESIDUALS)
    unmoved = tuple(name for name in leaving if moved and name in wanted and not is_moved(tensors[name]))
    moved = flow.use != Use.SEEN and moved
    joins = "x" in wanted and compute.joins(stage, tensors)
    note = Note(
        stage, wanted, kept, *picks, shelters, joins, "weight" in casts, moved, unmoved, LaunchGraph()
    )
    return list(made.values()), note


class _Fused(torch.autograd.Function):
    """Records a result that has been computed already."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], *wanted: Tensor) -> Tensor:
        ctx.note, y, saved, ctx.uncast_weight = done
        ctx.save_for_backward(*saved)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *stage_gradients(ctx.note, ctx.uncast_weight, ctx.saved_tensors, gradient, None)


class _Forked(torch.autograd.Function):
    """The same, and x passes through it as a second result."""

    @staticmethod
    def forward(ctx: Any, done: Any, *wanted: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return _Fused.forward(ctx, done, *wanted), alias(wanted[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, joining: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, joining, *[None] * (len(ctx.note.wanted) - 1)
        return None, *stage_gradients(ctx.note, ctx.uncast_weight, ctx.saved_tensors, gradient, joining)


_record, _record_forked = map(torch_state.direct_apply, (_Fused, _Forked))


def stage_gradients(
    note: Note, uncast: Tensor | None, tensors: Sequence[Tensor], gradient: Tensor, joining: Tensor | None
) -> Sequence[Tensor]:
    """Those of the wanted tensors, from the kept ones. `joining` is added to that of x."""
    stage, wanted, kept, *_, unmoved, graph = note
    incoming: Any = (readable(gradient),) if joining is None else (readable(gradient), readable(joining))

    def checked() -> Tensors:
        saved = dict(zip(kept, tensors, strict=True))
        if stage.call:
            check_saved(stage.call, saved["x"], saved["weight"], gradient)
        return saved

    def by_kernels() -> Outcome:
        dy, further = (*incoming, None)[:2]
        found = _engine(stage).gradients(stage, checked(), dy, further, wanted)
        found |= {name: laid_out(found[name], False) for name in unmoved}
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
    found |= {name: found[name].contiguous() for name in unmoved}
    return list((found if joining is None else found | {"x": found["x"] + joining}).values())
