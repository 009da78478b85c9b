"""Tunes all of a model's problems at once."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_miconv.native import extension
from torch_miconv.selection import database, dispatch
from torch_miconv.selection.options import options
from torch_miconv.selection.search import EFFORTS, search, units_to_time
from torch_miconv.support import torch_state

_DEAREST_SECONDS = 1.0  # stands in for an unknown cost too


@contextlib.contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    """Puts back the buffers, whether they were edited or replaced, and the random generators."""
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    gpus = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for module, name, buffer, values in saved:
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)


def _run_once(model: nn.Module, example_inputs: tuple[Any, ...]) -> None:
    with torch.set_grad_enabled(model.training and torch.is_grad_enabled()):
        inputs = torch_state.map_tensors(Tensor.clone, example_inputs)  # the model may work in place
        outputs = [tensor for tensor in torch_state.tensors_in(model(*inputs)) if tensor.requires_grad]
        leaves = [
            t for t in (*model.parameters(), *torch_state.tensors_in(example_inputs)) if t.requires_grad
        ]
        if outputs and leaves:  # unlike backward(), this leaves .grad alone
            torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), allow_unused=True)


def tune(model: nn.Module, *example_inputs: Any, budget: float = 60.0) -> None:
    """Search for the fastest kernel for each problem of a converted or fused model, and store the results.

    The model runs once: forward and backward in training mode, and without gradients in eval mode. Its
    parameters, buffers and gradients stay as they are. Call this under the real run's autocast and options.

    Args:
        budget: seconds of timing, shared among the problems by their cost. Compiling is not counted.
    """
    if not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, not {budget}")
    with _left_as_it_was(model), options(find="heuristic"), dispatch.watch() as selections:
        _run_once(model, example_inputs)
    if not selections:
        raise ValueError("the model ran no convolution of torch_miconv's: convert or fuse it first")
    _search_all([one for one in selections if one.problem.geometry.flops], budget)
    dispatch.forget_launches()


def _search_all(selections: list[dispatch.Selection], budget: float) -> None:
    """Problems with no result go first, then those whose search was cut short; each kind dearest first."""
    from tqdm import tqdm

    pending = [one for one in selections if not database.lookup(one.problem, one.options, searched=True)]
    if not pending:
        return
    costs = {one: min(one.choice.cost(one.problem), _DEAREST_SECONDS) for one in pending}
    pending = sorted(costs, key=lambda one: (bool(database.lookup(one.problem, one.options)), -costs[one]))
    effort = EFFORTS["search"]
    extension.build(unit for one in pending for unit in units_to_time(one.problem, one.options, effort))
    deadline = time.perf_counter() + budget
    for one in tqdm(pending, "torch_miconv: tuning", unit="problem"):
        start = time.perf_counter()
        if start >= deadline:
            warnings.warn(f"the budget ran out with {len(costs)} problems left: tune again", stacklevel=3)
            break
        share = (deadline - start) * costs[one] / sum(costs.values())
        if trials := search(one.problem, one.options, one.device, effort._replace(budget_seconds=share)):
            finished = time.perf_counter() - start < share
            database.store(one.problem, one.options, *trials[0], "search" if finished else "measure")
        del costs[one]
