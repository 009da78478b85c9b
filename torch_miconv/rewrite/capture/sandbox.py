"""Running a Python function so that every name it reaches for passes through the tracer."""

import dis
import functools
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from torch_miconv.rewrite.capture.values import Untraceable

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
    """What a function's identity tests are applied to. A symbolic value would fail each, rightly or not."""

    objection: str | None = None
    variables: frozenset[str] = frozenset()
    attributes: frozenset[str] = frozenset()
    derived: bool = False  # anything but its arguments as they came, and the attributes of `self`


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _loaded_variable(instruction: dis.Instruction) -> str | None:
    """Python 3.13 joins some instructions in pairs."""
    if "LOAD_FAST" not in instruction.opname and instruction.opname != "LOAD_DEREF":
        return None
    return instruction.argval[-1] if isinstance(instruction.argval, tuple) else instruction.argval


def _operand(instructions: list[dis.Instruction], end: int) -> list[str]:
    """`a.b.c` as its names, if that is what the instructions before `end` give. "" stands for all else."""
    start = end - 1
    while instructions[start].opname == "LOAD_ATTR":
        start -= 1
    if any(each.is_jump_target for each in instructions[start + 1 : end + 1]):  # as in `a if b else c`
        return [""]
    return [
        _loaded_variable(instructions[start]) or "",
        *(each.argval for each in instructions[start + 1 : end]),
    ]


@functools.lru_cache(1024)
def screen(function: CodeType) -> Screening:
    operands: list[list[str]] = []
    assigned: set[str] = set()
    for code in _codes(function):
        instructions = list(dis.get_instructions(code))
        if code is not function:
            assigned.update(code.co_varnames)
        for at, each in enumerate(instructions):
            if each.opname in _FORBIDDEN:
                return Screening(_FORBIDDEN[each.opname])
            if each.opname == "STORE_DEREF" and each.argval in code.co_freevars:
                return Screening("assigns to a nonlocal")
            if "STORE_FAST" in each.opname or each.opname == "STORE_DEREF":
                assigned.update(each.argval if isinstance(each.argval, tuple) else [each.argval])
            last = instructions[at - 1]
            if each.opname.endswith("_NONE"):
                operands.append(_operand(instructions, at - (last.opname == "EXTENDED_ARG")))
            elif each.opname == "IS_OP" and last.opname != "LOAD_COMMON_CONSTANT":  # Python's own shortcuts
                operands.append(names := _operand(instructions, at - 1))
                of_model = len(names) > 1 and not hasattr(Tensor, names[-1])  # unlike `x.is_cuda is True`
                if (
                    each.is_jump_target
                    or last.opname != "LOAD_CONST"
                    or not (last.argval is None or of_model)
                ):
                    return Screening("compares objects by identity")
    given = set(function.co_varnames[: function.co_argcount + function.co_kwonlyargcount]) - assigned

    def is_derived(first: str, *attributes: str) -> bool:
        of_self = first == "self" and not any(hasattr(Tensor, name) for name in attributes[1:])
        return first not in given or (bool(attributes) and not of_self)

    return Screening(
        None,
        frozenset(names[0] for names in operands),
        frozenset(name for names in operands for name in names[1:]),
        any(is_derived(*names) for names in operands),
    )


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})
        self.look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self.look_up(name)


def sandboxed(
    function: FunctionType, read: Callable[[Any, Any], Any], builtin: Callable[[str], Any]
) -> FunctionType:
    """A copy of `function` that sees `read(holder, key)` for each global, cell and default argument.

    It sees `builtin(name)` for a builtin.
    """
    code = function.__code__
    if objection := screen(code).objection:
        raise Untraceable(f"{objection}, in {code.co_qualname}")

    def look_up(name: str) -> Any:
        if name in function.__globals__:
            return read(function.__globals__, name)
        return builtin(name)

    defaults, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
    copy = FunctionType(
        code.replace(),  # Dynamo keeps its verdicts on the code object
        _Globals(look_up),
        argdefs=tuple(read(defaults, index) for index in range(len(defaults))),
        closure=tuple(CellType(read(cell, None)) for cell in function.__closure__ or ()),
    )
    copy.__kwdefaults__ = {name: read(keywords, name) for name in keywords}
    return copy
