"""Builds csrc/ into small shared libraries, on demand, and loads them.

A library's file name holds a digest of all that it was made from, and the file appears by an atomic rename.
So a file that exists is whole and current, whatever was killed, upgraded or run at the same time.
"""

import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from torch_miconv import toolchain
from torch_miconv.device import Device

PACKAGE = Path(__file__).parent
CSRC = PACKAGE / "csrc"
PREBUILT = PACKAGE / "prebuilt"  # filled by setup.py in an ahead-of-time build


class Unit(NamedTuple):
    """One source file, compiled for one target into one library."""

    name: str
    source: str  # relative to csrc/
    flags: tuple[str, ...]
    device: Device | None  # None for the binding

    @staticmethod
    def of(
        source: str, device: Device, dtype: torch.dtype | None = None, flags: tuple[str, ...] = ()
    ) -> "Unit":
        """With a dtype, the source sees its element type as MICONV_ELEMENT."""
        parts = [Path(source).stem, toolchain.target_name(device)]
        if dtype is not None:
            parts.append(str(dtype).removeprefix("torch."))
            flags = (*flags, f"-DMICONV_ELEMENT={_ELEMENT_TYPES[dtype]}")
        return Unit(
            "_".join(parts), source, (*toolchain.target_flags(device), *flags), device._replace(cores=1)
        )


_ELEMENT_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
}
BINDING = Unit("miconv_binding", "binding.cpp", (*toolchain.HOST_FLAGS, "-O1"), None)


def cache_dir() -> Path:
    chosen = os.environ.get("MICONV_CACHE_DIR")
    return _folder(chosen or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/torch_miconv")


@functools.cache  # each new shape asks
def _folder(name: str) -> Path:
    return Path(name).expanduser().absolute()


def kernel_folder() -> Path:
    return cache_dir() / "kernels"


@functools.cache
def variants(table: str) -> tuple[tuple[int, ...], ...]:
    """The rows `VARIANT(1, 2, ...)` of a table in csrc/, which a kernel file includes to instantiate."""
    rows = re.findall(r"^VARIANT\((.*?)\)", (CSRC / table).read_text(encoding="utf-8"), re.MULTILINE)
    return tuple(tuple(map(int, row.split(","))) for row in rows)


def _sources(source: str, found: dict[str, str]) -> dict[str, str]:
    """The text of a source and of each file of ours that it includes. Includes are relative to csrc/."""
    if source not in found:
        found[source] = (CSRC / source).read_text(encoding="utf-8")
        for header in re.findall(r'^\s*#\s*include "(.+)"', found[source], re.MULTILINE):
            _sources(header, found)
    return found


def _sources_of(unit: Unit) -> dict[str, str]:
    found = _sources(unit.source, {})
    for flag in unit.flags:
        if flag.startswith("--include="):
            _sources(flag.removeprefix("--include="), found)
    return found


def _file_name(unit: Unit) -> str:
    recipe = (
        _sources_of(unit),
        unit.flags,
        str(torch.__version__),
        sysconfig.get_config_var("SOABI"),
    )
    return f"{unit.name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.so"


def built(unit: Unit) -> Path | None:
    """The unit's library, if a current one exists."""
    name = _file_name(unit)
    return next((path for path in (PREBUILT / name, kernel_folder() / name) if path.exists()), None)


def _compile(unit: Unit, environment: dict[str, str]) -> None:
    import filelock

    library = kernel_folder() / _file_name(unit)
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(library.with_suffix(".lock")).acquire()
    except OSError as error:
        raise toolchain.BuildError(
            f"cannot write to torch_miconv's cache ({error}). Set MICONV_CACHE_DIR to a writable folder."
        ) from None
    with lock:
        if library.exists():
            return
        for abandoned in library.parent.glob(f"{library.stem}.build-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"{library.stem}.build-", dir=library.parent) as folder:
            # A private copy, because a ROCm build of PyTorch writes hipified files beside the sources.
            root = Path(folder, "csrc")
            for name, text in _sources_of(unit).items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_text(text, encoding="utf-8")
            script = [sys.executable, "-P", str(PACKAGE / "_compile.py")]
            command = [*script, unit.name, str(root / unit.source), str(root), folder, *unit.flags]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise toolchain.BuildError(f"compiling {unit.name} failed:\n{done.stdout}{done.stderr}")
            Path(folder, f"{unit.name}.so").replace(library)


def build(units: Iterable[Unit]) -> None:
    """Compile, side by side, those of the units that have no current library."""
    missing = [unit for unit in dict.fromkeys(units) if not built(unit)]
    if not missing:
        return
    from tqdm import tqdm

    environments = [toolchain.build_environment(unit.device) for unit in missing]
    names = ", ".join(unit.name for unit in missing) if len(missing) <= 4 else "kernels"
    notice = f"torch_miconv: compiling {names} (once)"
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = pool.map(_compile, missing, environments)
        list(tqdm(jobs, notice, len(missing), bar_format="{desc} {n}/{total} [{elapsed}]"))


_libraries: dict[Unit, str] = {}


def libraries(units: list[Unit]) -> list[str]:
    """The path of each unit's library, built first where need be."""
    if new := [unit for unit in (BINDING, *units) if unit not in _libraries]:
        build(new)
        _libraries.update((unit, os.path.realpath(str(built(unit)))) for unit in new)
    return [_libraries[unit] for unit in units]


def loaded_units() -> list[Unit]:
    return list(_libraries)


@functools.cache
def binding() -> ModuleType:
    spec = importlib.util.spec_from_file_location(BINDING.name, libraries([BINDING])[0])
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
