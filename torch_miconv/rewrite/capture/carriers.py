"""Tensor subclasses that compute as plain tensors do, and pass metadata from operands to results.

A graph is captured and run on plain tensors. Each result then meets the subclass as that of one operation.
"""

import operator
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import handle_torch_function

from torch_miconv.rewrite.capture.known import CARRIERS
from torch_miconv.rewrite.capture.values import Untraceable
from torch_miconv.support.torch_state import tensors_in


def is_carrier(value: object) -> bool:
    return f"{type(value).__module__}.{type(value).__qualname__}" in CARRIERS


def _plain(value: Any) -> Any:
    return value.as_subclass(Tensor) if is_carrier(value) else value


def unwrapped(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"args": tuple(map(_plain, args)), "kwargs": {name: _plain(kwargs[name]) for name in kwargs}}


def check_unnoticed(carrier: Tensor, codes: Sequence[CodeType]) -> None:
    """Code that asks for the class, or whether there is such an attribute, would get another answer."""
    classes = {cls.__name__ for cls in type(carrier).__mro__ if cls not in Tensor.__mro__}
    attributes = set(dir(carrier)).difference(dir(Tensor))
    for code in codes:
        if classes.intersection(code.co_names) or any(each in code.co_consts for each in attributes):
            raise Untraceable(
                f"may ask whether a tensor is a {type(carrier).__name__}, in {code.co_qualname}"
            )


def origins(graph: fx.Graph, places: list[int]) -> list[int | None]:
    """For each result, which of the inputs at these places it has its metadata from: the first operand's."""
    inputs = graph.find_nodes(op="placeholder")
    found = {inputs[place]: place for place in places}
    for node in graph.nodes:
        source = next((each for each in node.all_input_nodes if each in found), None)
        if source and tensors_in(node.meta.get("example_value")):
            if _picks_samples(node):
                raise Untraceable("picks samples, with their metadata, from a batch")
            found[node] = found[source]
    results: Any = graph.output_node().args[0]
    return list(map(found.get, results))


def _picks_samples(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.args else None
    if node.target is operator.getitem and isinstance(source.meta.get("example_value"), Tensor):
        index = node.args[1]
        return (index[0] if isinstance(index, tuple) and index else index) not in (slice(None), ..., None)
    return node.target in ("unbind", torch.unbind)


def carrying(run: Callable[..., Any], origins: list[int | None], *inputs: Any) -> list[Any]:
    results = zip(run(*map(_plain, inputs)), origins, strict=True)
    return [result if at is None else _as_result_of(inputs[at], result) for result, at in results]


def _as_result_of(carrier: Tensor, result: Tensor) -> Tensor:
    return handle_torch_function(lambda operand: result, (carrier,), carrier)
