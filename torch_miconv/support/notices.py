"""Warnings."""

import functools
import warnings


@functools.cache
def warn_once(message: str) -> None:
    """A process hears it once, whatever its filters say."""
    warnings.warn(message, stacklevel=2)


def warn_of_quantization() -> None:
    message = "PyTorch's quantization passes over torch_miconv's convolutions."
    warnings.warn(f"{message} Call torch_miconv.revert(model) first.", stacklevel=3)
