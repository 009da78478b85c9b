"""What has been learnt on a card whose kernels we have not measured: a JSON file for each audition.

An audition covers one solver in one direction and precision, as a kernel library does. It lapses with the
solver's sources and with the version of PyTorch. No fault here may stop a job.
"""

import contextlib
import functools
import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_miconv.native import extension, toolchain
from torch_miconv.problem import Problem
from torch_miconv.problem.device import Device
from torch_miconv.solvers.base import Solver
from torch_miconv.solvers.registry import solvers_for
from torch_miconv.support.files import write_json
from torch_miconv.support.notices import warn_once

MEASURED_ARCHITECTURES = ("sm_90",)


class Timing(NamedTuple):
    """Seconds, summed over the timed layers of a class."""

    estimated: float
    ours: float
    stock: float
    seconds_per_byte: float  # of a copy, for each byte that it reads or writes


class Audition(NamedTuple):
    solver: str
    direction: str
    precision: str
    checked: int = 0  # how many problems agreed with `naive`
    fault: str | None = None
    timings: dict[str, Timing] | None = None  # by class. None until they are wanted.


def is_unmeasured(device: Device) -> bool:
    return device.type == "cuda" and device.architecture not in MEASURED_ARCHITECTURES


def subject_of(solver: Solver[Any], problem: Problem) -> tuple[str, str, str]:
    precision = "tf32" if problem.tf32 else str(problem.dtype).removeprefix("torch.")
    return solver.name, str(problem.direction), precision


def _folder(device: Device) -> Path:
    card = f"{toolchain.target_name(device)}-{device.cores}"
    return extension.cache_dir() / "cards" / f"{card}-torch-{torch.__version__}"


@functools.cache
def _sources(name: str, device: Device) -> str:
    return extension.digest_of_sources(solvers_for(device)[name].units(device))


def _read(path: Path, device: Device) -> Audition | None:
    """A record that is damaged or has lapsed is made again."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        data = json.loads(path.read_bytes())
        solver, direction, precision = map(str, data["subject"])
        found = Audition(solver, direction, precision, int(data["checked"]), data["fault"])
        if data["timings"] is not None:
            timings = {name: Timing(*map(float, values)) for name, values in data["timings"].items()}
            found = found._replace(timings={name: each for name, each in timings.items() if min(each) > 0})
        return found if data["sources"] == _sources(found.solver, device) else None
    return None


@functools.cache
def auditions(device: Device) -> dict[tuple[str, str, str], Audition]:
    """By their subjects. The folder is read once in a process."""
    found = (_read(path, device) for path in sorted(_folder(device).glob("*.json")))
    return {each[:3]: each for each in found if each}


def store(device: Device, audition: Audition) -> None:
    subject = audition[:3]
    auditions(device)[subject] = audition
    data = {"subject": subject, "sources": _sources(audition.solver, device)}
    data |= {name: getattr(audition, name) for name in ("checked", "fault", "timings")}
    try:
        write_json(_folder(device) / f"{'-'.join(subject)}.json", data)
    except OSError as error:
        warn_once(
            f"torch_miconv cannot save its checks of this card in {_folder(device)} ({error.strerror}), so "
            "each process repeats them. Set MICONV_CACHE_DIR to a writable folder."
        )


def faults(device: Device) -> dict[str, str]:
    """The solvers that have failed a check on this card, and how."""
    found = tuple(auditions(device).values()) if is_unmeasured(device) else ()
    return {each.solver: each.fault for each in found if each.fault}


def clear() -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(extension.cache_dir() / "cards")
    auditions.cache_clear()
