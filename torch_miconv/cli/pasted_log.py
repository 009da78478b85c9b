"""Finds MIOpenDriver's convolution commands in text as people paste it."""

import re
from collections.abc import Iterator
from typing import TextIO

from torch_miconv.cli.driver_flags import FUSED, OPERATION

LONGEST_LINE = 16_384

_QUOTES = "\"'`“”‘’"
_COMMANDS = (
    # After the program's name,
    re.compile(
        rf"(?:MIOpenDriver(?:\.exe)?|miconv)[{_QUOTES}:]*\s+[{_QUOTES}]?"
        rf"((?:conv(?!ol|ert)|{FUSED})\w*(?:[\s{_QUOTES}|;&<>].*)?)$"
    ),
    # or after a prompt, a log's prefix or nothing. Then only a flag tells it from prose.
    re.compile(rf"(?:^|[]:$#>])\s*[{_QUOTES}]?({OPERATION.pattern}\s+[{_QUOTES}]?-.*)"),
    re.compile(rf"^[{_QUOTES}]?({OPERATION.pattern}(?:\s.*\s-\w\s.*)?)$"),
)
# A comment, a redirection, a pipe, or the shell's next command. `-#` and `-&` are flags.
_END = re.compile(rf"(?<=\s)#|[<>|;]|(?<![-\\])(?<!-[{_QUOTES}])&")
_NEXT = re.compile(r"(?P<comment>(?<!\S)#)|;|&&|\|\||(?<!\S)&(?=\s)")


def _lines(stream: TextIO) -> Iterator[tuple[int, str | None]]:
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


def _first_command(text: str) -> tuple[list[str], str]:
    """The operation and flags of the first convolution, if there is one, and the text that follows them."""
    matches = filter(None, (pattern.search(text.strip()) for pattern in _COMMANDS))
    if not (found := min(matches, key=lambda match: match.start(1), default=None)):
        return [], ""
    end = _END.search(found[1])
    command, rest = (found[1][: end.start()], found[1][end.start() :]) if end else (found[1], "")
    words = [word.strip(_QUOTES) for word in command.rstrip(f"{_QUOTES}, \t").split()]
    # The 2 of `2>` follows a flag's value, whereas the 2 of `-n 2>` is one.
    if (
        rest.startswith(("<", ">"))
        and command[-1].isdecimal()
        and words[-1].isdecimal()
        and len(words) % 2 == 0
    ):
        words.pop()
    return [re.sub(rf"^-[\\{_QUOTES}]", "-", word) for word in words], rest  # as `-&` is typed in a shell


def commands(stream: TextIO) -> Iterator[tuple[int, list[str] | None]]:
    """The words of each convolution, with its line's number. None stands for a line that is too long."""
    for number, line in _lines(stream):
        if line is None:
            yield number, None
        while line:
            words, rest = _first_command(line)
            if words:
                yield number, words
            following = _NEXT.search(rest)
            line = rest[following.end() :] if following and not following["comment"] else ""
