"""Times whole models against stock PyTorch. Each figure is the fastest stock route's time over the route's.

Times are wall clock, and the routes take turns. Stock runs with cudnn.benchmark on and, when compiled for
inference, with freezing; ours with the heuristic and no stored tuning. Each route's results are first
compared with those in a wider dtype. Training is forward and backward, under autocast if the dtype has 16
bits.
"""

import argparse
import contextlib
import copy
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from decoder import LATENT_SHAPE, decoder
from stopwatch import ceilings, machine, output_file
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import torch_miconv as mc
from torch_miconv.cli import zoo
from torch_miconv.cli.common import UsageError, add_device, open_device, positive
from torch_miconv.selection import database
from torch_miconv.selection.options import default_solvers
from torch_miconv.support import text
from torch_miconv.support.accuracy import error_bound, relative_error
from torch_miconv.support.torch_state import tensors_in

STOCK = ("eager", "compiled", "onnxruntime")
OURS = ("converted", "fused", "frozen", "tuned", "fused-compiled", "backend")
INFERENCE_ONLY = ("onnxruntime", "frozen")
DTYPES = ("float32", "tf32", "bfloat16", "float16")
ROUNDS, ROUND_SECONDS = 7, 0.1
LEARNING_CALLS = 4  # after which our routes repeat their launches, as they do while timed
CHECKED_SAMPLES = 4  # in inference, where samples are independent

Step = Callable[[], Tensor]


class Route(NamedTuple):
    name: str
    step: Step
    errors: list[float]  # of the output and, in training, of the gradients


def condition(model: nn.Module, x: Tensor) -> None:
    """Make random weights behave like trained ones, so that comparing results means something."""
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    for module in model.modules():
        if isinstance(module, nn.Dropout):  # its mask depends on the dtype
            module.p = 0.0
    for norm in norms:
        norm.momentum = 1.0
        if norm.affine:  # with most ReLUs open, rounding errors do not grow from layer to layer
            nn.init.constant_(norm.weight, 0.5), nn.init.constant_(norm.bias, 0.5)
    with torch.no_grad():
        model.train()(x[:CHECKED_SAMPLES])
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum


def onnx_session(model: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    x = x.contiguous()
    program = torch.onnx.export(
        model.to(memory_format=torch.contiguous_format), (x,), input_names=["x"], verbose=False
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next route
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), settings, ["CPUExecutionProvider"]
    )
    return lambda _: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def rewritten(name: str, model: nn.Module, x: Tensor, train: bool) -> Callable[[Tensor], Tensor]:
    if name == "onnxruntime":
        return onnx_session(model, x)
    if name == "converted":
        return mc.convert(model)
    if name in ("fused", "frozen", "tuned", "fused-compiled"):
        mc.fuse(model, freeze=name in ("frozen", "tuned") and not train)
    if name == "backend":
        from torch_miconv.rewrite.backend import compile_graph  # what "miconv" names, once installed

        return torch.compile(model, backend=compile_graph, dynamic=False)
    return torch.compile(model, dynamic=False) if name.endswith("compiled") else model


def make_step(
    model: Callable[[Tensor], Tensor], x: Tensor, train: bool, autocast: torch.dtype | None
) -> Step:
    def first_output() -> Tensor:
        y = model(x)
        return y if isinstance(y, Tensor) else next(iter(tensors_in(y)))

    def infer() -> Tensor:
        with torch.no_grad():
            return first_output()

    def forward_and_backward() -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
            y = first_output()
            loss = nn.functional.cross_entropy(y, torch.zeros_like(y[:, 0], dtype=torch.int64))
        loss.backward()
        return y

    parameters = list(model.parameters()) if isinstance(model, nn.Module) else []
    return forward_and_backward if train else infer


def results(step: Step, model: nn.Module, train: bool) -> list[Tensor]:
    torch.manual_seed(0)  # for stochastic depth
    y = step().detach()
    if not train:
        return [y[:CHECKED_SAMPLES]]
    return [y, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])]


def prepare(arguments: argparse.Namespace) -> list[Route]:
    train, device = arguments.train, arguments.device
    dtype = getattr(torch, arguments.dtype.replace("tf32", "float32"))
    channels_last = torch.channels_last if len(arguments.shape) == 3 else torch.channels_last_3d
    layout = channels_last if arguments.layout == "channels_last" else torch.contiguous_format
    original = arguments.network.to(device, memory_format=layout)
    x = torch.randn(max(arguments.batch, 2), *arguments.shape, device=device)
    torch.backends.cudnn.allow_tf32 = False
    condition(original, x)
    x = x[: arguments.batch].contiguous(memory_format=layout)
    original.train(train)
    if not train:
        original, x = original.to(dtype), x.to(dtype)

    wide = torch.float64 if arguments.dtype == "float32" else torch.float32
    exact = copy.deepcopy(original).to(wide)
    expected = results(
        make_step(exact, (x if train else x[:CHECKED_SAMPLES]).to(wide), train, None), exact, train
    )
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = arguments.dtype == "tf32"
    torch.backends.cudnn.benchmark = True

    routes = []
    for name in arguments.routes:
        model = copy.deepcopy(original)
        run = rewritten(name, model, x, train)
        step = with_options(make_step(run, x, train, dtype if dtype.itemsize == 2 else None), name)
        with compiler_settings(name, train):
            for _ in range(LEARNING_CALLS * (name in OURS)):
                step()
            found = results(step, model, train)
        routes.append(Route(name, step, list(map(relative_error, found, expected))))
    return routes


