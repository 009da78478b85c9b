"""A plan is a generated function: a trace's guards, and then its graph with the chains fused."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn

from torch_miconv.fused.pool import max_pool2d
from torch_miconv.rewrite.freezing import fold
from torch_miconv.rewrite.guards import Guards, is_constant
from torch_miconv.rewrite.lowering import fork, lower, poolings
from torch_miconv.rewrite.matcher import find_chains
from torch_miconv.rewrite.stretch import add_stretches
from torch_miconv.rewrite.tracer import Trace

# Takes (module, args, kwargs). Returns None if a guard fails, () if the original forward must run, and
# otherwise (result,).
Plan = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]


def make_plan(name: str, trace: Trace, inference: bool = False, freeze: bool = False) -> Plan:
    """A plan for `inference` may run only with gradients off and nothing tracing or transforming."""
    guards, graph = trace.guards, trace.graph
    body, inputs = ["return ()"], {}
    if graph is not None:
        matches = find_chains(graph)
        for match in matches:
            if freeze:
                fold(match, trace.state, guards)
            lower(match)
        if inference:
            add_stretches(graph, guards.namespace)
        else:
            for match in matches:
                fork(match.nodes[-1])
        for node in poolings(graph):
            node.target = max_pool2d
        body = list(_statements(graph, guards))
        inputs = {node.target: None for node in graph.nodes if node.op == "placeholder" and node.users}
    variables = "".join(f"{name}, " for name in inputs if name not in guards.namespace)
    # The guards have a function of their own: Dynamo cannot resume in one with so many returns in a `try`.
    lines = [
        "def check(self, args, kwargs):",
        *(f"  {statement}" for statement in guards.statements),
        f"  return ({variables})",
        "def plan(self, args, kwargs):",
        "  try: inputs = check(self, args, kwargs)",
        "  except (AttributeError, LookupError, TypeError, ValueError, RuntimeError): return None",
        "  if inputs is None: return None",
        f"  ({variables}) = inputs",
        *(f"  {statement}" for statement in body),
    ]
    exec(compile("\n".join(lines), f"<fused {name}>", "exec"), guards.namespace)
    return guards.namespace["plan"]


def _statements(graph: fx.Graph, guards: Guards) -> Iterator[str]:
    def is_fixed(value: Any) -> bool:
        return all(map(is_fixed, value)) if isinstance(value, tuple) else is_constant(value)

    def source(value: Any) -> str:
        if isinstance(value, fx.Node):
            return str(value.target) if value.op == "placeholder" else value.name
        if is_fixed(value):
            return "None" if value is None else guards.name(value)
        if isinstance(value, slice):
            return f"slice(*{source((value.start, value.stop, value.step))})"
        if isinstance(value, dict):
            return "{" + "".join(f"{source(key)}: {source(item)}, " for key, item in value.items()) + "}"
        items = "".join(f"{source(item)}, " for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"{guards.name(type(value)) if hasattr(value, '_fields') else ''}({items})"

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
            yield f"{node.name} = {callee}({', '.join(arguments)})"
            for value in itertools.chain(node.all_input_nodes, [node]):  # free each tensor after its last use
                if value.op != "placeholder" and max(value.users, default=node) is node:
                    yield f"del {value.name}"
