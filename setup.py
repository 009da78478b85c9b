"""Adds the ahead-of-time build to pyproject.toml.

It happens where the build can see PyTorch, as under `pip install --no-build-isolation .`. Otherwise only the
sources are installed, and each kernel is compiled at its first use.
"""

import importlib.util
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

AHEAD_OF_TIME = importlib.util.find_spec("torch") is not None


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        prebuilt = Path(self.build_lib, "torch_miconv", "prebuilt")
        shutil.rmtree(prebuilt, ignore_errors=True)
        if not AHEAD_OF_TIME or self.editable_mode:
            return
        if missing := [name for name in ("ninja", "tqdm") if not importlib.util.find_spec(name)]:
            sys.exit(f"Building torch_miconv ahead of time needs `pip install {' '.join(missing)}` first.")
        sys.path.insert(0, str(Path(__file__).parent))
        from torch_miconv.native import extension, toolchain
        from torch_miconv.solvers.registry import units_for

        units = {unit for device in toolchain.build_targets() for unit in units_for(device)}
        extension.build(units)
        prebuilt.mkdir()
        for unit in units:
            shutil.copy(extension.built(unit), prebuilt)


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        """A wheel that holds libraries is tagged with its platform."""
        return AHEAD_OF_TIME


setup(cmdclass={"build_py": BuildWithKernels}, distclass=MaybeBinary)
