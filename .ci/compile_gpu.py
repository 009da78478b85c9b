"""Compiles every GPU source for Hopper and, after PyTorch's hipify, the portable ones for AMD's gfx90a.

The dtypes of a source share nearly all their code, so by default only bfloat16 is compiled, and for Hopper's
TF32 path float32. With --all, every library is.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils.hipify import hipify_python

from torch_miconv import extension
from torch_miconv.device import Device
from torch_miconv.extension import Unit
from torch_miconv.solvers.registry import units_for

HOPPER = Device("cuda", "nvidia", "sm_90")
MI200 = Device("cuda", "amd", "gfx90a")


def chosen_units(device: Device) -> list[Unit]:
    def wanted(unit: Unit) -> bool:
        tf32 = "sm90" in unit.source and "_float32" in unit.name
        return "--all" in sys.argv or "_float" not in unit.name or tf32

    return [unit for unit in units_for(device) if unit.source.endswith(".cu") and wanted(unit)]


def compile_for_hip(units: list[Unit]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = shutil.copytree(extension.CSRC, Path(folder, "csrc").resolve())
        hipified = hipify_python.hipify(  # as cpp_extension calls it in a ROCm build of PyTorch
            project_directory=folder,
            output_directory=folder,
            header_include_dirs=[str(root)],
            extra_files=[str(root / unit.source) for unit in units],
            is_pytorch_extension=True,
            hipify_extra_files_only=True,
            show_progress=False,
        )

        def compile_one(unit: Unit) -> None:
            source = hipified[str(root / unit.source)].hipified_path
            command = ["hipcc", *unit.flags, f"-I{root}", "-c", source, "-o", f"{folder}/{unit.name}.o"]
            subprocess.run(command, env=os.environ | {"HIP_PLATFORM": "amd"}, check=True)
            print(f"compiled {unit.name}", flush=True)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(compile_one, units))


if __name__ == "__main__":
    extension.build(chosen_units(HOPPER))
    compile_for_hip(chosen_units(MI200))
