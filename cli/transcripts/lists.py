"""Plain lists of messages: OpenAI Chat's, Anthropic's, Gemini's and Cursor's."""

from __future__ import annotations

from .draft import Draft
from .fields import Fields
from .messages import from_chat_message, has_chat_content, is_chat, messages_of, read_stray
from .source import Record

_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document", "server_tool_use")


def read_list(records: list[Record], draft: Draft) -> None:
    """Read each record as a message. The format is named after whatever sets the messages apart from Chat's."""
    for message in draft.each(records):
        match message:
            case {"role": str(role), "message": {"content": _} as inner} if not message.get("content"):
                draft.format = "cursor"
                draft.report_unread(message, ("message",))
                draft.add(*messages_of({"role": role, **inner}, draft))
            case {"role": _} if is_chat(message) or has_chat_content(message):
                draft.add(from_chat_message(message, draft))
            case {"role": _}:
                draft.format = (
                    "gemini" if "parts" in message else "anthropic" if _is_anthropic(message) else draft.format
                )
                draft.add(*messages_of(message, draft))
            case {"message": {"role": _}}:
                read_stray(message, draft, "")
            case _:
                raise ValueError('"role" is missing')


def _is_anthropic(message: Fields) -> bool:
    blocks = message["content"] if isinstance(message.get("content"), list) else []
    return "stop_reason" in message or any(isinstance(b, dict) and b.get("type") in _ANTHROPIC_BLOCKS for b in blocks)
