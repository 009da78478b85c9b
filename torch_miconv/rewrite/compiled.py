"""The findings of the backend's graphs.

Dynamo shares a graph among like modules, so only a call tells which module it ran for: by one of its tensors.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from torch_miconv.chain.op import Flow
from torch_miconv.chain.ops.add import Add
from torch_miconv.problem.layout import is_dense
from torch_miconv.rewrite.findings import ChainRun, Findings
from torch_miconv.rewrite.graph.matcher import Match
from torch_miconv.support import torch_state

# Under a parameter or buffer: its path from the module, and the findings of the latest graph that it led.
_RAN: Any = WeakIdKeyDictionary()


def findings_in(model: nn.Module) -> Iterator[tuple[str, Findings]]:
    """Each with the name of the module that it is about. That may lie outside, and then the paths are cut."""
    for name, tensor in _tensors(model):
        if ran := _RAN.get(tensor):
            path, findings = ran
            if f".{name}".endswith(f".{path}"):
                yield name.removesuffix(path).removesuffix("."), findings
            elif path.endswith(f".{name}"):
                yield "", findings.within(path.removesuffix(f".{name}"))


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


class Observer:
    """Gathers the findings of one graph, for each outermost module that the compiled code could reach."""

    def __init__(self, reached: list[nn.Module], callers: Callable[[fx.Node], Iterator[int]]) -> None:
        inner = {id(each) for root in reached for each in root.modules() if each is not root}
        self._callers = callers
        self._roots = [
            ({id(each): path for path, each in root.named_modules()}, weakref.ref(root), Findings())
            for root in {id(each): each for each in reached if id(each) not in inner}.values()
        ]

    def __call__(self, graph: fx.Graph, matches: list[Match]) -> None:
        for paths, _, findings in self._roots:
            findings.inlined += {
                paths[each] for node in graph.nodes for each in self._callers(node) if each in paths
            }
        for match in matches:
            callers = [next(self._callers(node), 0) for node in match.nodes]
            for paths, _, findings in self._roots:
                if not paths.keys().isdisjoint(callers) or not any(callers):
                    findings.chains.append(
                        fused := ChainRun.of(match, [paths.get(each, "") for each in callers])
                    )
                    for at, step in enumerate(fused.steps):
                        if step[0] == "add" and not _add_fits(match, at):
                            fused.fall_back(step)
                    break

    def watching(self, run: Callable[..., Any]) -> Callable[..., Any]:
        leads: list[tuple[int, tuple[str, Findings]]] = []  # the index of an input, and what it stands for
        pending = [(root, findings) for _, root, findings in self._roots if findings.chains]

        @functools.wraps(run)
        def watched(*inputs: Any) -> Any:
            while pending:  # the first call is for the modules that were compiled
                root, findings = pending.pop()
                names = {id(tensor): name for name, tensor in _tensors(root() or nn.Module())}
                found = [
                    (at, (names[id(each)], findings)) for at, each in enumerate(inputs) if id(each) in names
                ]
                leads.extend(found[:1])
            for index, ran in leads:
                _RAN[inputs[index]] = ran
            return run(*inputs)

        return watched


def _add_fits(match: Match, at: int) -> bool:
    """What the op at that place in the chain will say at each call, asked of Dynamo's examples."""
    x = (match.nodes[at - 1] if at else match.input).meta.get("example_value")
    if not isinstance(x, Tensor):
        return True
    sizes, strides = (tuple(map(torch_state.hint, each)) for each in (x.shape, x.stride()))
    examples: Any = fx.map_arg(match.chain[at][1], lambda node: node.meta.get("example_value"))
    return Add.join(examples, Flow(x, tuple(x.shape), not is_dense(sizes, strides, False))) is not None
