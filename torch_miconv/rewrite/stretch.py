"""In inference, chains that follow one another run as one native call once each has learnt its launch.

Between two large kernels Python runs from cold caches, and a small batch on a GPU waits for it throughout.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torch_miconv import torch_state
from torch_miconv.checks import autocast_state
from torch_miconv.merging import MergedLaunches, Step
from torch_miconv.problem import all_aligned
from torch_miconv.program import Launch, NativeLaunch
from torch_miconv.replay import repeats_a_tensor
from torch_miconv.rewrite.freezing import Snapshot, stamp_of
from torch_miconv.rewrite.guards import is_constant
from torch_miconv.rewrite.lowering import Block, run_fused
from torch_miconv.rewrite.shortcut import Shortcut
from torch_miconv.selection import dispatch
from torch_miconv.solvers.base import PackedLaunch

# A frozen model keeps this much scratch on the CPU, whose allocator would hand it back to the system to be
# cleared again for the next call.
_KEPT_SCRATCH_BYTES = 256 << 20

Linked = tuple[Block, list[str], list[int]]  # a chain, with the names and numbers of its tensors


class _Memory(NamedTuple):
    ambient: Hashable
    alike: Callable[..., bool]
    merged: MergedLaunches
    packed_weights: list[Tensor]
    idle_scratch: list[Tensor] | None  # one for each thread that has run it at the same time

    def run(self, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        _, _, merged, packed_weights, idle = self
        if idle is None:
            return merged((*packed_weights, *given))
        try:
            scratch = idle.pop()
        except IndexError:
            scratch = torch.empty(merged.scratch_bytes, dtype=torch.uint8, device="cpu")
        results = merged((*packed_weights, *given), scratch)
        idle.append(scratch)
        return results


def _can_merge(launches: Sequence[Launch | None], given: tuple[Tensor, ...]) -> bool:
    return (
        all(isinstance(launch, NativeLaunch | PackedLaunch) for launch in launches)
        and not repeats_a_tensor(given)
        and len({tensor.device for tensor in given}) == 1
        and all_aligned(given)
    )


class Stretch:
    """A link has the numbers of its inputs among the given tensors and then the chains' results."""

    def __init__(self, links: list[tuple[Shortcut, list[int]]], results: list[int]) -> None:
        self.links, self.results = links, results
        self.last_read = {number: index for index, (_, inputs) in enumerate(links) for number in inputs}
        self.memory: _Memory | None = None

    def run(self, ambient: Hashable, *given: Tensor) -> tuple[Tensor, ...]:
        memory, watched = self.memory, torch_state.profiling()  # the profiler shows each launch
        if (
            memory
            and not watched
            and memory.ambient == ambient
            and memory.alike(*given)
            and all_aligned(given)
        ):
            return memory.run(given)
        tensors: list[Any] = list(given)
        launches = []
        for index, (shortcut, numbers) in enumerate(self.links):
            y, launch = shortcut.run(ambient, tuple(map(tensors.__getitem__, numbers)))
            tensors.append(y)
            launches.append(launch)
            for number in numbers:
                if self.last_read[number] == index and number not in self.results:
                    tensors[number] = None
        if not watched and _can_merge(launches, given):
            self.memory = self._merge(ambient, given, launches)
        return tuple(map(tensors.__getitem__, self.results))

    def _merge(
        self, ambient: Hashable, given: tuple[Tensor, ...], launches: Sequence[Launch | None]
    ) -> _Memory:
        weights = [launch.weight for launch in launches if isinstance(launch, PackedLaunch)]
        steps, places, on_cpu = [], itertools.count(), given[0].is_cpu
        for (shortcut, numbers), launch in zip(self.links, launches, strict=True):
            inputs = [len(weights) + number for number in numbers]
            if isinstance(launch, PackedLaunch):
                launch, inputs[1] = launch.native, next(places)
            # Written over the residual that it has just read, a result costs the CPU no further cache lines.
            residual = inputs[-1] if on_cpu and shortcut.block.chain.add and inputs[-1] != inputs[0] else None
            steps.append(Step(launch, inputs, shortcut.scalars, residual))
        merged = MergedLaunches(len(weights) + len(given), steps, [len(weights) + n for n in self.results])
        keeps = weights and merged.scratch_bytes <= _KEPT_SCRATCH_BYTES
        return _Memory(ambient, torch_state.layout_check(given), merged, weights, [] if keeps else None)


