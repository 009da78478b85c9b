"""Reads a CSV of convolution layers, such as layers.csv."""

import csv
import difflib
import re
import warnings
from pathlib import Path
from typing import NamedTuple

from torch_miconv.problem.geometry import Geometry, resolve

CLASSES = ("stem", "pointwise", "dense", "grouped", "depthwise", "large_depthwise")
_REQUIRED = ("n", "c", "k", "input", "filter")
_DEFAULTS = {"model": "", "count": "1", "stride": "1", "padding": "0", "dilation": "1", "groups": "1"}
_COLUMNS = (*_REQUIRED, *_DEFAULTS)


class Layer(NamedTuple):
    model: str
    repeats: int
    geometry: Geometry


def class_of(g: Geometry) -> str:
    if g.c <= 4:
        return "stem"
    if g.taps == 1:
        return "pointwise"
    if g.groups == 1:
        return "dense"
    if g.groups == g.c:
        return "depthwise" if max(g.filter) <= 7 else "large_depthwise"
    return "grouped"


def describe(g: Geometry) -> str:
    size, filter_ = ("x".join(map(str, sizes)) for sizes in (g.input, g.filter))
    return f"n{g.n} c{g.c} k{g.k} {size} f{filter_} s{max(g.stride)} d{max(g.dilation)} g{g.groups}"


def _layer(cells: dict[str, str]) -> Layer:
    def numbers(column: str, many: bool = True) -> tuple[int, ...]:
        parts = re.split(r"\s*[xX×]\s*", cells.get(column, ""))
        least = 0 if column == "padding" else 1
        if len(parts) > (3 if many else 1) or not all(p.isdecimal() and int(p) >= least for p in parts):
            wanted = "sizes such as 3 or 3x3" if many else "a positive whole number"
            raise ValueError(f"{column} must be {wanted}, not {cells.get(column, '')!r}")
        return tuple(map(int, parts))

    n, c, k, groups, repeats = (numbers(name, many=False)[0] for name in ("n", "c", "k", "groups", "count"))
    size, filter_ = numbers("input"), numbers("filter")
    weight = (k, c // groups, *(filter_ * len(size) if len(filter_) == 1 else filter_))
    settings = (numbers("stride"), numbers("padding"), numbers("dilation"), groups)
    return Layer(cells["model"], repeats, resolve((n, c, *size), weight, *settings))


def _pass_over(column: str, cell: str) -> None:
    """An unknown column may hold remarks, but nothing that could have been meant as a layer's setting."""
    if difflib.get_close_matches(column, _COLUMNS, cutoff=0.7) or re.fullmatch(r"[\d\sxX×]+", cell):
        raise ValueError(f"unknown column {column!r}: valid are {', '.join(_COLUMNS)}")
    warnings.warn(f"ignoring the unknown column {column!r}", stacklevel=3)


def read_layers(path: Path) -> list[Layer]:
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    delimiter = max(",;\t", key=next(filter(str.strip, lines), "").count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = (row for row in ([cell.strip() for cell in cells] for cells in reader) if any(row))
    header = [name.lower() for name in next(rows, [])]
    if missing := [name for name in _REQUIRED if name not in header]:
        raise ValueError(f"its first line lacks the columns {', '.join(missing)}")
    if repeated := [name for name in _COLUMNS if header.count(name) > 1]:
        raise ValueError(f"its first line repeats the columns {', '.join(repeated)}")
    layers = []
    for row in rows:
        try:
            if len(row) < len(header) or any(row[len(header) :]):
                raise ValueError(f"{len(row)} cells under {len(header)} column names")
            cells = [(name, cell) for name, cell in zip(header, row, strict=False) if cell]
            for name, cell in cells:
                if name not in _COLUMNS:
                    _pass_over(name, cell)
            layers.append(_layer(_DEFAULTS | dict(cells)))
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"line {reader.line_num}: {error}") from None
    return layers
