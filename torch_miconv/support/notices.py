"""Warnings, and what to tell a user whose tool cannot work with our modules."""

import functools
import warnings
from typing import NoReturn

_WAY_OUT = "inside `with torch_miconv.reverted(model):`"


@functools.cache
def warn_once(message: str) -> None:
    """A process hears it once, whatever its filters say."""
    warnings.warn(message, stacklevel=2)


def warn_of_quantization() -> None:
    message = "PyTorch's quantization passes over torch_miconv's convolutions."
    warnings.warn(f"{message} Call torch_miconv.revert(model) first.", stacklevel=3)


def warn_of_aot_inductor() -> None:
    message = "This AOTInductor package will load only in Python, after `import torch_miconv`."
    warnings.warn(f"{message} For one that stands alone, export the model {_WAY_OUT}.", stacklevel=2)


def refuse_script(module: object) -> NoReturn:
    """A module's `__prepare_scriptable__`, which torch.jit.script calls first."""
    raise RuntimeError(
        f"torch.jit.script cannot compile torch_miconv's {type(module).__name__}. "
        f"Script the model {_WAY_OUT}. "
        "For a FusedConv, or your own subclass of our convolutions, use torch.jit.trace."
    )
