"""JSON Schema and validation for a tool's arguments and for a typed answer.

msgspec does the work, and hands whole pydantic models to pydantic. A type that needs more of pydantic than that, or
that msgspec cannot express, goes to `pydantic_types` as a whole.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, Generic, TypeVar

import msgspec

from foldline.runtime.log.content import clean

from . import pydantic_types
from .repair import complete_time, fit, read_json

T = TypeVar("T")

Schema = dict[str, Any]

_REFUSALS = ValueError, msgspec.MsgspecError, RecursionError  # At msgspec 0.19, its errors are not yet ValueErrors.
_MOST_REPAIRS = 64  # Each short date or time takes one more validation of the whole value.
_MEMBERS = "enum", "properties"
_FENCED = re.compile(r"```(?:json)?\r?\n(.*)\n```", re.DOTALL | re.IGNORECASE)


class Codec(Generic[T]):
    """A schema to show a model, and the means to read what the model then writes.

    Args:
        schema: The JSON Schema.
        validate: Turns JSON text into a value, or raises `ValueError`.
        repair: Puts a value that was refused into the schema's form, where it can mean only one thing.

    Attributes:
        schema: The JSON Schema, as text.
    """

    def __init__(
        self, schema: Schema, validate: Callable[[str], T], repair: Callable[[Any, Schema], Any] = fit
    ) -> None:
        self.schema = msgspec.json.encode(schema).decode()
        self._schema, self._validate, self._repair = schema, validate, repair

    def decode(self, text: str) -> T:
        """Read a value. Valid JSON of the right form is taken as it is, and only what is refused is repaired.

        Raises:
            ValueError: It is invalid. The message says what is wrong and where.
        """
        try:
            return self._validate(text)
        except _REFUSALS as error:
            problem = str(error)
            if pydantic_types.is_strict_refusal(error):
                raise ValueError(problem) from None
        with suppress(ValueError, RecursionError):
            value = self._repair(read_json(text), self._schema)
            for _ in range(_MOST_REPAIRS):
                try:
                    return self._validate(clean(json.dumps(value, ensure_ascii=False)))
                except _REFUSALS as error:
                    problem = str(error)
                refused, value = value, complete_time(value, problem)
                if value == refused:
                    break
        raise ValueError(problem)

    def decode_reply(self, text: str) -> T:
        """As `decode`, but the JSON may stand in a code fence among other text, as models like to put it."""
        start, end = text.find("```"), text.rfind("```")
        fenced = not text.lstrip().startswith(("{", "[", '"')) and _FENCED.fullmatch(text[start : end + 3])
        return self.decode(fenced[1] if fenced else text)

    def instruction(self) -> str:
        """The words that ask a model for an answer of this type."""
        return f"Give your final answer as JSON alone, matching this JSON Schema:\n{self.schema}"


def codec_for(kind: Any) -> Codec[Any]:
    """The codec for a type.

    Raises:
        TypeError: JSON cannot express the type.
    """
    try:
        hash(kind)
    except TypeError:  # `Annotated` may hold anything.
        return _codec_for.__wrapped__(kind)
    return _codec_for(kind)


@functools.lru_cache(maxsize=256)
def _codec_for(kind: Any) -> Codec[Any]:
    return Codec(*describe([kind], lambda: with_msgspec(kind), lambda: pydantic_types.adapt(kind)))


Described = tuple[Schema, Callable[[str], Any]]


def describe(kinds: list[Any], by_msgspec: Callable[[], Described], by_pydantic: Callable[[], Described]) -> Described:
    """A schema and a validator, from whichever library can honour all that `kinds` declare.

    Raises:
        TypeError: Neither can.
    """
    if pydantic_types.needs_pydantic(kinds):
        schema, validate = by_pydantic()
        return _tidied(schema), validate
    try:
        return by_msgspec()
    except (TypeError, NameError) as refusal:
        try:
            schema, validate = by_pydantic()
        except (TypeError, ImportError):
            raise TypeError(str(refusal)) from None
        return _tidied(schema), validate


def with_msgspec(kind: Any) -> Described:
    """The schema and the validator that msgspec makes. Raises `TypeError` if it cannot."""
    definitions: Schema = {}

    def custom(kind: Any) -> Schema:
        if issubclass(kind, PurePath):
            return {"type": "string"}
        if not hasattr(kind, "model_json_schema"):
            raise TypeError(f"{kind.__name__} has no JSON form. Use a struct, a dataclass or a pydantic model.")
        with pydantic_types.refusing():
            schema: Schema = kind.model_json_schema()
        add_definitions(definitions, schema.pop("$defs", {}))
        return schema

    schema = msgspec.json.schema(kind, schema_hook=custom)
    add_definitions(definitions, schema.pop("$defs", {}), from_other_library=True)
    decoder = msgspec.json.Decoder(kind, strict=False, dec_hook=_decode_custom)
    return _tidied({**schema, "$defs": definitions}), decoder.decode


def add_definitions(definitions: Schema, more: Schema, *, from_other_library: bool = False) -> None:
    """Merge the `$defs` of two schemas. Raises `TypeError` if they use one name for different types.

    msgspec and pydantic word one type differently, so between them only its members are compared.
    """
    for name, new in more.items():
        old: Schema = definitions.get(name) or new
        has_same_members = all(set(map(str, old.get(key, ()))) == set(map(str, new.get(key, ()))) for key in _MEMBERS)
        if old != new and not (from_other_library and has_same_members):
            raise TypeError(f"two different types are both named {name}")
        definitions[name] = new


def _tidied(schema: Schema) -> Schema:
    definitions = schema.pop("$defs", {})
    if "$ref" in schema:  # Providers want an object at the top, not a reference to one.
        name = schema["$ref"].rpartition("/")[2]
        schema = definitions[name]
        if f'"#/$defs/{name}"'.encode() not in msgspec.json.encode(definitions):
            del definitions[name]
    schema = {key: value for key, value in schema.items() if key != "title"}
    return {**schema, "$defs": definitions} if definitions else schema


def _decode_custom(kind: Any, value: Any) -> Any:
    if issubclass(kind, PurePath):
        return Path(value) if issubclass(Path, kind) else kind(value)
    return pydantic_types.validated(kind.model_validate_json, msgspec.json.encode(value))


def to_json(value: object) -> str:
    """JSON for a value that the application passes in. What has no JSON form is given as its `str()`."""
    return msgspec.json.encode(value, enc_hook=_encode_custom).decode()


def _encode_custom(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)
