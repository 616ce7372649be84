"""Evaluates a function's annotations one at a time, so that a name that only a type checker knows does no harm."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from .context import CallContext

_FOREIGN_CONTEXTS = {("pydantic_ai", "RunContext"), ("agents", "RunContextWrapper")}


def layers(function: Any) -> Iterator[Any]:
    """`function`, and then each callable that it wraps as a partial, a bound method or a decorator."""
    while function is not None:
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        else:
            function = (
                function.__func__
                if inspect.ismethod(function)
                else inspect.getattr_static(function, "__wrapped__", None)
            )


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """The signature, with no annotation evaluated that cannot be."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


class _Undefined(type):
    """Stands in for a name that is not defined at run time, however an annotation goes on to use it."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _context_named(name) or cls

    def __getitem__(cls, _: object) -> Any:
        return cls


class Namespace:
    """The names that one function's annotations can use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        *_, source = layers(function)
        if not hasattr(source, "__qualname__"):  # An object with a `__call__` method.
            *_, source = layers(type(source).__call__)
        module = sys.modules.get(getattr(source, "__module__", None) or "")
        self._source = source
        self._globals: dict[str, Any] = getattr(source, "__globals__", None) or (vars(module) if module else {})

    def evaluate(self, parameter: inspect.Parameter) -> Any:
        """The parameter's type, or `CallContext` for any type that asks for the context.

        Raises:
            TypeError: The model would need a type that is not defined.
        """
        if parameter.annotation is parameter.empty:
            return Any
        holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
        names, missing = self._locals(), list[str]()
        while True:
            try:
                kind = typing.get_type_hints(holder, self._globals, names, include_extras=True)["it"]
                break
            except NameError as error:
                if not error.name or error.name in missing:
                    raise TypeError(str(error)) from None
                missing.append(error.name)
                names[error.name] = _context_named(error.name) or _Undefined(error.name, (), {})
            except Exception as error:
                if not missing:
                    raise TypeError(f"the annotation of {parameter.name} is invalid: {error}") from None
                kind = None
                break
        if _is_context(kind):
            return CallContext
        if missing:
            raise TypeError(f"the type of {parameter.name} uses {missing[0]}, which is not defined at run time")
        return kind

    def _locals(self) -> dict[str, Any]:
        """The names of the functions and classes that the function was defined in, as far as they can still be had."""
        source, names = self._source, dict[str, Any]()
        outer = self._globals.get(source.__qualname__.partition(".")[0]) if "." in source.__qualname__ else None
        if isinstance(outer, type):
            names |= {name: value for name, value in vars(outer).items() if isinstance(value, type)}
        frame = inspect.currentframe() if "." in source.__qualname__ else None
        while frame:
            if frame.f_globals is self._globals and source.__qualname__.startswith(frame.f_code.co_qualname + "."):
                is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
                # A class's method named `list` is not what an annotation means by that word.
                names = {k: v for k, v in frame.f_locals.items() if is_function or isinstance(v, type)} | names
            frame = frame.f_back
        return names | {parameter.__name__: parameter for parameter in getattr(source, "__type_params__", ())}


def _context_named(name: str) -> type | None:
    """A context's class may be imported only for the type checker, and so be known by its name alone."""
    waiting: list[type] = [CallContext]
    while waiting:
        if (kind := waiting.pop()).__name__ == name:
            return kind
        waiting += kind.__subclasses__()
    return None


def _is_context(kind: Any) -> bool:
    origin = typing.get_origin(kind)
    if origin is Annotated:
        return _is_context(kind.__origin__)
    if origin in (typing.Union, types.UnionType):
        return any(map(_is_context, typing.get_args(kind)))
    kind = origin or kind
    if not isinstance(kind, type):
        return hasattr(kind, "__value__") and _is_context(kind.__value__)  # An alias made by `type`.
    if any((base.__module__.partition(".")[0], base.__name__) in _FOREIGN_CONTEXTS for base in kind.__mro__):
        raise TypeError(f"{kind.__name__} is another framework's context. Use Foldline's ToolContext")
    return CallContext in kind.__mro__
