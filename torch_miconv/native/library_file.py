"""A compiled library on disk, which ends in a digest of its name and its bytes.

The dynamic loader ignores that seal. It trusts the rest, so a damaged library would crash the process.
"""

import ctypes
import hashlib
import os
from pathlib import Path

_SEAL_BYTES = hashlib.sha256().digest_size


def _seal(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def publish(draft: Path, library: Path) -> None:
    """Seal what the linker wrote, and rename it into place."""
    _finish(draft, _seal(library.name, draft.read_bytes()), library)


def place_copy(original: Path, draft: Path, copy: Path) -> None:
    """Of another maker's library, unchanged."""
    content = original.read_bytes()
    if not copy.exists() or copy.read_bytes() != content:
        _finish(draft, content, copy)


def _finish(draft: Path, ending: bytes, library: Path) -> None:
    with draft.open("ab") as file:
        file.write(ending)
        file.flush()
        os.fsync(file.fileno())  # a network file system may report a full disk no sooner
    draft.replace(library)


def is_whole(library: Path) -> bool:
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return content[-_SEAL_BYTES:] == _seal(library.name, content[:-_SEAL_BYTES])


def fault(library: Path) -> str | None:
    """Why a library from any host cannot run here, such as for want of a newer C++ runtime."""
    if not is_whole(library):
        return f"{library} is damaged."
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        return f"{library} does not load here ({error})."
    return None
