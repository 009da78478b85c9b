"""`miconv conv` and `miconv replay`: verify and time convolutions that are given in MIOpenDriver's words."""

import argparse
import contextlib
import io
import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import torch
from torch import Tensor

from torch_miconv.cli import pasted_log
from torch_miconv.cli.common import UsageError, add_device, open_device, require_memory
from torch_miconv.cli.driver_flags import FLAGS, FUSED, Command, parse
from torch_miconv.comparison.measuring import stock_at_its_best
from torch_miconv.problem import Direction, Problem
from torch_miconv.selection.candidates import Choice, NotApplicableError
from torch_miconv.selection.choose import choose
from torch_miconv.selection.options import current_options, options
from torch_miconv.selection.queries import Verdict, Verdicts, explain
from torch_miconv.selection.timing import random_inputs, seconds_per_call
from torch_miconv.solvers.base import NoConfig
from torch_miconv.solvers.stock import Stock, stock_sums
from torch_miconv.support import text
from torch_miconv.support.accuracy import error_bound, relative_error

Result = dict[str, Any]  # of one direction, as --json prints it

_REFERENCE_BYTES = (
    2**28
)  # PyTorch's float64 convolution unfolds its input, so it gets a few samples at a time


def _add_options(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--explain", action="store_true", help="list every solver's verdict")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each command")
    parser.add_argument("--dry-run", action="store_true", help="only parse and select")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("replay", help="run each distinct MIOpenDriver convolution in a log")
    parser.add_argument("file", help="- for standard input")
    _add_options(parser)
    parser.set_defaults(run=replay)


def _reference_bytes_per_sample(problem: Problem) -> int:
    g = problem.geometry
    return 8 * (2 * g.c * math.prod(g.input) + (2 * g.k + g.c * g.taps) * math.prod(g.output))


def _reference(problem: Problem, inputs: tuple[Tensor, ...]) -> Tensor:
    """The result in float64, by PyTorch."""
    step = max(_REFERENCE_BYTES // _reference_bytes_per_sample(problem), 1)
    weights = problem.direction is Direction.BACKWARD_WEIGHTS
    total = inputs[0].new_zeros(problem.shapes[2], dtype=torch.float64)
    for start in range(0, problem.geometry.n, step):
        samples = slice(start, start + step)
        first, second = inputs[0][samples], inputs[1][samples] if weights else inputs[1]
        sums = stock_sums(problem.direction, problem.geometry._replace(n=len(first)), False)
        total[slice(None) if weights else samples] += sums(first.double(), second.double())
    if problem.epilogue.bias:
        total += inputs[2].view(-1, *[1] * (total.dim() - 2))
    return total


def _memory_bytes(problem: Problem, verify: bool) -> int:
    first, second, result = map(math.prod, problem.shapes)
    running = 2 * (first + second + result) * problem.dtype.itemsize  # with room for either side's workspace
    return running + verify * (3 * 8 * result + max(_reference_bytes_per_sample(problem), _REFERENCE_BYTES))


def _measure(command: Command, problem: Problem, choice: Choice, device: torch.device) -> Result:
    inputs = random_inputs(problem, device)
    ours, stock = choice.solver.prepare(problem, choice.config), Stock().prepare(problem, NoConfig())
    output = ours(inputs)[0]
    stock(inputs)
    seconds = seconds_per_call(lambda: ours(inputs), device, command.iterations)
    result: Result = {
        "seconds": seconds,
        "flops_per_second": problem.geometry.flops / seconds,
        "bytes_per_second": sum(tensor.nbytes for tensor in (*inputs, output)) / seconds,
        "stock_seconds": seconds_per_call(lambda: stock(inputs), device, command.iterations),
    }
    if command.verify:
        error = relative_error(output, _reference(problem, inputs))
        result["relative_error"] = error if math.isfinite(error) else None
        result["ok"] = error <= error_bound(problem.dtype, problem.tf32)
    return result


def _run_pass(
    command: Command, pass_: Direction, device: torch.device, arguments: argparse.Namespace
) -> Result:
    problem = command.problem(pass_, device)
    result: Result = {"direction": pass_, "problem": str(problem), "ok": True}
    try:
        choice = choose(problem, current_options(), device)
        result.update(
            solver=choice.solver.name,
            config=text.settings(choice.settings),
            workspace_bytes=choice.workspace_bytes(problem),
        )
        if not arguments.dry_run:
            result |= _measure(command, problem, choice, device)
    except (NotApplicableError, torch.OutOfMemoryError) as error:
        result.update(ok=False, error=str(error))
    if arguments.explain:
        result["verdicts"] = [verdict._asdict() for verdict in explain(problem)]
    return result


def _print_results(results: Sequence[Result]) -> None:
    timed = any("seconds" in result for result in results)
    heads = ("time", "GFLOP/s", "GB/s", "stock", "speed-up", "error")
    rows: list[Sequence[str]] = [("direction", "solver", *heads * timed, "workspace", "config")]
    for r in results:
        if "error" in r:
            rows.append((r["direction"], f"FAILED: {r['error']}"))
            continue
        figures: tuple[str, ...] = ()
        if timed:
            error = (
                "-"
                if "relative_error" not in r
                else f"{math.nan if r['relative_error'] is None else r['relative_error']:.1e}"
            )
            rates = (f"{r[name] / 1e9:,.1f}" for name in ("flops_per_second", "bytes_per_second"))
            stock = text.duration(r["stock_seconds"]), f"{r['stock_seconds'] / r['seconds']:.2f}x"
            figures = (text.duration(r["seconds"]), *rates, *stock, error if r["ok"] else f"{error} FAILED")
        rows.append((r["direction"], r["solver"], *figures, text.size(r["workspace_bytes"]), r["config"]))
    print(text.table(rows))
    for r in results:
        if "verdicts" in r:
            print(f"\n{r['problem']}\n{Verdicts(Verdict(**fields) for fields in r['verdicts'])}")


@contextlib.contextmanager
def _stock_tf32(allowed: bool | None) -> Iterator[None]:
    """So that PyTorch is timed at the same precision."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision
    if allowed is not None:
        cudnn.conv.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        cudnn.conv.fp32_precision = before


def _run(
    words: Sequence[str], command: Command, device: torch.device, arguments: argparse.Namespace, **origin: int
) -> bool:
    if not arguments.dry_run:
        require_memory(
            max(_memory_bytes(command.problem(p, device), command.verify) for p in command.passes), device
        )
    find = "heuristic" if arguments.dry_run else "search" if command.search else None
    with stock_at_its_best(), _stock_tf32(command.tf32), options(solvers=command.solver, find=find):
        results = [_run_pass(command, pass_, device, arguments) for pass_ in command.passes]
    ok = all(result["ok"] for result in results)
    if arguments.json:
        print(json.dumps({**origin, "command": " ".join(words), "ok": ok, "results": results}))
    else:
        print(*(f"{name} {number}:" for name, number in origin.items()), *words)
        _print_results(results)
        print()
    sys.stdout.flush()
    return ok


def run_command(words: Sequence[str]) -> int:
    """`miconv conv FLAGS`, where argparse reads our own options alone."""
    flags = text.table((f"  -{letter} --{name}", default) for name, (letter, default) in FLAGS.items())
    parser = argparse.ArgumentParser(
        f"miconv {words[0]}",
        epilog=f"MIOpenDriver's flags and their defaults:\n{flags}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    _add_options(parser)
    arguments, rest = parser.parse_known_args(words[1:])
    words = [words[0], *rest]
    return 0 if _run(words, parse(words), open_device(arguments.device), arguments) else 1


def replay(arguments: argparse.Namespace) -> int:
    device = open_device(arguments.device)
    if arguments.file == "-":
        return _replay(io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "replace"), device, arguments)
    with open(arguments.file, encoding="utf-8-sig", errors="replace") as log:
        return _replay(log, device, arguments)


def _replay(log: TextIO, device: torch.device, arguments: argparse.Namespace) -> int:
    seen: set[Command] = set()
    skipped: set[str] = set()
    failures = 0
    for number, words in pasted_log.commands(log):
        try:
            if words is None:
                raise UsageError(f"longer than {pasted_log.LONGEST_LINE} characters")
            if words[0].startswith(FUSED):
                if (fused := " ".join(words)) not in skipped:
                    skipped.add(fused)
                    print(f"miconv: line {number}: skipped a fused convolution: {fused}", file=sys.stderr)
            elif (command := parse(words)) not in seen:
                seen.add(command)
                failures += not _run(words, command, device, arguments, line=number)
        except UsageError as error:
            failures += 1
            print(f"miconv: line {number}: {error}", file=sys.stderr)
            if arguments.json:
                print(json.dumps({"line": number, "ok": False, "error": str(error)}))
    if not seen and not failures:
        reason = f"but {FUSED}, which is not supported" if skipped else "read as UTF-8"
        raise UsageError(f"found no convolution command in {arguments.file}, {reason}")
    return 1 if failures else 0
