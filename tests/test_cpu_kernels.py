"""What is particular to the CPU solvers. test_solvers.py runs each of them over the edge shapes.

The tensors here have no guard bytes around them, so that .ci/check_cpu.py's sanitizers see any overrun.
"""

import ctypes
import dataclasses
import mmap

import pytest
import torch
from forcing import Trials, assert_equal, exact, sample
from geometries import FEW_COLUMNS, FEW_PIXELS, MOSTLY_PADDING, PATCHES, RAGGED_DEPTHWISE, TOOM_COOK
from reference import assert_close
from solver_checks import check_shapes

from torch_miconv.native import extension
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import EDGES, conv, depthwise
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.selection.candidates import offers
from torch_miconv.selection.dispatch import PACKED, launch_for
from torch_miconv.selection.options import Options
from torch_miconv.solvers.registry import solvers_for

NAMES = ("igemm", "winograd", "depthwise", "grouped")
TYPED = [*((name, "float32") for name in NAMES), ("igemm", "bfloat16")]
AVX2 = Device("cpu", "", "x86_64", 2, "avx2")
GATHERS = (Direction.FORWARD, Direction.BACKWARD_DATA)
OVERLAP_ADD = ("overlap_add", "float32", Direction.BACKWARD_DATA)
# For each solver, a layer of several blocks, chunks and boxes.
WIDE = {
    "igemm": conv(3, 200, 328, (17, 18), 3, stride=2, padding=1),
    "winograd": conv(2, 168, 152, (21, 70), 3, padding=1),
    "depthwise": depthwise(2, 592, (23, 40), 5, padding=2),
    "grouped": conv(2, 272, 272, (19, 21), 3, padding=1, groups=68),
    "planar": conv(2, 210, 21, (40, 70), 3, padding=1, groups=3),
    "overlap_add": conv(2, 70, 150, (21, 38), 4, stride=2, padding=1),
}
SPECIAL = {
    "winograd": TOOM_COOK,
    "planar": FEW_COLUMNS,
    "pointwise": FEW_PIXELS,
    "igemm": MOSTLY_PADDING,
    "depthwise": RAGGED_DEPTHWISE,
}


def problem_for(direction, geometry, dtype="float32", last=True, cores=2, **fields):
    device = Device.of(torch.device("cpu"))._replace(cores=cores)
    return dataclasses.replace(
        Problem.dense(direction, geometry, getattr(torch, dtype), device, last), **fields
    )


def laid_out(problem, first, second):
    pairs = ((first, problem.first_strides), (second, problem.second_strides))
    return tuple(torch.empty_strided(t.shape, strides, dtype=problem.dtype).copy_(t) for t, strides in pairs)


def solver_named(name):
    return solvers_for(Device("cpu"))[name]


def launch(name, problem):
    solver = solver_named(name)
    return solver.prepare(problem, solver.default_config(problem))


def check(name, result, expected):
    (assert_close if name == "winograd" else assert_equal)(result, expected)


@pytest.mark.parametrize(
    ("name", "dtype", "direction"),
    [*((*each, way) for each in [*TYPED, ("planar", "float32")] for way in Direction), OVERLAP_ADD],
)
def test_plans_for_any_thread_count(name, dtype, direction, monkeypatch):
    """Plans for many cores run here on few threads, so each thread takes several workers in turn."""
    monkeypatch.setattr("torch_miconv.solvers.cpu.tiled._LEAST_WORKER_CYCLES", 1)
    solver, trials = solver_named(name), Trials()
    cases = [(g, (3, 16, 7)[turn % 3], turn % 2 == 0) for turn, g in enumerate(EDGES)]
    cases += [(WIDE[name], cores, last) for cores, last in ((1, True), (1, False), (5, False), (64, True))]
    for geometry, cores, last in cases:
        problem = problem_for(direction, geometry, dtype, last, cores)
        if solver.refusal(problem):
            continue
        *operands, expected = sample(direction, geometry, "cpu")
        for config in solver.configs(problem):
            with trials(solver, problem, config):
                check(name, solver.prepare(problem, config)(laid_out(problem, *operands))[0], expected)
    trials.verdict()


