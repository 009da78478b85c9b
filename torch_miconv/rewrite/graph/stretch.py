"""In inference, chains that follow one another run as one launch graph, with the splits and joins among them.

Between two large kernels Python runs from cold caches, and a small batch on a GPU waits for it throughout.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, fx

from torch_miconv.chain import carrying
from torch_miconv.chain.autograd import run_stage
from torch_miconv.chain.gating import run_gate
from torch_miconv.chain.joining import buffer_of, concatenated, concatenated_in
from torch_miconv.chain.moved import mark, marks
from torch_miconv.chain.op import Link
from torch_miconv.chain.ops import OPS
from torch_miconv.chain.staging import TRAINING, result_of
from torch_miconv.chain.wishes import Wishes
from torch_miconv.conv.checks import autocast_state
from torch_miconv.native.launch_graph import LaunchGraph, Outcome, is_recording
from torch_miconv.rewrite.graph.buffers import share_buffers
from torch_miconv.rewrite.graph.derived import Derived, add_derived, weights_of
from torch_miconv.rewrite.graph.effects import may_mutate
from torch_miconv.rewrite.graph.freezing import snapshot_of, stamp_of
from torch_miconv.rewrite.graph.gates import add_gates
from torch_miconv.rewrite.graph.joints import RESAMPLERS, Joining, Joints
from torch_miconv.rewrite.graph.lowering import has_fixed_settings, links_of, run_fused
from torch_miconv.rewrite.graph.privacy import CASTS
from torch_miconv.selection import dispatch
from torch_miconv.selection.merging import MergingGraph

APART = "apart"  # in a node's meta: whether it must stay out of stretches


class Stretch:
    """While `is_frozen()`, it runs on snapshots of its weights, and renews one that has been edited."""

    def __init__(self, nodes: list[fx.Node], is_frozen: Callable[[], bool], scratch: list[Tensor]) -> None:
        self._joints = Joints(nodes)
        inside, edges = set(nodes), [(source, node) for node in nodes for source in node.all_input_nodes]
        self.given = [source for source in dict(edges) if source not in inside]
        self.results = [node for node in nodes if not node.users.keys() <= inside]
        self._calls: dict[fx.Node, Any] = {node: (node.target, node.args, node.kwargs) for node in nodes}
        self._ends: dict[fx.Node, list[fx.Node]] = {node: [] for node in nodes}  # whose last reader it is
        for source, node in dict(edges).items():
            self._ends[node] += [source] * (source not in self.results)
        self._readers = {node: _activations_of(node, inside) for node in nodes}
        self._weights = [
            index
            for index, node in enumerate(self.given)
            if getattr(node.meta.get("stored"), "is_cpu", False)
            and all(node in weights_of(user) for user in node.users.keys() & inside)
        ]
        self._is_frozen, self._scratch = is_frozen, scratch
        self.release()

    @staticmethod
    def may_share(parts: list[Any], cats: list[Any], stretch_of: Callable[[Any], int | None]) -> list[Any]:
        """Those parts of these `cat`s that may be written into a buffer that outlasts a stretch."""
        return parts

    def release(self) -> None:
        self._scratch.clear()
        self._state: tuple[list[Hashable], dict[int, Tensor], LaunchGraph] = (
            [],
            {},
            MergingGraph(resizes=True),
        )

    def run(self, *given: Tensor) -> Sequence[Tensor]:
        (known, snapshots, graph), autocast = self._state, autocast_state()
        stamps = [stamp_of(given[index], autocast) for index in self._weights] if self._is_frozen() else []
        if stamps != known:
            snapshots = {
                index: snapshots[index] if stamp == old else snapshot_of(given[index])
                for index, stamp, old in itertools.zip_longest(self._weights, stamps, known)
                if stamp
            }
            self._state = (stamps, snapshots, graph := MergingGraph(idle_scratch=self._scratch, resizes=True))
        if snapshots:
            given = tuple(map(snapshots.get, range(len(given)), given))
        results, moved = graph(
            (dispatch.ambient(), autocast, marks(given)), given, lambda: self._run_in_turn(given)
        )
        return list(map(mark, results, moved))

    def _run_in_turn(self, given: Sequence[Tensor]) -> Outcome:
        values: dict[fx.Node, Any] = dict(zip(self.given, given, strict=True))
        joining = Joining(self._joints, values, self._calls) if is_recording() else None
        for node in self.given if joining else ():
            joining.note(node)  # type: ignore[union-attr]
        for node, (target, *arguments) in self._calls.items():
            args: Any
            args, kwargs = fx.map_arg(arguments, values.__getitem__)
            if node in values:  # its input's chain gave it as a second result
                pass
            elif joining and node in self._joints.runs:
                values[node] = joining.join(node, args[0])
            elif joining and target is run_fused:
                wishes, readers = Wishes(joining.placer(node)), self._readers[node]
                if readers:
                    wishes.activation = fx.map_arg(self._calls[readers[0]][1][1][0], values.__getitem__)
                values[node] = run_fused(*args, wishes)
                if wishes.second is not None:
                    values |= dict.fromkeys(readers, wishes.second)
            elif joining and target is run_stage:
                values[node] = run_stage(*args, wishes=Wishes(joining.placer(node)))
            elif joining and node in self._joints.places:
                values[node] = target(*args, **kwargs, place=joining.placer(node))
            else:
                values[node] = target(*args, **kwargs)
            if joining:
                joining.note(node)
            for each in self._ends[node]:
                del values[each]
        results = [values[node] for node in self.results]
        return results, marks(results)


def _activations_of(node: fx.Node, inside: set[fx.Node]) -> list[fx.Node]:
    """Chains that only apply one and the same activation to this node's result."""
    found: list[tuple[fx.Node, Link]] = []
    for user in sorted(node.users) if node.target is run_fused else ():
        chain: Any = user.args[1] if user in inside and user.target is run_fused else ()
        alone = len(chain) == 2 and OPS[chain[0][0]].slot == "activation" and result_of(chain).get("use")
        if alone and inside.intersection(user.all_input_nodes) == {node} and user.args[0] is node:
            found.append((user, (chain[0][0], chain[0][1] | {"notice": None})))
    return [user for user, link in found if link == found[0][1]]


