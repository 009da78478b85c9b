"""In inference a chain is one launch. A call like the last one repeats it, after one native check.

A small batch on a GPU waits for the host, where the usual checks of a chain cost several times its launch.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from torch_miconv import torch_state
from torch_miconv.checks import check_call, runs_eagerly
from torch_miconv.epilogue import Epilogue
from torch_miconv.fused.chain import Tensors
from torch_miconv.fused.compute import Packed, result_shape
from torch_miconv.layout import dense_strides
from torch_miconv.problem import all_aligned
from torch_miconv.program import Launch
from torch_miconv.rewrite.lowering import Block, run_fused
from torch_miconv.selection import dispatch

_operands = operator.itemgetter(0, 1, -1)  # x, the weight and the residual, which comes last


class _Memory(NamedTuple):
    ambient: Hashable
    alike: Callable[..., bool]
    launch: Launch


class Shortcut:
    """Stands for `run_fused` where no gradient is wanted. It takes those of the Tensors that are present."""

    def __init__(self, block: Block, names: list[str], packed: Packed | None) -> None:
        self.block, self.names, self.packed = block, names, packed
        self.scalars = block.chain.scalars
        self.memory: _Memory | None = None
        self.missed_shape: object = None

    def run(self, ambient: Hashable, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Launch | None]:
        """The result, and the launch if one was repeated."""
        memory = self.memory
        if memory and memory.ambient == ambient and memory.alike(*inputs) and all_aligned(_operands(inputs)):
            return memory.launch(inputs, self.scalars)[0], memory.launch
        tensors = Tensors(**dict(zip(self.names, inputs, strict=True)))
        y = run_fused(self.block, tensors, None, self.packed)
        if y.shape != self.missed_shape:  # a size that never repeats is not worth learning
            self.missed_shape = y.shape
        elif launch := self._launch(tensors, inputs):
            self.memory = _Memory(ambient, torch_state.layout_check(inputs), launch)
        return y, None

    def _launch(self, tensors: Tensors, inputs: tuple[Tensor, ...]) -> Launch | None:
        """The launch of a call that has just succeeded, if it read these tensors with no cast or copy."""
        x, weight, *vectors, residual = tensors
        conv, chain = self.block[:2]
        assert conv is not None
        plain = all(runs_eagerly(x, each) for each in inputs)
        if not (plain and x.dim() == weight.dim() and all_aligned(_operands(inputs))):
            return None
        call, cast_x, cast_weight, _ = check_call(x.dim() - 2, x, weight, None, *conv)
        shape = result_shape(call, x)
        result = (shape, dense_strides(shape, call.channels_last), x.dtype)
        if cast_x is not x or cast_weight is not weight or 0 in shape:
            return None
        if residual is not None and (residual.shape, residual.stride(), residual.dtype) != result:
            return None
        if chain.norm and call.channels_last and len(shape) == 3:
            return None
        if not all(vector is None or vector.is_contiguous() for vector in vectors):
            return None
        dtypes: Any = (None if vector is None else vector.dtype for vector in vectors)
        epilogue = Epilogue(*dtypes)._replace(add=chain.add, activation=chain.activation)
        return dispatch.launch_for(
            call.direction, call.geometry, inputs, call.channels_last, epilogue, call.options, self.packed
        )
