"""Looking at a model ahead of any call."""

import inspect

from torch import Tensor, nn

from torch_miconv.rewrite.capture.tracer import Trace, trace
from torch_miconv.rewrite.conversion import is_convolution
from torch_miconv.support.torch_modules import BatchNormBase


def is_norm(module: nn.Module) -> bool:
    frozen = ("FrozenBatchNorm2d", "FrozenBatchNormAct2d")
    return isinstance(module, BatchNormBase) or type(module).__name__ in frozen


def holds_layers(module: nn.Module) -> bool:
    """Whether a chain may start inside it. A weight of three axes may be a functional convolution's."""
    layers = any(is_convolution(each) or is_norm(each) for each in module.modules())
    return layers or any(not nn.parameter.is_lazy(each) and each.dim() > 2 for each in module.parameters())


def trace_with_tensors(module: nn.Module) -> Trace:
    """The trace of a call that passes a tensor for each required argument, and at least one."""
    parameters = inspect.signature(module.forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return trace(module, (Tensor(),) * max(len(required), 1), {}, own=True)
