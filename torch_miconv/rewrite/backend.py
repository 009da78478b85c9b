"""`torch.compile(model, backend="miconv")`: our operators for the chains, and Inductor for the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_miconv.chain.ops.activation import Activation
from torch_miconv.rewrite.compiled import Observer
from torch_miconv.rewrite.graph.idioms import DROPOUTS
from torch_miconv.rewrite.graph.lowering import lower, poolings, run_fused
from torch_miconv.rewrite.graph.matcher import find_chains
from torch_miconv.rewrite.inductor import pooling
from torch_miconv.rewrite.inductor.batching import batch_updates
from torch_miconv.rewrite.inductor.last_pass import LastPass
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
    if config.post_grad_custom_post_pass is None:  # the user's own pass has priority
        patches.setdefault("post_grad_custom_post_pass", LastPass())
    observer = Observer(list(map(uncompiled, torch_dynamo.modules_in_scope())), torch_dynamo.callers)
    run: Any = compile_fx(lower_graph(module, observer), example_inputs, config_patches=patches)
    return observer.watching(run)


def lower_graph(module: fx.GraphModule, observer: Observer | None = None) -> fx.GraphModule:
    """Fuse the chains of a graph from Dynamo, where a training batch norm is still one node."""
    for part in module.modules():  # a checkpointed region or a branch is a graph of its own
        if isinstance(part, fx.GraphModule):
            for node in [
                n for n in part.graph.nodes if n.target in DROPOUTS or n.target in Activation.readers
            ]:
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), _specialized)
            matches = find_chains(part.graph, passes=False)
            if observer:
                observer(part.graph, matches)
            lower(part.graph, matches, carries=False)
            for node in poolings(part.graph):  # after anything else, Inductor can fuse the two
                if any(source.target is run_fused for source in node.all_input_nodes):
                    node.target = pooling.max_pool2d
            if part is module:
                batch_updates(part.graph)
            part.recompile()
    return module


def _specialized(node: fx.Node) -> Any:
    """With dynamic shapes Dynamo makes a module's floats symbolic too. Reading one guards on its value."""
    example = node.meta.get("example_value")
    return float(example) if isinstance(example, torch.SymFloat) else node
