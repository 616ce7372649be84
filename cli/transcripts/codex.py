"""A rollout of Codex CLI: lines with a `type` and a `payload`.

A `response_item` is what the model was sent or said. An `event_msg` is what the terminal showed, which mostly repeats
an item, so its text is read only where no item holds it.
"""

from __future__ import annotations

from typing import Any

from foldline.runtime.log.content import Text, Thinking, Usage
from foldline.runtime.log.events import AssistantMessage, Message, UserMessage
from foldline.runtime.log.foreign import as_text, counts

from .draft import REPEATED, Draft
from .fields import Fields, objects, optional, required, texts_in
from .responses import Items
from .source import Record

_SPOKEN = ("user_message", "agent_message", "agent_reasoning", "agent_reasoning_raw_content")
# These hold settings, or repeat a call, a result or a reply.
_BOOKKEEPING = (
    "turn_context",
    "task_complete",
    "turn_complete",
    "exec_command_end",
    "patch_apply_end",
    "mcp_tool_call_end",
    "web_search_end",
    "thread_name_updated",
)
_NEARBY = 4  # An event's text is looked for inside the items within this many lines, as an item may add to it.


def is_codex_line(line: Fields) -> bool:
    """Whether the line is of one of a rollout's main types."""
    return "payload" in line and line.get("type") in ("session_meta", "response_item", "event_msg")


def read_codex(records: list[Record], draft: Draft) -> None:
    """Read every line."""
    items, texts = Items(draft), [_texts_of_line(record.value) for record in records]
    in_items = {text for line in texts for text in (*line, "".join(line))}
    for index, line in enumerate(draft.each(records)):
        payload = optional(line, "payload", dict)
        match line.get("type"), payload:
            case "response_item", _:
                items.read(required(line, "payload", dict))
            case "session_meta", _:
                _read_header(payload, draft)
            case "compacted", _:
                _read_compaction(payload, items, draft, in_items)
            case "event_msg", {"type": "token_count", "info": {"last_token_usage": usage}}:
                keys = ("input_tokens", "output_tokens", "cached_input_tokens", "reasoning_output_tokens")
                sent, output, cached, reasoning = counts(usage, *keys)
                draft.add_usage(Usage(sent, output, cached, reasoning_tokens=reasoning))
            case "event_msg", {"type": "thread_rolled_back"}:
                items.roll_back(required(payload, "num_turns", int))
            case "event_msg", {"type": kind, "message": str(text)} | {"type": kind, "text": str(text)} if (
                kind in _SPOKEN
            ):
                nearby = (said for near in texts[max(index - _NEARBY, 0) : index + _NEARBY + 1] for said in near)
                if text.strip() in in_items or any(text.strip() in said for said in nearby):
                    draft.notes.count(REPEATED)
                else:
                    items.add(_spoken(kind, text))
            case kind, _:
                draft.skip(as_text(payload.get("type") or kind or ""), line, _BOOKKEEPING)


def _texts_of_line(line: Any) -> list[str]:
    match line:
        case {"type": "response_item", "payload": dict(item)}:
            return _texts_of_item(item)
    return []


def _texts_of_item(item: Fields) -> list[str]:
    return [*texts_in(item.get("content")), *texts_in(item.get("summary"))]


def _spoken(kind: str, text: str) -> Message:
    if kind == "user_message":
        return UserMessage((Text(text),))
    return AssistantMessage((Text(text) if kind == "agent_message" else Thinking(text),))


def _read_header(header: Fields, draft: Draft) -> None:
    match header:
        case {"base_instructions": {"text": str(text)} | str(text)} if text and not draft.messages:
            draft.add(UserMessage((Text(text),), "system"))
            draft.report_unread(header, ("base_instructions", "cwd", "dynamic_tools"))
        case _:
            draft.skip("session_meta", {key: value for key, value in header.items() if key != "cwd"})


def _read_compaction(compacted: Fields, items: Items, draft: Draft, in_items: set[str]) -> None:
    """`replacement_history` is what Codex went on with: earlier requests, and the summary once more."""
    draft.report_unread(compacted, ("message", "replacement_history"))
    summary, history = optional(compacted, "message", str), objects(compacted, "replacement_history")
    if history and not draft.latest_reply and all(getattr(m, "kind", "") == "system" for m in draft.messages):
        for item in history:  # The file begins here, so nothing else holds these.
            items.read(item)
        if any(summary.strip() in text for item in history for text in _texts_of_item(item)):
            return
    elif any(text not in in_items and text not in summary for item in history for text in _texts_of_item(item)):
        draft.report_unread({"replacement_history": history}, ())
    items.summarize(summary)