@pytest.mark.parametrize(
    ("name", "dtype", "direction"), [*((*each, way) for each in TYPED for way in GATHERS), OVERLAP_ADD]
)
def test_packed_weights_give_the_same_bits(name, dtype, direction):
    solver, trials = solver_named(name), Trials()
    for turn, geometry in enumerate([WIDE[name], *EDGES]):
        problem = problem_for(direction, geometry, dtype, turn % 2 == 0)
        if solver.refusal(problem):
            continue
        first, weight = laid_out(problem, *sample(direction, geometry, "cpu", False)[:2])
        for config in solver.configs(problem):
            if solver.program(problem, config).steps[0][1] == "few_pixels":  # which packs nothing
                continue
            with trials(solver, problem, config):
                expected = solver.prepare(problem, config)((first, weight))[0]
                frozen = solver.packing(problem, config).bind(weight, {})
                assert_equal(frozen((first, torch.full_like(weight, torch.nan)))[0], expected)
    trials.verdict()


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("name", SPECIAL)
def test_special_shapes(name, direction):
    trials, cpu = Trials(), Device.of(torch.device("cpu"))
    check_shapes(trials, solver_named(name), cpu, direction, "float32", SPECIAL[name])
    trials.verdict()


def test_patches_are_added():
    trials, (name, dtype, direction) = Trials(), OVERLAP_ADD
    check_shapes(trials, solver_named(name), Device.of(torch.device("cpu")), direction, dtype, PATCHES)
    trials.verdict()


@pytest.mark.parametrize("device", [AVX2, AVX2._replace(isa="avx512")], ids=str)
@pytest.mark.parametrize(
    ("geometry", "chosen"),
    [
        (conv(1, 1, 514, (2432,), 512, stride=128), True),
        (conv(1, 192, 384, (12,), 12, stride=6), True),
        (conv(8, 64, 128, (64, 64), 2, stride=2), False),
        (conv(8, 64, 64, (28, 28), 3, padding=1), False),
    ],
)
def test_a_transposed_layer_on_few_pixels_adds_patches(geometry, chosen, device):
    problem = problem_for(Direction.BACKWARD_DATA, geometry, device=device)
    assert (offers(problem, Options())[0].solver.name == "overlap_add") == chosen


def before_a_hole(values):
    """A channels-last copy that ends where readable memory does."""
    size = values.numel() * values.element_size()
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, room + mmap.PAGESIZE)
    hole = ctypes.addressof(ctypes.c_char.from_buffer(memory, room))
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(hole), mmap.PAGESIZE, 0) == 0
    flat = torch.frombuffer(memory, dtype=values.dtype, count=values.numel(), offset=room - size)
    return flat.view(values.movedim(1, -1).shape).movedim(-1, 1).copy_(values)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("direction", GATHERS)
@pytest.mark.parametrize(
    ("name", "geometry"),
    [
        ("depthwise", depthwise(3, 3, (40, 45), 5, stride=2, padding=2)),
        ("depthwise", depthwise(2, 2, (9, 30, 2), (3, 4, 1), padding=(4, 0, 0), dilation=2)),
        ("depthwise", conv(2, 5, 15, (31, 33), 3, groups=5)),
        ("grouped", conv(2, 21, 14, (30, 41), 3, stride=2, padding=1, groups=7)),
    ],
)
def test_spare_lanes_neither_reach_a_result_nor_leave_the_source(name, geometry, direction, dtype):
    problem, solver = problem_for(direction, geometry, dtype), solver_named(name)
    first, weight = laid_out(problem, *sample(direction, geometry, "cpu")[:2])
    first[0, 0, 1, 1] = torch.nan
    expected = exact(direction, geometry, first, weight).to(problem.dtype)
    for box in (8, 100):
        run = solver.prepare(problem, solver.default_config(problem)._replace(box=box))
        result = run((before_a_hole(first), weight))[0]
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_every_pair_of_rules_is_tested():
    solver = solver_named("winograd")
    problems = [problem_for(direction, g, device=AVX2) for g in TOOM_COOK for direction in GATHERS]
    steps = [
        solver.program(p, c).steps[0] for p in problems if not solver.refusal(p) for c in solver.configs(p)
    ]
    reached = {arguments["rules"] for _, kernel, arguments in steps if kernel == "toom_cook"}
    assert reached == set(extension.variants("cpu/toom_cook_rules.inc"))


