"""Times whole models against stock PyTorch. Each figure is the fastest stock route's time over the route's.

Times are wall clock, and the routes take turns. Stock runs with cudnn.benchmark on and, when compiled for
inference, with freezing; ours with the heuristic and no stored tuning. Each route's results are first
compared with those in a wider dtype. Training is forward and backward, under autocast if the dtype has 16
bits.

`contiguous` is eager PyTorch, and `unmodified` is `fuse` (with freezing, for inference), on the model and
input as their library gives them. On a GPU, each route is also timed inside a CUDA graph, with no host time.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from routes import INFERENCE_ONLY, OURS, RUNTIMES, STOCK, Route, Step, prepare
from stopwatch import ceilings, machine, output_file
from torch import nn
from torch.profiler import ProfilerActivity, profile
from workloads import WORKLOADS

from torch_miconv.cli import zoo
from torch_miconv.cli.common import UsageError, add_device, open_device, positive
from torch_miconv.selection import database
from torch_miconv.support import text
from torch_miconv.support.accuracy import error_bound

DTYPES = ("float32", "tf32", "bfloat16", "float16")
ROUNDS, ROUND_SECONDS = 7, 0.1


def seconds_per_step(step: Callable[[], object], device: torch.device, count: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return (time.perf_counter() - start) / count


def median_times(steps: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    counts = [max(1, round(ROUND_SECONDS / seconds_per_step(step, device, 2))) for step in steps]
    rounds = [
        [seconds_per_step(step, device, count) for step, count in zip(steps, counts, strict=True)]
        for _ in range(ROUNDS)
    ]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def graph_times(routes: list[Route], device: torch.device) -> list[float]:
    """Empty if a route cannot be captured, as when its forward waits for the GPU."""
    stream, pool, replays = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), []
    for route in routes:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            seconds_per_step(route.step, device, 2)
        try:
            with torch.cuda.graph(graph, pool, stream):
                route.step()
        except RuntimeError as error:
            print(f"{route.name} does not run in a CUDA graph: {error}", file=sys.stderr)
            return []
        replays.append(graph.replay)
    return median_times(replays, device)


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that a step takes from PyTorch's allocator, above what is held between steps."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        step()
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((e.nbytes() for e in events if e.name() == "[memory]"), initial=0))


def kernel_table(step: Step, device: torch.device, rows: int) -> str:
    gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU]) as run:
        seconds_per_step(step, device, 1)
    events = run.key_averages()
    times = [
        ((e.self_device_time_total if gpu else e.self_cpu_time_total) / 1e6, e.count, e.key) for e in events
    ]
    times = sorted((each for each in times if each[0]), reverse=True)
    total = (sum(each[0] for each in times), sum(each[1] for each in times), "in all")
    return text.table((text.duration(t), count, name[:150]) for t, count, name in [total, *times[:rows]])


def load(name: str, cpu: bool) -> tuple[nn.Module, tuple[int, ...]]:
    """The model, and the shape of its input."""
    if workload := WORKLOADS.get(name.strip()):
        try:
            return workload.build(), workload.cpu_input if cpu else workload.gpu_input
        except ImportError as error:
            raise UsageError(f'{error}. Install the models with `pip install -e ".[bench]"`.') from None
    network = zoo.load(name)
    return network.model, (8 if cpu else 128, *network.sample_shape)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help=f"a torchvision or timm name; timm/NAME where both have it; or {', '.join(WORKLOADS)}")
    add_device(parser)
    add("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on the CPU")
    add("--layout", choices=("channels_last", "nchw"), default="channels_last")
    add("--batch", type=positive, help="default: the workload's own; else 128 on a GPU, 8 on the CPU")
    add("--size", type=positive, help="of the square images (default: the model's own)")
    add("--shape", type=positive, nargs="+", help="of one sample, for any rank")
    add("--train", action="store_true")
    add(
        "--routes",
        nargs="+",
        choices=STOCK + OURS,
        help="default: the stock ones, unmodified, fused, frozen and backend",
    )
    add("--profile", type=int, nargs="?", const=20, metavar="ROWS", help="print our routes' time per kernel")
    add("--json", type=output_file, help="write the figures to this file")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    try:
        arguments.device = open_device(arguments.device)
        cpu = arguments.device.type == "cpu"
        arguments.network, (batch, *shape) = load(arguments.model, cpu)
    except UsageError as error:
        parser.error(str(error))
    if arguments.size and (arguments.shape or len(shape) < 3):
        parser.error("--size is for images, and without --shape")
    if arguments.shape and len(arguments.shape) != len(shape):
        parser.error(f"--shape takes {len(shape)} sizes for this model, such as {' '.join(map(str, shape))}")
    arguments.shape = (
        (*shape[:-2], arguments.size, arguments.size) if arguments.size else arguments.shape or shape
    )
    arguments.dtype = arguments.dtype or ("float32" if cpu else "bfloat16")
    arguments.batch = arguments.batch or batch
    unfit = set(INFERENCE_ONLY if arguments.train else ())
    unfit.update(() if cpu and arguments.dtype == "float32" else RUNTIMES)
    if unfit.intersection(arguments.routes or ()):
        parser.error("frozen is for inference, and onnxruntime and openvino for float32 inference on the CPU")
    if cpu and arguments.dtype == "tf32":
        parser.error("tf32 needs a GPU")
    chosen = arguments.routes or [
        name for name in (*STOCK, "unmodified", "fused", "frozen", "backend") if name not in unfit
    ]
    arguments.routes = list(dict.fromkeys(["eager", *chosen]))  # its error sets the tolerance
    return arguments


def measure(arguments: argparse.Namespace, routes: list[Route]) -> dict[str, Any]:
    device, dtype = arguments.device, getattr(torch, arguments.dtype.replace("tf32", "float32"))
    bounds = [max(error_bound(dtype, arguments.dtype == "tf32"), 2 * error) for error in routes[0].errors]
    figures = {
        route.name: {
            "seconds": seconds,
            "graph_seconds": None,
            "peak_bytes": None if route.name in RUNTIMES else peak_bytes(route.step, device),
            "errors": route.errors,
            "right": all(error <= bound for error, bound in zip(route.errors, bounds, strict=True)),
        }
        for route, seconds in zip(routes, median_times([r.step for r in routes], device), strict=True)
    }
    result = {"machine": machine(device), "ceilings": str(ceilings(device, dtype)), "routes": figures}
    if device.type == "cuda":
        for route, seconds in zip(routes, graph_times(routes, device), strict=False):
            figures[route.name]["graph_seconds"] = seconds
    return result


def run(arguments: argparse.Namespace, routes: list[Route]) -> int:
    result = measure(arguments, routes)
    figures = result["routes"]
    clocks = {"seconds": "time"} | (
        {"graph_seconds": "in a graph"} if figures["eager"]["graph_seconds"] else {}
    )
    fastest = {clock: min(figures[name][clock] for name in STOCK if name in figures) for clock in clocks}
    rows = [
        ("route", *(cell for title in clocks.values() for cell in (title, "speed")), "peak memory", "error")
    ]
    for name, figure in figures.items():
        *_, peak, errors, right = figure.values()
        verdict = ", ".join(f"{error:.1e}" for error in errors) + ("" if right else "  WRONG")
        memory = "-" if peak is None else text.size(peak)
        timed = [(text.duration(figure[clock]), f"{fastest[clock] / figure[clock]:.2f}x") for clock in clocks]
        rows.append((name, *itertools.chain(*timed), memory, verdict))
    print(
        f"{arguments.model} {'training' if arguments.train else 'inference'}, batch {arguments.batch}, "
        f"{'x'.join(map(str, arguments.shape))}, {arguments.dtype}, {arguments.layout}; {result['machine']}"
    )
    print(result["ceilings"], text.table(rows), sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(result), encoding="utf-8")
    for route in routes:
        if arguments.profile and route.name in OURS:
            print(f"\n{route.name}\n{kernel_table(route.step, arguments.device, arguments.profile)}")
    return not all(figure["right"] for name, figure in figures.items() if name in OURS)


def main() -> int:
    arguments = parse()
    with database.ignored():
        return run(arguments, prepare(arguments))


if __name__ == "__main__":
    sys.exit(main())
