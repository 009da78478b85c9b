"""Looking at a model ahead of any call."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from torch_miconv.rewrite.capture.tracer import Trace, asks_for_rank, is_inert, trace
from torch_miconv.rewrite.conversion import EXCLUDED, is_converted, is_convolution, obstacle
from torch_miconv.support.torch_modules import CHILDREN, BatchNormBase, is_wrapped

# Dynamo takes about 15 ms for each module, on one core. A larger model is captured part by part.
MOST_MODULES = 500
# With more layers than this for each convolution, a model is of another kind, and has a convolutional part.
LAYERS_PER_CONVOLUTION = 8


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


def is_whole(result: Trace) -> bool:
    """Whether its graph leaves out no code of the user's, and no norm that asks for its input's rank."""
    return result.graph is not None and all(
        is_inert(each) and not asks_for_rank(each) for each in result.called
    )


def too_much_else(module: nn.Module) -> str | None:
    """Why capturing the module would take too long for what it gains."""
    modules = list(module.modules())
    if len(modules) > MOST_MODULES:
        return f"has over {MOST_MODULES} modules"
    layers = [each for each in modules if list(each.parameters(recurse=False))]
    convs = sum(any(weight.dim() > 2 for weight in each.parameters(recurse=False)) for each in layers)
    own = any(is_convolution(child) or is_norm(child) for child in module.children())
    return (
        None if own or len(layers) <= LAYERS_PER_CONVOLUTION * convs else "has few convolutions for its size"
    )


class Blocker(NamedTuple):
    """A module that must be called as usual, which Dynamo would not do."""

    path: list[str]
    reason: str

    def remains_in(self, module: Any) -> bool:
        for name in self.path:
            if (module := getattr(module, CHILDREN).get(name)) is None:
                return False
        return _why_called(module) == self.reason


def find_blocker(root: nn.Module) -> Blocker | None:
    reasons = ((name, _why_called(module)) for name, module in root.named_modules() if name)
    return next((Blocker(name.split("."), reason) for name, reason in reasons if reason), None)


def _why_called(module: nn.Module) -> str | None:
    if is_wrapped(module):
        return "has a hook"
    if EXCLUDED in vars(module):
        return "is excluded"
    if isinstance(module, nn.SyncBatchNorm) and module.training:
        return "shares its statistics between processes"
    unseen = is_convolution(module) and not is_converted(module) and not obstacle(module)
    return "is not converted" if unseen else None
