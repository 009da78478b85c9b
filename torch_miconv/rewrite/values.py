"""The symbolic values of a trace. Each operation on one becomes a node of a torch.fx graph.

fx's own Proxy is too lenient: it records `x += y` as `x + y`, and lets a set or a string swallow a value.
"""

import dis
import functools
import itertools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from torch import Tensor, fx

from torch_miconv.rewrite.guards import is_constant


class Untraceable(Exception):
    """The code does something that a graph would not repeat faithfully."""


class NeedsArguments(Untraceable):
    """The code treats an argument as a list, so it may trace once it is given one."""


class Recorder:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.graph.placeholder("self")
        self.module: Any = None  # whose forward is running

    def record(self, function: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> "Value":
        """Record a call of a function, or of the first argument's method of that name."""
        kind = "call_method" if isinstance(function, str) else "call_function"
        node = self.graph.create_node(kind, function, self.argument(args), self.argument(kwargs), name="t")
        node.meta["module"] = self.module
        return Value(self, node)

    def placeholder(self, expression: str) -> "Value":
        node = self.graph.create_node("placeholder", expression, name="t")
        return Value(self, node)

    def erase_after(self, last: fx.Node) -> None:
        """Take back the calls that were recorded after `last`. Placeholders may be used again, and stay."""
        for node in list(itertools.takewhile(lambda node: node is not last, reversed(self.graph.nodes))):
            if node.op != "placeholder":
                self.graph.erase_node(node)

    def argument(self, value: Any) -> Any:
        kind = type(value)
        if kind is Value:
            return value._node
        if kind in (tuple, list):
            return kind(map(self.argument, value))
        if kind is dict:
            return {key: self.argument(item) for key, item in value.items()}
        if kind is OrderedDict:
            return self.record(OrderedDict, list(value.items()))._node
        if kind is slice:
            return slice(*self.argument((value.start, value.stop, value.step)))
        if is_constant(value):
            return value
        raise Untraceable("passes on an object that is neither a tensor nor a constant")


def unpack(values: Iterable[Any], count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


class Value:
    __slots__ = ("_node", "_recorder")

    def __init__(self, recorder: Recorder, node: fx.Node) -> None:
        self._recorder, self._node = recorder, node

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "grad")):  # these may be None, and `is None` cannot be intercepted
            raise Untraceable(f"reads a tensor's {name}")
        if callable(getattr(Tensor, name, None)):
            return functools.partial(self._recorder.record, name, self)
        return self._recorder.record(getattr, self, name)

    def __iter__(self) -> Iterator["Value"]:
        caller = sys._getframe(1)
        opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[opcode] != "UNPACK_SEQUENCE":
            error = NeedsArguments if self._node.op == "placeholder" else Untraceable
            raise error("loops over a value of unknown length")
        items = self._recorder.record(unpack, self, count)
        return iter([self._recorder.record(operator.getitem, items, index) for index in range(count)])

    def __format__(self, spec: str) -> str:
        if "_assert" in sys._getframe(1).f_code.co_names:  # for the message of a torch._assert
            return "?"
        self._refuse()

    def _refuse(self, *args: Any) -> NoReturn:
        raise Untraceable("branches on a tensor's values or shape")

    __bool__ = __index__ = __float__ = __hash__ = __len__ = __contains__ = __str__ = __repr__ = _refuse


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *others: Any) -> Value:
        return self._recorder.record(function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(Value, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Value, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Value, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "getitem", "setitem"):
    setattr(Value, f"__{_name}__", _operator(getattr(operator, _name)))
