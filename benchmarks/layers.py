"""Times convolution layers against stock PyTorch. Each figure is stock's time over ours.

Stock runs with cudnn.benchmark on, ours with the heuristic and no stored tuning. Outputs are compared first.
On the CPU the batch is divided by 16, and only the first five models of layers.csv run by default.
"""

import argparse
import csv
import functools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from layer_list import CLASSES, Layer, class_of, describe, read_layers
from stopwatch import Ceilings, Operands, ceilings, machine, median_seconds, output_file

import torch_miconv as mc
from torch_miconv.conv.autograd import Call, compute
from torch_miconv.native import extension
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.geometry import Geometry
from torch_miconv.selection import database
from torch_miconv.selection.candidates import offers
from torch_miconv.selection.options import current_options, default_solvers
from torch_miconv.selection.search import search
from torch_miconv.selection.timing import random_inputs
from torch_miconv.solvers.stock import stock_sums
from torch_miconv.support import text
from torch_miconv.support.accuracy import error_bound, relative_error

DEFAULT_LAYERS = Path(__file__).with_name("layers.csv")
DTYPES = ("float32", "tf32", "bfloat16", "float16", "float64")
CPU_BATCH_DIVISOR, CPU_MODELS = 16, 5
FIGURES = ("all", "forward", "data", "weights", "tuned", "ours/floor")


class Timing(NamedTuple):
    """Seconds. A layer that was not timed has only the reason."""

    floor: float = 0.0
    stock: float = 0.0
    ours: float = 0.0
    tuned: float = 0.0
    choice: str = ""
    tuned_choice: str = ""
    untimed: str = ""


class Row(NamedTuple):
    layer: Layer
    direction: Direction
    timing: Timing


def problem_of(g: Geometry, direction: Direction, arguments: argparse.Namespace) -> Problem:
    dtype = getattr(torch, arguments.dtype.replace("tf32", "float32"))
    last, tf32 = arguments.layout == "channels_last", arguments.dtype == "tf32"
    return Problem.dense(direction, g, dtype, Device.of(arguments.device), last, tf32)


def units_of(problem: Problem) -> list[extension.Unit]:
    try:
        return offers(problem, current_options())[0].units(problem)
    except mc.NotApplicableError:
        return []


def measure(problem: Problem, device: torch.device, limits: Ceilings, tuned: bool) -> Timing:
    options = current_options()
    choice = offers(problem, options)[0]
    if choice.solver.name == "naive" and options.solvers != ("naive",):
        return Timing(untimed="falls to naive")
    operands = random_inputs(problem, device)
    call = Call(problem.direction, problem.geometry, problem.channels_last, options)
    stock = stock_sums(
        *call[:3], like=operands[0].new_empty_strided(problem.shapes[2], problem.result_strides)
    )
    sides: list[Callable[[Operands], torch.Tensor]] = [
        lambda pair: stock(*pair),
        lambda pair: compute(call, *pair),
    ]
    best = search(problem, options, device)[0].choice if tuned else choice
    if best != choice:
        launch = best.solver.prepare(problem, best.config)
        # It follows stock, as ours does. Straight after ours it would find warmer caches.
        sides += [sides[0], lambda pair: launch(pair)[0]]
    expected, *results = (side(operands) for side in sides)
    bound = error_bound(problem.dtype, problem.tf32)
    mark = ""
    for result in results:
        if not relative_error(result, expected) <= bound:  # either may be at fault: float64 decides
            error = relative_error(result, stock_sums(*call[:3])(*(t.double() for t in operands)))
            if not error <= bound:
                return Timing(choice=str(choice), untimed=f"WRONG: error {error:.2g} against float64")
            mark = " (stock is wrong)"
    moved_bytes = sum(tensor.nbytes for tensor in (*operands, expected))
    floor = max(problem.geometry.flops / limits.flops_per_second, moved_bytes / limits.bytes_per_second)
    seconds = median_seconds(sides, operands)
    timing = Timing(floor, seconds[0], seconds[1], choice=f"{choice}{mark}")
    return timing._replace(tuned=seconds[-1], tuned_choice=str(best)) if tuned else timing


def line(geometry: Geometry, direction: Direction, t: Timing) -> str:
    head = f"{describe(geometry):<44} {direction:<16}"
    if t.untimed:
        return f"{head} {t.untimed} {t.choice}"
    tuned = f"  tuned {t.stock / t.tuned:.2f}x {t.tuned_choice}" if t.tuned else ""
    times = f"{t.floor * 1e6:8.1f} {t.stock * 1e6:9.1f} {t.ours * 1e6:9.1f}"
    return f"{head} {times} {t.stock / t.ours:6.2f}x  {t.choice}{tuned}"


def ratio(rows: Sequence[Row], above: str = "stock", below: str = "ours") -> float | None:
    totals = [sum(row.layer.repeats * getattr(row.timing, side) for row in rows) for side in (above, below)]
    return totals[0] / totals[1] if totals[1] else None


def summary(rows: Sequence[Row], by: str) -> dict[str, dict[str, Any]]:
    """The figures of each class or model, and of all together."""
    names = [row.layer.model if by == "model" else class_of(row.layer.geometry) for row in rows]
    groups = {
        name: [row for row, its in zip(rows, names, strict=True) if its == name]
        for name in (names if by == "model" else CLASSES)
    }
    classes = {}
    for name, members in (groups | {"all": list(rows)}).items():
        timed = [row for row in members if not row.timing.untimed]
        each = (ratio([row for row in timed if row.direction is direction]) for direction in Direction)
        figures = (ratio(timed), *each, ratio(timed, below="tuned"), ratio(timed, "ours", "floor"))
        layers = {(ratio([row]), f"{describe(row.layer.geometry)} {row.direction}") for row in timed}
        if members:
            classes[name] = dict(zip(FIGURES, figures, strict=True))
            classes[name] |= {"layers": sorted(layers), "untimed": len(members) - len(timed)}
    return classes


