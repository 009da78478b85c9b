"""Compiles the GPU sources with no GPU, and lists the kernels that spill registers.

AMD targets go through PyTorch's hipify first. A source's dtypes share nearly all their code, so only bfloat16
is compiled unless --dtypes says otherwise.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils import cpp_extension
from torch.utils.hipify import hipify_python

from torch_miconv.native import extension, toolchain
from torch_miconv.native.extension import Unit
from torch_miconv.problem.architectures import gpu_named
from torch_miconv.solvers.registry import units_for

# Debian's hipcc knows no later AMD architecture.
TARGETS = ("gfx803", "gfx900", "gfx906", "gfx908", "gfx90a", "gfx1030", "sm_80", "sm_90", "sm_120")
DTYPES = ("bfloat16", "float16", "float32", "float64")
# How each compiler is asked for a kernel's name and what it spills, and how it answers.
REPORTS = {
    "amd": ("-Rpass-analysis=kernel-resource-usage", r"Function Name: (\S+).*?VGPRs Spill: (\d+)"),
    "nvidia": ("--resource-usage", r"Function properties for (\S+).*?(\d+) bytes spill stores"),
}


def repeats_another(unit: Unit) -> bool:
    """Whether it has little code beyond its plain or forward twin and the other rich units."""
    if "/merged/" in unit.source:  # one activation stands for all
        return not unit.name.endswith(("clipped_relu", "sm_90"))
    if re.match(r"igemm_mma.*backward_data", unit.name):
        return True
    return "_rich" in unit.name and not re.match(
        r"norm|thin|halo(?!.*moments)|igemm_sm90(?!.*banded)", unit.name
    )


def chosen_units(arguments: argparse.Namespace) -> list[Unit]:
    unwanted = {f"_{dtype}" for dtype in DTYPES if dtype not in arguments.dtypes}
    return [
        unit
        for target in arguments.targets
        for unit in units_for(gpu_named(target))
        if unit.source.endswith(".cu") and not any(dtype in unit.name for dtype in unwanted)
        if not (arguments.few_variants and repeats_another(unit))
        if not arguments.sources or Path(unit.source).stem in arguments.sources
    ]


def thin_tables(root: Path) -> None:
    """Keep every fifth row of each variant table, which still leaves each library a kernel."""
    for table in root.rglob("*.def"):
        rows = re.findall(r"^VARIANT.*\n", table.read_text(encoding="utf-8"), re.MULTILINE)
        table.write_text("".join(rows[::5]), encoding="utf-8")


def hipify(root: Path, sources: set[str]) -> dict[str, str]:
    """As cpp_extension does it in a ROCm build of PyTorch. Returns each source's translation."""
    results = hipify_python.hipify(
        project_directory=str(root.parent),
        output_directory=str(root.parent),
        header_include_dirs=[str(root)],
        extra_files=[str(root / source) for source in sources],
        is_pytorch_extension=True,
        hipify_extra_files_only=True,
        show_progress=False,
    )
    return {source: results[str(root / source)].hipified_path for source in sources}


def compile_unit(unit: Unit, root: Path, translations: dict[str, str]) -> tuple[bool, int]:
    """Whether it compiled, and how many of its kernels spill."""
    vendor = unit.device.vendor
    flag, pattern = REPORTS[vendor]
    source = translations[unit.source] if vendor == "amd" else root / unit.source
    command = [
        toolchain.gpu_compiler(vendor),
        *unit.flags,
        flag,
        f"-I{root}",
        "-c",
        source,
        "-o",
        root / unit.name,
    ]
    if vendor == "nvidia":
        command += cpp_extension.COMMON_NVCC_FLAGS
    done = subprocess.run(command, env=os.environ | {"HIP_PLATFORM": "amd"}, capture_output=True, text=True)
    kernels = dict(re.findall(pattern, done.stdout + done.stderr, re.DOTALL))
    if done.returncode or not kernels:
        print(f"{unit.name}: FAILED\n{done.stdout}{done.stderr}", flush=True)
        return False, 0
    spills = [f"\n  {amount:>5} {name}" for name, amount in kernels.items() if int(amount)]
    print(f"{unit.name}: {len(kernels)} kernels, {len(spills)} spill{''.join(spills)}", flush=True)
    return True, len(spills)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS, help=f"default: {' '.join(TARGETS)}")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES[:1])
    parser.add_argument("--sources", nargs="+", help="such as igemm_tiled; default: all")
    parser.add_argument(
        "--few-variants", action="store_true", help="compile a fifth of the variants, and few rich units"
    )
    parser.add_argument("--no-spills", action="store_true", help="fail if a kernel spills")
    arguments = parser.parse_args()
    if not (units := chosen_units(arguments)):
        parser.error("nothing to compile")
    for vendor in {unit.device.vendor for unit in units}:
        if not toolchain.gpu_compiler(vendor):
            parser.error(f"found no {'hipcc' if vendor == 'amd' else 'nvcc'}")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        root = shutil.copytree(extension.CSRC, Path(folder, "csrc").resolve())
        if arguments.few_variants:
            thin_tables(root)
        translations = hipify(root, {unit.source for unit in units if unit.device.vendor == "amd"})
        results = list(pool.map(lambda unit: compile_unit(unit, root, translations), units))
    return any(not compiled or (spills and arguments.no_spills) for compiled, spills in results)


if __name__ == "__main__":
    sys.exit(main())
