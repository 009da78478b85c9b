"""Running a Python function so that every name it reaches for passes through the tracer."""

import builtins
import dis
import functools
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from torch_miconv.rewrite.values import Untraceable

# What no stand-in can intercept. A `with` or `try` statement is known by its handler.
_FORBIDDEN = {
    "PUSH_EXC_INFO": "has a `with` or `try` statement",
    "STORE_ATTR": "assigns to an attribute",
    "DELETE_ATTR": "deletes an attribute",
    "STORE_GLOBAL": "assigns to a global",
    "DELETE_GLOBAL": "deletes a global",
    "IMPORT_NAME": "has an import",
    "MATCH_CLASS": "matches on a class",
    "MATCH_SEQUENCE": "matches on a sequence",
    "MATCH_MAPPING": "matches on a mapping",
}


class Screening(NamedTuple):
    objection: str | None
    tests_for_none: bool  # something other than an attribute of `self`


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_decidable(left: dis.Instruction, right: dis.Instruction) -> bool:
    """Whether `left is right` holds for stand-ins as it does at a call. `x.is_cuda is True` does not."""
    of_model = left.opname == "LOAD_ATTR" and not hasattr(Tensor, left.argval)
    return right.opname == "LOAD_CONST" and (right.argval is None or of_model)


@functools.lru_cache(1024)
def screen(code: CodeType) -> Screening:
    tests_for_none = False
    instructions = list(_instructions(code))
    for before, last, each in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if each.opname in _FORBIDDEN:
            return Screening(_FORBIDDEN[each.opname], False)
        if each.opname == "STORE_DEREF" and each.argval in code.co_freevars:
            return Screening("assigns to a nonlocal", False)
        if each.opname == "IS_OP" and not _is_decidable(before, last):
            return Screening("compares objects by identity", False)
        if each.opname == "IS_OP" or each.opname.endswith("_NONE"):
            tests_for_none |= (before.argval, last.opname) != ("self", "LOAD_ATTR")
    return Screening(None, tests_for_none)


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})
        self.look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self.look_up(name)


def sandboxed(
    function: FunctionType, read: Callable[[Any, Any], Any], builtin: Callable[[Any], Any]
) -> FunctionType:
    """A copy of `function` that sees `read(holder, key)` for each global, cell and default argument.

    It sees `builtin(value)` for a builtin.
    """
    code = function.__code__
    if objection := screen(code).objection:
        raise Untraceable(f"{objection}, in {code.co_qualname}")

    def look_up(name: str) -> Any:
        if name in function.__globals__:
            return read(function.__globals__, name)
        return builtin(getattr(builtins, name))

    defaults, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
    copy = FunctionType(
        code.replace(),  # Dynamo keeps its verdicts on the code object
        _Globals(look_up),
        argdefs=tuple(read(defaults, index) for index in range(len(defaults))),
        closure=tuple(CellType(read(cell, None)) for cell in function.__closure__ or ()),
    )
    copy.__kwdefaults__ = {name: read(keywords, name) for name in keywords}
    return copy
