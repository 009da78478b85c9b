"""The stages of a compiled plan. Each is as many of its ops as one chain of kernels can hold."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_miconv import passes
from torch_miconv.checks import check_call
from torch_miconv.epilogue import CHANNEL_VECTORS, Epilogue, Scalars, accumulator_dtype
from torch_miconv.fused import compute
from torch_miconv.fused.chain import Chain, Running, Tensors
from torch_miconv.fused.function import run_chain
from torch_miconv.fused.steps import BACKWARD_KINDS, Step
from torch_miconv.layout import Sizes, dense_strides
from torch_miconv.passes import Batch, Evidence, Frame, Gradients, dense, is_channels_last
from torch_miconv.program import Launch
from torch_miconv.selection.dispatch import launch_for

Values = dict[str, Any]  # a stage's checked arguments, without their prefixes

# The order in which a stage holds ops. Its one Add stands on either side of the activation.
_PLACES = {
    "Conv": 0,
    "Bias": 1,
    "BatchNormInference": 2,
    "BatchNormTraining": 2,
    "Add": 3,
    "Activation": 4,
    "ActivationBackward": 0,
    "BatchNormBackward": 1,
}
_NORMS: dict[str, Any] = {"BatchNormInference": "inference", "BatchNormTraining": "training"}
# The modes whose output fixes their derivative, as in csrc/common/norm.h.
_BY_OUTPUT = ("identity", "logistic", "tanh", "relu", "softrelu", "clipped_relu", "clamp", "hardsigmoid")
_BY_OUTPUT_WITH_POSITIVE_ALPHA = ("leaky_relu", "elu")


def _joins(held: Sequence[Step], step: Step) -> bool:
    last = held[-1]
    if (last.kind in BACKWARD_KINDS) != (step.kind in BACKWARD_KINDS):
        return False
    if step.kind == "Add":
        return all(other.kind != "Add" for other in held)
    if step.per_activation and step.kind not in BACKWARD_KINDS:  # no per-channel op can share its pass
        return False
    return _PLACES[step.kind] > max(_PLACES[other.kind] for other in held)


def group(steps: Sequence[Step]) -> list[list[Step]]:
    groups: list[list[Step]] = []
    for step in steps:
        if groups and _joins(groups[-1], step):
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups


def _scalars(values: Values) -> Scalars:
    return Scalars(**{name: values[name] for name in Scalars._fields if name in values})


class Stage(abc.ABC):
    """Built on an example of its input. `example` then stands for its result."""

    results: tuple[str, ...] = ()  # the keywords of what it returns besides

    def __init__(self, steps: Sequence[Step], x: Tensor) -> None:
        self.steps = steps
        self.launches: list[Launch] = []
        self.activation = next((step.activation for step in steps if "alpha" in step.arguments), "identity")
        self.norm = next((step for step in steps if "eps" in step.arguments), None)
        self.call = None
        if conv := steps[0].conv:
            try:
                self.weight = x.new_empty(steps[0].weight_shape)
                self.call = check_call(x.dim() - 2, x, self.weight, None, *conv)[0]
            except (RuntimeError, TypeError) as error:
                raise ValueError(f"{steps[0].label}: {error}") from None
        self.shape: Sizes = tuple(compute.result_shape(self.call, x))
        self.channels_last = self.call.channels_last if self.call else is_channels_last(x)
        self.example = x.new_empty_strided(self.shape, dense_strides(self.shape, self.channels_last))
        self.flattens = self.norm is not None and self.norm.per_activation
        self.frame = Frame.of(self._flat(self.example), self.channels_last and not self.flattens)
        count = self.frame.shape[0] * math.prod(self.frame.shape[2:])
        if self.norm and self.norm.kind != "BatchNormInference" and count == 1:
            raise ValueError(
                f"{self.norm.label}: needs more than 1 value per statistic, in {list(self.shape)}"
            )

    def _flat(self, tensor: Any, leading: int = 1) -> Any:
        """A per-activation norm is a spatial one on [N, features], with the features in memory order."""
        if tensor is None or not self.flattens:
            return tensor
        return (tensor.movedim(leading, -1) if self.channels_last else tensor).flatten(leading)

    def _unflat(self, tensor: Any, leading: int = 1) -> Any:
        if tensor is None or not self.flattens:
            return tensor
        _, channels, *spatial = self.shape
        if not self.channels_last:
            return tensor.unflatten(leading, (channels, *spatial))
        return tensor.unflatten(leading, (*spatial, channels)).movedim(-1, leading)

    def check(self, values: Values) -> None:  # noqa: B027
        """Refuse arguments that are wrong together."""

    @abc.abstractmethod
    def run(self, x: Tensor, values: Values) -> tuple[Any, ...]:
        """The result, and then those that `results` names."""


class ForwardStage(Stage):
    def __init__(self, steps: Sequence[Step], x: Tensor) -> None:
        super().__init__(steps, x)
        kinds = [step.kind for step in steps]
        add: Any = (
            None if "Add" not in kinds else "after" if kinds[-2:] == ["Activation", "Add"] else "before"
        )
        self.chain = Chain(_NORMS[self.norm.kind] if self.norm else None, add, self.activation)
        if self.norm and self.chain.norm == "training":
            self.results = (self.norm.keyword("saved_mean"), self.norm.keyword("saved_invstd"))
        if self.example.numel():
            self._build(x)

    def _build(self, x: Tensor) -> None:
        """Prepare the launches of a typical run. Any other uses the same libraries."""
        wide, training = accumulator_dtype(x.dtype), self.chain.norm == "training"
        taken = {argument for step in self.steps for argument in step.arguments}
        vectors: Any = [wide if name in taken else None for name in CHANNEL_VECTORS]
        epilogue = Epilogue(*vectors)._replace(add=self.chain.add, activation=self.activation)
        moment_rows = 0
        if call := self.call:
            own = compute.WITH_MOMENTS if training else epilogue
            inputs = (x, self.weight, self.example)
            launch = launch_for(call.direction, call.geometry, inputs, call.channels_last, own, call.options)
            self.launches.append(launch)
            moment_rows = sum(sizes[0] for sizes, _, _ in getattr(launch, "outputs", ())[1:])
            del self.weight
        if training or not call:
            batch = Batch(moment_rows, (wide, wide) if "momentum" in taken else None) if training else None
            self.launches.append(passes.forward_launch(self.frame, epilogue, batch, False))

    def run(self, x: Tensor, values: Values) -> tuple[Any, ...]:
        vectors = [self._flat(values.get(name), 0) for name in CHANNEL_VECTORS]
        tensors = Tensors._make(
            (self._flat(x), values.get("weight"), *vectors, self._flat(values.get("residual")))
        )
        running = None
        if "momentum" in values:
            running = Running(values["running_mean"], values["running_variance"], None, values["momentum"])
        chain = self.chain._replace(scalars=_scalars(values))
        y, statistics = run_chain(self.steps[0].conv, chain, tensors, None if self.flattens else running)
        y, statistics = self._unflat(y), self._unflat(statistics)
        if statistics is None:  # an empty batch has none
            return y, *[None] * len(self.results)
        if running and self.flattens:
            compute.update_running(running, statistics)
        return y, statistics[0], statistics[1]


class BackwardStage(Stage):
    def __init__(self, steps: Sequence[Step], x: Tensor) -> None:
        super().__init__(steps, x)
        self.joint = len(steps) == 2
        if self.norm:
            names = ("scale_gradient", "shift_gradient", "residual_gradient")
            self.results = tuple(map(self.norm.keyword, names[: 2 + self.joint]))
        if x.numel():
            training = self.norm is not None
            wide = accumulator_dtype(x.dtype) if training else None
            epilogue = Epilogue(None, wide, wide, activation=self.activation)
            evidence = Evidence(x=training, statistics=training, input=not training)
            wanted = Gradients(x=True, scale=training, shift=training)
            self.launches.append(passes.backward_launch(self.frame, epilogue, evidence, wanted))

    def check(self, values: Values) -> None:
        if self.norm and (values["saved_mean"] is None) != (values["saved_invstd"] is None):
            raise TypeError(f"{self.norm.label}: give both saved_mean and saved_invstd, or neither")
        if "input" not in values or values["input"] is not None:
            return
        step, mode = self.steps[0], self.activation
        if values["output"] is None:
            if not self.joint:
                raise TypeError(
                    f"{step.label}: missing argument {step.keyword('input')!r} or {step.keyword('output')!r}"
                )
        elif not (mode in _BY_OUTPUT or (mode in _BY_OUTPUT_WITH_POSITIVE_ALPHA and values["alpha"] > 0)):
            raise ValueError(f"{step.label}: this {mode} has no derivative from its output. Give its input.")

    @torch.no_grad()
    def run(self, x: Tensor, values: Values) -> tuple[Any, ...]:
        scale, shift, input = values.get("scale"), values.get("shift"), values.get("input")
        output = values.get("output") if input is None else None
        wanted = Gradients(
            True,
            self.joint and (input is not None or output is not None),
            False,
            scale is not None,
            shift is not None,
        )
        if x.numel():
            outputs = iter(self._launch(x, values, input, output, wanted))
            dx, t, _, dscale, dshift = [next(outputs) if want else None for want in wanted[:5]]
            dx, t = self._unflat(dx), self._unflat(t)
            dscale, dshift = self._unflat(dscale, 0), self._unflat(dshift, 0)
        else:
            dx, t, dscale, dshift = [None if v is None else torch.zeros_like(v) for v in (x, x, scale, shift)]
        return (dx, dscale, dshift, t)[: 1 + len(self.results)]

    def _launch(
        self, gradient: Tensor, values: Values, input: Tensor | None, output: Tensor | None, wanted: Gradients
    ) -> list[Tensor]:
        frame, scalars = self.frame._replace(threads=torch.get_num_threads()), _scalars(values)
        if output is not None and self.activation in ("clipped_relu", "clamp"):
            alpha, beta = torch.tensor(
                (scalars.alpha, scalars.beta), dtype=frame.dtype, device="cpu"
            ).tolist()
            scalars = scalars._replace(alpha=alpha, beta=beta)  # the bounds as the output holds them
        dy, x, output, input = [
            None if tensor is None else dense(self._flat(tensor), frame.channels_last)
            for tensor in (gradient, values.get("x"), output, input)
        ]
        statistics = None
        if x is not None and values["saved_mean"] is None:
            statistics = passes.statistics_launch(frame)((x,), scalars)[0]
        elif x is not None:
            rows = [self._flat(values[name], 0) for name in ("saved_mean", "saved_invstd")]
            statistics = torch.stack(rows).to(accumulator_dtype(x.dtype))
        scale, shift = [
            None if (v := values.get(name)) is None else self._flat(v, 0).contiguous()
            for name in ("scale", "shift")
        ]
        dtypes: Any = [None if vector is None else vector.dtype for vector in (None, scale, shift)]
        epilogue = Epilogue(*dtypes)._replace(activation=self.activation)
        evidence = Evidence(x is not None, output is not None, False, x is not None, input is not None)
        inputs = tuple(
            tensor for tensor in (dy, x, output, statistics, input, scale, shift) if tensor is not None
        )
        return passes.backward_launch(frame, epilogue, evidence, wanted)(inputs, scalars)
