"""What messages are made of, and what they cost."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterable

from msgspec import Struct, structs


class _Part(Struct, frozen=True, gc=False, omit_defaults=True, repr_omit_defaults=True, tag_field="type"):
    pass


class Text(_Part, frozen=True, tag="text"):
    """Words from a user, a tool or a model.

    Attributes:
        text: The words.
        labels: On a reply, a JSON object of what its API said of the text and wants back, such as OpenAI's `phase`.
            Unlike thinking it outlives a fold, and any provider may see it, so each takes only the keys that it knows.
    """

    text: str
    labels: str = ""


class Media(_Part, frozen=True, tag="media"):
    """An image or a PDF. The log holds its hash, and the store holds `data` once, under that hash.

    Attributes:
        media_type: Such as `image/png` or `application/pdf`.
        data: The file's bytes.
        name: The file's name, if it has one.
        sha256: The hash of `data`. The kernel fills it in.
    """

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
    """A model's request to run a tool.

    Attributes:
        id: Pairs the call with its result.
        name: The tool's name.
        arguments: The JSON text that the model wrote, valid or not.
        labels: As on `Text`. OpenAI's `namespace` is one.
    """

    id: str
    name: str
    arguments: str = "{}"
    labels: str = ""


Content = Text | Media
ReplyPart = Text | Thinking | Opaque | ToolCall


class ToolSpec(Struct, frozen=True, gc=False):
    """A tool as the model sees it. `schema` is the JSON text of its parameters' JSON Schema."""

    name: str
    description: str
    schema: str


class Usage(Struct, frozen=True, gc=False, omit_defaults=True):
    """Tokens as a provider reported them. Two can be added with `+`.

    Attributes:
        input_tokens: The whole prompt, cached or not.
        output_tokens: The whole reply, with its reasoning.
        cached_tokens: The part of the input that was read from a cache.
        cache_write_tokens: The part of the input that was written to a cache.
        reasoning_tokens: The part of the output that was thinking.
        summarizer_input_tokens: What summarizers read. It is no part of `input_tokens`.
        summarizer_output_tokens: What summarizers wrote. It is no part of `output_tokens`.
        cache_write_1h_tokens: The part of `cache_write_tokens` that is kept for an hour, at a higher price.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    summarizer_input_tokens: int = 0
    summarizer_output_tokens: int = 0
    cache_write_1h_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(*map(operator.add, structs.astuple(self), structs.astuple(other)))

    @property
    def total_tokens(self) -> int:
        """All input and output, the summarizers' included."""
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
