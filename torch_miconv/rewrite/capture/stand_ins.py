"""What traced code gets for an object that is neither a tensor nor a constant."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from torch_miconv.rewrite.capture.values import Opaque, Untraceable, Value


class Source(NamedTuple):
    tracer: Any
    expression: str  # that gives the object at each call
    real: Any
    after: type | None = None  # for super(): attributes come from the classes that follow this one


def source_of(stand_in: "StandIn") -> Source:
    return object.__getattribute__(stand_in, "source")


class StandIn(Opaque):
    def __init__(self, source: Source) -> None:
        self.source = source

    def __getattribute__(self, name: str) -> Any:
        return source_of(self).tracer.attribute(source_of(self), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return source_of(self).tracer.call(source_of(self), args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return self.__iter__()  # not a recursion: this asks the tracer for the real object's method

    def __len__(self) -> int:
        return self.__len__()

    def __getitem__(self, key: Any) -> Any:
        return self.__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        return self.__contains__(key)

    def __bool__(self) -> bool:  # type: ignore[override]
        cls = type(source_of(self).real)
        return self.__bool__() if hasattr(cls, "__bool__") else not hasattr(cls, "__len__") or len(self) > 0

    def _refuse(self, *args: Any) -> NoReturn:
        raise Untraceable(f"compares or prints a {type(source_of(self).real).__name__}")


def real_object(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(real_object, value))
    return source_of(value).real if type(value) is StandIn else value


def _isinstance(value: Any, classes: Any) -> bool:
    classes = real_object(classes) if type(classes) is tuple else (real_object(classes),)
    if type(value) is StandIn or not issubclass(type(value), Opaque):
        return isinstance(source_of(value).real if type(value) is StandIn else value, classes)
    is_tensor = type(value) is Value and value._node.meta.get("tensor")
    # An abstract class or a protocol would look at more than the tensor's bases.
    if not is_tensor or any(
        c is not Tensor and (issubclass(c, Tensor) or type(c) is not type) for c in classes
    ):
        raise Untraceable("asks for the type of a value that the trace does not know")
    return issubclass(Tensor, classes)


def _of_object(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def call(value: Any, *args: Any) -> Any:
        if type(value) is not StandIn:
            raise Untraceable(f"calls {builtin.__name__} on a tensor or a local value")
        return builtin(value, *args)

    return call


INTROSPECTION: dict[Any, Callable[..., Any]] = {
    isinstance: _isinstance,
    getattr: _of_object(getattr),
    hasattr: _of_object(hasattr),
}
