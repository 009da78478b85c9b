"""The private parts of torch.nn's modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.weight_norm import WeightNorm

from torch_miconv.support.torch_state import capturing

ConvBase = nn.modules.conv._ConvNd
BatchNormBase = nn.modules.batchnorm._BatchNorm
InstanceNormBase = nn.modules.instancenorm._InstanceNorm
weight_norm = torch._weight_norm
native_pad = torch._C._nn.pad  # what Dynamo makes of `F.pad`

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]
COMPILED_CALL = "_compiled_call_impl"
WRAPPERS = (*HOOKS, COMPILED_CALL)
CHILDREN = "_modules"
TABLES = (CHILDREN, "_parameters", "_buffers")
CONV_FORWARD = "_conv_forward"
MOVING_AND_LOADING = ("_apply", "_load_from_state_dict")  # methods that `.to()` and `load_state_dict` call

# For a trace, functions that take the place of these. The check of a rank returns the ranks that pass.
BATCH_NORM_FORWARD = "torch.nn.modules.batchnorm._BatchNorm.forward"
TRACEABLE: dict[str, Callable[..., Any]] = {
    "torch.nn.modules.batchnorm.BatchNorm1d._check_input_dim": lambda self, x: (2, 3),
    "torch.nn.modules.batchnorm.BatchNorm2d._check_input_dim": lambda self, x: (4,),
    "torch.nn.modules.batchnorm.BatchNorm3d._check_input_dim": lambda self, x: (5,),
    "torch.nn.modules.container.ModuleList.__getitem__": lambda self, at: list(self._modules.values())[at],
}


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def calls_itself(cls: type[nn.Module]) -> bool:
    return cls.__call__ is not nn.Module.__call__ or cls._call_impl is not nn.Module._call_impl


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else the module itself."""
    return module._modules.get("_orig_mod", module)  # type: ignore[return-value]


def is_weight_normed(module: Any, name: str) -> bool:
    """For a tensor that is parametrized."""
    return list(map(type, module.parametrizations[name])) == [parametrizations._WeightNorm]


def is_wrapped(module: Any) -> bool:
    """Whether a call runs any hook but those of `torch.nn.utils.weight_norm`, which only set a weight."""
    others = any(getattr(module, each) for each in WRAPPERS if each != "_forward_pre_hooks")
    return others or any(type(hook) is not WeightNorm for hook in module._forward_pre_hooks.values())


def caches_parametrizations() -> bool:
    return parametrize._cache_enabled > 0


def check_rank(norm: Any, x: Tensor) -> Any:
    return norm._check_input_dim(x)


def padded(conv: Any, x: Tensor) -> tuple[Tensor, Any]:
    """The input with any padding but zeros, and the padding that remains."""
    if conv.padding_mode == "zeros":
        return x, conv.padding
    if conv.transposed:
        raise ValueError(f"Only `zeros` padding mode is supported for {type(conv).__name__}")
    return nn.functional.pad(x, conv._reversed_padding_repeated_twice, conv.padding_mode), 0


def output_padding(conv: Any, x: Tensor, output_size: list[int] | None) -> list[int]:
    size = conv.kernel_size
    return conv._output_padding(x, output_size, conv.stride, conv.padding, size, len(size), conv.dilation)


class ConvForward(ConvBase):
    """Has a stock `forward` call the class's `_function`."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_dynamo_compiling() and capturing():  # which has much less to trace that way
            return super()._conv_forward(input, weight, bias)
        input, padding = padded(self, input)
        return type(self)._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)  # type: ignore[attr-defined]