@pytest.mark.parametrize("device", [AVX2, AVX2._replace(isa="avx512")], ids=str)
@pytest.mark.parametrize(
    ("direction", "geometry"),
    [
        (Direction.BACKWARD_DATA, conv(8, 1, 514, (301_568,), 512, stride=128)),
        (Direction.FORWARD, depthwise(1, 3, (300, 300), (99, 1))),
        (Direction.FORWARD, conv(1, 384, 3, (80, 80), 1)),
    ],
)
def test_few_result_channels_put_pixels_in_the_lanes(direction, geometry, device):
    problem = problem_for(direction, geometry, last=False, device=device)
    assert offers(problem, Options())[0].solver.name == "planar"


@pytest.mark.parametrize("direction", Direction)
def test_the_weights_of_one_pixel_are_not_packed(direction):
    problem = problem_for(direction, conv(1, 960, 240, (1, 1), 1), device=AVX2)
    assert [unit.source for unit in offers(problem, Options())[0].units(problem)[1:]] == [
        "cpu/few_pixels.cpp"
    ]


def test_padding_costs_no_products():
    """One pixel that is spread over 4×4 takes as many as a 1×1 layer with 16 times the channels."""
    solver = solver_named("igemm")
    shapes = conv(16, 256, 128, (4, 4), 4), conv(16, 16 * 256, 128, (1, 1), 1)
    spread, plain = (problem_for(Direction.BACKWARD_DATA, g, device=AVX2) for g in shapes)
    assert solver.cost(spread, solver.default_config(spread)) < 2 * solver.cost(
        plain, solver.default_config(plain)
    )


