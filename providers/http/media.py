"""Keeps files of a type that no API takes out of requests."""

from __future__ import annotations

from msgspec import structs

from foldline.runtime.log.chain import has_media
from foldline.runtime.log.content import Content, Media, Text
from foldline.runtime.log.events import AssistantMessage, Message

_ACCEPTED = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


def sendable(message: Message) -> Message:
    """`message`, with a note in place of each such file."""
    if not has_media(message) or isinstance(message, AssistantMessage):
        return message
    return structs.replace(message, parts=tuple(map(_shown, message.parts)))


def _shown(part: Content) -> Content:
    if isinstance(part, Media) and part.media_type not in _ACCEPTED:
        return Text(f"[{part.name or 'An attachment'} ({part.media_type}) cannot be shown to this model.]")
    return part
