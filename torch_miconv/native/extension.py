"""Builds csrc/ into small shared libraries, on demand, and loads them.

A library's file name holds a digest of all that it was made from, and the file appears by an atomic rename.
So it is current, whatever was killed, upgraded or run at the same time. One that is damaged is rebuilt.
"""

import contextlib
import errno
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
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from torch_miconv.native import library_file, toolchain
from torch_miconv.problem.architectures import architecture_of
from torch_miconv.problem.device import Device

PACKAGE = Path(__file__).parents[1]
CSRC = PACKAGE / "csrc"
PREBUILT = PACKAGE / "prebuilt"  # filled by setup.py in an ahead-of-time build

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_NEARLY_FULL_BYTES = 16 << 20  # some tools fail on a full disk without saying so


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

    def elder(self) -> "Unit | None":
        """The same for an older GPU architecture, if this one runs that one's code."""
        if self.device is None or not (architecture := architecture_of(self.device).elder):
            return None
        device = self.device._replace(architecture=architecture)
        swapped = dict(zip(*map(toolchain.target_flags, (self.device, device)), strict=True))
        name = self.name.replace(self.device.architecture, architecture)
        return Unit(name, self.source, tuple(swapped.get(flag, flag) for flag in self.flags), device)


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


def _digest(recipe: object) -> str:
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]


def digest_of_sources(units: Iterable[Unit]) -> str:
    found: dict[str, str] = {}
    for unit in units:
        _sources(unit.source, found)
    return _digest(found)


def _stem(unit: Unit) -> str:
    """The part of a library's name that is the same whichever compilers made it."""
    # Only the binding knows Python. Of PyTorch it takes one function, whose ABI is stable.
    python = sysconfig.get_config_var("SOABI") if unit.device is None else None
    return f"{unit.name}-{_digest((_sources_of(unit), unit.flags, python))}"


def _own_library(unit: Unit) -> Path:
    """Where this host's compilers put the unit."""
    return kernel_folder() / f"{_stem(unit)}-{_digest(toolchain.identity(unit.device))}.so"


def _by_any_compiler(unit: Unit, folder: Path) -> list[Path]:
    stems = map(_stem, filter(None, (unit, unit.elder()))) if os.path.isdir(folder) else ()
    return [path for stem in stems for path in sorted(folder.glob(f"{stem}-*.so"))]


def _first_that_loads(unit: Unit, folder: Path) -> Path | None:
    return next((path for path in _by_any_compiler(unit, folder) if not library_file.fault(path)), None)


def built(unit: Unit) -> Path | None:
    """The unit's library, if a current and whole one exists.

    Another compiler's serves where it came with the package, or where this host cannot make its own. So does
    one for an elder architecture.
    """
    if prebuilt := _first_that_loads(unit, PREBUILT):
        return prebuilt
    if not toolchain.identity(unit.device):
        return _first_that_loads(unit, kernel_folder())
    library = _own_library(unit)
    return library if library_file.is_whole(library) else None


def _no_room(cause: str) -> toolchain.BuildError:
    return toolchain.BuildError(
        f"torch_miconv ran out of disk space while compiling into {kernel_folder()}. Free some, or set "
        f"MICONV_CACHE_DIR (and TMPDIR, for the compiler's own files) to a folder that has room.\n{cause}"
    )


@contextlib.contextmanager
def _cache_errors_explained() -> Iterator[None]:
    try:
        yield
    except (OSError, NotImplementedError) as error:  # the second is how older filelocks report ENOSYS
        code = getattr(error, "errno", errno.ENOSYS)
        if code in _NO_ROOM:
            raise _no_room(str(error)) from None
        verb, folder = (
            ("lock", "folder on a file system that has locks, such as a local disk")
            if code in _NO_LOCKS
            else ("write to", "writable folder")
        )
        raise toolchain.BuildError(
            f"cannot {verb} torch_miconv's cache, {kernel_folder()} ({error}). "
            f"Set MICONV_CACHE_DIR to a {folder}."
        ) from None


