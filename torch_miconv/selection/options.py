"""The user's say in selection."""

import contextlib
import contextvars
import operator
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from torch_miconv.problem.device import Device, cpu_isa, wants_amx
from torch_miconv.selection import card_records
from torch_miconv.solvers.registry import solver_names
from torch_miconv.support import torch_state

FIND_MODES = ("heuristic", "measure", "search")


class Options(NamedTuple):
    """None leaves a field to its environment variable, and then to its default."""

    solvers: tuple[str, ...] | None = None
    find: str | None = None
    workspace_limit: int | None = None


_current = contextvars.ContextVar("miconv_options", default=Options())  # noqa: B039
current_options = _current.get


def one_of(valid: tuple[str, ...], value: object, source: str) -> str:
    name = str(value).strip().lower()
    if name not in valid:
        raise ValueError(f"unknown value {value!r} for {source}: valid are {', '.join(valid)}")
    return name


def default_solvers() -> tuple[str, ...]:
    return tuple(name for name in solver_names() if name != "torch")


def _listed_solvers() -> tuple[list[str], list[str]]:
    """MICONV_SOLVERS names solvers, or with a minus switches them off."""
    named: list[str] = []
    removed: list[str] = []
    for item in os.environ.get("MICONV_SOLVERS", "").replace(",", " ").split():
        name = one_of(solver_names(), item.removeprefix("-"), "MICONV_SOLVERS")
        (removed if item[0] == "-" else named).append(name)
    return named, removed


def names_solvers(options: Options) -> bool:
    return bool(options.solvers or _listed_solvers()[0])


def heeds_timings(options: Options, device: Device) -> bool:
    """Whether what was timed on an unmeasured card has a say. Stock is timed on cuDNN or MIOpen alone."""
    return (
        card_records.is_unmeasured(device)
        and not (names_solvers(options) or torch_state.deterministic())
        and torch.backends.cudnn.enabled
    )


def allowed_solvers(options: Options, device: Device | None = None) -> tuple[str, ...]:
    """`torch` is off unless it is named, or may be the faster on this device. Its workspace is unknown."""
    if options.solvers:
        return options.solvers
    named, removed = _listed_solvers()
    with_stock = device and options.workspace_limit is None and heeds_timings(options, device)
    names = named or (solver_names() if with_stock else default_solvers())
    return tuple(name for name in names if name not in removed)


def find_mode(options: Options) -> str:
    if options.find:
        return options.find
    if value := os.environ.get("MICONV_FIND", "").strip():
        return one_of(FIND_MODES, value, "MICONV_FIND")
    return "measure" if torch_state.cudnn_benchmark() else "heuristic"


def logs_commands() -> bool:
    value = os.environ.get("MICONV_LOG", "").strip()
    return bool(value and one_of(("commands",), value, "MICONV_LOG"))


def check_environment() -> None:
    """Raise now for any variable that would raise at its first use."""
    allowed_solvers(Options())
    find_mode(Options())
    logs_commands()
    cpu_isa()
    wants_amx()


@contextlib.contextmanager
def options(
    *, solvers: str | Iterable[str] | None = None, find: str | None = None, workspace_limit: int | None = None
) -> Iterator[None]:
    """Steer selection for the calls in a `with` block, and for their backward passes.

    Args:
        solvers: the names of the solvers to choose among.
        find: "heuristic", "measure" or "search".
        workspace_limit: the most bytes of temporary memory that one convolution may take.

    An argument left at None keeps the value that it has outside the block.
    """
    chosen = current_options()
    if solvers is not None:
        names = solvers.split(",") if isinstance(solvers, str) else solvers
        chosen = chosen._replace(solvers=tuple(one_of(solver_names(), name, "solvers") for name in names))
        if not chosen.solvers:
            raise ValueError(f"solvers is empty: name at least one of {', '.join(solver_names())}")
    if find is not None:
        chosen = chosen._replace(find=one_of(FIND_MODES, find, "find"))
    if workspace_limit is not None:
        if operator.index(workspace_limit) < 0:
            raise ValueError(f"workspace_limit is a count of bytes, and cannot be {workspace_limit}")
        chosen = chosen._replace(workspace_limit=operator.index(workspace_limit))
    token = _current.set(chosen)
    try:
        # A compiled backward pass reads the options as it runs, which on a GPU would be in another thread.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _current.reset(token)
