"""Describes a program for other sizes without running the Python that described it.

That Python runs once more, on numbers that note each operation on them, and the outcome of each comparison.
Wherever all comparisons come out the same, it would take the same path, so the operations alone give its
program. Code that wants more of such a number, as `range` or a set does, fails, and gets no template.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch_miconv.native import extension
from torch_miconv.native.program import Description, NativeLaunch, Program
from torch_miconv.problem.layout import Sizes

_Operation = Callable[[Any, Any], Any]
_Pick = Callable[[list[Any]], Sizes]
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
        self._traced, self._operations = traced, tape.operations
        self._inputs = [_layout(tape, *layout) for layout in traced.inputs]
        self._outputs = [(*_layout(tape, sizes, strides), dtype) for sizes, strides, dtype in traced.outputs]
        self._workspace = tape.place_of(traced.workspace_bytes)
        self._rest = tape.values[len(tape.sizes) :]

    @staticmethod
    def of(describe: Callable[..., Program | None], sizes: Sequence[int]) -> "ProgramTemplate | None":
        """For `describe(*sizes)`, which must have no effect but its result. None if it cannot be traced."""
        tape = _Tape(sizes)
        try:
            program = describe(*tape.sizes)
            return ProgramTemplate(tape, program.description()) if program else None
        except (TypeError, AttributeError, KeyError):
            return None

    def values(self, sizes: Sequence[int]) -> list[Any] | None:
        """Of all traced numbers. None if these sizes take another path."""
        values = [*sizes, *self._rest]
        for operation, left, right, outcome in self._operations:
            if type(outcome) is int:
                values[outcome] = operation(values[left], values[right])
            elif operation(values[left], values[right]) is not outcome:
                return None
        return values

    def load(self, values: list[Any], label: str) -> NativeLaunch:
        """As `Program.load`."""
        blueprint, kernels = self._blueprint
        inputs = [(sizes(values), strides(values)) for sizes, strides in self._inputs]
        outputs = [(sizes(values), strides(values), dtype) for sizes, strides, dtype in self._outputs]
        native = blueprint.program(values)
        return NativeLaunch(f"miconv::{label}", kernels, native, outputs, values[self._workspace], inputs)

    @functools.cached_property
    def _blueprint(self) -> tuple[Any, tuple[str, ...]]:
        units, steps, _, input_has_elements, *_ = self._traced
        blanks, filled = list[tuple[int, str, int, int]](), []
        for index, (path, (kernel, arguments)) in enumerate(
            zip(extension.libraries(units), steps, strict=True)
        ):
            filled.append((path, kernel, known := {name: list(its) for name, its in arguments.items()}))
            for name, integers in known.items():
                for at, integer in enumerate(integers):
                    if isinstance(integer, _Number):
                        blanks.append((index, name, at, integer.place))
                        integers[at] = 0
        blueprint = extension.binding().Blueprint(filled, input_has_elements, blanks)
        return blueprint, tuple(kernel for kernel, _ in steps)


def _layout(tape: _Tape, sizes: Sizes, strides: Sizes) -> tuple[_Pick, _Pick]:
    def pick(integers: Sizes) -> _Pick:
        places = list(map(tape.place_of, integers))
        if len(places) > 1:
            return operator.itemgetter(*places)
        return lambda values: tuple([values[place] for place in places])

    return pick(sizes), pick(strides)
