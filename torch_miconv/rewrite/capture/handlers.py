"""Finding the code that an `except` covers. Dynamo drops a handler that no error reaches while it traces."""

import dis
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

_EXCEPT = ("CHECK_EXC_MATCH", "POP_TOP")  # how a handler goes on once it has loaded its classes, if any
_LOADING = ("LOAD_", "BUILD_", "EXTENDED_ARG")


def handled_lines(code: CodeType) -> Iterator[int]:
    """The lines from each such `try` to its first `except`."""
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode) if code.co_exceptiontable else []
    lines = {each.offset: each.positions.lineno for each in instructions}
    for at, handler in enumerate(instructions):
        names = (
            each.opname
            for each in itertools.islice(instructions, at + 1, None)
            if not each.opname.startswith(_LOADING)
        )
        if handler.opname == "PUSH_EXC_INFO" and next(names) in _EXCEPT:
            starts = [
                lines[each.start] for each in bytecode.exception_entries if each.target == handler.offset
            ]
            end = instructions[at + 1].positions.lineno
            yield from range(min(filter(None, starts), default=end), end)
