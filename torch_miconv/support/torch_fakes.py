"""Shortcuts for the fake tensors of a capture. PyTorch works out their layouts in Python, op by op."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.memory_format)
_select_conv_backend = torch._C._select_conv_backend


def select_unguarded(input: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch picks a convolution's backend by size. Ours runs, so each layer's threshold needs no guard."""
    with input.fake_mode.shape_env.suppress_guards():
        return _select_conv_backend(input, *args, **kwargs)


def remembering(run_node: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo's `run_node`, where a call like an earlier one gets a twin of its new tensor.

    Twins share their memory, which only a compiler would mind.
    """
    results: dict[Hashable, torch.Tensor] = {}

    def run(tracer: Any, node: fx.Node, args: Any, kwargs: Any, module: Any) -> Any:
        given: list[Any] = []
        key = (node.target, _modes(), _described((args, *kwargs.items()), given))
        if not given or any(each is None for each in given):
            return run_node(tracer, node, args, kwargs, module)
        if key in results:
            return results[key].detach()
        y = run_node(tracer, node, args, kwargs, module)
        is_new = _is_plain(y) and all(y.untyped_storage() is not each.untyped_storage() for each in given)
        if is_new and not y.requires_grad and not free_unbacked_symbols(y):
            results[key] = y.detach()
        return y

    return run


def _modes() -> Hashable:
    casts = [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), *casts


def _is_plain(value: Any) -> bool:
    return type(value) is FakeTensor and value.constant is None and value.layout is torch.strided


def _described(value: Any, tensors: list[Any]) -> Any:
    """Appends its tensors, and None for whatever has no description."""
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, torch.SymInt):
        return value.node.expr
    if isinstance(value, tuple | list):
        return tuple([_described(each, tensors) for each in value])
    tensors.append(value if _is_plain(value) else None)
    if tensors[-1] is None:
        return None
    return _described((value.shape, value.stride(), value.dtype, value.device, value.requires_grad), tensors)
