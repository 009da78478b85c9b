"""Before matching: calls that do nothing go, and the nodes that spell one op together become one."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from torch_miconv.chain.frames import FRAMES_FIRST, regrouped
from torch_miconv.chain.op import arguments_of, spellings
from torch_miconv.chain.ops import READERS
from torch_miconv.chain.ops.across import puts_channels_last
from torch_miconv.chain.ops.activation import Activation
from torch_miconv.chain.ops.channel_norm import channel_norm, spelt_rms
from torch_miconv.chain.ops.group_norm import moments_of
from torch_miconv.chain.ops.linear import channel_linear
from torch_miconv.chain.ops.snake import snake
from torch_miconv.chain.ops.upsample import upsample
from torch_miconv.rewrite.capture.resuming import returned
from torch_miconv.rewrite.capture.values import unpack
from torch_miconv.rewrite.graph.effects import between, example_of, may_mutate
from torch_miconv.support.torch_modules import native_pad

DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)

_SUMS, _PRODUCTS = (operator.add, *spellings("add")), (operator.mul, *spellings("mul"))
_QUOTIENTS, _POWERS = (operator.truediv, *spellings("div")), (operator.pow, *spellings("pow"))
_RESHAPES = ("view", *spellings("reshape"))
_FOLDS, _UNFOLDS = (*spellings("reshape"), *spellings("flatten")), (*_RESHAPES, *spellings("unflatten"))
_CASTS = ("to", "type_as", "float", "half", "bfloat16", "double")
_KINDS = (fx.Node, torch.dtype, torch.device)  # a cast with other arguments may copy whatever the input is
_SWAPS = ({1, 2}, {1, -1}, {-2, -1})  # the transposes that put the channels of 1-D data last
_WIDENED = {F.normalize: channel_norm, F.interpolate: upsample}
_INLINED: dict[Any, Any] = {native_pad: F.pad, torch.rms_norm: F.rms_norm}  # Dynamo looks inside these


def simplify(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if isinstance(itself := _itself(node), fx.Node):
            node.replace_all_uses_with(itself)
            graph.erase_node(node)
        node.target = _INLINED.get(node.target, node.target)
    for node in graph.nodes:
        if node.target in _PRODUCTS or node.target in _QUOTIENTS:
            _take_rms(node)
    for node in graph.nodes:
        if node.target in _SUMS:
            _take_snake(node)
        elif node.target in _WIDENED:
            _take_casts(node)
        elif node.target in spellings("permute") and _spread(node.args[1:]) == FRAMES_FIRST:
            _take_frames(node)
        elif node.target is F.instance_norm:
            _part_tracking(node)
        elif (move := _move_of(node)) is not None:
            _take_last_axis(node, *move)


def _idle_input(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    return input if training is False or p == 0 else None


def _pieces_of(split: Any) -> Any:
    """How many a `chunk` or a `split` gives at most, if it says so."""
    given = (*split.args[1:], *(value for name, value in split.kwargs.items() if name != "dim"), None)[0]
    if split.target in spellings("split") and isinstance(given, tuple | list):
        return len(given)
    return given if split.target in spellings("chunk") else None


def _itself(node: fx.Node) -> Any:
    """The input, if the call returns that."""
    if node.target in DROPOUTS:
        return _idle_input(*node.args, **node.kwargs)
    if node.target is unpack:
        return _pieces_of(node.args[0]) == node.args[1] and node.args[0]
    if node.op == "call_method" and node.target in _CASTS:
        before, after = (each.meta.get("example_value") for each in (node.all_input_nodes[0], node))
        plain = all(isinstance(each, _KINDS) for each in (*node.args, *node.kwargs.values()))
        if plain and isinstance(before, Tensor) and isinstance(after, Tensor):
            return (before.dtype, before.device) == (after.dtype, after.device) and node.args[0]
    return node.target is returned and node.args[0]


def _become(node: fx.Node, function: Any, *args: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, {}


def _erase_unused(nodes: list[fx.Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)


# Snake


def _operands(node: Any, targets: tuple[Any, ...]) -> tuple[Any, ...]:
    """Those of a call with one user, or none."""
    is_call = isinstance(node, fx.Node) and node.target in targets and node.op != "placeholder"
    return node.args if is_call and len(node.users) == 1 and not node.kwargs else ()


def _either_way(operands: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    return itertools.permutations(operands if len(operands) == 2 else (), 2)


def _squared(node: Any) -> tuple[Any, ...]:
    """What it is the square of, or nothing."""
    power = _operands(node, _POWERS)
    return power[:1] if power[1:] == (2,) else _operands(node, (*spellings("square"),))


def _reciprocal(value: Any) -> Any:
    """As a tensor's, also of a number that is zero."""
    return math.copysign(math.inf, value) if type(value) in (int, float) and not value else 1 / value


