"""In training, chains that follow one another and give one result run on a tape; see chain/tape.py."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from torch_miconv.chain.autograd import run_stage
from torch_miconv.chain.staging import TRAINING, result_of
from torch_miconv.chain.tape import ChainTape, Stages
from torch_miconv.rewrite.graph.effects import counts_batch, may_mutate
from torch_miconv.rewrite.graph.lowering import has_fixed_settings, links_of

# A tape's gradients arrive together, and DDP cannot send any of them before.
_MOST_CHAINS = 16
_DIFFERENTIATED_BY_PYTORCH = {"Linear", "Upsample"}  # how their filters come from the weights


def add_tapes(graph: fx.Graph, function_of: Callable[[fx.Graph], Stages]) -> None:
    """For a lowered graph with its forks, which nothing will trace."""
    for run in list(_runs(graph)):
        while run:
            count = _longest(run)
            if count > 1:
                _replace([each for chain in run[:count] for each in (chain, *_items(chain))], function_of)
            del run[:count]


def _items(chain: fx.Node) -> list[fx.Node]:
    return list(chain.users) if chain.target is run_stage else []


def _is_member(node: Any) -> bool:
    """A bare last layer is not: some losses ask for its gradient alone, to weigh their terms."""
    links = links_of(node).keys()
    if not node.users:  # its weights would get zeros, and not None
        return False
    if not links or not links.isdisjoint(_DIFFERENTIATED_BY_PYTORCH) or not has_fixed_settings(node):
        return False
    return bool(result_of(node.args[1]).get("use")) or not links <= {"Conv", "Bias"}


def _runs(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """A tape runs where its last chain stood, past any node that changes nothing and needs nothing of it."""
    run, inside, updates = list[fx.Node](), set[fx.Node](), False
    for node in graph.nodes:
        if _is_member(node):
            run.append(node)
            inside.update((node, *_items(node)))
            updates |= TRAINING in links_of(node)
        elif node in inside or node.op == "placeholder" or counts_batch(node):
            pass
        elif updates or may_mutate(node) or not inside.isdisjoint(node.all_input_nodes):
            yield run
            run, inside, updates = [], set(), False


def _longest(run: list[fx.Node]) -> int:
    """How many of the first chains have only the last one's result in common with the rest of the graph.

    All that a tape has saved stays until its backward is over. So it ends where the tensors' size changes.
    """
    count, inside, inner, strided = 1, set[fx.Node](), list[fx.Node](), False
    for at, chain in enumerate(run[:_MOST_CHAINS]):
        inside.update((chain, *_items(chain)))
        stride = links_of(chain).get("Conv", {}).get("stride", 1)
        strided |= max(stride) > 1 if isinstance(stride, tuple | list) else stride > 1
        branches = [item for item in _items(chain) if item.args[1] == 2]
        inner += branches if chain.args[0] in inner else ()  # that of a given tensor may leave
        if all(node.users.keys() <= inside for node in inner):
            count = at + 1
            if strided and at:
                break
        inner += [item for item in _items(chain) if item not in branches] or [chain]
    return count


def _replace(nodes: list[fx.Node], function_of: Callable[[fx.Graph], Stages]) -> None:
    graph, part, inside = nodes[0].graph, fx.Graph(), set(nodes)
    given = list({source: None for node in nodes for source in node.all_input_nodes if source not in inside})
    results = [node for node in nodes if not node.users.keys() <= inside]
    copies = {node: part.placeholder(f"given_{at}") for at, node in enumerate(given)}
    for node in nodes:
        copies[node] = part.node_copy(node, copies.__getitem__)
    part.output([copies[node] for node in results])
    with graph.inserting_after(max(node for node in nodes if links_of(node))):
        arguments: Any = (function_of(part), *given)
        call = graph.call_function(ChainTape().run, arguments)
    for index, node in enumerate(results):
        with graph.inserting_after(call):
            node.replace_all_uses_with(
                graph.call_function(operator.getitem, (call, index)), lambda user: user not in inside
            )
    for node in reversed(nodes):
        graph.erase_node(node)
