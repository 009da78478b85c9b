"""Several layers as one kernel. With no GPU, the CPU's launches stand in for Hopper's."""

import copy

import pytest
import torch
from graphs import declared_backend
from merged_layers import (
    CASES,
    HOPPER,
    Inverted,
    Narrowing,
    Perceptron,
    PooledImage,
    Projected,
    Seam,
    all_tensors,
    case,
    labels_of,
    merged_results,
    normed,
    on_hopper,
    prepared,
    recordings,
    worst_error,
)
from torch import nn

import torch_miconv as mc
from torch_miconv.native import extension
from torch_miconv.problem.architectures import gpu_named
from torch_miconv.selection import merging
from torch_miconv.selection.options import Options, default_solvers
from torch_miconv.solvers.merged.base import MergingSolver
from torch_miconv.solvers.registry import SOLVERS, solvers_for

INVERTED, PAIR, SUM, STEM = "inverted_residual", "pointwise_pair", "pointwise_sum", "pooled_stem"


def offers(block, dtype=torch.bfloat16, **where):
    """Each group's solver, and for each of its layers whether that one's result is stored as well."""
    return {
        (merger.solver.name, *(layer.is_seen for layer in merger.group[:-1]))
        for _, launches, results in recordings(*prepared(block, 2, (9, 10), dtype, "cpu"), **where)
        for merger in merging.mergers(launches, results)
    }


class Tapped(Inverted):
    """It returns an inner result too."""

    def __init__(self, tap):
        super().__init__(16, 40, 24)
        self.tap = tap

    def forward(self, x):
        expanded = self.layers[0](x)
        filtered = self.layers[1](expanded)
        return self.layers[2](filtered), (expanded, filtered)[self.tap]


class ReadBetween(Seam):
    def forward(self, x):
        hidden = torch.relu(self.last(x))
        return self.other(hidden), self.first(hidden)


def test_a_block_is_offered_whole_and_in_part():
    assert offers(Inverted(16, 40, 24)) == {(INVERTED, False, False), (INVERTED, False)}
    assert offers(Inverted(16, 40, 16, excites=True)) == {
        (INVERTED, False),
        (INVERTED, False, True),
        (PAIR, False),
    }
    assert offers(Seam(16, 64, 264)) == {(SUM, False)}
    assert offers(Perceptron(16, 64)) == {(PAIR, False)}
    assert offers(Seam(16, 64, 16)) == {(PAIR, True), (PAIR, False, True), (SUM, False)}
    assert offers(Projected(16, 8, 32)) == offers(Projected(16, 8, 32, shortcut_first=True)) == {(SUM, False)}
    assert offers(PooledImage(3, 16, 7, 3, 1, planar=True)) == {(STEM, False)}


def test_a_shortcut_waits_past_any_convolution():
    block = Projected(16, 8, 32, shortcut_first=True).to(memory_format=torch.channels_last)
    assert offers(block) == {(SUM, False)}


def test_a_result_that_something_else_reads_is_never_left_out():
    assert offers(Tapped(0)) == set()
    assert offers(Tapped(1)) == {(INVERTED, False)}


@pytest.mark.parametrize(
    ("reader", "stride"),
    [({}, 2), ({"stride": (3, 6)}, 3), ({"stride": (2, 1)}, 1), ({"size": 3}, 1)],
    ids=str,
)
def test_only_the_pixels_that_are_read_need_be_stored(reader, stride):
    block, x = prepared(Narrowing(16, 64, 16, **reader), 2, (9, 10), torch.bfloat16, "cpu")
    ((_, launches, results),) = recordings(block, x)
    pairs = [each for each in merging.mergers(launches, results) if each.solver.name == PAIR]
    assert {each.group[-2].seen_stride for each in pairs} == {stride}


def test_no_layer_waits_past_another_reader_of_its_result():
    block = ReadBetween(16, 64, 16)
    block.other = normed(64, 8, size=3)
    assert offers(block) == set()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Inverted(16, 40, 24, dilation=2),
        lambda: Inverted(16, 40, 24, size=7),
        lambda: Inverted(16, 40, 24, stride=3),
        lambda: Inverted(16, 40, 24, stride=(1, 2)),
        lambda: Inverted(16, 40, 24, padding=3),
        lambda: Inverted(16, 40, 24, activation=nn.Sigmoid),
        lambda: Inverted(16, 44, 24),
        lambda: Perceptron(16, 64, nn.Tanh),
        lambda: Projected(16, 8, 32, activation=nn.SiLU),
        lambda: PooledImage(4, 16, 7, 3, 1),
        lambda: PooledImage(3, 16, 5, 2, 1),
        lambda: PooledImage(3, 16, 7, 3, 1, nn.SiLU),
        lambda: PooledImage(3, 16, 7, 3, 0, kernel_size=2),
        lambda: PooledImage(3, 16, 7, 3, 1, stride=1),
    ],
)
def test_what_the_kernels_lack_stays_apart(make):
    assert offers(make()) == set()


def test_other_dtypes_cards_and_names_leave_the_layers_apart():
    others = [name for name in default_solvers() if name != INVERTED]
    assert offers(Inverted(16, 40, 24), torch.float32) == set()
    assert offers(Inverted(16, 40, 24), card=gpu_named("sm_80", 108)) == set()
    assert offers(Inverted(16, 40, 24), solvers=others) == set()


