"""Recognises the types that only pydantic understands, and has pydantic describe and validate them.

pydantic is no dependency of Foldline, and is slow to import, so it is imported only once such a type turns up.
"""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from typing_extensions import is_typeddict

T = TypeVar("T")

_PACKAGES = {"pydantic", "pydantic_core", "annotated_types"}
_HOOKS = (
    "__get_pydantic_core_schema__",
    "__get_pydantic_json_schema__",
    "__pydantic_validator__",
    "__pydantic_config__",
)
_WRONG_SCALAR = {"int_type", "float_type", "bool_type"}
_MOST_ERRORS = 8  # Of a long list that is all wrong, the first few tell the model enough.


def needs_pydantic(kinds: Iterable[Any]) -> bool:
    """Whether `kinds` hold, at any depth, something such as `Field(ge=1)` that msgspec would silently pass over."""
    return any(
        not _is_model(part) and (_package(part) in _PACKAGES or any(hasattr(part, hook) for hook in _HOOKS))
        for part in _parts(kinds)
    )


def _needs_msgspec(kind: Any) -> bool:
    """Whether `kind` holds, at any depth, something that pydantic would refuse or silently pass over."""
    return any(isinstance(part, msgspec.Meta) or _is_struct(part) for part in _parts([kind]))


def is_field(value: object) -> bool:
    """Whether `value` is what `pydantic.Field()` returns."""
    return any(base.__name__ == "FieldInfo" and _package(base) == "pydantic" for base in type(value).__mro__)


def adapt(kind: Any) -> tuple[dict[str, Any], Callable[[str], Any]]:
    """The schema and the validator that pydantic makes.

    Raises:
        TypeError: It cannot make them.
    """
    import pydantic

    if _needs_msgspec(kind):
        raise TypeError("one type cannot hold both msgspec's Struct or Meta and what only pydantic understands")
    with refusing():
        adapter = pydantic.TypeAdapter(kind)
        return adapter.json_schema(), functools.partial(validated, adapter.validate_json)


def can_adapt(kind: Any) -> bool:
    """Whether pydantic understands `kind`. It does not know structs, attrs classes or Python 3.11's `TypedDict`."""
    try:
        adapt(kind)
    except TypeError:
        return False
    return True


def validated(validate: Callable[[Any], T], text: str | bytes) -> T:
    """Call one of pydantic's validators. Its errors come out short, in the form of msgspec's, with no input or link."""
    import pydantic

    try:
        return validate(text)
    except pydantic.ValidationError as error:
        problems = [
            each["msg"] + (f" - at `$.{'.'.join(map(str, each['loc']))}`" if each["loc"] else "")
            for each in error.errors()[:_MOST_ERRORS]
        ]
        # In its usual mode pydantic tries to read such text, and fails in other words.
        is_strict = any(each["type"] in _WRONG_SCALAR and isinstance(each["input"], str) for each in error.errors())
        raise (_StrictRefusal if is_strict else ValueError)("; ".join(problems)) from None


class _StrictRefusal(ValueError):
    pass


def is_strict_refusal(error: BaseException) -> bool:
    """Whether a type such as `StrictInt` refused a value. Its author asked for no conversion, so none is tried."""
    return isinstance(error, _StrictRefusal) or isinstance(error.__cause__, _StrictRefusal)


@contextmanager
def refusing() -> Iterator[None]:
    """Raise pydantic's many refusals of a type as `TypeError`, without its advice on settings that are not ours."""
    try:
        yield
    except Exception as error:
        raise TypeError(str(error).partition("\n")[0].partition(" Set `arbitrary")[0]) from None


def _parts(kinds: Iterable[Any]) -> Iterator[Any]:
    """Every type, annotation and field default within `kinds`. A pydantic model looks after its own."""
    waiting, seen = list(kinds), {}
    while waiting:
        kind = waiting.pop()
        if id(kind) in seen:
            continue
        seen[id(kind)] = kind  # Kept, so that no other object takes its id.
        origin = typing.get_origin(kind)
        if origin is Annotated:
            waiting.append(kind.__origin__)
            yield from kind.__metadata__
        elif origin is not None:
            waiting += [] if origin is Literal else [origin, *typing.get_args(kind)]
        else:
            yield kind
            waiting += _members(kind)


def _members(kind: Any) -> list[Any]:
    if not isinstance(kind, type):  # A NewType, or an alias made by `type`.
        return [getattr(kind, name) for name in ("__supertype__", "__value__") if hasattr(kind, name)]
    members: list[Any] = []
    if dataclasses.is_dataclass(kind):
        members += [field.default for field in dataclasses.fields(kind) if is_field(field.default)]
    marks = ("__dataclass_fields__", "__struct_fields__", "__attrs_attrs__", "_fields")
    if is_typeddict(kind) or any(hasattr(kind, mark) for mark in marks):
        with suppress(NameError):  # Whichever library is given the type will report it.
            members += typing.get_type_hints(kind, include_extras=True).values()
    return members


def _package(part: Any) -> str:
    return (part if isinstance(part, type) else type(part)).__module__.partition(".")[0]


def _is_model(part: Any) -> bool:
    return isinstance(part, type) and hasattr(part, "model_validate_json")


def _is_struct(part: Any) -> bool:
    return isinstance(part, type) and issubclass(part, msgspec.Struct)
