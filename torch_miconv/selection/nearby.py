"""A layer whose input keeps changing size borrows the choice of a nearby size, and that choice's template."""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable
from typing import Any, cast

from torch_miconv.native.program import Launch, Program
from torch_miconv.native.template import ProgramTemplate
from torch_miconv.problem import Problem
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.selection.candidates import Choice
from torch_miconv.selection.choose import stored_choice
from torch_miconv.selection.options import Options, find_mode
from torch_miconv.solvers.base import NativeSolver, Packing
from torch_miconv.solvers.naive import Naive
from torch_miconv.support import torch_state

EXACT_SIZES = 6  # of a layer, that get choices of their own: more than a pyramid of features has
_BANDS_PER_DOUBLING = 2  # of the pixels. Sizes are nearby within one band.
_MOST_LAYERS, _MOST_CHOICES, _MOST_TEMPLATES = 1024, 4, 16
# Split sums take workspace and time by the tiles that are left over, which vary among nearby sizes.
_WORKSPACE_GROWTH = 1.5
_SLICES = tuple(name for name in Epilogue._fields if name.endswith("_strides"))
_slices = operator.attrgetter(*_SLICES)
_fused = operator.attrgetter(*(name for name in Epilogue._fields if name not in _SLICES))

Prepared = Launch | Packing


def prepare(choice: Choice, problem: Problem, frozen: bool) -> Prepared:
    solver, config = choice
    return (frozen and solver.packing(problem, config)) or solver.prepare(problem, config)


def _workspace_bytes(prepared: Prepared) -> int:
    return getattr(prepared.launch if isinstance(prepared, Packing) else prepared, "workspace_bytes", 0)


def _band(problem: Problem) -> Hashable:
    """Kernels treat an axis of one apart."""
    g = problem.geometry
    return int(_BANDS_PER_DOUBLING * math.log2(math.prod(g.input))), *[
        size > 1 for size in g.input + g.output
    ]


def sizes_of(problem: Problem) -> tuple[int, ...]:
    """All that differs among the problems of one layer."""
    g, epilogue = problem.geometry, problem.epilogue
    found = g.input + g.output + problem.first_strides + problem.second_strides
    for strides in _slices(epilogue):
        found += strides or ()
    return found


def with_sizes(problem: Problem, sizes: tuple[Any, ...]) -> Problem:
    """The inverse of `sizes_of`."""
    rest, g = iter(sizes), problem.geometry

    def like(values: tuple[int, ...] | None) -> Any:
        return values and tuple([next(rest) for _ in values])

    return dataclasses.replace(
        problem,
        geometry=g._replace(input=like(g.input), output=like(g.output)),
        first_strides=like(problem.first_strides),
        second_strides=like(problem.second_strides),
        epilogue=problem.epilogue._replace(
            **{name: like(getattr(problem.epilogue, name)) for name in _SLICES}
        ),
    )


def template_for(choice: Choice, problem: Problem) -> ProgramTemplate | None:
    """It holds only for sizes at which the solver keeps the config."""
    solver, config = cast(NativeSolver[Any], choice.solver), choice.config

    def describe(*sizes: Any) -> Program | None:
        traced = with_sizes(problem, sizes)
        return solver.program(traced, config) if solver.keeps_config(traced, config) else None

    return ProgramTemplate.of(describe, sizes_of(problem))


class KnownSizes:
    """Of one layer. Threads may race here, at the cost of some repeated work."""

    def __init__(self) -> None:
        self._seen = 0
        self._choices: dict[Hashable, list[tuple[Choice, float]]] = {}  # with the most workspace for each
        self._templates: dict[Choice, list[ProgramTemplate | None]] = {}

    def lend(self, problem: Problem, choice: Choice, prepared: Prepared) -> None:
        self._seen += 1
        choices = self._choices.setdefault(_band(problem), [])
        if len(choices) < _MOST_CHOICES and not isinstance(choice.solver, Naive):
            choices.append((choice, _WORKSPACE_GROWTH * _workspace_bytes(prepared)))

    def borrow(self, problem: Problem, options: Options, frozen: bool) -> tuple[Choice, Prepared] | None:
        if self._seen < EXACT_SIZES or stored_choice(problem, options):
            return None
        for choice, most_bytes in self._choices.get(_band(problem), ()):
            found = self._carry_over(choice, problem, frozen)
            if found and _workspace_bytes(found[1]) <= most_bytes:
                return found
        return None

    def _carry_over(self, choice: Choice, problem: Problem, frozen: bool) -> tuple[Choice, Prepared] | None:
        """With the same config if the solver keeps it, and otherwise with the solver's default."""
        solver, config = choice
        if isinstance(solver, NativeSolver):
            sizes, templates = sizes_of(problem), self._templates.setdefault(choice, [])
            for template in filter(None, templates):
                if values := template.values(sizes):
                    return choice, template.load(values, solver.label(problem))
            if solver.keeps_config(problem, config):
                prepared = prepare(choice, problem, frozen)
                if all(templates) and len(templates) < _MOST_TEMPLATES and not isinstance(prepared, Packing):
                    templates.append(template_for(choice, problem))
                return choice, prepared
        if solver.refusal(problem):
            return None
        choice = Choice(solver, solver.default_config(problem))
        return choice, prepare(choice, problem, frozen)


@functools.lru_cache(_MOST_LAYERS)
def _known_sizes(*layer: Hashable) -> KnownSizes:
    return KnownSizes()


forget_sizes = _known_sizes.cache_clear


def known_sizes(problem: Problem, options: Options, settings: Hashable) -> KnownSizes | None:
    """None where each problem must get a choice of its own."""
    g, epilogue = problem.geometry, problem.epilogue
    exact = torch_state.deterministic() or options.workspace_limit is not None
    if exact or find_mode(options) != "heuristic" or 0 in g.input or 0 in g.output:
        return None
    layer = problem.direction, g[:4], g.filter, g[7:], problem.dtype, problem.device, problem.tf32
    layouts = (
        problem.first_strides[1] == 1,
        problem.second_strides[1] == 1,
        problem.channels_last,
        problem.aligned,
    )
    fused = _fused(epilogue), *map(bool, _slices(epilogue))
    return _known_sizes(layer, layouts, fused, options, settings)
