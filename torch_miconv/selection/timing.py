"""Times a launch on tensors of its own."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from torch_miconv.problem import Problem
from torch_miconv.problem.layout import Sizes, extent
from torch_miconv.support import torch_state

_SAMPLE_SECONDS = 2e-4  # calls are repeated until one sample takes about this long
_SUSTAINED_SECONDS = 2e-3
_MOST_CALLS = 16
_HOST_CYCLES_PER_CALL = 150_000  # GPU clock cycles within which the host can queue one call


def random_inputs(problem: Problem, device: torch.device) -> tuple[Tensor, ...]:
    """A launch's inputs, with the problem's strides and alignment. PyTorch's generator is left alone."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(sizes: Sizes, strides: Sizes, dtype: torch.dtype, least: float = -1.0) -> Tensor:
        offset = 0 if problem.aligned else 1
        memory = torch.empty(offset + extent(sizes, strides), dtype=dtype, device=device)
        return memory.uniform_(least, 1.0, generator=generator).as_strided(sizes, strides, offset)

    first, second, result = problem.shapes
    inputs = [
        draw(first, problem.first_strides, problem.dtype),
        draw(second, problem.second_strides, problem.dtype),
    ]
    for name in problem.epilogue.inputs:
        dtype, sizes, strides = problem.epilogue.layout_of(
            name, problem.dtype, result, problem.result_strides
        )
        inputs.append(draw(sizes, strides, dtype, least=0.5 if len(sizes) < 3 else -1.0))
    return tuple(inputs)


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, which forbids timing."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _sample(call: Callable[[], object], device: torch.device, calls: int) -> float:
    if device.type == "cpu":
        began = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - began) / calls
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch_state.stall_gpu(_HOST_CYCLES_PER_CALL * calls)  # so that the calls run back to back
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def _calls_to_fill(seconds: float, each: float) -> int:
    return min(int(seconds / max(each, 1e-9)) + 1, _MOST_CALLS)


def seconds_per_call(
    call: Callable[[], object], device: torch.device, samples: int = 3, hopeless: float = float("inf")
) -> float:
    """The best of several samples, of a call that has run before. A first one over `hopeless` ends it."""
    best = _sample(call, device, 1)
    if best > hopeless:
        return best
    calls = _calls_to_fill(_SAMPLE_SECONDS, best)
    return min([best, *(_sample(call, device, calls) for _ in range(samples - 1))])


def sustained_seconds(call: Callable[[], object], device: torch.device, briefly: float) -> float:
    """A second look at a call that took `briefly`. On an H100, some tiles slow by a third within 1 ms."""
    if device.type == "cpu":
        return min(briefly, seconds_per_call(call, device))
    return min(_sample(call, device, _calls_to_fill(_SUSTAINED_SECONDS, briefly)) for _ in range(2))
