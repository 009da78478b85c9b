"""Options, environment variables, explain, find and tune."""

import copy
import gc
import itertools
import logging
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from reference import assert_close, reference
from torch import nn

import torch_miconv as mc
from torch_miconv.conv import checks
from torch_miconv.problem import Direction
from torch_miconv.selection import database, dispatch, search
from torch_miconv.selection.options import Options, current_options
from torch_miconv.solvers import registry
from torch_miconv.solvers.base import NoConfig, Solver
from torch_miconv.solvers.naive import Naive

pytestmark = pytest.mark.usefixtures("empty_database")


@pytest.fixture
def pair(device):
    shapes = (2, 16, 12, 12), (16, 16, 3, 3)
    return [
        torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last) for shape in shapes
    ]


def solvers_used(*tensors, **settings):
    with dispatch.watch() as selections:
        y = mc.functional.conv2d(*tensors, **settings)
    assert_close(y, reference(F.conv2d, *tensors, **settings))
    return [selection.choice.solver.name for selection in selections]


@pytest.fixture
def no_timing(monkeypatch):
    return lambda: monkeypatch.setattr(search, "seconds_per_call", lambda *_, **__: pytest.fail("it timed"))


def test_options_nest_and_are_undone():
    with mc.options(solvers=["Naive"], workspace_limit=0):
        with pytest.raises(KeyError), mc.options(find="measure"):
            assert current_options() == Options(("naive",), "measure", 0)
            raise KeyError
        assert current_options() == Options(("naive",), None, 0)
    assert current_options() == Options()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"solvers": ["fft"]}, "valid are naive"),
        ({"solvers": []}, "empty"),
        ({"find": "fast"}, "heuristic, measure"),
        ({"workspace_limit": -1}, "bytes"),
    ],
)
def test_bad_options(settings, message):
    with pytest.raises(ValueError, match=message), mc.options(**settings):
        pass


def test_naive_comes_last_and_torch_only_by_name(pair):
    assert solvers_used(*pair)[0] not in ("naive", "torch")
    with mc.options(solvers=("naive", "pointwise")):
        assert solvers_used(*pair) == ["naive"]
    with mc.options(solvers=("naive", "torch")):
        assert solvers_used(*pair) == ["torch"]


def test_refusals_give_each_solvers_reason(pair):
    with mc.options(solvers=("pointwise", "depthwise")), pytest.raises(mc.NotApplicableError) as error:
        mc.functional.conv2d(*pair)
    assert "pointwise: needs" in str(error.value)
    assert "depthwise: needs" in str(error.value)


def test_backward_uses_the_options_of_its_forward(pair):
    with mc.options(solvers="naive"):
        y = mc.functional.conv2d(*(tensor.requires_grad_() for tensor in pair))
    with dispatch.watch() as selections:
        y.sum().backward()
    assert [selection.choice.solver.name for selection in selections] == ["naive"] * 2


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("conv2d", {"stride": 2, "padding": 1}),
        ("conv2d", {"padding": "same"}),
        ("conv_transpose2d", {"dilation": 3, "output_padding": 2, "padding": 1}),
    ],
)
def test_torch_solver_in_all_directions(device, name, settings):
    tensors = [
        torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 4, 7, 8), (4, 4, 2, 3), (4,))
    ]
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    with mc.options(solvers="torch"):
        y, expected = getattr(mc.functional, name)(*tensors, **settings), getattr(F, name)(*exact, **settings)
    assert_close(y, expected)
    for result in (y, expected):
        result.square().sum().backward()
    for tensor, twin in zip(tensors, exact, strict=True):
        assert_close(tensor.grad, twin.grad)


def test_solvers_variable(pair, monkeypatch):
    (usual,) = solvers_used(*pair)
    monkeypatch.setenv("MICONV_SOLVERS", f"-{usual}")
    assert solvers_used(*pair)[0] not in (usual, "torch")
    monkeypatch.setenv("MICONV_SOLVERS", "pointwise, NAIVE")
    assert solvers_used(*pair) == ["naive"]
    with mc.options(solvers=[usual]):
        assert solvers_used(*pair) == [usual]


