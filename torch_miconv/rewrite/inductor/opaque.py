"""Where no gradient is wanted, a compiled graph runs the stretches of `fuse`, each as one call of `_stretch`.

Images go in and come out channels-last. Inductor folds the moves from and to stock's format into its own
kernels. The operator's string holds all that Inductor's code depends on, because that is kept on disk.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torch_miconv.chain import carrying
from torch_miconv.chain.autograd import run_stage
from torch_miconv.chain.joining import buffer_of, fill
from torch_miconv.chain.moved import Use, unmarked
from torch_miconv.chain.ops import OPS
from torch_miconv.chain.staging import RESULT, result_of
from torch_miconv.conv import operators
from torch_miconv.conv.checks import autocast_state, has_kernels
from torch_miconv.native.launch_graph import Outcome, viewed
from torch_miconv.passes.copying import copied
from torch_miconv.problem.epilogue import accumulator_dtype
from torch_miconv.problem.layout import Sizes, dense_strides, is_dense
from torch_miconv.rewrite.graph.buffers import parts_in
from torch_miconv.rewrite.graph.effects import example_of
from torch_miconv.rewrite.graph.joints import width_of
from torch_miconv.rewrite.graph.lowering import links_of
from torch_miconv.rewrite.graph.matcher import Match
from torch_miconv.rewrite.graph.stretch import APART, Stretch
from torch_miconv.support import torch_state

_STRETCHES = weakref.WeakValueDictionary[str, "OpaqueStretch"]()  # each lives as long as its compiled graph


def set_apart(graph: fx.Graph, matches: list[Match]) -> None:
    """Before lowering: keep out of stretches what wants a gradient, and what Inductor does better."""
    for node in graph.nodes:
        node.meta[APART] = not _is_plain(node)
    for match in matches:
        fits = (_operands_fit(node, *link) for node, link in zip(match.nodes, match.chain, strict=True))
        match.nodes[-1].meta[APART] = any(node.meta[APART] for node in match.nodes) or not all(fits)


def _hinted(sizes: Sizes) -> Sizes:
    """Comparing symbols would add guards."""
    return tuple(map(torch_state.hint, sizes))


def _is_plain(node: fx.Node) -> bool:
    results = torch_state.tensors_in(node.meta.get("example_value"))
    sources = [each.meta.get("example_value") for each in node.all_input_nodes]
    if not results or any(isinstance(each, torch.SymInt | torch.SymFloat) for each in sources):
        return False
    return not any(each.requires_grad for each in results) and all(
        operators.is_ordinary(each) and has_kernels(each) and 0 not in _hinted(each.shape)
        for each in (*results, *torch_state.tensors_in(sources))
    )


def _operands_fit(node: Any, name: str, values: dict[str, Any]) -> bool:
    """Whether a sum or a product is likely to be one that the kernels take."""
    if not OPS[name].operand or not isinstance(values[OPS[name].operand or ""], fx.Node):
        return True
    y: Any = example_of(node)
    operands = [each for each in map(example_of, node.all_input_nodes) if each is not None]
    images = [each for each in operands if set(_hinted(each.shape)[2 - y.dim() :]) - {1}]
    alike = all((_hinted(each.shape), each.dtype) == (_hinted(y.shape), y.dtype) for each in images)
    return alike and not values.get("divides") and (name == "Add" or len(images) < 2)


class _Promise(NamedTuple):
    """One of the operator's results."""

    shape: Sizes
    channels_last: bool
    dtype: torch.dtype
    device: torch.device
    order: Sizes | None  # of stock's axes, slowest first, if that is another

    @staticmethod
    def of(node: Any) -> "_Promise":
        if node.target is buffer_of:
            part = _Promise.of(node.args[0])
            return part._replace(shape=(part.shape[0], node.args[1][2], *part.shape[2:]), order=None)
        is_staged = node.target is operator.getitem and node.args[0].target is run_stage
        y: Any = example_of(node.args[0] if is_staged else node)
        if is_staged and node.args[1]:
            return _Promise((y.shape[0], 2, y.shape[1]), False, accumulator_dtype(y.dtype), y.device, None)
        sizes, strides, last = _hinted(y.shape), _hinted(y.stride()), 3 <= y.dim() <= 5
        order = tuple(sorted(range(y.dim()), key=lambda axis: (strides[axis], sizes[axis]), reverse=True))
        order = tuple(range(y.dim())) if is_dense(sizes, strides) else order
        is_stock = strides == dense_strides(sizes, last)
        return _Promise(tuple(y.shape), last, y.dtype, y.device, None if is_stock else order)

    def as_stock(self, y: Tensor) -> Tensor:
        if self.order is None:
            return y
        if self.order == tuple(range(y.dim())):
            return operators.as_channels_first(y)
        inverse = list(map(self.order.index, range(y.dim())))
        return y.permute(self.order).clone(memory_format=torch.contiguous_format).permute(inverse)


