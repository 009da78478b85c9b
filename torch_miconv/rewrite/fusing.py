"""`fuse`, and the class that runs a module's plans in place of its forward."""

import collections
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable
from copy import deepcopy
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_miconv.fusion import FusedConv
from torch_miconv.rewrite.capture.survey import holds_layers, is_whole, trace_with_tensors
from torch_miconv.rewrite.capture.tracer import Trace, trace
from torch_miconv.rewrite.capture.values import NotYet
from torch_miconv.rewrite.capturing import Captures
from torch_miconv.rewrite.classes import class_of, derived_class, own_forward, planned, set_class, unplanned
from torch_miconv.rewrite.conversion import EXCLUDED, PLANS, Model, convert, is_converted, revert_one
from torch_miconv.rewrite.findings import Findings
from torch_miconv.rewrite.graph.derived import Derived
from torch_miconv.rewrite.graph.plan import Plan, make_plan
from torch_miconv.rewrite.graph.stretch import Stretch, add_stretches
from torch_miconv.support import torch_state
from torch_miconv.support.notices import refuse_script
from torch_miconv.support.torch_modules import MOVING_AND_LOADING, BatchNormBase

KEPT_PLANS = 8
# With that many kept, something changes at every call, and tracing each time would cost more than it gains.
MISSES_PER_TRACE = 100


def fuse(model: Model, *, freeze: bool = False, exclude: Iterable[str] = ()) -> Model:
    """`convert` the model, and run each chain of convolution, batch norm, add and activation as one.

    Works in place and returns `model`. With `freeze`, calls on the CPU that need no gradient use weights that
    were packed once, and are packed again after an edit. `train()`, `load_state_dict` and `.to()` end that.
    """
    convert(model, exclude=exclude)
    for module in model.modules():
        if PLANS in vars(module):
            revert_one(module)
    _fuse(model, Freeze(freeze), set())
    return model


def _fuse(module: nn.Module, freeze: "Freeze", traced: set[nn.Module]) -> None:
    """Top down, because a module that traces vouches for all that it inlines."""
    if EXCLUDED in vars(module) or not holds_layers(module):
        return
    if not (is_converted(module) or isinstance(module, FusedConv | torch.jit.ScriptModule)):
        traces = module in traced
        if not traces:
            result = trace_with_tensors(module)
            traced.update(result.inlined)
            traces = result.graph is not None or isinstance(result.refusal, NotYet)
        if (traces or _may_be_captured(module)) and PLANS not in vars(module) and not _is_bare_norm(module):
            _with_plans(module, Plans(freeze, traces))
    for child in module.children():
        _fuse(child, freeze, traced)


def _plan_own_forward(module: nn.Module) -> None:
    """A forward that is set on the module itself takes the place of its class's, and so of ours."""
    function = own_forward(module)
    if function and not getattr(function, "runs_plans", False):
        vars(module)["forward"] = MethodType(planned(unplanned(function)), module)


def _may_be_captured(module: nn.Module) -> bool:
    """Of PyTorch's own modules that the tracer refuses, the others are wrappers such as DDP, or lists."""
    return isinstance(module, nn.Sequential | fx.GraphModule) or not str(
        type(module).forward.__module__
    ).startswith("torch.")


def _is_bare_norm(module: nn.Module) -> bool:
    return type(module).forward is BatchNormBase.forward


class Freeze:
    """Shared by the modules of one `fuse` call, so that any of them can end it for all."""

    def __init__(self, active: bool) -> None:
        self.active = active

    def __reduce__(self) -> tuple[Any, ...]:
        return Freeze, (self.active,)

    @functools.cached_property
    def members(self) -> "weakref.WeakSet[Plans]":
        return weakref.WeakSet()

    def end(self) -> None:
        if self.active:
            self.active = False
            for plans in list(self.members):
                plans.release()


class Plans:
    """A module's cache of plans. They are made when first needed, so a copy or a pickle holds none."""

    def __init__(self, freeze: Freeze, traces: bool = True) -> None:
        self.freeze = freeze
        self.traces = traces  # whether the tracer took it at first, and so is worth asking while compiling
        freeze.members.add(self)
        self.kept: dict[tuple[bool, ...], list[tuple[Plan, Findings]]] = collections.defaultdict(list)
        self.captures = Captures()
        self.stretches: weakref.WeakSet[Stretch | Derived] = weakref.WeakSet()
        self.misses = 0
        self.latest: Findings | None = None  # of what served the latest call

    def __reduce__(self) -> tuple[Any, ...]:
        return Plans, (self.freeze, self.traces)

    def release(self) -> None:
        """Free the packed weights and the scratch memory. A plan that is still in use takes them anew."""
        for stretch in list(self.stretches):
            stretch.release()

    def run(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], own: bool = False
    ) -> tuple[Any, ...]:
        if torch_state.needs_stock_operators():
            return ()
        captured = self.captures.wanted and self.captures.run(self, (module, args, kwargs, own))
        return captured or self.run_traced(module, args, kwargs, own)

    def run_traced(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], own: bool
    ) -> tuple[Any, ...]:
        eager = not (torch.compiler.is_compiling() or torch_state.recording())
        plans = self.kept[eager, eager and torch.is_grad_enabled(), own]
        for plan, findings in plans:
            if (outcome := plan(module, args, kwargs)) is not None:
                self.latest = findings
                return outcome
        self.misses += 1
        if len(plans) >= KEPT_PLANS and (self.misses % MISSES_PER_TRACE or torch_state.may_be_checkpointed()):
            self._notice_training(module)
            self.latest = Findings(
                refusal=f"has been traced {KEPT_PLANS} times, as what it reads keeps changing"
            )
            return ()
        plan, findings, passed = _hidden_from_dynamo(self._trace)(module, args, kwargs, eager, own)
        plans[:], self.latest = [(plan, findings), *plans[: KEPT_PLANS - 1]], findings
        captured = passed and self.captures.run(self, (module, args, kwargs, own))
        return captured or plan(module, args, kwargs) or ()

    def _trace(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], eager: bool, own: bool
    ) -> tuple[Plan, Findings, bool]:
        """The last is whether Dynamo has yet to be asked for this call."""
        result = trace(module, args, kwargs, own)
        passed = not is_whole(result) and self.captures.want()
        return *self.make(module, result, eager), passed

    def make(self, module: nn.Module, result: Trace, eager: bool) -> tuple[Plan, Findings]:
        """An `eager` plan is never traced, and always runs with gradients on or off as they are now."""
        self._notice_training(module)
        if inference := eager and not torch.is_grad_enabled():
            self.release()
        findings, enter = Findings.of(module, result)
        merge = self._merge if inference else None
        return make_plan(type(module).__name__, result, merge, enter, eager and not inference), findings

    def _notice_training(self, module: nn.Module) -> None:
        if self.freeze.active and any(each.training for each in module.modules()):
            self.freeze.end()

    def _merge(self, graph: fx.Graph) -> None:
        freeze = self.freeze
        self.stretches.update(add_stretches(graph, lambda: freeze.active))


