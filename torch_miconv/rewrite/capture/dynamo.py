"""Capturing what the tracer refuses. Dynamo gives guards, and a graph that becomes a trace."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from traceback import FrameSummary
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_miconv.chain.op import arguments_of
from torch_miconv.chain.ops.batch_norm import batch_norm_layer
from torch_miconv.conv.checks import PLAIN_TYPES
from torch_miconv.rewrite.capture import carriers
from torch_miconv.rewrite.capture.guards import Guards
from torch_miconv.rewrite.capture.handlers import handled_lines
from torch_miconv.rewrite.capture.sizes import compute_sizes_first
from torch_miconv.rewrite.capture.tracer import Trace
from torch_miconv.rewrite.capture.values import Uncapturable, Untraceable
from torch_miconv.rewrite.classes import original_class
from torch_miconv.rewrite.conversion import is_convolution
from torch_miconv.support import torch_dynamo

# A child with this many convolutions that is called in a loop, over tiles or frames, is captured by itself.
LARGE_CHILD = 8


def capture(
    scope: dict[str, Any],
    dynamic: bool,
    build: Callable[[Trace, bool], Callable[..., Any]],
    given: tuple[tuple[Any, ...], dict[str, Any]],
) -> torch_dynamo.Captured:
    """Capture `function(self, *args, **kwargs)` of `scope`, with no side effects, or raise Uncapturable.

    `build` gets the trace, which reads its inputs from `args`, and whether it keeps one mode throughout.
    `given` are the args and kwargs as they came, with their metadata.
    """
    root: nn.Module = scope["self"]
    modules, running = {id(module): module for module in root.modules()}, list[nn.Module]()
    pairs = zip((*scope["args"], *scope["kwargs"].values()), (*given[0], *given[1].values()), strict=True)
    wrapped = {id(plain): carrier for plain, carrier in pairs if plain is not carrier}
    repeats: list[Uncapturable] = []  # Dynamo wraps what is raised inside it

    def on_call(addresses: list[int], earlier: int, looping: set[str]) -> None:
        running[:] = [modules[each] for each in addresses if modules.get(each, root) is not root]
        again = running and (earlier or _is_named(running[-1], [root, *running][-2], looping))
        if again and sum(map(is_convolution, running[-1].modules())) >= LARGE_CHILD:
            repeats.append(Uncapturable(f"calls a {type(running[-1]).__name__} repeatedly", running[:-1]))
            raise Untraceable

    def build_from(graph: fx.Graph, inputs: Sequence[Any], codes: Sequence[CodeType]) -> Callable[..., Any]:
        handled = [
            f'File "{code.co_filename}", line {at},' for code in set(codes) for at in handled_lines(code)
        ]
        for node in graph.nodes:
            if objection := _objection(node, handled):
                callers = (modules.get(each, root) for each in torch_dynamo.callers(node))
                raise Uncapturable(objection, (each for each in callers if each is not root))
        for carrier in wrapped.values():
            carriers.check_unnoticed(carrier, codes)
        origins = carriers.origins(graph, [at for at, each in enumerate(inputs) if id(each) in wrapped])
        steady = not any(map(torch_dynamo.switches_mode, graph.nodes))
        run = build(_as_trace(root, modules, graph, inputs), steady)
        run = run if steady else functools.partial(_restoring_modes, run)
        return functools.partial(carriers.carrying, run, origins) if wrapped else run

    try:
        holds, run = torch_dynamo.record(tuple(scope.values()), dynamic, on_call, build_from)
        return torch_dynamo.Captured(_unless_patched(holds, modules.values()), run)
    except Untraceable as error:
        failure = Uncapturable(str(error), getattr(error, "within", ()))
    except Exception as error:  # the original forward will raise it again, if it is a real one
        what, frames = torch_dynamo.describe(error)
        where = f", in {frames[-1].name}" if frames else ""
        branches = "data-dependent" in str(error).lower()
        reason = f"branches on a tensor's values{where}" if branches else f"stops Dynamo{where}: {what}"
        failure = Uncapturable(reason, _still_running(running, frames), lasts=branches)
    raise repeats[0] if repeats else failure


def _is_named(module: nn.Module, caller: nn.Module, names: set[str]) -> bool:
    """Whether a loop with those names would reach that same module in each turn, and through no index."""
    paths = (path.split(".") for path, each in caller.named_modules() if each is module) if names else ()
    return any(path[-1] in names and not any(map(str.isdigit, path)) for path in paths)


def _unless_patched(holds: Callable[..., bool], modules: Iterable[nn.Module]) -> Callable[..., bool]:
    """Dynamo trusts the classes of torch.nn to stay as they are."""
    classes = list({original_class(type(module)) for module in modules})
    read = operator.attrgetter("forward")
    forwards = list(map(read, classes))
    return lambda scope: holds(scope) and list(map(read, classes)) == forwards


def _still_running(modules: list[nn.Module], frames: Sequence[FrameSummary]) -> Iterator[nn.Module]:
    """Of modules that ran one inside another, those whose forwards the frames are in."""
    places = ((frame.filename, frame.lineno) for frame in frames)
    for module in modules:
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        if not code or not any(
            map({(code.co_filename, at) for *_, at in code.co_lines()}.__contains__, places)
        ):
            return
        yield module


def _objection(node: fx.Node, handled: list[str]) -> str | None:
    if torch_dynamo.needs_compiler(node):
        return "uses a checkpoint, an autograd Function, a gradient's callback or a collective"
    if node.op == "call_method" and node.target in ("squeeze_", "unsqueeze_"):  # PyTorch 2.11 misses that
        return "changes a tensor's rank in place"
    if node.op != "placeholder" and any(line in (node.stack_trace or "") for line in handled):
        return "computes inside a `try`, whose `except` a graph would lose"
    return None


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
        if node.op != "placeholder" and not torch_dynamo.is_idle(node):
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = copy = graph.create_node(node.op, node.target, args, kwargs, name="t")
            callers = [*(modules[each] for each in torch_dynamo.callers(node) if each in modules), root]
            copy.meta.update(module=callers[0], example_value=node.meta.get("example_value"))
            inlined.update(dict.fromkeys(callers))
    for node in graph.find_nodes(op="call_function", target=nn.functional.batch_norm):
        _take_counter(node)
    compute_sizes_first(graph)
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
