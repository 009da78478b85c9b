"""Chains as operators under torch.ops.miconv. All three take their arguments as encoding.py writes them.

`chain` holds [x, links], any chain as the user wrote it. It gives the result, and the statistics of each
training norm, or the moments that it asks for. It decomposes into `stage_forward`, whose gradient is
`stage_backward` and then the convolution's two. None of them changes a tensor: running statistics are updated
outside.

Those two hold [tensors by name, ops, settings, names of the wanted gradients, convolution, channels-last].
The convolution is null, or whether it is transposed and then all but the last of `RESOLVED`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_miconv.chain import compute
from torch_miconv.chain.encoding import SCHEMA, decode, encode
from torch_miconv.chain.formulas import differentiable_backward, run_formulas
from torch_miconv.chain.inputs import RESIDUALS, Wanted
from torch_miconv.chain.joining import empty, span_of
from torch_miconv.chain.op import Chain, Flow
from torch_miconv.chain.ops import OPS, conv
from torch_miconv.chain.ops.batch_norm import update_running
from torch_miconv.chain.staging import (
    RESULT,
    TRAINING,
    Stage,
    Tensors,
    fit,
    held_chain,
    result_of,
    split,
    stages,
    wanted_of,
    wants_moments,
    with_moments,
)
from torch_miconv.conv import operators
from torch_miconv.conv.checks import autocast, has_kernels
from torch_miconv.conv.operators import as_channels_first, as_channels_last
from torch_miconv.native.launch_graph import LaunchGraph
from torch_miconv.passes.frame import is_readable
from torch_miconv.problem import Direction
from torch_miconv.problem.layout import dense_strides
from torch_miconv.selection import dispatch
from torch_miconv.support import torch_state


def run_chain(x: Tensor, chain: Chain) -> tuple[Tensor, Tensor | None]:
    """The result, and the last training norm's statistics or the moments that the chain asks for."""
    links = [(op, {name: values[name] for name in values if name not in _OUTSIDE}) for op, values in chain]
    y, *measured = torch.ops.miconv.chain(*encode((x, links)))
    statistics = measured.pop() if result_of(chain).get("measures") else None
    for values, each in zip([values for op, values in chain if op == TRAINING], measured, strict=True):
        statistics = each if each.numel() else None
        update_running(values, statistics)
    return y, statistics


def _classes(names: Sequence[str]) -> list[Any]:
    if unknown := [name for name in names if name not in OPS]:
        raise ValueError(f"unknown op {unknown[0]!r}, perhaps of a later release: valid are {', '.join(OPS)}")
    return [OPS[name] for name in names]


def decompose(x: Tensor, chain: Chain) -> list[Tensor]:
    """Pointwise ops that no stage has room for are left to their formulas, which a compiler can fuse."""
    measured, result = [], result_of(chain) if _classes([name for name, _ in chain]) else {}
    while chain:
        (name, values), count = chain[0], 0
        if name == "Conv":
            x, chain = autocast(x), ((name, values | {"weight": autocast(values["weight"])}), *chain[1:])
        if not torch_state.needs_stock_operators() and _opens(chain):
            count, flow = fit(x, chain)
            if not count and (restated := OPS[name].restate(x, values, chain[1:])) and _is_held(*restated):
                x, chain = restated
                continue
        taken, chain = chain[: count or 1], chain[count or 1 :]
        measures = bool(count) and (wants_moments(flow, chain) if chain else bool(result.get("measures")))
        x, statistics = _decompose_stage(flow, measures) if count else run_formulas(x, taken)
        if measures and chain:
            chain = with_moments(chain, statistics)
        elif any(name == TRAINING or values.get("measures") for name, values in taken):
            measured.append(x.new_empty(0) if statistics is None else statistics)
    return [x, *measured]


def _is_held(x: Tensor, chain: Chain) -> bool:
    """Whether the operators take the padding of a chain that has been restated."""
    call = fit(x, chain[:1])[1].call if "margins" in chain[0][1] else None
    return call is None or operators.takes_padding(call.geometry)


def _opens(chain: Chain) -> bool:
    op = OPS[chain[0][0]]
    lifts = op.slot == "add" and len(chain) > 1 and chain[1][1].get("moments") is not None
    return op.opens or op.slot == "input" or lifts


