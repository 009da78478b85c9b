"""Weights that a graph computes from the model's tensors alone, as weight norm does. Frozen, once will do."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, fx

from torch_miconv.chain.folding import folded_filter
from torch_miconv.chain.ops.upsample import transposed_settings
from torch_miconv.chain.staging import TRAINING
from torch_miconv.conv.checks import autocast_state
from torch_miconv.rewrite.graph.effects import between, example_of, may_mutate
from torch_miconv.rewrite.graph.freezing import stamp_of
from torch_miconv.rewrite.graph.lowering import links_of
from torch_miconv.support.torch_modules import weight_norm

# By name: the calls that give the same result each time.
_DETERMINED = frozenset((
    "_weight_norm", "folded_filter", "add", "sub", "mul", "div", "truediv", "neg", "pow", "sqrt", "rsqrt",
    "abs", "exp", "square", "clamp", "reciprocal", "norm", "linalg_vector_norm", "normalize", "sum", "mean",
    "var", "std", "var_mean", "std_mean", "matmul", "mv", "dot", "vdot", "view", "view_as", "reshape",
    "reshape_as", "flatten", "unsqueeze", "expand", "repeat", "permute", "transpose", "t", "flip", "pad",
    "contiguous", "to", "float", "getitem", "getattr", "size", "regrouped",
))  # fmt: skip


class Derived:
    """A weight that the graph also returns, as weight norm's hook stores it, is itself watched for edits."""

    def __init__(self, nodes: list[fx.Node], sources: list[fx.Node], is_frozen: Callable[[], bool]) -> None:
        self._is_shown = len(_readers(nodes[-1])) < len(nodes[-1].users)
        self._calls: list[Any] = [(node, node.op, node.target, node.args, node.kwargs) for node in nodes]
        self._sources, self._is_frozen = sources, is_frozen
        self.release()

    def release(self) -> None:
        self._state: tuple[list[Hashable], Any] = ([], None)

    def run(self, *given: Tensor) -> Any:
        (known, kept), autocast = self._state, autocast_state()
        stamps: list[Hashable] = [stamp_of(each, autocast) for each in given] if self._is_frozen() else [None]
        if not all(stamps):
            return self._compute(given)

        def with_own(weight: Tensor | None) -> list[Hashable]:
            return [*stamps, stamp_of(weight, autocast)] if self._is_shown and weight is not None else stamps

        if with_own(kept) != known:  # on copies, as an op may lower the flags that the stamps have raised
            kept = self._compute(tuple(each.detach().clone() for each in given))
            known = with_own(kept)
            self._state = (known, kept) if all(known) else ([], None)
        return kept

    def _compute(self, given: tuple[Tensor, ...]) -> Any:
        values: dict[fx.Node, Any] = dict(zip(self._sources, given, strict=True))
        for node, op, target, *arguments in self._calls:
            args, kwargs = fx.map_arg(arguments, values.__getitem__)
            call: Any = target if op == "call_function" else getattr(args[0], str(target))
            values[node] = call(*args[op != "call_function" :], **kwargs)
        return values[node]


def weights_of(node: fx.Node) -> list[Any]:
    """The nodes of a lowered chain's filters: its own, and any that an upsampling has folded."""
    return [
        values[name] for values in links_of(node).values() for name in ("weight", "folded") if name in values
    ]


def _readers(weight: fx.Node) -> list[fx.Node]:
    """Its users, less the graph's output if it is the new tensor that a weight norm gives."""
    return [user for user in weight.users if user.op != "output" or weight.target is not weight_norm]


def _origins(weight: fx.Node) -> tuple[list[fx.Node], list[fx.Node]] | None:
    """The calls that make it and the stored tensors that they start from, if that is all there is to it."""
    calls, sources, pending = set[fx.Node](), dict[fx.Node, None](), [weight]
    while pending:
        if (node := pending.pop()).op == "placeholder":
            if not getattr(node.meta.get("stored"), "is_cpu", False):
                return None
            sources[node] = None
        elif getattr(node.target, "__name__", node.target) not in _DETERMINED:
            return None
        elif node not in calls:
            calls.add(node)
            pending += node.all_input_nodes
    if not calls or not sources:
        return None
    # Up to its last reader, as it may be a view of something that is edited later.
    span = (min(calls), *between(min(calls), max(_readers(weight))))
    if any(TRAINING in links if (links := links_of(each)) else may_mutate(each) for each in span):
        return None
    return sorted(calls), list(sources)


def _fold(node: fx.Node) -> None:
    """Have the graph make the filter of a convolution that takes in an upsampling."""
    links = links_of(node)
    if "Upsample" not in links or (weight := example_of(links["Conv"]["weight"])) is None:
        return
    if settings := transposed_settings(links["Upsample"]["factors"], links["Conv"], tuple(weight.shape[2:])):
        with node.graph.inserting_before(node):
            given = (links["Conv"]["weight"], settings["stride"], links["Conv"]["groups"])
            (folded := node.graph.call_function(folded_filter, given)).meta["pure"] = True
        chain: Any = node.args[1]
        node.update_arg(1, (("Upsample", links["Upsample"] | {"folded": folded}), *chain[1:]))


def add_derived(graph: fx.Graph, is_frozen: Callable[[], bool]) -> list[Derived]:
    """For a lowered graph, as `add_stretches`."""
    made = []
    for node in list(graph.nodes):
        _fold(node)
    for weight in dict.fromkeys(each for node in graph.nodes for each in weights_of(node)):
        is_ours = isinstance(weight, fx.Node) and all(map(links_of, _readers(weight)))  # so nothing edits it
        if is_ours and (origins := _origins(weight)):
            calls, sources = origins
            made.append(derived := Derived(calls, sources, is_frozen))
            weight.op, weight.target, weight.args, weight.kwargs = (
                "call_function",
                derived.run,
                tuple(sources),
                {},
            )
            weight.meta.update(pure=True, stored=sources[0].meta["stored"])
            for call in reversed(calls[:-1]):
                if not call.users:
                    graph.erase_node(call)
    return made
