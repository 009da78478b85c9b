"""Modules that have moved. Pickles name them, and programs may."""

import importlib
import sys

_MOVED = {
    "device": "problem.device",
    "epilogue": "problem.epilogue",
    "extension": "native.extension",
    "geometry": "problem.geometry",
    "toolchain": "native.toolchain",
}


def keep_resolving() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"torch_miconv.{old}"] = module = importlib.import_module(f"torch_miconv.{new}")
        setattr(sys.modules["torch_miconv"], old, module)
