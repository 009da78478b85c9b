"""What each GPU architecture offers, and how to compile for it."""

import re
from typing import NamedTuple

from torch_miconv.problem.device import Device


class Architecture(NamedTuple):
    wave_size: int
    shared_kib: int  # the most that one thread block can have
    matrix_instruction: str = ""  # its name in assembly
    matrix_types: tuple[str, ...] = ()  # that Triton multiplies with it
    code_suffix: str = ""  # of the compiler's target
    least_nvcc: tuple[int, int] = (0, 0)  # the oldest release that compiles our sources for it
    elder: str = ""  # an older architecture whose machine code it runs


_HALVES = ("float16", "bfloat16")
_TENSOR_CORES = (*_HALVES, "tf32")

ARCHITECTURES = {
    "gfx803": Architecture(64, 64),
    "gfx900": Architecture(64, 64),
    "gfx906": Architecture(64, 64),
    "gfx908": Architecture(64, 64, "v_mfma", (*_HALVES, "float32")),
    "gfx90a": Architecture(64, 64, "v_mfma", (*_HALVES, "float32")),
    "gfx942": Architecture(64, 64, "v_mfma", (*_HALVES, "float32")),
    "gfx950": Architecture(64, 160, "v_mfma", (*_HALVES, "float32")),
    "gfx1030": Architecture(32, 64),
    "gfx1100": Architecture(32, 64, "v_wmma", _HALVES),
    "gfx1101": Architecture(32, 64, "v_wmma", _HALVES),
    "gfx1102": Architecture(32, 64, "v_wmma", _HALVES),
    "gfx1151": Architecture(32, 64, "v_wmma", _HALVES),
    "gfx1200": Architecture(32, 64, "v_wmma", _HALVES),
    "gfx1201": Architecture(32, 64, "v_wmma", _HALVES),
    "sm_75": Architecture(32, 64, "mma.sync"),
    "sm_80": Architecture(32, 163, "mma.sync", _TENSOR_CORES),
    "sm_86": Architecture(32, 99, "mma.sync", _TENSOR_CORES, elder="sm_80"),
    "sm_87": Architecture(32, 163, "mma.sync", _TENSOR_CORES),
    "sm_89": Architecture(32, 99, "mma.sync", _TENSOR_CORES, elder="sm_80"),
    "sm_90": Architecture(32, 227, "wgmma", _TENSOR_CORES, "a", (12, 5)),  # only the "a" variant has wgmma
    "sm_100": Architecture(32, 227, "tcgen05.mma", _TENSOR_CORES, least_nvcc=(12, 8)),
    "sm_103": Architecture(32, 227, "tcgen05.mma", _TENSOR_CORES, least_nvcc=(12, 9), elder="sm_100"),
    "sm_110": Architecture(32, 227, "tcgen05.mma", _TENSOR_CORES, least_nvcc=(13, 0)),
    "sm_120": Architecture(32, 99, "mma.sync", _TENSOR_CORES, least_nvcc=(12, 8)),
    "sm_121": Architecture(32, 99, "mma.sync", _TENSOR_CORES, least_nvcc=(12, 9), elder="sm_120"),
}

# The names that PyTorch takes in TORCH_CUDA_ARCH_LIST. `native` is the visible cards, so it adds none.
_FAMILIES = {
    "native": (),
    "Kepler": (35,),
    "Kepler+Tesla": (37,),
    "Maxwell": (50, 52),
    "Maxwell+Tegra": (53,),
    "Pascal": (60, 61),
    "Volta": (70,),
    "Volta+Tegra": (72,),
    "Turing": (75,),
    "Ampere": (80, 86),
    "Ampere+Tegra": (87,),
    "Ada": (89,),
    "Hopper": (90,),
    "Blackwell": (100, 103, 120, 121),
    "Blackwell+Tegra": (110,),
    "Rubin": (107,),
}


def architecture_of(device: Device) -> Architecture:
    """An unknown card is credited with no more than the portable kernels need."""
    return ARCHITECTURES.get(device.architecture, Architecture(32, 64))


def gpu_named(architecture: str, cores: int = 1) -> Device:
    return Device("cuda", "amd" if architecture.startswith("gfx") else "nvidia", architecture, cores)


def gpus_listed(listed: str, variable: str) -> list[Device]:
    """The distinct cards in the value of TORCH_CUDA_ARCH_LIST or PYTORCH_ROCM_ARCH."""
    names: list[str] = []
    for word in re.findall(r"[^\s;,]+", listed):
        entry = word.removesuffix("+PTX")
        if entry in _FAMILIES:
            names += (f"sm_{number}" for number in _FAMILIES[entry])
        elif parts := re.fullmatch(r"(gfx\w+)(?::\w+[-+])*|(\d+)\.(\d)[af]?", entry):
            names.append(parts[1] or f"sm_{parts[2]}{parts[3]}")
        else:
            raise ValueError(f"cannot read {word!r} in {variable}: entries look like 9.0, Hopper or gfx90a")
    return [gpu_named(name) for name in dict.fromkeys(names)]


def compiler_flags(device: Device) -> tuple[str, ...]:
    if device.vendor == "amd":
        return (
            "-O3",
            "-std=c++17",
            "-fvisibility=hidden",
            f"--offload-arch={device.architecture}",
            "--include=gpu/common/hip.h",
        )
    code = device.architecture.removeprefix("sm_") + architecture_of(device).code_suffix
    return (
        "-O3",
        "-std=c++17",
        "-Xcompiler=-fvisibility=hidden",
        f"-gencode=arch=compute_{code},code=sm_{code}",
    )