class OpaqueStretch(Stretch):
    def __init__(self, nodes: list[fx.Node], is_frozen: Callable[[], bool], scratch: list[Tensor]) -> None:
        images = set[fx.Node]()
        for node in nodes:
            chain: Any = node.args[1] if links_of(node) else ()
            if chain and not result_of(chain).get("use"):
                links = (link for link in chain if link[0] != RESULT)
                node.update_arg(1, (*links, (RESULT, {**result_of(chain), "use": int(Use.UNSEEN)})))
            residuals = [values.get("residual") for _, values in chain]
            fx.map_arg((node.args[:1], residuals), images.add)
        super().__init__(nodes, is_frozen, scratch)
        self._moves = [node in images and node.op != "placeholder" for node in self.given]
        self._promises = list(map(_Promise.of, self.results))
        # The operator gives a buffer in place of the parts that lie in it: by each one's index, the buffer's.
        self._spans = {
            self.results.index(part): (at, span)
            for at, buffer in enumerate(self.results)
            for part, span in (parts_in(buffer) if buffer.target is buffer_of else {}).items()
            if part in self.results
        }
        self._autocast: tuple[torch.dtype | None, ...] = ()
        names = (
            f"{number} {[tuple(each) for each in self._promises]} {self._spans}"
            for number in itertools.count()
        )
        self._name = next(name for name in names if name not in _STRETCHES)
        _STRETCHES[self._name] = self

    @staticmethod
    def may_share(parts: list[Any], cats: list[Any], stretch_of: Callable[[Any], int | None]) -> list[Any]:
        """The compiler does not know that a stretch writes into a buffer that it is given.

        So only the stretch that makes the buffer has parts in it that others read, and only one more writes.
        """
        ends = set(map(stretch_of, cats))
        if len(ends) > 1 or None in ends:
            return []
        dtype = _Promise.of(cats[0]).dtype
        parts = [
            part
            for part in parts
            if (its := _Promise.of(part)).dtype is dtype and its.shape[1] == width_of(part)
        ]
        earlier = [at for at in map(stretch_of, parts) if at is not None and at not in ends]
        return [part for part in parts if stretch_of(part) in {min(earlier), *ends}] if earlier else []

    def run(self, *given: Tensor) -> Sequence[Tensor]:
        """As it is traced."""
        if not operators.takes(*given):
            return super()._run_in_turn(given)[0]
        self._autocast = autocast_state()
        inputs = [
            operators.as_channels_last(x) if moves and operators.prefers_channels_last(x) else x
            for x, moves in zip(given, self._moves, strict=True)
        ]
        with torch.no_grad():
            made = iter(_STRETCH(self._name, inputs))
        results: list[Any] = [None if at in self._spans else next(made) for at in range(len(self.results))]
        for at, (buffer, (start, width, _)) in self._spans.items():
            results[at] = results[buffer][:, start : start + width]
        return list(map(_Promise.as_stock, self._promises, results))

    def fake(self, given: list[Tensor]) -> list[Tensor]:
        return [
            given[0].new_empty_strided(shape, dense_strides(shape, last), dtype=dtype, device=device)
            for at, (shape, last, dtype, device, _) in enumerate(self._promises)
            if at not in self._spans
        ]

    def real(self, given: list[Tensor]) -> Sequence[Tensor]:
        """Compiled code runs with autocast off."""
        if not self._autocast:
            return super().run(*given)
        cpu, cuda = self._autocast
        with (
            torch.autocast("cpu", cpu, cpu is not None, cache_enabled=False),
            torch.autocast("cuda", cuda, cuda is not None, cache_enabled=False),
        ):
            return super().run(*given)

    def _run_in_turn(self, given: Sequence[Tensor]) -> Outcome:
        """Inductor takes each result's memory for its own, and reuses it."""
        taken, results = {each.untyped_storage() for each in given}, []
        made = [
            y if y.dtype is promise.dtype else carrying.carried("to", y, promise.dtype)
            for y, promise in zip(super()._run_in_turn(given)[0], self._promises, strict=True)
        ]
        for at, (buffer, (start, width, _)) in self._spans.items():
            fill(viewed(made[buffer], made[buffer][:, start : start + width], any_size=True), made[at])
        for at, (y, promise) in enumerate(zip(made, self._promises, strict=True)):
            if at in self._spans:
                continue
            is_own = y.untyped_storage() not in taken and y.untyped_storage().nbytes() == y.nbytes
            if not (is_own and is_dense(y.shape, y.stride(), promise.channels_last)):
                y = copied(y, dense_strides(y.shape, promise.channels_last))
            taken.add(y.untyped_storage())
            results.append(unmarked(y))
        return results, [False] * len(results)


def _real(name: str, given: list[Tensor]) -> Sequence[Tensor]:
    return _STRETCHES[name].real(given)


def _fake(name: str, given: list[Tensor]) -> list[Tensor]:
    return _STRETCHES[name].fake(given)


_STRETCH = operators.define_direct("_stretch", "(str name, Tensor[] given) -> Tensor[]", _real, _fake)
