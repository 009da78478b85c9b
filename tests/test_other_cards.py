"""Selection for cards that are absent, from their facts alone."""

import itertools
import random

import pytest
import torch
from geometries import FAMILIES, random_geometry
from no_hopper import switch_hopper_off
from processes import ROOT

import torch_miconv as mc
from torch_miconv.native import extension, toolchain
from torch_miconv.problem import FLOAT_DTYPES, Direction, Problem
from torch_miconv.problem.architectures import ARCHITECTURES, architecture_of, gpu_named
from torch_miconv.problem.edge_shapes import conv, depthwise
from torch_miconv.selection.candidates import cheapest, offers
from torch_miconv.selection.choose import choose
from torch_miconv.selection.options import Options
from torch_miconv.solvers.gpu import igemm_triton
from torch_miconv.solvers.registry import solvers_for, units_for
from torch_miconv.support import notices, torch_state

DENSE = conv(8, 64, 64, (14, 14), 3, padding=1)
AMPERE_AND_LATER = ("80", "86", "87", "89", "90", "100", "103", "110", "120", "121")


@pytest.fixture
def layers(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from layer_list import read_layers

    return list(dict.fromkeys(layer.geometry for layer in read_layers(ROOT / "benchmarks/layers.csv")))


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "gfx9999", "sm_999"])
def test_no_benchmark_layer_falls_to_naive(layers, architecture):
    card = gpu_named(architecture, 60)
    chosen, units = set(), set()
    for turn, geometry in enumerate(layers):
        for direction in Direction:
            dtype, last = (torch.float16, torch.float32, torch.bfloat16)[turn % 3], turn % 2 == 0
            problem = Problem.dense(direction, geometry, dtype, card, last)
            choice = offers(problem, Options())[0]
            assert cheapest(problem, Options()) == choice
            chosen.add(choice.solver.name)
            units.update(choice.units(problem) if turn % 8 == 0 else ())
    assert "naive" not in chosen
    assert "depthwise" in chosen
    by_mma = architecture in ("gfx90a", "gfx942") or architecture.removeprefix("sm_") in AMPERE_AND_LATER
    assert architecture == "sm_90" or ("igemm_mma" in chosen) == by_mma
    by_triton = not by_mma and architecture_of(card).matrix_types and igemm_triton._installed()
    assert ("igemm_triton" in chosen) == bool(by_triton)
    assert units <= set(units_for(card))


@pytest.mark.parametrize("architecture", ["sm_90", "gfx90a"])
def test_no_estimate_is_under_the_bound_that_spares_it(layers, architecture):
    rng, card = random.Random(0), gpu_named(architecture, 132)
    for geometry in (*layers, *(random_geometry(rng, family) for family in FAMILIES * 40)):
        dtype = rng.choice((torch.bfloat16, torch.float32, torch.float64))
        problem = Problem.dense(rng.choice(list(Direction)), geometry, dtype, card, rng.random() < 0.7)
        choices = offers(problem, Options())
        assert cheapest(problem, Options()) == choices[0]
        for choice in choices:
            assert choice.solver.least_cost(problem) <= choice.cost(problem), (problem, choice)


@pytest.mark.parametrize("architecture", ["gfx90a", "sm_80", "sm_120"])
def test_hopper_solvers_refuse_with_a_reason(architecture):
    verdicts = mc.explain(
        Problem.dense(Direction.FORWARD, DENSE, torch.float16, gpu_named(architecture, 60), True)
    )
    notes = {verdict.solver: verdict.note for verdict in verdicts if not verdict.applies}
    for name in ("igemm_sm90", "stem", "grouped"):
        assert f"Hopper GPU (sm_90), got {architecture}" in notes[name]
    assert not [unit for unit in units_for(gpu_named(architecture)) if "sm90" in unit.source]


