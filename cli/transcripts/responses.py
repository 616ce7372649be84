"""Items of OpenAI's Responses API, in a plain list or in the lines of a Codex CLI rollout."""

from __future__ import annotations

from msgspec.structs import replace

from foldline.runtime.log.content import Opaque, ReplyPart, Thinking
from foldline.runtime.log.events import AssistantMessage, Message, UserMessage
from foldline.runtime.log.openai_responses import from_responses

from .blocks import content_of, unknown
from .draft import Draft
from .fields import Fields
from .messages import messages_of
from .source import Record

_TYPES = ("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output", "reasoning")
_TEXT_TYPES = ("input_text", "output_text")
# Codex CLI writes these in the user's name.
_CODEX_OWN = (
    "<environment_context>",
    "<user_instructions>",
    "# AGENTS.md instructions",
    "<skill>",
    "<user_shell_command>",
    "<turn_aborted>",
    "<subagent_notification>",
)


def is_responses_item(item: Fields) -> bool:
    """Whether the item has something that only the Responses API has."""
    match item:
        case {"role": _, "content": [{"type": kind}, *_]}:
            return kind in _TEXT_TYPES
    return item.get("type") in _TYPES and "role" not in item


def read_responses(records: list[Record], draft: Draft) -> None:
    """Read a list of items. Codex CLI's first rollouts were such lists, with a header and lines of state among them."""
    items = Items(draft)
    for item in draft.each(records):
        if "type" in item or "role" in item:
            items.read(item)
        else:
            draft.skip(next(iter(item), ""), item)


class Items:
    """Adds items to a draft. Each run of the model's own items makes one reply."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._run = 0
        self._requests: list[int] = []  # The place before each request that has not been rolled back.

    def read(self, item: Fields) -> None:
        """Read one item."""
        draft = self._draft
        if item.get("type") in _TYPES:
            draft.report_unread(item, ("arguments", "input", "output", "summary", "content"))
        match item:
            case {"type": "compaction" | "compaction_summary"}:
                self.summarize("")
            case {"type": "ghost_snapshot"}:
                draft.skip_bookkeeping()
            case {"role": _}:
                self.add(*messages_of(item, draft))
            case {"output": list(content)} if item.get("type") in _TYPES:
                self.add(replace(_converted({**item, "output": ""}), parts=content_of(content, draft)))
            case _ if isinstance(message := _converted(item), AssistantMessage):
                self.add(AssistantMessage(tuple(self._readable(part, item) for part in message.parts)))
            case _:
                self.add(message)

    def _readable(self, part: ReplyPart, item: Fields) -> ReplyPart:
        if isinstance(part, Thinking):  # The reasoning itself as well as its summary, where a server gives both.
            raw = _converted({"type": "reasoning", "content": item.get("content")}).parts[0]
            return Thinking("\n\n".join(filter(None, dict.fromkeys((part.text, getattr(raw, "text", ""))))))
        return unknown(item, self._draft) if isinstance(part, Opaque) else part

    def add(self, *messages: Message) -> None:
        """Add what some item or event holds."""
        for message in messages:
            if isinstance(message, UserMessage) and message.kind == "request":
                if message.text.lstrip().startswith(_CODEX_OWN):
                    message = replace(message, kind="notice")
                else:
                    self._requests.append(self._draft.place)
            self._run += not isinstance(message, AssistantMessage)
            self._draft.add(message, reply_id=f"run {self._run}")

    def summarize(self, text: str) -> None:
        """The history was compacted here."""
        self._draft.summarize(text, tokens_before=self._draft.context_tokens)
        self._run += 1

    def roll_back(self, turns: int) -> None:
        """Take back the last `turns` requests, and all that followed them."""
        if turns > 0 and self._requests:
            self._draft.go_back(self._requests[-turns:][0])
            del self._requests[-turns:]


def _converted(item: Fields) -> Message:
    try:
        return replace(from_responses([item])[0], extra=None)
    except ValueError as error:
        raise ValueError(str(error).replace("Item 1", "it", 1).rstrip(".")) from None