def _decompose_stage(flow: Flow, measures: bool) -> tuple[Tensor, Tensor | None]:
    chain = tuple(link for link in held_chain(flow) if link[0] != RESULT)
    tensors, settings = split(flow.x, chain)
    wanted = wanted_of(tensors)
    if moved := operators.prefers_channels_last(flow.x):
        tensors |= {name: as_channels_last(t) for name, t in tensors.items() if name in ("x", *RESIDUALS)}
    call = flow.call and (flow.call.direction is Direction.BACKWARD_DATA, *operators.resolved(flow.call)[:-1])
    settings = {name: value for name, value in settings.items() if name not in (*conv.SETTINGS, "margins")}
    settings |= {"measures": True} if measures else {}
    names = [name for name, _ in chain]
    y, *rest = FORWARD(*encode((tensors, names, settings, wanted, call, moved or flow.channels_last)))
    y = operators.made_here(y) if moved else y
    y = as_channels_first(y) if moved and not flow.channels_last else y
    return y, rest[-1] if measures or TRAINING in names else None


def _read(*arguments: Any) -> tuple[Stage, Tensors, tuple[str, ...]]:
    tensors, names, settings, wanted, resolved, channels_last = decode(*arguments)
    call = None
    if resolved:
        direction = Direction.BACKWARD_DATA if resolved[0] else Direction.FORWARD
        call = operators.call_of(direction, tensors["x"], tensors["weight"], *resolved[1:], channels_last)
    if len(stages(_classes(names))) != 1 or "second" in settings or ("SecondAdd" in names) > ("Add" in names):
        raise RuntimeError(f"miconv::stage_forward: {', '.join(names)} are not one stage")
    return Stage.of(names, settings, call, channels_last), tensors, wanted


def _check(stage: Stage, like: Tensor, shape: Sequence[int]) -> None:
    """Anyone can call an operator, and kernels trust their arguments."""
    if not has_kernels(like) or 0 in shape or not 2 + stage.channels_last <= len(shape) <= 5:
        raise RuntimeError(f"no fused kernel takes {list(shape)} of {like.dtype}")


def _check_forward(stage: Stage, tensors: Tensors, wanted: Wanted) -> None:
    _check(stage, tensors["x"], compute.layouts(stage, tensors["x"], wanted)["y"][0])
    taken = {"x", *(name for op in stage.ops for name in OPS[op].tensors)} - _OUTSIDE
    needed = {"mean", "variance", *RESIDUALS, "weight"} & taken
    if not needed <= tensors.keys() <= taken or ("weight" in tensors) != bool(stage.call):
        raise RuntimeError(f"miconv::stage_forward: {', '.join(stage.ops)} do not take {', '.join(tensors)}")
    if stage.call:
        operators.check_operands(stage.call, tensors["x"], tensors["weight"])


def _real_forward(stage: Stage, tensors: Tensors, wanted: Wanted) -> Tensors:
    _check_forward(stage, tensors, wanted)
    return compute.forward(stage, tensors, wanted)


def _real_into(*arguments: Any) -> list[Tensor]:
    """As forward, with its result in a buffer's channels. Without a buffer, it makes one and gives that."""
    *encoded, given, start, total = arguments
    _check_forward(*(read := _read(*encoded)))
    stage, tensors, wanted = read
    shape = compute.layouts(stage, x := tensors["x"], wanted)["y"][0]
    buffer = empty(x, (shape[0], total, *shape[2:])) if given is None else given
    fits = stage.channels_last and 0 <= start <= total - shape[1] and is_readable(buffer, True)
    if not fits or (place := span_of(buffer, (start, shape[1], total), shape, x)) is None:
        raise RuntimeError(f"miconv::_stage_into: no room for {list(shape)} in {list(buffer.shape)}")
    _, *rest = compute.forward(stage, tensors | {"destination": place}, wanted).values()
    return [buffer, *rest] if given is None else rest


def _fake_into(*arguments: Any) -> list[Tensor]:
    *encoded, given, _, total = arguments
    y, *rest = _fake_forward(*encoded)
    shape = (y.shape[0], total, *y.shape[2:])
    return [y.new_empty_strided(shape, dense_strides(shape, True)), *rest] if given is None else rest


def _fake_forward(*arguments: Any) -> list[Tensor]:
    stage, tensors, wanted = _read(*arguments)
    made = compute.layouts(stage, x := tensors["x"], wanted)
    return [x.new_empty_strided(sizes, strides, dtype=dtype) for sizes, strides, dtype in made.values()]


