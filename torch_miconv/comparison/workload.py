"""The call that is compared, and one side's way of making it."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_miconv.comparison.copying import copy_of
from torch_miconv.rewrite.conversion import revert
from torch_miconv.support.torch_state import map_tensors


class Results(NamedTuple):
    """Of one call, copied to the CPU."""

    outputs: list[Tensor]
    gradients: list[Tensor]
    drew_random_numbers: bool


@dataclasses.dataclass(frozen=True)
class Workload:
    model: nn.Module
    method: str | None  # None to call the model itself
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    train: bool

    def tensors(self) -> list[Tensor]:
        return [*self.model.parameters(), *self.model.buffers(), *tensors_within((self.args, self.kwargs))]

    def gpus(self) -> list[torch.device]:
        return sorted({tensor.device for tensor in self.tensors() if tensor.is_cuda}, key=str)


class Runner:
    """Makes the call on a stock copy of the model, which the caller may then rewrite."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self.gpus = workload, workload.gpus()
        self.model: nn.Module = revert(copy_of(workload.model))
        if self.model.training != workload.train:  # or else a norm that was set to eval stays so
            self.model.train(workload.train)
        model, method = self.model, workload.method

        def forward(*args: Any, **kwargs: Any) -> Any:
            return (getattr(model, method) if method else model)(*args, **kwargs)

        # Dynamo limits the compilations of each code object, so runners must not share one.
        forward.__code__ = forward.__code__.replace()
        self.forward: Callable[..., Any] = forward

    @contextlib.contextmanager
    def prepared(self) -> Iterator[Callable[[], object]]:
        """One call, with nothing left in it that should not be measured. The model may edit its inputs."""
        args, kwargs = copy_of((self.workload.args, self.workload.kwargs))
        self._inputs = tensors_within((args, kwargs))
        try:
            with torch.set_grad_enabled(self.workload.train):
                # Autograd forbids editing a leaf.
                args, kwargs = map_tensors(lambda t: t.clone() if t.requires_grad else t, (args, kwargs))
                yield lambda: self._step(args, kwargs)
        finally:
            self._inputs = []
            for parameter in self.model.parameters():
                parameter.grad = None
            torch.clear_autocast_cache()  # as a program does that enters autocast for each step

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        output = self.forward(*args, **kwargs)
        if self.workload.train:
            _backward(tensors_within(output))
        return output

    def results(self) -> Results:
        """Of a call whose random numbers are the same on each side."""
        with seeded(self.gpus) as has_drawn, self.prepared() as call:
            outputs = tensors_within(call())
            gradients = [t.grad for t in (*self.model.parameters(), *self._inputs) if t.requires_grad]
            return Results(_kept(outputs), _kept(gradients), has_drawn())


def _kept(tensors: list[Any]) -> list[Tensor]:
    return [t.detach().to_dense().as_subclass(Tensor).to("cpu", copy=True) for t in tensors if t is not None]


def _backward(outputs: list[Tensor]) -> None:
    """The loss is the squared distance from 1. That from 0 would have no gradient behind a norm."""
    if not (outputs := [y for y in outputs if y.requires_grad and y.numel()]):
        raise ValueError("train=True needs an output that has a gradient, and the model returned none")
    with torch.autocast(outputs[0].device.type, enabled=False):
        wide = (y.to(torch.promote_types(y.dtype, torch.float32)) for y in outputs)
        torch.autograd.backward([(y - 1).abs().square().mean() for y in wide])


@contextlib.contextmanager
def seeded(gpus: list[torch.device]) -> Iterator[Callable[[], bool]]:
    """Seeds the generators and puts them back. What it gives tells whether PyTorch's have been used since."""
    generators = [torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)]
    python_state = random.getstate()
    with torch.random.fork_rng(gpus):
        states = [generator.manual_seed(0).get_state() for generator in generators]
        random.seed(0)
        try:
            yield lambda: not all(map(torch.equal, states, (each.get_state() for each in generators)))
        finally:
            random.setstate(python_state)


def tensors_within(value: object, seen: set[int] | None = None) -> list[Tensor]:
    """Those in containers, dataclasses and the attributes of other objects, such as a distribution."""
    if isinstance(value, Tensor):
        return [value]
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, nn.Module | ModuleType | type):
        return []
    seen.add(id(value))
    parts: Any
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        parts = getattr(value, "__dict__", {}).values()
    return [tensor for part in parts for tensor in tensors_within(part, seen)]
