"""Checks of the CPU kernels that the test suite cannot make.

`arm` cross-compiles the portable float32 kernels for aarch64; it needs g++-aarch64-linux-gnu.
`sanitize` runs tests/test_cpu_kernels.py under AddressSanitizer and UBSan, with the instruction set that
MICONV_CPU_ISA names. Further arguments go to pytest.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torch_miconv.native import extension, toolchain
from torch_miconv.native.extension import Unit
from torch_miconv.problem.device import Device
from torch_miconv.solvers.cpu.tiled import TiledSolver
from torch_miconv.solvers.registry import SOLVERS, units_for

SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Og")


def compile_for_arm() -> None:
    def compile_unit(unit: Unit) -> None:
        source = extension.CSRC / unit.source
        command = [
            "aarch64-linux-gnu-g++",
            *unit.flags,
            f"-I{extension.CSRC}",
            "-c",
            source,
            "-o",
            os.devnull,
        ]
        subprocess.run(command, check=True)
        print("compiled", unit.name)

    units = units_for(Device("cpu", "", "aarch64", 1, "portable"))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_unit, (u for u in units if u.device and not re.search("float(16|64)", u.name))))


def sanitize() -> int:
    if "ASAN_OPTIONS" not in os.environ:  # the runtimes must be loaded before Python is
        runtimes = (
            subprocess.check_output(
                [str(toolchain.host_compiler()), f"-print-file-name={name}"], text=True
            ).strip()
            for name in ("libasan.so", "libubsan.so", "libstdc++.so")
        )
        settings = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | settings)
    plain = Unit.of
    Unit.of = lambda source, device, dtype=None, flags=(): plain(source, device, dtype, (*flags, *SANITIZERS))
    tiled = (solver for solver in SOLVERS if isinstance(solver, TiledSolver))
    cpu = Device.of(torch.device("cpu"))
    extension.build(unit for solver in tiled for unit in solver.units(cpu) if "float32" in unit.name)
    return pytest.main(["--capture=no", "tests/test_cpu_kernels.py", *sys.argv[2:]])


if __name__ == "__main__":
    checks = {"arm": compile_for_arm, "sanitize": sanitize}
    sys.exit(checks[sys.argv[1]]() if sys.argv[1:] and sys.argv[1] in checks else __doc__)
