"""The shapes of test_solvers.py reach every row of every variant table. Describing a launch needs no GPU."""

import functools

import pytest
import torch
from forcing import all_configs

from torch_miconv.native import extension
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import EDGES
from torch_miconv.solvers.cpu.layer import layer_of
from torch_miconv.solvers.registry import solvers_for, units_for

CPUS = [Device("cpu", "", "x86_64", 2, isa) for isa in ("avx512", "avx2")]
NEON = [Device("cpu", "", "aarch64", 2, "portable")]
HOPPER = [Device("cuda", "nvidia", "sm_90", 132)]


def depthwise_piece(problem, config):
    """A filter row that is as long as a piece is cut into that piece alone."""
    g = problem.geometry
    return g.filter[-1] if g.dilation[-1] == 1 else 1, g.stride[-1] if g.stride[-1] <= 2 else 0


def gemm_tile(problem, config):
    layer = layer_of(problem)
    return layer.registers, layer.lanes if layer.registers == 32 else 0, config.panel


def strip_row(problem, config):
    rows = {(row[0], row[1], row[3]): row for row in extension.variants("gpu/sm90/depthwise_sm90.def")}
    return rows[problem.geometry.filter[0], problem.geometry.stride[0], config.columns]


def halo_row(problem, config):
    return (1, config.columns, 0, 0) if problem.direction is Direction.BACKWARD_WEIGHTS else (0, *config[:3])


# For each table: who uses it, and the leading values of the row that a problem and config run.
TABLES = {
    "cpu/gemm_tiles.inc": ("igemm", CPUS + NEON, gemm_tile),
    "cpu/depthwise_pieces.inc": ("depthwise", CPUS[:1], depthwise_piece),
    "gpu/portable/depthwise.def": ("depthwise", HOPPER, lambda p, c: (c.taps, c.step)),
    "gpu/sm90/depthwise_sm90.def": ("depthwise_sm90", HOPPER, strip_row),
    "gpu/portable/igemm_tiled.def": ("igemm_tiled", HOPPER, lambda p, c: (c.tile_m, c.tile_n)),
    "gpu/sm90/halo.def": ("halo", HOPPER, halo_row),
    "gpu/sm80/thin.def": ("thin", HOPPER, lambda p, c: (c.columns,)),
    "gpu/mma/igemm_mma.def": ("igemm_mma", HOPPER, lambda p, c: c[:4]),
    "gpu/sm90/igemm_sm90.def": (
        "igemm_sm90",
        HOPPER,
        lambda p, c: (p.direction is Direction.BACKWARD_WEIGHTS, c.tile_m, c.tile_n, c.teams, c.taps),
    ),
}


@functools.cache
def forced(name, device):
    solver = solvers_for(device)[name]
    problems = (Problem.dense(way, g, torch.bfloat16, device, True) for g in EDGES for way in Direction)
    return [(p, config) for p in problems if not solver.refusal(p) for config in all_configs(solver, p)]


def test_every_table_is_listed_here():
    tables = (
        path for path in extension.CSRC.rglob("*.*") if "\nVARIANT(" in path.read_text(encoding="utf-8")
    )
    elsewhere = {"cpu/toom_cook_rules.inc"}  # test_cpu_kernels.py reaches its rows with shapes of their own
    merged = ("inverted", "pair", "pooled_stem")  # as does test_merging.py
    elsewhere |= {f"gpu/merged/{name}.def" for name in merged}
    assert {str(path.relative_to(extension.CSRC)) for path in tables} == {*TABLES, *elsewhere}


@pytest.mark.parametrize("table", TABLES)
def test_every_variant_is_reached(table):
    name, devices, row_of = TABLES[table]
    reached = {row_of(*run) for device in devices for run in forced(name, device)}
    width = len(next(iter(reached)))
    assert [row for row in extension.variants(table) if row[:width] not in reached] == []


@pytest.mark.parametrize("table", TABLES)
def test_building_ahead_covers_every_library_that_runs(table):
    name, (device, *_), _ = TABLES[table]
    solver = solvers_for(device)[name]
    used = {
        step[0]
        for problem, config in forced(name, device)[::7]
        for step in solver.program(problem, config).steps
    }
    assert used
    assert used <= set(units_for(device))
