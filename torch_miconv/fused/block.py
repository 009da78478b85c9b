"""A chain described by modules. Their attributes are read at each call; the modules are never called."""

from typing import Any

from torch import Tensor, nn

from torch_miconv import modules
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
    """activation(norm(conv(x)) + residual), or with the residual last. Any of the four may be None."""
    if conv is None and norm is None and residual is None and (activation or _IDENTITY) == _IDENTITY:
        return x
    settings = weight = bias = scale = shift = mean = variance = running = None
    kind = None
    if conv is not None:
        weight, bias = conv.weight, conv.bias
        x, settings = _padded(x, conv)
    if norm is not None:
        norm._check_input_dim(x)
        scale, shift, mean, variance = norm.weight, norm.bias, norm.running_mean, norm.running_var
        kind = "training" if norm.training or mean is None else "inference"
        if norm.training and norm.track_running_stats and mean is not None:
            count = norm.num_batches_tracked
            running = Running(
                mean, variance, count, (norm.momentum or 0.0) if count is None else norm.momentum
            )
        if kind == "training":
            mean = variance = None
    add = None if residual is None else "after" if add_after else "before"
    chain = Chain.of(kind, add, activation, 0.0 if norm is None else norm.eps)
    tensors = Tensors(x, weight, bias, scale, shift, mean, variance, residual)
    return run_chain(settings, chain, tensors, running)[0]


def _padded(x: Tensor, conv: Any) -> tuple[Tensor, ConvSettings]:
    """The input with any padding but zeros, and the convolution that remains."""
    padding = conv.padding
    if conv.padding_mode != "zeros":
        if conv.transposed:
            raise ValueError(f"Only `zeros` padding mode is supported for {type(conv).__name__}")
        x, padding = nn.functional.pad(x, conv._reversed_padding_repeated_twice, conv.padding_mode), 0
    settings: tuple[Any, ...] = (
        conv.stride,
        padding,
        conv.dilation,
        conv.groups,
        conv.output_padding if conv.transposed else None,
    )
    return x, ConvSettings._make([tuple(value) if isinstance(value, list) else value for value in settings])
