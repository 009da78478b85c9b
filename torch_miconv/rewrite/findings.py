"""What a plan or a compiled graph does with a module's layers, for `report`.

Layers are known by their paths from that module, so findings keep no model alive and also fit its replicas.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping

from torch import nn

from torch_miconv.chain.ops import OPS
from torch_miconv.rewrite.capture.tracer import Trace
from torch_miconv.rewrite.graph.matcher import Match

# These all but always fit. With no `notice` of their own, like layers share one recorded launch.
_COMMON = ("Conv", "BatchNormInference", "BatchNormTraining", "Activation")


@dataclasses.dataclass
class ChainRun:
    """A chain."""

    places: list[str]  # the modules in which its ops stood
    steps: list[tuple[str, str]]  # each op's slot and word
    obstacle: str | None

    @classmethod
    def of(cls, match: Match, places: list[str]) -> "ChainRun":
        steps = [(OPS[name].slot, OPS[name].word.format(**values)) for name, values in match.chain]
        return cls(places, steps, match.obstacle)

    def fall_back(self, step: tuple[str, str]) -> None:
        """PyTorch ran that step. What follows it is not counted either, unless it opened the chain."""
        if any(each is step for each in self.steps):
            before = list(itertools.takewhile(lambda each: each is not step, self.steps))
            self.steps = before or self.steps[1:]
            self.obstacle = f"its {step[1]} has sizes, a dtype or strides that no kernel takes"


@dataclasses.dataclass
class Findings:
    chains: list[ChainRun] = dataclasses.field(default_factory=list)
    inlined: list[str] = dataclasses.field(default_factory=list)  # as in a trace
    called: Mapping[str, str] = dataclasses.field(default_factory=dict)
    refusal: str | None = None

    @classmethod
    def of(cls, root: nn.Module, trace: Trace) -> tuple["Findings", Callable[..., None]]:
        """Also a function to enter the chains with, before they are lowered: their calls may correct them."""
        paths = {module: path for path, module in root.named_modules()}
        findings = cls(
            inlined=[paths[module] for module in trace.inlined if module in paths],
            called={paths[module]: why for module, why in trace.called.items() if module in paths},
            refusal=None if trace.refusal is None else str(trace.refusal),
        )

        def enter(matches: list[Match], hears: bool = True) -> None:
            for match in matches:
                places = [paths.get(node.meta.get("module", root), "") for node in match.nodes]
                findings.chains.append(fused := ChainRun.of(match, places))
                for (name, values), step in zip(match.chain, fused.steps, strict=True):
                    if hears and name not in _COMMON:
                        values["notice"] = functools.partial(fused.fall_back, step)

        return findings, enter

    def within(self, child: str) -> "Findings":
        """The part that is about that child."""

        def inside(paths: list[str]) -> list[str]:
            return [path[len(child) + 1 :] for path in paths if f"{path}.".startswith(f"{child}.")]

        chains = (dataclasses.replace(each, places=inside(each.places)) for each in self.chains)
        return Findings([each for each in chains if each.places], inside(self.inlined))
