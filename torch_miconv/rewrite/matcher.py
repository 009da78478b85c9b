"""Finding the chains [conv] [norm] [add] [activation] [add] in a graph.

A chain runs where its last step stood. So each of its values may have no other user, and nothing between its
steps may change what it reads or see what it changes.
"""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from torch_miconv.rewrite.known import is_operation
from torch_miconv.rewrite.steps import Activation, Add, Conv, Norm, Skip, Step, describe
from torch_miconv.torch_state import has_storage

_PURE_BUILTINS = (
    getattr, operator.getitem, operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv,
    operator.neg,
)  # fmt: skip


@dataclasses.dataclass
class Match:
    nodes: list[fx.Node] = dataclasses.field(default_factory=list)
    conv: Conv | None = None
    norm: Norm | None = None
    add: Add | None = None
    activation: Activation | None = None
    add_after: bool = False  # the activation
    residual: Any = None
    residual_first: bool = False  # among the add's operands
    ranks: tuple[int, ...] | None = None  # of the inputs that the norm accepts
    obstacle: str | None = None  # what kept the next step out


def find_chains(graph: fx.Graph) -> list[Match]:
    """Every convolution and batch norm, each in one chain. The graph is simplified on the way."""
    matcher = _Matcher(graph)
    matches = []
    for node, step in matcher.steps.items():
        if isinstance(step, Conv | Norm) and node not in matcher.taken:
            matches.append(match := Match())
            matcher.take(match, node)
            matcher.extend(match, Norm, Activation)
    # Where two chains meet at an add, the later one takes it, so that neither is delayed.
    for match in sorted(matches, key=lambda match: match.nodes[-1], reverse=True):
        matcher.extend(match, Add, Activation)
    return matches


def keyed(matches: list[Match]) -> dict[Hashable, Match]:
    """Under keys that another trace of the same call would repeat."""
    counts: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
    places = (id(match.nodes[0].meta["module"]) for match in matches)
    return {(place, next(counts[place])): match for place, match in zip(places, matches, strict=True)}


class _Matcher:
    def __init__(self, graph: fx.Graph) -> None:
        self.steps: dict[fx.Node, Step] = {}
        self.taken: set[fx.Node] = set()
        for node in list(graph.nodes):
            step = describe(node)
            if isinstance(step, Skip):
                node.replace_all_uses_with(step.input)
                graph.erase_node(node)
            elif step:
                self.steps[node] = step
                # Later users of its input see its result, but `+=` leaves a number as it was.
                if getattr(step, "in_place", False) and node.target is not operator.iadd:
                    for user in [user for user in step.input.users if user > node]:
                        user.replace_input_with(step.input, node)

    def take(self, match: Match, node: fx.Node) -> None:
        step = self.steps[node]
        if isinstance(step, Add):
            match.residual_first = step.other is match.nodes[-1]
            match.residual = step.input if match.residual_first else step.other
            match.add_after = match.activation is not None
        if isinstance(step, Norm):
            match.ranks = step.ranks
        setattr(match, type(step).__name__.lower(), step)
        match.nodes.append(node)
        self.taken.add(node)

    def extend(self, match: Match, *kinds: type) -> None:
        """Take a step of each kind in turn, where one follows and the chain has none yet."""
        for kind in kinds:
            if getattr(match, kind.__name__.lower()):
                continue
            for user in match.nodes[-1].users:
                if isinstance(self.steps.get(user), kind) and user not in self.taken:
                    match.obstacle = self._obstacle(match, user)
                    if not match.obstacle:
                        self.take(match, user)
                    break

    def _obstacle(self, match: Match, node: fx.Node) -> str | None:
        value, step = match.nodes[-1], self.steps[node]
        operands = (step.input, step.other) if isinstance(step, Add) else (step.input,)
        if len(value.users) > 1 or value not in operands or _flat(node).count(value) > 1:
            return "its result has a second user"
        if isinstance(step, Add) and step.in_place and step.other is value and not self._private(step.input):
            return "it is added in place to a tensor that is in use elsewhere"
        between = value.next
        while between is not node:
            if self._may_mutate(between) or (match.norm and self._sees_statistics(between, match.norm)):
                return "an operation before its next step may change or read its tensors"
            between = between.next
        return None

    def _private(self, node: fx.Node) -> bool:
        """Whether this is a new tensor that only one node has ever seen."""
        while len(node.users) <= 1:
            step = self.steps.get(node)
            if not (isinstance(step, Activation | Add) and step.in_place):
                return step is not None or node.target is operator.mul
            node = step.input
        return False

    def _may_mutate(self, node: fx.Node) -> bool:
        if step := self.steps.get(node):
            return isinstance(step, Activation | Add) and step.in_place and not self._private(step.input)
        return may_mutate(node)

    def _sees_statistics(self, node: fx.Node, norm: Norm) -> bool:
        """Whether it reads the norm's buffers, perhaps through a view or under another name."""
        buffers = [each for each in (norm.running_mean, norm.running_var, norm.batches) if each is not None]
        memories = set(map(_memory, self._origins(buffers)))
        seen = map(_memory, self._origins(node.all_input_nodes))
        return isinstance(self.steps.get(node), Norm) or (norm.training and not memories.isdisjoint(seen))

    def _origins(self, nodes: list[fx.Node]) -> set[fx.Node]:
        """The nodes whose memory these may share."""
        found, pending = set(nodes), list(nodes)
        while pending:
            if not isinstance(self.steps.get(node := pending.pop()), Conv | Norm):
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


def _flat(node: fx.Node) -> list[fx.Node]:
    inputs: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), inputs.append)
    return inputs


def _is_counter(node: Any) -> bool:
    """In Dynamo's graphs a batch norm's counter is incremented between the convolution and the norm."""
    example = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return isinstance(example, Tensor) and not example.is_floating_point()
