"""A message with a `role`, in the form of OpenAI Chat, Anthropic or Gemini, alone or inside a program's own record."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from foldline.runtime.log.anthropic_messages import anthropic_finish, anthropic_usage
from foldline.runtime.log.content import Text
from foldline.runtime.log.events import AssistantMessage, Message, ToolResult, UserKind, UserMessage
from foldline.runtime.log.foreign import as_id, as_text, blocks_of, refuse_misplaced_text
from foldline.runtime.log.openai_chat import from_chat
from foldline.runtime.log.shapes import SHAPES

from .blocks import content_of, is_result, reply_of, result_of, unknown
from .draft import IN_UNKNOWN_RECORD, Draft
from .fields import Fields, required

_REPLY_ROLES = ("assistant", "model")
_SYSTEM_ROLES = ("system", "developer")
_CHAT_KEYS = ("tool_calls", "function_call", "tool_call_id", "refusal", "audio", "reasoning_content", "reasoning")
_CHAT_PARTS = ("text", "refusal", "image_url", "file", "input_audio")
_ABOUT_A_MESSAGE = ("role", "name", "model", "usage", "stop_sequence")


def is_chat(message: Fields) -> bool:
    """Whether the message has something that only OpenAI Chat has. Plain text is written alike by all."""
    if message.get("role") in ("tool", "function"):
        return not any(map(is_result, message["content"] if isinstance(message.get("content"), list) else ()))
    return any(message.get(key) for key in _CHAT_KEYS)


def has_chat_content(message: Fields) -> bool:
    """Whether all that the message holds could be in an OpenAI Chat message."""
    if "parts" in message or "stop_reason" in message:
        return False
    return all(isinstance(block, str) or _is_chat_part(block) for block in blocks_of(message.get("content")))


def _is_chat_part(block: Any) -> bool:
    return (
        isinstance(block, dict) and block.get("type", next(iter(block), "")) in _CHAT_PARTS and "thought" not in block
    )


def messages_of(
    message: Fields, draft: Draft, kind: UserKind = "request", known: Collection[str] = ()
) -> list[Message]:
    """The events in a message: at least one. Results come before a user's words, and after a reply.

    `kind` is given to what a user says, and `known` are other keys that the caller has read.
    """
    role = required(message, "role", str)
    if is_chat(message):
        return [from_chat_message(message, draft)]
    if role not in ("user", "tool", "function", *_REPLY_ROLES, *_SYSTEM_ROLES):
        raise ValueError(f"the role {role!r} is unknown")
    key = "parts" if "parts" in message and not message.get("content") else "content"
    refuse_misplaced_text(message, (*_ABOUT_A_MESSAGE, *known), key)
    draft.report_unread(message, (key, *_ABOUT_A_MESSAGE, *known))
    blocks, in_reply = blocks_of(message.get(key)), role in _REPLY_ROLES
    results: list[Message] = [result_of(block, draft) for block in blocks if is_result(block, in_reply=in_reply)]
    said = []
    for block in blocks:
        match block:
            case {"type": "compaction"}:
                draft.summarize(as_text(block.get("content") or ""))
            case _ if not is_result(block, in_reply=in_reply):
                said.append(block)
    if in_reply:
        return [AssistantMessage(reply_of(said, draft), anthropic_usage(message), anthropic_finish(message)), *results]
    if said or not results:
        results.append(UserMessage(content_of(said, draft), "system" if role in _SYSTEM_ROLES else kind))
    return results


def from_chat_message(message: Fields, draft: Draft) -> Message:
    """Read an OpenAI Chat message. Its unknown keys are kept, so that an export gives them back."""
    try:
        read = _from_chat(message)
    except ValueError:
        if not message.get("content"):
            raise
        read = _with_any_content(message, draft)
    known = (SHAPES, *_ABOUT_A_MESSAGE, "refusal", "audio", "reasoning_details")
    draft.report_unread(read.extra or {}, known, "kept for export but not shown to the model")
    return read


def _from_chat(message: Fields) -> Message:
    if message["role"] == "tool":
        message = {**message, "tool_call_id": as_id(message.get("tool_call_id"))}
    try:
        return from_chat([message])[0]
    except ValueError as error:
        problem = str(error).removeprefix("Message 1 is not an OpenAI Chat message: ")
        raise ValueError(problem.replace("Message 1", "it", 1).rstrip(".")) from None


def _with_any_content(message: Fields, draft: Draft) -> Message:
    """Read the content apart from the rest, since `from_chat` takes only its own API's parts, undamaged."""
    bare, content = _from_chat({**message, "content": " "}), message["content"]
    if isinstance(bare, AssistantMessage):
        others = [part for part in bare.parts if not isinstance(part, Text)]
        return replace(bare, parts=(*reply_of(content, draft), *others))
    if isinstance(bare, ToolResult) and isinstance(content, int | float):
        return replace(bare, parts=(unknown(content, draft),))
    return replace(bare, parts=content_of(content, draft))


def read_stray(record: Fields, draft: Draft, name: str, bookkeeping: Collection[str] = ()) -> None:
    """A record of the type `name`, which its format does not list. It is skipped only if it holds no message."""
    match record:
        case {"message": {"role": str()} as message} | ({"role": str(), "content": _} as message):
            draft.notes.count(IN_UNKNOWN_RECORD)
            draft.add(*messages_of(message, draft))
        case _:
            draft.skip(name, record, bookkeeping)
