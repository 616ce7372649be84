"""What the conversions from and to other formats share: plain JSON, data URLs, errors, and the order of a request."""

from __future__ import annotations

import base64
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from .content import Content, Media, Text, as_content, clean
from .events import AssistantMessage, Event, Message, ToolResult

Json = dict[str, Any]

_TOO_MANY_TOKENS = 2**40  # Far more than any request has, and small enough that sums of such counts fit 64 bits.
# Where programs put what a message says, in lower case.
_TEXT_KEYS = frozenset(
    {"content", "contents", "text", "message", "msg", "parts", "blocks", "body", "value"}
    | {"prompt", "response", "answer", "output", "result", "summary", "transcript"}
)
# Two words, or a script that puts no space between its words. Ids, times and the names of models have neither.
_PROSE = re.compile(r"[^\W\d_][,.:;!?]?\s+[^\W\d_]|[\u0e00-\u0e7f\u3040-\u9fff]")


def plain(value: Any) -> Any:
    """A copy of `value` in JSON's own types, fit to store. The objects of OpenAI's and Anthropic's SDKs are taken."""
    match value:
        case str():
            return clean(value)
        case Mapping():
            return {clean(str(key)): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case object(model_dump=dump):
            return plain(dump(mode="json", by_alias=True, exclude_unset=True))
    return msgspec.to_builtins(value)


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def as_id(value: Any) -> str:
    """A call's id as text. Some servers number their calls, and some give none."""
    return "" if value is None else as_text(value)


def blocks_of(content: Any) -> list[Any]:
    """A message's content as a list, whether it is one, or a lone string or block, or null."""
    if content is None or isinstance(content, list):
        return content or []
    if isinstance(content, str | dict):
        return [content]
    raise ValueError('"content" must be text or a list')


def holds_text(key: str, value: Any) -> bool:
    """Whether `value`, found under `key`, has something that was said in it, and not only ids, times and figures."""
    if isinstance(value, str):
        return bool(value.strip()) if key.lower() in _TEXT_KEYS else bool(_PROSE.search(value))
    if isinstance(value, dict):
        return any(holds_text(*item) for item in value.items())
    return isinstance(value, list) and any(holds_text(key, item) for item in value)


def refuse_misplaced_text(message: Json, known: Collection[str], key: str = "content") -> None:
    """Raise `ValueError` if `message` would be read as blank, because its text is under some other key than `key`."""
    if message.get(key):
        return
    is_blank_on_purpose = message.get(key) is not None or message.get("tool_calls")
    for other in sorted(message.keys() - known):
        if (other.lower() in _TEXT_KEYS or not is_blank_on_purpose) and holds_text(other, message[other]):
            raise ValueError(f'its text is under "{other}", and belongs under "{key}"')
    if key not in message and message.get("role") in ("user", "system", "developer"):
        raise ValueError(f'"{key}" is missing')


@contextmanager
def naming(item: str, kind: str) -> Iterator[None]:
    """Turn whatever malformed input raises into a `ValueError` that names `item`, which should have been `kind`."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{item} has no {error}.") from None
    except (TypeError, ValueError, msgspec.MsgspecError, AttributeError, RecursionError) as error:
        raise ValueError(f"{item} is not {kind}: {error}") from None


def from_base64(media_type: str, data: str, name: str = "") -> Content:
    """Media that is fit to log. Raises `ValueError` if `data` is damaged or empty."""
    return as_content([Media(media_type, base64.b64decode("".join(data.split()), validate=True), name)])[0]


def from_url(url: str, kind: str, name: str = "") -> Content:
    """The media in a data URL. Any other URL is not fetched, and becomes a text that says which `kind` it leads to."""
    return from_data_url(url, name) if url.startswith("data:") else Text(f"[{kind}: {url}]")


def from_data_url(url: str, name: str = "") -> Content:
    """A file may also come as bare base64, and is then a PDF."""
    header, _, data = url.rpartition(",")
    return from_base64(header.removeprefix("data:").partition(";")[0] or "application/pdf", data, name)


def data_url(media: Media) -> str:
    """The media as a `data:` URL."""
    return f"data:{media.media_type};base64,{base64.b64encode(media.data).decode()}"


def in_request_order(events: Iterable[Event]) -> list[Message]:
    """The messages among `events`. One that was logged while calls were open comes after their results."""
    ordered: list[Message] = []
    held: list[Message] = []
    for event in events:
        if isinstance(event, AssistantMessage):
            ordered += [*held, event]
            held = []
        elif isinstance(event, Message):
            (ordered if isinstance(event, ToolResult) else held).append(event)
    return ordered + held


def counts(usage: Any, *keys: str) -> list[int]:
    """Token counts from `usage`. One that makes no sense is 0, as no message should be refused for its statistics."""
    figures = [usage.get(key) if isinstance(usage, dict) else 0 for key in keys]
    return [
        int(figure) if isinstance(figure, int | float) and 0 < figure < _TOO_MANY_TOKENS else 0 for figure in figures
    ]
