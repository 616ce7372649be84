"""What messages are made of, and what they cost."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from msgspec import Struct, structs


class _Part(Struct, frozen=True, gc=False, omit_defaults=True, tag_field="type"):
    pass


class Text(_Part, frozen=True, tag="text"):
    text: str


class Media(_Part, frozen=True, tag="media"):
    """An image or a PDF. The log holds its hash, and the store holds `data` once, under that hash."""

    media_type: str
    data: bytes = b""
    name: str = ""
    sha256: str = ""

    def __repr__(self) -> str:
        return f"Media({self.media_type!r}, <{len(self.data)} bytes>, name={self.name!r})"


class Thinking(_Part, frozen=True, tag="thinking"):
    """A model's reasoning. `data` is the provider's own JSON for it, replayed only to the provider named `origin`."""

    text: str
    origin: str = ""
    data: str = ""


class Opaque(_Part, frozen=True, tag="opaque"):
    """JSON that only the provider named `origin` understands. It leaves the view together with thinking."""

    origin: str
    data: str


class ToolCall(_Part, frozen=True, tag="call"):
    """`arguments` is the JSON text that the model wrote, valid or not."""

    id: str
    name: str
    arguments: str = "{}"


Content = Text | Media
ReplyPart = Text | Thinking | Opaque | ToolCall


class ToolSpec(Struct, frozen=True, gc=False):
    """A tool as the model sees it. `schema` is the JSON text of its parameters' JSON Schema."""

    name: str
    description: str
    schema: str


class Usage(Struct, frozen=True, gc=False, omit_defaults=True):
    """Tokens as a provider reported them.

    `input_tokens` is the whole prompt, cached or not, and `output_tokens` includes reasoning.
    What summarizers used is in the last two fields alone.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    summarizer_input_tokens: int = 0
    summarizer_output_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(*map(int.__add__, structs.astuple(self), structs.astuple(other)))

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens + self.summarizer_input_tokens + self.summarizer_output_tokens


NO_USAGE = Usage()


def clean(text: str) -> str:
    """Join surrogate pairs and replace lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_content(items: Iterable[str | Content]) -> tuple[Content, ...]:
    """Make parts that are fit to log: text is cleaned and media is hashed."""
    parts: list[Content] = []
    for item in items:
        match item:
            case str(text) | Text(text=text):
                parts.append(Text(clean(text)))
            case Media():
                if not item.data:
                    raise ValueError(f"{item!r} is empty.")
                parts.append(Media(item.media_type, item.data, clean(item.name), hashlib.sha256(item.data).hexdigest()))
            case _:
                raise TypeError(f"A message is made of str, Text and Media, not {type(item).__name__}.")
    return tuple(parts)
