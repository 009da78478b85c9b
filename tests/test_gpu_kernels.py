"""What only a GPU can show. `test_each_kernel_once` is small enough to run under compute-sanitizer."""

import dataclasses
import itertools

import pytest
import torch
from forcing import Trials, all_configs, assert_equal, exact, make_problem, sample
from solver_checks import FIRST, LAST, check_epilogue, check_integers, rich_epilogues

from torch_miconv.problem import Direction
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import EDGES, conv, depthwise
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.solvers.gpu.sm90.gemm import CLUSTER_SIZES, GemmConfig
from torch_miconv.solvers.registry import solvers_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

EVERYTHING = Epilogue(torch.float32, add="before", activation="relu", keep_sums=True, statistics=True)
FOLDED = Epilogue(torch.float32, add="before", activation="clipped_relu")
MODES = ("storing", "a_reading", "resident_steps", "partials", "clustered", "c_box", "run")


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *itertools.product(
            ("naive", "pointwise", "igemm_sm90", "stem", "grouped", "depthwise", "depthwise_sm90"),
            ["bfloat16"],
        ),
        *itertools.product(("pointwise", "igemm_sm90"), ["tf32"]),
        *itertools.product(("halo", "thin", "long_stride"), ["bfloat16", "tf32"]),
        ("depthwise_mma", "bfloat16"),
        *itertools.product(["igemm_mma"], ("bfloat16", "tf32")),
        ("igemm_tiled", "float32"),
    ],
)
def test_each_kernel_once_on_cuda(name, precision):
    """With three multiprocessors, even a small problem takes each thread block through several tiles."""
    device = Device.of(torch.device("cuda"))._replace(cores=3)
    solver, trials, seen = solvers_for(device)[name], Trials(), set()
    for direction, geometry, layout in itertools.product(Direction, EDGES, (LAST, FIRST)):
        problem = make_problem(direction, geometry, precision, device, layout)
        for config in () if solver.refusal(problem) else all_configs(solver, problem):
            features = set()
            for _, kernel, arguments in solver.program(problem, config).steps:
                features |= {
                    (kernel, bool(arguments.get("resident_steps") or getattr(config, "persistent", 0)))
                }
                features |= {
                    (mode, v if isinstance(v := arguments.get(mode), int) and v < 9 else bool(v))
                    for mode in MODES
                }
            if new := {(direction, feature) for feature in features} - seen:
                seen |= new
                check_integers(trials, solver, problem, [config])
                for epilogue in (EVERYTHING, FOLDED) * (direction is not Direction.BACKWARD_WEIGHTS):
                    with trials(solver, problem, config):
                        check_epilogue(solver, dataclasses.replace(problem, epilogue=epilogue), config)
    if not trials.count:
        pytest.skip(f"{name} does not run on this GPU")
    trials.verdict()


@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
@pytest.mark.parametrize("direction", Direction, ids=str)
def test_each_tile_in_each_size_of_cluster_on_cuda(direction, precision):
    """The weights are contiguous, and so many that their gradient goes through a copy."""
    device, trials = Device.of(torch.device("cuda")), Trials()
    solver, geometry = solvers_for(device)["igemm_sm90"], conv(2, 200, 168, (15, 15), 3, padding=1)
    problem = make_problem(direction, geometry, precision, device, ("last", "first", "last"))
    if refusal := solver.refusal(problem):
        pytest.skip(refusal)
    tiles = dict.fromkeys(config[:4] for config in all_configs(solver, problem))
    configs = [GemmConfig(*tile, size, 0) for tile in tiles for size in CLUSTER_SIZES]
    check_integers(trials, solver, problem, configs)
    for config, epilogue in zip(configs, itertools.cycle((EVERYTHING, FOLDED))):
        if direction is not Direction.BACKWARD_WEIGHTS:
            with trials(solver, problem, config):
                check_epilogue(solver, dataclasses.replace(problem, epilogue=epilogue), config)
    trials.verdict()


@pytest.mark.parametrize("cores", [1, 2, 3, 132])
@pytest.mark.parametrize(("name", "channels"), [("halo", 24), ("thin", 3)])
def test_teams_keep_their_samples_moments_apart_on_cuda(name, channels, cores):
    device, trials = Device.of(torch.device("cuda"))._replace(cores=cores), Trials()
    solver = solvers_for(device)[name]
    epilogue = Epilogue(torch.float32, add="before", statistics=True, per_sample=("statistics",))
    for pixels in ((37, 70), (5, 9, 35)):
        geometry = conv(6, channels, 24, pixels, 3, padding=1)
        problem = make_problem(Direction.FORWARD, geometry, "bfloat16", device, LAST, epilogue=epilogue)
        if refusal := solver.refusal(problem):
            pytest.skip(refusal)
        for config in all_configs(solver, problem):
            with trials(solver, problem, config):
                check_epilogue(solver, problem, config)
    trials.verdict()


ROWS = [
    conv(2, 13, 21, (1304,), 3, padding=1),
    conv(2, 32, 32, (2600,), 11, padding=25, dilation=5),
    conv(1, 72, 40, (1, 1096), (1, 7), padding=(0, 7)),
    conv(3, 24, 64, (2112,), 8, stride=4, padding=2),
    conv(5, 8, 6, (24,), 9),
]