def _take_snake(total: fx.Node) -> None:
    """x + beta · sin(alpha · x)², or with a division."""
    for x, term in _either_way(() if total.kwargs else total.args):
        quotient = _operands(term, _QUOTIENTS)
        for square, beta in [quotient] if len(quotient) == 2 else _either_way(_operands(term, _PRODUCTS)):
            sine = _squared(square)
            angle = _operands(sine[0], (*spellings("sin"),)) if sine else ()
            for same, alpha in _either_way(_operands(angle[0], _PRODUCTS) if angle else ()):
                if (
                    same is x
                    and x not in (alpha, beta)
                    and not any(map(may_mutate, between(angle[0], total)))
                ):
                    if quotient:
                        with total.graph.inserting_before(total):
                            (beta := total.graph.call_function(_reciprocal, (beta,))).meta["pure"] = True
                    _become(total, snake, x, alpha, beta, False)
                    _erase_unused([term, square, *sine, *angle])
                    _take_flattening(total)
                    return


def _size_of(value: Any, x: fx.Node) -> Any:
    """Which of x's sizes a value is known to be: one by its index, or all by a slice."""
    if isinstance(value, fx.Node) and value.args[:1] == (x,):
        is_shape = value.args[1:] == ("shape",) if value.target is getattr else value.target == "size"
        return (
            (value.args[1] if value.target == "size" and value.args[1:] else slice(None))
            if is_shape
            else None
        )
    if (
        isinstance(value, fx.Node)
        and value.target is operator.getitem
        and _size_of(value.args[0], x) == slice(None)
    ):
        return value.args[1]
    return None


def _keeps_shape(node: fx.Node) -> bool:
    before, after = (each.meta.get("example_value") for each in (node.all_input_nodes[0], node))
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return False
    return list(map(str, before.shape)) == list(map(str, after.shape))  # comparing symbols would add a guard


def _take_flattening(node: fx.Node) -> None:
    """A Snake between `x.reshape(N, C, -1)` and the way back."""
    flat: Any = node.args[0]
    back = next(iter(node.users)) if len(node.users) == 1 else node
    if (
        not _operands(flat, _RESHAPES)
        or back.target not in _RESHAPES
        or back.args[0] is not node
        or back.kwargs
    ):
        return
    x, sizes = flat.args[0], _spread(flat.args[1:])
    flattens = [_size_of(size, x) for size in sizes[:2]] == [0, 1] and sizes[2:] == (-1,)
    restores = len(back.args) == 2 and _size_of(back.args[1], x) == slice(None)
    idle = _keeps_shape(flat) and _keeps_shape(back)
    if (idle or (flattens and restores)) and not any(map(may_mutate, between(flat, node))):
        queries: list[Any] = [size for size in (*sizes, *back.args[1:]) if _size_of(size, x) is not None]
        queries += [each for query in queries for each in query.all_input_nodes if each is not x]
        node.args = (x, *node.args[1:3], not idle)
        node.meta["example_value"] = back.meta.get("example_value")
        back.replace_all_uses_with(node)
        _erase_unused([back, flat, *queries])


