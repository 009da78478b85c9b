"""A module's captures: when to make one, and which one serves a call."""

import dataclasses
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from torch_miconv.rewrite.capture.survey import Blocker, find_blocker, too_much_else
from torch_miconv.rewrite.capture.tracer import Trace
from torch_miconv.rewrite.capture.values import Untraceable
from torch_miconv.rewrite.classes import stock_forward
from torch_miconv.rewrite.graph.plan import Plan
from torch_miconv.support import torch_state
from torch_miconv.support.torch_modules import GLOBAL_HOOKS

# A capture takes seconds. After this many for one kind of call, something changes too often.
CAPTURES_PER_KIND = 8
MISSES_PER_CAPTURE = 10_000

Call = tuple[nn.Module, tuple[Any, ...], dict[str, Any], bool]  # the last: whether it is of its own forward


@dataclasses.dataclass
class Kind:
    """The calls that have the same mode, and arguments of the same types."""

    recordings: list[Any] = dataclasses.field(default_factory=list)
    sizes: set[Hashable] = dataclasses.field(default_factory=set)  # of the calls that were captured
    attempts: int = 0
    misses: int = 0
    restless: int = 0  # how many captures changed what they depend on
    traces: bool = False  # whether the tracer serves it
    refusal: str | None = None  # why no further capture is made


class Captures:
    def __init__(self, make_plan: Callable[[nn.Module, Trace, bool], Plan]) -> None:
        self.kinds: dict[Hashable, Kind] = {}
        self.blocker: Blocker | None = None
        self._make_plan = make_plan

    def run(self, call: Call, traces: Callable[..., bool], otherwise: Callable[..., Any]) -> tuple[Any, ...]:
        """The outcome of a plan, which is () where the call is not captured. Both functions take the call."""
        module, args, kwargs, own = call
        if any(GLOBAL_HOOKS) or not torch_state.may_capture():
            return ()
        key = (own, module.training, torch.is_grad_enabled(), *map(type, (*args, *kwargs.values())), *kwargs)
        kind = self.kinds.get(key) or self.kinds.setdefault(key, Kind())
        function = stock_forward(module, own)
        scope = {"function": function, "self": module, "args": args, "kwargs": kwargs}
        for holds, run in kind.recordings:
            if holds(scope):
                return (run(function, module, args, kwargs),)
        if not self._is_due(kind, module):
            return ()
        if traces(*call):
            kind.traces = True
            return ()
        if reason := too_much_else(module):
            kind.refusal = reason
            return ()
        return self._capture(kind, scope, lambda: otherwise(*call))

    def _is_due(self, kind: Kind, module: nn.Module) -> bool:
        if kind.traces or kind.refusal or torch_state.records_cuda_graph():
            return False
        if kind.attempts >= CAPTURES_PER_KIND:
            kind.misses += 1
            if kind.misses % MISSES_PER_CAPTURE or torch_state.may_be_checkpointed():
                return False
        if not (self.blocker and self.blocker.remains_in(module)):
            self.blocker = find_blocker(module)
        return self.blocker is None

    def _capture(self, kind: Kind, scope: dict[str, Any], otherwise: Callable[[], Any]) -> tuple[Any, ...]:
        from torch_miconv.rewrite.capture.dynamo import capture
        from torch_miconv.support.torch_dynamo import lock

        function, module, args, kwargs = arguments = tuple(scope.values())
        sizes, failure = _sizes(args, kwargs), None

        def build(trace: Trace, steady: bool) -> Callable[..., Any]:
            plan: Any = self._make_plan(module, trace, steady and not torch.is_grad_enabled())
            return lambda *inputs: plan(None, inputs, None)[0]

        with lock:  # another thread may have been here first
            recording = next((each for each in kind.recordings if each.holds(scope)), None)
            if recording is None and not kind.refusal:
                kind.attempts += 1
                try:
                    recording = capture(arguments, bool(kind.sizes - {sizes}), build)
                except Untraceable as error:
                    failure = str(error)
                else:
                    kind.sizes.add(sizes)
                    # The oldest comes first, so that a checkpoint's recomputation meets the same one.
                    kind.recordings = [*kind.recordings[1 - CAPTURES_PER_KIND :], recording]
        if recording is None:
            return self._fail(
                kind, module, failure, lambda: otherwise() or (function(module, *args, **kwargs),)
            )
        before = scope | {
            "args": torch_state.map_tensors(_itself, args),
            "kwargs": torch_state.map_tensors(_itself, kwargs),
        }
        result = recording.run(*arguments)
        if not recording.holds(before) and not torch_state.may_be_checkpointed():
            kind.restless += 1
            if kind.restless > 1:  # once may be a cache that it fills
                kind.refusal = "changes its own settings from call to call"
        return (result,)

    def _fail(self, kind: Kind, module: nn.Module, failure: str | None, run: Callable[[], Any]) -> Any:
        """A call that raises had bad input. A first call may fill a cache, in code that no other one runs."""
        state = _state(module)
        outcome = run()
        after = _state(module)
        changed = len(state) != len(after) or not all(map(operator.is_, state, after))
        if failure and not (changed and kind.attempts == 1 and not torch_state.may_be_checkpointed()):
            kind.refusal = failure
        return outcome


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _state(module: nn.Module) -> list[Any]:
    return [value for each in module.modules() for value in vars(each).values()]


def _sizes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """What a dynamic capture would leave open. Tensors in containers count only where there are no others."""
    values = [*args, *kwargs.values()]
    tensors = [each for each in values if isinstance(each, Tensor)] or torch_state.tensors_in(values)
    return *(each.shape for each in tensors), *(each for each in values if type(each) is int)