class FrozenStretch:
    """A stretch on snapshots of its `weights`, which it renews when one of them has been edited."""

    def __init__(
        self, chains: list[Linked], results: list[int], weights: list[int], is_frozen: Callable[[], bool]
    ) -> None:
        self.chains, self.results, self.weights, self.is_frozen = chains, results, weights, is_frozen
        self.release()

    def release(self) -> None:
        self.state: tuple[object, dict[int, Snapshot], Stretch | None] = (None, {}, None)

    def run(self, ambient: Hashable, *given: Tensor) -> tuple[Tensor, ...]:
        stamps = [stamp_of(given[number]) for number in self.weights] if self.is_frozen() else []
        known, snapshots, stretch = self.state
        if stretch is None or stamps != known:
            snapshots = {
                number: old
                if (old := snapshots.get(number)) and old.stamp == stamp
                else Snapshot.of(given[number], stamp)
                for number, stamp in zip(self.weights, stamps, strict=False)
                if stamp
            }
            packed = {number: snapshot.packed for number, snapshot in snapshots.items()}
            links = [
                (Shortcut(block, names, packed.get(numbers[1])), numbers)
                for block, names, numbers in self.chains
            ]
            stretch = Stretch(links, self.results)
            self.state = (stamps, snapshots, stretch)
        tensors = list(given)
        for number, snapshot in snapshots.items():
            tensors[number] = snapshot.weight
        return stretch.run(ambient, *tensors)


MakeStretch = Callable[[list[Linked], list[int], list[int]], FrozenStretch]


def _ambient() -> Hashable:
    return dispatch.ambient(), autocast_state()


def _is_one_launch(node: Any) -> bool:
    if node.target is not run_fused:
        return False
    conv, chain = node.args[0][:2]
    return conv is not None and chain.norm != "training" and is_constant((*conv, *chain.scalars))


def add_stretches(graph: fx.Graph, make: MakeStretch) -> None:
    """For a lowered graph that will run with no gradient wanted and nothing tracing it."""
    nodes = [node for node in graph.nodes if node.op != "placeholder"]
    with graph.inserting_before(nodes[0]):
        ambient = graph.call_function(_ambient)
    for chains in [list(run) for is_chain, run in itertools.groupby(nodes, _is_one_launch) if is_chain]:
        _replace(graph, chains, ambient, make)


def _replace(graph: fx.Graph, chains: list[Any], ambient: fx.Node, make: MakeStretch) -> None:
    present = [{name: t for name, t in node.args[1]._asdict().items() if t is not None} for node in chains]
    given = list(dict.fromkeys(t for tensors in present for t in tensors.values() if t not in chains))
    numbers = {node: number for number, node in enumerate((*given, *chains))}
    links = [
        (node.args[0], list(tensors), [numbers[tensor] for tensor in tensors.values()])
        for node, tensors in zip(chains, present, strict=True)
    ]
    others = {t for tensors in present for name, t in tensors.items() if name != "weight"}
    weights = [
        numbers[t] for t in given if t not in others and getattr(t.meta.get("stored"), "is_cpu", False)
    ]
    results = [node for node in chains if not set(node.users) <= set(chains)]
    with graph.inserting_before(chains[-1].next):
        stretch = make(links, [numbers[node] for node in results], weights)
        call = graph.call_function(stretch.run, (ambient, *given))
        for index, node in enumerate(results):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)))
    for node in reversed(chains):
        graph.erase_node(node)
