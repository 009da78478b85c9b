"""From tensors to a prepared launch. After a shape's first call this is one cache lookup."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from torch_miconv.native.program import Launch, NativeLaunch
from torch_miconv.problem import ALIGNMENT_BYTES, Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.geometry import Geometry
from torch_miconv.selection import card_records
from torch_miconv.selection.auditioning import is_due
from torch_miconv.selection.candidates import Choice
from torch_miconv.selection.choose import choose
from torch_miconv.selection.command_log import log_command
from torch_miconv.selection.nearby import forget_sizes, known_sizes, prepare
from torch_miconv.selection.options import Options, current_options
from torch_miconv.solvers.base import Packing
from torch_miconv.support import torch_state

CACHED_LAUNCHES = 4096
# A weight that never changes may have a dict of this name, for all that is made of it.
PACKED = "_miconv_packed"
_CPU = torch.device("cpu")  # a key finds the same object sooner than an equal one


class Selection(NamedTuple):
    problem: Problem
    options: Options
    device: torch.device
    choice: Choice


_watchers: dict[object, list[Selection]] = {}
_epoch = object()


def launch_for(
    direction: Direction,
    geometry: Geometry,
    inputs: tuple[torch.Tensor, ...],
    channels_last: bool,
    epilogue: Epilogue,
    options: Options,
) -> Launch:
    """The launch that takes `inputs`: the two operands, then the epilogue's tensors.

    The caller has checked their shapes, dtypes and devices; kernels trust them.
    """
    first, second = inputs[:2]
    dense_residual = epilogue.add and not epilogue.residual_strides  # the finishing pass needs no alignment
    addresses = first.data_ptr() | second.data_ptr() | (inputs[-1].data_ptr() if dense_residual else 0)
    packed: Any = getattr(second, PACKED, None)
    dtype, on_gpu = first.dtype, first.is_cuda
    aligned = addresses % ALIGNMENT_BYTES == 0
    tf32 = on_gpu and dtype is torch.float32 and torch_state.tf32_allowed()
    threads = 0 if on_gpu else torch.get_num_threads()
    prepared = _prepare(
        (direction, geometry, dtype),
        first.device if on_gpu or not first.is_cpu else _CPU,
        (first.stride(), second.stride(), channels_last, aligned, tf32, epilogue),
        options,
        (threads, torch_state.cudnn_benchmark(), torch_state.deterministic(), _epoch),
        packed is not None,
    )
    return prepared.bind(second, packed) if isinstance(prepared, Packing) else prepared


@functools.lru_cache(CACHED_LAUNCHES)
def _prepare(
    head: tuple[Any, ...],
    device: torch.device,
    tail: tuple[Any, ...],
    options: Options,
    settings: object,
    frozen: bool,
) -> Launch | Packing:
    """From the fields of a Problem. `settings` is only part of the key: whoever needs them reads them."""
    problem = Problem(*head, Device.of(device), *tail)  # type: ignore[call-arg]
    log_command(problem)
    sizes = known_sizes(problem, options, (settings, frozen))
    if not (found := sizes and sizes.borrow(problem, options, frozen)):
        choice = _choose(problem, options, device)
        found = choice, prepare(choice, problem, frozen)
        if sizes:
            sizes.lend(problem, *found)
    selection = Selection(problem, options, device, found[0])
    for selections in list(_watchers.values()):
        selections.append(selection)
    if isinstance(found[1], Packing):
        return found[1]._replace(launch=found[1].launch._replace(subject=selection))
    return found[1]._replace(subject=selection) if isinstance(found[1], NativeLaunch) else found[1]


def _choose(problem: Problem, options: Options, device: torch.device) -> Choice:
    """No launch outlives its solver's failure, or the capture of a CUDA graph that put off its audition."""
    faults = card_records.faults(problem.device)
    choice = choose(problem, options, device)
    if is_due(choice.solver, problem, timed=False) or card_records.faults(problem.device) != faults:
        forget_launches()
    return choice


def forget_launches() -> None:
    global _epoch
    _prepare.cache_clear()
    forget_sizes()
    _epoch = object()


def ambient() -> Hashable:
    """For a caller that keeps a launch: it stands for as long as this stays equal and the tensors alike."""
    settings = (torch_state.tf32_switched_on(), torch_state.cudnn_benchmark(), torch_state.deterministic())
    return _epoch, current_options(), torch.get_num_threads(), settings


@contextlib.contextmanager
def watch() -> Iterator[list[Selection]]:
    """Collects the distinct problems that run in a block, on any thread."""
    token = object()
    _watchers[token] = []
    forget_launches()
    try:
        yield _watchers[token]
    finally:
        del _watchers[token]
