"""Inputs that keep changing size: borrowed choices, templates of programs, and resized replays."""

import collections
import copy
import dataclasses
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from forcing import Trials, all_configs, make_problem
from solver_checks import FIRST, LAST, check_integers, epilogues, solvers_on
from torch import nn

import torch_miconv as mc
from torch_miconv.native import extension
from torch_miconv.native.program import Program
from torch_miconv.native.template import ProgramTemplate
from torch_miconv.problem import Direction
from torch_miconv.problem.architectures import gpu_named
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import conv
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.rewrite.graph.stretch import Stretch
from torch_miconv.selection import database, dispatch, nearby
from torch_miconv.selection.candidates import Choice
from torch_miconv.selection.options import Options
from torch_miconv.selection.timing import random_inputs
from torch_miconv.solvers.base import NativeSolver, NoConfig
from torch_miconv.solvers.naive import Naive
from torch_miconv.support.accuracy import relative_error

pytestmark = pytest.mark.usefixtures("empty_database")

# Channels in and out, axes, and then filter, stride, padding, dilation and groups.
LAYERS = [
    (128, 128, 1, 11, 1, 15, 3, 1),
    (32, 32, 1, 3, 1, 1, 1, 1),
    (64, 128, 1, 8, 4, 2, 1, 1),
    (32, 1, 1, 7, 1, 3, 1, 1),
    (256, 256, 1, 7, 1, 3, 1, 1),
    (512, 256, 2, 1, 1, 0, 1, 1),
    (64, 72, 2, 3, 2, 1, 1, 1),
    (3, 32, 2, 3, 2, 1, 1, 1),
    (64, 64, 2, 3, 1, 1, 1, 64),
    (64, 64, 2, 3, 1, 1, 1, 8),
    (16, 16, 3, 3, 1, 1, 1, 1),
]


def problems_of(layer, direction, device, layout, count, rng):
    """One layer at several sizes, with one epilogue."""
    c, k, axes, *settings = layer
    precision, n = "bfloat16" if device.type == "cuda" else "float32", rng.choice((1, 2))
    forms = epilogues(getattr(torch, precision))
    epilogue = rng.choice(forms)
    for _ in range(count):
        size = [rng.randrange(9, (20000, 120, 24)[axes - 1]) for _ in range(axes)]
        yield make_problem(
            direction, conv(n, c, k, size, *settings), precision, device, layout, epilogue=epilogue
        )


class Blueprint:
    """In place of the binding's, for cards that are absent. Its programs are their steps."""

    def __init__(self, steps, input_has_elements, blanks=()):
        self.steps, self.blanks = steps, blanks

    def program(self, values):
        for step, name, index, value in self.blanks:
            self.steps[step][2][name][index] = values[value]
        return self

    def __eq__(self, other):
        mine, others = (
            [(*step, {name: list(its) for name, its in arguments.items()}) for *step, arguments in each.steps]
            for each in (self, other)
        )
        return mine == others


def keepers(device):
    """Each solver with a layer at several sizes, and a config that it has for the first and keeps."""
    rng = random.Random(0)
    for layer, direction, layout in itertools.product(LAYERS, list(Direction)[:2], (LAST, FIRST)):
        first, *others = problems_of(layer, direction, device, layout, 5, rng)
        for solver in solvers_on(device):
            if isinstance(solver, NativeSolver) and not solver.refusal(first):
                choice = Choice(solver, rng.choice(solver.configs(first)))
                if solver.keeps_config(first, choice.config):
                    yield choice, first, others


@pytest.mark.parametrize("card", ["sm_90", "sm_86"])
def test_a_config_that_is_kept_holds_nothing_of_its_first_size(card):
    """These fields say how to share the work, and their kernels take any number of tiles with them."""

    sharing = ("splits", "resident", "persistent")

    def fixed(config):
        return {name: value for name, value in config._asdict().items() if name not in sharing}

    kept = 0
    for (solver, config), _, others in keepers(gpu_named(card, 132)):
        for problem in (each for each in others if solver.keeps_config(each, config)):
            assert fixed(config) in map(fixed, all_configs(solver, problem)), (solver.name, str(problem))
            kept += 1
    assert kept > 10


