"""What each GPU architecture offers, and how to compile for it."""

from typing import NamedTuple

from torch_miconv.device import Device


class Architecture(NamedTuple):
    wave_size: int
    shared_kib: int  # the most that one thread block can have
    matrix_instruction: str = ""  # its name in assembly
    matrix_types: tuple[str, ...] = ()  # that Triton multiplies with it
    code_suffix: str = ""  # of the compiler's target


_HALVES = ("float16", "bfloat16")
_TENSOR_CORES = (*_HALVES, "tf32")

ARCHITECTURES = {
    "gfx803": Architecture(64, 64),
    "gfx900": Architecture(64, 64),
    "gfx906": Architecture(64, 64),
    "gfx908": Architecture(64, 64, "v_mfma", (*_HALVES, "float32")),
    "gfx90a": Architecture(64, 64, "v_mfma", (*_HALVES, "float32")),
    "gfx942": Architecture(64, 64, "v_mfma", (*_HALVES, "float32")),
    "gfx1030": Architecture(32, 64),
    "gfx1100": Architecture(32, 64, "v_wmma", _HALVES),
    "gfx1201": Architecture(32, 64, "v_wmma", _HALVES),
    "sm_75": Architecture(32, 64, "mma.sync"),
    "sm_80": Architecture(32, 163, "mma.sync", _TENSOR_CORES),
    "sm_86": Architecture(32, 99, "mma.sync", _TENSOR_CORES),
    "sm_87": Architecture(32, 163, "mma.sync", _TENSOR_CORES),
    "sm_89": Architecture(32, 99, "mma.sync", _TENSOR_CORES),
    "sm_90": Architecture(32, 227, "wgmma", _TENSOR_CORES, "a"),  # wgmma exists only in the "a" variant
    "sm_100": Architecture(32, 227, "tcgen05.mma", _TENSOR_CORES),
    "sm_120": Architecture(32, 99, "mma.sync", _TENSOR_CORES),
}


def architecture_of(device: Device) -> Architecture:
    """An unknown card is credited with no more than the portable kernels need."""
    return ARCHITECTURES.get(device.architecture, Architecture(32, 64))


def gpu_named(architecture: str, cores: int = 1) -> Device:
    return Device("cuda", "amd" if architecture.startswith("gfx") else "nvidia", architecture, cores)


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
