"""Batch norm: by given statistics, by the batch's own, and the gradient of the latter.

A training norm's statistics are [3, C]: the mean, the inverse deviation and the unbiased variance.
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, fx, nn

from torch_miconv.chain.op import REQUIRED, Flow, Found, Link, Op, Values, arguments_of, spread
from torch_miconv.problem.epilogue import accumulator_dtype
from torch_miconv.problem.layout import Sizes
from torch_miconv.support.torch_modules import check_rank

RUNNING = ("running_mean", "running_variance", "batches")  # the buffers that a training norm updates


def batch_norm_layer(input: Tensor, *arguments: Any) -> Tensor:
    """In a graph, all that a batch-norm module does: F.batch_norm, the counter and the check of the rank."""
    raise NotImplementedError("every such node is lowered to a chain")


def layer_arguments(norm: Any) -> tuple[Any, ...]:
    """What a module passes to F.batch_norm after the input, and its counter. No momentum means an average."""
    tracking = norm.training and norm.track_running_stats
    mean, variance = (norm.running_mean, norm.running_var) if tracking or not norm.training else (None, None)
    training = norm.training or (mean is None and variance is None)
    count, momentum = (norm.num_batches_tracked, norm.momentum) if tracking else (None, 0.0)
    momentum = 0.0 if count is None and momentum is None else momentum
    return mean, variance, norm.weight, norm.bias, training, momentum, norm.eps, count


def _read_layer(input: Any, *arguments: Any) -> Found | None:
    mean, variance, scale, shift, training, momentum, eps, count, ranks = arguments
    values = {"scale": scale, "shift": shift, "eps": eps, "ranks": ranks}
    if isinstance(training, fx.Node):
        return None
    if not training:
        return Found(input, ("BatchNormInference", {**values, "mean": mean, "variance": variance}))
    if mean is not None:
        values.update(running_mean=mean, running_variance=variance, batches=count, momentum=momentum)
    return Found(input, ("BatchNormTraining", values))


def _read_function(*args: Any, **kwargs: Any) -> Found | None:
    return _read_layer(*arguments_of(nn.functional.batch_norm, *args, **kwargs).values(), None, None)


def _read_module(norm: Any, x: Tensor) -> tuple[Tensor, Link]:
    check_rank(norm, x)
    return _read_layer(x, *layer_arguments(norm), None)[:2]  # type: ignore[index]


def _check(values: Values, shape: Sizes, training: bool) -> None:
    """PyTorch's conditions."""
    if (ranks := values.get("ranks")) and len(shape) not in ranks:
        raise ValueError(f"expected {'D or '.join(map(str, ranks))}D input (got {len(shape)}D input)")
    if not training and (values.get("mean") is None or values.get("variance") is None):
        raise RuntimeError("BatchNorm: running_mean and running_var must be defined in evaluation mode")
    if training and shape[0] == 1 and math.prod(shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got size {list(shape)}")
    if training and values["eps"] <= 0:
        raise ValueError(f"batch_norm eps must be positive during training, but got {values['eps']}")


def _widened(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise RuntimeError(f"BatchNorm: expected a floating-point input, but got {x.dtype}")
    return x.to(accumulator_dtype(x.dtype))


def _moments(wide: Tensor) -> tuple[Tensor, Tensor]:
    return torch.var_mean(wide, (0, *range(2, wide.dim())), correction=0)


def statistics_of(x: Tensor, values: Values) -> Tensor | None:
    """An empty batch has none."""
    if not x.numel():
        return None
    (variance, mean), count = _moments(_widened(x.detach())), x.numel() // x.shape[1]
    return torch.stack((mean, (variance + values["eps"]).rsqrt(), variance * count / (count - 1)))


def update_running(values: Values, statistics: Tensor | None) -> None:
    """Fold a batch's statistics into the running ones, if there are any. An empty batch is only counted."""
    mean, variance, count = map(values.get, RUNNING)
    if count is not None:
        count.add_(1)
    if mean is not None and statistics is not None:
        share = count.to(statistics).reciprocal() if values["momentum"] is None else values["momentum"]  # type: ignore[union-attr]
        for buffer, batch in zip((mean, variance), statistics.detach()[::2], strict=True):
            buffer.copy_((1 - share) * buffer.to(batch.dtype) + share * batch.reshape(buffer.shape))  # type: ignore[union-attr]


@dataclass(frozen=True)
class _Norm(Op):
    mode: str = "spatial"  # or "per_activation"

    slot, word, opens = "norm", "batch norm", True
    after: ClassVar[tuple[str, ...]] = ("input", "conv", "bias")

    @classmethod
    def fit(cls, values: Values, flow: Flow) -> Flow | None:
        _check(values, flow.shape, cls is BatchNormTraining)
        for name in cls.tensors:
            if name != "batches" and (vector := values.get(name)) is not None:
                learnt = name in ("mean", "variance") and vector.requires_grad and torch.is_grad_enabled()
                if learnt or vector.dim() != 1:  # PyTorch only counts a vector's elements
                    return None
        keeps_format = len(flow.shape) > 3 and values.get("written") != "instance"
        flow = flow._replace(channels_last=flow.channels_last and keeps_format)
        return flow.afresh() if flow.x.is_cpu else flow

    @classmethod
    def formula(cls, x: Tensor, values: Values) -> Tensor:
        _check(values, x.shape, training := cls is BatchNormTraining)
        y = _widened(x)
        if y.numel() or not training:
            variance, mean = _moments(y) if training else (values["variance"], values["mean"])
            y = (y - spread(mean, y)) * (spread(variance, y) + values["eps"]).rsqrt()
        if values.get("scale") is not None:
            y = y * spread(values["scale"], y)
        y = (y if values.get("shift") is None else y + spread(values["shift"], y)).to(x.dtype)
        return y.contiguous() if values.get("written") == "instance" else y

    @property
    def per_activation(self) -> bool:
        name = str(self.mode).strip().lower().replace("-", "_")
        if name not in ("spatial", "per_activation"):
            raise ValueError(f"unknown mode {self.mode!r}; valid are spatial, per_activation")
        return name == "per_activation"

    def _taking(self, **arguments: object) -> Values:
        return {"scale": REQUIRED, "shift": REQUIRED, **arguments, "eps": 1e-5}

    def expects(self, argument: str, shape: Sizes) -> tuple[Sizes, bool]:
        return (shape, True) if argument == "x" else (shape[1:] if self.per_activation else shape[1:2], False)

    def check(self, values: Values) -> None:
        if not (values["eps"] > 0 or (values["eps"] == 0 and "mean" in values)):
            raise ValueError(f"{self.label}: {self.keyword('eps')} must be positive, not {values['eps']}")
        if (values.get("saved_mean") is None) != (values.get("saved_invstd") is None):
            raise TypeError(f"{self.label}: give both saved_mean and saved_invstd, or neither")


@dataclass(frozen=True)
class BatchNormInference(_Norm):
    """Normalises by given statistics. Takes `scale`, `shift`, `mean`, `variance` and `eps`."""

    tensors = ("scale", "shift", "mean", "variance")
    readers = {nn.functional.batch_norm: _read_function, batch_norm_layer: _read_layer}
    modules = {nn.BatchNorm2d.forward: _read_module}

    def arguments(self) -> Values:
        return self._taking(mean=REQUIRED, variance=REQUIRED)


@dataclass(frozen=True)
class BatchNormTraining(_Norm):
    """Normalises by the batch's statistics, and also returns them as `saved_mean` and `saved_invstd`.

    Takes `scale`, `shift` and `eps`; with `running`, also `running_mean`, `running_variance` and `momentum`.
    """

    _: KW_ONLY
    running: bool = True

    tensors, outside = ("scale", "shift", *RUNNING), (*RUNNING, "momentum")
    results = ("saved_mean", "saved_invstd")

    def arguments(self) -> Values:
        running = {"running_mean": REQUIRED, "running_variance": REQUIRED, "momentum": 0.1}
        return self._taking(**running) if self.running else self._taking()


@dataclass(frozen=True)
class BatchNormBackward(_Norm):
    """The gradient of a training norm's input. Also returns `scale_gradient` and `shift_gradient`.

    Takes `x`, `scale`, `shift`, `eps`, and `saved_mean` and `saved_invstd`, which it recomputes if absent.
    """

    slot, after = "norm backward", ("activation backward",)
    results = ("scale_gradient", "shift_gradient", "residual_gradient")

    def arguments(self) -> Values:
        return self._taking(x=REQUIRED, saved_mean=None, saved_invstd=None)
