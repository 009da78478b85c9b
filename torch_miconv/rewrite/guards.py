"""What a trace assumed, written as Python that checks it again at each call."""

import enum
import numbers
from typing import Any

import torch

FIXED_PREFIX = "fixed_"  # of the names of objects that the generated code holds

_CONSTANT_TYPES = (
    type(None), type(...), numbers.Number, str, enum.Enum, range,
    torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, frozenset, torch.Size):
        return all(map(is_constant, value))
    return issubclass(kind, _CONSTANT_TYPES)


class Guards:
    """Statements over `self`, `args` and `kwargs` that return None where an assumption no longer holds.

    Modules are addressed by path and checked by type, so the statements also serve a model's replicas.
    """

    def __init__(self) -> None:
        self.statements: dict[str, None] = {}  # in order, each once
        self.namespace: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        """A name for `value` in the generated code."""
        name = f"{FIXED_PREFIX}{id(value):x}"
        self.namespace[name] = value
        return name

    def bind(self, expression: str) -> str:
        """Evaluate `expression` once, into the variable whose name is returned."""
        variable = f"v{len(self.statements)}"
        self.statements[f"{variable} = {expression}"] = None
        return variable

    def forbid(self, condition: str) -> None:
        self.statements[f"if {condition}: return None"] = None

    def expect(self, condition: str, holds: bool) -> bool:
        self.forbid(f"not ({condition})" if holds else condition)
        return holds

    def same(self, expression: str, value: Any) -> None:
        self.forbid(f"{expression} is not {self.name(value)}")

    def same_type(self, expression: str, value: Any) -> None:
        self.same(f"type({expression})", type(value))

    def equal(self, expression: str, value: Any) -> None:
        if value is None or isinstance(value, bool):
            self.forbid(f"{expression} is not {value}")
            return
        if isinstance(value, numbers.Number):  # 1 equals 1.0, and a tensor that holds it
            self.same_type(expression, value)
        self.forbid(f"{expression} != {self.name(value)}")
