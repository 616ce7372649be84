"""Media stays in a session's history, so one piece that a server refuses would otherwise fail every later turn."""

from __future__ import annotations

import re

from msgspec import structs

from foldline.runtime.log.content import Content, Media, Text
from foldline.runtime.log.events import AssistantMessage, Message, UserMessage
from foldline.runtime.provider import Request

REFUSED_THROUGH = "media refused through"  # In a request's memo: how many messages are sent without their media.

_ACCEPTED = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


def sendable(message: Message, *, refused: bool) -> Message:
    """`message`, with a note in place of any media that is `refused` or of a type that no API takes."""
    if not _has_media(message) or isinstance(message, AssistantMessage):
        return message

    def shown(part: Content) -> Content:
        if isinstance(part, Media) and (refused or part.media_type not in _ACCEPTED):
            return Text(f"[{part.name or 'An attachment'} ({part.media_type}) cannot be shown to this model.]")
        return part

    return structs.replace(message, parts=tuple(map(shown, message.parts)))


def set_media_aside(request: Request, refusal: str) -> bool:
    """If `refusal` blames media, set aside that of earlier turns, and say whether there was any.

    The current turn keeps its own, so the turn that brings a bad file fails with the server's reason.
    """
    if not re.search(r"(?i)image|pdf|\bfile|media|multi-?modal|vision", refusal):
        return False
    requests = [at for at, it in enumerate(request.messages) if isinstance(it, UserMessage) and it.kind == "request"]
    start, end = request.memo.get(REFUSED_THROUGH, 0), max(requests, default=0)
    if found := any(_has_media(request.messages[at]) for at in range(start, end)):
        request.memo[REFUSED_THROUGH] = end
    return found


def _has_media(message: Message) -> bool:
    return Media in map(type, message.parts)