@pytest.mark.parametrize(
    ("card", "solvers"), [("sm_90", ("igemm_sm90", "halo", "thin")), ("sm_86", ("igemm_mma", "thin"))]
)
def test_a_template_gives_the_solvers_own_program_or_none(card, solvers, monkeypatch):
    monkeypatch.setattr(extension, "binding", lambda: SimpleNamespace(Blueprint=Blueprint, Program=Blueprint))
    monkeypatch.setattr(extension, "libraries", lambda units: [unit.name for unit in units])
    served = collections.Counter()
    for choice, first, others in keepers(gpu_named(card, 132)):
        (solver, config), template = choice, nearby.template_for(choice, first)
        assert not template or template.values(nearby.sizes_of(first))
        for problem in others:
            assert not (solver.keeps_config(problem, config) and solver.refusal(problem))
            if values := template and template.values(nearby.sizes_of(problem)):
                assert solver.keeps_config(problem, config)
                assert template.load(values, solver.label(problem)) == solver.prepare(problem, config)
                served[solver.name] += 1
    assert all(served[name] >= 5 for name in solvers), served


def test_launches_from_one_template_are_right_and_independent(device, monkeypatch):
    monkeypatch.setattr(Naive, "keeps_config", lambda *given: True)
    shapes = [conv(2, 3, 4, size, 3, padding=1) for size in ((5, 6), (9, 4), (3, 11))]
    problems = [
        make_problem(Direction.FORWARD, g, "float32", Device.of(torch.device(device)), LAST) for g in shapes
    ]
    template = nearby.template_for(Choice(Naive(), NoConfig()), problems[0])
    launches = [template.load(template.values(nearby.sizes_of(each)), "naive") for each in problems]
    for problem, launch in zip(problems, launches, strict=True):
        inputs = random_inputs(problem, torch.device(device))
        assert relative_error(launch(inputs)[0], F.conv2d(*inputs, padding=1)) < 1e-5


def room(size):
    program = Program()
    program.scratch(torch.uint8, (size,))
    return program


