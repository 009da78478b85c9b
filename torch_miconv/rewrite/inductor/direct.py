"""In a compiled graph, neighbouring calls of our operators become one call of `_direct`.

An operator with an autograd formula costs the host several times its launches.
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

from torch_miconv.chain.operators import FORWARD_INTO
from torch_miconv.conv import operators
from torch_miconv.native.launch_graph import allocated, viewed
from torch_miconv.selection import dispatch
from torch_miconv.selection.merging import MergingGraph
from torch_miconv.support import torch_state

# A call holds its inputs until it returns. So that a backward pass frees the saved tensors as it goes, one
# call reads about this share of that graph's inputs, unless they are small.
_SHARE_OF_INPUTS, _SMALL_BYTES = 1 / 16, 16 << 20
_CACHED_RUNS = 4096
SLICE = torch.ops.aten.slice.Tensor
_VIEWS = (torch.ops.aten.unsqueeze.default, torch.ops.aten.view.default, torch.ops.aten.reshape.default)


def layout(node: Any) -> str | None:
    """As text, so that comparing symbolic sizes adds no guard."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor) or 0 in value.shape:
        return None
    return str((value.shape, value.stride(), value.dtype, value.device))


def channel_range(node: Any) -> tuple[int, int] | None:
    """The start and the stop of a slice of channels."""
    fixed = node.target is SLICE and len(node.args) == 4 and all(type(each) is int for each in node.args[1:])
    return node.args[2:] if fixed and node.args[1] == 1 and node.args[2] >= 0 and not node.kwargs else None