@pytest.mark.parametrize("direction", Direction, ids=str)
@pytest.mark.parametrize("geometry", ROWS, ids=lambda g: f"c{g.c}")
def test_haloed_tiles_turn_contiguous_rows_on_cuda(direction, geometry):
    device, trials = Device.of(torch.device("cuda"))._replace(cores=3), Trials()
    solver = solvers_for(device)["halo"]
    views = [(f"first:{view}",) * 3 for view in ("channels", "crop")]
    for turn, layout in enumerate(
        [FIRST, FIRST, ("first", "last", "last"), ("last", "first", "first"), *views]
    ):
        problem = make_problem(direction, geometry, ("bfloat16", "float16")[turn == 1], device, layout)
        if refusal := solver.refusal(problem):
            pytest.skip(refusal)
        configs = all_configs(solver, problem)
        check_integers(trials, solver, problem, configs[turn % 2 :: 2] if turn > 1 else configs)
        if turn == 0 and direction is not Direction.BACKWARD_WEIGHTS:
            forms = (EVERYTHING, *rich_epilogues(problem.dtype, problem.shapes[2], False))
            for epilogue, config in zip(forms, itertools.cycle(configs)):
                fused = dataclasses.replace(problem, epilogue=epilogue)
                if config in all_configs(solver, fused):
                    with trials(solver, fused, config):
                        check_epilogue(solver, fused, config)
    trials.verdict()


@pytest.mark.parametrize("direction", Direction, ids=str)
@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])
@pytest.mark.parametrize("name", ["depthwise_sm90", "depthwise_mma"])
def test_no_stage_is_refilled_under_its_readers_on_cuda(name, direction, side, stride):
    """That takes a busy GPU and small thread blocks, and even then spoils few values."""
    device, trials = Device.of(torch.device("cuda")), Trials()
    solver = solvers_for(device)[name]
    for channels, size in ((240, 28), (672, 14)):
        geometry = depthwise(128, channels, (size, size), side, stride=stride, padding=side // 2)
        problem = make_problem(direction, geometry, "float16", device, LAST)
        if refusal := solver.refusal(problem):
            pytest.skip(refusal)
        check_integers(trials, solver, problem, all_configs(solver, problem) * 3)
        sample.cache_clear()
    trials.verdict()


@pytest.mark.parametrize("direction", [Direction.FORWARD, Direction.BACKWARD_DATA], ids=str)
def test_depthwise_strips_take_a_contiguous_source_on_cuda(direction):
    device, trials = Device.of(torch.device("cuda")), Trials()
    solver, layouts = solvers_for(device)["depthwise_sm90"], direction.by_name("first", "first", "last")
    problem = make_problem(direction, depthwise(3, 40, (13, 21), 3, padding=1), "bfloat16", device, layouts)
    if refusal := solver.refusal(problem):
        pytest.skip(refusal)
    check_integers(trials, solver, problem, all_configs(solver, problem))
    fused = dataclasses.replace(problem, epilogue=EVERYTHING)
    check_epilogue(solver, fused, solver.default_config(fused))
    trials.verdict()


HUGE = {
    "pointwise": lambda rows: conv(1, 64, 64, (rows, 1024), 1),
    "igemm_sm90": lambda rows: conv(1, 64, 64, (rows, 1024), 3, padding=1),
    "igemm_mma": lambda rows: conv(1, 64, 64, (rows, 1024), 3, padding=1),
    "igemm_tiled": lambda rows: conv(1, 64, 64, (rows, 1024), (3, 1), padding=(1, 0)),
    "grouped": lambda rows: conv(1, 64, 64, (rows, 1024), 3, padding=1, groups=8),
    "depthwise": lambda rows: depthwise(1, 64, (rows, 1024), 3, padding=1),
    "depthwise_sm90": lambda rows: depthwise(1, 64, (rows, 1024), 3, padding=1),
    "halo": lambda rows: conv(1, 64, 64, (rows, 1024), 3, padding=1),
    "thin": lambda rows: conv(1, 3, 64, (rows, 1024), 3, padding=1),
    "stem": lambda rows: conv(1, 3, 64, (rows, 1024), 3, padding=1),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_sample_of_over_two_billion_elements_on_cuda(name):
    """The images are zero but for their last rows, so a short image is the reference."""
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    device, tail = Device.of(torch.device("cuda")), 8
    solver, huge, short = solvers_for(device)[name], HUGE[name](2**15 + 16), HUGE[name](tail)
    for direction, layout in itertools.product(Direction, (LAST, FIRST)):
        problem = make_problem(direction, huge, "bfloat16", device, layout)
        if solver.refusal(problem):
            continue
        inputs = [
            torch.empty_strided(shape, strides, dtype=problem.dtype, device="cuda").zero_()
            for shape, strides in zip(
                problem.shapes, (problem.first_strides, problem.second_strides), strict=False
            )
        ]
        for tensor in inputs:
            tensor[:, :, -tail // 2 :].random_(-2, 3)
        result = solver.prepare(problem, solver.default_config(problem))(tuple(inputs))[0]
        assert_equal(result[:, :, -tail:], exact(direction, short, *(t[:, :, -tail:] for t in inputs)))
        assert direction is Direction.BACKWARD_WEIGHTS or not result[:, :, :-tail].any()
        del inputs, result, tensor
        torch.cuda.empty_cache()
