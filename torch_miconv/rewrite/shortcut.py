"""In inference a chain is one launch. A call like the last one repeats it, after one native check.

A small batch on a GPU waits for the host, where the usual checks of a chain cost several times its launch.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from torch_miconv import torch_state
from torch_miconv.checks import autocast_state, check_call, runs_eagerly
from torch_miconv.epilogue import Epilogue
from torch_miconv.fused.chain import Tensors
from torch_miconv.fused.compute import Packed, result_shape
from torch_miconv.layout import dense_strides
from torch_miconv.problem import ALIGNMENT_BYTES
from torch_miconv.program import Launch
from torch_miconv.rewrite.arena import Arena, Arenas, assign_buffers, place
from torch_miconv.rewrite.guards import is_constant
from torch_miconv.rewrite.lowering import Block, run_fused
from torch_miconv.selection import dispatch
from torch_miconv.solvers.base import PackedLaunch


def _ambient() -> Hashable:
    return dispatch.ambient(), autocast_state()


class _Memory(NamedTuple):
    ambient: Hashable
    alike: Callable[..., bool]
    launch: Launch


class Shortcut:
    """Stands for `run_fused` where no gradient is wanted. It takes those of the Tensors that are present."""

    def __init__(self, block: Block, names: list[str], packed: Packed | None, buffer: int | None) -> None:
        self.block, self.names, self.packed, self.buffer = block, names, packed, buffer
        self.scalars = block.chain.scalars
        self.memory: _Memory | None = None
        self.missed_shape: object = None

    def run(self, ambient: Hashable, arena: Arena, *inputs: Tensor) -> Tensor:
        memory = self.memory
        if memory and memory.ambient == ambient and memory.alike(*inputs) and _aligned(inputs):
            launch = memory.launch
            if self.buffer is None or not isinstance(launch, PackedLaunch):
                return launch(inputs, self.scalars)[0]
            return launch(inputs, self.scalars, place(arena, self.buffer, *launch.native.outputs[0]))[0]
        tensors = Tensors(**dict(zip(self.names, inputs, strict=True)))
        y = run_fused(self.block, tensors, None, self.packed)
        if y.shape != self.missed_shape:  # a size that never repeats is not worth learning
            self.missed_shape = y.shape
        elif found := self._launch(tensors, inputs):
            self.memory = _Memory(ambient, torch_state.layout_check(inputs), found)
        return y

    def _launch(self, tensors: Tensors, inputs: tuple[Tensor, ...]) -> Launch | None:
        """The launch of a call that has just succeeded, if it read these tensors with no cast or copy."""
        x, weight, *vectors, residual = tensors
        conv, chain = self.block[:2]
        assert conv is not None
        if not (
            all(runs_eagerly(x, each) for each in inputs) and x.dim() == weight.dim() and _aligned(inputs)
        ):
            return None
        call, cast_x, cast_weight, _ = check_call(x.dim() - 2, x, weight, None, *conv)
        shape = result_shape(call, x)
        result = (shape, dense_strides(shape, call.channels_last), x.dtype)
        if cast_x is not x or cast_weight is not weight or 0 in shape:
            return None
        if residual is not None and (residual.shape, residual.stride(), residual.dtype) != result:
            return None
        if not all(vector is None or vector.is_contiguous() for vector in vectors):
            return None
        dtypes: Any = (None if vector is None else vector.dtype for vector in vectors)
        epilogue = Epilogue(*dtypes)._replace(add=chain.add, activation=chain.activation)
        return dispatch.launch_for(
            call.direction, call.geometry, inputs, call.channels_last, epilogue, call.options, self.packed
        )


def _aligned(inputs: tuple[Tensor, ...]) -> bool:
    """Of x, the weight and the residual, which comes last."""
    return not (inputs[0].data_ptr() | inputs[1].data_ptr() | inputs[-1].data_ptr()) % ALIGNMENT_BYTES


def _is_one_launch(block: Block) -> bool:
    conv, chain = block[:2]
    return conv is not None and chain.norm != "training" and is_constant((*conv, *chain.scalars))


def add_shortcuts(graph: fx.Graph, constants: dict[str, Packed]) -> None:
    """For a lowered graph that will run with no gradient wanted and nothing tracing it."""
    lowered: Any = (node for node in graph.nodes if node.target is run_fused)
    chains = {node: node.args[1] for node in lowered if _is_one_launch(node.args[0])}
    poolings = graph.find_nodes(op="call_function", target=nn.functional.max_pool2d)
    buffers, arenas = assign_buffers(chains, {*chains, *poolings}), Arenas()
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        ambient, arena = graph.call_function(_ambient), graph.call_function(arenas.take)
    with graph.inserting_before(graph.output_node()):
        graph.call_function(arenas.give_back, (arena,))
    for node in chains:
        block, tensors, _, packed = node.args
        present = {name: each for name, each in tensors._asdict().items() if each is not None}
        shortcut = Shortcut(block, list(present), packed and constants[packed.target], buffers.get(node))
        node.target, node.args = shortcut.run, (ambient, arena, *present.values())
