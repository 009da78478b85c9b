"""Every registered solver, forced onto every problem that it takes. Select with -k "igemm and cpu_avx512"."""

import dataclasses
import functools
import itertools
import math

import pytest
import torch
from forcing import Trials, all_configs, assert_equal, exact, make_problem, operands, run, sample
from geometries import LARGE
from solver_checks import (
    FIRST,
    LAST,
    MIXED,
    VIEWS,
    EpilogueCase,
    check_epilogue,
    check_integers,
    epilogues,
    one_config,
    parameter_epilogues,
    precisions,
    real_check,
    rich_epilogues,
    solvers_on,
    takes,
)

from torch_miconv.problem import Direction
from torch_miconv.problem.architectures import gpu_named
from torch_miconv.problem.device import Device, supported_cpu_isas
from torch_miconv.problem.edge_shapes import EDGES, conv
from torch_miconv.problem.epilogue import Epilogue, Scalars
from torch_miconv.selection.candidates import cheapest
from torch_miconv.selection.dispatch import PACKED, launch_for
from torch_miconv.selection.options import Options
from torch_miconv.selection.search import EFFORTS, search
from torch_miconv.solvers.registry import units_for


@dataclasses.dataclass(frozen=True)
class Target:
    """A solver in one direction and precision on one device."""

    solver: object
    device: Device
    direction: Direction
    precision: str

    def __str__(self):
        where = "_".join(filter(None, (self.device.type, self.device.isa)))
        return f"{self.solver.name}-{where}-{self.direction}-{self.precision}"

    @property
    def marks(self):
        """Another instruction set costs its compilation, so a quick run takes only some of its kernels."""
        own = self.device.type == "cuda" or self.device == Device.of(torch.device("cpu"))
        sampled = self.solver.name == "igemm" and self.direction is not Direction.BACKWARD_WEIGHTS
        return () if own or (sampled and self.precision == "float32") else pytest.mark.slow

    def problems(self, layouts, shapes=EDGES, **fields):
        """Those that the solver takes. The layouts are used in turn."""
        for geometry, layout in zip(shapes, itertools.cycle(layouts)):
            problem = make_problem(self.direction, geometry, self.precision, self.device, layout, **fields)
            if takes(self.solver, problem):
                yield problem

    def alternating(self):
        """Each shape once: in both layouts by turns, or in the one that the solver takes."""
        either = [*self.problems([FIRST, LAST]), *self.problems([LAST, FIRST])]
        return list({problem.geometry: problem for problem in either}.values())


@functools.cache
def targets(every_isa=False):
    cpu = Device.of(torch.device("cpu"))
    devices = [cpu, Device.of(torch.device("cuda"))] if torch.cuda.is_available() else [cpu]
    pairs = [(solver, device) for device in devices for solver in solvers_on(device)]
    for other in (cpu._replace(isa=isa) for isa in supported_cpu_isas() if every_isa and isa != cpu.isa):
        pairs += [(solver, other) for solver in solvers_on(other) if solver.name != "naive"]
    candidates = (
        Target(solver, device, direction, precision)
        for solver, device in pairs
        for direction in Direction
        for precision in precisions(device)
        # All kernels of an instruction set share its conversions, so one of them tests those of a narrow one.
        if device in devices
        or precision == "float32"
        or (solver.name, direction) == ("igemm", Direction.FORWARD)
    )
    return [target for target in candidates if any(target.problems([LAST])) or any(target.problems([FIRST]))]


@pytest.fixture
def trials():
    return Trials()


@pytest.mark.parametrize(
    ("target", "layout"),
    [
        pytest.param(target, layout, id=f"{target}-{layout[0]}", marks=target.marks)
        for target in targets(every_isa=True)
        for layout in (LAST, FIRST)
        if any(target.problems([layout]))
    ],
)
def test_every_config_is_exact_on_integers(trials, target, layout):
    for problem in target.problems([layout], EDGES + LARGE * (target.device.type == "cuda")):
        check_integers(trials, target.solver, problem, all_configs(target.solver, problem))
    trials.verdict()