def print_summary(classes: dict[str, dict[str, Any]]) -> None:
    rows = [("class", *FIGURES, "worst")]
    for name, figures in classes.items():
        notes = [f"{speed:.2f}x {layer}" for speed, layer in figures["layers"][:1]]
        notes += [f"INCOMPLETE: {figures['untimed']} not timed"] * bool(figures["untimed"])
        cells = (f"{figures[column]:.2f}x" if figures[column] else "-" for column in FIGURES)
        rows.append((name, *cells, "; ".join(notes)))
    print(f"\n{text.table(rows)}")


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        times = (f"{name}_us" for name in Timing._fields[:4])
        writer.writerow(("model", "count", "class", "layer", "direction", *times, *Timing._fields[4:]))
        for (model, repeats, g), direction, timing in rows:
            times = (f"{seconds * 1e6:.1f}" if seconds else "" for seconds in timing[:4])
            writer.writerow((model, repeats, class_of(g), describe(g), direction, *times, *timing[4:]))


def select(arguments: argparse.Namespace) -> list[tuple[Layer, Direction]]:
    layers = read_layers(arguments.layers)
    known = list(dict.fromkeys(layer.model for layer in layers))
    if unknown := set(arguments.model or ()) - set(known):
        raise ValueError(f"it has no model {', '.join(unknown)}, only {', '.join(known)}")
    on_cpu = arguments.device.type == "cpu"
    models = arguments.model or (
        known[:CPU_MODELS] if on_cpu and arguments.layers is DEFAULT_LAYERS else known
    )
    divisor = CPU_BATCH_DIVISOR if on_cpu else 1
    chosen = [
        (Layer(model, repeats, g._replace(n=max(g.n // divisor, 1))), direction)
        for model, repeats, g in layers
        for direction in arguments.direction
        if model in models and class_of(g) in arguments.classes and arguments.match in describe(g)
        if arguments.by == "model" or (class_of(g), direction) != ("stem", Direction.BACKWARD_DATA)
    ]
    if not chosen:
        raise ValueError("no layer passes the filters")
    return chosen


def parse() -> tuple[argparse.Namespace, list[tuple[Layer, Direction]]]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("layers", nargs="?", type=Path, default=DEFAULT_LAYERS, help="a CSV with the columns of layers.csv")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on the CPU")
    add("--layout", choices=("channels_last", "nchw"), default="channels_last")
    add("--model", nargs="+")
    add("--class", dest="classes", nargs="+", choices=CLASSES, default=CLASSES)
    add("--direction", nargs="+", type=Direction, choices=list(Direction), default=list(Direction))
    add("--match", default="", help='only layers whose description holds this text, such as "56x56 f3x3"')
    add(
        "--by",
        choices=("class", "model"),
        default="class",
        help="the sums; model counts stems' backward-data",
    )
    add("--solvers", nargs="+", choices=default_solvers())
    add("--tuned", action="store_true", help="also time the winner of a full search")
    add("--output", type=output_file, help="write each layer's times, solver and config to this CSV")
    add("--json", type=output_file, help="write the summary to this file")
    add("--quiet", action="store_true", help="print the summary alone")
    arguments = parser.parse_args()
    arguments.dtype = arguments.dtype or ("float32" if arguments.device.type == "cpu" else "bfloat16")
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    if (arguments.device.type, arguments.dtype) == ("cpu", "tf32"):
        parser.error("tf32 needs a GPU")
    try:
        return arguments, select(arguments)
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.layers}: {error}")


def run(arguments: argparse.Namespace, chosen: list[tuple[Layer, Direction]]) -> list[Row]:
    device = arguments.device
    problems = [problem_of(layer.geometry, direction, arguments) for layer, direction in chosen]
    extension.build(unit for problem in problems for unit in units_of(problem))
    limits = ceilings(device, problems[0].dtype)
    print(f"{machine(device)}, {arguments.dtype}, {arguments.layout}\n{limits}")
    if not arguments.quiet:
        print(f"{'layer':<44} {'direction':<16} {'floor µs':>8} {'stock µs':>9} {'ours µs':>9}")

    @functools.cache
    def timing(problem: Problem) -> Timing:
        try:
            result = measure(problem, device, limits, arguments.tuned)
        except mc.NotApplicableError:
            result = Timing(untimed="no solver takes it")
        if not arguments.quiet or result.untimed.startswith("WRONG"):
            print(line(problem.geometry, problem.direction, result), flush=True)
        return result

    rows = [Row(*pair, timing(problem)) for pair, problem in zip(chosen, problems, strict=True)]
    result = {"machine": machine(device), "ceilings": str(limits), "classes": summary(rows, arguments.by)}
    print_summary(result["classes"])
    print(f"at the end, {ceilings(device, problems[0].dtype)}")
    if arguments.json:
        arguments.json.write_text(json.dumps(result), encoding="utf-8")
    return rows


def main() -> int:
    arguments, chosen = parse()
    if arguments.device.type == "cuda":
        torch.cuda.set_device(arguments.device.index or 0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = arguments.dtype == "tf32"
    solvers = arguments.solvers or default_solvers()
    with mc.options(solvers=solvers, find="heuristic"), database.ignored():
        rows = run(arguments, chosen)
    if arguments.output:
        write_csv(arguments.output, rows)
    return any(row.timing.untimed.startswith("WRONG") for row in rows)


if __name__ == "__main__":
    sys.exit(main())
