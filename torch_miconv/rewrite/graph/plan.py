"""A plan is a generated function: a trace's guards, and then its graph with the chains fused."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import fx, nn

from torch_miconv.rewrite.capture.guards import Guards, is_constant
from torch_miconv.rewrite.capture.resuming import check_again
from torch_miconv.rewrite.capture.tracer import Trace
from torch_miconv.rewrite.graph.buffers import share_buffers
from torch_miconv.rewrite.graph.forks import add_forks
from torch_miconv.rewrite.graph.lowering import lower
from torch_miconv.rewrite.graph.matcher import Match, find_chains
from torch_miconv.rewrite.graph.taping import add_tapes

# Takes (module, args, kwargs). Returns None if a guard fails, () if the original forward must run, and
# otherwise (result,).
Plan = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]


def make_plan(
    name: str,
    trace: Trace,
    merge: Callable[[fx.Graph], None] | None = None,
    observe: Callable[[list[Match]], None] = lambda matches: None,
    tapes: bool = False,
) -> Plan:
    """A plan that may `merge` chains is for inference: gradients are off, and nothing traces it.
    Nor does anything trace one that `tapes` them, for training.

    `observe` sees the chains before they are lowered, for `report`.
    """
    guards, graph = trace.guards, trace.graph
    stages, body = {guards: ["self"]}, ["return ()"]
    if graph is not None:
        traced = list(graph.nodes)
        observe(matches := find_chains(graph))
        lower(graph, matches, carries=True, learns=not merge)
        if merge:
            merge(graph)
        else:
            share_buffers(graph)
            add_forks(graph)
        if tapes:
            add_tapes(graph, functools.partial(_function, name, guards))
        body = list(_statements(graph, stages))
        for node in (*traced, *graph.nodes):  # outlines and stretches keep nodes, but must not keep the model
            node.meta.clear()
    # Guards have functions of their own: Dynamo cannot resume in one with so many returns in a `try`.
    lines = []
    for index, (stage, variables) in enumerate(stages.items()):
        lines += [
            f"def read_{index}(self, args, kwargs):",
            *(f"  {statement}" for statement in stage.statements),
            f"  return ({_listed(variables)})",
            f"def check_{index}(self, args, kwargs):",
            f"  try: return read_{index}(self, args, kwargs)",
            "  except (AttributeError, LookupError, TypeError, ValueError, RuntimeError): return None",
        ]
    body = [*_check(0, "None"), f"({_listed(stages[guards])}) = inputs", *body]
    lines += ["def plan(self, args, kwargs):", *(f"  {statement}" for statement in body)]
    exec(compile("\n".join(lines), f"<fused {name}>", "exec"), guards.namespace)
    return guards.namespace["plan"]


def _function(name: str, guards: Guards, graph: fx.Graph) -> Callable[..., Any]:
    """For a part of a plan's graph, whose output is a list."""
    parameters = _listed(str(node.target) for node in graph.find_nodes(op="placeholder"))
    *body, ending = _statements(graph, {guards: []})
    lines = [f"def part({parameters}):", *body, f"{ending}[0]"]
    exec(compile("\n  ".join(lines), f"<fused {name}>", "exec"), guards.namespace)
    return guards.namespace.pop("part")


def _listed(names: Iterable[str]) -> str:
    return "".join(f"{name}, " for name in names)


def _check(index: int, otherwise: str) -> list[str]:
    return [f"inputs = check_{index}(self, args, kwargs)", f"if inputs is None: return {otherwise}"]


def _variables(start: fx.Node) -> list[str]:
    """What the graph reads of the model and the arguments, up to the next place where guards are checked."""
    names, node = {"self": None}, start.next
    while node.op != "output" and node.target is not check_again:
        if node.op == "placeholder" and node.users:
            names[str(node.target)] = None
        node = node.next
    return list(names)


def _statements(graph: fx.Graph, stages: dict[Guards, list[str]]) -> Iterator[str]:
    """Fills in `stages`: each set of guards, with the variables that it binds for the graph."""
    (guards,) = stages
    stages[guards] = _variables(next(iter(graph.nodes)))

    def is_fixed(value: Any) -> bool:
        return (
            all(map(is_fixed, value)) if isinstance(value, tuple) else is_constant(value) or callable(value)
        )

    def source(value: Any) -> str:
        if isinstance(value, fx.Node):
            return str(value.target) if value.op == "placeholder" else value.name
        if is_fixed(value):
            return repr(value) if value is None or type(value) is str else guards.name(value)
        if isinstance(value, slice):
            return f"slice(*{source((value.start, value.stop, value.step))})"
        if isinstance(value, dict):
            return "{" + "".join(f"{source(key)}: {source(item)}, " for key, item in value.items()) + "}"
        items = "".join(f"{source(item)}, " for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items})"

    for node in graph.nodes:
        if node.op == "output":
            yield f"return ({source(node.args[0])},)"
        elif node.op != "placeholder":
            arguments = list(map(source, node.args))
            if node.kwargs:
                arguments.append(f"**{source(node.kwargs)}")
            if node.op == "call_method":
                callee = f"{arguments.pop(0)}.{node.target}"
            else:
                callee = arguments.pop(0) if node.target is operator.call else guards.name(node.target)
            if node.target is check_again:
                outline, scope = (
                    guards.name(node.meta["outline"]),
                    "{'self': self, 'args': args, 'kwargs': kwargs}",
                )
                yield from _check(len(stages), f"{outline}.run({scope}, {_listed(arguments)})")
                stages[node.meta["guards"]] = variables = _variables(node)
                yield f"({_listed(variables)}) = inputs; {node.name} = None"
            else:
                yield f"{node.name} = {callee}({', '.join(arguments)})"
            for value in itertools.chain(node.all_input_nodes, [node]):  # free each tensor after its last use
                if value.op != "placeholder" and max(value.users, default=node) is node:
                    yield f"del {value.name}"