def _flops(*arguments: Any, out_val: Any = None) -> int:
    call = _read(*arguments)[0].call
    return call.geometry.flops if call else 0


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.stage, tensors, ctx.wanted = _read(*inputs)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.names = list(tensors)
    tensors |= zip(compute.layouts(ctx.stage, tensors["x"], ctx.wanted), output, strict=True)
    ctx.kept = compute.kept(ctx.stage, tensors, ctx.wanted)
    saved = {name: tensors[name] for name in ctx.kept}
    ctx.save_for_backward(*(saved | compute.shelter(saved)).values())


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    stage, saved, found = ctx.stage, dict(zip(ctx.kept, ctx.saved_tensors, strict=True)), {}
    wanted = [name for name, needed in zip(ctx.names, ctx.needs_input_grad[1], strict=True) if needed]
    if not set(wanted) <= set(ctx.wanted):
        raise RuntimeError("miconv::stage_forward was not told to prepare for this gradient")
    if gradients[0] is not None and torch.is_grad_enabled():
        found = differentiable_backward(stage, saved, gradients[0], wanted)
    elif gradients[0] is not None:
        gradient, tail = operators.in_format_of(stage.channels_last, gradients[0]), {}
        if names := compute.computed(stage, ctx.wanted):
            given = {name: t for name, t in saved.items() if not (stage.call and name in ("x", "weight"))}
            data = ({"gradient": gradient, **given}, *stage[:2], ctx.wanted, None, stage.channels_last)
            tail = dict(zip(names, BACKWARD(*encode(data)), strict=True))
        found = compute.backward(stage, saved, gradient, wanted, tail, operators.convolve)
    numbers: Any = (
        [] if each == [] else None for each in ctx.needs_input_grad[2:]
    )  # [] passes for one of tensors
    return None, list(map(found.get, ctx.names)), *numbers


def _real_backward(stage: Stage, tensors: Tensors, wanted: Wanted) -> Tensors:
    """It stops at the convolution, and takes "gradient" with what forward kept for the rest."""
    gradient, z = tensors.pop("gradient"), "sums" if "Conv" in stage.ops else "x"
    _check(stage, gradient, gradient.shape)
    made = compute.layouts(stage, gradient, wanted)  # as if there were no convolution
    if z == "sums" and not stage.training:
        made.pop("mask", None)
    needed = {z if name == "x" else name for name in compute.kept(stage, ["x", "residual", *made], wanted)}
    given = {name: (t.shape, t.dtype, t.device) for name, t in tensors.items()}
    alike = all(given[name] == (*made[name][::2], gradient.device) for name in made if name in given)
    if not alike or needed != given.keys() & {
        "x",
        "residual",
        "sums",
        "y",
        "mask",
        "statistics",
        "table",
        "joining",
    }:
        raise RuntimeError("miconv::stage_backward was not given what stage_forward keeps for this stage")
    return compute.tail_backward(stage, tensors, gradient, wanted)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    stage, tensors, wanted = _read(*arguments)
    tensors |= dict.fromkeys(full := ("x", *RESIDUALS), tensors["gradient"])
    likes = [(tensors[name], name in full) for name in compute.computed(stage, wanted)]
    return [
        t.new_empty_strided(t.shape, dense_strides(t.shape, is_full and stage.channels_last))
        for t, is_full in likes
    ]


def _replayed(kernel: Callable[..., Tensors]) -> Callable[..., Sequence[Tensor]]:
    graph = LaunchGraph(4096)

    def real(*given: Any) -> Sequence[Tensor]:
        key = (given[0], *given[2], *given[3], dispatch.ambient())
        return graph(key, given[1], lambda: (list(kernel(*_read(*given)).values()), None))[0]

    return real


_OUTSIDE = frozenset(name for op in OPS.values() for name in op.outside)
FORWARD = operators.define_kernel("stage_forward", SCHEMA, _replayed(_real_forward), _fake_forward, _flops)
FORWARD_INTO = operators.define_kernel(
    "_stage_into", SCHEMA.replace(")", ", Tensor(a!)? buffer, int start, int total)"), _real_into, _fake_into
)
BACKWARD = operators.define_kernel("stage_backward", SCHEMA, _replayed(_real_backward), _fake_backward)
torch.library.register_autograd(FORWARD, _backward, setup_context=_remember, lib=operators.library)
operators.define_composite("chain", SCHEMA, lambda *arguments: decompose(*decode(*arguments)))
