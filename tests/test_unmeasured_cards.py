"""The default on a card that we have not measured. The CPU poses as one, and so does an H100."""

import dataclasses
import itertools
import warnings

import pytest
import torch
from forcing import Trials, make_problem
from no_hopper import switch_hopper_off
from solver_checks import FIRST, LAST, check_epilogue, epilogues, parameter_epilogues, rich_epilogues
from torch import nn

import torch_miconv as mc
from torch_miconv import cli
from torch_miconv.problem import Direction
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import conv, depthwise
from torch_miconv.selection import auditioning, card_records, choose, database, dispatch, layer_classes
from torch_miconv.solvers.base import NoConfig
from torch_miconv.solvers.registry import solvers_for
from torch_miconv.solvers.stock import Stock
from torch_miconv.support import notices
from torch_miconv.support.accuracy import relative_error

SMALL_PROBES = (conv(1, 48, 48, (12, 12), 3, padding=1), depthwise(1, 48, (12, 12), 3, padding=1))


def new_process():
    for cache in (card_records.auditions, auditioning._stock_seconds, notices.warn_once):
        cache.cache_clear()
    auditioning._given_up.clear()
    dispatch.forget_launches()


class Card:
    """Counts what is checked and timed. `stock_speed` is how many times faster stock is on dense layers."""

    def __init__(self, device, monkeypatch):
        self.device, self.facts, self.monkeypatch = device, Device.of(torch.device(device)), monkeypatch
        self.dtype = torch.bfloat16 if device == "cuda" else torch.float32
        self.checked, self.timed, self.stock_speed = [], [], 0.5
        check = auditioning._check

        def counted(solver, *rest):
            self.checked.append(solver.name)
            return check(solver, *rest)

        def stock_seconds(problem, device):
            return 1e-2 / (self.stock_speed if problem.geometry.groups == 1 else 0.5)

        stock_seconds.cache_clear = lambda: None
        monkeypatch.setattr(auditioning, "_check", counted)
        monkeypatch.setattr(auditioning, "_seconds", lambda *given: self.timed.append(given) or 1e-2)
        monkeypatch.setattr(auditioning, "_stock_seconds", stock_seconds)
        monkeypatch.setattr(auditioning, "_CHECK_SECONDS", 0.0)
        monkeypatch.setattr(layer_classes, "PROBES", SMALL_PROBES)

    def block(self, groups=1):
        layers = nn.Conv2d(48, 48, 3, padding=1, groups=groups), nn.BatchNorm2d(48), nn.SiLU()
        return nn.Sequential(*layers).to(self.device, self.dtype, memory_format=torch.channels_last).eval()

    def image(self, size=12):
        return torch.randn(2, 48, size, size).to(self.device, self.dtype, memory_format=torch.channels_last)

    @torch.no_grad()
    def solver(self, size=12, groups=1):
        """That which runs a fused block, whose result must be right."""
        block, x = self.block(groups), self.image(size)
        expected = block(x)
        self.model = mc.fuse(block)
        with dispatch.watch() as selections:
            for _ in range(3):  # recorded, and then replayed
                assert relative_error(self.model(x), expected) < (2e-2 if x.is_cuda else 1e-5)
        self.problem = selections[-1].problem
        return selections[-1].choice.solver.name

    def usual(self):
        """The cheapest estimate, which leaves no trace."""
        with self.monkeypatch.context() as measured:
            measured.setattr(card_records, "is_unmeasured", lambda device: False)
            return self.solver()

    def spoil(self, name, fault):
        solver = solvers_for(self.facts)[name]

        def launch(problem, inputs, *scalars):
            if fault == "raises":
                raise RuntimeError("too many resources requested for launch")
            return [inputs[0].new_full(problem.shapes[2], fault)]

        self.monkeypatch.setitem(
            vars(solver), "prepare", lambda problem, config: lambda *a: launch(problem, *a)
        )


@pytest.fixture
def posing(device, monkeypatch, empty_database):
    if device == "cuda":
        switch_hopper_off(monkeypatch)
    monkeypatch.setattr(card_records, "is_unmeasured", lambda facts: facts.type == device)
    new_process()
    yield
    new_process()


