"""In a compiled graph with static sizes, neighbouring calls of our operators become one call of `_direct`.

An operator with two dozen arguments and an autograd formula costs the host several times its launches.
`_direct` has no formula, and replays the launches of all its parts in one native call. Its string describes
the parts in full, because Inductor keeps its code on disk.
"""

import functools
import json
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_miconv import ops, torch_state
from torch_miconv.problem import all_aligned
from torch_miconv.replay import Recorder, Replay, Replays
from torch_miconv.selection import dispatch

# A call holds its inputs until it returns. So that a backward pass frees the saved tensors as it goes, one
# call reads about this share of that graph's inputs, unless they are small.
_SHARE_OF_INPUTS, _SMALL_BYTES = 1 / 16, 16 << 20
_CACHED_RUNS = 4096


def layout(node: Any) -> str | None:
    """As text, so that comparing symbolic sizes adds no guard."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor) or 0 in value.shape:
        return None
    return str((value.shape, value.stride(), value.dtype, value.device))


def make_direct(graph: fx.Graph) -> None:
    for calls in list(_neighbours(graph)):
        _replace(graph, calls)


def _is_static(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and type(value.numel()) is int


def _input_bytes(nodes: Sequence[fx.Node]) -> int:
    values = (node.meta["val"] for node in nodes if node.op == "placeholder" and _is_static(node))
    return sum(value.numel() * value.itemsize for value in values)  # `nbytes` fails on a symbolic stride


def _neighbours(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    inputs = graph.find_nodes(op="placeholder")
    backward = any(node.name.startswith("tangents") for node in inputs)
    room = max(_SMALL_BYTES, _SHARE_OF_INPUTS * _input_bytes(inputs)) if backward else math.inf
    calls: list[fx.Node] = []
    held, where = 0, None
    for node in graph.nodes:
        if node.op == "get_attr" or (node.target is operator.getitem and node.args[0] in calls):
            continue
        sources = node.all_input_nodes
        ours = node.target in ops.KERNELS and not node.kwargs and all(map(_is_static, sources))
        here = (sources[0].meta["val"].device, node.meta.get("custom")) if ours else None  # and its stream
        if calls and (here != where or held > room):
            yield calls
            calls, held = [], 0
        if ours:
            calls.append(node)
            held, where = held + _input_bytes(sources), here


def _replace(graph: fx.Graph, calls: list[Any]) -> None:
    """Tensors are numbered: those that the new call is given, and then each part's results."""
    items = [user for call in calls if not isinstance(call.meta["val"], Tensor) for user in call.users]
    inside = dict.fromkeys((*calls, *items))
    given = list(dict.fromkeys(n for call in calls for n in call.all_input_nodes if n not in inside))
    numbers = {node: number for number, node in enumerate(given)}
    parts, count = [], len(given)
    for call in calls:
        arguments = fx.map_arg(call.args, lambda node: {"tensor": numbers[node]})
        parts.append((call.target.__name__.partition(".")[0], arguments))
        if isinstance(call.meta["val"], Tensor):
            numbers[call] = count
        else:
            numbers.update((item, count + item.args[1]) for item in call.users)
        count += len(_listed(call.meta["val"]))
    seen = [node for node in numbers if node in inside and not node.users.keys() <= inside.keys()]
    values = {numbers[node]: node.meta["val"] for node in seen}
    results = sorted(values)
    text = json.dumps([parts, results, list(map(layout, given))])
    with graph.inserting_after(calls[-1]):
        direct = graph.call_function(_DIRECT, (text, given))
    direct.meta |= {
        "val": [values[number] for number in results],
        "eager_input_vals": ((text, [node.meta["val"] for node in given]), {}),
        "custom": calls[0].meta.get("custom", {}),
    }
    with graph.inserting_before(direct.next):
        for node in seen:
            result = graph.call_function(operator.getitem, (direct, results.index(numbers[node])))
            result.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in sorted(inside, reverse=True):
        graph.erase_node(node)


def _listed(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


class _Part:
    """A call of one operator."""

    def __init__(self, name: str, arguments: list[Any]) -> None:
        self.operator, self.arguments = getattr(torch.ops.miconv, name).default, arguments
        self.numbers = list(dict.fromkeys(each["tensor"] for each in arguments if isinstance(each, dict)))
        self.replays = Replays()

    def call(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        by_number = dict(zip(self.numbers, tensors, strict=True))
        return _listed(
            function(*(by_number[a["tensor"]] if isinstance(a, dict) else a for a in self.arguments))
        )

    def run(self, ambient: Any, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Replay | None]:
        """The results, and the replay if one made them."""
        aligned = all_aligned(tensors)
        if aligned and (replay := self.replays.find(ambient, tensors)):
            return replay.run(tensors), replay
        recorder = Recorder(tensors)
        results = self.call(functools.partial(ops.KERNELS[self.operator], run=recorder), tensors)
        if aligned:
            self.replays.keep(ambient, recorder.replay(results))
        return results, None


class _Run:
    """The parts run one by one until each has been replayed."""

    def __init__(self, text: str) -> None:
        parts, self.results, _ = json.loads(text)
        self.parts, self.replays = [_Part(*part) for part in parts], Replays()
        self.last_reader = {n: part for part in self.parts for n in part.numbers if n not in self.results}

    def __call__(self, given: Sequence[Tensor]) -> list[Tensor]:
        ambient, watched = dispatch.ambient(), torch_state.profiling()  # the profiler shows each launch
        if not watched and (replay := self.replays.find(ambient, given)) and all_aligned(given):
            return list(replay.run(given))
        tensors: list[Any] = list(given)
        replayed = []
        for part in self.parts:
            results, replay = part.run(ambient, [tensors[number] for number in part.numbers])
            tensors += results
            if replay:
                replayed.append((replay, part.numbers))
            for number in part.numbers:
                if self.last_reader.get(number) is part:
                    tensors[number] = None
        if not watched and len(replayed) == len(self.parts):
            self.replays.keep(ambient, Replay.joining(given, replayed, self.results))
        return [tensors[number] for number in self.results]


_run = functools.lru_cache(_CACHED_RUNS)(_Run)


def _real(text: str, given: list[Tensor]) -> list[Tensor]:
    return _run(text)(given)


def _fake(text: str, given: list[Tensor]) -> list[Tensor]:
    run, tensors = _run(text), list(given)
    for part in run.parts:
        tensors += part.call(part.operator, [tensors[number] for number in part.numbers])
    return [tensors[number] for number in run.results]


ops.library.define("_direct(str parts, Tensor[] given) -> Tensor[]", tags=torch.Tag.needs_exact_strides)
ops.library.impl("_direct", _real, "CompositeExplicitAutograd")
torch.library.register_fake("miconv::_direct", _fake, lib=ops.library)
_DIRECT = torch.ops.miconv._direct.default
torch_state.skip_dispatcher(_DIRECT, _real)
