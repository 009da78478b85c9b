"""Adds the ahead-of-time build to pyproject.toml.

It happens where the build can see PyTorch, as under `pip install --no-build-isolation .`. Otherwise only the
sources are installed, and each kernel is compiled at its first use. docs/building.md has the options.
"""

import importlib.util
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

AHEAD_OF_TIME = importlib.util.find_spec("torch") is not None


class Wheel(bdist_wheel):
    user_options = [  # noqa: RUF012
        *bdist_wheel.user_options,
        ("targets=", None, "instruction sets and GPU architectures, or all; default: this machine's"),
        ("without=", None, "leave out each library that has one of these words in its name"),
    ]

    def initialize_options(self) -> None:
        super().initialize_options()
        self.targets = self.without = ""

    def get_tag(self) -> tuple[str, str, str]:
        """Any Python takes it. One that the binding was not built for compiles its own."""
        return "py3", "none", super().get_tag()[2]


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        prebuilt = Path(self.build_lib, "torch_miconv", "prebuilt")
        shutil.rmtree(prebuilt, ignore_errors=True)
        wheel = self.distribution.get_command_obj("bdist_wheel")
        if wheel.targets and not AHEAD_OF_TIME:
            sys.exit("Building for --targets needs PyTorch: install it, and pass --no-build-isolation.")
        if not AHEAD_OF_TIME or self.editable_mode:
            return
        if missing := [name for name in ("ninja", "tqdm") if not importlib.util.find_spec(name)]:
            sys.exit(f"Building torch_miconv ahead of time needs `pip install {' '.join(missing)}` first.")
        sys.path.insert(0, str(Path(__file__).parent))
        from torch_miconv.native import extension, toolchain
        from torch_miconv.solvers.registry import units_for

        named, unwanted = (text.replace(",", " ").split() for text in (wheel.targets, wheel.without))
        devices = toolchain.targets_named(named) or toolchain.build_targets()
        words = {unit: set(unit.name.split("_")) for device in devices for unit in units_for(device)}
        if unknown := set(unwanted).difference(*words.values()):
            sys.exit(f"--without: no library has {' or '.join(sorted(unknown))} in its name.")
        extension.ship((unit for unit in words if words[unit].isdisjoint(unwanted)), prebuilt)


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        """A wheel that holds libraries is tagged with its platform."""
        return AHEAD_OF_TIME


setup(cmdclass={"bdist_wheel": Wheel, "build_py": BuildWithKernels}, distclass=MaybeBinary)
