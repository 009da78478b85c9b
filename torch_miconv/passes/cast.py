"""Casting an operand for autocast, and its gradient back."""

import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.native.program import FIRST_OUTPUT_SLOT, WORKSPACE_SLOT, Launch, NativeLaunch, Program
from torch_miconv.native.schedule import Recorded
from torch_miconv.passes.frame import cached_pass, unit
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import Sizes, is_dense
from torch_miconv.support.torch_state import is_lazy

_MOST_TENSORS = WORKSPACE_SLOT - FIRST_OUTPUT_SLOT


class _Casting(NamedTuple):
    """The subject of a cast."""

    sources: tuple[tuple[Sizes, Sizes, torch.dtype], ...]
    result: torch.dtype
    device: torch.device


def cast_launch(x: Tensor, dtype: torch.dtype) -> Launch:
    """From (x,) to [x as `dtype`], outside autograd. A GPU's is native, so that a replay can merge it."""
    if (
        x.is_cuda
        and x.numel()
        and not is_lazy(x)
        and any(is_dense(x.shape, x.stride(), last) for last in (False, True))
    ):
        return _gpu_cast_launch(_Casting(((x.shape, x.stride(), x.dtype),), dtype, x.device))
    return lambda inputs, scalars=(): [inputs[0].detach().to(dtype)]


@cached_pass
def _gpu_cast_launch(casting: _Casting) -> NativeLaunch:
    program, views = Program(), {}
    for at, (shape, strides, dtype) in enumerate(casting.sources):
        views[f"source_{at}"] = program.input(dtype, shape, strides)
        views[f"result_{at}"] = program.output(casting.result, shape, strides)
    program.step(unit("cast", Device.of(casting.device)), "cast", tensors=len(casting.sources), **views)
    return program.load("cast")._replace(subject=casting)


def with_casts_together(launches: list[Recorded]) -> list[Recorded]:
    """Those of given tensors come first, and those that no launch reads come last, several to a launch."""
    made = {number for each in launches for number in each.outputs}
    read = {number for each in launches for number in each.inputs}
    first, others, last = list[Recorded](), list[Recorded](), list[Recorded]()
    for each in launches:
        if not isinstance(getattr(each.launch, "subject", None), _Casting):
            others.append(each)
        elif made.isdisjoint(each.inputs):
            first.append(each)
        else:
            (others if read.issuperset(each.outputs) else last).append(each)
    return [*_together(first), *others, *_together(last)]


def _together(casts: list[Recorded]) -> list[Recorded]:
    kinds: dict[Any, list[Recorded]] = collections.defaultdict(list)
    for each in casts:
        kinds[each.launch.subject[1:]].append(each)
    found = []
    for kind, alike in kinds.items():
        for start in range(0, len(alike), _MOST_TENSORS):
            group = alike[start : start + _MOST_TENSORS]
            launch = _gpu_cast_launch(
                _Casting(tuple(each.launch.subject.sources[0] for each in group), *kind)
            )
            inputs, outputs = [each.inputs[0] for each in group], [each.outputs[0] for each in group]
            found.append(Recorded(launch, inputs, outputs, (), None))
    return found
