"""Cutting a chain into stages, each one kernel's work: a convolution and its epilogue, or a pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.chain.op import Chain, Flow, Values
from torch_miconv.chain.ops import OPS
from torch_miconv.conv.autograd import Call
from torch_miconv.passes.frame import is_channels_last
from torch_miconv.problem.epilogue import ACTIVATIONS, Scalars

TRAINING = "BatchNormTraining"

Tensors = dict[str, Tensor]


def stages(ops: Sequence[Any]) -> list[slice]:
    """The fewest stages that hold these ops, or their classes. Every route into the kernels asks here."""
    starts = [0]
    for index, op in enumerate(ops[1:], 1):
        if any(held.slot not in op.after for held in ops[starts[-1] : index]):
            starts.append(index)
    return list(map(slice, starts, [*starts[1:], len(ops)])) if ops else []


def fit(x: Tensor, chain: Chain) -> tuple[int, Flow]:
    """How many of a stage's ops the kernels take for these tensors, and what those give."""
    flow = Flow(x, x.shape, is_channels_last(x))
    for count, (name, values) in enumerate(chain):
        after = OPS[name].fit(values, flow)
        if after is None or 0 in after.shape or not 2 <= len(after.shape) <= 5:
            return count, flow
        flow = after
    return len(chain), flow


def split(x: Tensor, chain: Chain) -> tuple[Tensors, Values]:
    """A stage's tensors, and its other values. No two of its ops have a name in common."""
    tensors, settings = {"x": x}, {}
    for op, values in chain:
        for name, value in values.items():
            if name in OPS[op].tensors and isinstance(value, Tensor):
                if name in tensors:
                    raise ValueError(f"{op}: an earlier op of its stage has a {name} too")
                tensors[name] = value
            elif value is not None:
                settings[name] = value
    return tensors, settings


def wanted_of(tensors: Tensors) -> tuple[str, ...]:
    return tuple(name for name in tensors if tensors[name].requires_grad and torch.is_grad_enabled())


class Stage(NamedTuple):
    """All that a stage's kernels depend on, apart from its tensors."""

    ops: tuple[str, ...]
    settings: Values
    call: Call | None
    channels_last: bool  # of the result
    training: bool  # whether it normalises by the batch's statistics
    add: Any  # as in `Epilogue`
    activation: str
    scalars: Scalars

    @staticmethod
    def of(ops: Sequence[str], settings: Values, call: Call | None, channels_last: bool) -> "Stage":
        slots, mode = [OPS[name].slot for name in ops], settings.get("mode", "identity")
        if mode not in ACTIVATIONS:
            raise ValueError(f"unknown activation {mode!r}: valid are {', '.join(ACTIVATIONS)}")
        add = "add" in slots and ("after" if slots[-2:] == ["activation", "add"] else "before")
        call, scalars = call and call._replace(channels_last=channels_last), Scalars.among(settings)
        return Stage(tuple(ops), settings, call, channels_last, TRAINING in ops, add or None, mode, scalars)