def test_a_template_holds_only_along_the_path_that_it_saw():
    template = ProgramTemplate.of(
        lambda a, b: room(256 * (min(a, 10) + (7 - b // 2 if b % 2 else 0))), (3, 5)
    )
    assert template.load(template.values((9, 3)), "room").workspace_bytes == 256 * 15
    assert template.values((11, 5)) is None and template.values((3, 4)) is None


@pytest.mark.parametrize(
    "use",
    [
        lambda a: len(range(a)),
        lambda a: a + 1 in {4},
        lambda a: len(f"{(a,)}"),
        lambda a: a.bit_length(),
        float,
    ],
)
def test_no_size_slips_into_a_template_as_a_constant(use):
    assert ProgramTemplate.of(lambda a: room(use(a)), (3,)) is None


def test_a_config_that_is_kept_is_right_where_it_would_not_be_offered(device):
    trials = Trials()
    for (solver, config), _, others in keepers(Device.of(torch.device(device))):
        for problem in (dataclasses.replace(each, epilogue=Epilogue()) for each in others):
            if solver.keeps_config(problem, config) and config not in all_configs(solver, problem):
                check_integers(trials, solver, problem, [config])
    if not trials.count:
        pytest.skip("no solver here keeps such a config")
    trials.verdict()


@pytest.fixture
def place(device):
    return {"device": device, "dtype": torch.bfloat16 if device == "cuda" else torch.float32}


def assert_agrees(found, expected):
    assert (found.shape, found.stride()) == (expected.shape, expected.stride())
    assert relative_error(found, expected) < (3e-2 if found.is_cuda else 1e-5)


@pytest.fixture
def chosen(monkeypatch):
    """The problems that got a choice of their own."""
    problems, choose = [], dispatch.choose
    monkeypatch.setattr(dispatch, "choose", lambda *given: problems.append(given[0]) or choose(*given))
    return problems


def convolve(place, lengths):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator).to(**place) for shape in ((1, 64, 400), (64, 64, 7)))
    for length in lengths:
        y = mc.functional.conv1d(part := x[..., :length].contiguous(), weight, padding=3)
        assert_agrees(y, F.conv1d(part, weight, padding=3))
    return y


def test_a_layer_borrows_choices_only_once_its_size_keeps_changing(place, chosen):
    convolve(place, range(300, 300 + nearby.EXACT_SIZES))
    assert len(chosen) == nearby.EXACT_SIZES
    convolve(place, range(310, 330))
    assert len(chosen) < nearby.EXACT_SIZES + 4
    convolve(place, [100])
    assert chosen[-1].geometry.input == (100,)


def test_a_stored_result_comes_before_a_borrowed_choice(place, chosen):
    convolve(place, [320])
    database.store(chosen[0], Options(), Choice(Naive(), NoConfig()), 1.0, "search")
    with dispatch.watch() as selections:
        convolve(place, range(310, 322))
    assert [one.problem.geometry.input for one in selections if one.choice.solver.name == "naive"] == [(320,)]


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def recordings(monkeypatch):
    """One item for each time that a stretch runs through Python."""
    runs, run = [], Stretch._run_in_turn
    monkeypatch.setattr(Stretch, "_run_in_turn", lambda *given: runs.append(1) or run(*given))
    return runs


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up = nn.Conv1d(8, 32, 7, stride=2, padding=3), nn.ConvTranspose1d(32, 16, 8, 4, 2)
        self.inner = nn.ModuleList(nn.Conv1d(16, 16, 3, padding=d, dilation=d) for d in (1, 3, 1))
        self.last = nn.Conv1d(16, 1, 7)

    def forward(self, x):
        x = self.up(F.leaky_relu(self.first(x), 0.1))
        for layer in self.inner:
            x = layer(F.leaky_relu(x, 0.1)) + x
        return torch.tanh(self.last(F.leaky_relu(x / 3)))


class Net(nn.Module):
    """Its forward is a function of three layers and the input."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, stride=2)
        self.c, self.function = nn.Conv2d(16, 8, 1), function

    def forward(self, x):
        return self.function(self.a, self.b, self.c, x)


def fused(model, place, freeze=False):
    stock = model.eval().to(**place)
    return stock, mc.fuse(copy.deepcopy(stock), freeze=freeze)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_new_lengths_skip_python_and_repeat_their_bits(place, recordings, freeze):
    stock, ours = fused(Vocoder(), place, freeze)
    for length in (40, 51, *random.Random(0).sample(range(4, 300), 30)):
        y = ours(x := torch.randn(1, 8, length).to(**place))
        assert_agrees(y, stock(x))
        assert all(torch.equal(ours(x), y) for _ in range(2))
    assert len(recordings) == 2
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        ours(x[..., :1].contiguous())
    for other in (torch.randn(2, 8, 33), torch.randn(1, 33, 8).transpose(1, 2), torch.randn(1, 8, 66)):
        x = other.to(**place)[..., :33]
        assert_agrees(ours(x), stock(x))
    for model in (stock, ours):
        model.first.weight.mul_(2)
    assert_agrees(ours(x := torch.randn(1, 8, 301).to(**place)), stock(x))


@torch.no_grad()
def test_deterministic_calls_owe_nothing_to_earlier_ones(place, recordings, chosen, deterministic):
    ours, x = fused(Vocoder(), place)[1], torch.randn(1, 8, 200).to(**place)
    alone, problems = ours(x), len(chosen)
    dispatch.forget_launches()
    for length in range(260, 200, -6):
        ours(torch.randn(1, 8, length).to(**place))
    assert torch.equal(ours(x), alone)
    assert len(recordings) == 12 and len(chosen) == 12 * problems


# Whether each must be resized, and the function.
FUNCTIONS = {
    "residual": (True, lambda a, b, c, x: b(F.silu(a(x) + x))),
    "upsampled": (True, lambda a, b, c, x: a(F.interpolate(b(x).relu(), scale_factor=2))),
    "uneven padding": (False, lambda a, b, c, x: b(F.pad(a(x).relu(), (0, 1, 0, 1)))),
    "reflected": (True, lambda a, b, c, x: b(F.pad(a(x).relu(), (1, 1, 1, 1), "reflect"))),
    "joined": (True, lambda a, b, c, x: c(torch.cat([y := a(x).relu(), a(y).relu()], 1))),
    "halves": (True, lambda a, b, c, x: c(torch.cat([*(y := a(x)).chunk(2, 1)[::-1], a(y)], 1))),
    "pooled": (True, lambda a, b, c, x: c(torch.cat([y := a(x).relu(), F.max_pool2d(y, 5, 1, 2)], 1))),
    "shrunk": (True, lambda a, b, c, x: a(F.max_pool2d(a(x).relu(), 3, 2, 1))),
    "cropped": (False, lambda a, b, c, x: b(a(x).relu()[..., :20])),
    "fixed size": (False, lambda a, b, c, x: a(F.interpolate(b(x).relu(), size=(16, 16)))),
    "gated": (True, lambda a, b, c, x: b((y := a(x).relu()) * y.mean((2, 3), keepdim=True).sigmoid())),
    "normed": (False, lambda a, b, c, x: b(F.silu(F.group_norm(a(x), 2)))),
}


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
@torch.no_grad()
def test_other_sizes_agree_with_stock(place, recordings, name, last):
    """The first two sizes have much in common that later ones lack."""
    must_resize, function = FUNCTIONS[name]
    stock, ours = fused(Net(function), place)
    sizes = [(17, 17), (18, 18), (19, 13), (23, 31), (24, 30), (3, 40), (4, 5), (9, 3), (30, 22), (12, 27)]
    layout = torch.channels_last if last else torch.contiguous_format
    for size in (*sizes, *sizes[2:4]):
        before = len(recordings)
        x = torch.randn(2, 8, *size).to(**place, memory_format=layout)
        assert_agrees(ours(x), stock(x))
        assert not (must_resize and size == (24, 30)) or len(recordings) == before


class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 8, 3, padding=1)

    def forward(self, x, other):
        return self.conv(self.conv(x) + other)


@torch.no_grad()
def test_inputs_that_have_agreed_so_far_may_cease_to(place, recordings):
    stock, ours = fused(Sum(), place)

    def inputs(*lengths):
        return [torch.randn(1, 8, length).to(**place) for length in lengths]

    for lengths in ((10, 10), (12, 12), (14, 14)):
        assert_agrees(ours(*(given := inputs(*lengths))), stock(*given))
    assert len(recordings) == 2
    for lengths in ((16, 15), (16, 17)):
        with pytest.raises(RuntimeError, match="cannot add a residual"):
            ours(*inputs(*lengths))
    for lengths in ((16, 1), (1, 16), (18, 18)):
        assert_agrees(ours(*(given := inputs(*lengths))), stock(*given))


class Pyramid(nn.Module):
    """Its two parts have the same size only where that is even."""

    def __init__(self):
        super().__init__()
        self.down, self.side, self.last = nn.Conv1d(8, 8, 2, 2), nn.Conv1d(8, 8, 1), nn.Conv1d(16, 8, 1)

    def forward(self, x):
        return self.last(torch.cat([self.side(x), F.interpolate(self.down(x), scale_factor=2)], 1))


@torch.no_grad()
def test_parts_that_cease_to_agree_are_not_joined(place, recordings):
    stock, ours = fused(Pyramid(), place)
    for length in (8, 12, 16, 20):
        assert_agrees(ours(x := torch.randn(1, 8, length).to(**place)), stock(x))
    assert len(recordings) == 2
    with pytest.raises(RuntimeError, match="must match"):
        ours(torch.randn(1, 8, 17).to(**place))