@pytest.mark.parametrize(
    ("name", "valid"),
    [("SOLVERS", "naive"), ("FIND", "measure"), ("LOG", "commands"), ("CPU_ISA", "portable")],
)
def test_unknown_value_of_a_variable_lists_the_valid_ones(monkeypatch, name, valid):
    monkeypatch.setenv(f"MICONV_{name}", "bogus")
    with pytest.raises(ValueError, match=f"MICONV_{name}.*valid.*{valid}"):
        mc.functional.conv1d(torch.ones(1, 1, 1), torch.ones(1, 1, 1))


def test_commands_are_logged_only_on_request(pair, monkeypatch, caplog):
    with caplog.at_level(logging.INFO):
        solvers_used(*pair)
        assert not caplog.messages
        monkeypatch.setenv("MICONV_LOG", "commands")
        solvers_used(*pair)
        mc.functional.conv2d(*pair)
    assert len(caplog.messages) == 1
    assert caplog.messages[0].startswith("miconv conv -n 2 -c 16 -k 16 -H 12 -W 12 -y 3 -x 3")


@pytest.mark.parametrize("find", ["heuristic", "measure"])
def test_workspace_limit(pair, find):
    for limit in (0, 2**14, 2**20):
        with mc.options(workspace_limit=limit, find=find), dispatch.watch() as selections:
            solvers_used(*pair)
            assert selections[0].choice.workspace_bytes(selections[0].problem) <= limit
            assert all(verdict.workspace_bytes <= limit for verdict in mc.explain(selections[0].problem))


def test_explain_covers_every_solver_and_leads_with_the_choice(pair, no_timing):
    no_timing()
    verdicts = mc.explain(mc.Problem.from_tensors(*pair, padding=1))
    assert sorted(verdict.solver for verdict in verdicts) == sorted(mc.solver_names())
    assert [verdicts[0].solver] == solvers_used(*pair, padding=1)
    assert all(verdict.note for verdict in verdicts if not verdict.applies)
    assert len(str(verdicts).splitlines()) == 1 + len(verdicts)


@pytest.mark.parametrize("direction", Direction)
def test_find_ranks_every_solver_and_its_winner_then_runs(pair, direction, no_timing):
    problem = mc.Problem.from_tensors(*pair, direction=direction)
    found = mc.find(problem)
    assert {one.solver for one in found} == {one.solver for one in mc.explain(problem) if one.applies}
    times = [one.seconds for one in found if one.seconds is not None]
    assert times == sorted(times)
    assert times[0] > 0
    no_timing()
    winner = next(one for one in found if one.solver != "naive")
    assert mc.explain(problem)[0][:2] == winner[:2]
    assert "database" in mc.explain(problem)[0].note


def test_measuring_happens_once_and_spares_the_callers_tensors_and_seed(pair, monkeypatch, no_timing):
    before, seed = copy.deepcopy(pair), torch.get_rng_state()
    solvers_used(*pair)
    assert not list(database.records())
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    mc.functional.conv2d(*pair)
    (record,) = database.records()
    assert all(map(torch.equal, (*pair, seed), (*before, torch.get_rng_state())))
    no_timing()
    assert solvers_used(*pair) == [record.solver]


def test_result_under_a_filter_is_not_the_general_answer(pair):
    problem = mc.Problem.from_tensors(*pair)
    with mc.options(solvers="naive"):
        mc.find(problem)
        assert database.lookup(problem, current_options())
    assert not database.lookup(problem, current_options())


def test_deterministic_choice_ignores_timing_and_the_database(pair, no_timing):
    (estimated,) = solvers_used(*pair)
    database.store(
        mc.Problem.from_tensors(*pair), Options(), search.Choice(Naive(), NoConfig()), 1.0, "search"
    )
    assert solvers_used(*pair) == ["naive"]
    no_timing()
    torch.use_deterministic_algorithms(True)
    try:
        with mc.options(find="search"):
            assert solvers_used(*pair) == [estimated]
    finally:
        torch.use_deterministic_algorithms(False)


