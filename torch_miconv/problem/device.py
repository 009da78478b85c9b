"""Facts about a device, as plain data, so that selection can be tested for hardware that is absent."""

import functools
import os
import platform
from typing import NamedTuple

import torch

from torch_miconv.support.torch_state import has_bf16_dot, request_amx

CPU_ISAS = ("avx512", "avx2", "portable")  # widest first


class Device(NamedTuple):
    type: str  # torch's device type; AMD cards are "cuda" too
    vendor: str = ""  # "nvidia" or "amd" for a GPU
    architecture: str = ""  # "x86_64", "sm_90", "gfx90a"
    cores: int = 1  # PyTorch's thread count, or a GPU's multiprocessors
    isa: str = ""  # one of CPU_ISAS
    bf16_dot: bool = False  # whether that instruction set has a bfloat16 dot product here
    amx: bool = False  # whether AMX's tiles may be used

    @staticmethod
    def of(device: torch.device) -> "Device":
        if device.type == "cpu":
            isa = cpu_isa()
            bf16_dot = isa == "avx512" and has_bf16_dot()
            amx = bf16_dot and wants_amx() and request_amx()
            return Device("cpu", "", platform.machine(), torch.get_num_threads(), isa, bf16_dot, amx)
        if device.type == "cuda":
            return _gpu(torch.cuda.current_device() if device.index is None else device.index)
        return Device(device.type)

    def __str__(self) -> str:
        unit = "threads" if self.type == "cpu" else "multiprocessors"
        return " ".join(
            filter(None, (self.type, self.vendor, self.architecture, self.isa, f"({self.cores} {unit})"))
        )


def supported_cpu_isas() -> tuple[str, ...]:
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return CPU_ISAS[CPU_ISAS.index(capability) :] if capability in CPU_ISAS else ("portable",)


def cpu_isa() -> str:
    supported = supported_cpu_isas()
    wanted = os.environ.get("MICONV_CPU_ISA", "").strip().lower() or supported[0]
    if wanted not in supported:
        raise ValueError(f"MICONV_CPU_ISA={wanted!r}: valid on this processor are {', '.join(supported)}")
    return wanted


def wants_amx() -> bool:
    value = os.environ.get("MICONV_CPU_AMX", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"MICONV_CPU_AMX={value!r}: valid are 0 and 1")
    return value != "0"


@functools.cache
def _gpu(index: int) -> Device:
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return Device("cuda", "amd", card.gcnArchName.partition(":")[0], card.multi_processor_count)
    return Device("cuda", "nvidia", f"sm_{card.major}{card.minor}", card.multi_processor_count)
