"""A user's own model and inputs, from `package.module:function`."""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_miconv.cli.common import UsageError
from torch_miconv.comparison.comparing import workload_of
from torch_miconv.comparison.workload import Workload
from torch_miconv.support.torch_state import map_tensors


def load(name: str, train: bool, device: torch.device | None, dtype: torch.dtype | None) -> Workload:
    """Without a device or a dtype, they stay as the function made them."""
    function = _function(name)
    try:
        returned = function()
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # from within: show the user where
            raise
        raise UsageError(f"{name} must take no arguments: {error}") from None
    model, args, kwargs = _parts(name, returned)

    def place(x: Tensor) -> Tensor:
        return x.to(device, dtype if x.is_floating_point() else None)

    try:
        workload = workload_of(model, map_tensors(place, args), map_tensors(place, kwargs), train)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name}: {error}") from None
    if device or dtype:
        workload.model.to(device=device, dtype=dtype)
    return workload


def _function(name: str) -> Callable[[], Any]:
    """As under `python -m`, the current folder comes first. For a file, its own does."""
    module, _, attribute = name.strip().rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        if not Path(module).is_file():
            raise UsageError(f"cannot load {name}: there is no file {module}")
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        function = pkgutil.resolve_name(f"{module}:{attribute}")
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot load {name}: {error}") from None
    if isinstance(function, torch.nn.Module) or not callable(function):
        raise UsageError(
            f"{name} is a {type(function).__name__}; name a function that returns (model, inputs)"
        )
    return function


def _parts(name: str, returned: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    match returned:
        case (model, Mapping() as kwargs):
            return model, (), dict(kwargs)
        case (model, inputs):
            return model, _positional(inputs), {}
        case (model, inputs, Mapping() as kwargs):
            return model, _positional(inputs), dict(kwargs)
    found = returned if isinstance(returned, tuple | list) else [returned]
    kinds = ", ".join(type(part).__name__ for part in found)
    raise UsageError(f"{name} must return (model, inputs) or (model, inputs, kwargs), and returned ({kinds})")


def _positional(inputs: Any) -> tuple[Any, ...]:
    """A list is one argument, as for torchvision's detectors."""
    return inputs if type(inputs) is tuple else (inputs,)
