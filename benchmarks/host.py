"""Measures what torch_miconv costs besides its kernels: calls, new shapes, import, builds and workspace."""

import argparse
import contextlib
import functools
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
from layer_list import describe, read_layers
from workloads import WORKLOADS

import torch_miconv as mc
from torch_miconv.cli import zoo
from torch_miconv.native import extension
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.selection import dispatch
from torch_miconv.selection.candidates import offers
from torch_miconv.selection.options import current_options
from torch_miconv.selection.search import EFFORTS, units_to_time
from torch_miconv.support import text

_IMPORT = "import time, torch; t = time.perf_counter(); import torch_miconv; print(time.perf_counter() - t)"
_WORKSPACE_ALLOWANCE_BYTES = 64 * 2**20
_CALLS, _ROUNDS = 100, 30  # few enough calls in a row that a GPU's queue never fills


def host_seconds(call: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def warm_calls(device: torch.device, dtype: torch.dtype) -> None:
    channels = 64 if device.type == "cuda" else 8
    place = {"device": device, "dtype": dtype, "memory_format": torch.channels_last}
    x = torch.randn(1, channels, 4, 4).to(**place)
    modules = [library.Conv2d(channels, channels, 3, padding=1).to(**place) for library in (torch.nn, mc)]
    for name, mode in (("no_grad", torch.no_grad), ("with grad", torch.enable_grad)):
        with mode():
            calls = [functools.partial(module, x) for module in modules]
            rounds = [[host_seconds(call, device, _CALLS) for call in calls] for _ in range(_ROUNDS)]
        stock, ours = (text.duration(statistics.median(side)) for side in zip(*rounds, strict=True))
        print(f"warm call, {name}: ours {ours}, stock {stock}")


def new_shapes(device: torch.device, dtype: torch.dtype) -> None:
    for name, filter_, groups in (("pointwise", 1, 1), ("dense", 3, 1), ("depthwise", 3, 64)):
        module = mc.Conv2d(64, 64, filter_, groups=groups).to(
            device, dtype, memory_format=torch.channels_last
        )
        extra = []
        for size in range(8, 29):
            x = torch.randn(1, 64, size, size).to(device, dtype, memory_format=torch.channels_last)
            with torch.no_grad():
                first, warm = (host_seconds(functools.partial(module, x), device) for _ in range(2))
            extra.append(first - warm)
        print(f"first call of a new {name} shape: {text.duration(statistics.median(extra))} over a warm one")


def new_lengths(device: torch.device, dtype: torch.dtype) -> None:
    """The vocoder at batch 1, on lengths in random order, each once. The first call is not counted."""
    model = mc.fuse(WORKLOADS["vocoder"].build().eval().to(device, dtype), freeze=True)
    longest = 800 if device.type == "cuda" else 120

    @torch.no_grad()
    def seconds(length: int) -> float:
        x = torch.randn(1, length, 80, device=device, dtype=dtype)
        return host_seconds(lambda: model(x).sum().item(), device)  # which waits for the GPU

    seconds(longest)
    lengths = random.Random(0).sample(range(longest // 8, longest), longest // 4)
    new = list(map(seconds, lengths))
    known = [min(seconds(length) for _ in range(4)) for length in lengths[-10:]]
    for name, times in (("first 20", new[:20]), (f"next {len(new) - 20}", new[20:]), ("known", known)):
        median, mean, most = (text.duration(f(times)) for f in (statistics.median, statistics.mean, max))
        print(f"vocoder, {name} lengths: median {median}, mean {mean}, longest {most}")


def import_time(device: torch.device, dtype: torch.dtype) -> None:
    seconds = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(3)]
    print(f"import after torch: {text.duration(statistics.median(seconds))}")


def workspace(device: torch.device, dtype: torch.dtype) -> None:
    shares = {}
    for layer in read_layers(Path(__file__).with_name("layers.csv")):
        g = layer.geometry
        allowed = sum(torch.Size(s).numel() for s in (g.x_shape, g.w_shape, g.y_shape)) * dtype.itemsize
        for direction in Direction:
            for last in (False, True):
                problem = Problem.dense(direction, g, dtype, Device.of(device), last)
                needed = offers(problem, current_options())[0].workspace_bytes(problem)
                shares[needed / (allowed + _WORKSPACE_ALLOWANCE_BYTES)] = f"{describe(g)} {direction}"
    print(f"largest workspace: {max(shares):.0%} of input + weight + output + 64 MiB ({shares[max(shares)]})")


def resnet50(batch: int, device: torch.device, dtype: torch.dtype) -> tuple[torch.nn.Module, torch.Tensor]:
    place = {"device": device, "dtype": dtype, "memory_format": torch.channels_last}
    return mc.fuse(zoo.load("resnet50").model.to(**place)), torch.randn(batch, 3, 224, 224).to(**place)


def measuring(device: torch.device, dtype: torch.dtype) -> None:
    model, x = resnet50(128 if device.type == "cuda" else 8, device, dtype)

    def step() -> None:
        model(x).sum().backward()
        model.conv1.weight.grad.sum().item()  # waits for the GPU

    with dispatch.watch() as selections:
        step()
    units = (units_to_time(one.problem, one.options, EFFORTS["measure"]) for one in selections)
    extension.libraries(list(itertools.chain.from_iterable(units)))
    with empty_cache(), mc.options(find="measure"):
        first, warm = (text.duration(host_seconds(step, device)) for _ in range(2))
    print(f'ResNet-50 training step with find="measure", {len(selections)} problems: {first}, then {warm}')


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MICONV_CACHE_DIR=folder):
        yield


def cold_build(device: torch.device, dtype: torch.dtype) -> None:
    """This comes first, since it builds again whatever the process has loaded."""
    model, x = resnet50(1, device, dtype)
    with torch.no_grad():
        model.eval()(x)
    total = 0.0
    with empty_cache():
        for unit in extension.loaded_units():
            seconds = host_seconds(functools.partial(extension.build, [unit]), device)
            print(f"cold build of {unit.name}: {text.duration(seconds)}")
            total += seconds
    print(f"cold build of what ResNet-50 inference needs, one unit after another: {text.duration(total)}")


PARTS = {
    "build": cold_build,
    "warm": warm_calls,
    "new": new_shapes,
    "lengths": new_lengths,
    "import": import_time,
    "workspace": workspace,
    "measure": measuring,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    dtype = torch.bfloat16 if arguments.device.type == "cuda" else torch.float32
    print(f"{Device.of(arguments.device)}, torch {torch.__version__}, {dtype}, channels-last")
    with mc.options(find="heuristic"):
        for name, part in PARTS.items():
            if name in arguments.only:
                part(arguments.device, dtype)


if __name__ == "__main__":
    main()
