"""The compilers on this machine, and the flags that each target needs."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from torch_miconv.architectures import compiler_flags, gpu_named
from torch_miconv.device import Device

_ISA_FLAGS = {
    "avx512": ("-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma", "-mf16c"),
    "avx2": ("-mavx2", "-mfma", "-mf16c"),
    "portable": (),
}
HOST_FLAGS = ("-O3", "-std=c++17", "-fvisibility=hidden", "-fno-math-errno", "-Wno-psabi")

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
    for name in re.findall(r"[^\s;,]+", listed):
        if not (parts := re.fullmatch(r"(gfx\w+)|(\d+)\.(\d)[af]?(?:\+PTX)?", name)):
            raise ValueError(f"cannot read {name!r} in {variable}: architectures look like 9.0 or gfx90a")
        gpus.append(gpu_named(parts[1] or f"sm_{parts[2]}{parts[3]}"))
    return [cpu, *dict.fromkeys(gpus)]


def target_name(device: Device) -> str:
    return device.isa or device.architecture


def target_flags(device: Device) -> tuple[str, ...]:
    if device.type == "cpu":
        return (*HOST_FLAGS, *_ISA_FLAGS[device.isa])
    return compiler_flags(device)


def host_compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++"))


def gpu_compiler(vendor: str) -> str | None:
    name, variable, usual = (
        ("hipcc", "ROCM_HOME", "/opt/rocm") if vendor == "amd" else ("nvcc", "CUDA_HOME", "/usr/local/cuda")
    )
    home = os.environ.get(variable)
    return _which(name, path=f"{home}/bin" if home else f"{os.environ.get('PATH', os.defpath)}:{usual}/bin")


def missing_gpu_compiler(device: Device) -> str:
    kit, variable = (
        ("ROCm (hipcc)", "ROCM_HOME") if device.vendor == "amd" else ("the CUDA toolkit (nvcc)", "CUDA_HOME")
    )
    need = f"torch_miconv needs a GPU compiler for {device.architecture}"
    return f"{need}. Install {kit}, or set {variable} to it."


def compiler_version(compiler: str) -> str:
    output = subprocess.run([compiler, "--version"], capture_output=True, text=True, errors="replace").stdout
    version = re.search(r"\d+\.\d+\.\d+", output)
    return version[0] if version else "unknown version"


def build_environment(device: Device | None) -> dict[str, str]:
    """The environment in which cpp_extension builds for `device`, or for the Python binding if None."""
    import ninja

    if not host_compiler():
        raise BuildError(
            f"torch_miconv compiles its kernels at first use, and the C++ compiler "
            f"{os.environ.get('CXX', 'c++')!r} was not found. Install g++ (`apt install g++` or "
            "`dnf install gcc-c++`), or set CXX to a compiler."
        )
    if device is None and not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError(
            "torch_miconv compiles its kernels at first use, and Python.h was not found. Install Python's "
            "headers (`apt install python3-dev` or `dnf install python3-devel`)."
        )
    # A virtual environment that was never activated has no ninja on its PATH.
    environment = {**os.environ, "PATH": os.pathsep.join([*os.get_exec_path(), ninja.BIN_DIR])}
    if device is not None and device.type == "cuda":
        compiler = gpu_compiler(device.vendor)
        if not compiler:
            raise BuildError(missing_gpu_compiler(device))
        if device.vendor == "nvidia" and "CUDA_HOME" not in environment:
            environment["CUDA_HOME"] = _cuda_home(compiler)
    return environment


def _cuda_home(nvcc: str) -> str:
    """Ask nvcc where it lives: cpp_extension goes by its path, which a wrapper script or link defeats."""
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True)
    here = re.search(r"^#\$ _HERE_=(.+)$", plan.stderr, re.MULTILINE)
    if not here:
        raise BuildError(
            f"{nvcc} does not work. Reinstall the CUDA toolkit, or set CUDA_HOME.\n{plan.stderr}"
        )
    return str(Path(here[1]).parent)
