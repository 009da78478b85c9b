"""Runs the benchmarks, and rewrites their sections of docs/benchmarks.md and results.md, and the chart.

By default it takes this machine's sections: the GPU's if there is one, else the CPU's. The others stay.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import chart
import torch
from layers import FIGURES
from routes import OURS, STOCK
from suite import SECTIONS, Run

from torch_miconv.support import text

FOLDER = Path(__file__).resolve().parent
PAGES = (FOLDER.parent / "docs" / "benchmarks.md", FOLDER / "results.md")
LEAST_SPEED = 0.8  # no layer should be slower than this in any direction


def result_file(folder: Path, section: str, run: Run) -> Path:
    name = re.sub(r"\W+", "-", f"{section} {run.title}".lower()).strip("-")
    return folder / f"{name}.{'json' if run.targets else 'txt'}"


def measure(section: str, run: Run, file: Path) -> None:
    script, *arguments = run.command.split()
    if script != "cpu_scaling.py":
        arguments += ["--device", "cuda" if section.startswith("gpu") else "cpu"]
    command = [
        sys.executable,
        FOLDER / script,
        *arguments,
        *(["--json", file.resolve()] if run.targets else []),
    ]
    print(f"{section}: {run.command}", flush=True)
    environment = {**os.environ, **run.environment}
    done = subprocess.run(command, cwd=FOLDER, env=environment, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    if done.returncode:
        file.unlink(missing_ok=True)
        raise SystemExit(f"{run.command} failed. --resume keeps the runs that finished.")
    if not run.targets:
        file.write_text(done.stdout, encoding="utf-8")


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """Columns with no figure are left out."""
    header, *body = zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def times(speed: float | None) -> str:
    return f"{speed:.2f}×" if speed else ""


def goal(speed: float, target: float | None) -> str:
    return f"{target:g}×{', missed' * (speed < target)}" if target else ""


def layer_table(results: Iterable[tuple[Run, Any]]) -> str:
    rows = [["Layers", "Speed", "Forward", "Data", "Weights", "Tuned", "Over floor", "Worst", "Target"]]
    losses = [[f"Under {LEAST_SPEED}×", "Layer and direction", "Speed"]]
    for run, result in results:
        for name, target in run.targets.items():
            figures, title = result["classes"][name], run.title.format(name.replace("_", " "))
            if figures["untimed"]:
                raise SystemExit(f"{title}: {figures['untimed']} layers were not timed")
            speeds = (*(figures[column] for column in FIGURES), figures["layers"][0][0])
            rows.append([title, *map(times, speeds), goal(figures["all"], target)])
            if "--solvers" not in run.command:
                losses += [[title, layer, times(x)] for x, layer in figures["layers"] if x < LEAST_SPEED]
    return "\n\n".join(markdown(table) for table in (rows, losses) if table[1:])


def model_table(results: Iterable[tuple[Run, Any]]) -> str:
    rows = [["Model", *STOCK, *OURS, "Speed", "In a graph", "Target", "Unmodified", "Its target", "Memory"]]
    for run, result in results:
        routes = result["routes"]
        seconds = {name: figures["seconds"] for name, figures in routes.items()}
        stock, ours = (min(routes.keys() & side, key=seconds.__getitem__) for side in (STOCK, OURS))
        speed, unmodified = (seconds[stock] / seconds.get(name, math.inf) for name in (ours, "unmodified"))
        in_graph = {name: figures.get("graph_seconds") for name, figures in routes.items()}
        graph_speed = in_graph[ours] and min(in_graph[n] for n in STOCK if n in routes) / in_graph[ours]
        rows.append(
            [
                run.title,
                *(text.duration(seconds[name]) if name in routes else "" for name in (*STOCK, *OURS)),
                *(times(speed), times(graph_speed), goal(speed, run.targets["all"])),
                *(times(unmodified), goal(unmodified, run.targets.get("unmodified"))),
                f"{routes[ours]['peak_bytes'] / routes['eager']['peak_bytes']:.0%}",
            ]
        )
    return markdown(rows)


def machines(results: Sequence[tuple[Run, Any]]) -> str:
    """With the rows that ran on another than the first."""
    groups: dict[str, list[tuple[Run, Any]]] = {}
    for run, result in results:
        groups.setdefault(result["machine"], []).append((run, result))
    lines = []
    for machine, its in groups.items():
        titles = "; ".join(run.title.format("each class") for run, _ in its)
        rows = f"For {titles}: " if lines else ""
        lines.append(f"{rows}{machine}; {its[0][1]['ceilings']}.")
    return "\n".join(lines)


def section_text(runs: Sequence[Run], contents: Sequence[str]) -> str:
    if not runs[0].targets:
        return f"```text\n{''.join(contents)}```"
    results = [json.loads(content) for content in contents]
    table = layer_table if "classes" in results[0] else model_table
    pairs = list(zip(runs, results, strict=True))
    return f"{table(pairs)}\n\n{machines(pairs)}"


def place(section: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {section} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def speeds(page: str, section: str) -> dict[str, float]:
    """The Speed column of a section's first table."""
    table = place(section).findall(page)[0].partition("\n\n")[0]
    rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines()]
    return {row[1]: float(row[rows[0].index("Speed")].removesuffix("×")) for row in rows[2:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--results", type=Path, default=FOLDER.parent / "build" / "benchmarks")
    parser.add_argument("--resume", action="store_true", help="keep the results that are in that folder")
    arguments = parser.parse_args()
    here = "gpu" if torch.cuda.is_available() else "cpu"
    arguments.results.mkdir(parents=True, exist_ok=True)
    for section in arguments.only or [name for name in SECTIONS if name.startswith(here)]:
        runs = SECTIONS[section]
        files = [result_file(arguments.results, section, run) for run in runs]
        for run, file in zip(runs, files, strict=True):
            if not (arguments.resume and file.exists()):
                measure(section, run, file)
        body = section_text(runs, [file.read_text(encoding="utf-8") for file in files])
        (file,) = (each for each in PAGES if place(section).search(each.read_text(encoding="utf-8")))
        before, after = place(section).split(file.read_text(encoding="utf-8"), maxsplit=1)
        file.write_text(f"{before}{body}\n{after}", encoding="utf-8")
    page = "".join(each.read_text(encoding="utf-8") for each in PAGES)
    chart.draw(
        {title: speeds(page, section) for section, title in chart.PANELS.items()},
        PAGES[0].with_suffix(".svg"),
    )


if __name__ == "__main__":
    main()
