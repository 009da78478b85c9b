"""In inference, chains that follow one another run as one launch graph.

Between two large kernels Python runs from cold caches, and a small batch on a GPU waits for it throughout.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, fx

from torch_miconv.chain.ops import OPS
from torch_miconv.chain.staging import TRAINING
from torch_miconv.conv.checks import autocast_state
from torch_miconv.native.launch_graph import LaunchGraph, Outcome
from torch_miconv.rewrite.graph.freezing import snapshot_of, stamp_of
from torch_miconv.rewrite.graph.lowering import links_of, run_fused
from torch_miconv.selection import dispatch


class Stretch:
    """While `is_frozen()`, it runs on snapshots of its weights, and renews one that has been edited."""

    def __init__(self, chains: list[fx.Node], is_frozen: Callable[[], bool]) -> None:
        inside, edges = set(chains), [(source, node) for node in chains for source in node.all_input_nodes]
        self.given = [source for source in dict(edges) if source not in inside]
        self.results = [node for node in chains if not node.users.keys() <= inside]
        self._calls: list[Any] = [(node, node.args, node.all_input_nodes) for node in chains]
        self._last_reader = {source: node for source, node in edges if source not in self.results}
        self._weights = [
            index
            for index, node in enumerate(self.given)
            if getattr(node.meta.get("stored"), "is_cpu", False)
            and all(links_of(user)["Conv"]["weight"] is node for user in node.users.keys() & inside)
        ]
        self._is_frozen = is_frozen
        self.release()

    def release(self) -> None:
        self._state: tuple[list[Hashable], dict[int, Tensor], LaunchGraph] = ([], {}, LaunchGraph())

    def run(self, *given: Tensor) -> Sequence[Tensor]:
        (known, snapshots, graph), autocast = self._state, autocast_state()
        stamps = [stamp_of(given[index], autocast) for index in self._weights] if self._is_frozen() else []
        if stamps != known:
            snapshots = {
                index: snapshots[index] if stamp == old else snapshot_of(given[index])
                for index, stamp, old in itertools.zip_longest(self._weights, stamps, known)
                if stamp
            }
            self._state = (stamps, snapshots, graph := LaunchGraph())
        if snapshots:
            given = tuple(map(snapshots.get, range(len(given)), given))
        return graph((dispatch.ambient(), autocast), given, lambda: self._run_in_turn(given))[0]

    def _run_in_turn(self, given: Sequence[Tensor]) -> Outcome:
        values: dict[fx.Node, Any] = dict(zip(self.given, given, strict=True))
        for node, args, inputs in self._calls:
            values[node] = run_fused(*fx.map_arg(args, values.__getitem__))
            for each in inputs:
                if self._last_reader.get(each) is node:
                    del values[each]
        return [values[node] for node in self.results], None


def _is_static_inference(node: fx.Node) -> bool:
    """Whether it is a convolution's chain that changes nothing, and whose settings are constants."""
    links, nodes = links_of(node), list[fx.Node]()
    for op, values in links.items():
        fx.map_arg([values[name] for name in values if name not in OPS[op].tensors], nodes.append)
    return "Conv" in links and TRAINING not in links and not nodes


def add_stretches(graph: fx.Graph, is_frozen: Callable[[], bool]) -> list[Stretch]:
    """For a lowered graph that will run with no gradient wanted and nothing tracing it."""
    nodes, stretches = [node for node in graph.nodes if node.op != "placeholder"], []
    for chains in [list(run) for is_chain, run in itertools.groupby(nodes, _is_static_inference) if is_chain]:
        stretches.append(stretch := Stretch(chains, is_frozen))
        with graph.inserting_before(chains[-1].next):
            call = graph.call_function(stretch.run, tuple(stretch.given))
            for index, node in enumerate(stretch.results):
                node.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)))
        for node in reversed(chains):
            graph.erase_node(node)
    return stretches
