"""The functions that a trace knows: those it records, those it runs, and those it replaces.

Other packages' functions are known by name, so that none of those packages is imported.
"""

import enum
import functools
import itertools
import math
import operator
from collections import OrderedDict
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor

from torch_miconv.chain.ops.batch_norm import batch_norm_layer, layer_arguments
from torch_miconv.support import torch_state
from torch_miconv.support.torch_modules import BATCH_NORM_FORWARD, TRACEABLE, check_rank, weight_norm

# Functions of plain values: recorded when an argument is symbolic, and otherwise run.
ARITHMETIC = frozenset(
    (abs, bool, float, int, len, max, min, round, operator.index, math.ceil, math.floor, math.log, math.sqrt)
)
# Functions that only rearrange their arguments, and so run on stand-ins as on the real objects.
STRUCTURAL = frozenset(
    (all, any, dict, enumerate, iter, list, map, next, range, reversed, slice, sorted, str, sum, tuple, zip,
     OrderedDict, itertools.chain, itertools.islice, itertools.repeat)
)  # fmt: skip
# Queries of PyTorch's ambient state, whose answers are checked again at each call.
AMBIENT = frozenset(
    (torch.is_grad_enabled, torch.is_autocast_enabled, torch.jit.is_scripting, torch.jit.is_tracing)
)

# As in carriers.py.
CARRIERS = frozenset(("monai.data.meta_tensor.MetaTensor",))

_OPERATION_MODULES = ("torch.nn.functional", "torch.functional", "torch_miconv.functional")
_OTHER_OPERATIONS = (
    "timm.layers.padding.pad_same",
    f"{batch_norm_layer.__module__}.batch_norm_layer",
)

# What has no schema or annotation to say that it gives a tensor, a number or a size.
_WHOLE_RESULTS = frozenset(
    ("float", "double", "half", "bfloat16", "int", "long", "bool", "byte", "type", "new",
     "ndimension", "nelement", "tolist", "pad_same")
)  # fmt: skip
_WHOLE_ATTRIBUTES = frozenset(
    (
        "shape",
        "ndim",
        "dtype",
        "layout",
        "T",
        "mT",
        "data",
        "real",
        "imag",
        "requires_grad",
        "is_cpu",
        "is_cuda",
    )
)


class Presence(enum.Enum):
    """What is proven of a symbolic value. No stand-in can intercept `is None`, which always says no."""

    WHOLE = "neither it nor any of its items is None"
    ITSELF = "it is not None"
    DOUBTFUL = "it may be None"


def presence_of_attribute(name: str) -> Presence:
    """For an attribute of a value that is WHOLE."""
    return (
        Presence.WHOLE
        if name in _WHOLE_ATTRIBUTES
        else Presence.ITSELF
        if name == "device"
        else Presence.DOUBTFUL
    )


@functools.cache
def presence_of_result(function: Any) -> Presence:
    """For an operation, a module's forward, or a tensor's method by name."""
    name = getattr(function, "__name__", function)
    if name in _WHOLE_RESULTS or getattr(function, "__annotations__", {}).get("return") is Tensor:
        return Presence.WHOLE
    counts = torch_state.result_counts(name)
    return (
        Presence.WHOLE
        if counts == {1}
        else Presence.ITSELF
        if counts and 0 not in counts
        else Presence.DOUBTFUL
    )


def qualified_name(function: FunctionType) -> str:
    """Where a Python function was written. Unlike `__qualname__`, a wrapper does not inherit it."""
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"


def is_operation(function: Any) -> bool:
    """Whether this is a function of tensors that depends on its arguments alone, or draws random numbers."""
    if (isinstance(function, FunctionType) and qualified_name(function) in _OTHER_OPERATIONS) or function in (
        torch_state.check_that,
        weight_norm,
    ):
        return True
    if not isinstance(function, BuiltinFunctionType | FunctionType) or function.__name__.startswith("_"):
        return False
    return torch_state.is_native(function) or function.__module__ in _OPERATION_MODULES


def _batch_norm(self: Any, input: Tensor) -> Tensor:
    return batch_norm_layer(input, *layer_arguments(self), check_rank(self, input))


def _frozen_batch_norm(self: Any, x: Tensor) -> Tensor:
    y = batch_norm_layer(
        x, self.running_mean, self.running_var, self.weight, self.bias, False, 0.0, self.eps, None, (4,)
    )
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        return y.type_as(self.weight)  # as the original's arithmetic promotes it
    return y


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **TRACEABLE,
    BATCH_NORM_FORWARD: _batch_norm,
    "timm.layers.norm_act.BatchNormAct2d.forward": lambda self, x: self.act(self.drop(_batch_norm(self, x))),
    "timm.layers.norm_act.FrozenBatchNormAct2d.forward": (
        lambda self, x: self.act(self.drop(_frozen_batch_norm(self, x)))
    ),
    "torchvision.ops.misc.FrozenBatchNorm2d.forward": _frozen_batch_norm,
    "torchvision.utils._log_api_usage_once": lambda function: None,
}
