"""The `history` of a SWE-agent trajectory: OpenAI Chat messages, with keys of SWE-agent's own."""

from __future__ import annotations

from msgspec.structs import replace

from foldline.runtime.log.content import Thinking, ToolCall
from foldline.runtime.log.events import AssistantMessage, UserMessage
from foldline.runtime.log.foreign import as_text

from .blocks import reply_of
from .draft import Draft
from .fields import Fields, optional, required
from .messages import from_chat_message
from .source import Record

_OWN_KEYS = ("thought", "action", "thinking_blocks", "tool_call_ids", "agent", "message_type", "is_demo", "tags")


def is_swe_agent(item: Fields) -> bool:
    """Whether the message has keys that only SWE-agent writes."""
    return "tool_call_ids" in item or ("agent" in item and ("message_type" in item or "action" in item))


def read_swe_agent(records: list[Record], draft: Draft) -> None:
    """Without function calling, a command is in the reply's text, and its output comes back as the user's."""
    for item in draft.each(records):
        fields = {key: value for key, value in item.items() if key not in (*_OWN_KEYS, "cache_control")}
        if ids := optional(item, "tool_call_ids", list):
            fields |= {"role": "tool", "tool_call_id": ids[0]}
        before = draft.messages[-1] if draft.messages else None
        if required(fields, "role", str) == "user" and isinstance(before, AssistantMessage) and before.calls:
            fields |= {"role": "tool", "tool_call_id": before.calls[0].id}
        message = from_chat_message(fields, draft)
        if isinstance(message, AssistantMessage):
            message = _with_thought_and_action(message, item, draft)
        elif isinstance(message, UserMessage) and message.kind == "request" and item.get("is_demo"):
            message = replace(message, kind="notice")
        draft.add(message)


def _with_thought_and_action(reply: AssistantMessage, item: Fields, draft: Draft) -> AssistantMessage:
    parts = [*reply_of(item.get("thinking_blocks"), draft)]
    if (thought := optional(item, "thought", str)).strip() not in reply.text:
        parts.append(Thinking(thought))
    parts += reply.parts
    if not reply.calls and (action := optional(item, "action", str).strip()):
        parts.append(ToolCall(f"action_{draft.place}", "bash", as_text({"command": action})))
        draft.notes.count("Actions written as text, also recorded as calls")
    return replace(reply, parts=tuple(parts))
