"""`cat` along the channels without copies, where its parts come from several calls, as they do in training.

The first of the calls that write a part makes a buffer, and the others are given it. A `cat` that is a part
of another lies in that one's buffer.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

from torch import fx

from torch_miconv.chain.joining import Span, buffer_of, concatenated, concatenated_in
from torch_miconv.chain.staging import RESULT, result_of
from torch_miconv.rewrite.graph.effects import between, example_of, may_mutate
from torch_miconv.rewrite.graph.joints import leaves_of, width_of, writer_of
from torch_miconv.rewrite.graph.lowering import links_of

# From the `cat`s of a buffer, and the parts that could be written there, to the parts that shall be.
Choice = Callable[[list[fx.Node], list[fx.Node]], list[fx.Node]]


def nest(cats: list[Any]) -> None:
    """Where a `cat` begins with the parts of an earlier one, as in a dense block, it takes that one instead.

    Each one's gradient is then a slice of the next.
    """
    latest: list[tuple[Any, tuple[Any, ...]]] = []  # of those that grow, with its parts as written
    for cat in cats:
        parts = cat.args[0]
        for before, its in reversed(latest):
            if len(its) < len(parts) and parts[: len(its)] == its and _undisturbed(before, cat):
                cat.update_arg(0, (before, *parts[len(its) :]))
                latest.remove((before, its))
                break
        latest.append((cat, parts))


def _undisturbed(first: fx.Node, last: fx.Node) -> bool:
    return not any(may_mutate(each) and not links_of(each) for each in between(first, last))


def share_buffers(graph: fx.Graph, choose: Choice | None = None) -> None:
    """For a lowered graph. One that will want no gradient may `choose`."""
    nest(cats := [node for node in graph.nodes if node.target is concatenated and node.args[1] == 1])
    parts: dict[Any, tuple[Any, ...]] = {}  # with all pieces of a split as the whole
    widths: dict[Any, Any] = {}
    for cat in cats:
        parts[cat] = leaves_of(cat.args[0], {*cat.all_input_nodes} - parts.keys(), 1)
        if choose:
            cat.update_arg(0, parts[cat])
        widths |= {part: widths.get(part) or width_of(part) for part in parts[cat] if part not in parts}
        unknown = [part for part in parts[cat] if not widths[part]]
        if len(unknown) == 1 and unknown[0] not in parts and (total := _width_as_read(cat)):
            widths[unknown[0]] = max(0, total - sum(widths[part] or 0 for part in parts[cat]))
        own = list(map(widths.get, parts[cat]))
        widths[cat] = all(own) and sum(filter(None, own))

    def lay_out(node: Any, start: int, starts: dict[Any, int]) -> dict[Any, int]:
        starts[node] = start
        for part in parts[node]:
            if part not in starts and getattr(part, "target", None) is concatenated and part in parts:
                lay_out(part, start, starts)
            elif _is_free(part):
                starts.setdefault(part, start)
            start += widths[part]
        return starts

    for whole in reversed(cats):
        if whole.target is concatenated and widths[whole] and len(parts[whole]) > 1:
            starts = lay_out(whole, 0, {})
            inner = [node for node in starts if node in parts]
            free = sorted(starts.keys() - inner)
            if written := choose(inner, free) if choose else free:
                buffer = _place({part: (starts[part], widths[part], widths[whole]) for part in written})
                for cat in filter(buffer.__lt__, inner):
                    bounds = itertools.accumulate(map(widths.get, parts[cat]), initial=starts[cat])
                    cat.target, cat.args = concatenated_in, (cat.args[0], buffer, tuple(bounds))


def _width_as_read(node: fx.Node) -> int | None:
    """The channels that a convolution or a norm expects of it. The tracer knows no image's shape."""
    for user in node.users:
        links = links_of(user) if user.args and user.args[0] is node else {}
        values: Any = links.get("Conv") or next(iter(links.values()), {})
        known = (example_of(values.get(name)) for name in ("weight", "scale"))
        if (tensor := next((each for each in known if each is not None), None)) is None or not tensor.dim():
            continue
        by_input = tensor.dim() == 1 or values.get("output_padding") is not None
        factors = tensor.shape[:1] if by_input else (tensor.shape[1], values.get("groups", 1))
        if all(type(each) is int for each in factors):
            return math.prod(factors)
    return None


def _ending_of(writer: Any) -> dict[str, Any]:
    """What says where a call's result goes."""
    return result_of(writer.args[1]) if links_of(writer) else writer.kwargs


def parts_in(buffer: Any) -> dict[fx.Node, Span]:
    """Those that are written into the result of a call of `buffer_of`."""
    writers = (user for user in buffer.users if user.target is not concatenated_in)
    found = {
        each: _ending_of(writer)["span"]
        for writer in writers
        for each in (writer, *writer.users)
        if writer_of(each) is writer
    }
    return {buffer.args[0]: buffer.args[1], **found}


def _is_free(part: Any) -> bool:
    """Whether it is an unseen result of ours, which has no place yet."""
    if (writer := writer_of(part)) is None or "span" in _ending_of(writer):
        return False
    return not links_of(writer) or bool(_ending_of(writer).get("use"))


def _place(spans: dict[fx.Node, Span]) -> fx.Node:
    """Has these parts written into a buffer, and returns that."""
    first = min(spans)
    with first.graph.inserting_after(first):
        (buffer := first.graph.call_function(buffer_of, (first, spans[first]))).meta["pure"] = True
    for part, span in spans.items():
        writer, placed = writer_of(part), {"span": span, "buffer": None if part is first else buffer}
        if links_of(writer):
            *links, (_, result) = writer.args[1]
            writer.update_arg(1, (*links, (RESULT, {**result, **placed})))
        else:
            writer.kwargs = {**writer.kwargs, **placed}
    return buffer
