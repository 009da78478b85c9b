"""The private parts of Dynamo, which takes a second to import.

A call is captured as `torch.compile` does it ahead of time: nothing runs, and no frame is intercepted. So a
failure has no side effects, and Dynamo's caches, with their limits for each code object, take no part.
"""

import builtins
import contextlib
import gc
import logging
import random
import textwrap
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from traceback import FrameSummary
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import _jit_internal, fx, nn
from torch._dynamo import config, convert_frame, exc, trace_rules, utils
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.symbolic_convert import InstructionTranslator, tls
from torch._dynamo.variables.functions import UserFunctionVariable
from torch._dynamo.variables.lists import RangeIteratorVariable
from torch._ops import HigherOrderOperator
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from torch_miconv.support import torch_fakes, torch_state

lock = convert_frame.compile_lock

_SETTINGS: dict[str, Any] = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # which would miss an assignment to `.data`
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_fsdp_guards": False,
    "rewrite_assert_with_torch_assert": False,  # which would raise another error
    "specialize_float": True,
    "automatic_dynamic_shapes": False,
    "trace_numpy": False,  # which would round, and draw random numbers, as PyTorch does
    "record_runtime_overhead": False,
    "replay_side_effects": True,
}
_FOR_FIXED_SIZES = (
    "assume_static_by_default",
    "fake_tensor_cache_enabled",
)  # with symbols, that cache misses
# A number that is read from a tensor needs no symbol, as the graph runs as it is.
_SHAPE_SETTINGS = {"use_duck_shape": False, "soft_pending_unbacked_not_found_error": True}
# These would log that, and the errors of bad input, which the original forward then raises.
_LOGGERS = list(
    map(logging.getLogger, ("torch.fx.experimental.symbolic_shapes", "torch._subclasses.fake_tensor"))
)
# Plain Python that Dynamo would refuse for the file that it stands in.
_INLINED = dict.fromkeys(
    (
        torch.jit.isinstance,
        _jit_internal._isinstance,
        _jit_internal.get_origin,
        _jit_internal.check_args_exist,
    ),
    UserFunctionVariable,
)


class Captured(NamedTuple):
    holds: Callable[[dict[str, Any]], bool]  # takes the arguments of `run` by name
    run: Callable[..., Any]  # as `_call`


