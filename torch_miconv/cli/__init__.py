"""The `miconv` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from torch_miconv.cli import check, compare, db, driver, installation
from torch_miconv.cli.common import UsageError
from torch_miconv.cli.driver_flags import DTYPES, OPERATION
from torch_miconv.native.toolchain import BuildError
from torch_miconv.selection.candidates import NotApplicableError
from torch_miconv.selection.options import check_environment


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="miconv", description="Run, compare and tune torch_miconv.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (compare, installation, check, driver, db):
        module.add_commands(commands)
    for name, dtype in DTYPES.items():  # listed for --help alone; `main` reads their flags
        commands.add_parser(name, help=f"run one {dtype} convolution, given MIOpenDriver's flags")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 where something ran and failed, and 2 where the request was at fault."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        try:
            check_environment()
        except ValueError as error:
            raise UsageError(error) from None
        if words and OPERATION.fullmatch(words[0]):
            return driver.run_command(words)
        arguments = _parser().parse_args(words or ["--help"])
        return arguments.run(arguments)
    except BrokenPipeError:  # the reader has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UsageError, BuildError, NotApplicableError, OSError) as error:
        print(f"miconv: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