@pytest.mark.parametrize("target", [t for t in targets() if t.precision != "float16"], ids=str)
def test_views_mixed_layouts_and_offset_pointers(trials, target):
    layouts = MIXED + [
        tuple(f"{order}:{view}" if viewed else order for viewed in which)
        for view in VIEWS
        for order in ("last", "first")
        for which in ((True, False, False), (False, True, True))
    ]
    problems = [
        *target.problems(layouts),
        *target.problems(layouts[::-1]),
        *target.problems([LAST, FIRST], EDGES[::2], aligned=False),
        *target.alternating()[:1],
    ]
    for turn, problem in enumerate(problems):
        check_integers(trials, target.solver, problem, [one_config(target.solver, problem, turn)])
    trials.verdict()


@pytest.mark.parametrize("target", targets(), ids=str)
def test_real_numbers_are_close_and_repeatable(trials, target):
    solver = target.solver
    for turn, problem in enumerate(target.alternating()):
        config, check = one_config(solver, problem, turn), real_check(problem)
        with trials(solver, problem, config):
            assert_equal(check(solver, config), check(solver, config))
    trials.verdict()


@pytest.mark.parametrize("target", targets(), ids=str)
def test_nan_and_inf_are_kept_and_contained(trials, target):
    solver, weights = target.solver, target.direction is Direction.BACKWARD_WEIGHTS
    for turn, problem in enumerate(target.alternating()):
        value = math.inf if turn % 3 == 0 else math.nan
        if math.isnan(value) and not weights:
            with_relu = dataclasses.replace(problem, epilogue=Epilogue(activation="relu"))
            problem = with_relu if takes(solver, with_relu) else problem
        first, second, _ = sample(problem.direction, problem.geometry, problem.device.type)
        inputs = operands(problem, first, second)
        # The last element of the first sample borders on the next row, channel and sample at once.
        at = (0, *[-1] * (first.dim() - 1)) if turn % 2 else tuple(size // 2 for size in first.shape)
        inputs[0][at] = value
        held = exact(problem.direction, problem.geometry, ~inputs[0].isfinite(), torch.ones_like(second)) > 0
        config = one_config(solver, problem, turn)
        with trials(solver, problem, config):
            # A scale gives the epilogue an affine map, and some kernels another path.
            reached = ~run(solver, problem, config, inputs, Scalars(1.0 + turn // 3 % 2))[0].isfinite()
            assert bool(reached[held].all()), f"lost the {value} at {at}"
            if problem.device.type == "cpu":
                assert not bool(reached[~held].any()), f"spread the {value} at {at} beyond its windows"
            elif not weights:
                reached[at[0]] = False
                assert not bool(reached.any()), f"carried the {value} at {at} to another sample"
    trials.verdict()


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(t, marks=t.marks)
        for t in targets(every_isa=True)
        if t.direction is not Direction.BACKWARD_WEIGHTS
    ],
    ids=str,
)
def test_epilogue(trials, target):
    problems = target.alternating()
    if target.device.type == "cuda":
        problems += target.problems([LAST], LARGE)
    forms = epilogues(problems[0].dtype)
    for turn in range(2 * max(len(problems), len(forms))):
        problem = dataclasses.replace(problems[turn // 2 % len(problems)], epilogue=forms[turn % len(forms)])
        if takes(target.solver, problem):
            config = one_config(target.solver, problem, turn)
            with trials(target.solver, problem, config):
                check_epilogue(target.solver, problem, config)
    trials.verdict()


WITH_EPILOGUE = [t for t in targets(every_isa=True) if t.direction is not Direction.BACKWARD_WEIGHTS]


def with_rich_epilogue(problem, turn):
    forms = rich_epilogues(problem.dtype, problem.shapes[2], problem.channels_last)
    return dataclasses.replace(problem, epilogue=forms[turn % len(forms)])


RICH_FORMS = len(rich_epilogues(torch.float32, (1, 1, 1), False))


@pytest.mark.parametrize(
    "target",
    [pytest.param(t, marks=() if t in targets() else pytest.mark.slow) for t in WITH_EPILOGUE],
    ids=str,
)
def test_rich_epilogue(trials, target):
    """Each form meets both layouts and several samples, where the solver takes them."""
    for layout in (LAST, FIRST):
        problems = [*target.problems([layout]), *target.problems([layout], EDGES[::7], aligned=False)]
        batches = [problem for problem in problems if problem.geometry.n > 1]
        for turn, plain in enumerate([*(batches * RICH_FORMS)[:RICH_FORMS], *problems[::2]]):
            problem = with_rich_epilogue(plain, turn)
            assert takes(target.solver, problem)
            config = one_config(target.solver, problem, turn)
            with trials(target.solver, problem, config):
                check_epilogue(target.solver, problem, config)
    trials.verdict()


@pytest.mark.parametrize("target", [t for t in WITH_EPILOGUE if t in targets()], ids=str)
def test_rich_epilogue_parameters_in_each_kernel(trials, target):
    """On three multiprocessors, a thread block meets several tiles, and refills its table of parameters."""
    on_gpu, seen = target.device.type == "cuda", set()
    few_cores = dataclasses.replace(target, device=target.device._replace(cores=3)) if on_gpu else target
    for plain in [*few_cores.problems([LAST]), *few_cores.problems([FIRST])]:
        forms = parameter_epilogues(plain.dtype)
        problems = [dataclasses.replace(plain, epilogue=form) for form in forms]
        for config in all_configs(target.solver, problems[0]):
            kernels = [config[:2]]
            if hasattr(target.solver, "program"):
                steps = target.solver.program(problems[0], config).steps
                kernels = [(unit.name, name, bool(given.get("partials"))) for unit, name, given in steps]
                crops = (target.solver.name, target.direction) == ("long_stride", Direction.BACKWARD_DATA)
                assert ("finish" in [name for _, name, _ in steps]) == crops
            if (kind := (*kernels, plain.channels_last)) not in seen:
                seen.add(kind)
                for problem in (*problems[:3], problems[3 + len(seen) % 4]):
                    if config in all_configs(target.solver, problem):
                        with trials(target.solver, problem, config):
                            check_epilogue(target.solver, problem, config)
    trials.verdict()


@pytest.mark.parametrize("architecture", ["sm_90", "gfx906"])
def test_rich_epilogue_leaves_no_card_to_naive(architecture):
    card = gpu_named(architecture, 132)
    for turn, geometry in enumerate(EDGES):
        plain = make_problem(list(Direction)[turn % 2], geometry, "bfloat16", card, LAST)
        for problem in (with_rich_epilogue(plain, form) for form in range(turn % 3, RICH_FORMS, 3)):
            choice = cheapest(problem, Options())
            assert (choice.solver.name == "naive") == (cheapest(plain, Options()).solver.name == "naive")
            assert set(choice.units(problem)) <= set(units_for(card))


@pytest.mark.filterwarnings("error:.*wrong result")
def test_rich_epilogue_through_selection(device):
    """Everything at once: timed, and then with a weight that is packed once."""
    where, geometry = torch.empty(0, device=device).device, conv(2, 16, 24, (6, 5), 3, padding=1)
    problem = with_rich_epilogue(
        make_problem(Direction.FORWARD, geometry, "float32", Device.of(where), LAST), -1
    )
    assert search(problem, Options(), where, EFFORTS["measure"])
    first, second, sums = sample(problem.direction, geometry, device)
    case = EpilogueCase(problem.epilogue, sums, problem.dtype, problem.result_strides)
    inputs = (*operands(problem, first, second), *case.inputs)
    setattr(inputs[1], PACKED, {})
    launch = launch_for(problem.direction, geometry, inputs, True, problem.epilogue, Options())
    case.check(launch(inputs, case.scalars))
