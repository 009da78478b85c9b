"""`fuse`, and the class that runs a module's plans in place of its forward."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_miconv import torch_state
from torch_miconv.checks import autocast_state
from torch_miconv.fusion import FusedConv
from torch_miconv.rewrite.classes import class_of, derived_class, set_class
from torch_miconv.rewrite.conversion import EXCLUDED, PLANS, Model, convert, is_converted, revert_one
from torch_miconv.rewrite.plan import Plan, make_plan
from torch_miconv.rewrite.survey import holds_layers, trace_with_tensors
from torch_miconv.rewrite.tracer import trace
from torch_miconv.rewrite.values import NeedsArguments

KEPT_PLANS = 8
# With that many kept, something changes at every call, and tracing each time would cost more than it gains.
MISSES_PER_TRACE = 100


def fuse(model: Model, *, freeze: bool = False, exclude: Iterable[str] = ()) -> Model:
    """`convert` the model, and run each chain of convolution, batch norm, add and activation as one.

    Works in place and returns `model`. With `freeze`, calls in eval mode that need no gradient use weights
    into which the norms were folded once. `train()`, `load_state_dict` and `.to()` end that; after any other
    edit of a weight, call `fuse` again.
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
    if not (is_converted(module) or isinstance(module, FusedConv | fx.GraphModule | torch.jit.ScriptModule)):
        wanted = module in traced
        if not wanted:
            result = trace_with_tensors(module)
            traced.update(result.inlined)
            wanted = result.graph is not None or isinstance(result.refusal, NeedsArguments)
        if wanted and PLANS not in vars(module) and not _is_bare_norm(module):
            if not getattr(type(module).forward, "runs_plans", False):
                set_class(module, fused_class(class_of(module)))
            vars(module)[PLANS] = Plans(freeze)
    for child in module.children():
        _fuse(child, freeze, traced)


def _is_bare_norm(module: nn.Module) -> bool:
    return type(module).forward is nn.modules.batchnorm._BatchNorm.forward


class Freeze:
    """Shared by the modules of one `fuse` call, so that any of them can end it for all."""

    def __init__(self, active: bool) -> None:
        self.active = active


class Plans:
    """A module's cache of plans. They are made when first needed, so a copy or a pickle holds none."""

    def __init__(self, freeze: Freeze) -> None:
        self.freeze = freeze
        self.general: list[Plan] = []
        self.inference: list[Plan] = []
        self.misses = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Plans, (self.freeze,)

    def thaw(self) -> None:
        self.freeze.active = False
        self.inference = [plan for plan in self.inference if not vars(plan)["frozen"]]

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if torch_state.under_transform():  # which our kernels leave to PyTorch's
            return ()
        inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch_state.recording())
        for plan in self.inference if inference else self.general:
            if (outcome := plan(module, args, kwargs)) is not None:
                return outcome
        if self.freeze.active and any(each.training for each in module.modules()):  # statistics may move
            self.thaw()
        if self.freeze.active and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            inference = False  # folded now, the weights would hold nothing until the graph is replayed
        plans = self.inference if inference else self.general
        self.misses += 1
        if len(plans) >= KEPT_PLANS and (self.misses % MISSES_PER_TRACE or _may_be_checkpointed()):
            return ()
        plan = _hidden_from_dynamo(self._make)(module, args, kwargs, inference)
        plans[:] = [plan, *plans[: KEPT_PLANS - 1]]
        return plan(module, args, kwargs) or ()

    def _make(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], inference: bool
    ) -> Plan:
        result = trace(module, args, kwargs)
        if frozen := inference and self.freeze.active:
            result.guards.equal(f"{result.guards.name(self.freeze)}.active", True)
            result.guards.equal(f"{result.guards.name(autocast_state)}()", autocast_state())
        plan = make_plan(type(module).__name__, result, inference, frozen)
        vars(plan)["frozen"] = frozen
        return plan


def _may_be_checkpointed() -> bool:
    """A recomputation must save what its first run saved, so no plan may come or go between the two."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # which fails if some are in use
            return False
    except RuntimeError:
        return True


def _hidden_from_dynamo(function: Callable[..., Plan]) -> Callable[..., Plan]:
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


@torch_state.constant_under_dynamo
def _plan_for_dynamo(address: int, tensors: int, training: bool) -> str:
    """Make a plan for Dynamo to inline, and return its name among the attributes of the module's Plans.

    Dynamo runs this function instead of tracing it. Only constants pass either way, such as a module's id.
    `training` makes Dynamo call it for each mode even where a graph break hides the plan's guards.
    """
    module: Any = ctypes.cast(address, ctypes.py_object).value
    plan = make_plan(type(module).__name__, trace(module, (Tensor(),) * tensors, {}, for_dynamo=True))
    name = f"plan_{id(plan)}"
    setattr(module._miconv_plans, name, plan)
    return name


@functools.cache
def fused_class(original: Any) -> type:
    """Pickles refer to this function by name."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        outcome = None
        if (plans := self._miconv_plans) is not None:  # a slice of a Sequential has the class but no plans
            if not torch.compiler.is_dynamo_compiling():
                outcome = plans.run(self, args, kwargs)
            elif not kwargs and all(isinstance(each, Tensor) for each in args):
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
                self._miconv_plans.thaw()
            return getattr(original, name)(self, *args, **kwargs)

        return functools.wraps(getattr(original, name))(method)

    members = {
        "forward": forward,
        "train": thawing("train", lambda mode=True, *args, **kwargs: mode),
        "_apply": thawing("_apply"),
        "_load_from_state_dict": thawing("_load_from_state_dict"),
        PLANS: None,
    }
    return derived_class(original, (original,), fused_class, **members)
