"""Finds MIOpenDriver's convolution commands in text as people paste it."""

import re
from collections.abc import Iterator
from typing import TextIO

from torch_miconv.cli.driver_flags import OPERATION

LONGEST_LINE = 16_384

_QUOTES = "\"'`“”‘’"
_COMMANDS = (
    # After the program's name,
    re.compile(
        rf"(?:MIOpenDriver(?:\.exe)?|miconv)[{_QUOTES}:]*\s+[{_QUOTES}]?(conv(?!ol|ert)\w*(?:[\s{_QUOTES}].*)?)$"
    ),
    # or after a prompt, a log's prefix or nothing. Then only a flag tells it from prose.
    re.compile(rf"(?:^|[]:$#>])\s*[{_QUOTES}]?({OPERATION.pattern}\s+-.*)"),
    re.compile(rf"^[{_QUOTES}]?({OPERATION.pattern}(?:\s.*\s-\w\s.*)?)$"),
)


def lines(stream: TextIO) -> Iterator[tuple[int, str | None]]:
    """Each line with its number, joined where a backslash continues it. One that is too long is None."""
    number, first, line = 0, 1, ""
    while piece := stream.readline(LONGEST_LINE + 1):
        number += 1
        line += piece.removesuffix("\n")
        if len(line) > LONGEST_LINE:
            while piece and not piece.endswith("\n"):
                piece = stream.readline(LONGEST_LINE)
            yield first, None
        elif line.rstrip().endswith(" \\"):
            line = line.rstrip().removesuffix("\\")
            continue
        else:
            yield first, line
        first, line = number + 1, ""
    if line:
        yield first, line


def command_in(line: str) -> list[str] | None:
    """The operation and its flags, if the line holds a convolution."""
    found = next(filter(None, (pattern.search(line.strip()) for pattern in _COMMANDS)), None)
    if not found:
        return None
    return [word.strip(_QUOTES) for word in found[1].rstrip(f"{_QUOTES},; ").split()]
