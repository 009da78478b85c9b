"""Runs a recorded function on images of a new size, without the Python that found its launches.

Two recordings at different sizes are compared. They must agree in all but the sizes and strides among the
arguments from which each launch was made, and those must follow from the layouts of that launch's inputs.
At a third size, each launch is then made from its inputs, and takes them only if they lie as it declares.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from torch import Tensor

from torch_miconv.native import extension
from torch_miconv.native.program import Layout, NativeLaunch, Origin, PackedLaunch
from torch_miconv.native.schedule import Recorded, Viewing
from torch_miconv.problem.layout import Sizes, dense_strides
from torch_miconv.support import torch_state

Rule = Callable[[list[Layout]], Any]  # from the layouts of a launch's inputs

# A run that fails part of the way has wasted its launches, so only a few may, and then one in so many.
_FREE_FAILURES, _CALLS_PER_FAILURE = 4, 16

# Larger tensors are left to Python, which knows the limits of the kernels that count in 32 bits.
_MOST_ELEMENTS = 2**27


class Made(NamedTuple):
    """A launch as it was made, with its own weight among the inputs if it has packed that."""

    recorded: Recorded
    layouts: list[Layout]
    origin: Origin | None


class Sketch(NamedTuple):
    """A recording, as far as it may be compared with another."""

    given: list[Layout]
    launches: list[Made]
    results: list[int]
    note: Any


class _UnrelatedError(Exception):
    """Two recordings differ by more than their sizes."""


def layouts_of(tensors: Sequence[Tensor]) -> list[Layout]:
    return [(tensor.shape, tensor.stride()) for tensor in tensors]


def _readings(index: int, first: Sizes) -> list[Rule]:
    """The sizes or strides that an input's layout may account for, where `first` are a batch and channels."""
    return [
        lambda layouts: (*first, *layouts[index][0][2:]),
        lambda layouts: layouts[index][1],
        lambda layouts: dense_strides(layouts[index][0], False),
        lambda layouts: dense_strides(layouts[index][0], True),
    ]


def _rule(old: Any, new: Any, before: list[Layout], now: list[Layout]) -> Rule | None:
    """How a value follows from the inputs' layouts. None if it stays as it is."""
    if old == new:
        return None
    if not (isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new)):
        raise _UnrelatedError
    if all(type(item) is int for item in new):
        rules = (rule for at in range(len(now)) if len(now[at][0]) > 2 for rule in _readings(at, new[:2]))
        if rule := next((rule for rule in rules if (rule(before), rule(now)) == (old, new)), None):
            return rule
        raise _UnrelatedError
    rules_or_none = [_rule(*pair, before, now) for pair in zip(old, new, strict=True)]
    parts, kind = list(zip(new, rules_or_none, strict=True)), getattr(new, "_make", tuple)
    return lambda layouts: kind([rule(layouts) if rule else item for item, rule in parts])


def _takes(launch: Any, layouts: list[Layout]) -> bool:
    """Whether the inputs lie as it declares. It reads none that it calls empty, nor a weight once packed."""
    packs = isinstance(launch, PackedLaunch)
    if not isinstance(native := launch.native if packs else launch, NativeLaunch):
        return False
    return native.inputs == layouts or all(
        0 in sizes
        or (packs and at == 1)
        or (
            sizes == shape
            and all(size == 1 or a == b for size, a, b in zip(sizes, strides, its, strict=True))
        )
        for at, ((sizes, strides), (shape, its)) in enumerate(zip(native.inputs, layouts, strict=True))
    )


def _proportions(layouts: list[Layout], places: list[int]) -> list[Fraction]:
    """Of the images at these places to the first of them."""
    first = layouts[places[0]][0][2:]
    pairs = (pair for at in places[1:] for pair in zip(layouts[at][0][2:], first, strict=False))
    return [Fraction(size, other or 1) for size, other in pairs]


def _finder(old: Made, new: Made) -> Callable[[tuple[Tensor, ...], list[Layout]], Any]:
    """From the inputs of a launch that both recordings have, to the launch for those, or None."""
    launch, origin = new.recorded.launch, new.origin
    if old.layouts == new.layouts and (old.origin == origin if origin else old.recorded.launch == launch):
        return lambda inputs, layouts: launch if layouts == new.layouts else None
    if not (origin and old.origin) or old.origin.function != origin.function:
        raise _UnrelatedError
    function, constants, relates_inputs = origin
    declares = function and not isinstance(launch, Viewing)
    changed = [at for at, layout in enumerate(new.layouts) if layout != old.layouts[at]]
    # Python checked how the images' sizes relate, which a launch that is told each one's does not.
    proportions = len(changed) > 1 and not relates_inputs and _proportions(new.layouts, changed)
    if proportions and proportions != _proportions(old.layouts, changed):
        raise _UnrelatedError
    if declares and not _takes(launch, new.layouts):
        raise _UnrelatedError
    rule = _rule(old.origin.arguments, constants, old.layouts, new.layouts)

    def find(inputs: tuple[Tensor, ...], layouts: list[Layout]) -> Any:
        if proportions and _proportions(layouts, changed) != proportions:
            return None
        found = function(inputs, *(rule(layouts) if rule else constants)) if function else launch
        return found if not declares or _takes(found, layouts) else None

    return find