def _hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function) if torch_state.dynamo_is_loaded() else function


@torch_state.constant_under_dynamo
def _plan_for_dynamo(address: int, tensors: int, training: bool) -> str:
    """Make a plan for Dynamo to inline, and return its name among the attributes of the module's Plans.

    Dynamo runs this function instead of tracing it. Only constants pass either way, such as a module's id.
    `training` makes Dynamo call it for each mode even where a graph break hides the plan's guards.
    """
    module: Any = ctypes.cast(address, ctypes.py_object).value
    result = trace(module, (Tensor(),) * tensors, {}, for_dynamo=True)
    module._miconv_plans.latest, enter = Findings.of(module, result)
    plan = make_plan(type(module).__name__, result, None, lambda matches: enter(matches, False))
    name = f"plan_{id(plan)}"
    setattr(module._miconv_plans, name, plan)
    return name


@functools.cache
def fused_class(original: Any) -> type:
    """Pickles refer to this function by name."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        outcome, compiling = None, torch.compiler.is_dynamo_compiling()
        # A slice of a Sequential has the class but no plans.
        if not (compiling and torch_state.capturing()) and (plans := self._miconv_plans) is not None:
            if not compiling:
                outcome = plans.run(self, args, kwargs)
            elif plans.traces and not kwargs and all(isinstance(each, Tensor) for each in args):
                name = _plan_for_dynamo(id(self), len(args), self.training)
                outcome = getattr(plans, name)(self, args, kwargs)
        return outcome[0] if outcome else original.forward(self, *args, **kwargs)

    # Dynamo limits the compilations of each code object, so classes must not share one.
    forward.__code__ = forward.__code__.replace()
    forward = functools.wraps(original.forward)(forward)
    vars(forward)["runs_plans"] = True

    def thawing(name: str, thaws: Callable[..., bool] = lambda *args, **kwargs: True) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self._miconv_plans is not None and thaws(*args, **kwargs):
                self._miconv_plans.freeze.end()
            return getattr(original, name)(self, *args, **kwargs)

        return functools.wraps(getattr(original, name))(method)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        original.__setattr__(self, name, value)
        if name == "forward":
            _plan_own_forward(self)

    def __setstate__(self: Any, state: Any) -> None:
        original.__setstate__(self, state)
        _plan_own_forward(self)

    members = {
        "forward": forward,
        "__prepare_scriptable__": refuse_script,
        "__setattr__": __setattr__,
        "__setstate__": __setstate__,
        "train": thawing("train", lambda mode=True, *args, **kwargs: mode),
        **{name: thawing(name) for name in MOVING_AND_LOADING},
        PLANS: None,
    }
    if issubclass(original, fx.GraphModule):
        members |= _graph_module_members(original)
    return derived_class(original, (original,), fused_class, **members)


def _graph_module_members(original: Any) -> dict[str, Any]:
    """A GraphModule has a class of its own, and writes its forward there. Each copy gets a new one."""

    def as_stock(self: Any, name: str, *args: Any) -> Any:
        ours, self.__class__ = type(self), original
        try:
            return getattr(self, name)(*args)
        finally:
            self.__class__ = ours

    def copy(self: Any, name: str, *args: Any) -> Any:
        plans = self._miconv_plans
        return _with_plans(as_stock(self, name, *args), deepcopy(plans, *args) if args else plans)

    return {
        "recompile": lambda self: as_stock(self, "recompile"),
        "__copy__": lambda self: copy(self, "__copy__"),
        "__deepcopy__": lambda self, memo: copy(self, "__deepcopy__", memo),
        "__reduce__": lambda self: (loaded_graph_module, (*as_stock(self, "__reduce__"), self._miconv_plans)),
    }


def loaded_graph_module(
    load: Callable[..., nn.Module], arguments: tuple[Any, ...], plans: Plans
) -> nn.Module:
    """Pickles refer to this function by name."""
    return _with_plans(load(*arguments), plans)


def _with_plans(module: nn.Module, plans: Plans) -> nn.Module:
    if not getattr(type(module).forward, "runs_plans", False):
        set_class(module, fused_class(class_of(module)))
    vars(module)[PLANS] = plans
    _plan_own_forward(module)
    return module
