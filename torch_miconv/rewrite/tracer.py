"""Tracing a module's forward into a torch.fx graph, and guards that say when the graph stands for it.

The traced code never meets a real object. Tensors are symbolic values; everything else but constants is a
stand-in, which notes each attribute that is read and permits only the calls that known.py lists. So tracing
has no side effects, and code that has some, or depends on what no guard can check, is refused.

A child that is refused stays in the graph as an opaque call. That call might change anything, so from then
on the trace may no longer rely on the model's plain attributes.
"""

import functools
import inspect
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from torch_miconv import modules, ops
from torch_miconv.rewrite import known
from torch_miconv.rewrite.classes import original_class
from torch_miconv.rewrite.conversion import EXCLUDED, is_converted, is_convolution, obstacle
from torch_miconv.rewrite.guards import FIXED_PREFIX, Guards, is_constant
from torch_miconv.rewrite.sandbox import sandboxed, screen
from torch_miconv.rewrite.values import Recorder, Untraceable, Value

_CONTAINERS = (tuple, list, dict, OrderedDict)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Trace(NamedTuple):
    guards: Guards
    graph: fx.Graph | None  # None if the forward was refused
    refusal: Untraceable | None
    inlined: list[nn.Module]  # the modules whose code is in the graph
    called: dict[nn.Module, str]  # the modules that it calls, and why
    state: dict[fx.Node, Tensor]  # the model's own tensors that it reads


def trace(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], for_dynamo: bool = False
) -> Trace:
    """Trace `module.forward(*args, **kwargs)`. Of a tensor among the arguments, nothing is looked at."""
    tracer = Tracer(for_dynamo)
    try:
        tracer.run(module, args, kwargs)
    except Exception as error:  # the original forward will raise it again, if it is a real one
        return Trace(tracer.guards, None, _as_refusal(error), [], {}, {})
    return Trace(tracer.guards, tracer.recorder.graph, None, tracer.inlined, tracer.called, tracer.state)


def _as_refusal(error: Exception) -> Untraceable:
    return error if isinstance(error, Untraceable) else Untraceable(f"raises {error!r} when it is traced")


class Source(NamedTuple):
    tracer: "Tracer"
    expression: str  # that gives the object at each call
    real: Any
    after: type | None = None  # for super(): attributes come from the classes that follow this one


def _source(stand_in: "StandIn") -> Source:
    return object.__getattribute__(stand_in, "source")


