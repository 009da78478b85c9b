"""A frozen model's weights on the CPU: cast and packed once, and again after any edit.

Version counters miss edits through `.data`, and fused optimizers. PyTorch's copy-on-write flag sees those on
the CPU. It misses some on a GPU, so there a frozen model reads the live weights.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from torch_miconv.conv.checks import PLAIN_TYPES, autocast_dtype
from torch_miconv.selection.dispatch import PACKED
from torch_miconv.selection.merging import SNAPSHOT_OF, place_of
from torch_miconv.support import torch_state

_TOKEN = "_miconv_token"  # on a storage: a new object whenever its flag is raised, as models may share it


def snapshot_of(weight: Tensor) -> Tensor:
    """A copy, because reading the address of the model's own weight would lower its flag."""
    copy = weight.detach().to(autocast_dtype(weight), copy=True)
    setattr(copy, PACKED, {})
    setattr(copy, SNAPSHOT_OF, place_of(weight))
    return copy


def stamp_of(weight: Tensor, autocast: Hashable) -> Hashable:
    """It stays equal only while a convolution would read the same values. None if they cannot be watched."""
    if type(weight) not in PLAIN_TYPES or not weight.is_cpu or weight.layout is not torch.strided:
        return None
    storage = weight.untyped_storage()
    marks = vars(storage)
    if not torch_state.is_unwritten(weight) or _TOKEN not in marks:
        if marks.get(_TOKEN) is False:
            return None
        marks[_TOKEN] = object()
        marks["resize_"] = functools.partial(_resize, weakref.ref(storage))
        try:
            torch_state.flag_unwritten(weight)
        except RuntimeError:
            marks[_TOKEN] = False
            return None
    layout = (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype)
    return marks[_TOKEN], torch_state.version(weight), layout, autocast


def _resize(reference: Any, size: int) -> torch.UntypedStorage:
    """FSDP frees and refills weights like this, which PyTorch 2.14 does not survive while the flag is up."""
    storage = reference()
    storage.data_ptr()
    return type(storage).resize_(storage, size)