def _is_member(node: fx.Node, members: dict[fx.Node, None]) -> bool:
    """Whether a launch graph can replay it: it changes nothing, and its settings are constants."""
    if node.meta.get(APART):
        return False
    if links := links_of(node):
        return (
            TRAINING not in links
            and has_fixed_settings(node)
            and "folded" in links.get("Upsample", {"folded"})
        )
    if node.target in (run_gate, concatenated_in):
        return True
    if node.target is concatenated:
        return node.args[1] in (0, 1, 2)
    followers = (operator.getitem, carrying.sliced, carrying.contiguous, carrying.cloned, buffer_of)
    if node.target in RESAMPLERS:
        return node.args[0] in members and set(node.all_input_nodes) <= {
            node.args[0],
            node.kwargs.get("buffer"),
        }
    sources = node.all_input_nodes
    if node.target is carrying.carried and node.args[0] not in CASTS:  # a cast may return its input
        return len(sources) == 1 and sources[0] in members
    if node.target is operator.getitem and not (sources and sources[0].meta.get("several")):
        return False
    return len(sources) == 1 and (
        node.target is carrying.pixel_mean or (node.target in followers and sources[0] in members)
    )


def _runs(graph: fx.Graph) -> list[list[fx.Node]]:
    """A stretch runs where its last member stood, past any node that changes nothing and needs none of it."""
    for node in list(graph.nodes):  # the items of a call with several results stay with it
        items = [user for user in node.users if user.target is operator.getitem and type(user.args[1]) is int]
        if node.target in (carrying.sliced, run_stage) and items:
            node.meta["several"] = True
            for item in items:
                node.append(item)
    runs: list[dict[fx.Node, None]] = [{}]
    for node in graph.nodes:
        if _is_member(node, runs[-1]):
            runs[-1][node] = None
        elif may_mutate(node) or not runs[-1].keys().isdisjoint(node.all_input_nodes):
            runs.append({})
    return [list(run) for run in runs if any(map(links_of, run))]


def add_stretches(
    graph: fx.Graph, is_frozen: Callable[[], bool], kind: type[Stretch] = Stretch
) -> list[Stretch | Derived]:
    """For a lowered graph that will run with no gradient wanted and nothing tracing it."""
    made, scratch = list[Stretch | Derived](add_derived(graph, is_frozen)), list[Tensor]()
    add_gates(graph, lambda node: _is_member(node, {}))
    stretch_of = {node: index for index, nodes in enumerate(_runs(graph)) for node in nodes}.get

    def choose(cats: list[fx.Node], parts: list[fx.Node]) -> list[fx.Node]:
        """Within one stretch, joints.py does more."""
        found = set(map(stretch_of, (*cats, *parts)))
        return kind.may_share(parts, cats, stretch_of) if len(found) > 1 or None in found else []

    share_buffers(graph, choose)
    for nodes in _runs(graph):
        made.append(stretch := kind(nodes, is_frozen, scratch))
        with graph.inserting_before(nodes[-1].next):
            call = graph.call_function(stretch.run, tuple(stretch.given))
            for index, node in enumerate(stretch.results):
                node.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)))
        for node in reversed(nodes):
            graph.erase_node(node)
    return made
