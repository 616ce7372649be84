"""JSON Schema and validation for the types of tool arguments and outputs, pydantic's models among them."""

from __future__ import annotations

import functools
import re
from pathlib import Path, PurePath
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")

_FENCED = re.compile(r"```(?:json)?\n(.*)\n```", re.DOTALL)


class Codec(Generic[T]):
    def __init__(self, kind: type[T]) -> None:
        """Raises `TypeError` for a type that JSON cannot express."""
        self.schema = msgspec.json.encode(_schema_of(kind)).decode()
        self._decoder = msgspec.json.Decoder(kind, strict=False, dec_hook=_decode_custom)

    def decode(self, text: str) -> T:
        """Raises `ValueError`, saying what is wrong and where."""
        try:
            return self._decoder.decode(text)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise ValueError(str(error)) from None

    def decode_reply(self, text: str) -> T:
        """As `decode`, but the JSON may stand in a code fence, as models like to put it."""
        start, end = text.find("```"), text.rfind("```")
        fenced = not text.lstrip().startswith(("{", "[", '"')) and _FENCED.fullmatch(text[start : end + 3])
        return self.decode(fenced[1] if fenced else text)

    def instruction(self) -> str:
        return f"Give your final answer as JSON alone, matching this JSON Schema:\n{self.schema}"


@functools.lru_cache(maxsize=256)
def codec_for(kind: Any) -> Codec[Any]:
    return Codec(kind)


def _schema_of(kind: Any) -> dict[str, Any]:
    definitions: dict[str, Any] = {}

    def custom(kind: Any) -> dict[str, Any]:
        if issubclass(kind, PurePath):
            return {"type": "string"}
        if not hasattr(kind, "model_json_schema"):
            raise TypeError(f"{kind.__name__} has no JSON form. Use a struct, a dataclass or a pydantic model.")
        schema: dict[str, Any] = kind.model_json_schema()
        definitions.update(schema.pop("$defs", {}))
        return schema

    schema = msgspec.json.schema(kind, schema_hook=custom)
    definitions |= schema.pop("$defs", {})
    if "$ref" in schema:  # Providers want an object at the top, not a reference to one.
        name = schema["$ref"].rpartition("/")[2]
        schema = definitions[name]
        if f'"#/$defs/{name}"'.encode() not in msgspec.json.encode(definitions):
            del definitions[name]
    schema = {key: value for key, value in schema.items() if key != "title"}
    return {**schema, "$defs": definitions} if definitions else schema


def _decode_custom(kind: Any, value: Any) -> Any:
    return Path(value) if issubclass(kind, PurePath) else kind.model_validate_json(msgspec.json.encode(value))


def to_json(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=_encode_custom).decode()


def _encode_custom(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)
