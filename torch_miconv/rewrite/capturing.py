"""A module's captures: when to make one, and which one serves a call."""

import contextvars
import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torch_miconv.conv.operators import is_ordinary
from torch_miconv.rewrite.capture import carriers
from torch_miconv.rewrite.capture.survey import Blocker, find_blocker, is_whole, too_much_else
from torch_miconv.rewrite.capture.tracer import Trace, trace
from torch_miconv.rewrite.capture.values import Uncapturable
from torch_miconv.rewrite.classes import stock_forward
from torch_miconv.rewrite.conversion import PLANS
from torch_miconv.rewrite.findings import Findings
from torch_miconv.rewrite.graph.plan import Plan
from torch_miconv.support import torch_state
from torch_miconv.support.torch_modules import GLOBAL_HOOKS

# A capture takes seconds. After this many for one kind of call, something changes too often.
CAPTURES_PER_KIND = 8
MISSES_PER_CAPTURE = 10_000
# Each value of a float argument needs a capture of its own.
FLOATS_PER_KIND = 2

Call = tuple[nn.Module, tuple[Any, ...], dict[str, Any], bool]  # the last: whether it is of its own forward
Outcome = tuple[Any, ...]  # as of a plan
State = dict[nn.Module, list[Any]]

_on_trial = contextvars.ContextVar(
    "miconv_on_trial", default=False
)  # a module above may yet be captured whole


@dataclasses.dataclass
class Kind:
    """The calls that have the same mode, and arguments of the same types."""

    carries: bool  # whether one of those is a tensor with metadata
    captures: list[tuple[Any, Findings]] = dataclasses.field(default_factory=list)
    # Of the calls that were captured.
    sizes: set[Hashable] = dataclasses.field(default_factory=set)
    floats: set[Hashable] = dataclasses.field(default_factory=set)
    attempts: int = 0
    misses: int = 0
    restless: int = 0  # how many captures changed what they depend on
    tried: bool = False  # whether a new size has run as written since
    traces: bool = False  # whether the tracer serves it
    refusal: str | None = None  # why no further capture is made


class Planner(Protocol):
    """A module's plans."""

    latest: Findings | None

    def make(self, module: nn.Module, result: Trace, eager: bool, /) -> tuple[Plan, Findings]: ...
    def run_traced(self, module: nn.Module, args: Any, kwargs: Any, own: bool, /) -> Outcome: ...


