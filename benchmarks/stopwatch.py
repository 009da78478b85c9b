"""Times kernels side by side, and measures the machine's ceilings the same way."""

import argparse
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torch_miconv.problem.device import Device

Operands = tuple[Tensor, ...]
Side = Callable[[Operands], object]

_CPU_SECONDS, _CPU_ROUNDS = 0.05, 5  # each side runs for at least this long, and this often
_GPU_CALLS, _GPU_ROUNDS = 6, 7  # at least this many calls in a graph, which is replayed this often


def machine(device: torch.device) -> str:
    facts = Device.of(device)
    gpu = facts.type == "cuda"
    name = torch.cuda.get_device_name(device) if gpu else f"{facts.cores} threads, {facts.isa}"
    return f"{name}, torch {torch.__version__}"


def output_file(name: str) -> Path:
    """Checked now, so that no long run is lost at its end."""
    if not Path(name).parent.is_dir() or Path(name).is_dir():
        raise argparse.ArgumentTypeError(f"cannot write a file at {name}")
    return Path(name)


def median_seconds(sides: Sequence[Side], operands: Operands) -> list[float]:
    """The time of one call of each side. The sides take turns, so that drift falls on all alike."""
    samples = (_gpu_samples if operands[0].is_cuda else _cpu_samples)(sides, operands)
    return [statistics.median(samples[index :: len(sides)]) for index in range(len(sides))]


def _cpu_samples(sides: Sequence[Side], operands: Operands) -> list[float]:
    for side in sides:
        side(operands)
    samples: list[float] = []
    deadline = time.perf_counter() + _CPU_SECONDS * len(sides)
    while len(samples) < _CPU_ROUNDS * len(sides) or time.perf_counter() < deadline:
        for side in sides:
            start = time.perf_counter()
            side(operands)
            samples.append(time.perf_counter() - start)
    return samples


def _gpu_samples(sides: Sequence[Side], operands: Operands) -> list[float]:
    """Replays a graph of calls on copies of the operands that together are twice the size of L2."""
    l2_bytes = torch.cuda.get_device_properties(operands[0].device).L2_cache_size
    copies = max(2, math.ceil(2 * l2_bytes / max(sum(tensor.nbytes for tensor in operands), 2**16)))
    sets = [operands, *(tuple(tensor.clone() for tensor in operands) for _ in range(copies - 1))]
    passes = math.ceil(_GPU_CALLS / copies)
    graphs = [_capture(side, sets, passes) for side in sides]
    events = []
    for graph in graphs * (1 + _GPU_ROUNDS):
        graph.replay()
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()
    torch.cuda.synchronize()
    warm = events[len(graphs) - 1 :]
    return [start.elapsed_time(end) / 1e3 / (copies * passes) for start, end in itertools.pairwise(warm)]


@functools.cache
def _capture_context() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph whose memory pool all others share, so that they allocate little."""
    stream, owner = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(owner, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, owner


def _capture(side: Side, sets: Sequence[Operands], passes: int) -> torch.cuda.CUDAGraph:
    stream, owner = _capture_context()
    graph = torch.cuda.CUDAGraph()
    side(sets[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # torch.cuda.graph would also empty the allocator's cache, which is slow
        graph.capture_begin(owner.pool())
        for _ in range(passes):
            outputs = [side(operands) for operands in sets]  # held, so that each set writes memory of its own
            outputs.clear()
        graph.capture_end()
    return graph


class Ceilings(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def __str__(self) -> str:
        return (
            f"ceilings: {self.flops_per_second / 1e9:,.0f} GFLOP/s, {self.bytes_per_second / 1e9:,.0f} GB/s"
        )


def ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """The best rates that stock PyTorch shows on a large product and on a copy by a kernel."""
    gpu = device.type == "cuda"
    size = 4096 if gpu else 768
    matrices = tuple(torch.randn(size, size, device=device, dtype=dtype) for _ in range(2))
    rate = 2 * size**3 / median_seconds([lambda pair: pair[0] @ pair[1].T], matrices)[0]
    if not gpu:  # on some processors oneDNN's convolution outruns the BLAS
        shapes = (4, 128, 30, 30), (128, 128, 3, 3)
        pair = tuple(torch.randn(s, dtype=dtype).to(memory_format=torch.channels_last) for s in shapes)
        rate = max(rate, 2 * 4 * 28**2 * 128**2 * 9 / median_seconds([lambda p: torch.conv2d(*p)], pair)[0])
    buffers = tuple(torch.ones(2**27 if gpu else 2**25, device=device) for _ in range(2))
    seconds = median_seconds([lambda pair: torch.neg(pair[0], out=pair[1])], buffers)[0]
    return Ceilings(rate, 2 * buffers[0].nbytes / seconds)
