"""The tuning database: one small JSON file per problem, named by a digest of its key.

A record appears by an atomic rename and is never edited, so nothing is locked, a killed writer harms no one,
and a network file system serves as well as a local one. No fault here may stop a job.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch_miconv.native.extension import cache_dir
from torch_miconv.problem import Problem
from torch_miconv.selection import card_records
from torch_miconv.selection.candidates import Choice
from torch_miconv.selection.options import Options, allowed_solvers, default_solvers, names_solvers
from torch_miconv.solvers.registry import solvers_for
from torch_miconv.support.files import write_json
from torch_miconv.support.notices import warn_once

FORMAT = 1
_MOST_UNSAVED = 4096
# Where solvers are switched off, a key lists those of these that remain, and so outlives a new solver.
_FIRST_SOLVERS = frozenset((
    "depthwise", "depthwise_sm90", "grouped", "igemm", "igemm_sm90", "igemm_tiled", "igemm_triton", "naive",
    "pointwise", "stem", "winograd",
))  # fmt: skip

_unsaved: dict[Path, "Record"] = {}  # what could not be written still serves this process
_ignored = threading.Event()


class NewerFormatError(ValueError):
    """A later release wrote this."""


class Record(NamedTuple):
    key: dict[str, Any]
    summary: str  # the problem, for people
    solver: str
    config: dict[str, int]
    seconds: float
    mode: str  # how it was found: "measure" or "search"

    @staticmethod
    def parse(data: Any) -> "Record":
        if not isinstance(data, dict) or not isinstance(data.get("format"), int):
            raise ValueError("it is not a tuning record")
        if data["format"] > FORMAT:
            raise NewerFormatError(f"it has format {data['format']}, and this release reads up to {FORMAT}")
        for name, kind in zip(Record._fields, (dict, str, str, dict, float, str), strict=True):
            if not isinstance(data.get(name), kind):
                raise ValueError(f"its {name} is missing or malformed")
        return Record(*(data[name] for name in Record._fields))

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **self._asdict()}


def folder() -> Path:
    return _folder_in(cache_dir())


@functools.cache  # each new shape asks
def _folder_in(cache: Path) -> Path:
    return cache / "tuning"


def _plain(value: Any) -> Any:
    """As JSON holds it. Fields at their defaults are left out, so that adding one keeps old keys valid."""
    if hasattr(value, "_asdict"):
        defaults = value._field_defaults
        fields = value._asdict().items()
        return {name: _plain(item) for name, item in fields if name not in defaults or defaults[name] != item}
    if isinstance(value, tuple):
        return list(value)
    return value if isinstance(value, int | None) else str(value)


def key_of(problem: Problem, options: Options) -> dict[str, Any]:
    """The whole problem, device included, and whatever narrowed the choice."""
    fields = ((field, getattr(problem, field.name)) for field in dataclasses.fields(problem))
    key = {field.name: _plain(value) for field, value in fields if value != field.default}
    if (solvers := set(allowed_solvers(options))) != set(default_solvers()):
        named = names_solvers(options)
        key["solvers"] = sorted(solvers if named else solvers & _FIRST_SOLVERS)
        if not named and (others := set(default_solvers()) - solvers - _FIRST_SOLVERS):
            key["without"] = sorted(others)
    if options.workspace_limit is not None:
        key["workspace_limit"] = options.workspace_limit
    return key


def _path(key: dict[str, Any]) -> Path:
    return folder() / f"{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]}.json"


def _read(path: Path) -> Record | None:
    try:
        return Record.parse(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        pass
    except NewerFormatError:
        warn_once(f"torch_miconv ignores tuning records in {path.parent} that a newer release wrote.")
    except (OSError, ValueError, RecursionError):
        warn_once(
            f"torch_miconv ignores unreadable tuning records in {path.parent}. Tune again to replace them."
        )
    return None


def _is_newer(path: Path) -> bool:
    try:
        Record.parse(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        return isinstance(error, NewerFormatError)
    return False


def write(record: Record) -> bool:
    """Returns False where a newer release's record holds the place. Raises OSError."""
    path = _path(record.key)
    if _is_newer(path):
        return False
    write_json(path, record.as_json())
    return True


def store(problem: Problem, options: Options, choice: Choice, seconds: float, mode: str) -> None:
    record = Record(
        key_of(problem, options), str(problem), choice.solver.name, choice.settings, seconds, mode
    )
    path = _path(record.key)
    _unsaved.pop(path, None)
    try:
        if write(record):
            return
    except OSError as error:
        warn_once(
            f"torch_miconv cannot save tuning results in {folder()} ({error.strerror}), so they last only as "
            "long as this process. Set MICONV_CACHE_DIR to a writable folder."
        )
    _unsaved[path] = record
    for oldest in list(_unsaved)[:-_MOST_UNSAVED]:
        _unsaved.pop(oldest, None)


def lookup(problem: Problem, options: Options, searched: bool = False) -> Choice | None:
    """The stored choice, if its solver still offers that config. With `searched`, only a full search's."""
    if _ignored.is_set() or not (_unsaved or os.access(folder(), os.F_OK)):  # a key is slow to make
        return None
    path = _path(key_of(problem, options))
    record = _unsaved.get(path) or _read(path)
    if (
        record is None
        or record.solver not in allowed_solvers(options, problem.device)
        or record.solver in card_records.faults(problem.device)
        or (searched and record.mode != "search")
    ):
        return None
    solver = solvers_for(problem.device)[record.solver]
    if solver.refusal(problem):
        return None
    configs = (*solver.primary_configs(problem), *solver.spare_configs(problem))
    choices = (Choice(solver, config) for config in configs if config._asdict() == record.config)
    return next((choice for choice in choices if choice.fits(problem, options)), None)


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """For benchmarks: in this block every lookup fails, as on a machine that was never tuned."""
    _ignored.set()
    try:
        yield
    finally:
        _ignored.clear()


def records() -> Iterator[Record]:
    return filter(None, map(_read, sorted(folder().glob("*.json"))))


def clear() -> int:
    """Remove every record but those of a newer format, and what killed writers left. Returns the count."""
    _unsaved.clear()
    card_records.clear()
    paths = [path for path in folder().glob("*.json") if not _is_newer(path)]
    for path in (*paths, *folder().glob("*.draft")):
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
    return len(paths)
