"""Draws the headline figures as bars."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PANELS = {
    "gpu-workloads": "GPU models, over the fastest stock route",
    "cpu-models": "CPU models, over the fastest stock route",
    "gpu-awkward": "Awkward GPU layers, over cuDNN",
    "avx2-layers": "CPU layers, over oneDNN",
}
_GAIN, _LOSS = "#2a7ab0", "#c8553d"
_LONGEST_BAR = 4  # a longer one is cut, and keeps its label


def draw(panels: Mapping[str, Mapping[str, float]], file: Path) -> None:
    figure = Figure(figsize=(12, 6), layout="constrained")
    grid = figure.subplots(2, 2, height_ratios=(1, 1))
    for axes, (title, speeds) in zip(grid.flat, panels.items(), strict=True):
        lengths = [min(speed, _LONGEST_BAR) for speed in speeds.values()]
        bars = axes.barh(list(speeds), lengths, color=[_LOSS if length < 1 else _GAIN for length in lengths])
        axes.bar_label(bars, [f"{speed:.2f}×" for speed in speeds.values()], padding=3, backgroundcolor="w")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xlim=(0, 1.2 * _LONGEST_BAR), xticks=[1], xticklabels=["stock"])
        axes.set_title(title, loc="right")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(file, metadata={"Date": None})
