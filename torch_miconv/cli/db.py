"""`miconv db`: the tuning database, so that one machine can tune for many."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from torch_miconv.cli.common import UsageError
from torch_miconv.selection import database
from torch_miconv.support import text


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("db", help="list, export, import or clear the tuning database")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    actions.add_parser("list", help="show each stored result").set_defaults(run=list_records)
    export = actions.add_parser("export", help="write all results as JSON")
    export.add_argument("file", nargs="?", default="-", help="default: standard output")
    export.set_defaults(run=export_records)
    import_ = actions.add_parser(
        "import", help="add the results of an export, replacing those for the same problems"
    )
    import_.add_argument("file", help="- for standard input")
    import_.set_defaults(run=import_records)
    actions.add_parser("clear", help="remove all results; compiled kernels stay").set_defaults(run=clear)


def list_records(arguments: argparse.Namespace) -> int:
    records = sorted(database.records(), key=lambda record: record.summary)
    if records:
        print(
            text.table(
                (r.summary, text.duration(r.seconds), r.solver, text.settings(r.config)) for r in records
            )
        )
    print(f"{len(records)} records in {database.folder()}")
    return 0


def export_records(arguments: argparse.Namespace) -> int:
    records = [record.as_json() for record in database.records()]
    if arguments.file == "-":
        print(json.dumps(records))
    else:
        Path(arguments.file).write_text(json.dumps(records), encoding="utf-8")
        print(f"Exported {len(records)} records.")
    return 0


def import_records(arguments: argparse.Namespace) -> int:
    data = sys.stdin.buffer.read() if arguments.file == "-" else Path(arguments.file).read_bytes()
    try:
        items = json.loads(data)
        if not isinstance(items, list):
            raise ValueError("it is not the output of `miconv db export`")
        records = [database.Record.parse(item) for item in items]
    except (ValueError, RecursionError) as error:
        raise UsageError(f"nothing was imported from {arguments.file}: {error}") from None
    print(f"Imported {sum(map(database.write, records))} of {len(records)} records.")
    return 0


def clear(arguments: argparse.Namespace) -> int:
    print(f"Removed {database.clear()} records.")
    return 0
