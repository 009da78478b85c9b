"""Copies of a model and of its inputs, also where `copy.deepcopy` fails or stays tied to the original."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from torch_miconv.support.torch_modules import COMPILED_CALL, uncompiled


def copy_of(value: Any) -> Any:
    """What cannot be copied, such as a lock or an open file, is shared. Compiled modules come out eager."""
    copier = _Copier()
    made = copier.copy(value)
    copier.fill_cells()
    return made


class _Copier:
    def __init__(self) -> None:
        self.memo: dict[int, Any] = {}  # as `copy.deepcopy` keeps it
        self.cells: list[tuple[CellType, CellType]] = []

    def copy(self, value: Any) -> Any:
        if id(value) not in self.memo:
            self.memo[id(value)] = self._new(value)
        return self.memo[id(value)]

    def _new(self, value: Any) -> Any:
        if isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule):
            return self._module(value)
        if isinstance(value, Tensor) and not (isinstance(value, nn.Parameter) or nn.parameter.is_lazy(value)):
            return value.detach().clone().requires_grad_(value.requires_grad)
        if isinstance(value, MethodType):
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if isinstance(value, FunctionType) and value.__closure__:
            return self._closure(value)
        if type(value) in (dict, collections.OrderedDict, collections.defaultdict):
            made = self.memo[id(value)] = value.copy()
            made.update({key: self.copy(item) for key, item in value.items()})
            return made
        if type(value) is list:
            made = self.memo[id(value)] = []
            made += map(self.copy, value)
            return made
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(self.copy, value))
        for part in _fields(value):  # so that deepcopy finds them done
            self.copy(part)
        known = len(self.memo)
        try:
            return copy.deepcopy(value, self.memo)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # an object may refuse in any way it likes
            while len(self.memo) > known:
                self.memo.popitem()
            return value

    def _module(self, module: nn.Module) -> nn.Module:
        if (inner := uncompiled(module)) is not module:
            return self.copy(inner)
        made = self.memo[id(module)] = object.__new__(type(module))
        # Its layers first, as other attributes may refer to them from where only deepcopy looks.
        for child in module.children():
            self.copy(child)
        vars(made).update({name: self.copy(v) for name, v in vars(module).items() if name != COMPILED_CALL})
        return made

    def _closure(self, function: Any) -> FunctionType:
        cells = tuple(CellType() for _ in function.__closure__)
        self.cells += zip(function.__closure__, cells, strict=True)
        made = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        made.__kwdefaults__ = function.__kwdefaults__
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(made, name, getattr(function, name))
        vars(made).update(vars(function))
        return made

    def fill_cells(self) -> None:
        """A hook or a patched forward sees the copy of whatever has one, and shares the rest."""
        for old, new in self.cells:  # which grows meanwhile
            with contextlib.suppress(ValueError):  # the cell is empty
                value = old.cell_contents
                follow = isinstance(value, FunctionType) or (
                    isinstance(value, MethodType) and id(value.__self__) in self.memo
                )
                new.cell_contents = self.copy(value) if follow else self.memo.get(id(value), value)


def _fields(value: Any) -> Iterator[Any]:
    """Those of a record that may hold tensors, which deepcopy refuses if they have a gradient function."""
    if isinstance(value, SimpleNamespace):
        parts = list(vars(value).values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return
    yield from (part for part in parts if isinstance(part, Tensor | list | tuple | dict))
