"""A message of Anthropic's Messages API."""

from __future__ import annotations

from typing import Any

from foldline.runtime.log.content import Usage
from foldline.runtime.log.events import AssistantMessage, Finish, Message, ToolResult, UserKind, UserMessage

from .blocks import Fields, blocks_of, content_of, counts, optional, reply_of, required
from .transcript import Draft

_OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document", "server_tool_use")
_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "window",
    "refusal": "refusal",
}


def _type_of(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def is_anthropic(message: Fields) -> bool:
    """Plain text is written the same way for OpenAI, so it tells nothing."""
    if message.get("role") not in ("user", "assistant") or message.get("tool_calls"):
        return False
    return "stop_reason" in message or any(_type_of(b) in _OWN_BLOCKS for b in blocks_of(message.get("content")))


def from_anthropic(message: Fields, draft: Draft, kind: UserKind = "request") -> list[Message]:
    """A user's message gives each of its results, then whatever else it says."""
    if required(message, "role", str) == "assistant":
        keys = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        fresh, output, cached, written = counts(optional(message, "usage", dict), *keys)
        usage = Usage(fresh + cached + written, output, cached, written)
        finish = _FINISHES.get(optional(message, "stop_reason", str), "stop")
        return [AssistantMessage(reply_of(message.get("content"), draft), usage, finish)]
    blocks = blocks_of(message.get("content"))
    messages: list[Message] = [
        ToolResult(
            optional(block, "tool_use_id", str),
            content_of(block.get("content"), draft),
            is_error=bool(block.get("is_error")),
        )
        for block in blocks
        if _type_of(block) == "tool_result"
    ]
    said = [block for block in blocks if _type_of(block) != "tool_result"]
    if said or not messages:
        messages.append(UserMessage(content_of(said, draft), kind))
    return messages
