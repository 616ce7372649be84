"""An event's stored bytes, and the hash chain over them: `digest[n] = SHA-256(digest[n-1] + bytes of event n)`."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from .content import Media
from .events import AssistantMessage, Event, ToolResult, UserMessage

GENESIS = bytes(32)
MAX_EVENT_BYTES = 64_000_000

_encode = msgspec.json.Encoder().encode
_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
decode_event = _decoder.decode


def has_media(event: Event) -> bool:
    for part in getattr(event, "parts", ()):  # noqa: SIM110  # `any` takes four times as long, for every event read.
        if type(part) is Media:
            return True
    return False


def media_of(event: Event) -> list[Media]:
    return [part for part in getattr(event, "parts", ()) if isinstance(part, Media)]


def encode_event(event: Event) -> bytes:
    """The bytes that are stored and hashed. Media is represented by its hash alone."""
    # msgspec omits a default by identity, and an event must encode as it will once it has been decoded.
    if isinstance(event, AssistantMessage) and event.finish is not sys.intern(event.finish):
        event = replace(event, finish=sys.intern(event.finish))
    elif isinstance(event, UserMessage) and event.kind is not sys.intern(event.kind):
        event = replace(event, kind=sys.intern(event.kind))
    if has_media(event) and isinstance(event, UserMessage | ToolResult):
        event = replace(event, parts=tuple(_by_hash(p) if isinstance(p, Media) else p for p in event.parts))
    return _encode(event)


def _by_hash(media: Media) -> Media:
    return Media(media.media_type, name=media.name, sha256=media.sha256 or hashlib.sha256(media.data).hexdigest())


def link(digest: bytes, body: bytes) -> bytes:
    return hashlib.sha256(digest + body).digest()


def digest_of(events: Iterable[Event]) -> bytes:
    """The chain's value after `events`, which start at the beginning of a log."""
    digest = GENESIS
    for event in events:
        digest = link(digest, encode_event(event))
    return digest
