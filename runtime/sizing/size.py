"""How many tokens and bytes messages take.

Counting tokens is slow, and loading the tokenizer is slower. But a token is at least one byte, so a text's length in
bytes is a free upper `bound`, and most decisions need no more than that. Text is counted only on demand, and only once.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence

from msgspec import Struct

from foldline.runtime.log.content import Media, Opaque, Text, Thinking, ToolCall, ToolSpec
from foldline.runtime.log.events import AssistantMessage, Event, Message, ToolResult

from .tokens import count_bytes, count_tokens

# The tokens that providers add around each thing, rounded up.
_MESSAGE_TOKENS = 8
_CALL_TOKENS = 24
_RESULT_TOKENS = 12
_TOOL_TOKENS = 16
_PAGE_TOKENS = 1600  # An image, or one page of a PDF.
TEMPLATE_TOKENS = 600  # What a server may add to any request, such as its own account of how to call tools.

_MESSAGE_BYTES = 64  # The JSON around a message.
_BYTES_PER_ESCAPE = 10  # About one byte of text in ten needs a backslash in JSON.
_THINKING_BYTES_PER_TOKEN = 3
_OPAQUE_BYTES_PER_TOKEN = 4

# Another model's tokenizer gives between these multiples of our count. A report outside them is not believed.
_SPARSEST, _DENSEST = 0.7, 2.5

_PDF_PAGE = re.compile(rb"/Type\s{0,4}/Page\b")


class Size(Struct, gc=False):
    """The size of one message, or of the instructions and tools."""

    texts: tuple[str, ...]
    guess: int  # Tokens for all that is not text.
    text_bytes: int
    bytes: int  # On the wire.
    wide_bytes: int = 0  # Python holds text that is not ASCII once more, at up to four bytes a character.
    _counted: int = -1

    @staticmethod
    def of(texts: Sequence[str], guess: int = 0, other_bytes: int = 0) -> Size:
        text_bytes = wide_bytes = 0
        for text in texts:
            if text.isascii():
                text_bytes += len(text)
            else:
                text_bytes += count_bytes(text)
                wide_bytes += sys.getsizeof(text)
        on_the_wire = text_bytes + text_bytes // _BYTES_PER_ESCAPE + other_bytes + _MESSAGE_BYTES
        return Size(tuple(texts), guess, text_bytes, on_the_wire, wide_bytes)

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


class Total:
    """A running sum of sizes. Adding one, and asking again, costs only what is new."""

    __slots__ = ("_text_tokens", "_unsummed", "bytes", "guess", "text_bytes", "wide_bytes")

    def __init__(self, sizes: Iterable[Size] = ()) -> None:
        self.text_bytes = self.guess = self.bytes = self.wide_bytes = self._text_tokens = 0
        self._unsummed: list[Size] = []
        self.extend(sizes)

    def extend(self, sizes: Iterable[Size]) -> None:
        for size in sizes:
            self.add(size)

    def add(self, size: Size) -> None:
        self.text_bytes += size.text_bytes
        self.guess += size.guess
        self.bytes += size.bytes
        self.wide_bytes += size.wide_bytes
        self._unsummed.append(size)

    @property
    def bound(self) -> int:
        return self.text_bytes + self.guess

    def uncounted(self) -> list[Size]:
        """What `tokens` would have to tokenize. A caller can have that done in a thread first."""
        return [size for size in self._unsummed if not size.counted]

    def text_tokens(self) -> int:
        self._text_tokens += sum([size.text_tokens() for size in self._unsummed])
        self._unsummed.clear()
        return self._text_tokens

    def tokens(self) -> int:
        return self.text_tokens() + self.guess


def size_of(message: Message) -> Size:
    texts: list[str] = []
    guess = _MESSAGE_TOKENS + _RESULT_TOKENS if isinstance(message, ToolResult) else _MESSAGE_TOKENS
    other_bytes = thinking = 0
    for part in message.parts:
        if isinstance(part, Text):
            texts.append(part.text)
        elif isinstance(part, ToolCall):
            texts += (part.name, part.arguments)
            guess += _CALL_TOKENS
        elif isinstance(part, Media):
            pages = len(_PDF_PAGE.findall(part.data)) if part.media_type == "application/pdf" else 1
            guess += _PAGE_TOKENS * max(pages, 1)
            other_bytes += len(part.data) * 4 // 3  # As base64.
        elif isinstance(part, Thinking):
            thinking += count_bytes(part.text) // _THINKING_BYTES_PER_TOKEN + 1
            other_bytes += len(part.data or part.text)
        elif isinstance(part, Opaque):
            guess += len(part.data) // _OPAQUE_BYTES_PER_TOKEN
            other_bytes += len(part.data)
    if thinking and isinstance(message, AssistantMessage):
        guess += max(thinking, message.usage.reasoning_tokens)
    return Size.of(texts, guess, other_bytes)


def size_of_setup(instructions: str, tools: Sequence[ToolSpec]) -> Size:
    texts = [instructions, *(text for tool in tools for text in (tool.name, tool.description, tool.schema))]
    return Size.of(texts, _MESSAGE_TOKENS + _TOOL_TOKENS * len(tools))


def calibrate(estimate: int, reported: int, estimate_then: int) -> int:
    """Correct `estimate` by what the provider `reported` for a prefix of the request, if that is within reason."""
    if not (reported and estimate_then * _SPARSEST <= reported <= estimate_then * _DENSEST + TEMPLATE_TOKENS):
        return estimate
    density = min(max(reported / (estimate_then + TEMPLATE_TOKENS), 1), _DENSEST)
    return reported + int((estimate - estimate_then) * density)


def estimate_next_request_tokens(
    events: Iterable[Event], *, instructions: str = "", tools: Sequence[ToolSpec] = (), use_usage: bool = True
) -> int:
    """The size of a request that shows these events: the last reported usage, plus an estimate of what came after.

    Args:
        events: What the request shows. Events that are not messages count for nothing.
        instructions: A system prompt that is not among the events.
        tools: The tools that the request offers.
        use_usage: Pass `False` if the events have been folded since their usage was reported.

    Returns:
        The size in tokens.
    """
    estimate = size_of_setup(instructions, tools).tokens()
    reported = estimate_then = 0
    for event in events:
        if isinstance(event, Message) and not event.partial:
            if use_usage and isinstance(event, AssistantMessage) and event.usage.input_tokens:
                reported, estimate_then = event.usage.input_tokens, estimate
            estimate += size_of(event).tokens()
    return calibrate(estimate, reported, estimate_then)