@pytest.mark.parametrize(("dtype", "sizes"), [(torch.bfloat16, [3, 2]), (torch.float16, [2])], ids=str)
def test_a_shortcut_merges_by_default_only_in_the_dtype_that_was_timed(dtype, sizes):
    ((_, launches, results),) = recordings(*prepared(Seam(16, 64, 16), 2, (9, 10), dtype, "cpu"))
    first = launches[0].launch
    unnamed = first._replace(subject=first.subject._replace(options=Options()))
    found = merging.mergers([launches[0]._replace(launch=unnamed), *launches[1:]], results)
    assert [len(merger.group) for merger in found if merger.solver.name == PAIR] == sizes


def test_only_a_group_that_pays_is_chosen_and_no_layer_twice(monkeypatch):
    ((_, launches, results),) = recordings(*prepared(Inverted(16, 48, 24), 2, (9, 10), torch.bfloat16, "cpu"))
    solver = solvers_for(HOPPER)[INVERTED]
    estimates = solver.estimates
    for seconds, expected in ((0.0, [(0, 1, 2)]), (1.0, [])):
        monkeypatch.setattr(
            solver, "estimates", lambda *group, s=seconds: dict.fromkeys(estimates(*group), s)
        )
        assert [merger.places for merger in merging.chosen_mergers(launches, results)] == expected


def test_the_cases_reach_every_variant_and_unit():
    steps = [
        program.steps[0]
        for name in CASES
        for _, launches, results in recordings(*case(name, torch.bfloat16, "cpu"))
        for merger in merging.mergers(launches, results)
        for config in merger.solver.estimates(merger.group, HOPPER)
        for program in merger._replace(config=config).programs()
    ]
    rows = [("inverted", *row) for row in extension.variants("gpu/merged/inverted.def")]
    rows += [("pair", row[0]) for row in extension.variants("gpu/merged/pair.def")]
    rows += [("pair", row[0], "shortcut") for row in extension.variants("gpu/merged/pair.def") if row[3]]
    rows += [(STEM, *row) for row in extension.variants("gpu/merged/pooled_stem.def")]
    rows += [("fold",), ("sum",)]
    assert {kernel for _, kernel, _ in steps} == {"_".join(map(str, row)) for row in rows}
    solvers = [each for each in SOLVERS if isinstance(each, MergingSolver) and each.serves(HOPPER)]
    listed = {unit for each in solvers for unit in each.units(HOPPER) if "_float16" not in unit.name}
    assert {unit for unit, _, _ in steps} == listed


@on_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_every_config_agrees_with_the_separate_layers_on_cuda(name, dtype):
    """With one multiprocessor, even a small problem takes a thread block through several tiles."""
    errors = {}
    for given, launches, results in recordings(*case(name, dtype, "cuda")):
        tensors = all_tensors(given, launches)
        for merger in merging.mergers(launches, results):
            merger = merger._replace(device=merger.device._replace(cores=1))
            for config in merger.solver.estimates(merger.group, merger.device):
                errors[merger.places, config] = worst_error(merger, config, tensors)
    assert errors
    assert {key: error.item() for key, error in errors.items() if not error <= 2} == {}


@on_hopper
@pytest.mark.parametrize("route", ["fuse", "backend"])
@pytest.mark.parametrize(
    ("name", "make"), [(INVERTED, lambda: Inverted(24, 144, 24)), (PAIR, lambda: Perceptron(96, 384))]
)
@torch.no_grad()
def test_a_merged_model_is_as_exact_repeats_and_is_reported_on_cuda(name, make, route):
    model, x = prepared(make(), 32, (56, 56), torch.bfloat16, "cuda")
    exact = copy.deepcopy(model).double()(x.double())
    run = mc.fuse(model) if route == "fuse" else torch.compile(model, backend=declared_backend())
    errors = {}
    for merges in (True, False, True):
        with mc.options(solvers=[each for each in default_solvers() if merges or each != name]):
            first = run(x)
            assert torch.equal(first, run(x))
            assert (f"miconv::{name}.forward" in labels_of(lambda: run(x))) == merges
            assert (name in mc.report(run)) == merges
        errors[merges] = (first - exact).norm() / exact.norm()
    assert errors[True] <= 1.05 * errors[False] < 0.02


@torch.no_grad()
def test_merged_launches_serve_from_the_first_call_until_sizes_keep_changing(device, monkeypatch):
    """In place of a merger, the last launch is given another scale."""

    def doubled(graph, given, launches, results):
        *before, last = launches
        return [*before, last._replace(scalars=last.scalars._replace(gain=2.0))]

    monkeypatch.setattr(merging.MergingGraph, "merged", doubled)
    stock = nn.Sequential(*normed(8, 8, nn.ReLU), *normed(8, 8)[:2]).eval().to(device)
    model, gains = mc.fuse(copy.deepcopy(stock)), []
    for size in range(4, 12):
        y = model(x := torch.randn(2, 8, size, size, device=device))
        assert torch.equal(model(x), y)
        gains.append(round((y.norm() / stock(x).norm()).item(), 2))
    assert gains == [2] * 6 + [1] * 2


@on_hopper
@pytest.mark.parametrize("name", ["plain", "strided", "tiny", "seam", "perceptron_relu", "projected", "stem"])
def test_a_nan_reaches_what_it_does_in_separate_layers_on_cuda(name):
    model, x = case(name, torch.bfloat16, "cuda")
    x[0, 1, 0, 0] = torch.nan
    ((given, launches, results),) = recordings(model, x)
    tensors, mergers = all_tensors(given, launches), list(merging.mergers(launches, results))
    assert mergers
    for merger in mergers:
        for number, output in merged_results(merger, tensors).items():
            assert output.isnan().any()
            assert torch.equal(output.isnan(), tensors[number].isnan())