class Captures:
    def __init__(self) -> None:
        self.kinds: dict[Hashable, Kind] = {}
        self.wanted = False  # until there is a call that the tracer does not take whole
        self.sizes_vary = False  # as a module above has seen
        # By mode: what stopped the capture of a module above, in here.
        self.ruled_out: dict[Hashable, str] = {}
        # Why the latest call was not captured.
        self.blocker: Blocker | None = None
        self.reason: str | None = None

    def want(self) -> bool:
        """Hear that the tracer did not take a call whole. Returns whether that call has passed us by."""
        passed, self.wanted = not self.wanted, True
        for kind in list(self.kinds.values()):
            passed, kind.traces = passed or kind.traces, False
        return passed

    def run(self, plans: Planner, call: Call) -> Outcome:
        """() where the call is not captured."""
        module, args, kwargs, own = call
        self.reason = None
        if any(GLOBAL_HOOKS) or not torch_state.may_capture():
            return ()
        given = (*args, *kwargs.values())
        key = (own, _mode(module), *map(type, given), *kwargs)
        kind = self.kinds.get(key) or self.kinds.setdefault(key, Kind(any(map(carriers.is_carrier, given))))
        function = stock_forward(module, own)
        scope = {"function": function, "self": module, "args": args, "kwargs": kwargs}
        if kind.carries:
            scope.update(carriers.unwrapped(args, kwargs))
        for (holds, run), findings in kind.captures:
            if holds(scope):
                plans.latest = findings
                return (run(function, module, args, kwargs),)
        if kind.traces:
            return ()
        self.reason = kind.refusal or self.ruled_out.get(_mode(module)) or self._why_not_now(kind, scope)
        if self.reason:
            return ()
        if _on_trial.get():
            self.sizes_vary = True
            return ()
        is_new = kind.restless and not kind.tried and _sizes(args, kwargs) not in kind.sizes
        if is_new and not torch_state.may_be_checkpointed():
            return self._try_as_written(kind, module, lambda: _uncaptured(plans, call))
        if is_whole(trace(*call)):
            kind.traces = True
            return ()
        kind.floats.add(tuple(each for each in given if type(each) is float))
        restless = len(kind.floats) > FLOATS_PER_KIND
        self.reason = kind.refusal = (
            "is given a number that keeps changing" if restless else too_much_else(module)
        )
        if self.reason:
            return ()
        return self._capture(plans, call, kind, scope)

    def _why_not_now(self, kind: Kind, scope: dict[str, Any]) -> str | None:
        module = scope["self"]
        if not (self.blocker and self.blocker.remains_in(module)):
            self.blocker = None
            if not all(map(is_ordinary, torch_state.tensors_in((scope["args"], scope["kwargs"])))):
                return "is given a tensor that the fused kernels do not take"
            if torch_state.records_cuda_graph():
                return "was first called while a CUDA graph was recorded"
            if kind.attempts >= CAPTURES_PER_KIND:
                kind.misses += 1
                if kind.misses % MISSES_PER_CAPTURE or torch_state.may_be_checkpointed():
                    return f"has been captured {CAPTURES_PER_KIND} times, as what it reads keeps changing"
            self.blocker = find_blocker(module)
        return f"holds a module that {self.blocker.reason}" if self.blocker else None

    def _capture(self, plans: Planner, call: Call, kind: Kind, scope: dict[str, Any]) -> Outcome:
        from torch_miconv.rewrite.capture.dynamo import capture
        from torch_miconv.support.torch_dynamo import lock

        (module, args, kwargs, _), function = call, scope["function"]
        sizes, made, failure = _sizes(args, kwargs), list[Findings](), None

        def build(trace: Trace, steady: bool) -> Callable[..., Any]:
            plan: Any
            plan, findings = plans.make(module, trace, steady)
            made.append(findings)
            return lambda *inputs: plan(None, inputs, None)[0]

        with lock:  # another thread may have been here first
            entry = next((each for each in kind.captures if each[0].holds(scope)), None)
            if entry is None and not kind.refusal:
                kind.attempts += 1
                try:
                    entry = (
                        capture(scope, bool(kind.sizes - {sizes}) or self.sizes_vary, build, (args, kwargs)),
                        made[0],
                    )
                except Uncapturable as error:
                    failure = error.with_traceback(None)
                else:
                    kind.sizes.add(sizes)
                    # The oldest comes first, so that a checkpoint's recomputation meets the same one.
                    kind.captures = [*kind.captures[1 - CAPTURES_PER_KIND :], entry]
        if entry is None:
            if failure is None:
                return ()
            return self._fail(kind, module, failure, lambda: _uncaptured(plans, call))
        (holds, run), plans.latest = entry
        before = scope | {name: torch_state.map_tensors(_itself, scope[name]) for name in ("args", "kwargs")}
        state, result = _state(module), run(function, module, args, kwargs)
        if not holds(before) and not torch_state.may_be_checkpointed():
            kind.captures = [each for each in kind.captures if each is not entry]
            kind.restless += 1
            if kind.restless > 1:  # once may be a cache that it fills
                _give_up(kind, module, _changed(state))
        return (result,)

    def _try_as_written(self, kind: Kind, module: nn.Module, run: Callable[[], Outcome]) -> Outcome:
        """For a new size, once a call has filled a cache. If each size does, a capture would be wasted."""
        state, token = _state(module), _on_trial.set(True)
        self.reason = "may change its own settings with each size"
        try:
            outcome = run()
        finally:
            _on_trial.reset(token)
        kind.tried = True
        if changed := _changed(state):
            self.reason = _give_up(kind, module, changed)
        return outcome

    def _fail(
        self, kind: Kind, module: nn.Module, failure: Uncapturable, run: Callable[[], Outcome]
    ) -> Outcome:
        """A call that raises had bad input. A first call may fill a cache, in code that no other one runs."""
        state, self.reason = _state(module), str(failure)
        marks = _rule_out(failure.within, self.reason)
        try:
            outcome = run()
            if failure.lasts or kind.attempts > 1 or torch_state.may_be_checkpointed() or not _changed(state):
                kind.refusal, marks = str(failure), []
            return outcome
        finally:
            for ruled_out, mode in marks:
                ruled_out.pop(mode, None)


def _uncaptured(plans: Planner, call: Call) -> Outcome:
    module, args, kwargs, own = call
    return plans.run_traced(*call) or (stock_forward(module, own)(module, *args, **kwargs),)


def _mode(module: nn.Module) -> Hashable:
    return module.training, torch.is_grad_enabled()


def _rule_out(modules: Iterable[nn.Module], reason: str) -> list[tuple[dict[Hashable, str], Hashable]]:
    """Spare them an attempt that would end in the same way. Returns the tables and keys that say so."""
    marks = [(vars(each)[PLANS].captures.ruled_out, _mode(each)) for each in modules if PLANS in vars(each)]
    for ruled_out, mode in marks:
        ruled_out[mode] = reason
    return marks


def _give_up(kind: Kind, module: nn.Module, changed: set[nn.Module]) -> str:
    kind.refusal = "changes its own settings from call to call"
    _rule_out(_holders(module, changed), kind.refusal)
    return kind.refusal


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _state(root: nn.Module) -> State:
    return {module: list(vars(module).values()) for module in root.modules()}


def _changed(state: State) -> set[nn.Module]:
    return {
        module
        for module, values in state.items()
        if len(values) != len(vars(module)) or not all(map(operator.is_, values, vars(module).values()))
    }


def _holders(root: nn.Module, modules: set[nn.Module]) -> list[nn.Module]:
    """Those, and the modules between them and the root."""
    return [each for each in root.modules() if each is not root and not modules.isdisjoint(each.modules())]


def _sizes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """What a dynamic capture would leave open. Tensors in containers count only where there are no others."""
    values = [*args, *kwargs.values()]
    tensors = [each for each in values if isinstance(each, Tensor)] or torch_state.tensors_in(values)
    return *(each.shape for each in tensors), *(each for each in values if type(each) is int)
