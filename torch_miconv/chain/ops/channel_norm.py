"""A norm over the channels of each pixel: a layer norm, an RMS norm, or a division by the length.

In a model the first two come with `axes` (see across.py) and the `width` that they were written for. The
third may be `widened`: it stood between a cast to float32 and one back. So may an RMS norm that is `written`
in "arithmetic", which like the third keeps its input's format, and has `axes` only if the model moved them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_miconv.chain.op import Chain, Flow, Found, Op, Values, arguments_of, spread
from torch_miconv.chain.ops.across import across, puts_channels_last
from torch_miconv.chain.ops.group_norm import widened, widens
from torch_miconv.passes.pixel_norm import KINDS, MOST_CHANNELS
from torch_miconv.problem.epilogue import accumulator_dtype


def channel_norm(input: Tensor, values: Values) -> Tensor:
    """In a graph, a norm with the moves around it."""
    return ChannelNorm.formula(input, values)


def spelt_rms(input: Tensor, values: Values, dim: int) -> Tensor:
    """In a graph, the arithmetic of an RMS norm along any axis."""
    wide = input.float() if values["widened"] else input
    y = input * (wide.pow(2).mean(dim, keepdim=True) + values["eps"]).rsqrt()
    return y.to(input.dtype) if values["widened"] else y


def _read_normalize(*args: Any, **kwargs: Any) -> Found | None:
    input, p, dim, eps, out = arguments_of(F.normalize, *args, **kwargs).values()
    link = ("ChannelNorm", {"kind": "unit", "eps": eps, "written": "normalize"})
    return Found(input, link) if (p, dim, out) == (2, 1, None) else None


def _as_written(x: Tensor, values: Values) -> Tensor:
    kind, scale, eps = values["kind"], values.get("scale"), values["eps"]
    if values["written"] == "arithmetic":
        if "axes" not in values:
            return spelt_rms(x, values, 1)
        return across(lambda z: spelt_rms(z, values, -1), x, values["axes"])
    if values.get("widened"):
        return F.normalize(x.float(), dim=1, eps=eps).to(x.dtype)
    if kind == "unit":
        return F.normalize(x, dim=1, eps=eps)
    if kind == "rms":
        return across(lambda z: F.rms_norm(z, (values["width"],), scale, eps), x, values["axes"])
    return across(
        lambda z: F.layer_norm(z, (values["width"],), scale, values.get("shift"), eps), x, values["axes"]
    )


@dataclass(frozen=True)
class ChannelNorm(Op):
    """Normalises each pixel's channels: by their mean and variance ("layer"), by their root mean square
    ("rms") or to a length of one ("unit"). Takes `eps`, and perhaps `scale` and `shift`.
    """

    kind: str = "layer"

    slot, word, opens, tensors = "channel norm", "channel norm", True, ("scale", "shift")
    readers = {
        F.normalize: _read_normalize,
        channel_norm: lambda input, values: Found(input, ("ChannelNorm", dict(values))),
    }

    @staticmethod
    def fit(values: Values, flow: Flow) -> Flow | None:
        x, shape, axes = flow.x, flow.shape, values.get("axes")
        if len(shape) < 3 or shape[1] > MOST_CHANNELS or values["eps"] is None:
            return None
        if not values.get("written"):
            return flow._replace(order=None)
        if not puts_channels_last(axes, len(shape)):
            return None
        if values.get("widened"):
            return flow if x.element_size() <= 4 else None
        if widens(x) and not flow.may_stay_narrow:
            return None
        if values["written"] != "module":
            return flow
        vectors = [values[name] for name in ChannelNorm.tensors if values.get(name) is not None]
        promotes = values["kind"] == "rms" and any(vector.dtype is not x.dtype for vector in vectors)
        if values["width"] != shape[1] or promotes:
            return None
        return flow._replace(channels_last=True, order=None)

    @staticmethod
    def restate(x: Tensor, values: Values, rest: Chain) -> tuple[Tensor, Chain] | None:
        if values["eps"] is None and x.dtype in (torch.float32, torch.float64):
            return x, (("ChannelNorm", values | {"eps": torch.finfo(x.dtype).eps}), *rest)
        return (
            widened(x, ("ChannelNorm", values), rest)
            if values.get("written") and values["kind"] != "rms" and not values.get("widened")
            else None
        )

    @staticmethod
    def formula(x: Tensor, values: Values) -> Tensor:
        if values.get("written"):
            return _as_written(x, values)
        y, kind, eps = x.to(accumulator_dtype(x.dtype)), values["kind"], values["eps"]
        y = y - y.mean(1, keepdim=True) if kind == "layer" else y
        y = (
            F.normalize(y, dim=1, eps=eps)
            if kind == "unit"
            else y * (y.square().mean(1, keepdim=True) + eps).rsqrt()
        )
        if values.get("scale") is not None:
            y = y * spread(values["scale"], y)
        return (y if values.get("shift") is None else y + spread(values["shift"], y)).to(x.dtype)

    def arguments(self) -> Values:
        return {"scale": None, "shift": None, "eps": 1e-12 if self.settings()["kind"] == "unit" else 1e-5}

    def settings(self) -> Values:
        if (kind := str(self.kind).strip().lower()) not in KINDS:
            raise ValueError(f"unknown kind {self.kind!r}; valid are {', '.join(KINDS)}")
        return {"kind": kind}

    def check(self, values: Values) -> None:
        if not values["eps"] >= 0:
            raise ValueError(
                f"{self.label}: {self.keyword('eps')} must not be negative, as {values['eps']} is"
            )
