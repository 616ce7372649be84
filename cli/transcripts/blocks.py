"""Content blocks, as Anthropic, OpenAI, Gemini, Bedrock, the AI SDK and the programs built on them write them.

Programs borrow each other's blocks, so every format is read with all of these. Unlike the conversions in
`foldline.runtime`, this forgives: a block that is unknown or damaged becomes text, and the user is told.
"""

from __future__ import annotations

from typing import Any

from foldline.runtime.log.content import Content, ReplyPart, Text, Thinking, ToolCall
from foldline.runtime.log.events import ToolResult
from foldline.runtime.log.foreign import as_id, as_text, blocks_of, from_base64, from_url, holds_text

from .draft import Draft
from .fields import Fields, first_of, optional, required

_TEXT_TYPES = ("text", "input_text", "output_text")
_THINKING_TYPES = ("thinking", "redacted_thinking", "reasoning")
_CALL_TYPES = ("tool_use", "toolCall", "tool-call", "tool_call")
_RESULT_TYPES = ("tool_result", "tool-result")
_CALL_IDS = ("tool_use_id", "tool_call_id", "toolCallId", "toolUseId", "toolUseID", "call_id")
_ARGUMENTS = ("input", "arguments", "args")
_OUTPUTS = ("content", "output", "result", "response")


def content_of(content: Any, draft: Draft) -> tuple[Content, ...]:
    """The parts of a user's message or of a result."""
    return tuple(_content(block, draft) for block in blocks_of(content))


def _content(block: Any, draft: Draft) -> Content:
    match block:
        case str(text) | {"source": {"type": "text", "data": str(text)}} | {"type": "refusal", "refusal": str(text)}:
            return Text(text)
        case {"text": str(text)} if block.get("type", "text") in _TEXT_TYPES:
            draft.report_unread(block, ("type", "text"))
            return Text(text)
        case {"type": kind} if kind in _TEXT_TYPES and block.get("text") is None and not holds_text("", block):
            return Text("")
        case (
            {"source": {"media_type": str(kind), "data": str(data)}}
            | {"mimeType": str(kind), "data": str(data)}
            | {"inlineData": {"mimeType": str(kind), "data": str(data)}}
            | {"inline_data": {"mime_type": str(kind), "data": str(data)}}
        ):
            try:
                return from_base64(kind, data, optional(block, "title", str))
            except ValueError:
                return no_data(kind, draft)
        case {"type": str(kind), "source": {"url": str(url)} | {"path": str(url)}}:
            return linked(kind, url, draft)
        case {"image_url": {"url": str(url)} | str(url)}:
            return linked("image", url, draft)
        case {"file": {"file_data": str(url)} as file}:
            return linked("file", url if ":" in url else f"data:,{url}", draft, optional(file, "filename", str))
        case {"file_data": str(url)} | {"fileData": {"fileUri": str(url)}}:
            return linked("file", url, draft, optional(block, "filename", str))
    return unknown(block, draft)


def linked(kind: str, url: str, draft: Draft, name: str = "") -> Content:
    """The media in a data URL. Any other URL or path is not followed, and is kept as text."""
    try:
        return from_url(url, kind, name)
    except ValueError:
        return no_data(kind, draft)


def unknown(block: Any, draft: Draft) -> Text:
    """A block of no known kind: its `text` if that is all that it holds, and otherwise its JSON."""
    draft.notes.count("Content blocks of other kinds, kept as text")
    match block:
        case {"text": str(text), **rest} if not holds_text("", rest):
            return Text(text)
    return Text(as_text(block))


def no_data(kind: str, draft: Draft) -> Text:
    """A mark in place of damaged media."""
    draft.notes.count("Images or documents whose data is missing or damaged, marked in the text")
    return Text(f"[{kind}: no data]")


def reply_of(content: Any, draft: Draft) -> tuple[ReplyPart, ...]:
    """The parts of a reply. Thinking keeps its text alone: a signature holds only in the request it was made for."""
    return tuple(_reply_part(block, draft) for block in blocks_of(content))


def _reply_part(block: Any, draft: Draft) -> ReplyPart:
    match block:
        case {"type": kind} if kind in _THINKING_TYPES:
            key = "thinking" if block.get("thinking") else "text"
            draft.report_unread(block, ("type", key, "signature", "thinkingSignature"))
            return Thinking(as_text(block.get(key) or ""))
        case {"thought": True, "text": str(text)}:
            return Thinking(text)
        case {"type": kind} if kind in _CALL_TYPES:
            return call_of(block, draft)
        case {"functionCall": dict(call)} | {"function_call": dict(call)} | {"toolUse": dict(call)}:
            return call_of(call, draft)
    return as_reply_text(_content(block, draft), draft)


def as_reply_text(part: Content, draft: Draft) -> Text:
    """A reply cannot hold media, so it gets a mark in its place."""
    if isinstance(part, Text):
        return part
    draft.notes.count("Images or documents in a reply, marked in the text")
    return Text(f"[{part.media_type}]")


def call_of(call: Fields, draft: Draft) -> ToolCall:
    """A call, whatever its program calls the id, the name and the arguments."""
    name_key = next((key for key in ("toolName", "function_name") if key in call), "name")
    arguments_key = next((key for key in _ARGUMENTS if call.get(key)), "")
    draft.report_unread(call, (name_key, arguments_key, "partialJson"))
    arguments = as_text(call.get(arguments_key, {}))
    return ToolCall(as_id(first_of(call, *_CALL_IDS, "id")), required(call, name_key, str), arguments)


def is_result(block: Any, *, in_reply: bool = False) -> bool:
    """Whether `block` answers a call. In a reply, a call's id also marks a call, or a tool that the server ran."""
    if not isinstance(block, dict):
        return False
    if block.get("type") in _RESULT_TYPES or block.keys() & {"functionResponse", "function_response", "toolResult"}:
        return True
    return not in_reply and any(key in block for key in _CALL_IDS)


def result_of(block: Fields, draft: Draft) -> ToolResult:
    """The result in a block of which `is_result` holds."""
    wrapped = first_of(block, "functionResponse", "function_response", "toolResult")
    fields = wrapped if isinstance(wrapped, dict) else block
    key = next((key for key in (*_OUTPUTS, "text", "error") if fields.get(key) is not None), "")
    key = key or next((key for key in fields if holds_text(key, fields[key])), "")
    draft.report_unread(fields, (key, "name", "toolName", "parts"))
    output: Any = fields.get(key)
    failed = bool(first_of(fields, "is_error", "isError")) or fields.get("status") == "error" or key == "error"
    match output:
        case {"output": str(text)} | {"error": str(text)} if len(output) == 1:  # Gemini.
            output, failed = text, failed or "error" in output
        case {"type": str(kind), "value": value} if len(output) == 2:  # The AI SDK.
            output, failed = value if kind == "content" else as_text(value), failed or kind.startswith("error")
        case int() | float():
            output = as_text(output)
        case dict() if "type" not in output:
            output = as_text(output)
    parts = content_of(output, draft) + content_of(fields.get("parts"), draft)
    return ToolResult(as_id(first_of(fields, *_CALL_IDS, "id")), parts, is_error=failed)
