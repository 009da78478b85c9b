"""What is known of a node: what it may do besides giving its result, and what that looks like."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from torch_miconv.chain.frames import regrouped
from torch_miconv.chain.ops.channel_norm import channel_norm, spelt_rms
from torch_miconv.chain.ops.linear import channel_linear
from torch_miconv.chain.ops.snake import snake
from torch_miconv.chain.ops.upsample import upsample
from torch_miconv.rewrite.capture.known import is_operation
from torch_miconv.rewrite.capture.values import unpack

_PURE = (
    getattr, operator.getitem, operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv,
    operator.neg, operator.pow, channel_norm, channel_linear, snake, upsample, regrouped,
    spelt_rms, unpack,
)  # fmt: skip


def may_mutate(node: fx.Node) -> bool:
    """Whether the node may change a tensor, or PyTorch's state. What is not known may."""
    if (
        node.op in ("placeholder", "get_attr")
        or node.target in _PURE
        or node.meta.get("pure")
        or counts_batch(node)
    ):
        return False
    if node.op != "call_method" and not is_operation(node.target):
        return True
    if "out" in node.kwargs or str(getattr(node.target, "__name__", node.target)).endswith("_"):
        return True
    code = getattr(node.target, "__code__", None)
    flags = (*node.args, *node.kwargs.values()) if code and "inplace" in code.co_varnames else ()
    return any(flag is True for flag in flags)


def counts_batch(node: fx.Node) -> bool:
    """In Dynamo's graphs a batch norm's counter is incremented between the convolution and the norm."""
    counter: Any = node.args[0] if node.target in ("add_", operator.iadd) else None
    example = counter.meta.get("example_value") if isinstance(counter, fx.Node) else None
    return isinstance(example, Tensor) and not example.is_floating_point()


def example_of(node: Any) -> Tensor | None:
    """A tensor with the node's shape and device, where the graph knows them."""
    known = (node.meta.get(key) for key in ("stored", "example_value")) if isinstance(node, fx.Node) else ()
    return next((each for each in known if isinstance(each, Tensor)), None)


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while (first := first.next) is not last:
        yield first


def inputs_of(node: fx.Node) -> list[fx.Node]:
    """With repeats."""
    inputs: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), inputs.append)
    return inputs
