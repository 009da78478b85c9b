"""Finding chains in a graph, whether `fuse` traced it or Dynamo did.

A graph need not know its shapes, so a chain takes every pointwise op that follows, and each call cuts it into
stages. A chain runs where its last op stood. So each of its values may have no other user, and nothing
between its ops may change what it reads or see what it changes.
"""

import dataclasses
import operator
from typing import Any

from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from torch_miconv.chain.moved import Use
from torch_miconv.chain.op import Found, Link
from torch_miconv.chain.ops import OPS, READERS
from torch_miconv.chain.ops.batch_norm import RUNNING
from torch_miconv.chain.ops.upsample import transposed_settings
from torch_miconv.chain.staging import TRAINING, stages
from torch_miconv.rewrite.graph.effects import between, counts_batch, example_of, inputs_of, may_mutate
from torch_miconv.rewrite.graph.idioms import simplify
from torch_miconv.rewrite.graph.privacy import Privacy, is_carrier
from torch_miconv.support.torch_state import has_storage

_AUGMENTED = (operator.iadd, operator.imul, operator.itruediv)


@dataclasses.dataclass(eq=False)
class Match:
    input: fx.Node
    nodes: list[fx.Node]
    chain: list[Link]
    obstacle: str | None = None  # what kept the next op out
    measurer: "Match | None" = None  # the chain that gives the input, and takes its moments for a group norm

    def values(self, slot: str) -> Any:
        """Those of its first op in that slot, or None."""
        return next((values for name, values in self.chain if OPS[name].slot == slot), None)


def find_chains(graph: fx.Graph, passes: bool = True) -> list[Match]:
    """Every convolution and norm, each in one chain. The graph is simplified on the way.

    With `passes`, pointwise ops that lie among these make chains too, and keep the region channels-last.
    """
    simplify(graph)
    matcher, matches = _Matcher(graph), []
    for node, found in matcher.found.items():
        if OPS[found.link[0]].opens and node not in matcher.taken:
            matches.append(matcher.open(node))
            matcher.extend(matches[-1], binary=False)
    # Where two chains meet at an add, the later one takes it, so that neither is delayed.
    for match in sorted(matches, key=lambda match: match.nodes[-1], reverse=True):
        matcher.extend(match, binary=True)
    if passes:
        matches += matcher.passes(graph, matches)
    return matcher.linked(sorted(matches, key=lambda match: match.nodes[0]))


def privacy_of(graph: fx.Graph, matches: list[Match], carries: bool = True) -> Privacy:
    readings: dict[fx.Node, dict[fx.Node, Use]] = {}
    for match in matches:
        for node, (name, values) in zip(match.nodes, match.chain, strict=True):
            op, others = OPS[name], list[fx.Node]()
            free = {each: Use.UNSEEN for each in (values.get(op.operand or ""),) if isinstance(each, fx.Node)}
            if node is match.nodes[0]:
                free[match.input] = Use.CONVOLVED if op.slot in ("input", "conv") else Use.UNSEEN
            fx.map_arg([value for key, value in values.items() if key != op.operand], others.append)
            readings[node] = {each: use for each, use in free.items() if each not in others}
    return Privacy(graph, readings, {match.nodes[-1] for match in matches}, carries)


def _read(node: fx.Node) -> Found | None:
    reader = READERS.get(node.target) if node.op in ("call_function", "call_method") else None
    try:
        found = reader(*node.args, **node.kwargs) if reader and not counts_batch(node) else None
    except TypeError:  # another overload, such as one with `out=` or `alpha=`
        return None
    return found if found and isinstance(found.input, fx.Node) else None


def _from_operand(found: Found) -> Link:
    """A sum's or a product's link, as seen from its second operand."""
    name, values = found.link
    return name, values | {OPS[name].operand or "": found.input, f"{OPS[name].operand}_first": True}


def _folds(before: Link, conv: Link) -> bool:
    """Whether a convolution may take in the op before it."""
    if conv[0] != "Conv" or conv[1]["output_padding"] is not None:
        return False
    if before[0] != "Upsample" or (weight := example_of(conv[1]["weight"])) is None:
        return True
    return transposed_settings(before[1]["factors"], conv[1], tuple(weight.shape[2:])) is not None