@pytest.fixture
def card(device, monkeypatch, posing):
    return Card(device, monkeypatch)


def info(capsys):
    capsys.readouterr()
    assert cli.main(["info"]) == 0
    return capsys.readouterr().out


def test_only_hopper_has_been_measured():
    cards = [("nvidia", "sm_90"), ("nvidia", "sm_89"), ("nvidia", "sm_999"), ("amd", "gfx942")]
    assert [card_records.is_unmeasured(Device("cuda", *card)) for card in cards] == [False, True, True, True]
    assert not card_records.is_unmeasured(Device.of(torch.device("cpu")))


def test_a_solver_is_checked_and_timed_once(card, capsys):
    usual = card.usual()
    assert not card.checked and "will be checked" in info(capsys)
    assert card.solver() == usual
    assert card.checked == [usual] and card.timed
    card.timed.clear()
    new_process()
    with mc.options(solvers=usual):
        assert card.solver(13) == usual
    assert card.solver() == usual
    assert card.checked == [usual] and not card.timed
    assert f"{usual} passed" in mc.report(card.model) and "PyTorch's kernels" not in mc.report(card.model)
    assert "dense channels-last 2.00×" in info(capsys)
    database.clear()
    assert card.solver() == usual and card.checked == [usual] * 2


def test_stock_runs_the_class_that_it_wins(card, capsys, monkeypatch):
    usual, card.stock_speed = card.usual(), 4
    assert card.solver() == "torch"
    assert mc.explain(card.problem)[0].solver == "torch"
    assert "may run, on dense layers" in mc.report(card.model)
    assert "dense channels-last 0.25×" in info(capsys)
    assert card.solver(groups=48) == "depthwise"
    for settings in ({"solvers": (usual, "torch")}, {"workspace_limit": 2**30}):
        with mc.options(**settings):
            assert card.solver() == usual
    with monkeypatch.context() as changed:
        changed.setenv("MICONV_SOLVERS", "-torch")
        assert card.solver() == usual
    torch.use_deterministic_algorithms(True)
    try:
        assert card.solver() == usual
    finally:
        torch.use_deterministic_algorithms(False)


def test_stock_must_also_pay_for_the_pass(card, monkeypatch):
    monkeypatch.setattr(auditioning, "_seconds_per_byte", lambda device: 1.0)
    card.stock_speed = 4
    assert card.solver() != "torch"
    bare = mc.Problem.from_tensors(card.image(), card.model[0].weight, padding=1)
    assert mc.explain(bare)[0].solver == "torch"


def test_training_on_stock_gives_the_same_gradients(card):
    card.stock_speed = 100
    stock = card.block().train()
    ours, x = mc.fuse(card.block().train()), card.image().requires_grad_()
    ours.load_state_dict(stock.state_dict())
    gradient = torch.randn_like(x)
    with dispatch.watch() as selections:
        for _ in range(3):
            found, expected = (torch.autograd.grad(m(x), (x, m[0].weight), gradient) for m in (ours, stock))
            assert max(map(relative_error, found, expected)) < (3e-2 if x.is_cuda else 1e-4)
    assert {(one.problem.direction, one.choice.solver.name) for one in selections} == set(
        itertools.product(Direction, ["torch"])
    )


def test_named_solvers_are_checked_but_not_timed(card):
    with mc.options(solvers=(usual := card.usual())):
        assert card.solver() == usual
    assert card.checked == [usual] and not card.timed
    card.solver()
    assert card.checked == [usual] and card.timed


@pytest.mark.parametrize("fault", [0.0, torch.nan, "raises"])
def test_a_solver_that_fails_is_off_in_every_mode(card, capsys, fault):
    usual = card.usual()
    stored = choose.cheapest(card.problem, choose.Options())
    database.store(card.problem, choose.Options(), stored, 1.0, "search")
    card.spoil(usual, fault)
    for _ in range(2):
        with pytest.warns(
            UserWarning, match=f"switched off its solver {usual}.*miconv check --solvers {usual}"
        ):
            assert card.solver() != usual
        new_process()
    assert card.checked.count(usual) == 1
    assert f"{usual} failed" in mc.report(card.model) and "SWITCHED OFF" in info(capsys)
    with warnings.catch_warnings(action="ignore"):
        with mc.options(solvers=usual), pytest.raises(mc.NotApplicableError, match="failed a check"):
            card.solver()
        assert usual not in [one.solver for one in mc.explain(card.problem) if one.applies]
        torch.use_deterministic_algorithms(True)
        try:
            assert card.solver() not in (usual, "torch")
        finally:
            torch.use_deterministic_algorithms(False)


