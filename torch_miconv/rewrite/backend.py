"""`torch.compile(model, backend="miconv")`: our operators for the chains, and Inductor for the rest."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from torch_miconv.epilogue import Scalars
from torch_miconv.rewrite.lowering import lower
from torch_miconv.rewrite.matcher import find_chains
from torch_miconv.rewrite.steps import takes_constants


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend. `mode` and `options` are Inductor's, and hold for this graph alone."""
    patches = {**list_mode_options(mode or "default"), **(options or {})}
    if config.post_grad_custom_pre_pass is None:
        patches.setdefault("post_grad_custom_pre_pass", JoinGradients())
    return compile_fx(lower_graph(module), example_inputs, config_patches=patches)  # type: ignore[return-value]


def lower_graph(module: fx.GraphModule) -> fx.GraphModule:
    """Fuse the chains of a graph from Dynamo, where a training batch norm is still one node."""
    for part in module.modules():  # a checkpointed region or a branch is a graph of its own
        if isinstance(part, fx.GraphModule):
            for node in filter(takes_constants, part.graph.nodes):
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), _specialized)
            for match in find_chains(part.graph):
                lower(match)
            part.recompile()
    return module


def _specialized(node: fx.Node) -> Any:
    """With dynamic shapes Dynamo makes a module's floats symbolic too. Reading one guards on its value."""
    example = node.meta.get("example_value")
    return float(example) if isinstance(example, torch.SymFloat) else node


class JoinGradients(CustomGraphPass):
    """Moves the sum of a residual block's two gradients into a convolution's epilogue."""

    def __call__(self, graph: fx.Graph) -> None:
        for add in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            for conv, other in itertools.permutations(add.args, 2):
                if not add.kwargs and _joins(conv, other, add):
                    gradient, weight, *resolved, bias = conv.args
                    tensors = (gradient, weight, bias, None, None, None, None, other)
                    arguments = (
                        *tensors,
                        None,
                        "before",
                        "identity",
                        *Scalars(),
                        [False] * 8,
                        True,
                        *resolved,
                    )
                    with graph.inserting_before(add):
                        fused = graph.call_function(torch.ops.miconv.fused_forward.default, arguments)
                    fused.meta["val"] = [add.meta["val"]]
                    add.target, add.args = operator.getitem, (fused, 0)
                    graph.erase_node(conv)
                    break

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _joins(conv: Any, other: Any, add: fx.Node) -> bool:
    if not (isinstance(conv, fx.Node) and isinstance(other, fx.Node)) or conv is other or len(conv.users) > 1:
        return False
    values: Any = [node.meta.get("val") for node in (conv, other, add)]
    if conv.target is not torch.ops.miconv.conv_backward_data.default or not isinstance(
        values[1], torch.Tensor
    ):
        return False
    # As text, so that comparing symbolic sizes adds no guard.
    return (
        len({str((t.shape, t.stride(), t.dtype, t.device)) for t in values}) == 1 and 0 not in values[0].shape
    )
