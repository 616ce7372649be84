"""Lists of messages with a `role`: OpenAI Chat's, Anthropic's, and SWE-agent's `history`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from foldline.runtime.log.content import Thinking, ToolCall
from foldline.runtime.log.events import AssistantMessage, Message, UserMessage
from foldline.runtime.log.foreign import from_data_url
from foldline.runtime.log.openai_chat import from_chat

from .anthropic import from_anthropic, is_anthropic
from .blocks import Fields, as_text, blocks_of, no_data, optional, reply_of, required, unknown
from .transcript import Draft


def read_listed(message: Fields, draft: Draft) -> None:
    if is_anthropic(message):
        draft.format = "anthropic"
        draft.add(from_anthropic(message, draft))
    else:
        draft.add([_from_openai(message, draft)])


def _from_openai(message: Fields, draft: Draft) -> Message:
    """Brings the API's older and rarer forms to the one that `from_chat` reads."""
    role = required(message, "role", str)
    usual = dict(message)
    if message.get("content") is not None and not isinstance(message["content"], str):
        usual["content"] = [_part(part, draft) for part in blocks_of(message.get("content") or message.get("refusal"))]
    if role in ("tool", "function"):
        usual |= {"role": "tool", "tool_call_id": _id(message.get("tool_call_id"))}
    elif function := usual.pop("function_call", None):
        usual["tool_calls"] = [{"function": function}]
    if calls := optional(usual, "tool_calls", list):
        usual["tool_calls"] = [_call(call) for call in calls]
    try:
        return from_chat([usual])[0]
    except ValueError as error:
        raise ValueError(str(error).replace("Message 1", "it", 1).rstrip(".")) from None


def _part(part: Any, draft: Draft) -> Any:
    match part:
        case {"image_url": {"url": str(url)} | str(url)} if url.startswith("data:"):
            return _media(part, url, draft)
        case {"file": {"file_data": str(url)}}:
            return _media(part, url, draft)
        case str() | {"text": str()} | {"refusal": str()} | {"image_url": _}:
            return part
    return unknown(part, draft)


def _media(part: Fields, url: str, draft: Draft) -> Any:
    with suppress(ValueError):
        if from_data_url(url):
            return part
    return no_data("file", draft)


def _id(value: Any) -> str:
    return "" if value is None else as_text(value)  # Some servers number their calls.


def _call(call: Any) -> Any:
    match call:
        case {"custom": {"name": str(name), "input": text}}:
            return _call({"id": call.get("id"), "function": {"name": name, "arguments": {"input": text}}})
        case {"function": {"name": str()}}:
            return {**call, "id": _id(call.get("id"))}
    raise ValueError('a tool call has no "function" with a "name"')


def read_swe_agent(item: Fields, draft: Draft) -> None:
    """Its other keys repeat the message (`thought`, `action`) or steer SWE-agent itself."""
    fields: Fields = {key: item[key] for key in ("role", "content", "tool_calls", "tool_call_id") if key in item}
    if ids := optional(item, "tool_call_ids", list):
        fields["tool_call_id"] = ids[0]
    before = draft.messages[-1] if draft.messages else None
    if fields.get("role") == "user" and isinstance(before, AssistantMessage) and before.calls:
        fields |= {"role": "tool", "tool_call_id": before.calls[0].id}
    message = _from_openai(fields, draft)
    if isinstance(message, AssistantMessage):
        thinking = reply_of(item.get("thinking_blocks"), draft)
        if (thought := optional(item, "thought", str)).strip() not in message.text:
            thinking += (Thinking(thought),)
        message = replace(message, parts=(*thinking, *message.parts))
        if not message.calls and (action := optional(item, "action", str).strip()):
            # Without function calling, the command is in the text and its output comes back as the user's.
            call = ToolCall(f"action_{len(draft.messages)}", "bash", as_text({"command": action}))
            message = replace(message, parts=(*message.parts, call))
            draft.notes["Actions written as text, also recorded as calls"] += 1
    elif isinstance(message, UserMessage) and message.kind == "request" and item.get("is_demo"):
        message = replace(message, kind="notice")
    draft.add([message])
