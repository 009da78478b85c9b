"""Which layers a call spends its time in."""

import collections
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_miconv.comparison.measuring import seconds_of
from torch_miconv.comparison.workload import Runner
from torch_miconv.rewrite.conversion import is_convolution

_MOST_CALLS, _ENOUGH_SECONDS = 5, 1.0


class LayerTime(NamedTuple):
    """Seconds for each call of the model. `ours` is for a convolution with nothing fused to it."""

    name: str
    kind: str
    stock: float
    ours: float | None


def layer_times(
    runner: Runner, rewrite: Callable[[nn.Module], object], excluded: set[str]
) -> tuple[LayerTime, ...]:
    """The dearest first. It rewrites the convolutions of the runner's model, which must be stock."""
    layers = _layers(runner.model)
    kinds = {name: type(layer).__name__ for name, layer in layers.items()}
    stock = _least_seconds(runner, layers)
    convs = {name: layers[name] for name in stock if is_convolution(layers[name]) and name not in excluded}
    for conv in convs.values():
        rewrite(conv)
    seconds_of(runner)
    ours = _least_seconds(runner, layers)  # with the same hooks, as those take time too
    found = (LayerTime(n, kinds[n], stock[n], ours.get(n) if n in convs else None) for n in stock)
    return tuple(sorted(found, key=lambda layer: -max(layer.stock, layer.ours or 0)))


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """Modules with no children, but a convolution with all that it holds."""
    convs = filter(is_convolution, model.modules())
    inner = {id(part) for conv in convs for part in conv.modules() if part is not conv}
    return {
        name: module
        for name, module in model.named_modules()
        if id(module) not in inner and not isinstance(module, torch.jit.ScriptModule)
        if is_convolution(module) or not list(module.children())
    }


def _least_seconds(runner: Runner, layers: dict[str, nn.Module]) -> dict[str, float]:
    least: dict[str, float] = {}
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    for _ in range(_MOST_CALLS):
        for name, seconds in _seconds_in_one_call(runner, layers).items():
            least[name] = min(seconds, least.get(name, seconds))
        if time.perf_counter() > deadline:
            break
    return least


def _seconds_in_one_call(runner: Runner, layers: dict[str, nn.Module]) -> dict[str, float]:
    """In training, a layer's time includes that of the node which gives its output's gradient function."""
    spans: list[tuple[str, Any, Any]] = []
    opened: dict[str, Any] = {}
    gpu = runner.gpus[0] if runner.gpus else None

    def start(name: str, *_: Any) -> None:
        opened[name] = _now(gpu)

    def stop(name: str, *_: Any) -> None:
        spans.append((name, opened[name], _now(gpu)))

    def leave(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        stop(name)
        if isinstance(output, Tensor) and (node := output.grad_fn) is not None and node not in nodes:
            nodes.add(node)  # a layer that returns its input must not claim it again
            handles.append(node.register_prehook(functools.partial(start, name)))
            handles.append(node.register_hook(functools.partial(stop, name)))

    handles: list[Any] = []
    nodes: set[Any] = set()
    for name, layer in layers.items():
        handles.append(layer.register_forward_pre_hook(functools.partial(start, name), prepend=True))
        handles.append(layer.register_forward_hook(functools.partial(leave, name)))
    seconds_of(runner)
    nodes.clear()
    for handle in handles:
        handle.remove()
    totals: dict[str, float] = collections.defaultdict(float)
    for name, first, last in spans:
        totals[name] += first.elapsed_time(last) / 1e3 if gpu else last - first
    return totals


def _now(gpu: torch.device | None) -> Any:
    """An event does not stall the GPU, as waiting for it at each layer would."""
    if gpu is None:
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(gpu))
    return event
