"""`torch.compile(model, backend="miconv")`: our operators for the chains, and Inductor for the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_miconv.chain.carrying import carried
from torch_miconv.chain.ops import OPS
from torch_miconv.chain.ops.conv import Conv
from torch_miconv.rewrite.capture.sizes import compute_sizes_first
from torch_miconv.rewrite.compiled import Observer
from torch_miconv.rewrite.graph.effects import example_of
from torch_miconv.rewrite.graph.idioms import DROPOUTS
from torch_miconv.rewrite.graph.lowering import lower, poolings
from torch_miconv.rewrite.graph.matcher import find_chains
from torch_miconv.rewrite.graph.privacy import unwrap
from torch_miconv.rewrite.graph.stretch import APART, add_stretches
from torch_miconv.rewrite.inductor import pooling
from torch_miconv.rewrite.inductor.batching import batch_updates
from torch_miconv.rewrite.inductor.channels import keep_channels_last
from torch_miconv.rewrite.inductor.last_pass import JointPass, LastPass
from torch_miconv.rewrite.inductor.opaque import OpaqueStretch, set_apart
from torch_miconv.support import torch_dynamo
from torch_miconv.support.torch_inductor import compile_fx, config, list_mode_options
from torch_miconv.support.torch_modules import uncompiled


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend. `mode` and `options` are Inductor's, and hold for this graph alone."""
    patches = {**list_mode_options(mode or "default"), **(options or {})}
    for name, ours in (("joint_custom_post_pass", JointPass), ("post_grad_custom_post_pass", LastPass)):
        if getattr(config, name) is None:  # the user's own pass has priority
            patches.setdefault(name, ours())
    observer = Observer(list(map(uncompiled, torch_dynamo.modules_in_scope())), torch_dynamo.callers)
    run: Any = compile_fx(lower_graph(module, observer), example_inputs, config_patches=patches)
    watched: Any = observer.watching(run)
    watched.stretches = module.meta["stretches"]
    return watched


def lower_graph(module: fx.GraphModule, observer: Observer | None = None) -> fx.GraphModule:
    """Fuse the chains of a graph from Dynamo, where a training batch norm is still one node.

    What it runs needs `module.meta["stretches"]` to be kept.
    """
    compute_sizes_first(module.graph)
    for part in module.modules():  # a checkpointed region or a branch is a graph of its own
        if isinstance(part, fx.GraphModule):
            graph = part.graph
            for node in list(filter(torch_dynamo.is_idle, graph.nodes)):
                graph.erase_node(node)
            for node in [n for n in graph.nodes if n.target in DROPOUTS or _has_settings(n)]:
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), _specialized)
            infers = part is module and any(map(_infers, graph.nodes))
            matches = find_chains(graph, passes=infers)
            if observer:
                observer(graph, matches)
            ends = {match.nodes[-1] for match in matches}
            # After anything else, Inductor can fuse the two.
            pools = {node for node in poolings(graph) if ends.intersection(node.all_input_nodes)}
            if infers:
                set_apart(graph, matches)
            lower(graph, matches, carries=infers)
            for node in graph.find_nodes(op="call_function", target=carried):
                node.meta[APART] = True  # Inductor's kernels beat PyTorch's own
            part.meta["stretches"] = add_stretches(graph, lambda: False, OpaqueStretch) if infers else []
            unwrap(graph)
            keep_channels_last(graph)
            for node in pools.intersection(graph.nodes):
                node.target = pooling.max_pool2d
            if part is module:
                batch_updates(graph)
            part.recompile()
    return module


def _has_settings(node: fx.Node) -> bool:
    """Whether its numbers belong to the model. A factor or a summand may well change at each call."""
    return any(node.target in op.readers for op in OPS.values() if not op.operand)


def _infers(node: fx.Node) -> bool:
    return node.target in Conv.readers and not getattr(example_of(node), "requires_grad", True)


def _specialized(node: fx.Node) -> Any:
    """With dynamic shapes Dynamo makes a module's floats symbolic too. Reading one guards on its value."""
    example = node.meta.get("example_value")
    return float(example) if isinstance(example, torch.SymFloat) else node
