"""Capturing what the tracer refuses. Dynamo gives guards, and a graph that becomes a trace."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_miconv.chain.op import arguments_of
from torch_miconv.chain.ops.batch_norm import batch_norm_layer
from torch_miconv.conv.checks import PLAIN_TYPES
from torch_miconv.rewrite.capture.guards import Guards
from torch_miconv.rewrite.capture.tracer import Trace
from torch_miconv.rewrite.capture.values import Untraceable
from torch_miconv.rewrite.conversion import is_convolution
from torch_miconv.support import torch_dynamo

# A child with this many convolutions that is called again, for another tile or frame, is captured by itself.
LARGE_CHILD = 8


def capture(
    arguments: tuple[Any, ...], dynamic: bool, build: Callable[[Trace, bool], Callable[..., Any]]
) -> torch_dynamo.Captured:
    """`arguments` are a forward, its module, args and kwargs. Raises Untraceable, and has no side effects.

    `build` gets the trace, which reads its inputs from `args`, and whether it keeps one mode throughout.
    """
    root: nn.Module = arguments[1]
    modules, repeated = {id(module): module for module in root.modules()}, list[nn.Module]()

    def on_call(address: int, earlier: int) -> None:
        child = modules.get(address)
        if earlier and child and sum(map(is_convolution, child.modules())) >= LARGE_CHILD:
            repeated.append(child)
            raise Untraceable

    def build_from(graph: fx.Graph, inputs: Sequence[Any], codes: Sequence[CodeType]) -> Callable[..., Any]:
        steady = not any(map(torch_dynamo.switches_mode, graph.nodes))
        run = build(_as_trace(root, modules, graph, inputs), steady)
        return run if steady else functools.partial(_restoring_modes, run)

    try:
        return torch_dynamo.record(arguments, dynamic, on_call, build_from)
    except Untraceable as error:
        reason = str(error)
    except Exception as error:  # the original forward will raise it again, if it is a real one
        reason = f"stops Dynamo: {torch_dynamo.describe(error)}"
    raise Untraceable(f"calls a {type(repeated[0]).__name__} repeatedly" if repeated else reason)


def _as_trace(
    root: nn.Module, modules: dict[int, nn.Module], given: fx.Graph, inputs: Sequence[Any]
) -> Trace:
    guards, graph, copies = Guards(), fx.Graph(), dict[fx.Node, fx.Node]()
    stored, inlined = set(map(id, (*root.parameters(), *root.buffers()))), {root: None}
    graph.placeholder("self")
    for index, (node, value) in enumerate(zip(given.find_nodes(op="placeholder"), inputs, strict=True)):
        copies[node] = copy = graph.create_node("placeholder", guards.bind(f"args[{index}]"), name="t")
        copy.meta["example_value"] = node.meta.get("example_value")
        if isinstance(value, Tensor):
            if type(value) not in PLAIN_TYPES:
                raise Untraceable(f"uses a {type(value).__name__}, which the fused kernels do not take")
            copy.meta.update(tensor=True, stored=value if id(value) in stored else None)
    for node in given.nodes:
        if torch_dynamo.needs_compiler(node):
            raise Untraceable("uses a checkpoint, an autograd Function or a collective")
        if node.op != "placeholder":
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = copy = graph.create_node(node.op, node.target, args, kwargs, name="t")
            callers = [*(modules[each] for each in torch_dynamo.callers(node) if each in modules), root]
            copy.meta.update(module=callers[0], example_value=node.meta.get("example_value"))
            inlined.update(dict.fromkeys(callers))
    for node in graph.find_nodes(op="call_function", target=nn.functional.batch_norm):
        _take_counter(node)
    return Trace(guards, graph, None, list(inlined), {})


def _take_counter(norm: fx.Node) -> None:
    """A batch norm's kernel also counts the batch, which its module does just before."""
    before, counter = norm.prev, getattr(norm.meta["module"], "num_batches_tracked", None)
    if before.target == "add_" and before.args[1:] == (1,) and not before.users and counter is not None:
        (source,) = before.all_input_nodes
        values = arguments_of(nn.functional.batch_norm, *norm.args, **norm.kwargs)
        if source.meta.get("stored") is counter and values["training"] and values["running_mean"]:
            norm.target, norm.args, norm.kwargs = batch_norm_layer, (*values.values(), source, None), {}
            norm.graph.erase_node(before)


def _restoring_modes(run: Callable[..., Any], *inputs: Any) -> Any:
    """A graph enters and leaves modes by plain calls, so an error would skip the leaving."""
    grad = torch.is_grad_enabled()
    casts = [
        (each, torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")
    ]
    try:
        return run(*inputs)
    except BaseException:
        torch.set_grad_enabled(grad)
        for device, enabled, dtype in casts:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        raise
