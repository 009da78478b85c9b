"""`report`: what in a model ran on this package's kernels, what did not, and why."""

import collections
from collections.abc import Iterator

from torch import nn

from torch_miconv.problem.device import Device
from torch_miconv.rewrite.accounting import NORMS, Account, Advice, Reason
from torch_miconv.rewrite.conversion import is_converted, is_convolution, require_module
from torch_miconv.rewrite.findings import ChainRun
from torch_miconv.selection import calibration
from torch_miconv.selection.merging import merging_solver_of, trained_by_gram
from torch_miconv.selection.options import allowed_solvers, current_options
from torch_miconv.support.torch_modules import uncompiled

# With three lines at the top, and a heading and a last line for each list, a summary has at most 40.
MOST_PATTERNS = 13
MOST_REASONS = 10  # of two lines each
_HARMLESS = (Advice.NOTHING, Advice.PARTS)


def report(model: nn.Module, *, details: bool = True) -> str:
    """Describe the latest call of `model`, under `fuse` or the compile backend.

    A summary of at most 40 lines says what was fused, by pattern, and what was not, by reason. With
    `details`, a line follows for each chain, and for each convolution or norm that is in none.
    """
    require_module(model)
    account = Account(uncompiled(model))
    lines = [*_headline(account), *_patterns(account), *_reasons(account)]
    if details and (rows := list(_rows(account))):
        lines += ["", *rows]
    return "\n".join(map(_one_line, lines))


def _headline(account: Account) -> Iterator[str]:
    modules, taken = account.modules, account.taken
    convs = [is_converted(each) or name in taken for name, each in modules.items() if is_convolution(each)]
    norms = [name in taken for name, each in modules.items() if isinstance(each, NORMS)]
    slots = collections.Counter(slot for chain in account.chains for slot, _ in chain.steps)
    yield (
        f"{sum(convs)} of {len(convs)} convolutions converted; fused: {sum(norms)} of {len(norms)} norms, "
        f"{slots['add']} adds, {slots['activation']} activations"
        + "; frozen"
        * any(each.freeze.active for each in account.plans.values())
    )
    if account.has_run:
        yield "This is what the latest call ran" + ", through the compile backend" * account.is_compiled + "."
    elif account.plans:
        yield "This is a forecast: the model has not been called."
    named = "torch" in allowed_solvers(current_options())
    notes = ["The `torch` solver is on: a convolution may run on PyTorch's kernels."] * named
    devices = {weight.device for each in modules.values() for weight in each.parameters(recurse=False)}
    notes += sorted({calibration.summary(Device.of(device)) for device in devices} - {""})
    weights = [weight for each in modules.values() for weight in each.parameters(recurse=False)]
    merged = collections.Counter(map(merging_solver_of, weights))
    notes += [
        f"`{name}` ran {count} layers, merged with neighbours." for name, count in merged.items() if name
    ]
    if count := sum(weight in trained_by_gram for weight in weights):
        notes.append(f"`gram_norm` has trained {count} layers without storing their bare outputs.")
    if notes:
        yield " ".join(notes)


def _pattern(chain: ChainRun) -> str | None:
    words = [word for _, word in chain.steps]
    return None if words == ["conv"] else " + ".join(words)


def _patterns(account: Account) -> Iterator[str]:
    counts = collections.Counter(filter(None, map(_pattern, account.chains))).most_common()
    if counts:
        yield "Fused:"
    for pattern, count in counts[:MOST_PATTERNS]:
        yield f"{count:6}  {pattern}"
    if rest := counts[MOST_PATTERNS:]:
        yield f"{sum(count for _, count in rest):6}  in {len(rest)} other patterns"


def _reasons(account: Account) -> Iterator[str]:
    groups: dict[Reason, list[str]] = collections.defaultdict(list)
    for name, reason in account.reasons.items():
        groups[reason].append(name)
    for name, reason in account.as_written.items():
        if reason not in account.reasons.values():
            groups[reason._replace(advice=Advice.PARTS)].append(name)
    for chain in account.chains:
        if chain.obstacle:
            groups[Reason(f"a chain ends, as {chain.obstacle}", Advice.NOTHING)].append(chain.places[0])
        elif not _pattern(chain):
            groups[Reason("a convolution has nothing to fuse with", Advice.NOTHING)].append(chain.places[0])
    ranked = sorted(groups.items(), key=lambda item: (item[0].advice in _HARMLESS, -len(item[1])))
    if ranked:
        yield "Not fused:"
    for (text, advice), names in ranked[:MOST_REASONS]:
        yield f"{len(names):6}  {text} ({_shown(account, names[0])}{', ...' * (len(names) > 1)})"
        yield f"{'':6}  {advice}"
    if rest := ranked[MOST_REASONS:]:
        yield f"{sum(len(names) for _, names in rest):6}  for {len(rest)} other reasons"


def _rows(account: Account) -> Iterator[str]:
    texts: dict[str, list[str]] = {name: [] for name in account.modules}
    for chain in account.chains:
        text = f"fused: {pattern}" if (pattern := _pattern(chain)) else "converted"
        texts[chain.places[0]].append(f"{text}; no further, as {chain.obstacle}" if chain.obstacle else text)
    for name, reason in account.as_written.items():
        texts[name].append(f"ran as written: {reason.text}")
    for name, reason in account.reasons.items():
        state = "converted; not fused" if is_converted(account.modules[name]) else "stock"
        texts[name].append(f"{state}: {reason.text}")
    rows = [(_shown(account, name), text) for name in texts for text in texts[name]]
    width = max((len(name) for name, _ in rows), default=0)
    return (f"{name:{width}}  {text}" for name, text in rows)


def _shown(account: Account, name: str) -> str:
    return _one_line(name or type(account.modules[name]).__name__)


def _one_line(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
