"""A chain by its ops' formulas: where the kernels cannot take it, and for gradients that have gradients."""

from typing import Any

import torch
from torch import Tensor

from torch_miconv.chain.inputs import RESIDUALS, Wanted
from torch_miconv.chain.moved import alias, mark, marks, restored
from torch_miconv.chain.op import Chain, Values, spread
from torch_miconv.chain.ops import OPS
from torch_miconv.chain.ops.batch_norm import statistics_of, update_running
from torch_miconv.chain.ops.group_norm import moments_of
from torch_miconv.chain.staging import TRAINING, Stage, Tensors
from torch_miconv.conv.autograd import Call, Convolution, convolve
from torch_miconv.native.launch_graph import is_recording, run_foreign
from torch_miconv.problem.epilogue import accumulator_dtype
from torch_miconv.problem.layout import dense_strides
from torch_miconv.support import torch_state


def run_formulas(x: Tensor, chain: Chain) -> tuple[Tensor, Tensor | None]:
    """The result, and a training norm's statistics or the moments that were asked for."""
    statistics = None
    for name, values in chain:
        if values.get("measures"):
            statistics = moments_of(x)
        x, before = OPS[name].formula(restored(x), {key: restored(value) for key, value in values.items()}), x
        if name == TRAINING:
            statistics = statistics_of(before, values)
            update_running(values, statistics)
    return x, statistics


def _combined(x: Tensor, name: str, values: Values) -> Tensor | None:
    """A sum or a product of moved images, as they lie. Stock's would be contiguous."""
    key = OPS[name].operand
    if not key or marks((x, values[key])) != (True, True) or x.dim() != values[key].dim():
        return None
    others = values | {key: None}

    def function(x: Tensor, operand: Tensor) -> list[Tensor]:
        return [OPS[name].formula(x, others | {key: operand})]

    return mark(run_foreign(function, (x, values[key]), any_size=True)[0])


def replayable_formulas(x: Tensor, chain: Chain, unseen: bool = False) -> tuple[Tensor, Tensor | None]:
    """`run_formulas` for one link on ordinary tensors, as a launch if a launch graph records."""
    if unseen and (y := _combined(x, *chain[0])) is not None:
        return y, None
    if not is_recording():
        return run_formulas(x, chain)
    places = [
        (at, name) for at, (_, its) in enumerate(chain) for name in its if isinstance(its[name], Tensor)
    ]
    moved = marks(tensors := [x, *(chain[at][1][name] for at, name in places)])
    blank = [
        (op, {name: its[name] for name in its if (at, name) not in places})
        for at, (op, its) in enumerate(chain)
    ]

    def function(*given: Tensor) -> list[Tensor]:
        x, *others = (
            restored(mark(alias(each), was)) if was else each for each, was in zip(given, moved, strict=True)
        )
        filled = [(op, dict(its)) for op, its in blank]
        for (at, name), tensor in zip(places, others, strict=True):
            filled[at][1][name] = tensor
        return [each for each in run_formulas(x, tuple(filled)) if each is not None]

    y, *statistics = run_foreign(function, tensors, any_size=True)
    return y, statistics[0] if statistics else None


class _Convolved(torch.autograd.Function):
    """Puts a convolution's kept output back into the graph, so that it need not run again."""

    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, weight: Tensor, sums: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(x, weight)
        return sums.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *Convolution.backward(ctx, gradient)[:3], None


def differentiable_backward(stage: Stage, saved: Tensors, gradient: Tensor, wanted: Wanted) -> Tensors:
    """The same as compute.backward, for `create_graph=True` and for a gradient that is batched or dual."""
    with torch_state.without_transforms(), torch.enable_grad():
        # No gradient depends on the value of a tensor that was not kept, so zeros stand in for it. The others
        # get aliases, or one that was computed from another would add its gradient to that one's.
        zeros = torch.zeros((), dtype=gradient.dtype, device=gradient.device).expand(gradient.shape)
        leaves = {name: zeros.detach().requires_grad_() for name in ("x", *RESIDUALS)}
        leaves |= {name: alias(tensor) for name, tensor in saved.items()}
        y, values = leaves["x"], stage.settings | leaves | {"aligned": True}
        if stage.call and "gram" in stage.settings:
            y = convolve(stage.call, y, leaves["weight"])
        elif stage.call:
            y = _Convolved.apply(stage.call, y, leaves["weight"], saved.get("sums", zeros))
        y = y.to(accumulator_dtype(y.dtype)) * stage.scalars.conv_scale
        y = y + spread(leaves["bias"], y) if "bias" in leaves else y
        for op in map(OPS.__getitem__, stage.ops):
            if op.slot == "activation" and (closed := _closed(stage, saved, gradient)) is not None:
                y = y.masked_fill(closed, 0)
            elif op.slot not in ("conv", "bias"):
                y = op.formula(y, values)
    sources, again = [leaves[name] for name in wanted], torch.is_grad_enabled()
    gradients = torch.autograd.grad(y, sources, gradient.to(y.dtype), create_graph=again)
    return dict(zip(wanted, gradients, strict=True))


def _closed(stage: Stage, saved: Tensors, like: Tensor) -> Tensor | None:
    """Where a ReLU gave zero or its ceiling, if that is all that was kept of it."""
    if "y" in saved and stage.activation == "clipped_relu":
        return (saved["y"] <= 0) | (saved["y"] >= stage.scalars.alpha)
    if "mask" not in saved:
        return saved["y"] <= 0 if "y" in saved else None
    lanes = torch.arange(like.numel() // saved["mask"].numel(), dtype=torch.uint8, device=like.device)
    closed = (saved["mask"][:, None] >> lanes) & 1 == 0
    return closed.as_strided(like.shape, dense_strides(like.shape, channels_last=True))
