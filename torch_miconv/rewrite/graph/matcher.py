"""Finding chains in a graph, whether `fuse` traced it or Dynamo did. Each chain that is found is one stage.

A chain runs where its last op stood. So each of its values may have no other user, and nothing between its
ops may change what it reads or see what it changes.
"""

import dataclasses
import operator
from typing import Any

from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

from torch_miconv.chain.op import Found, Link
from torch_miconv.chain.ops import OPS, READERS
from torch_miconv.chain.ops.batch_norm import RUNNING
from torch_miconv.chain.staging import stages
from torch_miconv.rewrite.capture.known import is_operation
from torch_miconv.rewrite.capture.resuming import returned
from torch_miconv.support.torch_state import has_storage

DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_PURE_BUILTINS = (
    getattr, operator.getitem, operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv,
    operator.neg,
)  # fmt: skip


@dataclasses.dataclass
class Match:
    input: fx.Node
    nodes: list[fx.Node]
    chain: list[Link]
    obstacle: str | None = None  # what kept the next op out

    def values(self, slot: str) -> Any:
        """Those of its op in that slot, or None."""
        return next((values for name, values in self.chain if OPS[name].slot == slot), None)


def find_chains(graph: fx.Graph) -> list[Match]:
    """Every convolution and norm, each in one chain. The graph is simplified on the way."""
    matcher, matches = _Matcher(graph), []
    for node, found in matcher.found.items():
        if OPS[found.link[0]].opens and node not in matcher.taken:
            matches.append(Match(found.input, [node], [found.link]))
            matcher.extend(matches[-1], adds=False)
    # Where two chains meet at an add, the later one takes it, so that neither is delayed.
    for match in sorted(matches, key=lambda match: match.nodes[-1], reverse=True):
        matcher.extend(match, adds=True)
    return matches


def _idle_input(input: Any, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Any:
    return input if training is False or p == 0 else None


def _read(node: fx.Node) -> Found | None:
    reader = READERS.get(node.target) if node.op in ("call_function", "call_method") else None
    try:
        found = reader(*node.args, **node.kwargs) if reader else None
    except TypeError:  # another overload, such as one with `out=` or `alpha=`
        return None
    return found if found and isinstance(found.input, fx.Node) else None


class _Matcher:
    def __init__(self, graph: fx.Graph) -> None:
        self.found: dict[fx.Node, Found] = {}
        self.taken: set[fx.Node] = set()
        for node in list(graph.nodes):
            itself = (
                _idle_input(*node.args, **node.kwargs)
                if node.target in DROPOUTS
                else node.target is returned and node.args[0]
            )
            if isinstance(itself, fx.Node):
                node.replace_all_uses_with(itself)
                graph.erase_node(node)
            elif found := _read(node):
                self.found[node] = found
                # Later users of its input see its result, but `+=` leaves a number as it was.
                if found.in_place and node.target is not operator.iadd:
                    for user in [user for user in found.input.users if user > node]:
                        user.replace_input_with(found.input, node)

    def extend(self, match: Match, adds: bool) -> None:
        """Take the ops that follow, as far as they share a stage."""
        while user := next((each for each in match.nodes[-1].users if self._joins(match, each, adds)), None):
            if obstacle := self._obstacle(match, user):
                match.obstacle = obstacle
                return
            input, (name, values), _ = self.found[user]
            if values.get("residual") is match.nodes[-1]:
                values = values | {"residual": input, "residual_first": True}
            match.chain.append((name, values))
            match.nodes.append(user)
            match.obstacle = None
            self.taken.add(user)

    def _joins(self, match: Match, node: fx.Node, adds: bool) -> bool:
        if node not in self.found or node in self.taken:
            return False
        op = OPS[self.found[node].link[0]]
        wanted = not op.opens if adds else op.slot != "add"
        return wanted and len(stages([*(OPS[name] for name, _ in match.chain), op])) == 1

    def _obstacle(self, match: Match, node: fx.Node) -> str | None:
        value, (input, (_, values), in_place) = match.nodes[-1], self.found[node]
        if (
            len(value.users) > 1
            or value not in (input, values.get("residual"))
            or inputs_of(node).count(value) > 1
        ):
            return "its result has a second user"
        if in_place and input is not value and not self._private(input):
            return "it is added in place to a tensor that is in use elsewhere"
        between, norm = value.next, match.values("norm")
        while between is not node:
            if self._may_mutate(between) or (norm and self._sees_statistics(between, norm)):
                return "an operation before its next step may change or read its tensors"
            between = between.next
        return None

    def _op(self, node: fx.Node) -> Any:
        return OPS[self.found[node].link[0]] if node in self.found else None

    def _private(self, node: fx.Node) -> bool:
        """Whether this is a new tensor that only one node has ever seen."""
        while len(node.users) <= 1:
            found = self.found.get(node)
            if not (found and found.in_place):
                return found is not None or node.target is operator.mul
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


def may_mutate(node: fx.Node) -> bool:
    """Whether the node may change a tensor, or PyTorch's state. What is not known may."""
    if node.op in ("placeholder", "get_attr") or node.target in _PURE_BUILTINS:
        return False
    if node.target in ("add_", operator.iadd) and _is_counter(node.args[0]):
        return False
    if node.op != "call_method" and not is_operation(node.target):
        return True
    if "out" in node.kwargs or str(getattr(node.target, "__name__", node.target)).endswith("_"):
        return True
    code = getattr(node.target, "__code__", None)
    flags = (*node.args, *node.kwargs.values()) if code and "inplace" in code.co_varnames else ()
    return any(flag is True for flag in flags)


def inputs_of(node: fx.Node) -> list[fx.Node]:
    """With repeats."""
    inputs: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), inputs.append)
    return inputs


def _is_counter(node: Any) -> bool:
    """In Dynamo's graphs a batch norm's counter is incremented between the convolution and the norm."""
    example = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return isinstance(example, Tensor) and not example.is_floating_point()