class StandIn:
    def __init__(self, source: Source) -> None:
        self.source = source

    def __getattribute__(self, name: str) -> Any:
        return _source(self).tracer.attribute(_source(self), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _source(self).tracer.call(_source(self), args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return self.__iter__()  # not a recursion: this asks the tracer for the real object's method

    def __len__(self) -> int:
        return self.__len__()

    def __getitem__(self, key: Any) -> Any:
        return self.__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        return self.__contains__(key)

    def __bool__(self) -> bool:
        cls = type(_source(self).real)
        return self.__bool__() if hasattr(cls, "__bool__") else not hasattr(cls, "__len__") or len(self) > 0

    def _refuse(self, *args: Any) -> NoReturn:
        raise Untraceable(f"compares or prints a {type(_source(self).real).__name__}")

    __eq__ = __ne__ = __hash__ = __str__ = __repr__ = __format__ = _refuse


class Tracer:
    def __init__(self, for_dynamo: bool) -> None:
        self.guards = Guards()
        # Dynamo cannot compare every function by identity, so a compiled graph does not follow patches.
        self.code_guards = Guards() if for_dynamo else self.guards
        self.recorder = Recorder()
        self.inlined: list[nn.Module] = []
        self.called: dict[nn.Module, str] = {}
        self.state: dict[fx.Node, Tensor] = {}
        self._opaque: str | None = None  # the latest opaque call, in words
        self._holds_container = False  # a stored list or dict, which an opaque call might refill
        self._seen: dict[str, Any] = {}
        self._copies: list[tuple[Any, Any]] = []  # each container that was handed out, and what it held

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hooks = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
        if self.guards.expect(" or ".join(map(self.guards.name, hooks)), any(hooks)):
            raise Untraceable("is watched by a hook for all modules")
        args, kwargs = self.read("args", args, argument=True), self.read("kwargs", kwargs, argument=True)
        self.state.clear()
        self.guards.same_type("self", module)
        # The forward to trace is the one that the fused class stands in front of.
        derived = next((cls for cls in type(module).__mro__ if original_class(cls) is not cls), None)
        result = self._inline(Source(self, "self", module, derived), args, kwargs)
        if any(_contents(copy) != contents for copy, contents in self._copies):
            raise Untraceable("changes a list or dict that outlives the call")
        self.recorder.graph.output(self.recorder.argument(result))

    # Reading state

    def read(self, expression: str, value: Any, argument: bool = False) -> Any:
        """What the traced code gets for `value`, which `expression` gives at each call."""
        if expression not in self._seen:
            self._seen[expression] = self._wrap(expression, value, argument)
        return self._seen[expression]

    def _wrap(self, expression: str, value: Any, argument: bool) -> Any:
        guards = self.guards
        if is_constant(value) and not (argument and type(value) is tuple):
            guards.equal(expression, value)
            return value
        if _is_code(value):
            of_model = not expression.startswith(FIXED_PREFIX)
            (guards if of_model else self.code_guards).same(expression, value)
            return self._fixed(value)
        variable = guards.bind(expression)
        if isinstance(value, Tensor):
            guards.forbid(f"not isinstance({variable}, {guards.name(Tensor)})")
            if argument and not guards.expect(
                f"{guards.name(ops.is_ordinary)}({variable})", ops.is_ordinary(value)
            ):
                raise Untraceable("is given a tensor that the fused kernels do not take")
            tensor = self.recorder.placeholder(variable)
            tensor._node.meta["tensor"] = True
            self.state[tensor._node] = value
            return tensor
        guards.same_type(variable, value)
        if type(value) in _CONTAINERS:
            return self._copy(variable, value, argument)
        if argument:
            raise Untraceable(f"is given a {type(value).__name__}")
        return StandIn(Source(self, variable, value))

    def _copy(self, variable: str, container: Any, argument: bool) -> Any:
        cls = type(container)
        if cls in (tuple, list):
            self.guards.forbid(f"len({variable}) != {len(container)}")
            copy = cls(self.read(f"{variable}[{at}]", item, argument) for at, item in enumerate(container))
        else:
            if not all(type(key) in (str, int) for key in container):
                raise Untraceable("reads a dict whose keys are not strings or integers")
            self.guards.forbid(f"tuple({variable}) != {tuple(container)!r}")
            copy = cls(
                (key, self.read(f"{variable}[{key!r}]", container[key], argument)) for key in container
            )
        self._copies.append((copy, _contents(copy)))
        return copy

    def _fixed(self, value: Any) -> StandIn:
        return StandIn(Source(self, self.guards.name(value), value))

    def _read_plain(self, expression: str, value: Any) -> Any:
        if self._opaque and not callable(value) and not isinstance(value, ModuleType | nn.Parameter):
            raise Untraceable(f"reads an attribute or variable after calling {self._opaque}")
        self._holds_container |= type(value) in (list, dict, OrderedDict) and not _are_settings(value)
        return self.read(expression, value)

    def _read_variable(self, settled: bool, holder: Any, key: Any) -> Any:
        value = holder.cell_contents if isinstance(holder, CellType) else holder[key]
        if type(holder) is tuple and is_constant(value):  # a default argument
            return value
        access = ".cell_contents" if isinstance(holder, CellType) else f"[{key!r}]"
        return (self.read if settled else self._read_plain)(self.guards.name(holder) + access, value)

    def attribute(self, source: Source, name: str) -> Any:
        _, owner, real, after = source
        if name == "__class__":
            return self._fixed(type(real))
        cls = None if _is_code(real) else _defining_class(type(real), name, after)
        member = vars(cls)[name] if cls else None
        if isinstance(real, nn.Module) and parametrize.is_parametrized(real, name):
            return self.recorder.record(getattr, self.recorder.placeholder(owner), name)
        if isinstance(member, property | FunctionType) and (after or not self._has_own(source, name)):
            for each in (cls, original_class(type(real))):
                self.code_guards.same(f"{self.code_guards.name(each)}.{name}", getattr(each, name))
            receiver = StandIn(source._replace(after=None))
            if isinstance(member, property):
                return self._fixed(member.fget)(receiver)
            return functools.partial(self._fixed(member), receiver)
        if after:
            raise Untraceable(f"reads super().{name}")
        expression = f"{owner}.{name}" if name.isidentifier() else f"getattr({owner}, {name!r})"
        if not hasattr(real, name):
            self.guards.forbid(f"hasattr({owner}, {name!r})")
        value = getattr(real, name)
        if not isinstance(real, nn.Module):
            return self._read_plain(expression, value)
        for table in ("_modules", "_parameters", "_buffers"):  # Module.__getattr__ is ten times slower
            if name in vars(real)[table]:
                expression = f"{owner}.{table}[{name!r}]"
        settled = name in ("training", "_modules") or _is_layer(real)
        return (self.read if settled else self._read_plain)(expression, value)

    def _has_own(self, source: Source, name: str) -> bool:
        if not hasattr(source.real, "__dict__"):
            return False
        return self.guards.expect(f"{name!r} in {source.expression}.__dict__", name in vars(source.real))

    # Calling

    def call(self, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, stand_in = source.real, StandIn(source)
        if isinstance(function, nn.Module):
            return self._call_module(source, args, kwargs)
        if isinstance(function, MethodType):
            return stand_in.__func__(stand_in.__self__, *args, **kwargs)
        if type(function) is functools.partial:
            return stand_in.func(*stand_in.args, *args, **{**stand_in.keywords, **kwargs})
        if not _is_code(function):
            if isinstance(inspect.getattr_static(type(function), "__call__", None), FunctionType):
                return stand_in.__call__(*args, **kwargs)
        elif function in known.AMBIENT and is_constant(args) and not kwargs:
            listed = ", ".join(map(self.guards.name, args))
            return self.read(f"{source.expression}({listed})", function(*args))
        elif known.is_operation(function) or (function in known.ARITHMETIC and Value in map(type, args)):
            return self.recorder.record(function, *args, **kwargs)
        elif function in known.ARITHMETIC or function in known.STRUCTURAL:
            return function(*args, **kwargs)
        elif function in _INTROSPECTION:
            return _INTROSPECTION[function](*args, **kwargs)
        elif isinstance(function, FunctionType):
            return self._run(known.REPLACEMENTS.get(known.qualified_name(function), function), args, kwargs)
        raise Untraceable(f"calls {getattr(function, '__qualname__', type(function).__name__)}")

    def _run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        code, library = function.__code__, _is_library(known.qualified_name(function))

        def parent(cls: Any = None, instance: Any = None) -> StandIn:
            if cls is None:
                cls, instance = (
                    function.__closure__[code.co_freevars.index("__class__")].cell_contents,
                    args[0],
                )
            return StandIn(_source(instance)._replace(after=_real(cls)))

        read = functools.partial(self._read_variable, library)
        result = sandboxed(function, read, lambda f: parent if f is super else self._fixed(f))(
            *args, **kwargs
        )
        if self._opaque and screen(code).tests_for_none and not library:
            raise Untraceable(f"tests for None after calling {self._opaque}")
        return result

    def _inline(self, source: Source, args: Any, kwargs: dict[str, Any]) -> Any:
        caller, self.recorder.module = self.recorder.module, source.real
        try:
            self.inlined.append(source.real)
            return self.attribute(source, "forward")(*args, **kwargs)
        finally:
            self.recorder.module = caller

    def _call_module(self, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, name, graph = source.real, source.expression, self.recorder.graph
        wrappers = (*_HOOKS, "_compiled_call_impl")
        wrapped = any(getattr(module, each) for each in wrappers)
        self.guards.expect(" or ".join(f"{name}.{each}" for each in wrappers), wrapped)
        if wrapped or type(module).__call__ is not nn.Module.__call__:
            wrapped, reason = True, "has a hook, or its own way of being called"
        elif self.guards.expect(f"{EXCLUDED!r} in {name}.__dict__", EXCLUDED in vars(module)):
            reason = "is excluded"
        elif is_convolution(module) and not is_converted(module) and not obstacle(module):
            reason = "is not converted"
        else:
            last, inlined, opaque = next(iter(reversed(graph.nodes))), len(self.inlined), self._opaque
            try:
                return self._inline(source, args, kwargs)
            except Exception as error:
                reason = str(_as_refusal(error))
            self.recorder.erase_after(last)
            del self.inlined[inlined:]
            self._opaque = opaque
        if not all(map(_is_immutable, (*args, *kwargs.values()))):
            raise Untraceable(f"passes a list or dict to a {type(module).__name__} that {reason}")
        self.called[module] = reason
        harmless = all(_is_library(type(each).__module__) for each in module.modules())
        if wrapped or not harmless or isinstance(module, nn.MultiheadAttention):  # its weights may be None
            self._opaque = f"a {type(module).__name__} that {reason}"
            if self._holds_container:
                raise Untraceable(f"holds a stored list or dict while calling {self._opaque}")
        return self.recorder.record(operator.call, self.recorder.placeholder(name), *args, **kwargs)


def _defining_class(cls: type, name: str, after: type | None) -> type | None:
    """Where `name` is found. This package's classes are passed over: they stand for their stock bases."""
    order = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    stock = (each for each in order if original_class(each) is each and each.__module__ != modules.__name__)
    return next((each for each in stock if name in vars(each)), None)


def _is_code(value: Any) -> bool:
    if isinstance(value, BuiltinFunctionType):  # a bound method is a new object at each read
        return isinstance(value.__self__, ModuleType | None) or value in known.AMBIENT
    return isinstance(value, type | ModuleType | FunctionType)


def _is_library(module_name: str) -> bool:
    """Whether code there is known not to change a model's attributes, nor to have its own changed."""
    return module_name.startswith(("torch.nn.modules.", "torch_miconv."))


def _is_layer(module: nn.Module) -> bool:
    return _is_library(type(module).__module__) or is_convolution(module) or isinstance(module, _BatchNorm)


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else type(value) not in _CONTAINERS


def _are_settings(container: Any) -> bool:
    items = container.values() if isinstance(container, dict) else container
    return bool(items) and all(item is not None and is_constant(item) for item in items)


def _contents(container: Any) -> list[int]:
    return [*map(id, container), *map(id, container.values() if isinstance(container, dict) else ())]


def _real(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_real, value))
    return _source(value).real if type(value) is StandIn else value


def _isinstance(value: Any, classes: Any) -> bool:
    classes = _real(classes) if type(classes) is tuple else (_real(classes),)
    if type(value) is not Value:
        return isinstance(_real(value), classes)
    if not value._node.meta.get("tensor") or any(c is not Tensor and issubclass(c, Tensor) for c in classes):
        raise Untraceable("asks for the type of a value that the trace does not know")
    return issubclass(Tensor, classes)


def _of_object(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def call(value: Any, *args: Any) -> Any:
        if type(value) is not StandIn:
            raise Untraceable(f"calls {builtin.__name__} on a tensor or a local value")
        return builtin(value, *args)

    return call


_INTROSPECTION: dict[Any, Callable[..., Any]] = {
    isinstance: _isinstance,
    getattr: _of_object(getattr),
    hasattr: _of_object(hasattr),
}
