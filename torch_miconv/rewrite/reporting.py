"""What in a model runs on this package's kernels, what does not, and why."""

import itertools

from torch import fx, nn

from torch_miconv.chain.ops import OPS, module_reader
from torch_miconv.fusion import FusedConv
from torch_miconv.rewrite.capture.survey import is_norm, trace_with_tensors
from torch_miconv.rewrite.capture.values import NotYet
from torch_miconv.rewrite.classes import own_forward
from torch_miconv.rewrite.conversion import (
    EXCLUDED,
    PLANS,
    is_converted,
    is_convolution,
    obstacle,
    require_module,
)
from torch_miconv.rewrite.graph.matcher import Match, find_chains, keyed


def report(model: nn.Module) -> str:
    """Describe what a call of `model` would run now: a line for each chain, and for each layer in none."""
    require_module(model)
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    matches: list[Match] = []
    unfused: dict[nn.Module, str] = {}
    _survey(model, "", names, matches, unfused, set())

    rows = [(match.nodes[0].meta["module"], _describe(match)) for match in matches]
    in_chains = {node.meta["module"] for match in matches for node in match.nodes}
    for block in (module for module in names if type(module).forward is FusedConv.forward):
        conv = block.conv if is_converted(block.conv) or not obstacle(block.conv) else None
        parts = [part for part in (conv, block.norm) if part is not None and module_reader(part)]
        rows += [(part, "fused: FusedConv") for part in parts]
        in_chains.update(parts)
    for module, why in unfused.items():
        if module not in in_chains and (is_convolution(module) or is_norm(module)):
            rows.append((module, _describe_layer(module, why)))
    order = {module: index for index, module in enumerate(names)}
    rows = sorted((row for row in rows if row[0] in order), key=lambda row: order[row[0]])
    width = max((len(names[module]) for module, _ in rows), default=0)

    convs, norms = [list(filter(kind, names)) for kind in (is_convolution, is_norm)]
    summary = (
        f"{sum(is_converted(conv) or conv in in_chains for conv in convs)} of {len(convs)} convolutions "
        f"converted; fused: {len(in_chains.intersection(norms))} of {len(norms)} batch norms, "
        f"{sum(bool(m.values('add')) for m in matches)} adds, "
        f"{sum(bool(m.values('activation')) for m in matches)} activations"
    )
    if any(vars(module)[PLANS].freeze.active for module in names if PLANS in vars(module)):
        summary += "; frozen"
    return "\n".join([summary, *(f"{names[module]:{width}}  {text}" for module, text in rows)])


def _survey(
    module: nn.Module,
    why: str,
    names: dict[nn.Module, str],
    matches: list[Match],
    unfused: dict[nn.Module, str],
    inlined: set[nn.Module],
) -> None:
    """Collect the chains of the outermost plans, and for every module the reason that it may be in none."""
    if module not in inlined and PLANS in vars(module):
        result = trace_with_tensors(module)
        if "forward" in vars(module) and not own_forward(module):
            why = f"the forward of {names[module]} was replaced"
        elif result.graph is not None:
            found = keyed(find_chains(result.graph))
            for key in found.keys() & vars(module)[PLANS].apart:
                _cut_before_add(found[key])
            # A forward may call the children of a Sequential itself, which then never runs its own plan.
            matches += [m for m in found.values() if m.nodes[0].meta["module"] not in inlined]
            inlined.update(result.inlined)
            unfused.update({child: f"it {reason}" for child, reason in result.called.items()})
            why = f"{names[module]} does not call it in this mode"
        elif isinstance(result.refusal, NotYet):
            why = f"{names[module]} {result.refusal}, and is traced when it is called"
        else:
            why = f"{names[module]} {result.refusal}"
    elif module not in inlined and any(is_convolution(c) or is_norm(c) for c in _direct_layers(module)):
        refusal = None if isinstance(module, fx.GraphModule) else trace_with_tensors(module).refusal
        why = f"{names[module]} {refusal}; torch.compile(backend='miconv') may fuse it" if refusal else ""
    unfused.setdefault(module, why)
    for child in module.children():
        _survey(child, why, names, matches, unfused, inlined)


def _cut_before_add(match: Match) -> None:
    if match.values("add"):
        match.chain = list(itertools.takewhile(lambda link: link[0] != "Add", match.chain))
        match.obstacle = "its add broadcast, or changed the dtype or the strides"


def _direct_layers(module: nn.Module) -> list[nn.Module]:
    """The children that its forward calls itself, those in a ModuleList or the like included."""
    if type(module).forward is nn.Module.forward:
        return []
    layers = list(module.children())
    for layer in layers:
        if type(layer).forward is nn.Module.forward:
            layers += layer.children()
    return layers


def _describe(match: Match) -> str:
    words = [OPS[name].word.format(**values) for name, values in match.chain]
    text = "converted" if words == ["conv"] else "fused: " + " + ".join(words)
    return f"{text}; no further, as {match.obstacle}" if match.obstacle else text


def _describe_layer(module: nn.Module, why: str) -> str:
    if EXCLUDED in vars(module):
        return "stock: excluded"
    if is_converted(module):
        return f"converted; not fused: {why}" if why else "converted"
    if is_convolution(module):
        return f"stock: {obstacle(module) or 'convert has not seen it'}"
    if isinstance(module, nn.SyncBatchNorm):
        return "stock: its statistics are shared between processes"
    return f"stock: {why or 'fuse has not seen it'}"