def test_input_sizes_share_a_packed_weight():
    weight, packed = torch.randn(48, 32, 3, 3), {}
    setattr(weight, PACKED, packed)
    for side in (9, 10, 40):
        x, geometry = torch.randn(1, 32, side, side), conv(1, 32, 48, (side, side), 3, stride=2)
        run = launch_for(Direction.FORWARD, geometry, (x, weight), False, Epilogue(), Options())
        assert_close(run((x, weight))[0], exact(Direction.FORWARD, geometry, x, weight))
    assert len(packed) == 1


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_statistics_survive_a_large_mean(name, last):
    groups = {"depthwise": 24, "grouped": 6}.get(name, 1)
    geometry = conv(4, 24, 24, (90, 90), 3, groups=groups)
    problem = problem_for(
        Direction.FORWARD, geometry, last=last, epilogue=Epilogue(torch.float32, statistics=True)
    )
    weight = torch.randn(geometry.w_shape) * 0.1 / (9 * 24 / groups) ** 0.5
    inputs = (*laid_out(problem, torch.randn(geometry.x_shape), weight), torch.full((24,), 1000.0))
    result, moments = launch(name, problem)(inputs)
    count, mean, squares = moments.double().unbind(1)
    overall = (count * mean).sum(0) / count.sum(0)
    variance = (squares + count * (mean - overall) ** 2).sum(0) / count.sum(0)
    expected_variance, expected_mean = torch.var_mean(result.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(overall, expected_mean, rtol=0, atol=1e-4)
    torch.testing.assert_close(variance, expected_variance, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("name", "direction", "geometry"),
    [
        ("igemm", Direction.FORWARD, conv(1, 8192, 16, (5, 5), 3)),
        ("winograd", Direction.FORWARD, conv(1, 8192, 16, (10, 10), 3)),
        ("igemm", Direction.BACKWARD_WEIGHTS, conv(4, 4, 4, (400, 400), 1)),
        ("winograd", Direction.BACKWARD_WEIGHTS, conv(2, 9, 2, (300, 300), 3)),
        ("depthwise", Direction.BACKWARD_WEIGHTS, depthwise(4, 2, (400, 400), 3)),
    ],
)
def test_long_sums_of_one_sign(name, direction, geometry):
    problem = problem_for(direction, geometry, cores=1)
    operands = laid_out(problem, *(torch.rand(shape) + 1 for shape in problem.shapes[:2]))
    assert_close(launch(name, problem)(operands)[0], exact(direction, geometry, *operands))


@pytest.mark.parametrize("direction", Direction)
def test_winograd_keeps_the_results_beside_an_infinity(direction):
    geometry = conv(2, 40, 24, (3, 13, 14), 3, padding=1)
    problem = problem_for(direction, geometry)
    first, second = laid_out(problem, *sample(direction, geometry, "cpu", False)[:2])
    first[1, 18, 1, 5, 13] = torch.inf
    expected, solver = exact(direction, geometry, first, second), solver_named("winograd")
    for config in solver.configs(problem):
        result = solver.prepare(problem, config)((first, second))[0]
        torch.testing.assert_close(result.double(), expected, rtol=1e-4, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("direction", [Direction.FORWARD, Direction.BACKWARD_WEIGHTS])
@pytest.mark.parametrize("groups", [1, 16])
def test_images_further_apart_than_32_bits(groups, direction, tmp_path):
    geometry, apart = conv(2, 16, 16, (6, 9), 2, groups=groups), (1 << 31) + 16
    problem = problem_for(direction, geometry)
    problem = dataclasses.replace(problem, first_strides=(apart, *problem.first_strides[1:]))
    *operands, expected = sample(direction, geometry, "cpu")
    sparse_file = torch.from_file(str(tmp_path / "x"), shared=True, size=apart + 1024)
    x = sparse_file.as_strided(geometry.x_shape, problem.first_strides).copy_(operands[0])
    second = laid_out(problem_for(direction, geometry), *operands)[1]
    assert_equal(launch("igemm" if groups == 1 else "depthwise", problem)((x, second))[0], expected)


@pytest.mark.parametrize("cores", [1, 16, 256])
@pytest.mark.parametrize(
    "geometry",
    [
        conv(256, 2048, 2048, (64, 64), 3, padding=1),
        conv(1, 2048, 256, (65, 65), 3, padding=36, dilation=36),
        conv(2, 320, 320, (64, 128, 128), 3, padding=1),
        conv(64, 3, 1024, (384, 384), 32, stride=32),
        depthwise(64, 512, (128, 128), 51, padding=25),
    ],
)
def test_large_layers_get_a_tiled_solver_and_little_workspace(geometry, cores):
    for direction in Direction:
        problem = problem_for(direction, geometry, cores=cores)
        choice = offers(problem, Options())[0]
        assert choice.solver.name != "naive"
        assert choice.workspace_bytes(problem) <= 64 << 20


def test_strided_groups_get_small_boxes_on_a_narrow_core():
    geometry = conv(4, 512, 512, (64, 64), 3, stride=2, padding=1, groups=16)

    def box(bf16_dot):
        device = Device("cpu", "", "x86_64", 2, "avx512", bf16_dot)
        problem = problem_for(Direction.FORWARD, geometry, device=device)
        return solver_named("igemm").default_config(problem).box

    assert box(bf16_dot=False) < 128 < box(bf16_dot=True)
