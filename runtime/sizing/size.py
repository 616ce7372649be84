"""What messages cost. A token is at least a byte, so most decisions need no tokenizer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from foldline.runtime.log.content import Media, Opaque, Text, Thinking, ToolCall, ToolSpec
from foldline.runtime.log.events import AssistantMessage, Event, Message, ToolResult

from .tokens import count_bytes, count_tokens

# Tokens that providers add around each thing, rounded up.
_MESSAGE, _CALL, _RESULT, _TOOL, _PAGE = 8, 24, 12, 16, 1600
_PDF_PAGE = re.compile(rb"/Type\s{0,4}/Page\b")


class Size(Struct, gc=False):
    """Text, which is counted once and only on demand, plus a `guess` in tokens for all that is not text."""

    texts: tuple[str, ...]
    guess: int
    text_bytes: int
    bytes: int  # On the wire.
    _counted: int = -1

    @classmethod
    def of(cls, texts: Sequence[str], guess: int = 0, other_bytes: int = 0) -> Size:
        text_bytes = sum(map(count_bytes, texts))
        return cls(tuple(texts), guess, text_bytes, text_bytes + text_bytes // 10 + other_bytes + 64)

    @property
    def bound(self) -> int:
        return self.text_bytes + self.guess

    @property
    def counted(self) -> bool:
        return self._counted >= 0

    def text_tokens(self) -> int:
        """Safe to call from any thread."""
        if self._counted < 0:
            self._counted = sum(map(count_tokens, self.texts))
        return self._counted

    def tokens(self) -> int:
        return self.text_tokens() + self.guess


def size_of(message: Message) -> Size:
    texts: list[str] = []
    guess = _MESSAGE + _RESULT * isinstance(message, ToolResult)
    other_bytes = thinking = 0
    for part in message.parts:
        match part:
            case Text():
                texts.append(part.text)
            case ToolCall():
                texts += (part.name, part.arguments)
                guess += _CALL
            case Media():
                pages = len(_PDF_PAGE.findall(part.data)) if part.media_type == "application/pdf" else 1
                guess += _PAGE * max(pages, 1)
                other_bytes += len(part.data) * 4 // 3
            case Thinking():
                thinking += count_bytes(part.text) // 3 + 1
                other_bytes += len(part.data or part.text)
            case Opaque():
                guess += len(part.data) // 4
                other_bytes += len(part.data)
    if thinking and isinstance(message, AssistantMessage):
        guess += max(thinking, message.usage.reasoning_tokens)
    return Size.of(texts, guess, other_bytes)


def size_of_setup(instructions: str, tools: Sequence[ToolSpec]) -> Size:
    texts = [instructions, *(text for tool in tools for text in (tool.name, tool.description, tool.schema))]
    return Size.of(texts, _MESSAGE + _TOOL * len(tools))


def calibrate(estimate: int, reported: int, estimate_then: int) -> int:
    """Correct `estimate` by what the provider `reported` for a prefix of the request, if that is within reason."""
    if not (reported and estimate_then * 0.7 <= reported <= estimate_then * 2.5 + 600):
        return estimate
    denser = min(max(reported / (estimate_then + 600), 1), 2.5)
    return reported + int((estimate - estimate_then) * denser)


def estimate_next_request_tokens(
    events: Iterable[Event], *, instructions: str = "", tools: Sequence[ToolSpec] = (), use_usage: bool = True
) -> int:
    """The size of a request that shows these events: the last reported usage, plus an estimate of what came after.

    Pass `use_usage=False` for events that have been projected through a checkpoint since that usage was reported.
    """
    estimate = size_of_setup(instructions, tools).tokens()
    reported = estimate_then = 0
    for event in events:
        if isinstance(event, Message) and not event.partial:
            if use_usage and isinstance(event, AssistantMessage) and event.usage.input_tokens:
                reported, estimate_then = event.usage.input_tokens, estimate
            estimate += size_of(event).tokens()
    return calibrate(estimate, reported, estimate_then)
