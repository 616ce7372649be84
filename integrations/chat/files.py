"""Attachments. They travel inside the message, because fetching a client's URL would let it reach into our network."""

from __future__ import annotations

import base64

from foldline.runtime import Media, Text

from .asgi import Refusal

_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


def from_base64(media_type: str, encoded: str, name: str = "") -> Text | Media:
    """An image or a PDF is media, and a text file is text."""
    media_type = media_type.partition(";")[0].strip().lower()
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise Refusal(422, "An attachment is not valid base64.") from None
    if not data:
        raise Refusal(422, "An attachment is empty.")
    if media_type in _MEDIA_TYPES:
        return Media(media_type, data, name)
    if media_type.startswith("text/") or media_type == "application/json":
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", "replace")
        return Text(f"{name}:\n{text}" if name else text)
    raise Refusal(422, f"An attachment must be text or one of {', '.join(_MEDIA_TYPES)}, not {media_type!r:.80}.")


def from_url(url: str, name: str = "") -> Text | Media:
    """Only a `data:` URL is read."""
    head, _, encoded = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise Refusal(422, "An attachment must be sent as base64 data. The server fetches no URL.")
    return from_base64(head.removeprefix("data:"), encoded, name)


def to_base64(media: Media) -> str:
    return base64.b64encode(media.data).decode()