def _format(layout: Layout) -> tuple[bool, int] | None:
    """Whether a dense tensor, or a slice of one's channels, is channels-last, and how many that has."""
    sizes, strides = layout
    for last, width in ((False, sizes[1:2]), (True, sizes[1:2]), (True, strides[-1:])):
        if dense_strides((*sizes[:1], *width, *sizes[2:]), last) == strides:
            return last, sum(width)
    return None


def _outline(layout: Layout) -> tuple[Any, ...]:
    """What the images of every size have in common. An axis of one may broadcast."""
    return layout[0][:2], [min(size, 2) for size in layout[0][2:]], _format(layout)


class Resizer:
    def __init__(self, old: Sketch, new: Sketch, given: Sequence[Tensor]) -> None:
        """`given` are those of the new recording."""
        if old[2:] != new[2:] or len(old.launches) != len(new.launches):
            raise _UnrelatedError
        if any(math.prod(sizes) > _MOST_ELEMENTS // 2 for each in new.launches for sizes, _ in each.layouts):
            raise _UnrelatedError
        self._outlines = {at: _outline(each) for at, each in enumerate(new.given) if each != old.given[at]}
        if any(its[-1] is None or its != _outline(old.given[at]) for at, its in self._outlines.items()):
            raise _UnrelatedError
        self._alike = torch_state.layout_check(given, self._outlines)
        self._alignments = extension.binding().alignments(given)
        self.results, self.note = new.results, new.note
        last_read = {number: each for each in new.launches for number in each.recorded.inputs}
        self._steps = []
        for before, now in zip(old.launches, new.launches, strict=True):
            if before.recorded[1:] != now.recorded[1:]:
                raise _UnrelatedError
            ended = {n for n in now.recorded.inputs if last_read[n] is now and n not in self.results}
            self._steps.append((_finder(before, now), now.recorded, ended))

    def fits(self, given: Sequence[Tensor]) -> bool:
        return (
            self._alike(*given)
            and all(given[at].numel() <= _MOST_ELEMENTS for at in self._outlines)
            and all(
                _outline((given[at].shape, given[at].stride())) == its for at, its in self._outlines.items()
            )
            and extension.binding().alignments(given) == self._alignments
        )

    def check_for(self, given: Sequence[Tensor]) -> Callable[..., bool]:
        """As `layout_check`, for tensors that fit, and quicker to make."""
        free, alike = list(self._outlines), self._alike
        layouts = layouts_of([given[at] for at in free])
        return lambda *others: alike(*others) and layouts_of([others[at] for at in free]) == layouts

    def run(self, given: Sequence[Tensor]) -> tuple[list[Tensor], list[Recorded]] | None:
        """The results, and the launches that made them. None if one of those cannot be made."""
        tensors, launches = dict(enumerate(given)), []
        for find, recorded, ended in self._steps:
            inputs = tuple([tensors[number] for number in recorded.inputs])
            if (launch := find(inputs, layouts_of(inputs))) is None:
                return None
            if len(outputs := launch(inputs, recorded.scalars)) != len(recorded.outputs):
                return None
            if outputs and outputs[0].numel() > _MOST_ELEMENTS:
                return None
            tensors.update(zip(recorded.outputs, outputs, strict=True))
            launches.append(Recorded(launch, *recorded[1:]))
            del inputs, outputs
            for number in ended:
                del tensors[number]
        return [tensors[number] for number in self.results], launches


class Resizing:
    """What the recordings of one function, under one key, have taught."""

    def __init__(self) -> None:
        self._latest: Sketch | None = None
        self._resizer: Resizer | None = None
        self._credit = _FREE_FAILURES * _CALLS_PER_FAILURE

    def learn(self, sketch: Sketch, given: Sequence[Tensor]) -> None:
        old, self._latest = self._latest, sketch
        self._credit += 1
        if old and len(old.given) == len(sketch.given) and old.given != sketch.given:
            with contextlib.suppress(_UnrelatedError):
                self._resizer = Resizer(old, sketch, given)

    def run(self, given: Sequence[Tensor]) -> tuple[list[Tensor], list[Recorded], Resizer] | None:
        if not (resizer := self._resizer) or self._credit <= 0 or not resizer.fits(given):
            return None
        try:
            outcome = resizer.run(given)
        except RuntimeError:  # the function itself will say what is wrong with these sizes
            outcome = None
        self._credit += 1 if outcome else -_CALLS_PER_FAILURE
        return outcome and (*outcome, resizer)