def _compile_in(folder: str, unit: Unit, environment: dict[str, str]) -> Path:
    # A private copy, because a ROCm build of PyTorch writes hipified files beside the sources.
    root = Path(folder, "csrc")
    for name, text in _sources_of(unit).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    script = [sys.executable, "-P", str(PACKAGE / "native" / "_compile.py")]
    command = [*script, unit.name, str(root / unit.source), str(root), folder, *unit.flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if not done.returncode:
        return Path(folder, f"{unit.name}.so")
    output = done.stdout + done.stderr
    if said := [line for line in output.splitlines() if any(os.strerror(code) in line for code in _NO_ROOM)]:
        raise _no_room(said[0])
    if shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES:
        raise _no_room(output)
    raise toolchain.BuildError(f"compiling {unit.name} failed:\n{output}")


def _link_runtime(folder: Path, unit: Unit, environment: dict[str, str]) -> None:
    """A library finds the CUDA runtime that it was linked against beside itself, whichever PyTorch has."""
    if unit.device is None or unit.device.vendor != "nvidia":
        return
    for runtime in toolchain.cuda_runtime(Path(environment["CUDA_HOME"]), "lib*/libcudart.so.*")[-1:]:
        for name in (runtime.name, "libcudart.so"):  # the linker's name for it, which NVIDIA's wheels lack
            (folder / name).symlink_to(runtime.absolute())
        library_file.place_copy(runtime, folder / "runtime", folder.parent / runtime.name)


def _compile(unit: Unit, environment: dict[str, str]) -> None:
    import filelock

    library = _own_library(unit)
    with _cache_errors_explained():
        library.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(library.with_suffix(".lock")):
            if library_file.is_whole(library):
                return
            for abandoned in library.parent.glob(f"{library.stem}.build-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=f"{library.stem}.build-", dir=library.parent) as folder:
                _link_runtime(Path(folder), unit, environment)
                library_file.publish(_compile_in(folder, unit, environment), library)


def _environment(unit: Unit) -> dict[str, str]:
    """A host that cannot compile is also told what is wrong with the libraries that it was given."""
    try:
        return toolchain.build_environment(unit.device)
    except toolchain.BuildError as error:
        given = (*_by_any_compiler(unit, PREBUILT), *_by_any_compiler(unit, kernel_folder()))
        faults = filter(None, map(library_file.fault, given))
        raise toolchain.BuildError(" ".join([*faults, str(error)])) from None


def build(units: Iterable[Unit]) -> None:
    """Compile, side by side, those of the units that have no current library."""
    missing = [unit for unit in dict.fromkeys(units) if not built(unit)]
    if not missing:
        return
    from tqdm import tqdm

    environments = [_environment(unit) for unit in missing]
    names = ", ".join(unit.name for unit in missing) if len(missing) <= 4 else "kernels"
    notice = f"torch_miconv: compiling {names} (once)"
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = pool.map(_compile, missing, environments)
        list(tqdm(jobs, notice, len(missing), bar_format="{desc} {n}/{total} [{elapsed}]"))


def ship(units: Iterable[Unit], folder: Path) -> None:
    """Build the units, and fill a new folder with their libraries and the runtime that those need."""
    build(units := list(units))
    folder.mkdir()
    for unit in units:
        library = Path(str(built(unit)))
        on_nvidia = unit.device and unit.device.vendor == "nvidia"
        for path in (library, *(toolchain.cuda_runtime(library.parent) if on_nvidia else ())):
            shutil.copy(path, folder)


_libraries: dict[Unit, str] = {}


def libraries(units: list[Unit]) -> list[str]:
    """The path of each unit's library, built first where need be."""
    if new := {unit: built(unit) for unit in (BINDING, *units) if unit not in _libraries}:
        build(unit for unit, path in new.items() if not path)
        _libraries.update((unit, os.path.realpath(str(path or built(unit)))) for unit, path in new.items())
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
