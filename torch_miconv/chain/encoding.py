"""Plain data with tensors in it, as the arguments of an operator. Stored programs hold this form.

The text is JSON. In it, "$tensor", "$int" and "$float" each stand for the next item of their list.
"""

import json
import numbers
from typing import Any

import torch
from torch import Tensor

SCHEMA = "(str text, Tensor[] tensors, SymInt[] integers, float[] reals) -> Tensor[]"


def encode(data: Any) -> tuple[str, list[Tensor], list[int], list[float]]:
    """Written for Dynamo to trace, which cannot follow `json`. A node of a graph counts as its value."""
    lists: tuple[list[Any], ...] = ([], [], [])
    return _text(data, lists), lists[0], lists[1], lists[2]


def _text(value: Any, lists: tuple[list[Any], ...]) -> str:
    if isinstance(value, dict):
        return "{" + ",".join([f'"{name}":{_text(item, lists)}' for name, item in value.items()]) + "}"
    if isinstance(value, tuple | list):
        return "[" + ",".join([_text(item, lists) for item in value]) + "]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else "true" if value else "false"
    if isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    example = value.meta["val"] if isinstance(value, torch.fx.Node) else value
    kind = (
        0
        if isinstance(example, Tensor)
        else 1
        if isinstance(example, (numbers.Integral, torch.SymInt))
        else 2
    )
    lists[kind].append(value)
    return ('"$tensor"', '"$int"', '"$float"')[kind]


def decode(text: str, tensors: list[Tensor], integers: list[int], reals: list[float]) -> Any:
    """Lists come back as tuples."""
    items: dict[str, Any] = {"$tensor": tensors, "$int": integers, "$float": reals}
    if any(text.count(f'"{mark}"') != len(given) for mark, given in items.items()):
        raise ValueError(
            f"{len(tensors)} tensors, {len(integers)} integers and {len(reals)} reals do not fill {text}"
        )
    return _filled(json.loads(text), {mark: iter(given) for mark, given in items.items()})


def _filled(value: Any, items: dict[str, Any]) -> Any:
    if isinstance(value, dict):
        return {name: _filled(item, items) for name, item in value.items()}
    if isinstance(value, list):
        return tuple(_filled(item, items) for item in value)
    return next(items[value]) if value in items else value
