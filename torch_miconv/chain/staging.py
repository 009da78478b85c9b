"""Cutting a chain into stages, each one kernel's work: a convolution and its epilogue, or a pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.chain.moved import Use, looks_last, order_of, stock_is_channels_last
from torch_miconv.chain.op import Chain, Flow, Values, vector_kind
from torch_miconv.chain.ops import OPS
from torch_miconv.conv.autograd import Call
from torch_miconv.passes.frame import is_channels_last, is_ordered
from torch_miconv.problem.epilogue import ACTIVATIONS, Scalars

TRAINING, RESULT = "BatchNormTraining", "Result"

# How a model spelt an op. That is settled once a stage holds it.
_AS_WRITTEN = (
    "in_place", "afresh", "residual_first", "written", "widened", "flat", "axes", "use", "span", "own_input",
)  # fmt: skip
_NEW_FORMAT = ("conv", "norm", "group norm")  # stock gives their results in one of the two formats

Tensors = dict[str, Tensor]


def stages(ops: Sequence[Any]) -> list[slice]:
    """The fewest stages that hold these ops, or their classes, whatever their tensors turn out to be."""
    starts = [0]
    for index, op in enumerate(ops[1:], 1):
        if any(held.slot not in op.after for held in ops[starts[-1] : index]):
            starts.append(index)
    return list(map(slice, starts, [*starts[1:], len(ops)])) if ops else []


def result_of(chain: Chain) -> Values:
    return chain[-1][1] if chain[-1][0] == RESULT else {}


def fit(x: Tensor, chain: Chain, marks: bool = False) -> tuple[int, Flow]:
    """How many of a chain's links one stage takes for these tensors, and what those give."""
    use, order = Use(result_of(chain).get("use", Use.SEEN)), order_of(x) if marks else None
    flow = Flow(x, x.shape, stock_is_channels_last(x), use=use, marks=marks, order=order)
    # Pointwise ops keep any order of the axes, and the kernels have two.
    pointwise = OPS[chain[0][0]].slot not in (*_NEW_FORMAT, "channel norm")
    if not 2 <= x.dim() <= 5 or (pointwise and not is_ordered(x) and not (order and use)):
        return 0, flow
    for count, (name, values) in enumerate(chain):
        op = OPS[name]
        order = None if op.slot in _NEW_FORMAT else flow.order
        after = op.join(values, flow._replace(coming=chain[count + 1 :], order=order))
        if after is None or 0 in after.shape or (after.order and not _keeps_order(op, values, after)):
            return count, flow
        if op.slot == "activation" and flow.values("second add") is not None and torch.is_grad_enabled():
            return count, flow  # backward could not work out the activation's input
        flow = after
    return len(chain), flow


def _keeps_order(op: Any, values: Values, after: Flow) -> bool:
    """Whether stock surely gives the op's result that order.

    It may not where a vector comes first, or where the only operand would pass for channels-last, as it may
    with an axis of one element. Add sees to a sum of two such images.
    """
    operand = values.get(op.operand)
    is_image = isinstance(operand, Tensor) and operand.shape == after.shape
    if values.get(f"{op.operand}_first") and not is_image:
        return False
    return op.slot != "activation" or not looks_last(after.order, after.shape)


def held_chain(flow: Flow) -> Chain:
    return tuple((op.__name__, values) for op, values in flow.held)


def wants_moments(flow: Flow, rest: Chain) -> bool:
    """Whether the rest of a chain opens with a group norm that can use the moments of this flow."""
    if rest[0][0] == "Add" and vector_kind(rest[0][1]["residual"], flow):
        rest = rest[1:]
    return bool(rest) and rest[0][0] == "GroupNorm" and TRAINING not in dict(held_chain(flow))


def with_moments(rest: Chain, moments: Tensor | None) -> Chain:
    """After `wants_moments`."""
    at = rest[0][0] != "GroupNorm"
    return (*rest[:at], ("GroupNorm", rest[at][1] | {"moments": moments}), *rest[at + 1 :])


def lies_last(flow: Flow) -> bool:
    """Whether a stage's result is channels-last. Where nothing can see it, it takes the faster format."""
    free = flow.use != Use.SEEN and len(flow.shape) > 2
    return (
        flow.channels_last
        or flow.order is not None
        or (free and (bool(flow.call) or is_channels_last(flow.x) or flow.values("channel norm") is not None))
    )


def split(x: Tensor, chain: Chain) -> tuple[Tensors, Values]:
    """A stage's tensors, and its other values. No two of its ops have a name in common."""
    tensors, settings = {"x": x}, {}
    for op, values in chain:
        for name, value in values.items():
            if name in OPS[op].tensors and isinstance(value, Tensor):
                if name in tensors:
                    raise ValueError(f"{op}: an earlier op of its stage has a {name} too")
                tensors[name] = value
            elif value is not None and name not in _AS_WRITTEN:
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
        add = "add" in slots and ("after" if "activation" in slots[: slots.index("add")] else "before")
        call, scalars = call and call._replace(channels_last=channels_last), Scalars.among(settings)
        return Stage(tuple(ops), settings, call, channels_last, TRAINING in ops, add or None, mode, scalars)

    @property
    def second_add(self) -> Any:
        """As in `Epilogue`."""
        if "SecondAdd" not in self.ops:
            return None
        slots = [OPS[name].slot for name in self.ops[: self.ops.index("SecondAdd")]]
        return "after" if "activation" in slots else "before"

    @property
    def keeps_samples_apart(self) -> bool:
        return "GroupNorm" in self.ops or bool(self.settings.get("apart"))