class Faulty(Solver):
    """Instant, and attractive enough to be timed."""

    name, device_types = "faulty", ("cpu", "cuda")

    def __init__(self, launch):
        self.launch = launch

    def primary_configs(self, problem):
        return [NoConfig()]

    def cost(self, problem, config):
        return 1.0

    def prepare(self, problem, config):
        return self.launch


@pytest.mark.parametrize("fault", ["wrong", "greedy"])
def test_timing_passes_over_a_faulty_candidate(pair, monkeypatch, fault):
    zeros = [torch.zeros_like(F.conv2d(*pair))]
    launch = (lambda inputs: zeros) if fault == "wrong" else lambda inputs: inputs[0].new_empty(2**50)
    monkeypatch.setattr(registry, "SOLVERS", (*registry.SOLVERS, Faulty(launch)))
    monkeypatch.setitem(search.EFFORTS, "measure", search.Effort(1, float("inf"), 1.0))
    with mc.options(find="measure"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert solvers_used(*pair) != ["faulty"]
    assert ["wrong result" in str(warning.message) for warning in caught] == [True] * (fault == "wrong")
    assert len(list(database.records())) == 1


def test_a_candidate_that_is_fast_only_briefly_does_not_win(device, monkeypatch):
    x, weight = (torch.randn(shape, device=device) for shape in ((4, 128, 28, 28), (128, 128, 3, 3)))
    ticks = itertools.count(1)
    monkeypatch.setattr(search, "seconds_per_call", lambda *_, **__: next(ticks))
    monkeypatch.setattr(
        search, "sustained_seconds", lambda *given: given[-1] + (1000 if given[-1] <= 3 else 0.5)
    )
    options = Options(solvers=("igemm", "winograd", "igemm_tiled"))
    trials = search.search(mc.Problem.from_tensors(x, weight), options, x.device)
    assert trials[0].seconds == 4.5
    assert [trial.seconds for trial in trials[-3:]] == [1001, 1002, 1003]


def test_tune_covers_a_training_step_and_changes_nothing(device, no_timing):
    model = nn.Sequential(
        nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(), nn.Conv2d(16, 8, 1)
    )
    model, x = mc.fuse(model.to(device)), torch.randn(2, 8, 9, 9, device=device)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    state, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    mc.tune(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(seed, torch.get_rng_state())
    assert model[0].weight.grad.eq(1).all()
    assert model[4].weight.grad is None
    no_timing()
    mc.tune(model, x)
    with mc.options(find="search"), dispatch.watch() as selections:
        model(x).square().sum().backward()
    assert len(selections) == len(list(database.records())) == 5


def test_tune_keeps_to_its_budget_and_refuses_a_stock_model():
    model, x = nn.Conv2d(8, 8, 3), torch.randn(1, 8, 9, 9)
    with pytest.raises(ValueError, match="convert or fuse"):
        mc.tune(model, x)
    with pytest.warns(UserWarning, match="budget ran out"):
        mc.tune(mc.convert(model), x, budget=1e-9)


def test_ever_new_shapes_hold_steady_memory():
    x, w = torch.randn(1, 1, 4 * dispatch.CACHED_LAUNCHES), torch.randn(1, 1, 3)
    full = 3 + max(dispatch.CACHED_LAUNCHES, checks.CACHED_CALLS)

    def run(lengths):
        with mc.options(solvers="naive"):
            for length in lengths:
                mc.functional.conv1d(x[..., :length], w, stride=full)
        gc.collect()
        return sys.getallocatedblocks()

    cold, warm, later = run(range(3, 4)), run(range(4, full)), run(range(full, 2 * full))
    assert later - warm < (warm - cold) / 10
