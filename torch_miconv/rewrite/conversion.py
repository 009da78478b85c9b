"""Swapping torch.nn's convolutions for ours, and back."""

import contextlib
import difflib
import functools
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import TypeVar

from torch import Tensor, nn

from torch_miconv import modules
from torch_miconv.fusion import Activation, FusedConv
from torch_miconv.rewrite.classes import (
    class_of,
    derived_class,
    original_class,
    own_forward,
    set_class,
    unplanned,
)
from torch_miconv.support.torch_modules import CONV_FORWARD

Model = TypeVar("Model", bound=nn.Module)

OURS: dict[type, type] = {
    nn.Conv1d: modules.Conv1d,
    nn.Conv2d: modules.Conv2d,
    nn.Conv3d: modules.Conv3d,
    nn.ConvTranspose1d: modules.ConvTranspose1d,
    nn.ConvTranspose2d: modules.ConvTranspose2d,
    nn.ConvTranspose3d: modules.ConvTranspose3d,
}
_STOCK = {ours: stock for stock, ours in OURS.items()}

# What this package keeps among a module's attributes.
EXCLUDED = "_miconv_excluded"
PLANS = "_miconv_plans"


def convert(model: Model, *, exclude: Iterable[str] = ()) -> Model:
    """Make every convolution in `model` run on this package's kernels, in place, and return `model`.

    Parameters, hooks and the state_dict stay as they are. The modules that `exclude` names, as
    `named_modules()` does, are left stock with everything inside them.
    """
    excluded = _modules_under(model, [exclude] if isinstance(exclude, str) else exclude)
    for module in model.modules():
        if id(module) in excluded:
            revert_one(module)
            vars(module)[EXCLUDED] = True
            continue
        vars(module).pop(EXCLUDED, None)
        if isinstance(module, FusedConv):
            set_class(module, original_class(class_of(module)))
        if not is_convolution(module) or is_converted(module) or obstacle(module):
            continue
        if becomes := getattr(module, "cls_to_become", None):  # a lazy module changes class at its first call
            vars(module)["cls_to_become"] = converted_class(becomes)
        set_class(module, converted_class(class_of(module)))
    return model


def revert(model: Model) -> Model:
    """Undo `convert` and `fuse`, in place, and return `model`."""
    require_module(model)
    for module in model.modules():
        revert_one(module)
    return model


@contextlib.contextmanager
def reverted(model: Model) -> Iterator[Model]:
    """Stock modules for a while, so that a pickle, a script or an export made inside needs no torch_miconv.

    Afterwards each module is as it was: converted, fused, frozen or excluded. Edits made inside are kept.
    """
    require_module(model)
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(_one_reverted(module))
        yield model


@contextlib.contextmanager
def _one_reverted(module: nn.Module) -> Iterator[None]:
    ours, before = class_of(module), dict(vars(module))
    revert_one(module)
    stock, after = class_of(module), dict(vars(module))
    changed = [name for name in before if name not in after or after[name] is not before[name]]
    try:
        yield
    finally:
        if class_of(module) is stock:
            if ours is not stock:
                set_class(module, ours)
            untouched = [name for name in changed if vars(module).get(name) is after.get(name)]
            vars(module).update({name: before[name] for name in untouched})
        elif class_of(module) is getattr(stock, "cls_to_become", None):  # it was lazy, and has been called
            set_class(module, before.get("cls_to_become", class_of(module)))


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")


def is_convolution(module: nn.Module) -> bool:
    return isinstance(module, tuple(OURS))


def is_converted(module: nn.Module) -> bool:
    return isinstance(module, tuple(_STOCK))


def obstacle(conv: nn.Module) -> str | None:
    """Why a stock convolution cannot be converted."""
    cls = original_class(class_of(conv))
    for name in ("forward", CONV_FORWARD):
        if name in vars(conv):
            return f"its {name} was replaced"
        if getattr(cls, name) is not getattr(_stock_base(cls), name):
            return f"{cls.__name__} overrides {name}"
    return None


@functools.cache
def converted_class(cls: type) -> type:
    """Pickles refer to this function by name."""
    return OURS.get(cls) or derived_class(cls, (cls, OURS[_stock_base(cls)]), converted_class)


@functools.cache
def stock_block_class(cls: type) -> type:
    """A FusedConv that calls its modules in turn. Pickles refer to this function by name."""

    def forward(self: FusedConv, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.conv(x) if self.norm is None else self.norm(self.conv(x))
        if residual is not None and not self.add_after_activation:
            y = y + residual
        if isinstance(self.activation, nn.Module):
            y = self.activation(y)
        elif link := self._activation():
            y = Activation.formula(y, link[1])
        return y + residual if residual is not None and self.add_after_activation else y

    return derived_class(cls, (cls,), stock_block_class, forward=forward)


def _stock_base(cls: type) -> type:
    return next(stock for stock in OURS if issubclass(cls, stock))


def revert_one(module: nn.Module) -> None:
    for name in (EXCLUDED, PLANS, "cls_to_become"):
        vars(module).pop(name, None)
    if function := own_forward(module):
        vars(module)["forward"] = MethodType(unplanned(function), module)
    cls = class_of(module)
    stock = _STOCK.get(original_class(cls), original_class(cls))
    if stock.forward is FusedConv.forward:  # type: ignore[attr-defined]
        stock = stock_block_class(stock)
    if stock is not cls:
        set_class(module, stock)


def _modules_under(model: nn.Module, names: Iterable[str]) -> set[int]:
    require_module(model)
    known = dict(model.named_modules(remove_duplicate=False))
    found: set[int] = set()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"exclude takes the names of modules, got {type(name).__name__}")
        if name not in known:
            hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1))
            raise ValueError(f"exclude: {type(model).__name__} has no module named {name!r}{hint}")
        found.update(map(id, known[name].modules()))
    return found
