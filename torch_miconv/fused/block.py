"""A chain described by modules. Their attributes are read at each call; the modules are never called."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from torch_miconv import modules
from torch_miconv.epilogue import Scalars
from torch_miconv.fused.chain import Chain, ConvSettings, Nonlinearity, Running, Tensors
from torch_miconv.fused.function import run_chain

_IDENTITY = Nonlinearity()
_BatchNorm = nn.modules.batchnorm._BatchNorm
# By the methods that do the work, so that a subclass which only adds to a module still counts.
_CONV_METHODS = frozenset(
    (kind.forward, kind._conv_forward)
    for source in (nn, modules)
    for kind in (getattr(source, f"Conv{way}{axes}d") for way in ("", "Transpose") for axes in (1, 2, 3))
)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def reads_conv(conv: Any) -> bool:
    """Whether `run_block` does all that calling this module would."""
    kind = type(conv)
    return (kind.forward, getattr(kind, "_conv_forward", None)) in _CONV_METHODS and not has_hooks(conv)


def reads_norm(norm: nn.Module) -> bool:
    return type(norm).forward is _BatchNorm.forward and not has_hooks(norm)


def run_block(
    x: Tensor,
    conv: Any,
    norm: Any,
    activation: Nonlinearity | None,
    residual: Tensor | None = None,
    add_after: bool = False,
) -> Tensor:
    """activation(norm(conv(x)) + residual), or with the residual last. Any of the four may be None.

    `conv` is one of torch.nn's convolutions. `norm` is one of its batch norms, or else a frozen one: any
    object with the same tensors and `eps`.
    """
    if conv is None and norm is None and residual is None and (activation or _IDENTITY) == _IDENTITY:
        return x
    settings = weight = bias = scale = shift = mean = variance = running = kind = None
    eps = 0.0
    if conv is not None:
        weight, bias, padding = conv.weight, conv.bias, conv.padding
        if conv.padding_mode != "zeros":
            if conv.transposed:
                raise ValueError(f"Only `zeros` padding mode is supported for {type(conv).__name__}")
            x, padding = nn.functional.pad(x, conv._reversed_padding_repeated_twice, conv.padding_mode), 0
        extra = conv.output_padding if conv.transposed else None
        settings = ConvSettings(conv.stride, padding, conv.dilation, conv.groups, extra)
        if list in map(type, settings):  # assigned after the module was made
            settings = ConvSettings._make(tuple(v) if isinstance(v, list) else v for v in settings)
    if norm is not None:
        kind, eps = "inference", norm.eps
        scale, shift, mean, variance = norm.weight, norm.bias, norm.running_mean, norm.running_var
        if isinstance(norm, _BatchNorm):
            norm._check_input_dim(x)
            if norm.training or mean is None:
                if norm.training and norm.track_running_stats and mean is not None:
                    count, momentum = norm.num_batches_tracked, norm.momentum
                    running = Running(mean, variance, count, momentum or 0.0 if count is None else momentum)
                kind, mean, variance = "training", None, None
    add = None if residual is None else "after" if add_after else "before"
    describe = _chain if torch.compiler.is_compiling() else _cached_chain
    chain = describe(kind, add, activation or _IDENTITY, eps)
    return run_chain(
        settings, chain, Tensors(x, weight, bias, scale, shift, mean, variance, residual), running
    )[0]


def _chain(norm: Any, add: Any, activation: Nonlinearity, eps: float) -> Chain:
    mode, alpha, beta, gamma = activation
    return Chain(norm, add, mode, Scalars(1.0, 1.0, eps, alpha, beta, gamma))


_cached_chain = functools.lru_cache(256)(_chain)
