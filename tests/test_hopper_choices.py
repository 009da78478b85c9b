"""What the estimates choose on Hopper, and what those programs do in one store. It needs no GPU."""

import dataclasses
import itertools

import pytest
import torch
from forcing import make_problem, strides_of

from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.architectures import gpu_named
from torch_miconv.problem.edge_shapes import conv, depthwise
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.selection.candidates import cheapest
from torch_miconv.selection.options import Options
from torch_miconv.solvers.gpu.sm90.gemm import CLUSTER_SIZES, joins_in_cluster
from torch_miconv.solvers.registry import solvers_for

CARD = gpu_named("sm_90", 132)
LAYERS = {
    "halo": conv(3, 24, 24, (96, 80, 72), 3, padding=1),
    "thin": conv(24, 3, 24, (384, 512), 3, stride=2, padding=1),
    "igemm_sm90": conv(33, 256, 256, (32, 32), 3, padding=1),
    "long_stride": conv(22, 192, 384, (14 * 768,), 28, stride=14, padding=7),
    "depthwise_sm90": depthwise(48, 120, (60, 60), 3, padding=1),
}


def steps_of(geometry, epilogue, direction=Direction.FORWARD):
    problem = dataclasses.replace(
        Problem.dense(direction, geometry, torch.bfloat16, CARD, True), epilogue=epilogue
    )
    solver, config = cheapest(problem, Options())
    return solver.name, {kernel: arguments for _, kernel, arguments in solver.program(problem, config).steps}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_finds_its_solver(name):
    assert steps_of(LAYERS[name], Epilogue())[0] == name


@pytest.mark.parametrize("channels", [3, 24])
@pytest.mark.parametrize(("samples", "teams"), [(11, 11), (66, 66), (269, 1), (528, 132)])
def test_samples_get_teams_that_fill_the_card(samples, teams, channels):
    geometry = conv(samples, channels, 24, (400, 400), 3, padding=1)
    for apart, expected in ((("statistics",), teams), ((), 1)):
        *_, arguments = steps_of(geometry, Epilogue(statistics=True, per_sample=apart))[1].values()
        assert min(arguments["teams"], CARD.cores) == expected
        assert arguments["teams"] * arguments["team_samples"] == samples
        assert arguments["teams"] * arguments["thread_blocks"] % CARD.cores == 0


@pytest.mark.parametrize("direction", Direction, ids=str)
def test_a_narrow_layer_takes_haloed_tiles_in_each_direction(direction):
    assert steps_of(LAYERS["halo"], Epilogue(), direction)[0] == "halo"


@pytest.mark.parametrize("direction", Direction, ids=str)
@pytest.mark.parametrize(("length", "copies"), [(48000, False), (48001, True)])
def test_a_contiguous_sequence_is_copied_only_if_its_rows_are_unaligned(direction, length, copies):
    name, steps = steps_of(conv(12, 24, 40, (length,), 5, padding=6, dilation=3), Epilogue(), direction)
    assert name == "halo"
    assert any("repack" in kernel for kernel in steps) == copies


@pytest.mark.parametrize("add", [None, "before"])
def test_a_depthwise_layer_between_two_formats_copies_its_input(add):
    geometry, layouts = depthwise(24, 192, (18, 18), 3, padding=1), ("first", "first", "last")
    problem = make_problem(Direction.FORWARD, geometry, "bfloat16", CARD, layouts, epilogue=Epilogue(add=add))
    assert cheapest(problem, Options()).solver.name == "depthwise_sm90"


@pytest.mark.parametrize("name", LAYERS)
def test_moments_of_each_sample_come_from_the_store(name):
    _, steps = steps_of(LAYERS[name], Epilogue(statistics=True, per_sample=("statistics",)))
    assert "finish" not in steps
    assert any(arguments.get("moments") for arguments in steps.values())


@pytest.mark.parametrize("name", ["halo", "thin", "igemm_sm90"])
def test_slices_and_second_tensors_need_no_further_pass(name):
    wider = strides_of(LAYERS[name].y_shape, "last:channels")
    epilogue = Epilogue(
        add="before",
        second_add="after",
        second_activation="silu",
        destination_strides=wider,
        residual_strides=wider,
    )
    assert "finish" not in steps_of(LAYERS[name], epilogue)[1]


def gemm_steps(problem, **fields):
    solver = solvers_for(problem.device)["igemm_sm90"]
    config = solver.default_config(problem)._replace(**fields)
    return {kernel: arguments for _, kernel, arguments in solver.program(problem, config).steps}


@pytest.mark.parametrize("direction", Direction, ids=str)
def test_a_few_split_tiles_are_added_in_clusters_with_no_workspace(direction):
    problem = Problem.dense(direction, conv(2, 64, 64, (20, 20), 3, padding=1), torch.bfloat16, CARD, True)
    for splits, clustered in ((2, True), (4, True), (9, False)):
        (arguments,) = gemm_steps(problem, splits=splits).values()
        assert arguments["clustered"] == clustered == (arguments["partials"] is None)


@pytest.mark.parametrize("size", CLUSTER_SIZES)
def test_clusters_run_in_one_wave_however_the_multiprocessors_are_grouped(size):
    layouts = itertools.combinations_with_replacement(range(0, 20, 2), 8)
    room = min(sum(group // size for group in layout) for layout in layouts if sum(layout) == CARD.cores)
    assert joins_in_cluster(room // 2, size, CARD.cores)
    assert not joins_in_cluster(room + 1, size, CARD.cores)


@pytest.mark.parametrize(("channels", "copied"), [(40, False), (200, True), (204, False)])
def test_a_large_contiguous_weight_gradient_goes_through_a_copy(channels, copied):
    geometry = conv(8, channels, 200, (12, 12), 3, padding=1)
    problem = make_problem(Direction.BACKWARD_WEIGHTS, geometry, "bfloat16", CARD, ("last", "first", "last"))
    assert ("repack_from_channels_last_16" in gemm_steps(problem)) == copied
