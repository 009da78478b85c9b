"""The backend's last rewrites: on the joint graph, and on the two that Inductor is about to lower."""

import itertools
import operator
from typing import Any

import torch
from torch import fx

from torch_miconv.chain import operators
from torch_miconv.chain.encoding import encode
from torch_miconv.rewrite.inductor import batching, channels, direct, placing
from torch_miconv.rewrite.inductor.direct import layout
from torch_miconv.support.torch_inductor import CustomGraphPass, get_hash_for_files


class _Pass(CustomGraphPass):
    def uuid(self) -> bytes:
        modules = (operators, batching, channels, direct, placing)
        return get_hash_for_files((__file__, *(module.__file__ for module in modules)))


class JointPass(_Pass):
    def __call__(self, graph: fx.Graph) -> None:
        placing.read_parts_from_cats(graph)


class LastPass(_Pass):
    def __call__(self, graph: fx.Graph) -> None:
        for add in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            _join_gradients(add)
        batching.batch_casts(graph)
        placing.place_parts(graph)
        direct.make_direct(graph)


def _join_gradients(add: Any) -> None:
    """Move the sum of a residual block's two gradients into a convolution's epilogue."""
    for conv, other in itertools.permutations(add.args, 2):
        fits = layout(add) and layout(add) == layout(conv) == layout(other) and not add.kwargs
        if fits and conv.target is torch.ops.miconv.conv_backward_data.default and conv is not other:
            if len(conv.users) > 1:
                continue
            gradient, weight, *resolved, channels_last, bias = conv.args
            tensors = {"x": gradient, "weight": weight, "bias": bias, "residual": other}
            tensors = {name: node for name, node in tensors.items() if node is not None}
            arguments = encode((tensors, ("Conv", "Add"), {}, (), (True, *resolved), channels_last))
            with add.graph.inserting_before(add):
                call = add.graph.call_function(operators.FORWARD, arguments)
            call.meta["val"] = [add.meta["val"]]
            add.target, add.args = operator.getitem, (call, 0)
            add.graph.erase_node(conv)
            return
