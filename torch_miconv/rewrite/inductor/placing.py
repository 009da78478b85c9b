"""In Inductor's graphs, stages write the parts of a `_cat` into slices of its result.

The first of them makes that buffer, and the others declare that they change it. The backward graph reads
the parts from the buffer, so that they need no memory of their own.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from torch_miconv.chain.encoding import decode
from torch_miconv.chain.operators import FORWARD, FORWARD_INTO
from torch_miconv.conv.operators import KERNELS
from torch_miconv.rewrite.inductor.channels import CAT
from torch_miconv.rewrite.inductor.direct import SLICE, channel_range

Starts = dict[Any, int]  # the first channel of each value that lies in a buffer


def _width(node: Any) -> int:
    return int(node.meta["val"].shape[1])


def _may_lie_anywhere(node: fx.Node) -> bool:
    """Whether nothing depends on its strides."""
    return all(
        _may_lie_anywhere(user)
        if channel_range(user)
        else user.op != "output" and not getattr(user.target, "is_view", False)
        for user in node.users
    )


def _is_staged(node: Any) -> bool:
    """Whether it is a stage's channels-last result."""
    is_first = node.target is operator.getitem and node.args[1] == 0
    return is_first and node.args[0].target is FORWARD and decode(*node.args[0].args)[-1]


def _parts(cat: Any, start: int) -> Iterator[tuple[Any, int]]:
    for part in cat.args[0]:
        yield part, start
        start += _width(part)


def _buffers(graph: fx.Graph) -> list[Starts]:
    """Each begins with the whole. A part of several `cat`s lies in the last."""
    taken = set[fx.Node]()

    def lay_out(node: Any, start: int, starts: Starts) -> Starts:
        taken.add(node)
        starts[node] = start
        for part, at in _parts(node, start) if node.target is CAT else ():
            if part not in taken and (part.target is CAT or _is_staged(part)) and _may_lie_anywhere(part):
                lay_out(part, at, starts)
        return starts

    cats = sorted(graph.find_nodes(op="call_function", target=CAT), reverse=True)
    return [lay_out(cat, 0, {}) for cat in cats if cat not in taken]


def _slice(buffer: fx.Node, start: int, like: fx.Node) -> fx.Node:
    stop = start + _width(like)
    node = buffer.graph.call_function(SLICE, (buffer, 1, start, stop))
    with buffer.meta["val"].fake_mode:
        node.meta["val"] = buffer.meta["val"][:, start:stop]
    return node


def read_parts_from_cats(graph: fx.Graph) -> None:
    """In the joint graph, before it is settled what forward keeps for backward."""

    def redirect(node: fx.Node, whole: fx.Node, start: int) -> None:
        for user in list(node.users):
            if user > whole:
                with graph.inserting_before(user):
                    user.replace_input_with(node, _slice(whole, start, node))
            elif found := channel_range(user):
                redirect(user, whole, start + found[0])

    for starts in _buffers(graph):
        whole, *parts = starts
        # One of Inductor's kernels may overwrite a kept tensor that it reads, heedless of its slices.
        is_ours = all(user.target in KERNELS or user.op == "output" for user in whole.users)
        for part in parts if is_ours and "recompute" not in whole.meta else ():
            redirect(part, whole, starts[part])


def place_parts(graph: fx.Graph) -> None:
    """In a forward or backward graph."""
    for starts in _buffers(graph):
        whole = next(iter(starts))
        cats = sorted(node for node in starts if node.target is CAT)
        if not (staged := sorted(starts.keys() - cats, key=lambda part: part.args[0])):
            continue
        buffer, placed = None, {}
        for part in staged:
            buffer = _write_into(buffer, part, starts[part], whole.meta["val"])
            placed[_replace(part, buffer, starts[part])] = starts[part]
        assert buffer
        for cat in filter(buffer.__lt__, cats):
            with graph.inserting_before(cat):
                for part, start in _parts(cat, starts[cat]):
                    if placed.get(part) != start:
                        place = _slice(buffer, start, part)
                        copy = graph.call_function(torch.ops.aten.copy_.default, (place, part))
                        copy.meta["val"] = place.meta["val"]
            placed[_replace(cat, buffer, starts[cat])] = starts[cat]


def _write_into(buffer: fx.Node | None, part: Any, start: int, whole: Tensor) -> fx.Node:
    call = part.args[0]
    call.target, call.args = FORWARD_INTO, (*call.args, buffer, start, int(whole.shape[1]))
    call.meta["val"] = [*[whole] * (buffer is None), *call.meta["val"][1:]]
    if buffer is None:
        with call.graph.inserting_after(call):
            (buffer := call.graph.call_function(operator.getitem, (call, 0))).meta["val"] = whole
    else:
        for item in list(call.users):
            item.update_arg(1, item.args[1] - 1)
    return buffer


def _replace(node: fx.Node, buffer: fx.Node, start: int) -> fx.Node:
    with node.graph.inserting_after(max(node, buffer)):
        new = buffer if _width(node) == _width(buffer) else _slice(buffer, start, node)
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
    return new
