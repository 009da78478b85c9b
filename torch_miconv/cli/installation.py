"""`miconv info` and `miconv build`."""

import argparse
import os
import platform
from typing import Any

import torch

from torch_miconv import __version__
from torch_miconv.cli.common import UsageError
from torch_miconv.native import extension, toolchain
from torch_miconv.problem.device import Device
from torch_miconv.selection import calibration, card_records, database
from torch_miconv.solvers.registry import solver_names, units_for
from torch_miconv.support import text


def add_commands(commands: Any) -> None:
    commands.add_parser("info", help="show versions, devices, compilers and the cache").set_defaults(run=info)
    parser = commands.add_parser("build", help="compile every kernel now, instead of at first use")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: both")
    parser.set_defaults(run=build)


def _targets() -> list[Device]:
    try:
        return toolchain.build_targets()
    except ValueError as error:
        raise UsageError(error) from None


def info(arguments: argparse.Namespace) -> int:
    rows = [
        ("torch_miconv", __version__),
        ("torch", torch.__version__),
        ("python", platform.python_version()),
    ]
    rows += [
        (f"cuda:{index}", torch.cuda.get_device_name(index)) for index in range(torch.cuda.device_count())
    ]
    for device in _targets():
        units = units_for(device)
        rows.append(
            ("kernels", f"{device}: {sum(map(bool, map(extension.built, units)))} of {len(units)} built")
        )
        if card_records.is_unmeasured(device):
            outcomes = [("", ": ".join(outcome)) for outcome in calibration.outcomes(device)]
            rows += outcomes or [("", "each solver will be checked and timed at its first use")]
    gpu_compiler = toolchain.gpu_compiler("amd" if torch.version.hip else "nvidia")
    for name, path in (("C++ compiler", toolchain.host_compiler()), ("GPU compiler", gpu_compiler)):
        rows.append((name, f"{path} ({toolchain.compiler_version(path)})" if path else "not found"))
    libraries = sum(path.stat().st_size for path in extension.kernel_folder().glob("*.so"))
    records = sum(1 for _ in database.records())
    rows.append(
        ("cache", f"{extension.cache_dir()} ({text.size(libraries)} of kernels, {records} tuning records)")
    )
    rows.append(("solvers", ", ".join(solver_names())))
    rows += sorted(item for item in os.environ.items() if item[0].startswith("MICONV_"))
    print(text.table(rows))
    return 0


def build(arguments: argparse.Namespace) -> int:
    devices = [device for device in _targets() if arguments.device in (None, device.type)]
    if not devices:
        raise UsageError("PyTorch sees no GPU. Name one in TORCH_CUDA_ARCH_LIST or PYTORCH_ROCM_ARCH.")
    extension.build(unit for device in devices for unit in units_for(device))
    for device in devices:
        print(f"{len(units_for(device))} libraries are ready for {toolchain.target_name(device)}.")
    return 0