@pytest.mark.parametrize("architecture", ["sm_75", "gfx90a", "sm_999"])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_depthwise_fits_shared_memory(architecture, dtype):
    """Beside the table of weights, each of a block's 128 threads has three moments there."""
    card = gpu_named(architecture, 60)
    solver, most = solvers_for(card)["depthwise"], 0
    for taps, direction in itertools.product((31, 61, 121, 122, 123, 124, 244, 248), Direction):
        problem = Problem.dense(direction, conv(2, 64, 64, (1, 300), (1, taps), groups=64), dtype, card, True)
        for config in solver.configs(problem):
            *_, (_, _, arguments) = solver.program(problem, config).steps
            most = max(most, dict(arguments)["shared_bytes"])
    limit = 1024 * architecture_of(card).shared_kib
    assert limit - 1024 < most + 128 * 3 * max(dtype.itemsize, 4) <= limit


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("architecture", [name for name, card in ARCHITECTURES.items() if card.matrix_types])
def test_tritons_stages_fit_shared_memory(architecture, dtype):
    card = gpu_named(architecture, 60)
    for direction in Direction:
        problem = Problem.dense(direction, DENSE, dtype, card, True)
        for config in igemm_triton.IgemmTriton().configs(problem):
            stages = igemm_triton.kernel_calls(problem, config)[0].arguments["num_stages"]
            stage_bytes = (config.tile_m + config.tile_n) * config.tile_k * dtype.itemsize
            assert 0 < stages * stage_bytes <= 1024 * architecture_of(card).shared_kib


@pytest.mark.parametrize(("value", "allowed"), [("0", False), ("1", True), ("", True)])
def test_nvidias_override_forbids_tf32(monkeypatch, value, allowed):
    torch.backends.cudnn.allow_tf32 = True
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
    assert torch_state.tf32_allowed() == allowed


def test_an_h100_can_stand_in_for_other_cards(layers, monkeypatch):
    switch_hopper_off(monkeypatch)
    card = gpu_named("sm_90", 132)
    problems = [Problem.dense(Direction.FORWARD, g, torch.bfloat16, card, True) for g in layers]
    choices = [(problem, offers(problem, Options())[0]) for problem in problems]
    assert {choice.solver.name for _, choice in choices} == {"igemm_mma", "thin", "depthwise"}
    assert not [
        unit for problem, choice in choices for unit in choice.units(problem) if "sm90" in unit.source
    ]


@pytest.mark.parametrize("has_triton", [True, False])
def test_triton_stands_in_for_a_missing_compiler(monkeypatch, has_triton):
    monkeypatch.setattr(toolchain, "gpu_compiler", lambda vendor: None)
    monkeypatch.setattr(extension, "built", lambda unit: None)
    monkeypatch.setattr("torch_miconv.selection.choose.is_due", lambda *_, **__: False)  # the card is absent
    monkeypatch.setattr(igemm_triton, "_installed", lambda: has_triton)
    notices.warn_once.cache_clear()
    geometry = depthwise(8, 64, (14, 14), 3)  # for which a compiled kernel is the first choice
    problem = Problem.dense(Direction.FORWARD, geometry, torch.float16, gpu_named("gfx942", 60), True)
    if has_triton:
        with pytest.warns(UserWarning, match=r"Install ROCm \(hipcc\)"):
            assert choose(problem, Options(), torch.device("cuda")).solver.name == "igemm_triton"
    else:
        solver, config = choose(problem, Options(), torch.device("cuda"))
        monkeypatch.setattr(extension, "_libraries", {})
        with pytest.raises(toolchain.BuildError, match=r"Install ROCm \(hipcc\)"):
            solver.prepare(problem, config)


@pytest.mark.parametrize("direction", Direction, ids=str)
@pytest.mark.parametrize("channels", [18, 54, 108])
def test_even_widths_need_no_repack_on_hopper(direction, channels):
    geometry = conv(64, channels, channels, (28, 28), 1)
    problem = Problem.dense(direction, geometry, torch.bfloat16, gpu_named("sm_90", 132), True)
    solver, config = cheapest(problem, Options())
    assert [kernel[:9] for _, kernel, _ in solver.program(problem, config).steps] == ["igemm_mma"]


def test_hopper_keeps_its_own_solvers_for_the_benchmark_layers(layers):
    for geometry, direction in itertools.product(layers, Direction):
        problem = Problem.dense(direction, geometry, torch.bfloat16, gpu_named("sm_90", 132), True)
        assert cheapest(problem, Options()).solver.name != "igemm_mma", problem
