"""In training, the later readers of a chain's input read it through that chain.

Their gradients then meet the chain's own in one of its kernels, and not in an addition of autograd's.
"""

from typing import Any

from torch import fx

from torch_miconv.chain import carrying
from torch_miconv.chain.joining import concatenated, concatenated_in
from torch_miconv.chain.staging import TRAINING
from torch_miconv.rewrite.graph.effects import inputs_of, may_mutate
from torch_miconv.rewrite.graph.lowering import further_result, links_of

_JOINING = {"Conv", "GroupNorm", TRAINING}  # the ops whose kernels can


def add_forks(graph: fx.Graph) -> None:
    """For a lowered graph."""
    for node in list(graph.nodes):
        if not _JOINING.isdisjoint(links_of(node)) and (readers := _later_readers(node)):
            x: Any = node.args[0]
            branch = further_result(node, 2)
            node.args = (*node.args, True)
            for reader in readers:
                reader.replace_input_with(x, branch)


def _later_readers(node: fx.Node) -> list[fx.Node]:
    """Only those that need the chain's result. A backward pass from another would free what it saved."""
    x: Any = node.args[0]
    if not isinstance(x, fx.Node) or inputs_of(node).count(x) > 1:
        return []
    aliases = [user for user in x.users if user.target is carrying.contiguous and user > node]
    ours, branch, each = set[fx.Node](), {node}, node
    end = max(user for source in (x, *aliases) for user in source.users)
    while each is not end:
        each = each.next
        if not links_of(each) and may_mutate(each):
            break
        if not branch.isdisjoint(each.all_input_nodes):
            branch.add(each)
            if links_of(each) or each.target in (concatenated, concatenated_in):
                ours.add(each)
    return [user for user in x.users if user in ours or (user in aliases and user.users.keys() <= ours)]
