"""Changing a module's class in place, which keeps its parameters, hooks and every reference to it."""

import copyreg
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

Derive = Callable[[type], type]


def class_of(module: nn.Module) -> type:
    """The module's class, beneath the one that a parametrization puts on top."""
    return parametrize.type_before_parametrizations(module)


def set_class(module: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(module):  # copies share the top class, so it is rebuilt and not edited
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls


def derived_class(original: Any, bases: tuple[type, ...], derive: Derive, **members: Any) -> type:
    """A subclass under the original's name. A pickle of it holds `derive` and the original."""

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        make, arguments, *state = original.__reduce_ex__(self, max(protocol, 2))
        if make is copyreg.__newobj__ and arguments[0] is cls:  # type: ignore[attr-defined]
            return (blank, (derive, original), *state)
        return (make, arguments, *state)

    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members.update(names, __reduce_ex__=__reduce_ex__, _miconv_original=original)
    cls = type(original)(original.__name__, bases, members)
    return cls


def original_class(cls: type) -> type:
    """The class that `cls` was derived from here, or else `cls`."""
    return vars(cls).get("_miconv_original", cls)


def planned(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that has become one module's `forward`: the same, through that module's plans."""

    @functools.wraps(function)
    def own_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        outcome = None
        if (
            not torch.compiler.is_dynamo_compiling()
            and getattr(self.forward, "__func__", None) is own_forward
        ):
            outcome = self._miconv_plans and self._miconv_plans.run(self, args, kwargs, own=True)
        return outcome[0] if outcome else function(self, *args, **kwargs)

    return own_forward


_PLANNED = planned(class_of).__code__


def unplanned(function: Any) -> Any:
    return function.__wrapped__ if getattr(function, "__code__", None) is _PLANNED else function


def own_forward(module: nn.Module) -> Any:
    """The function of a method that was set as `forward` on the module itself, if there is one."""
    method = vars(module).get("forward")
    return method.__func__ if isinstance(method, MethodType) and method.__self__ is module else None


def stock_forward(module: nn.Module, own: bool) -> Any:
    """The function that the module's plans stand for: its class's forward, or its `own`."""
    if own:
        return unplanned(own_forward(module))
    return next(
        original for cls in type(module).__mro__ if (original := original_class(cls)) is not cls
    ).forward  # type: ignore[attr-defined]


def blank(derive: Derive, original: type) -> object:
    """Pickles refer to this function by name."""
    return object.__new__(derive(original))
