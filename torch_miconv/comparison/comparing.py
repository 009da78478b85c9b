"""`compare`, and the order in which it measures."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch import nn

from torch_miconv.comparison import measuring
from torch_miconv.comparison.agreement import Differences, Judge
from torch_miconv.comparison.layers import layer_times
from torch_miconv.comparison.result import TITLES, Comparison, Side
from torch_miconv.comparison.workload import Results, Runner, Workload, seeded, tensors_within
from torch_miconv.conv.checks import autocast_dtype
from torch_miconv.problem.device import Device
from torch_miconv.rewrite.conversion import EXCLUDED
from torch_miconv.rewrite.fusing import fuse
from torch_miconv.selection import dispatch
from torch_miconv.support import torch_state
from torch_miconv.support.torch_modules import uncompiled

_LEARNING_CALLS = 2  # after which ours repeat their launches, as they do while timed
_SHOWN_INPUTS = 4


def compare(
    model: nn.Module | Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    train: bool = False,
    freeze: bool = False,
    compile: bool = False,
) -> Comparison:
    """Time `model(*inputs, **kwargs)` on stock PyTorch and after `fuse`, and check that the results agree.

    Print the result for a table. Copies run, so the model, the inputs and the random generators stay as they
    are. Call this under the real run's autocast and options.

    Args:
        model: a module, or a method of one, such as `vae.decode`.
        train: forward and backward in training mode, instead of inference in eval mode.
        freeze: as for `fuse`.
        compile: also time torch.compile, with its default backend and with "miconv".
    """
    if freeze and train:
        raise ValueError("freeze=True is for inference, and cannot go with train=True")
    workload = workload_of(model, inputs, kwargs, train)
    return measure(workload, functools.partial(fuse, freeze=freeze), compile)[0]


def workload_of(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None, train: bool) -> Workload:
    method = None
    if isinstance(model, MethodType) and isinstance(model.__self__, nn.Module):
        model, method = model.__self__, _name_of(model)
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module or a method of one, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module cannot be rewritten: pass the model that it was made from")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise TypeError("DistributedDataParallel cannot be copied: pass its `module`")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"kwargs must be a dict of the model's keyword arguments, not {type(kwargs).__name__}"
        )
    workload = Workload(uncompiled(model), method, args, dict(kwargs or {}), train)
    if others := {tensor.device.type for tensor in workload.tensors()} - {"cpu", "cuda"}:
        raise ValueError(f"the model and its inputs must be on the CPU or a GPU, not on {min(others)}")
    return workload


def _name_of(method: MethodType) -> str:
    """Its `__name__` will not do, as a decorator may have changed that."""
    owner = method.__self__
    for names in (vars(owner), *map(vars, type(owner).__mro__)):
        for name, value in names.items():
            if (value is method or value is method.__func__) and getattr(owner, name) == method:
                return name
    raise TypeError(f"{method.__name__} is no attribute of the {type(owner).__name__} that it is bound to")


def measure(
    workload: Workload, rewrite: Callable[..., object], compile: bool
) -> tuple[Comparison, dict[str, Results]]:
    """Also gives each side's results. `rewrite` is like `fuse`."""
    from tqdm import tqdm

    if torch_state.profiling():
        raise RuntimeError("compare cannot time a model while PyTorch's profiler is running")
    names = list(TITLES)[: 4 if compile else 2]
    excluded = {name for name, module in workload.model.named_modules() if EXCLUDED in vars(module)}
    layout = "torch_miconv: comparing {n}/{total} [{elapsed}] {desc}"
    with (
        torch.inference_mode(False),
        seeded(workload.gpus()),
        measuring.stock_at_its_best(),
        tqdm(total=len(names) + 4, bar_format=layout, leave=False) as bar,
    ):

        @contextlib.contextmanager
        def step(description: str) -> Iterator[None]:
            bar.set_description_str(description)
            try:
                yield
            except Exception as error:
                error.add_note(f"torch_miconv.compare got this far: {description}.")
                raise
            bar.update()

        runners, waits, results = {}, {}, {}
        for name in names:
            with step(f"first calls of {TITLES[name]}"), contextlib.ExitStack() as stack:
                runner = runners[name] = Runner(workload)
                if name == "stock":
                    stack.enter_context(_never_calling(workload.model))
                elif name == "ours":
                    selections = stack.enter_context(dispatch.watch())
                    rewrite(runner.model, exclude=excluded)
                else:
                    runner.forward = _compiled(runner.forward, ours=name == "backend")
                waits[name], results[name] = _first_calls(runner)
        with step("timing"):
            times = measuring.median_seconds(
                list(runners.values()), lambda done: bar.set_description_str("timing", refresh=done < 10)
            )
        with step("peak memory"):
            peaks = list(map(measuring.peak_bytes, runners.values()))
        with step("timing each layer"):
            runner = runners["stock"]
            runners.clear()
            layers = layer_times(runner, rewrite, excluded)
            del runner
        with step("agreement"):
            judge, sides = Judge(workload, results["stock"], lambda other: _first_calls(other)[1]), {}
            for name, seconds, peak in zip(names, times, peaks, strict=True):
                found = Differences.of(results[name], results["stock"])
                verdict = judge.verdict(found, compiled=name in ("compiled", "backend"))
                gradient = found.gradient if workload.train else None
                sides[name] = Side(seconds, peak, waits[name], found.output, gradient, *verdict)
    solvers = collections.Counter(selection.choice.solver.name for selection in selections)
    return Comparison(describe(workload), layers, dict(solvers.most_common()), **sides), results


def _first_calls(runner: Runner) -> tuple[float, Results]:
    """The time of the very first, and the results of one that runs as later calls do."""
    with seeded(runner.gpus):
        waits = [measuring.seconds_of(runner) for _ in range(_LEARNING_CALLS)]
    return waits[0], runner.results()


def _compiled(function: Callable[..., Any], ours: bool) -> Callable[..., Any]:
    from torch_miconv.rewrite.backend import compile_graph  # which imports Inductor

    return torch.compile(function, backend=compile_graph if ours else "inductor", dynamic=False)


def _never_calling(model: nn.Module) -> contextlib.AbstractContextManager[object]:
    """Stops a copy that reaches the original, before that can change."""
    names = {id(module): name for name, module in model.named_modules()}

    def check(module: nn.Module, inputs: object) -> None:
        if id(module) in names:
            raise ValueError(
                f"a copy of the model calls the original's {names[id(module)] or type(module).__name__!r}, "
                "through a global variable or an object that cannot be copied. Reach it through `self`."
            )

    return nn.modules.module.register_module_forward_pre_hook(check)


def describe(workload: Workload, name: str | None = None) -> str:
    name = name or ".".join(filter(None, (type(workload.model).__name__, workload.method)))
    inputs = tensors_within((workload.args, workload.kwargs))
    shapes = ["x".join(map(str, x.shape)) or "scalar" for x in inputs[:_SHOWN_INPUTS]]
    weights = [weight for weight in workload.model.parameters() if weight.is_floating_point()]
    dtypes = sorted({str(autocast_dtype(tensor)).removeprefix("torch.") for tensor in weights or inputs})
    parts = [
        "forward and backward" if workload.train else "inference",
        " ".join(shapes + ["..."] * (len(inputs) > _SHOWN_INPUTS)),
        " and ".join(dtypes),
        f"on {Device.of(next(iter(workload.gpus()), torch.device('cpu')))}",
    ]
    return f"{name}: {', '.join(filter(None, parts))}"
