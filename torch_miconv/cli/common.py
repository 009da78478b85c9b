"""What several commands need."""

import argparse
import contextlib
import re
from pathlib import Path

import torch

from torch_miconv.support import text


class UsageError(Exception):
    """The request cannot be met. The message is all that the user needs."""


def positive(value: str) -> int:
    if not value.isdecimal() or not int(value):
        raise argparse.ArgumentTypeError(f"{value!r} is not a positive whole number")
    return int(value)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def open_device(name: str | None) -> torch.device:
    name = (name or ("cuda" if torch.cuda.is_available() else "cpu")).lower()
    if name == "cpu":
        return torch.device(name)
    if not (gpu := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise UsageError(f"unknown device {name!r}: valid are cpu, cuda and cuda:N")
    index, count = int(gpu[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise UsageError(f"cannot use {name}: PyTorch sees {count} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def require_memory(needed_bytes: int, device: torch.device) -> None:
    """Linux grants more memory than it has, and then kills the process, so ask before allocating."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes = torch.cuda.mem_get_info(device)[0]
    else:
        free_bytes = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
        with contextlib.suppress(OSError, ValueError):  # a container's limit, if there is one
            free_bytes = min(free_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if needed_bytes > free_bytes:
        raise UsageError(
            f"too large: needs {text.size(needed_bytes)} of memory, and {device} has {text.size(free_bytes)}"
        )
