"""What a trace assumed, written as Python that checks it again at each call."""

import enum
import numbers
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch

FIXED_PREFIX = "fixed_"  # of the names of objects that the generated code holds

_CONSTANT_TYPES = frozenset(
    (type(None), type(...), bool, int, float, complex, str, range,
     torch.dtype, torch.device, torch.layout, torch.memory_format)
)  # fmt: skip


def is_constant(value: Any) -> bool:
    """Whether it cannot change, and has no method that could read what does."""
    kind = type(value)
    if kind in (tuple, frozenset, torch.Size):
        return all(map(is_constant, value))
    if issubclass(kind, enum.Enum):
        own = (vars(cls) for cls in kind.__mro__ if cls.__module__ != "enum")
        code = (
            name for members in own for name in members if isinstance(members[name], FunctionType | property)
        )
        return is_constant(value.value) and all(name.startswith("_") for name in code)
    return kind in _CONSTANT_TYPES or (issubclass(kind, numbers.Number) and kind.__module__ == "numpy")


def _alike(value: Any, constant: Any) -> bool:
    """Stricter than `==`, under which 1 is 1.0, and a tensor that holds it."""
    if type(value) is not type(constant):
        return False
    if type(value) is tuple:
        return len(value) == len(constant) and all(map(_alike, value, constant))
    return value.hex() == constant.hex() if type(value) is float else value == constant


class Guards:
    """Statements over `self`, `args` and `kwargs` that return None where an assumption no longer holds.

    Modules are addressed by path and checked by type, so the statements also serve a model's replicas.
    """

    def __init__(self, for_dynamo: bool = False, earlier: "Guards | None" = None) -> None:
        """Guards that are checked later in a call share their names with the `earlier` ones."""
        self.for_dynamo = for_dynamo
        self.statements: dict[str, None] = {}  # in order, each once
        self.namespace: dict[str, Any] = earlier.namespace if earlier else {}
        self.variables: dict[str, str] = earlier.variables if earlier else {}  # the expression of each

    def name(self, value: Any) -> str:
        """A name for `value` in the generated code."""
        name = f"{FIXED_PREFIX}{id(value):x}"
        self.namespace[name] = value
        return name

    def bind(self, expression: str) -> str:
        """Evaluate `expression` once, into the variable whose name is returned."""
        variable = f"_read{len(self.variables)}_"
        self._add(f"{variable} = {expression}")
        self.variables[variable] = expression
        return variable

    def bindings(self, code: str) -> Iterator[str]:
        """The statements that give a value to each variable in `code`."""
        for variable in re.findall(r"\b_read\d+_\b", code):
            if variable in self.variables:
                yield from self.bindings(self.variables[variable])
                yield f"{variable} = {self.variables[variable]}"

    def _add(self, statement: str) -> None:
        self.statements.update(dict.fromkeys((*self.bindings(statement), statement)))

    def forbid(self, condition: str) -> None:
        self._add(f"if {condition}: return None")

    def expect(self, condition: str, holds: bool) -> bool:
        self.forbid(f"not ({condition})" if holds else condition)
        return holds

    def same(self, expression: str, value: Any) -> None:
        self.forbid(f"{expression} is not {self.name(value)}")

    def same_type(self, expression: str, value: Any) -> None:
        self.same(f"type({expression})", type(value))

    def equal(self, expression: str, value: Any) -> None:
        name = self.name(value)
        if value is None or isinstance(value, bool):
            self.forbid(f"{expression} is not {value}")
        elif self.for_dynamo:  # which only has to read it, and then guards it by itself
            self.forbid(f"{expression} != {name}")
        else:
            self.forbid(f"{expression} is not {name} and not {self.name(_alike)}({expression}, {name})")
