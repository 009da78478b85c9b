"""Warnings that a process hears once, whatever its filters say."""

import functools
import warnings


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