def make_direct(graph: fx.Graph) -> None:
    """Views of the inputs, as of a linear layer's weight, go first, or they would stand between two calls."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    early = set(graph.find_nodes(op="placeholder"))
    for node in list(graph.nodes):
        if node.target in _VIEWS and early.issuperset(node.all_input_nodes):
            early.add(node)
            if node is first:
                first = node.next
            else:
                first.prepend(node)
    for calls, derived in list(_neighbours(graph)):
        _replace(graph, calls, derived)


def _bytes(node: fx.Node) -> int:
    """For the sizes that the graph was compiled with, which adds no guard."""
    value = node.meta.get("val")
    return torch_state.hint(value.numel()) * value.itemsize if isinstance(value, Tensor) else 0


def _input_bytes(nodes: Sequence[fx.Node]) -> int:
    return sum(_bytes(node) for node in nodes if node.op == "placeholder")


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


def _neighbours(graph: fx.Graph) -> Iterator[tuple[list[fx.Node], list[fx.Node]]]:
    """Runs of calls, each with the nodes among them that take sizes or slices from their results."""
    inputs = graph.find_nodes(op="placeholder")
    backward = any(node.name.startswith("tangents") for node in inputs)
    room = max(_SMALL_BYTES, _SHARE_OF_INPUTS * _input_bytes(inputs)) if backward else math.inf
    calls: list[fx.Node] = []
    derived: list[fx.Node] = []
    made: set[fx.Node] = set()
    held, where = 0, None
    for node in graph.nodes:
        sources = node.all_input_nodes
        is_item = node.target is operator.getitem and sources[0] in calls
        if is_item or _is_size(node) or channel_range(node) or node.op == "get_attr":
            if not made.isdisjoint(sources):
                made.add(node)
                derived += [node] * (not is_item)
            continue
        known = not node.kwargs and all(_bytes(source) or _is_size(source) for source in sources)
        ours = node.target in operators.KERNELS and known
        here = (next(filter(_bytes, sources)).meta["val"].device, node.meta.get("custom")) if ours else None
        if calls and (here != where or held > room or any(map(_is_size, made.intersection(sources)))):
            yield calls, derived
            calls, derived, made, held = [], [], set(), 0
        if ours:
            calls.append(node)
            made.add(node)
            held, where = held + _input_bytes(sources), here  # which also names the stream


def _replace(graph: fx.Graph, calls: list[Any], derived: list[fx.Node]) -> None:
    """Values are numbered: the new call's integers, its tensors, and then each part's results."""
    items = [user for call in calls if not isinstance(call.meta["val"], Tensor) for user in call.users]
    inside = dict.fromkeys((*calls, *items))
    buffers = {call.args[4] for call in calls if call.target is FORWARD_INTO}

    def origin(node: Any) -> tuple[fx.Node, list[tuple[int, int]]]:
        """The new call takes its own slices of what it makes or writes."""
        if bounds := channel_range(node):
            whole, slices = origin(node.args[0])
            if whole in inside or whole in buffers:
                return whole, [*slices, bounds]
        return node, []

    sources = [n for call in calls for n, _ in map(origin, call.all_input_nodes) if n not in inside]
    integers, given = (list(dict.fromkeys(filter(kind, sources))) for kind in (_is_size, _bytes))
    written = [node for node in given if node in buffers]
    numbers = {node: number for number, node in enumerate((*integers, *given))}

    def described(node: Any) -> dict[str, Any]:
        whole, slices = origin(node)
        return {"value": numbers[whole], "slices": slices}

    parts, count = [], len(numbers)
    for call in calls:
        name, read = call.target.__name__.partition(".")[0], map(described, call.all_input_nodes)
        parts.append((name, fx.map_arg(call.args, described), [each["value"] for each in read]))
        if isinstance(call.meta["val"], Tensor):
            numbers[call] = count
        else:
            numbers.update((item, count + item.args[1]) for item in call.users)
        count += len(_listed(call.meta["val"]))
    replaced = set(inside)
    for node in reversed(derived):
        replaced |= {node} if replaced.issuperset(node.users) else set()
    seen = [node for node in numbers if node in inside and not replaced.issuperset(node.users)]
    values = {numbers[node]: node.meta["val"] for node in seen}
    results = sorted(values)
    arguments = (json.dumps([parts, results, list(map(layout, given))]), integers, given)
    with graph.inserting_after(calls[-1]):
        direct = graph.call_function(_WRITING if written else _DIRECT, arguments)
    direct.meta |= {
        "val": [values[number] for number in results],
        "eager_input_vals": (fx.map_arg(arguments, lambda node: node.meta["val"]), {}),
        "custom": calls[0].meta.get("custom", {}),
    }
    for node in reversed(derived):
        if node not in replaced:
            direct.append(node)
    with graph.inserting_before(direct.next):
        for node in seen:
            result = graph.call_function(operator.getitem, (direct, results.index(numbers[node])))
            result.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(result, lambda user: user not in replaced)
        if written:
            _declare_written(direct, written)
    for node in sorted(replaced, reverse=True):
        graph.erase_node(node)


def _declare_written(direct: Any, buffers: list[fx.Node]) -> None:
    receipt = direct.graph.call_function(operator.getitem, (direct, len(direct.meta["val"])))
    with (like := direct.args[2][0].meta["val"]).fake_mode:
        receipt.meta["val"] = like.new_empty(1)
    direct.meta["val"].append(receipt.meta["val"])
    declaration = direct.graph.call_function(_WRITTEN, (buffers, receipt))
    values = fx.map_arg(declaration.args, lambda node: node.meta["val"])
    declaration.meta |= {"val": None, "eager_input_vals": (values, {})}


def _listed(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _filled(argument: Any, values: list[Any]) -> Any:
    if isinstance(argument, list):
        return [_filled(each, values) for each in argument]
    if not isinstance(argument, dict):
        return argument
    value = values[argument["value"]]
    for start, stop in argument["slices"]:
        value = viewed(value, value[:, start:stop])
    return value


def _run_in_turn(text: str, integers: list[int], given: list[Tensor], real: bool = False) -> list[Tensor]:
    (parts, results, _), values = json.loads(text), [*integers, *given]
    last_reader = {n: index for index, part in enumerate(parts) for n in part[2] if n not in results}
    for index, (name, arguments, numbers) in enumerate(parts):
        function = getattr(torch.ops.miconv, name).default
        values += _listed((operators.KERNELS[function] if real else function)(*_filled(arguments, values)))
        for number in numbers:
            if last_reader.get(number) == index:
                values[number] = None
    return [values[number] for number in results]


_graph = functools.lru_cache(_CACHED_RUNS)(lambda text: MergingGraph())


def _replayed(run: Callable[..., list[Tensor]]) -> Callable[..., Sequence[Tensor]]:
    def real(text: str, integers: list[int], given: list[Tensor]) -> Sequence[Tensor]:
        key = (*integers, dispatch.ambient())
        return _graph(text)(key, given, lambda: (run(text, integers, given, real=True), None))[0]

    return real


def _with_receipt(text: str, integers: list[int], given: list[Tensor], real: bool = False) -> list[Tensor]:
    receipt = allocated(given[0], (1,), False) if real else given[0].new_empty(1)
    return [*_run_in_turn(text, integers, given, real), receipt]


_SCHEMA = "(str parts, SymInt[] integers, Tensor[] given) -> Tensor[]"
_DIRECT = operators.define_direct("_direct", _SCHEMA, _replayed(_run_in_turn), _run_in_turn)
# Inductor takes no operator that both changes a tensor and gives a list. So one that writes into a buffer
# gives a receipt too, with which the next declares the change.
_WRITING = operators.define_direct("_direct_writing", _SCHEMA, _replayed(_with_receipt), _with_receipt)
_WRITTEN = operators.define_direct(
    "_written", "(Tensor(a!)[] buffers, Tensor receipt) -> ()", *[lambda *_: None] * 2
)
