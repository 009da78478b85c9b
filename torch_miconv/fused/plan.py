"""A FusionPlan, compiled for one kind of input."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_miconv.checks import has_kernels
from torch_miconv.fused.stages import BackwardStage, ForwardStage, Stage, Values, group
from torch_miconv.fused.steps import BACKWARD_KINDS, Step, check_chain, take_arguments
from torch_miconv.selection.options import current_options, options


def _kind(x: Any) -> str:
    return f"{list(x.shape)} of {x.dtype} on {x.device}" if isinstance(x, Tensor) else type(x).__name__


class CompiledPlan:
    """Call it as `run(x, **arguments)`. It keeps the options that it was compiled under."""

    def __init__(self, steps: Sequence[Step], x: Tensor) -> None:
        check_chain(steps)
        if not (isinstance(x, Tensor) and has_kernels(x) and 2 <= x.dim() <= 5):
            raise ValueError(
                f"{steps[0].label}: needs a floating-point tensor [N, C] with up to 3 more axes, "
                f"on the CPU or a GPU, not {_kind(x)}"
            )
        self._input = _kind(x)
        self._signature = (x.shape, x.dtype, x.device)
        self._options = current_options()
        self._stages: list[Stage] = []
        with self._as_compiled(x):
            for held in group(steps):
                stage = (BackwardStage if held[0].kind in BACKWARD_KINDS else ForwardStage)(held, x)
                x = vars(stage).pop("example")
                self._stages.append(stage)
        further = [name for stage in self._stages for name in stage.results]
        self._results = collections.namedtuple("Results", ["output", *further]) if further else None

    @contextlib.contextmanager
    def _as_compiled(self, x: Tensor) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if current_options() != self._options:
                stack.enter_context(options(**self._options._asdict()))
            if torch.is_autocast_enabled(x.device.type):
                stack.enter_context(torch.autocast(x.device.type, enabled=False))
            yield

    def __call__(self, x: Tensor, /, **arguments: Any) -> Any:
        checked = self._check(x, arguments)  # all of them, before the first stage moves a running statistic
        further: list[Tensor | None] = []
        with self._as_compiled(x):
            for stage, values in zip(self._stages, checked, strict=True):
                x, *more = stage.run(x, values)
                further += more
        return self._results(x, *further) if self._results else x

    def _check(self, x: Tensor, arguments: dict[str, Any]) -> list[Values]:
        if not isinstance(x, Tensor) or (x.shape, x.dtype, x.device) != self._signature:
            raise ValueError(
                f"{self._stages[0].steps[0].label}: compiled for {self._input}, but got {_kind(x)}"
            )
        checked = []
        for stage in self._stages:
            values: Values = {}
            for step in stage.steps:
                values |= take_arguments(step, arguments, stage.shape, x)
            stage.check(values)
            checked.append(values)
        if arguments:
            steps = (step for stage in self._stages for step in stage.steps)
            taken = "; ".join(
                f"{step.label} takes {', '.join(map(step.keyword, step.arguments))}" for step in steps
            )
            raise TypeError(f"no op takes the argument {next(iter(arguments))!r}: {taken}")
        return checked

    def __repr__(self) -> str:
        lines = [f"FusionPlan for {self._input}"]
        for stage in self._stages:
            lines.append(f"  {', '.join(step.label for step in stage.steps)} -> {list(stage.shape)}")
            for launch in stage.launches:
                label, kernels = getattr(launch, "label", "convolution"), getattr(launch, "kernels", ())
                lines.append(f"    {label}: {', '.join(kernels)}" if kernels else f"    {label}")
        return "\n".join(lines)
