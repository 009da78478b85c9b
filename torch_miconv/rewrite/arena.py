"""Memory that a frozen plan keeps for the results which never leave it.

The CPU's allocator hands large blocks back to the system, which clears them again for the next call. A result
also takes the place of a residual that ends with it, whose lines the kernel has just read.
"""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from torch_miconv.layout import Sizes

_LARGEST_BYTES = 64 << 20

Arena = dict[int, Tensor]  # flat buffers, by their number


class Arenas:
    """One for each call in progress. That of a call which raises is dropped."""

    def __init__(self) -> None:
        self._idle: list[Arena] = []

    def take(self) -> Arena:
        try:
            return self._idle.pop()
        except IndexError:
            return {}

    def give_back(self, arena: Arena) -> None:
        self._idle.append(arena)


def place(arena: Arena, number: int, sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> Tensor | None:
    """A dense tensor at the start of a buffer, unless it is too large to keep."""
    elements, buffer = math.prod(sizes), arena.get(number)
    if elements * dtype.itemsize > _LARGEST_BYTES:
        return None
    if buffer is None or buffer.dtype is not dtype or buffer.numel() < elements:
        buffer = arena[number] = torch.empty(elements, dtype=dtype, device="cpu")
    return buffer.as_strided(sizes, strides)


def assign_buffers(chains: Mapping[fx.Node, Any], readers: Collection[fx.Node]) -> dict[fx.Node, int]:
    """A buffer for each chain whose result only `readers` see, which neither keep nor return it.

    `chains` come in the graph's order, each with its Tensors.
    """
    numbers: dict[fx.Node, int] = {}
    for node, tensors in chains.items():
        if not node.users or not all(user in readers for user in node.users):
            continue
        live = {each: number for each, number in numbers.items() if max(each.users) >= node}
        residual = tensors.residual
        if residual in live and max(residual.users) is node and tensors.count(residual) == 1:
            numbers[node] = live[residual]
        else:
            numbers[node] = next(number for number in itertools.count() if number not in live.values())
    return numbers
