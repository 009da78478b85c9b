"""Tracing a module's forward into a torch.fx graph, and guards that say when the graph stands for it.

The traced code never meets a real object. Tensors are symbolic values; everything else but constants is a
stand-in, which notes each attribute that is read and permits only the calls that known.py lists. So tracing
has no side effects, and code that has some, or depends on what no guard can check, is refused.

A child that is refused stays in the graph as an opaque call, which might change anything. After one, the
forward itself may read little of the model, and its children get guards of their own: see resuming.py.
"""

import builtins
import functools
import inspect
import operator
from collections import OrderedDict
from types import BuiltinFunctionType, CellType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from torch_miconv import modules
from torch_miconv.conv import operators
from torch_miconv.rewrite.capture import known, resuming
from torch_miconv.rewrite.capture.guards import FIXED_PREFIX, Guards, is_constant
from torch_miconv.rewrite.capture.known import Presence
from torch_miconv.rewrite.capture.sandbox import sandboxed, screen
from torch_miconv.rewrite.capture.stand_ins import INTROSPECTION, Source, StandIn, real_object, source_of
from torch_miconv.rewrite.capture.values import Method, NotYet, Recorder, Untraceable, Value
from torch_miconv.rewrite.classes import original_class, unplanned
from torch_miconv.rewrite.conversion import EXCLUDED, is_converted, is_convolution, obstacle
from torch_miconv.support import torch_modules
from torch_miconv.support.torch_modules import CHILDREN, GLOBAL_HOOKS, TABLES, WRAPPERS, calls_itself
from torch_miconv.support.torch_state import check_that

_CONTAINERS = (tuple, list, dict, OrderedDict)
_OURS = (modules.__name__, torch_modules.__name__)


class Trace(NamedTuple):
    guards: Guards
    graph: fx.Graph | None  # None if the forward was refused
    refusal: Untraceable | None
    inlined: list[nn.Module]  # the modules whose code is in the graph
    called: dict[nn.Module, str]  # the modules that it calls, and why


def trace(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    own: bool = False,
    for_dynamo: bool = False,
) -> Trace:
    """Trace the forward of the module's class, or its `own`. Of a tensor argument, nothing is looked at."""
    tracer = Tracer(for_dynamo)
    guards = tracer.guards
    try:
        tracer.run(module, args, kwargs, own)
    except Exception as error:  # the original forward will raise it again, if it is a real one
        return Trace(guards, None, _as_refusal(error), [], {})
    return Trace(guards, tracer.recorder.graph, None, tracer.inlined, tracer.called)


def _as_refusal(error: Exception) -> Untraceable:
    return error if isinstance(error, Untraceable) else Untraceable(f"raises {error!r} when it is traced")


