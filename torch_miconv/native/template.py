"""Describes a program for other sizes without running the Python that described it.

That Python runs once more, on numbers that note each operation on them, and the outcome of each comparison.
Wherever all comparisons come out the same, it would take the same path, so the operations alone give its
program. Code that wants more of such a number, as `range` or a set does, fails, and gets no template.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch_miconv.native.program import Description, Program

_Operation = Callable[[Any, Any], Any]
_NEUTRAL = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1}  # on the right


class _Tape:
    """Values are numbered by their place in `values`: the sizes, and then constants and results."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.values: list[Any] = list(sizes)
        self.sizes = [_Size(self, place) for place in range(len(sizes))]
        # Each has its operands' places, and then its result's, or the outcome that a comparison must have.
        self.operations: list[tuple[_Operation, int, int, int | bool]] = []
        self._known: dict[tuple[Any, ...], Any] = {}

    def place_of(self, value: Any) -> int:
        if isinstance(value, _Number):
            return value.place
        if (key := (type(value), value)) not in self._known:
            self._known[key] = len(self.values)
            self.values.append(value)
        return self._known[key]

    def apply(self, operation: _Operation, left: Any, right: Any) -> Any:
        if not (isinstance(left, _Number | int | float) and isinstance(right, _Number | int | float)):
            return NotImplemented
        if (
            type(right) is int
            and _NEUTRAL.get(operation) == right
            and type(self.values[self.place_of(left)]) is int
        ):
            return left
        if type(left) is int and operation in (operator.add, operator.mul):
            return self.apply(operation, right, left)
        if (key := (operation, self.place_of(left), self.place_of(right))) not in self._known:
            result = operation(self.values[key[1]], self.values[key[2]])
            if type(result) is not bool:
                self.values.append(result)
                result = _Number(self, len(self.values) - 1)
            self.operations.append((*key, result if type(result) is bool else result.place))
            self._known[key] = result
        return self._known[key]


def _noted(operation: _Operation) -> tuple[_Operation, _Operation]:
    """A method, and its reflection."""
    return (
        lambda self, other: self.tape.apply(operation, self, other),
        lambda self, other: self.tape.apply(operation, other, self),
    )


class _Number:
    __slots__ = ("place", "tape")

    def __init__(self, tape: _Tape, place: int) -> None:
        self.tape, self.place = tape, place

    __add__, __radd__ = _noted(operator.add)
    __sub__, __rsub__ = _noted(operator.sub)
    __mul__, __rmul__ = _noted(operator.mul)
    __truediv__, __rtruediv__ = _noted(operator.truediv)
    __floordiv__, __rfloordiv__ = _noted(operator.floordiv)
    __mod__, __rmod__ = _noted(operator.mod)
    __lt__, __gt__ = _noted(operator.lt)
    __le__, __ge__ = _noted(operator.le)
    __eq__, __ne__ = _noted(operator.eq)[0], _noted(operator.ne)[0]

    def __neg__(self) -> Any:
        return self.tape.apply(operator.sub, 0, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        raise TypeError("this number has no fixed value")


class _Size(_Number):
    """It may be part of a cache's key, where it matches only itself."""

    __hash__ = object.__hash__


class ProgramTemplate:
    def __init__(self, tape: _Tape, traced: Description) -> None:
        self._build = _builder(traced, tape) or (lambda values: traced)
        self._constants, self._operations = tape.values[len(tape.sizes) :], tape.operations

    @staticmethod
    def of(describe: Callable[..., Program | None], sizes: Sequence[int]) -> "ProgramTemplate | None":
        """For `describe(*sizes)`, which must have no effect but its result. None if it cannot be traced."""
        tape = _Tape(sizes)
        try:
            program = describe(*tape.sizes)
            return ProgramTemplate(tape, program.description()) if program else None
        except (TypeError, AttributeError, KeyError):
            return None

    def description(self, sizes: Sequence[int]) -> Description | None:
        """None if these sizes take another path."""
        values = [*sizes, *self._constants]
        for operation, left, right, outcome in self._operations:
            if type(outcome) is int:
                values[outcome] = operation(values[left], values[right])
            elif operation(values[left], values[right]) is not outcome:
                return None
        return self._build(values)


def _builder(traced: Any, tape: _Tape) -> Callable[[list[Any]], Any] | None:
    """Makes a copy of nested data from the tape's values. None if it holds no traced number."""
    if isinstance(traced, _Number):
        return operator.itemgetter(traced.place)
    if isinstance(traced, dict):
        varying = [(name, build) for name in traced if (build := _builder(traced[name], tape))]
        return (lambda values: traced | {name: build(values) for name, build in varying}) if varying else None
    if not isinstance(traced, tuple | list):
        return None
    parts = [(at, build) for at, item in enumerate(traced) if (build := _builder(item, tape))]
    if not parts:
        return None
    if len(traced) > 1 and all(isinstance(item, _Number | int) for item in traced):
        return operator.itemgetter(*map(tape.place_of, traced))
    kind = getattr(traced, "_make", type(traced))

    def build_sequence(values: list[Any]) -> Any:
        items = list(traced)
        for at, build in parts:
            items[at] = build(values)
        return kind(items)

    return build_sequence
