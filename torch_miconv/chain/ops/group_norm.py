"""Group norm, and instance norm, which has a group for each channel and is marked by `norm_groups` of zero.

`moments` are those of the stage's input, where its producer took them. In a model, `written` names the stock
function, whose layout and autocast rule the result keeps.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from torch_miconv.chain.moved import mark, mark_of
from torch_miconv.chain.op import Chain, Flow, Found, Link, Op, Values, arguments_of, spread
from torch_miconv.problem.epilogue import accumulator_dtype
from torch_miconv.problem.geometry import integer
from torch_miconv.problem.layout import Sizes

_INSTANCE_RANKS = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}


def _read_group(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Found | None:
    values = {"scale": weight, "shift": bias, "eps": eps, "norm_groups": num_groups, "written": "group"}
    return Found(input, ("GroupNorm", values)) if type(num_groups) is int and num_groups > 0 else None


def _read_instance(*args: Any, **kwargs: Any) -> Found | None:
    input, mean, variance, weight, bias, own, _, eps = arguments_of(F.instance_norm, *args, **kwargs).values()
    values = {"scale": weight, "shift": bias, "eps": eps, "written": "instance"}
    if isinstance(own, fx.Node) or (own and (mean is not None or variance is not None)):
        return None
    if own:
        return Found(input, ("GroupNorm", values | {"norm_groups": 0}))
    return Found(input, ("BatchNormInference", values | {"mean": mean, "variance": variance}))


def _read_group_module(norm: Any, x: Tensor) -> tuple[Tensor, Link] | None:
    found = _read_group(x, norm.num_groups, norm.weight, norm.bias, norm.eps)
    return found and found[:2]


def _read_instance_module(norm: Any, x: Tensor) -> tuple[Tensor, Link] | None:
    if not any(isinstance(norm, kind) and x.dim() == rank for kind, rank in _INSTANCE_RANKS.items()):
        return None
    own = norm.training or not norm.track_running_stats
    found = _read_instance(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, own, 0.0, norm.eps)
    return found and found[:2]


def groups_of(values: Values, shape: Sizes) -> int:
    """Checks PyTorch's conditions."""
    groups, written = values["norm_groups"], values.get("written")
    if len(shape) < 2:
        raise RuntimeError(f"GroupNorm: expected at least 2 dimensions, but got {len(shape)}")
    if groups < 0 or (groups and shape[1] % groups):
        raise RuntimeError(
            f"GroupNorm: expected the channels of {list(shape)} to be divisible by {groups} groups"
        )
    if written == "instance" and math.prod(shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 spatial element when training, got input size {list(shape)}")
    if written == "group" and math.prod(shape) == groups:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {list(shape)}"
        )
    return groups or shape[1]


def widens(x: Tensor) -> bool:
    """Whether stock's group and layer norms return float32 for it, as under a GPU's autocast."""
    return x.is_cuda and x.element_size() == 2 and torch.is_autocast_enabled("cuda")


def widened(x: Tensor, link: Link, rest: Chain) -> tuple[Tensor, Chain] | None:
    """Restates a norm that `widens`."""
    return (mark(x.float(), mark_of(x)), (link, *rest)) if widens(x) else None


def _is_contiguous(values: Values, x: Tensor) -> bool:
    """Whether stock's result is, whatever the input's format."""
    written = values.get("written")
    return written == "instance" or (written == "group" and (not x.is_cpu or x.dim() < 4))


def moments_of(x: Tensor) -> Tensor:
    """By formula, as passes/sample_norm.py lays them out. They are a hint, so what has none gives nothing."""
    if x.dim() < 2 or not x.numel() or not x.is_floating_point():
        return x.new_empty(0)
    wide = x.detach().to(accumulator_dtype(x.dtype)).reshape(*x.shape[:2], -1)
    return torch.stack(torch.var_mean(wide, 2, correction=0)[::-1], 1)


@dataclass(frozen=True)
class GroupNorm(Op):
    """Normalises each sample in `groups` groups of channels, or with None each channel by itself.

    Takes `eps`, and perhaps `scale` and `shift`.
    """

    groups: int | None = None

    slot, word, opens, after = "group norm", "group norm", True, ("input", "conv", "bias", "lift", "add")
    tensors = ("scale", "shift", "moments")
    readers = {F.group_norm: _read_group, F.instance_norm: _read_instance}
    modules = {nn.GroupNorm.forward: _read_group_module, nn.InstanceNorm2d.forward: _read_instance_module}

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        groups_of(values, flow.shape)
        if any(op.slot != "lift" for op, _ in flow.held):  # those end their stage, which takes the moments
            return None
        if values.get("written") == "group" and widens(flow.x) and not flow.may_stay_narrow:
            return None
        return flow._replace(channels_last=flow.channels_last and not _is_contiguous(values, flow.x))

    @staticmethod
    def restate(x: Tensor, values: Values, rest: Chain) -> tuple[Tensor, Chain] | None:
        return widened(x, ("GroupNorm", values), rest) if values.get("written") == "group" else None

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        groups = groups_of(values, x.shape)
        if not x.is_floating_point():
            raise RuntimeError(f"GroupNorm: expected a floating-point input, but got {x.dtype}")
        y = x.to(accumulator_dtype(x.dtype))
        if y.numel():
            parts = y.unflatten(1, (groups, -1))
            variance, mean = torch.var_mean(parts, tuple(range(2, parts.dim())), correction=0, keepdim=True)
            y = ((parts - mean) * (variance + values["eps"]).rsqrt()).flatten(1, 2)
        if values.get("scale") is not None:
            y = y * spread(values["scale"], y)
        if values.get("shift") is not None:
            y = y + spread(values["shift"], y)
        y = y if values.get("written") == "group" and widens(x) else y.to(x.dtype)
        return y.contiguous() if _is_contiguous(values, x) else y

    def arguments(self) -> Values:
        return {"scale": None, "shift": None, "eps": 1e-5}

    def settings(self) -> Values:
        if self.groups is not None and integer("groups", self.groups) < 1:
            raise ValueError(f"groups must be positive or None, not {self.groups}")
        return {"norm_groups": self.groups or 0}

    def check_shape(self, shape: Sizes) -> None:
        if shape[1] % (self.groups or 1):
            raise ValueError(
                f"{self.label}: the channels of {list(shape)} do not make {self.groups} equal groups"
            )

    def check(self, values: Values) -> None:
        if not values["eps"] > 0:
            raise ValueError(f"{self.label}: {self.keyword('eps')} must be positive, not {values['eps']}")