class Tracer:
    def __init__(self, for_dynamo: bool) -> None:
        self.guards = Guards(for_dynamo)
        self.recorder = Recorder()
        self.inlined: list[nn.Module] = []
        self.called: dict[nn.Module, str] = {}
        self._opaque: str | None = None  # the latest opaque call, in words
        self._holds_container = False  # a list or dict from outside, which an opaque call might refill
        self._computed: set[str] = set()  # the properties that gave the result of an operation
        self._tests_later = False  # whether a generator or a closure that tests for None outlived its maker
        self._seen: dict[str, Any] = {}
        self._copies: list[tuple[Any, Any]] = []  # each container that was handed out, and what it held

    @property
    def code_guards(self) -> Guards:
        """Dynamo cannot compare every function by identity, so a compiled graph does not follow patches."""
        return Guards() if self.guards.for_dynamo else self.guards

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], own: bool) -> None:
        self._check_global_hooks()
        args, kwargs = self.read("args", args, argument=True), self.read("kwargs", kwargs, argument=True)
        self._holds_container = not all(map(_is_immutable, (*args, *kwargs.values())))
        self.guards.same_type("self", module)
        # The forward to trace is the one that the fused class stands in front of.
        derived = next((cls for cls in type(module).__mro__ if original_class(cls) is not cls), None)
        result = self._inline(Source(self, "self", module, None if own else derived), args, kwargs)
        if any(_contents(copy) != contents for copy, contents in self._copies):
            raise Untraceable("changes a list or dict that outlives the call")
        if any(_holds(result, copy) for copy, _ in self._copies if type(copy) is not tuple):
            raise Untraceable("returns a list or dict that it did not make")
        if self._tests_later and self.recorder.doubts:
            raise Untraceable("tests for None what the trace does not know")
        self.recorder.modules.append(module)
        self.recorder.graph.output(self.recorder.argument(result))
        resuming.prepare(self.recorder.graph)

    def _check_global_hooks(self) -> None:
        if self.guards.expect(" or ".join(map(self.guards.name, GLOBAL_HOOKS)), any(GLOBAL_HOOKS)):
            raise Untraceable("is watched by a hook for all modules")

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
            quick = "" if guards.for_dynamo else f"type({variable}) is not {guards.name(type(value))} and "
            guards.forbid(f"{quick}not isinstance({variable}, {guards.name(Tensor)})")
            if argument and not guards.expect(
                f"{guards.name(operators.is_ordinary)}({variable})", operators.is_ordinary(value)
            ):
                raise Untraceable("is given a tensor that the fused kernels do not take")
            tensor = self.recorder.placeholder(variable)
            tensor._node.meta.update(tensor=True, stored=None if argument else value)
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

    def _itself(self, source: Source) -> Value:
        """The object, as an input of the graph."""
        return self.recorder.placeholder(self.guards.bind(source.expression))

    def _check_settled(self) -> None:
        """The outermost forward cannot change its path midway, so it reads no setting after opaque code."""
        if self._opaque and len(self.recorder.modules) == 1:
            raise Untraceable(f"reads an attribute or variable after calling {self._opaque}")

    def _read_plain(self, expression: str, value: Any) -> Any:
        is_library_code = expression.startswith(FIXED_PREFIX) and _is_code(value)
        if not (is_library_code or isinstance(value, nn.Module | nn.Parameter)):
            self._check_settled()
        self._holds_container |= not _is_immutable(value)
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
            return self._parametrized(source, name)
        is_method = isinstance(member, FunctionType) and (after or not self._has_own(source, name))
        if is_method or type(member) is property:
            guards = self.code_guards
            for each in (cls, original_class(type(real))):
                guards.same(f"{guards.name(each)}.{name}", getattr(each, name))
            receiver = StandIn(source._replace(after=None))
            if is_method:
                return functools.partial(self._fixed(member), receiver)
            result = self._fixed(member.fget)(receiver)  # type: ignore[union-attr]
            if type(result) is Method or (type(result) is Value and result._node.op != "placeholder"):
                self._computed.add(name)
            return result
        if after:
            raise Untraceable(f"reads super().{name}")
        if not _is_code(real):
            self._check_lookup(source, name, cls)
        expression = f"{owner}.{name}" if name.isidentifier() else f"getattr({owner}, {name!r})"
        if not hasattr(real, name):
            self._check_settled()
            self.guards.forbid(f"hasattr({owner}, {name!r})")
        value = getattr(real, name)
        if isinstance(real, nn.Module):
            if name == CHILDREN:
                return self.read(expression, value)
            for table in TABLES:  # Module.__getattr__ is ten times slower
                if name in vars(real)[table] and not cls and name not in vars(real):
                    expression = f"{owner}.{table}[{name!r}]"
        return self._read_plain(expression, value)

    def _parametrized(self, source: Source, name: str) -> Value:
        """Other parametrizations may have a state, and are left to the module."""
        if torch_modules.is_weight_normed(source.real, name):
            caches = torch_modules.caches_parametrizations
            if not self.guards.expect(f"{self.guards.name(caches)}()", caches()):
                return StandIn(source._replace(after=None)).parametrizations[name]()
        return self.recorder.record(Presence.WHOLE, getattr, self._itself(source), name)

    def _check_lookup(self, source: Source, name: str, defining: type | None) -> None:
        """Refuse an attribute that Python code would compute, outside the sandbox."""
        cls = type(source.real)
        descriptor = type(vars(defining)[name]) if defining else type(None)
        computed = isinstance(getattr(descriptor, "__get__", None), FunctionType) or (
            descriptor is not property and issubclass(descriptor, property)
        )
        if computed and (hasattr(descriptor, "__set__") or not self._has_own(source, name)):
            error = NotYet if descriptor is functools.cached_property else Untraceable
            raise error(f"reads {name}, a {descriptor.__name__}")
        stored = defining or name in getattr(source.real, "__dict__", ())
        for method in ("__getattribute__", *["__getattr__"] * (not stored)):
            lookup = getattr(cls, method, None)
            if isinstance(lookup, FunctionType) and lookup is not nn.Module.__getattr__:
                raise Untraceable(f"reads {name} through {lookup.__qualname__}")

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
        symbolic = [each for each in args if type(each) is Value]
        if not _is_code(function):
            if isinstance(inspect.getattr_static(type(function), "__call__", None), FunctionType):
                return stand_in.__call__(*args, **kwargs)
        elif function in known.AMBIENT and is_constant(args) and not kwargs:
            listed = ", ".join(map(self.guards.name, args))
            return self.read(f"{source.expression}({listed})", function(*args))
        elif function is check_that:
            self.recorder.record(Presence.WHOLE, function, *args, **kwargs)
            return None
        elif known.is_operation(function):
            return self.recorder.record(known.presence_of_result(function), function, *args, **kwargs)
        elif function in known.ARITHMETIC and symbolic:
            return self.recorder.record(symbolic[0]._part(), function, *args, **kwargs)
        elif function in known.ARITHMETIC or function in known.STRUCTURAL:
            return function(*args, **kwargs)
        elif function in INTROSPECTION:
            return INTROSPECTION[function](*args, **kwargs)
        elif isinstance(function, FunctionType):
            self._guard_code(function := unplanned(function))
            return self._run(known.REPLACEMENTS.get(known.qualified_name(function), function), args, kwargs)
        raise Untraceable(f"calls {getattr(function, '__qualname__', type(function).__name__)}")

    def _guard_code(self, function: FunctionType) -> None:
        """Reloading a module, as IPython does it, swaps these within each function."""
        guards = self.code_guards
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            guards.same(f"{guards.name(function)}.{name}", getattr(function, name))

    def _run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        code, library = function.__code__, _is_library(known.qualified_name(function))
        recorder, tests = self.recorder, screen(code)

        def parent(cls: Any = None, instance: Any = None) -> StandIn:
            if cls is None:
                cls, instance = (
                    function.__closure__[code.co_freevars.index("__class__")].cell_contents,
                    args[0],
                )
            return StandIn(source_of(instance)._replace(after=real_object(cls)))

        def builtin(name: str) -> Any:
            guards = self.code_guards
            guards.forbid(f"{name!r} in {guards.name(function.__globals__)}")
            return parent if name == "super" else self._fixed(getattr(builtins, name))

        given = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)) | kwargs
        doubtful = any(recorder.may_be_none(given.get(name)) for name in tests.variables)
        derived, doubts = tests.derived and not library, recorder.doubts
        doubtful |= derived and recorder.may_be_none((args, kwargs))
        result = sandboxed(function, functools.partial(self._read_variable, library), builtin)(
            *args, **kwargs
        )
        if doubtful or (derived and recorder.doubts > doubts) or tests.attributes & self._computed:
            raise Untraceable(f"tests for None what the trace does not know, in {code.co_qualname}")
        self._tests_later |= derived and type(result) in (GeneratorType, FunctionType)
        return result

    def _inline(self, source: Source, args: Any, kwargs: dict[str, Any]) -> Any:
        self.recorder.modules.append(source.real)
        try:
            self.inlined.append(source.real)
            return self.attribute(source, "forward")(*args, **kwargs)
        finally:
            self.recorder.modules.pop()

    def _call_module(self, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, name = source.real, source.expression
        self.guards.same_type(name, module)
        wrapped = any(getattr(module, each) for each in WRAPPERS)
        self.guards.expect(" or ".join(f"{name}.{each}" for each in WRAPPERS), wrapped)
        if wrapped or calls_itself(type(module)):
            reason = "has a hook, or its own way of being called"
        elif self.guards.expect(f"{EXCLUDED!r} in {name}.__dict__", EXCLUDED in vars(module)):
            reason = "is excluded"
        elif is_convolution(module) and not is_converted(module) and not obstacle(module):
            reason = "is not converted"
        else:
            recorder, called = self.recorder, dict(self.called)
            last, inlined, doubts = (
                next(iter(reversed(recorder.graph.nodes))),
                len(self.inlined),
                recorder.doubts,
            )
            held = self._holds_container
            try:
                return self._inline_child(source, args, kwargs)
            except Exception as error:
                reason = str(_as_refusal(error))
            recorder.erase_after(last)
            del self.inlined[inlined:]
            recorder.doubts, self._holds_container, self.called = doubts, held, called
        return self._record_call(source, args, kwargs, reason)

    def _inline_child(self, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        held, recorder = self._holds_container, self.recorder
        result = self._inline(source, args, kwargs)
        plain = type(result) is Value and all(map(_is_immutable, (*args, *kwargs.values())))
        if plain:
            self._holds_container = held
        if not (self._opaque and len(recorder.modules) == 1):
            return result
        if not plain:
            raise Untraceable(f"takes or gives more than tensors, after {self._opaque}")
        call = recorder.argument(((self._itself(source), *args), kwargs))
        result = recorder.record(result._presence, resuming.returned, result)
        result._node.meta["call"] = call
        return result

    def _record_call(
        self, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str
    ) -> Value:
        module, recorder = source.real, self.recorder
        what, given = f"a {type(module).__name__} that {reason}", (*args, *kwargs.values())
        if not all(map(_is_immutable, given)):
            raise Untraceable(f"passes a list or dict to {what}")
        inert, guards = is_inert(module), self.code_guards
        if len(recorder.modules) > 1 and asks_for_rank(module) and not self.guards.for_dynamo:
            raise Untraceable(f"calls {what}")  # so that Dynamo may take the caller
        if inert:
            guards.forbid(f"not {guards.name(is_inert)}({source.expression})")
        elif len(recorder.modules) > 1:
            raise Untraceable(f"calls {what}")
        elif self._holds_container:
            raise Untraceable(f"holds a stored list or dict while calling {what}")
        proven = inert and all(type(each) is Value and each._presence is Presence.WHOLE for each in given)
        presence = known.presence_of_result(type(module).forward) if proven else Presence.DOUBTFUL
        result = recorder.record(presence, operator.call, self._itself(source), *args, **kwargs)
        self.called[module] = reason
        if not inert:
            self._opaque, self._seen = what, {}
            self.guards = Guards(self.guards.for_dynamo, self.guards)
            recorder.record(Presence.WHOLE, resuming.check_again)._node.meta["guards"] = self.guards
            self._check_global_hooks()
        return result


def _defining_class(cls: type, name: str, after: type | None) -> type | None:
    """Where `name` is found. This package's classes are passed over: they stand for their stock bases."""
    order = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    stock = (each for each in order if original_class(each) is each and each.__module__ not in _OURS)
    return next((each for each in stock if name in vars(each)), None)


def _is_code(value: Any) -> bool:
    if isinstance(value, BuiltinFunctionType):  # a bound method is a new object at each read
        return isinstance(value.__self__, ModuleType | None) or value in known.AMBIENT
    return isinstance(value, type | ModuleType | FunctionType)


def _is_library(module_name: str | None) -> bool:
    """Whether code there is known not to change a model's attributes, nor to have its own changed."""
    return str(module_name).startswith(("torch.nn.modules.", "torch_miconv."))


def is_inert(module: nn.Module) -> bool:
    """Whether calling it runs no code but the library's: no hook, however deep, and no user's function."""
    members = vars(module)
    return (
        _is_library(type(module).forward.__module__)
        and _is_library(type(module).__module__)
        and not any(map(members.get, WRAPPERS))
        and all(map(known.is_operation, filter(callable, members.values())))
        and all(map(is_inert, module.children()))
    )


def asks_for_rank(module: nn.Module) -> bool:
    """Whether it holds a norm that only Dynamo can capture."""
    norms = (each for each in module.modules() if isinstance(each, torch_modules.InstanceNormBase))
    return any(EXCLUDED not in vars(each) for each in norms)


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else type(value) not in _CONTAINERS


def _holds(value: Any, container: Any) -> bool:
    if type(value) not in _CONTAINERS:
        return False
    items = value.values() if isinstance(value, dict) else value
    return value is container or any(_holds(item, container) for item in items)


def _contents(container: Any) -> list[int]:
    return [*map(id, container), *map(id, container.values() if isinstance(container, dict) else ())]