def with_options(step: Step, name: str) -> Step:
    solvers = default_solvers()

    def ours() -> Tensor:
        with mc.options(solvers=solvers, find="search" if name == "tuned" else "heuristic"):
            return step()

    return ours if name in OURS else step


def compiler_settings(name: str, train: bool) -> contextlib.AbstractContextManager[object]:
    if not name.endswith(("compiled", "backend")):
        return contextlib.nullcontext()
    from torch._inductor import config

    return config.patch(freezing=not train, fallback_random=True)


def seconds_per_step(step: Step, device: torch.device, count: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return (time.perf_counter() - start) / count


def median_times(routes: list[Route], device: torch.device) -> list[float]:
    counts = [max(1, round(ROUND_SECONDS / seconds_per_step(route.step, device, 2))) for route in routes]
    rounds = [
        [seconds_per_step(route.step, device, count) for route, count in zip(routes, counts, strict=True)]
        for _ in range(ROUNDS)
    ]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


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


def load(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    if name == "decoder":
        return decoder(), LATENT_SHAPE
    network = zoo.load(name)
    return network.model, network.sample_shape


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a torchvision or timm name; timm/NAME where both have it; or decoder")
    add_device(parser)
    add("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on the CPU")
    add("--layout", choices=("channels_last", "nchw"), default="channels_last")
    add("--batch", type=positive, help="default: 128 on a GPU, 8 on the CPU")
    add("--size", type=positive, help="of the square images (default: the model's own)")
    add("--train", action="store_true")
    add(
        "--routes", nargs="+", choices=STOCK + OURS, help="default: the stock ones, fused, frozen and backend"
    )
    add("--profile", type=int, nargs="?", const=20, metavar="ROWS", help="print our routes' time per kernel")
    add("--json", type=output_file, help="write the figures to this file")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    try:
        arguments.device, (arguments.network, shape) = open_device(arguments.device), load(arguments.model)
    except UsageError as error:
        parser.error(str(error))
    arguments.shape = (*shape[:-2], arguments.size, arguments.size) if arguments.size else shape
    cpu = arguments.device.type == "cpu"
    arguments.dtype = arguments.dtype or ("float32" if cpu else "bfloat16")
    arguments.batch = arguments.batch or (8 if cpu else 128)
    unfit = set(INFERENCE_ONLY if arguments.train else ())
    unfit.update(() if cpu and arguments.dtype == "float32" else ["onnxruntime"])
    if unfit.intersection(arguments.routes or ()):
        parser.error("frozen is for inference, and onnxruntime for float32 inference on the CPU")
    if cpu and arguments.dtype == "tf32":
        parser.error("tf32 needs a GPU")
    chosen = arguments.routes or [
        name for name in (*STOCK, "fused", "frozen", "backend") if name not in unfit
    ]
    arguments.routes = list(dict.fromkeys(["eager", *chosen]))  # its error sets the tolerance
    return arguments


def measure(arguments: argparse.Namespace, routes: list[Route]) -> dict[str, Any]:
    device, dtype = arguments.device, getattr(torch, arguments.dtype.replace("tf32", "float32"))
    bounds = [max(error_bound(dtype, arguments.dtype == "tf32"), 2 * error) for error in routes[0].errors]
    figures = {
        route.name: {
            "seconds": seconds,
            "peak_bytes": None if route.name == "onnxruntime" else peak_bytes(route.step, device),
            "errors": route.errors,
            "right": all(error <= bound for error, bound in zip(route.errors, bounds, strict=True)),
        }
        for route, seconds in zip(routes, median_times(routes, device), strict=True)
    }
    return {"machine": machine(device), "ceilings": str(ceilings(device, dtype)), "routes": figures}


def run(arguments: argparse.Namespace, routes: list[Route]) -> int:
    result = measure(arguments, routes)
    figures = result["routes"]
    fastest = min(figure["seconds"] for name, figure in figures.items() if name in STOCK)
    rows: list[tuple[object, ...]] = [("route", "time", "speed", "peak memory", "error")]
    for name, figure in figures.items():
        seconds, peak, errors, right = figure.values()
        verdict = ", ".join(f"{error:.1e}" for error in errors) + ("" if right else "  WRONG")
        memory = "-" if peak is None else text.size(peak)
        rows.append((name, text.duration(seconds), f"{fastest / seconds:.2f}x", memory, verdict))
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
