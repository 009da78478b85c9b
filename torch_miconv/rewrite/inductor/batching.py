"""A training step's small jobs, a few for each chain, as a few for the whole compiled graph.

Inductor gives a kernel to each running statistic, count of batches and cast of a weight or of its gradient.
In eager mode the chain's own launches do that work.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from torch_miconv.chain import operators
from torch_miconv.chain.encoding import decode
from torch_miconv.chain.ops.batch_norm import RUNNING
from torch_miconv.chain.staging import TRAINING
from torch_miconv.conv.operators import is_ordinary, library
from torch_miconv.problem.epilogue import accumulator_dtype
from torch_miconv.rewrite.graph.effects import inputs_of
from torch_miconv.rewrite.graph.lowering import further_result, links_of
from torch_miconv.support import torch_state


def batch_updates(graph: fx.Graph) -> None:
    """In Dynamo's graph, once lowered: update at the end the buffers that nothing else in it can see."""
    private = _private_inputs(graph)
    moves: dict[Any, list[tuple[Any, ...]]] = defaultdict(list)
    node: Any
    for node in list(graph.nodes):
        norm = links_of(node).get(TRAINING)
        if norm and _can_wait(node, norm, private):
            links = (
                (op, {name: its[name] for name in its if name not in RUNNING}) for op, its in node.args[1]
            )
            node.args = (node.args[0], tuple(links))
            moves[norm["momentum"]].append((*map(norm.get, RUNNING[:2]), further_result(node, 1)))
    counts = [node for node in graph.find_nodes(op="call_method", target="add_") if _counts(node, private)]
    with graph.inserting_before(graph.output_node()):
        for momentum, norms in moves.items():
            graph.call_function(_move, (norms, momentum))
        if counts:
            graph.call_function(_count, ([node.args[0] for node in counts],))
    for node in counts:
        graph.erase_node(node)


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _private_inputs(graph: fx.Graph) -> set[fx.Node]:
    """Those that have one reader, share their memory with no other, and have no gradient."""
    inputs = (node for node in graph.find_nodes(op="placeholder") if isinstance(_example(node), Tensor))
    memories = {
        node: StorageWeakRef(value.untyped_storage())
        for node in inputs
        if is_ordinary(value := _example(node)) and value.layout is torch.strided
    }
    sharers = Counter(memories.values())
    return {
        node
        for node, memory in memories.items()
        if sharers[memory] == len(node.users) == 1 and not _example(node).requires_grad
    }


def _can_wait(node: Any, norm: dict[str, Any], private: set[fx.Node]) -> bool:
    y, (mean, variance, count) = _example(node), map(norm.get, RUNNING)
    if mean is None or count is not None or type(norm["momentum"]) is not float or 0 in y.shape:
        return False
    like_statistics = (y.shape[1:2], accumulator_dtype(y.dtype), y.device)
    return all(
        buffer in private
        and inputs_of(node).count(buffer) == 1
        and ((value := _example(buffer)).shape, value.dtype, value.device) == like_statistics
        for buffer in (mean, variance)
    )


def _counts(node: fx.Node, private: set[fx.Node]) -> bool:
    if node.users or node.kwargs or node.args[1:] != (1,) or node.args[0] not in private:
        return False
    return _example(node.args[0]).dtype is torch.int64 and not _example(node.args[0]).dim()


@fx.node.has_side_effect
def _move(norms: Sequence[Sequence[Tensor]], momentum: float) -> None:
    buffers = [buffer for norm in norms for buffer in norm[:2]]
    batches = [statistics.detach()[row] for *_, statistics in norms for row in (0, 2)]
    torch_state.multiply_each(buffers, 1 - momentum)
    torch_state.add_to_each(buffers, batches, alpha=momentum)


@fx.node.has_side_effect
def _count(counts: list[Tensor]) -> None:
    torch_state.add_to_each(counts, 1)


def batch_casts(graph: fx.Graph) -> None:
    """In Inductor's graph: cast our operators' weights at the start, and their gradients at the end."""
    batches: dict[tuple[bool, Any, Any, Any], list[Any]] = defaultdict(list)
    cast: Any
    for cast in graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
        source, dtype = cast.args
        value = source.meta["val"]
        if type(value.numel()) is not int or value.stride() != cast.meta["val"].stride():
            continue
        if source.op == "placeholder" and any(_is_weight_of(user, cast) for user in cast.users):
            batches[True, value.dtype, dtype, value.device].append(cast)
        elif source.target is _WEIGHT_GRADIENT and all(user.op == "output" for user in cast.users):
            batches[False, value.dtype, dtype, value.device].append(cast)
    for (early, _, dtype, _), casts in batches.items():
        with graph.inserting_before(casts[0] if early else graph.output_node()):
            call = graph.call_function(_CAST, ([cast.args[0] for cast in casts], dtype))
            call.meta["val"] = [cast.meta["val"] for cast in casts]
            for index, cast in enumerate(casts):
                result = graph.call_function(operator.getitem, (call, index))
                cast.replace_all_uses_with(result, propagate_meta=True)
        for cast in casts:
            graph.erase_node(cast)


def _is_weight_of(user: Any, weight: fx.Node) -> bool:
    if user.target is operators.FORWARD:
        return decode(*user.args)[0].get("weight") is weight
    return user.target in _READ_WEIGHTS and user.args[1] is weight


def _fake_cast(sources: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [source.new_empty_strided(source.shape, source.stride(), dtype=dtype) for source in sources]


def _real_cast(sources: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    allocate = torch_state.allocator(sources[0])
    results = [allocate(tuple(source.shape), source.stride(), dtype) for source in sources]
    torch_state.copy_each(results, sources)
    return results


library.define("_cast(Tensor[] sources, ScalarType dtype) -> Tensor[]")
library.impl("_cast", _real_cast, "CompositeExplicitAutograd")
torch.library.register_fake("miconv::_cast", _fake_cast, lib=library)
_CAST, _WEIGHT_GRADIENT = torch.ops.miconv._cast.default, torch.ops.miconv.conv_backward_weights.default
_READ_WEIGHTS = (torch.ops.miconv.conv_forward.default, torch.ops.miconv.conv_backward_data.default)
