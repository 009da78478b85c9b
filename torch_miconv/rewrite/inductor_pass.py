"""The backend's last rewrites, on the forward and backward graphs that Inductor is about to lower."""

import itertools
import json
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from torch_miconv import ops, torch_state
from torch_miconv.epilogue import Scalars
from torch_miconv.problem import all_aligned
from torch_miconv.replay import Recorder, Replays
from torch_miconv.selection import dispatch

_MOST_TENSORS = 11  # that one of our operators takes
_TENSOR: dict[str, str] = {}  # marks a tensor's place among a call's arguments
_replays = Replays()


class LastPass(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for add in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            _join_gradients(add)
        for node in list(graph.nodes):
            if node.target in ops.KERNELS:
                _make_direct(node)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _layout(node: Any) -> str | None:
    """As text, so that comparing symbolic sizes adds no guard."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor) or 0 in value.shape:
        return None
    return str((value.shape, value.stride(), value.dtype, value.device))


def _take_first(node: fx.Node, target: Any, arguments: tuple[Any, ...]) -> None:
    """Make `node` the first result of a new call."""
    with node.graph.inserting_before(node):
        call = node.graph.call_function(target, arguments)
    call.meta["val"] = [node.meta["val"]]
    node.target, node.args = operator.getitem, (call, 0)


def _join_gradients(add: Any) -> None:
    """Move the sum of a residual block's two gradients into a convolution's epilogue."""
    for conv, other in itertools.permutations(add.args, 2):
        fits = _layout(add) and _layout(add) == _layout(conv) == _layout(other) and not add.kwargs
        if fits and conv.target is torch.ops.miconv.conv_backward_data.default and conv is not other:
            if len(conv.users) > 1:
                continue
            gradient, weight, *resolved, bias = conv.args
            tensors = (gradient, weight, bias, None, None, None, None, other)
            chain = (None, "before", "identity", *Scalars())
            arguments = (*tensors, *chain, [False] * len(tensors), True, *resolved)
            _take_first(add, torch.ops.miconv.fused_forward.default, arguments)
            add.graph.erase_node(conv)
            return


# A call of an operator with two dozen arguments and an autograd formula costs the host several times its
# launches. Where sizes are static, the arguments other than tensors go as one string to `_direct`, which has
# no formula and replays the launches. The string says it all, because Inductor keeps its code on disk.


def _make_direct(node: Any) -> None:
    tensors: list[fx.Node] = []
    arguments = fx.map_arg(node.args, lambda each: tensors.append(each) or _TENSOR)  # type: ignore[func-returns-value]
    values = [tensor.meta.get("val") for tensor in tensors]
    if node.kwargs or not all(isinstance(v, Tensor) and type(v.numel()) is int for v in values):
        return
    call = json.dumps([node.target.__name__.partition(".")[0], arguments, list(map(_layout, tensors))])
    direct = torch.ops.miconv._direct.default
    node.meta.pop("eager_input_vals", None)
    if isinstance(node.meta["val"], Tensor):
        _take_first(node, direct, (call, *tensors))
    else:
        node.target, node.args = direct, (call, *tensors)


def _restore(call: str, tensors: tuple[Tensor, ...]) -> tuple[Any, list[Any]]:
    name, arguments, _ = json.loads(call)
    remaining = iter(tensors)
    given = [next(remaining) if each == _TENSOR else each for each in arguments]
    return getattr(torch.ops.miconv, name).default, given


def _listed(result: Tensor | list[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _real(call: str, *tensors: Tensor) -> list[Tensor]:
    key, aligned = (call, dispatch.ambient()), all_aligned(tensors)
    if aligned and (replay := _replays.find(key, tensors)):
        return list(replay.run(tensors))
    target, arguments = _restore(call, tensors)
    recorder = Recorder(tensors)
    results = _listed(ops.KERNELS[target](*arguments, run=recorder))
    if aligned:
        _replays.keep(key, recorder, results)
    return results


def _fake(call: str, *tensors: Tensor) -> list[Tensor]:
    target, arguments = _restore(call, tensors)
    return _listed(target(*arguments))


ops.library.define(
    f"_direct(str call, {', '.join(f'Tensor? t{index}=None' for index in range(_MOST_TENSORS))}) -> Tensor[]",
    tags=torch.Tag.needs_fixed_stride_order,
)
ops.library.impl("_direct", _real, "CompositeExplicitAutograd")
torch.library.register_fake("miconv::_direct", _fake, lib=ops.library)
torch_state.skip_dispatcher(torch.ops.miconv._direct.default, _real)