def _call(function: Callable[..., Any], self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(self, *args, **kwargs)


class _Checks(CheckFunctionManager):
    """Keeps whatever it knows by its address, which another object could take otherwise."""

    def __init__(self, kept: list[object], *args: Any) -> None:
        self.kept = kept
        super().__init__(*args)

    def id_ref(self, obj: object, obj_str: str) -> int:
        self.kept.append(obj)
        return id(obj)


def record(
    arguments: tuple[Any, ...],
    dynamic: bool,
    on_call: Callable[[list[int], int, set[str]], None],
    build: Callable[[fx.Graph, Sequence[Any], Sequence[CodeType]], Callable[..., Any]],
) -> Captured:
    """Capture `_call(*arguments)` as one graph, or raise.

    `build` gets the graph, its inputs and the code that it came from, and returns what runs in its place.
    When code asks `torch_state.capturing`, `on_call` hears the ids of the modules that are running, outermost
    first, how often the last ran before, and the names in the code that is looping over a `range`.
    """
    scope: dict[str, Any] = {"__name__": __name__, "__builtins__": vars(builtins)}
    code, kept = _call.__code__.replace(), list[object]()

    def listen() -> None:
        frame = InstructionTranslator.current_tx().output.current_tx
        if calls := [parts for key in frame.nn_module_stack if (parts := key.partition("@"))[0].isdigit()]:
            on_call([int(parts[0]) for parts in calls], int(calls[-1][2] or 0), set(_names_in_loops(frame)))

    with (
        lock,
        warnings.catch_warnings(action="ignore"),
        config.patch(_SETTINGS | dict.fromkeys(_FOR_FIXED_SIZES, not dynamic)),
        shapes_config.patch(_SHAPE_SETTINGS),  # type: ignore[attr-defined]
        utils.get_metrics_context(),
        utils.dynamo_timed("fullgraph_capture"),
        torch_state.capture_heard_by(listen),
        mock.patch.object(torch._C, "_select_conv_backend", torch_fakes.select_unguarded),
        mock.patch.object(utils, "run_node", torch_fakes.remembering(utils.run_node)),
        mock.patch.dict(trace_rules.get_torch_obj_rule_map(), _INLINED),
        contextlib.ExitStack() as undo,
    ):
        undo.callback(random.setstate, random.getstate())
        if gc.isenabled():  # it would take a tenth of the time, and find next to nothing
            gc.disable()
            undo.callback(gc.enable)
        for logger in _LOGGERS:
            logger.addFilter(_is_asked_for)
            undo.callback(logger.removeFilter, _is_asked_for)
        output = convert_frame.fullgraph_capture(FunctionType(code, scope), arguments)
        frame, given = output.graph_capture_output, output.backend_input
        if given is None:
            raise ValueError("it computes no tensor")
        if any(name.startswith("__gen_rand_values") for name in scope):  # which it would round to float32
            raise ValueError("it draws one of Python's random numbers")
        scope[given.backend_id] = build(given.graph_module.graph, given.example_inputs, frame.traced_code)
        checks = _Checks(kept, code, frame.output_graph).guard_manager
    run = FunctionType(frame.bytecode, scope)
    vars(run).update(kept=kept, checks=checks)
    return Captured(checks.root.check, run)


def _names_in_loops(frame: Any) -> Iterator[str]:
    while frame := frame.parent:
        if RangeIteratorVariable in map(type, frame.stack):
            yield from frame.f_code.co_names


def _is_asked_for(record: logging.LogRecord) -> bool:
    return record.levelno < logging.WARNING


def describe(error: Exception) -> tuple[str, Sequence[FrameSummary]]:
    """Why a capture failed, in a line, and the frames of the code that was being captured."""
    what = textwrap.shorten(str(error).strip().partition("\n")[0], 100) or type(error).__name__
    return what, exc.get_real_stack(error) or ()


def modules_in_scope() -> list[nn.Module]:
    """For a backend: those among the variables of the code that Dynamo is compiling."""
    if (translator := getattr(tls, "current_tx", None)) is None:
        return []
    values = [*translator.output.local_scope.values(), *translator.output.global_scope.values()]
    values += [each.__self__ for each in values if type(each) is MethodType]
    return [each for each in values if issubclass(type(each), nn.Module)]


def callers(node: fx.Node) -> Iterator[int]:
    """The ids of the modules that were running, innermost first."""
    addresses = (key.partition("@")[0] for key in reversed(node.meta.get("nn_module_stack", {})))
    return map(int, filter(str.isdigit, addresses))


def needs_compiler(node: fx.Node) -> bool:
    """Whether it stands for a checkpoint, an autograd Function or a collective, which it only resembles."""
    collective = "c10d" in getattr(node.target, "__module__", "") if node.op == "call_function" else False
    return (
        node.op in ("get_attr", "call_module") or isinstance(node.target, HigherOrderOperator) or collective
    )


def switches_mode(node: fx.Node) -> bool:
    """Whether it enters or leaves a region such as `no_grad` or `autocast`."""
    return node.target in (
        torch._C._set_grad_enabled,
        torch.amp.autocast_mode._enter_autocast,
        torch.autograd.grad_mode._enter_inference_mode,
    )


def is_idle(node: fx.Node) -> bool:
    return node.target is torch._C._log_api_usage_once


def formula_of(example: object, symbols: Container[str]) -> str | None:
    """Python for a symbolic int or shape, if it depends on these symbols alone."""
    if isinstance(example, torch.Size):
        items = [str(each) if type(each) is int else formula_of(each, symbols) for each in example]
        return None if None in items else f"torch.Size([{', '.join(map(str, items))}])"
    if isinstance(example, torch.SymInt) and all(
        str(each) in symbols for each in example.node.expr.free_symbols
    ):
        return PythonPrinter().doprint(example.node.expr)
    return None


def evaluated(source: str) -> Any:
    """For source that holds such formulas."""
    return eval(source, dict(SYMPY_INTERP))