def _spread(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Sizes or axes that were given one by one, or as one sequence."""
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


# Casts to float32 and back


def _cast_to(node: Any) -> Any:
    """For a call that only changes the dtype: that, as one or as a node, or a node that has it."""
    if getattr(node, "op", None) != "call_method" or node.target not in _CASTS:
        return None
    given = (*node.args[1:], *node.kwargs.values())
    if not given:
        return getattr(torch, node.target, None)
    return given[0] if len(given) == 1 and node.kwargs.keys() <= {"dtype", "other"} else None


def _is_dtype_of(x: fx.Node, kind: Any) -> bool:
    if isinstance(kind, fx.Node):
        return kind is x or (kind.target is getattr and kind.args == (x, "dtype"))
    return isinstance(kind, torch.dtype) and getattr(x.meta.get("example_value"), "dtype", None) is kind


def _take_casts(node: fx.Node) -> None:
    """Our kernels compute in float32 anyway."""
    there: Any = node.args[0] if node.args else None
    if _cast_to(there) is not torch.float32 or len(there.users) != 1 or len(node.users) != 1:
        return
    x, (back,) = there.args[0], node.users
    if back.args[:1] != (node,) or not _is_dtype_of(x, kind := _cast_to(back)):
        return
    found = READERS[node.target](*node.args, **node.kwargs)
    if found and not any(map(may_mutate, between(there, back))):
        _become(node, _WIDENED[node.target], x, found.link[1] | {"widened": True})  # type: ignore[index]
        node.meta["example_value"] = back.meta.get("example_value")
        back.replace_all_uses_with(node)
        _erase_unused([back, there, *[kind] * (isinstance(kind, fx.Node) and kind is not x)])


# RMS norm in arithmetic


def _mean_axis(input: Any, dim: Any = None, keepdim: Any = False, **others: Any) -> Any:
    axes = _spread((dim,))
    return axes[0] if keepdim is True and len(axes) == 1 and not others else None


def _take_rms(node: Any) -> None:
    """x · rsqrt(mean(x²) + eps), or with a division, and perhaps between casts to float32 and back."""
    divides = node.target in _QUOTIENTS
    for x, root in [] if node.kwargs else [node.args[:2]] if divides else _either_way(node.args):
        total = _operands(root, (*spellings("sqrt" if divides else "rsqrt"),))
        for mean, eps in _either_way(_operands(total[0], _SUMS) if total else ()):
            if getattr(mean, "target", None) not in spellings("mean") or type(eps) is not float:
                continue
            if len(mean.users) > 1 or not mean.args or not (squared := _squared(mean.args[0])):
                continue
            wide, last, kind = squared[0], node, None
            widened = _cast_to(wide) is torch.float32 and x in (wide, wide.args[0])
            if widened:
                x, last = wide.args[0], next(iter(node.users), node)
                kind = _cast_to(last) if len(node.users) == 1 and last.args[:1] == (node,) else None
            first, dim = wide if widened else mean.args[0], _mean_axis(*mean.args, **mean.kwargs)
            fits = _is_dtype_of(x, kind) if widened else wide is x
            if fits and dim in (1, -1) and not any(map(may_mutate, between(first, last))):
                values = {"kind": "rms", "eps": eps, "written": "arithmetic", "widened": widened}
                unused: Any = [root, *total, mean, mean.args[0], *[wide, node] * widened]
                _become(last, *(channel_norm, x, values) if dim == 1 else (spelt_rms, x, values, dim))
                _erase_unused(unused + [kind] * (isinstance(kind, fx.Node) and kind is not x))
                return


# Frames as a batch


def _take_frames(move: fx.Node) -> None:
    """With the reshape after it, or else with the one before."""
    if len(move.users) == 1 and (after := next(iter(move.users))).target in _FOLDS and after.args[0] is move:
        first, second = move, after
    elif _operands(move.args[0], _UNFOLDS):
        first, second = move.all_input_nodes[0], move
    else:
        return
    plain = not (first.kwargs or second.kwargs or any(isinstance(each, torch.dtype) for each in first.args))
    if plain and not any(map(may_mutate, between(first, second))):
        steps = tuple((each.target, *each.args[1:]) for each in (first, second))
        _become(second, regrouped, first.args[0], steps)
        _erase_unused([first])


# Ops on the last axis


def _move_of(node: fx.Node) -> tuple[Any, Any] | None:
    """For a call that may put the channels last: its axes as across.py has them, and those of its inverse."""
    if node.op == "placeholder" or node.kwargs or not node.args or node.all_input_nodes != [node.args[0]]:
        return None
    axes = _spread(node.args[1:])
    if node.target in spellings("permute") and len(axes) > 2 and axes == (0, *range(2, len(axes)), 1):
        return axes, (0, len(axes) - 1, *range(1, len(axes) - 1))
    if node.target in spellings("transpose") and set(axes) in _SWAPS:
        return axes, axes
    return (None, (-1, 1)) if node.target in spellings("movedim") and axes == (1, -1) else None


def _name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _undoes(node: fx.Node, move: fx.Node, inverse: tuple[int, ...]) -> bool:
    name = _name_of(move)
    if node.target not in spellings(name) or node.kwargs:
        return False
    return _spread(node.args[1:]) in (inverse, inverse[::-1] if name == "transpose" else inverse)


def _linear(input: Any, weight: Any, bias: Any = None) -> tuple[Any, ...]:
    return input, weight, bias


def _on_channels(node: fx.Node, source: fx.Node, axes: Any) -> tuple[Any, ...] | None:
    """The function and further arguments that do on the channels what a node does on the last axis."""
    if node.target in (F.layer_norm, F.rms_norm):
        input, shape, scale, *shift, eps = arguments_of(node.target, *node.args, **node.kwargs).values()
        values = {
            "kind": "layer" if shift else "rms",
            "scale": scale,
            "eps": eps,
            "axes": axes,
            "written": "module",
        }
        if input is source and isinstance(shape, tuple | list) and len(shape) == 1:
            return channel_norm, values | {"width": shape[0], "shift": shift[0] if shift else None}
    elif node.target is spelt_rms:
        return channel_norm, {**node.args[1], "axes": axes}  # type: ignore[dict-item]
    elif node.target is F.linear and (given := _linear(*node.args, **node.kwargs))[0] is source:
        return channel_linear, *given[1:], axes
    return None


def _channel_vector(node: fx.Node, source: fx.Node) -> fx.Node | None:
    """The other operand of a product or a sum, if it has one axis."""
    others = [each for each in node.all_input_nodes if each is not source]
    is_binary = node.target in (*_PRODUCTS, *_SUMS) and len(others) == 1 and not node.kwargs
    return others[0] if is_binary and getattr(example_of(others[0]), "ndim", 0) == 1 else None


def _take_last_axis(move: fx.Node, axes: Any, inverse: tuple[int, ...]) -> None:
    """Norms, linear layers and pointwise ops between a move and its inverse, which then both go."""
    steps, source = [], move
    rank = len(axes) if axes and len(axes) > 2 else getattr(example_of(move), "ndim", 0)
    while len(source.users) == 1 and not _undoes(node := next(iter(source.users)), move, inverse):
        call = _on_channels(node, source, axes)
        factor = _channel_vector(node, source) if puts_channels_last(axes, rank) else None
        if not (call or factor or (node.target in Activation.readers and node.all_input_nodes == [source])):
            return
        steps.append((source := node, call, factor))
    if len(source.users) != 1 or not any(call for _, call, _ in steps):
        return
    (back,), previous = source.users, move.all_input_nodes[0]
    if any(map(may_mutate, set(between(move, back)).difference(node for node, *_ in steps))):
        return  # such as a change of the gradient mode, which the moves would obey
    move.replace_all_uses_with(previous)
    for node, call, factor in steps:
        if call:
            _become(node, call[0], previous, *call[1:])
        elif factor:
            with node.graph.inserting_before(node):
                node.replace_input_with(
                    factor, node.graph.call_method("reshape", (factor, -1, *[1] * (rank - 2)))
                )
        if (example := node.meta.get("example_value")) is not None:
            node.meta["example_value"] = getattr(example, _name_of(back))(*back.args[1:])
        previous = node
    back.replace_all_uses_with(previous)
    _erase_unused([move, back])


# Instance norms that track their statistics


def _track(x: Tensor, mean: Tensor | None, variance: Tensor | None, momentum: float) -> None:
    if (pixels := x[:1, :1].numel()) > 1:
        moments = moments_of(x).mean(0)
        for buffer, batch in ((mean, moments[0]), (variance, moments[1] * (pixels / (pixels - 1)))):
            if buffer is not None:
                buffer.copy_((1 - momentum) * buffer.to(batch.dtype) + momentum * batch)


def _part_tracking(node: fx.Node) -> None:
    values = arguments_of(F.instance_norm, *node.args, **node.kwargs)
    running = values["running_mean"], values["running_var"]
    if values["use_input_stats"] is True and any(running):
        with node.graph.inserting_before(node):
            node.graph.call_function(_track, (values["input"], *running, values["momentum"]))
        _become(node, F.instance_norm, *(values | {"running_mean": None, "running_var": None}).values())
