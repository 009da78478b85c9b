"""The symbolic values of a trace. Each operation on one becomes a node of a torch.fx graph.

fx's own Proxy is too lenient: it records `x += y` as `x + y`, and lets a set or a string swallow a value.
"""

import dis
import itertools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from torch import Tensor, fx

from torch_miconv.rewrite.capture.guards import is_constant
from torch_miconv.rewrite.capture.known import Presence, presence_of_attribute, presence_of_result
from torch_miconv.support.torch_state import check_that


class Untraceable(Exception):
    """The code does something that a graph would not repeat faithfully."""


class NotYet(Untraceable):
    """The code may trace once the model is called: it takes a list, or reads a property that is cached."""


class Uncapturable(Untraceable):
    """Dynamo does not take it either."""

    def __init__(self, reason: str, within: Iterable[Any] = (), lasts: bool = True) -> None:
        super().__init__(reason)
        self.within = list(within)  # the modules that were running, but for the outermost
        self.lasts = lasts  # whether a later call is sure to fail too


class Recorder:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.graph.placeholder("self")
        self.modules: list[Any] = []  # whose forwards are running, outermost first
        self.doubts = 0  # how many values may be None

    def record(
        self, presence: Presence, function: Callable[..., Any] | str, /, *args: Any, **kwargs: Any
    ) -> "Value":
        """Record a call of a function, or of the first argument's method of that name."""
        kind = "call_method" if isinstance(function, str) else "call_function"
        node = self.graph.create_node(kind, function, self.argument(args), self.argument(kwargs), name="t")
        node.meta.update(module=self.modules[-1], outermost=len(self.modules) == 1)
        self.doubts += presence is Presence.DOUBTFUL
        return Value(self, node, presence)

    def placeholder(self, expression: str) -> "Value":
        return Value(self, self.graph.create_node("placeholder", expression, name="t"), Presence.WHOLE)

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
            return {self.argument(key): self.argument(item) for key, item in value.items()}
        if kind is OrderedDict:
            return self.record(Presence.ITSELF, OrderedDict, list(value.items()))._node
        if kind is slice:
            return slice(*self.argument((value.start, value.stop, value.step)))
        if is_constant(value):
            return value
        raise Untraceable("passes on an object that is neither a tensor nor a constant")

    def may_be_none(self, value: Any) -> bool:
        """Whether it, or anything in it, may be None at a call and is not None now."""
        kind = type(value)
        if kind is Value:
            return value._presence is Presence.DOUBTFUL
        if kind in (tuple, list, dict, OrderedDict):
            return any(map(self.may_be_none, value if kind in (tuple, list) else value.values()))
        return self.doubts > 0 and not (
            is_constant(value) or issubclass(kind, Opaque)
        )  # a closure or an iterator


def unpack(values: Iterable[Any], count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


class Opaque:
    """Stands for an object, and refuses the questions that Python would answer for the stand-in instead."""

    __slots__ = ()

    def _refuse(self, *args: Any) -> NoReturn:
        raise Untraceable("branches on a tensor's values or shape")

    def _ask(self, *args: Any) -> NoReturn:
        type(self)._refuse(self)

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __repr__ = __format__ = _ask


class Method(Opaque):
    """Perhaps of a tensor. `x.device.type` is none, so nothing but a call is allowed."""

    __slots__ = ("_name", "_owner")

    def __init__(self, owner: "Value", name: str) -> None:
        self._owner, self._name = owner, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> "Value":
        owner = self._owner
        presence = owner._part(presence_of_result(self._name))
        return owner._recorder.record(presence, self._name, owner, *args, **kwargs)

    def _refuse(self, *args: Any) -> NoReturn:
        raise Untraceable(f"branches on a value's {self._name}")


class Value(Opaque):
    __slots__ = ("_node", "_presence", "_recorder")

    def __init__(self, recorder: Recorder, node: fx.Node, presence: Presence) -> None:
        self._recorder, self._node, self._presence = recorder, node, presence

    def _part(self, presence: Presence = Presence.WHOLE) -> Presence:
        """What is proven of something that is taken from this value."""
        return presence if self._presence is Presence.WHOLE else Presence.DOUBTFUL

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        raise Untraceable("asks for the type of a value that the trace does not know")

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "grad")):  # fusing changes these
            raise Untraceable(f"reads a tensor's {name}")
        if callable(getattr(Tensor, name, None)):
            self._recorder.doubts += self._part() is Presence.DOUBTFUL
            return Method(self, name)
        return self._recorder.record(self._part(presence_of_attribute(name)), getattr, self, name)

    def __getitem__(self, key: Any) -> "Value":
        return self._recorder.record(self._part(), operator.getitem, self, key)

    def __iter__(self) -> Iterator["Value"]:
        caller = sys._getframe(1)
        opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[opcode] != "UNPACK_SEQUENCE":
            if self._node.op == "placeholder":
                raise NotYet("takes a list")
            raise Untraceable("loops over a value of unknown length")
        items = self._recorder.record(self._presence, unpack, self, count)
        return iter([items[index] for index in range(count)])

    def __format__(self, spec: str) -> str:  # type: ignore[override]
        """Allowed only for the message of PyTorch's traceable assertion."""
        caller = sys._getframe(1)
        before = [each for each in dis.get_instructions(caller.f_code) if each.offset < caller.f_lasti]
        statement = itertools.takewhile(lambda each: each.opname != "POP_TOP", reversed(before))
        if not any(each.argval == check_that.__name__ for each in statement):
            self._refuse()
        return "?"

    __index__ = __float__ = __len__ = __contains__ = Opaque._ask


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *others: Any) -> Value:
        if reflected and type(others[0]) in (list, dict, OrderedDict):  # `+=` would have changed it in place
            raise Untraceable("extends a list or dict by a value of unknown length")
        operands = (*others, self) if reflected else (self, *others)
        whole = all(
            each._presence is Presence.WHOLE if type(each) is Value else type(each) not in (tuple, list)
            for each in operands
        )
        return self._recorder.record(Presence.WHOLE if whole else Presence.ITSELF, function, *operands)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(Value, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Value, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Value, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "setitem"):
    setattr(Value, f"__{_name}__", _operator(getattr(operator, _name)))
