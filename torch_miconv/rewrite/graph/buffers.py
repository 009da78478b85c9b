"""In training, `cat` along the channels without copies: chains write into slices of one buffer.

Where each `cat` begins with the parts of the one before, as in a dense block, it takes that one instead.
They then share the buffer, and each gradient is a slice of the next.
"""

import itertools
from typing import Any

from torch import fx

from torch_miconv.chain.joining import Span, buffer_of, concatenated, concatenated_in
from torch_miconv.chain.ops import OPS
from torch_miconv.chain.staging import RESULT, result_of
from torch_miconv.rewrite.graph.effects import between, example_of, may_mutate
from torch_miconv.rewrite.graph.joints import channels_of
from torch_miconv.rewrite.graph.lowering import links_of, run_fused


def share_buffers(graph: fx.Graph) -> None:
    """For a lowered graph."""
    families: list[list[Any]] = []  # of cats that grow
    for cat in graph.nodes:
        if cat.target is concatenated and cat.args[1] == 1:
            family: list[Any] = next((each for each in reversed(families) if _extends(cat, each[-1])), [])
            families += [family] * (not family)
            family.append(cat)
    for family in families:
        parts, counts = family[-1].args[0], [len(cat.args[0]) for cat in family]
        for before, cat, count in zip(family, family[1:], counts, strict=False):
            cat.update_arg(0, (before, *cat.args[0][count:]))
        if all(map(_is_read_in_place, family[:-1])):
            _share(family, parts, counts)


def _extends(cat: Any, before: Any) -> bool:
    count = len(before.args[0])
    if len(cat.args[0]) <= count or cat.args[0][:count] != before.args[0]:
        return False
    return not any(may_mutate(each) and not links_of(each) for each in between(before, cat))


def _is_read_in_place(node: fx.Node) -> bool:
    """Whether its readers take a slice as it lies. A pass would gather its input, forward and backward."""
    for user in node.users:
        chain: Any = user.args[1] if links_of(user) else ()
        if chain and user.args[0] is node and OPS[chain[0][0]].slot not in ("input", "conv"):
            return False
    return True


def _is_free(part: Any) -> bool:
    """Whether it is a chain's unseen result, which has no place yet."""
    result = result_of(part.args[1]) if part.target is run_fused else {}
    return bool(result.get("use")) and "span" not in result


def _width(node: Any) -> int | None:
    return channels_of(
        node,
        lambda each: getattr(example_of(each), "shape", ()),
        lambda each: (each.target, each.args) if isinstance(each, fx.Node) else None,
    )


def _share(family: list[Any], parts: tuple[Any, ...], counts: list[int]) -> None:
    widths: list[Any] = list(map(_width, parts))
    if not all(widths) or len(parts) < 2:
        return
    starts = [0, *itertools.accumulate(widths)]
    spans: dict[Any, Span] = {
        part: (start, width, starts[-1])
        for part, start, width in zip(parts, starts, widths, strict=False)
        if _is_free(part) and _is_read_in_place(part)
    }
    if not spans:
        return
    first = min(spans)
    with first.graph.inserting_after(first):
        (buffer := first.graph.call_function(buffer_of, (first, spans[first]))).meta["pure"] = True
    for part, span in spans.items():
        *links, (_, result) = part.args[1]
        placed = {**result, "span": span, "buffer": None if part is first else buffer}
        part.update_arg(1, (*links, (RESULT, placed)))
    for cat, before, count in zip(family, [0, *counts], counts, strict=False):
        if cat > buffer:
            own = (*[starts[before]] * bool(before), *widths[before:count])
            cat.target, cat.args = concatenated_in, (cat.args[0], buffer, own)