class _Matcher:
    def __init__(self, graph: fx.Graph) -> None:
        self.found: dict[fx.Node, Found] = {}
        self.taken: set[fx.Node] = set()
        for node in graph.nodes:
            if found := _read(node):
                self.found[node] = found
                # Later users of its input see its result, but `+=` leaves a number as it was.
                if found.in_place and node.target not in _AUGMENTED:
                    for user in [user for user in found.input.users if user > node]:
                        user.replace_input_with(found.input, node)

    def open(self, node: fx.Node) -> Match:
        input, link, _ = self.found[node]
        self.taken.add(node)
        before = self.found[input] if getattr(self._op(input), "slot", None) == "input" else None
        alone = inputs_of(node).count(input) == len(input.users) == 1
        if before and alone and _folds(before.link, link) and self._undisturbed(input, node):
            return Match(before.input, [input, node], [before.link, link])
        return Match(input, [node], [link])

    def extend(self, match: Match, binary: bool) -> None:
        """Take the ops that follow. Only once it is `binary` does that include sums and products."""
        while user := next(
            (each for each in match.nodes[-1].users if self._joins(match, each, binary)), None
        ):
            if obstacle := self._obstacle(match, user):
                match.obstacle = obstacle
                return
            found = self.found[user]
            match.chain.append(found.link if found.input is match.nodes[-1] else _from_operand(found))
            match.nodes.append(user)
            match.obstacle = None
            self.taken.add(user)

    def passes(self, graph: fx.Graph, matches: list[Match]) -> list[Match]:
        """The chains that open with a pointwise op, on a value that nothing foreign sees."""
        made, results = [], {match.nodes[-1] for match in matches}
        for node, found in self.found.items():
            op, operands = OPS[found.link[0]], node.all_input_nodes
            if node in self.taken or op.slot == "input" or (found.in_place and not self._ends(node, results)):
                continue
            if any(each in results or is_carrier(each) for each in operands):
                made.append(match := Match(found.input, [node], [found.link]))
                self.taken.add(node)
                self.extend(match, binary=True)
                results.add(match.nodes[-1])
        # Only what follows from a convolution or a norm counts, so that no pass vouches for another.
        while True:
            hidden, kept = privacy_of(graph, matches + made).hidden, []
            for match in made:
                found = self.found[match.nodes[0]]
                operand = found.link[1].get(OPS[found.link[0]].operand or "")
                if match.input not in hidden and isinstance(operand, fx.Node) and not found.in_place:
                    match.input, match.chain[0] = operand, _from_operand(found)
                kept += [match] * (match.input in hidden)
            if len(kept) == len(made):
                return made
            made = kept

    def _ends(self, node: fx.Node, results: set[fx.Node]) -> bool:
        """Whether an in-place op is the last to touch a chain's result, of which there is no view."""
        input = self.found[node].input
        return input in results and all(user <= node and user in self.found for user in input.users)

    def linked(self, matches: list[Match]) -> list[Match]:
        """A group norm or a Snake goes on from the chain before. Failing that, a norm gets its moments."""
        ends: dict[fx.Node, Match] = {match.nodes[-1]: match for match in matches}
        for match in list(matches):
            before, name = ends.get(match.input), match.chain[0][0]
            if before is None or name not in ("GroupNorm", "Snake") or TRAINING in dict(before.chain):
                continue
            if not self._undisturbed(match.input, match.nodes[0]):
                continue
            if inputs_of(match.nodes[0]).count(match.input) == len(
                match.input.users
            ) == 1 and not before.values("norm"):
                before.nodes, before.chain = before.nodes + match.nodes, before.chain + match.chain
                before.obstacle, ends[match.nodes[-1]] = match.obstacle, before
                matches.remove(match)
            elif name == "GroupNorm":
                match.measurer = before
        return matches

    def _undisturbed(self, first: fx.Node, last: fx.Node) -> bool:
        return not any(map(self._may_mutate, between(first, last)))

    def _joins(self, match: Match, node: fx.Node, binary: bool) -> bool:
        if node not in self.found or node in self.taken:
            return False
        op = OPS[self.found[node].link[0]]
        if op.opens:
            return op.slot == "norm" and len(stages([*(OPS[name] for name, _ in match.chain), op])) == 1
        return op.slot != "input" and (binary or not op.operand)

    def _obstacle(self, match: Match, node: fx.Node) -> str | None:
        value, (input, (name, values), in_place) = match.nodes[-1], self.found[node]
        if (
            len(value.users) > 1
            or value not in (input, values.get(OPS[name].operand or ""))
            or inputs_of(node).count(value) > 1
        ):
            return "its result has a second user"
        if in_place and input is not value and not self._private(input):
            return "it is added in place to a tensor that is in use elsewhere"
        norm = match.values("norm")
        for each in between(value, node):
            if self._may_mutate(each) or (norm and self._sees_statistics(each, norm)):
                return "an operation before its next step may change or read its tensors"
        return None

    def _op(self, node: fx.Node) -> Any:
        return OPS[self.found[node].link[0]] if node in self.found else None

    def _private(self, node: fx.Node) -> bool:
        """Whether this is a new tensor that only one node has ever seen."""
        while len(node.users) <= 1:
            found = self.found.get(node)
            if not (found and found.in_place):
                return found is not None
            node = found.input
        return False

    def _may_mutate(self, node: fx.Node) -> bool:
        found = self.found.get(node)
        return found.in_place and not self._private(found.input) if found else may_mutate(node)

    def _sees_statistics(self, node: fx.Node, norm: dict[str, Any]) -> bool:
        """Whether it is a norm, or reads the buffers that this one updates, perhaps through a view."""
        memories = set(map(_memory, self._origins(list(filter(None, map(norm.get, RUNNING))))))
        seen = map(_memory, self._origins(node.all_input_nodes))
        return getattr(self._op(node), "slot", None) == "norm" or not memories.isdisjoint(seen)

    def _origins(self, nodes: list[fx.Node]) -> set[fx.Node]:
        """The nodes whose memory these may share."""
        found, pending = set(nodes), list(nodes)
        while pending:
            if not getattr(self._op(node := pending.pop()), "opens", False):
                pending += (new := set(node.all_input_nodes) - found)
                found |= new
        return found


def _memory(node: fx.Node) -> object:
    value = node.meta.get("stored", node.meta.get("example_value"))
    return (
        StorageWeakRef(value.untyped_storage()) if isinstance(value, Tensor) and has_storage(value) else node
    )
