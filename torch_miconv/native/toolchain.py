"""The compilers on this machine, and the flags that each target needs."""

import functools
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from torch_miconv.problem.architectures import architecture_of, compiler_flags, gpu_named, gpus_listed
from torch_miconv.problem.device import CPU_ISAS, Device

_ISA_FLAGS = {
    "avx512": ("-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma", "-mf16c"),
    "avx2": ("-mavx2", "-mfma", "-mf16c"),
    "portable": (),
}
HOST_FLAGS = ("-O3", "-std=c++17", "-fvisibility=hidden", "-fno-math-errno", "-Wno-psabi")
_ENGLISH = {"LANGUAGE": "C"}  # for the compilers' messages, which we read
# With the cards that run their code, these are all from sm_80 to sm_121 that a PC or an x86 server may have.
_WHEEL_TARGETS = ("avx2", "avx512", "sm_80", "sm_90", "sm_100", "sm_120")

_which = functools.cache(shutil.which)  # selection asks at each new shape


class BuildError(RuntimeError):
    """A kernel library could not be built."""


def build_targets() -> list[Device]:
    """This CPU and these GPUs. With no GPU in sight, those that PyTorch's own variables for builds name."""
    cpu = Device.of(torch.device("cpu"))
    if gpus := [Device.of(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]:
        return [cpu, *dict.fromkeys(gpus)]
    variable = "PYTORCH_ROCM_ARCH" if torch.version.hip else "TORCH_CUDA_ARCH_LIST"
    listed = os.environ.get(variable, "") if torch.backends.cuda.is_built() else ""
    return [cpu, *gpus_listed(listed, variable)]


def targets_named(names: list[str]) -> list[Device]:
    """From instruction sets and GPU architectures, or `all`. None of them need be present."""
    devices = []
    for name in names:
        if name == "all":
            devices += targets_named(list(_WHEEL_TARGETS))
        elif name in CPU_ISAS:
            widest = name == "avx512"
            devices.append(Device("cpu", "", platform.machine(), 1, name, bf16_dot=widest, amx=widest))
        elif re.fullmatch(r"sm_\d{2,3}|gfx[0-9a-f]{3,4}", name):
            devices.append(gpu_named(name))
        else:
            valid = ", ".join(("all", *CPU_ISAS))
            raise ValueError(f"unknown target {name!r}: valid are {valid}, and GPUs such as sm_80 or gfx90a")
    return devices


def target_name(device: Device) -> str:
    return device.isa or device.architecture


def target_flags(device: Device) -> tuple[str, ...]:
    if device.type == "cpu":
        return (*HOST_FLAGS, *_ISA_FLAGS[device.isa])
    return compiler_flags(device)


def host_compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++"))


@functools.cache
def _toolkit_from_pip() -> str | None:
    """Where NVIDIA's wheels have put nvcc. Those of CUDA 12 have another name, and no nvcc."""
    wheels = importlib.metadata.distributions(name="nvidia-cuda-nvcc")
    found = (file.locate() for wheel in wheels for file in wheel.files or () if file.match("bin/nvcc"))
    return next((str(Path(nvcc).parents[1]) for nvcc in found), None)


def _toolkit_home(vendor: str) -> str | None:
    """From the variables that PyTorch reads, in its order, or else from the `cuda` extra."""
    kit = "ROCM" if vendor == "amd" else "CUDA"
    named = os.environ.get(f"{kit}_HOME") or os.environ.get(f"{kit}_PATH")
    return named or (_toolkit_from_pip() if vendor == "nvidia" else None)


def gpu_compiler(vendor: str) -> str | None:
    name, usual = ("hipcc", "/opt/rocm") if vendor == "amd" else ("nvcc", "/usr/local/cuda")
    home = _toolkit_home(vendor)
    return _which(name, path=f"{home}/bin" if home else f"{os.environ.get('PATH', os.defpath)}:{usual}/bin")


def missing_gpu_compiler(device: Device) -> str:
    need = f"torch_miconv needs a GPU compiler for {device.architecture}."
    if device.vendor == "amd":
        return f"{need} Install ROCm (hipcc), or set ROCM_HOME to it."
    if home := _toolkit_home(device.vendor):
        return f"{need} Install the CUDA toolkit (nvcc) in {home}, or set CUDA_HOME to where it is."
    return (
        f"{need} Install the CUDA toolkit (nvcc), or set CUDA_HOME to it. With a CUDA 13 build of PyTorch, "
        'torch_miconv\'s `cuda` extra brings it: pip install ".[cuda]".'
    )


@functools.cache
def _banner(compiler: str | None) -> str | None:
    """What a compiler says of its version, less the name that it was called by. None if it does not run."""
    if not compiler:
        return None
    try:
        output = subprocess.check_output(
            [compiler, "--version"], env=os.environ | _ENGLISH, stderr=subprocess.DEVNULL, errors="replace"
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return re.sub(r"^\S+ (?=\()", "", output)


def compiler_version(compiler: str) -> str:
    version = re.search(r"\d+\.\d+\.\d+", _banner(compiler) or "")
    return version[0] if version else "unknown version"


def _obstacle(device: Device | None) -> str | None:
    """Why this host cannot build for `device`, or the Python binding if None."""
    if not host_compiler():
        return (
            f"torch_miconv compiles its kernels at first use, and the C++ compiler "
            f"{os.environ.get('CXX', 'c++')!r} was not found. Install g++ (`apt install g++` or "
            "`dnf install gcc-c++`), or set CXX to a compiler."
        )
    if device is None and not Path(sysconfig.get_path("include"), "Python.h").exists():
        return (
            "torch_miconv compiles its kernels at first use, and Python.h was not found. Install Python's "
            "headers (`apt install python3-dev` or `dnf install python3-devel`)."
        )
    if device is None or device.type != "cuda":
        return None
    if not (compiler := gpu_compiler(device.vendor)):
        return missing_gpu_compiler(device)
    release = re.search(r"release (\d+)\.(\d+)", _banner(compiler) or "")
    least = architecture_of(device).least_nvcc
    if release and (int(release[1]), int(release[2])) < least:
        return (
            f"torch_miconv needs nvcc {least[0]}.{least[1]} or later for {device.architecture}, and "
            f"{compiler} is {release[1]}.{release[2]}. Install a newer CUDA toolkit, or set CUDA_HOME to one."
        )
    return None


def identity(device: Device | None) -> tuple[str | None, ...] | None:
    """The versions of the compilers and C library that build for `device` here. None if they cannot."""
    if _obstacle(device):
        return None
    vendor = device.vendor if device else ""
    banners = [_banner(host_compiler()), *([_banner(gpu_compiler(vendor))] if vendor else [])]
    if None in banners:
        return None
    if vendor == "nvidia":  # nvcc hands its host code to this one
        banners.append(_banner(shutil.which(os.environ.get("CC", "gcc"))))
    return (*banners, *platform.libc_ver())


def build_environment(device: Device | None) -> dict[str, str]:
    """The environment in which cpp_extension builds for `device`, or for the Python binding if None."""
    import ninja

    if obstacle := _obstacle(device):
        raise BuildError(obstacle)
    # A virtual environment that was never activated has no ninja on its PATH.
    environment = {**os.environ, **_ENGLISH, "PATH": os.pathsep.join([*os.get_exec_path(), ninja.BIN_DIR])}
    if device and device.vendor == "amd":
        environment["PYTORCH_ROCM_ARCH"] = device.architecture  # its entries are built besides our flag's
    elif device and device.vendor == "nvidia":
        environment["CUDA_HOME"] = _toolkit_home("nvidia") or _cuda_home(str(gpu_compiler("nvidia")))
    return environment


def cuda_runtime(folder: Path, pattern: str = "libcudart.so.*") -> list[Path]:
    """The copies of CUDA's runtime there, under the names that libraries ask for, the oldest first."""
    return sorted(path for path in folder.glob(pattern) if re.fullmatch(r"libcudart\.so\.\d+", path.name))


def _cuda_home(nvcc: str) -> str:
    """Ask nvcc where it lives: cpp_extension goes by its path, which a wrapper script or link defeats."""
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True)
    here = re.search(r"^#\$ _HERE_=(.+)$", plan.stderr, re.MULTILINE)
    if not here:
        raise BuildError(
            f"{nvcc} does not work. Reinstall the CUDA toolkit, or set CUDA_HOME.\n{plan.stderr}"
        )
    return str(Path(here[1]).parent)
