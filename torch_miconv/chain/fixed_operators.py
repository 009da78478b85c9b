"""`fused`, `fused_forward` and `fused_backward`, which stored programs hold. Each takes one fixed record."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_miconv.chain import operators
from torch_miconv.chain.encoding import encode
from torch_miconv.chain.op import Chain, Link
from torch_miconv.chain.ops.conv import read_operator
from torch_miconv.chain.staging import split
from torch_miconv.conv.operators import RESOLVED, SETTINGS, define_composite

_NAMES = ("x", "weight", "bias", "scale", "shift", "mean", "variance", "residual")
_NORMS = {"inference": "BatchNormInference", "training": "BatchNormTraining"}
_RECORD = (
    "Tensor? bias, Tensor? scale, Tensor? shift, Tensor? mean, Tensor? variance, Tensor? residual, "
    "str? norm, str? add, str activation, float conv_scale, float residual_scale, float eps, float alpha, "
    "float beta, float gamma"
)


def _chain(conv: Link | None, record: Sequence[Any]) -> Chain:
    bias, scale, shift, mean, variance, residual, norm, add, mode = record[:9]
    conv_scale, residual_scale, eps, alpha, beta, gamma = record[9:]
    if norm not in (None, *_NORMS) or add not in (None, "before", "after"):
        raise ValueError(f"unknown norm {norm!r} or add {add!r}: valid: {', '.join(_NORMS)}; before, after")
    adding = ("Add", {"residual": residual, "residual_scale": residual_scale})
    links: tuple[Any, ...] = (
        conv and ("Conv", conv[1] | {"conv_scale": conv_scale}),
        ("Bias", {"bias": bias, "conv_scale": conv_scale}),
        norm and (_NORMS[norm], dict(scale=scale, shift=shift, mean=mean, variance=variance, eps=eps)),  # noqa: C408
        add == "before" and adding,
        ("Activation", {"mode": mode, "alpha": alpha, "beta": beta, "gamma": gamma}),
        add == "after" and adding,
    )
    return tuple(filter(None, links))


def _fused(x: Tensor, weight: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    conv = None if weight is None else read_operator(x, weight, None, *arguments[15:]).link
    y, *measured = operators.decompose(x, _chain(conv, arguments[:15]))
    return y, measured[0] if measured else y.new_empty(0)


def _stage(x: Any, chain: Chain, wanted: list[bool], call: Any, channels_last: bool, **more: Any) -> Any:
    tensors, settings = split(x, chain)
    present = {name: tensor for name, tensor in (tensors | more).items() if tensor is not None}
    names = [name for name, want in zip(_NAMES, wanted, strict=True) if want]
    return encode((present, [op for op, _ in chain], settings, names, call, channels_last))


def _forward(x: Tensor, weight: Tensor | None, *arguments: Any) -> list[Tensor]:
    wanted, *call, channels_last = arguments[15:]
    chain = _chain(None if weight is None else ("Conv", {"weight": weight}), arguments[:15])
    return operators.FORWARD(*_stage(x, chain, wanted, None if weight is None else call, channels_last))


def _backward(gradient: Tensor, x: Tensor | None, *arguments: Any) -> list[Tensor]:
    wanted, y, mask, statistics, channels_last = arguments[15:]
    kept = {"gradient": gradient, "y": y, "mask": mask, "statistics": statistics}
    return operators.BACKWARD(*_stage(x, _chain(None, arguments[:15]), wanted, None, channels_last, **kept))


_GIVEN = f"Tensor input, Tensor? weight, {_RECORD}"
_KEPT = "Tensor? output, Tensor? mask, Tensor? statistics, bool channels_last"
define_composite("fused", f"({_GIVEN}, {SETTINGS}) -> (Tensor, Tensor)", _fused)
define_composite(
    "fused_forward", f"({_GIVEN}, bool[] wanted, bool transposed, {RESOLVED}) -> Tensor[]", _forward
)
define_composite(
    "fused_backward",
    f"(Tensor grad_output, Tensor? input, {_RECORD}, bool[] wanted, {_KEPT}) -> Tensor[]",
    _backward,
)
