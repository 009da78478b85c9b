"""Accounting for each of a model's convolutions and norms: the chain that took it, or why none did."""

import enum
from typing import NamedTuple

from torch import nn

from torch_miconv.chain.ops import module_reader
from torch_miconv.fusion import FusedConv
from torch_miconv.rewrite import compiled
from torch_miconv.rewrite.capture.survey import trace_with_tensors
from torch_miconv.rewrite.classes import own_forward
from torch_miconv.rewrite.conversion import EXCLUDED, PLANS, is_converted, is_convolution, obstacle
from torch_miconv.rewrite.findings import ChainRun, Findings
from torch_miconv.rewrite.graph.matcher import find_chains
from torch_miconv.support.torch_modules import BatchNormBase, InstanceNormBase, is_wrapped

NORMS = (BatchNormBase, InstanceNormBase, nn.GroupNorm)


class Advice(enum.StrEnum):
    NOTHING = "Nothing to do."
    CALL = "Call the model as you mean to use it, and ask again."
    FUSE = "Call fuse on the model."
    INCLUDE = "Call fuse again without that name in `exclude`."
    UNHOOK = "Remove the hook when it is not needed."
    MOVE = "Move the layers into a child module with no such code, or try torch.compile(backend='miconv')."
    STEADY = "Hold such a value in a tensor."
    PLAIN = "Pass plain tensors, on the CPU or a GPU."
    WARM = "Call the model once before recording."
    PARTS = "Nothing to do: its children are fused one by one."
    RESTORE = "Put the extra code in a module around it."


# By the words of a refusal.
_ADVICE = {
    "a hook": Advice.UNHOOK,
    "is excluded": Advice.INCLUDE,
    "is not converted": Advice.FUSE,
    "keeps changing": Advice.STEADY,
    "kernels do not take": Advice.PLAIN,
    "CUDA graph": Advice.WARM,
    **dict.fromkeys(("repeatedly", "for its size", "has over", "between processes"), Advice.PARTS),
}


class Reason(NamedTuple):
    text: str
    advice: Advice


class Account:
    """Names are those of `named_modules`. A model that has not run is traced, for a forecast."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.plans = {name: vars(each)[PLANS] for name, each in self.modules.items() if PLANS in vars(each)}
        self.chains: list[ChainRun] = []
        self.taken: set[str] = set()  # by those
        self.reasons: dict[str, Reason] = {}  # why each other layer is in none
        self.as_written: dict[str, Reason] = {}  # the forwards that ran so
        self._inlined: set[str] = set()
        self._called: dict[str, str] = {}

        graphs = list(compiled.findings_in(model))
        self.is_compiled = bool(graphs)
        self.has_run = bool(graphs) or any(each.latest for each in self.plans.values())
        for name, findings in graphs:
            self._enter(name, findings)
        unseen = Reason("no compiled graph has run it", Advice.CALL)
        self._visit("", unseen if graphs else Reason("fuse has not seen it", Advice.FUSE))
        order = {name: index for index, name in enumerate(self.modules)}
        self.chains.sort(key=lambda chain: order[chain.places[0]])

    def _enter(self, base: str, findings: Findings) -> None:
        """A forward may call the children of a Sequential itself, so two plans may have the same chain."""
        earlier = set(self.taken)
        for chain in findings.chains:
            places = [name for path in chain.places if (name := _joined(base, path)) in self.modules]
            if places and places[0] not in earlier:
                self.chains.append(ChainRun(places, chain.steps, chain.obstacle))
                self.taken.update(places)
        self._inlined.update(_joined(base, path) for path in findings.inlined)
        self._called.update({_joined(base, path): why for path, why in findings.called.items()})

    def _visit(self, name: str, reason: Reason) -> None:
        """`reason` is that of the nearest module above which has one."""
        module = self.modules[name]
        if name in self.plans and (name not in self._inlined or self.is_compiled):
            reason = self._consult(name, reason)
        if type(module).forward is FusedConv.forward:
            self._enter_block(name, module)
        if name not in self.taken and (is_convolution(module) or isinstance(module, NORMS)):
            self.reasons[name] = self._own_reason(name, module) or reason
        for key, _ in module.named_children():
            if _joined(name, key) in self.modules:  # a module that is shared has its first name
                self._visit(_joined(name, key), reason)

    def _consult(self, name: str, above: Reason) -> Reason:
        module, plans = self.modules[name], self.plans[name]
        what = type(module).__name__
        if "forward" in vars(module) and not own_forward(module):
            return Reason(f"the forward of {what} was replaced", Advice.RESTORE)
        if (findings := plans.latest if self.has_run else _forecast(module)) is None:
            idle = above.advice is Advice.CALL
            return above if idle else Reason(f"the forward of {what} has not been called", Advice.CALL)
        self._enter(name, findings)
        if findings.refusal is None:
            return Reason(f"the latest call of {what} did not reach it", Advice.NOTHING)
        if not self.has_run:
            return Reason(f"{what} {findings.refusal}, so its first call decides", Advice.CALL)
        why = plans.captures.reason or findings.refusal
        self.as_written[name] = Reason(f"{what} {why}", _advice_for(why))
        return self.as_written[name]

    def _enter_block(self, name: str, block: nn.Module) -> None:
        parts = {_joined(name, key): part for key, part in block.named_children() if key in ("conv", "norm")}
        places = [
            place
            for place, part in parts.items()
            if module_reader(part) and (not is_convolution(part) or is_converted(part) or not obstacle(part))
        ]
        if (places := [each for each in places if each in self.modules]) and places[0] not in self.taken:
            self.chains.append(ChainRun(places, [("block", "FusedConv")], None))
            self.taken.update(places)

    def _own_reason(self, name: str, layer: nn.Module) -> Reason | None:
        if EXCLUDED in vars(layer):
            return Reason("excluded", Advice.INCLUDE)
        if is_convolution(layer) and not (is_converted(layer) or name in self._inlined or name in self.plans):
            if why := obstacle(layer):
                return Reason(why, Advice.RESTORE)
            if not self.is_compiled:
                return Reason("convert has not seen it", Advice.FUSE)
        if isinstance(layer, nn.SyncBatchNorm):
            return Reason("its statistics are shared between processes", Advice.NOTHING)
        if why := self._called.get(name):
            return Reason(f"it {why}", _advice_for(why) if self.has_run else Advice.CALL)
        if name in self._inlined:
            return Reason("no chain can take it", Advice.NOTHING)
        return Reason("it has a hook", Advice.UNHOOK) if self.plans and is_wrapped(layer) else None


def _advice_for(why: str) -> Advice:
    return next((advice for words, advice in _ADVICE.items() if words in why), Advice.MOVE)


def _forecast(module: nn.Module) -> Findings:
    findings, enter = Findings.of(module, result := trace_with_tensors(module))
    enter([] if result.graph is None else find_chains(result.graph))
    return findings


def _joined(base: str, path: str) -> str:
    return f"{base}.{path}" if base and path else base or path
