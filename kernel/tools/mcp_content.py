"""Turns an MCP server's tool names and results into ones that every model takes."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from foldline.runtime.log.content import Content, Media, Text

from .results import MEDIA_TYPES
from .tool import MAX_NAME_LENGTH

if TYPE_CHECKING:
    from mcp_types import CallToolResult, ContentBlock

_DIGEST_LENGTH = 8


def offered_names(names: Collection[str], prefix: str) -> dict[str, str]:
    """A valid and distinct name for each of a server's tools. It does not depend on their order."""
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name)[:MAX_NAME_LENGTH] for name in names}
    uses = Counter(plain.values())

    def offered(name: str) -> str:
        if plain[name] and (uses[plain[name]] == 1 or plain[name] == prefix + name):
            return plain[name]
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:_DIGEST_LENGTH]
        return with_suffix(plain[name], digest)

    return {name: offered(name) for name in names}


def with_suffix(name: str, suffix: str) -> str:
    return f"{name[: MAX_NAME_LENGTH - len(suffix) - 1]}_{suffix}"


def content_of(result: CallToolResult) -> list[Content]:
    """A result's blocks, and then its structured content unless they already say the same.

    Raises:
        ValueError: A block's data is not base64.
    """
    parts = [_part(block) for block in result.content]
    structured = result.structured_content
    if structured is not None and not _is_repeated(structured, [part.text for part in parts if isinstance(part, Text)]):
        parts.append(Text(json.dumps(structured, ensure_ascii=False, separators=(",", ":"))))
    return parts


def _is_repeated(structured: Any, texts: list[str]) -> bool:
    """Most servers send both forms. The Python SDK puts a non-object under `result`, and gives each item a block."""
    values = [_parsed(text) for text in texts]
    if structured in values:
        return True
    if not texts or not isinstance(structured, dict) or structured.keys() != {"result"}:
        return False
    return structured["result"] in (*texts, *values, texts, values)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _part(block: ContentBlock) -> Content:
    body: Any = getattr(block, "resource", block)
    if hasattr(body, "text"):
        return Text(body.text)
    media_type = (body.mime_type or "").partition(";")[0].strip().lower()
    if data := getattr(body, "data", None) or getattr(body, "blob", None):
        if media_type in MEDIA_TYPES:
            return Media(media_type, base64.b64decode(data))
        if media_type.startswith("text/") or media_type.endswith(("json", "xml")):
            return Text(base64.b64decode(data).decode(errors="replace"))
    details = [getattr(body, key, None) for key in ("uri", "name", "description", "mime_type")]
    return Text(f"[{', '.join(str(each) for each in details if each)}{': it cannot be shown' if data else ''}]")