def test_measuring_lets_stock_compete(card):
    card.usual()
    with mc.options(find="measure"):
        assert next(one for one in mc.find(card.problem) if one.solver == "torch").seconds > 0


@pytest.mark.parametrize("change", ["sources", "torch", "garbage", "shape"])
def test_a_record_that_has_lapsed_or_is_damaged_is_made_again(card, monkeypatch, change):
    usual = card.solver()
    (path,) = card_records._folder(card.facts).iterdir()
    if change == "sources":
        monkeypatch.setattr(card_records, "_sources", lambda name, device: "mended")
    elif change == "torch":
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(f"{torch.__version__}1"))
    else:
        path.write_text("{" if change == "garbage" else "[1]")
    new_process()
    assert card.solver() == usual and card.checked == [usual] * 2


def test_a_read_only_cache_costs_one_warning(card):
    card_records._folder(card.facts).parent.touch()
    with pytest.warns(UserWarning, match="cannot save its checks"):
        card.solver()
    card.solver()
    assert len(card.checked) == 1
    card_records._folder(card.facts).parent.unlink()


def test_want_of_memory_is_no_failure(card, monkeypatch):
    def fail(*given):
        raise torch.OutOfMemoryError

    usual = card.usual()
    monkeypatch.setattr(auditioning, "random_inputs", fail)
    assert card.solver() == card.solver() == usual
    assert card.checked == [usual] and not card_records.auditions(card.facts)


@torch.no_grad()
def test_capture_puts_the_audition_off(card, monkeypatch):
    card.usual()
    card.stock_speed, x = 4, card.image()
    dispatch.forget_launches()
    if x.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = card.model(x)
        graph.replay()
    else:
        with monkeypatch.context() as captured:
            captured.setattr(choose, "capturing", lambda device: True)
            y = card.model(x)
    assert not card.checked and not card.timed
    assert relative_error(card.model(x), y) < 2e-2
    assert card.checked and card.timed


def test_real_timings_are_stored(posing, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(layer_classes, "PROBES", SMALL_PROBES)
    dtype, seed = torch.bfloat16 if device == "cuda" else torch.float32, torch.get_rng_state()
    x, weight = (torch.ones(shape, device=device, dtype=dtype) for shape in ((1, 48, 5, 5), (48, 1, 3, 3)))
    assert mc.functional.conv2d(x, weight, groups=48).eq(9).all()
    assert torch.equal(seed, torch.get_rng_state())
    card_records.auditions.cache_clear()
    (audition,) = card_records.auditions(Device.of(x.device)).values()
    assert audition.checked >= 4 and not audition.fault
    assert all(1e-6 < seconds < 1 for seconds in audition.timings["depthwise channels-first"][:3])


@pytest.mark.parametrize("direction", [Direction.FORWARD, Direction.BACKWARD_DATA])
def test_stock_and_our_pass_do_every_epilogue(device, direction):
    trials, facts = Trials(), Device.of(torch.device(device))
    shapes = (
        conv(2, 16, 24, (5, 6), 3, padding=1),
        conv(2, 8, 16, (9,), 3, stride=2),
        conv(1, 1, 1, (3, 4), 1),
    )
    for geometry, layout, aligned in itertools.product(shapes, (LAST, FIRST), (True, False)):
        precision = "bfloat16" if device == "cuda" else "float32"
        plain = make_problem(direction, geometry, precision, facts, layout, aligned=aligned)
        rich = rich_epilogues(plain.dtype, plain.shapes[2], plain.channels_last)
        for form in (*epilogues(plain.dtype), *parameter_epilogues(plain.dtype), *rich):
            with trials(Stock(), problem := dataclasses.replace(plain, epilogue=form), NoConfig()):
                check_epilogue(Stock(), problem, NoConfig())
    trials.verdict()
