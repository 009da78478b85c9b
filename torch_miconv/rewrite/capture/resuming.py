"""Going on after an opaque call, which may have edited the model: a hook may set another layer's weight.

The guards of what follows are checked once it has returned. If one fails, the rest of the outermost forward
runs from an outline, which calls each child as usual.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from torch_miconv.rewrite.capture.guards import Guards


def check_again(*live: Any) -> None:
    """In a graph, the place of further guards. It takes the earlier values that the outline needs."""
    raise NotImplementedError("a plan checks the guards itself")


def returned(result: Any) -> Any:
    """In a graph, the result of an inlined child. The node's "call" holds the call that it stands for."""
    return result


class _Entry(NamedTuple):
    node: fx.Node
    op: str
    target: Any
    args: Any
    kwargs: Any


class Outline(NamedTuple):
    guards: Guards
    entries: list[_Entry]
    live: list[fx.Node]

    def run(self, scope: dict[str, Any], *live: Any) -> tuple[Any]:
        """`scope` holds `self`, `args` and `kwargs`."""
        values = dict(zip(self.live, live, strict=True))

        def value_of(node: fx.Node) -> Any:
            if node in values:
                return values[node]
            exec("\n".join(self.guards.bindings(str(node.target))), self.guards.namespace, scope)
            return eval(str(node.target), self.guards.namespace, scope)

        *calls, output = self.entries
        for node, op, target, args, kwargs in calls:
            args, kwargs = _filled(args, value_of), _filled(kwargs, value_of)
            if op == "call_method":
                target, args = getattr(args[0], target), args[1:]
            values[node] = target(*args, **kwargs)
        return (_filled(output.args[0], value_of),)


def _filled(value: Any, value_of: Callable[[fx.Node], Any]) -> Any:
    """As `fx.map_arg`, but with lists and dicts that the caller may change."""
    if isinstance(value, dict):
        return {key: _filled(item, value_of) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(_filled(item, value_of) for item in value)
    return fx.map_arg(value, value_of) if isinstance(value, fx.Node | slice) else value


def prepare(graph: fx.Graph) -> None:
    """Give each `check_again` its outline, before the graph is rewritten."""
    entries: list[_Entry] = []
    needed: dict[fx.Node, None] = {}
    for node in reversed(graph.nodes):
        needed.pop(node, None)
        if node.target is check_again:
            node.args = tuple(needed)
            node.meta["outline"] = Outline(node.meta["guards"], entries[::-1], list(needed))
        elif node.op == "output" or node.meta.get("outermost"):
            target, arguments = node.target, (node.args, node.kwargs)
            if target is returned:
                target, arguments = operator.call, node.meta["call"]
            entries.append(_Entry(node, node.op, target, *arguments))
            fx.map_arg(arguments, needed.setdefault)
