"""What a graph's node means to a chain, whether `fuse` traced it or Dynamo did.

A field is a node or a constant. Each reader has the signature of the function that it reads.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional as F

from torch_miconv import functional
from torch_miconv.fused.chain import ConvSettings, Nonlinearity, nonlinearity_of
from torch_miconv.rewrite.known import batch_norm_layer
from torch_miconv.rewrite.resuming import returned


class Conv(NamedTuple):
    input: Any
    weight: Any
    bias: Any
    settings: ConvSettings


class Norm(NamedTuple):
    input: Any
    running_mean: Any
    running_var: Any
    weight: Any = None
    bias: Any = None
    training: Any = False
    momentum: Any = 0.1
    eps: Any = 1e-5
    batches: Any = None  # the counter
    ranks: tuple[int, ...] | None = None  # of the inputs that the module accepts


class Activation(NamedTuple):
    input: Any
    nonlinearity: Nonlinearity
    in_place: bool


class Add(NamedTuple):
    input: Any
    other: Any
    in_place: bool


class Skip(NamedTuple):
    """Returns its input itself."""

    input: Any


Step = Conv | Norm | Activation | Add | Skip


def describe(node: fx.Node) -> Step | None:
    reader = _READERS.get(node.target) if node.op in ("call_function", "call_method") else None
    try:
        step = reader(*node.args, **node.kwargs) if reader else None
    except TypeError:  # another overload, such as one with `out=` or `alpha=`
        return None
    return step if step and isinstance(step.input, fx.Node) else None


def takes_constants(node: fx.Node) -> bool:
    """Whether this is an activation or a dropout, whose settings `describe` needs as constants."""
    reader = _READERS.get(node.target)
    return reader is _dropout or getattr(reader, "func", None) is _activation


def _conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    *,
    output_padding: Any = None,
) -> Conv:
    settings = (stride, padding, dilation, groups, output_padding)
    hashable: Any = (tuple(value) if isinstance(value, list) else value for value in settings)
    return Conv(input, weight, bias, ConvSettings(*hashable))


def _transposed_conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Conv:
    return _conv(input, weight, bias, stride, padding, dilation, groups, output_padding=output_padding)


def _our_operator(input: Any, weight: Any, bias: Any, stride: Any, padding: Any, *settings: Any) -> Conv:
    dilation, groups, output_padding = settings
    padding = "same" if padding is None else padding
    return _conv(input, weight, bias, stride, padding, dilation, groups, output_padding=output_padding)


def _norm(*args: Any, **kwargs: Any) -> Norm | None:
    step = Norm(*args, **kwargs)
    return None if isinstance(step.training, fx.Node) else step


def _activation(cls: type[nn.Module], in_place: bool, input: Any, *args: Any, **kwargs: Any) -> Step | None:
    """A function's arguments after its input are those of its module."""
    if any(isinstance(value, fx.Node) for value in (*args, *kwargs.values())):
        return None
    module = cls(*args, **kwargs)
    nonlinearity = nonlinearity_of(module)
    return nonlinearity and Activation(input, nonlinearity, in_place or getattr(module, "inplace", False))


def _add(in_place: bool, input: Any, other: Any) -> Add | None:
    return Add(input, other, in_place) if isinstance(other, fx.Node) else None


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Skip | None:
    return Skip(input) if training is False or p == 0 else None


_ACTIVATIONS = {
    "relu": nn.ReLU, "relu6": nn.ReLU6, "hardtanh": nn.Hardtanh, "leaky_relu": nn.LeakyReLU, "elu": nn.ELU,
    "sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "silu": nn.SiLU, "gelu": nn.GELU, "mish": nn.Mish,
    "hardswish": nn.Hardswish, "hardsigmoid": nn.Hardsigmoid, "softplus": nn.Softplus,
}  # fmt: skip


def _spellings(name: str) -> list[Any]:
    """As a function of torch, of torch.nn.functional, and as a method."""
    return [name, *(getattr(space, name) for space in (torch, F) if hasattr(space, name))]


_READERS: dict[Any, Callable[..., Step | None]] = {
    torch.ops.miconv.convolution: _our_operator,
    returned: Skip,
    F.batch_norm: _norm,
    batch_norm_layer: _norm,
    operator.add: functools.partial(_add, False),
    operator.iadd: functools.partial(_add, True),
    **dict.fromkeys((F.dropout, F.dropout1d, F.dropout2d, F.dropout3d), _dropout),
    **{
        getattr(space, f"{name}{axes}d"): reader
        for space in (torch, functional)
        for name, reader in (("conv", _conv), ("conv_transpose", _transposed_conv))
        for axes in (1, 2, 3)
    },
}
for _in_place in (False, True):
    _READERS.update(dict.fromkeys(_spellings("add" + "_" * _in_place), functools.partial(_add, _in_place)))
    for _name, _cls in _ACTIVATIONS.items():
        _reader = functools.partial(_activation, _cls, _in_place)
        _READERS.update(dict.fromkeys(_spellings(_name + "_" * _in_place), _reader))
