"""Times a few CPU layers of each class beside stock PyTorch as the threads double, and as the batch grows.

A time is that of all three directions, float32 and channels-last; at batch 1, of forward alone.
"""

import argparse
import os

import torch
from layers import Timing, measure, units_of
from stopwatch import Ceilings

from torch_miconv.native import extension
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.geometry import resolve
from torch_miconv.selection.candidates import offers
from torch_miconv.selection.options import current_options

CPU = torch.device("cpu")
# batch, channels in, channels out, side, filter, groups
LAYERS = {
    "pointwise": (8, 512, 128, 28, 1, 1),
    "dense": (8, 128, 128, 28, 3, 1),
    "grouped": (8, 256, 256, 28, 3, 32),
    "depthwise": (8, 192, 192, 28, 3, 192),
    "stem": (8, 3, 64, 112, 7, 1),
    "pointwise, batch 1": (1, 256, 1024, 14, 1, 1),
    "dense, batch 1": (1, 256, 256, 14, 3, 1),
}


def problems(name: str, batches: int = 1) -> list[Problem]:
    n, c, k, side, filter_, groups = LAYERS[name]
    g = resolve((n * batches, c, side, side), (k, c // groups, filter_, filter_), 1, filter_ // 2, 1, groups)
    directions = [Direction.FORWARD] if n == 1 else [d for d in Direction if c > 4 or d != "backward_data"]
    return [
        Problem.dense(direction, g, torch.float32, Device.of(CPU), True, False) for direction in directions
    ]


def total(chosen: list[Problem]) -> Timing:
    timings = [measure(problem, CPU, Ceilings(1, 1), tuned=False) for problem in chosen]
    if reason := next((timing.untimed for timing in timings if timing.untimed), None):
        raise SystemExit(reason)
    return Timing(stock=sum(t.stock for t in timings), ours=sum(t.ours for t in timings))


def workspace_mib(chosen: list[Problem]) -> float:
    return max(offers(p, current_options())[0].workspace_bytes(p) for p in chosen) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="the most to try")
    most = max(parser.parse_args().threads, 1)
    extension.build(unit for name in LAYERS for problem in problems(name) for unit in units_of(problem))

    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    times = {}
    for count in counts:
        torch.set_num_threads(count)
        times |= {(name, count): total(problems(name)) for name in LAYERS}
    print(
        f"ms, ours / stock, on {Device.of(CPU).isa}\n{'threads':<20}", *(f"{count:>15}" for count in counts)
    )
    for name in LAYERS:
        row = (times[name, count] for count in counts)
        print(f"{name:<20}", *(f"{t.ours * 1e3:7.2f}/{t.stock * 1e3:<7.2f}" for t in row))

    print(f"\nAt ten times the batch, on {most} threads")
    for name in ("pointwise", "dense", "depthwise"):
        small, large = problems(name), problems(name, 10)
        before, after = times[name, most], total(large)
        print(
            f"{name:<20} time x{after.ours / before.ours:.1f} (stock x{after.stock / before.stock:.1f}), "
            f"workspace {workspace_mib(small):.1f} -> {workspace_mib(large):.1f} MiB"
        )


if __name__ == "__main__":
    main()
