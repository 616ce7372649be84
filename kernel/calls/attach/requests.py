"""Makes a view into a request that an attached loop can send, converting only what is new in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from foldline.kernel.ports import SessionPort
from foldline.runtime.log import openai_responses
from foldline.runtime.log.content import Opaque, Thinking
from foldline.runtime.log.events import AssistantMessage, Message, ToolResult
from foldline.runtime.provider import Request

T = TypeVar("T")

Convert = Callable[[Sequence[Message]], list[T]]

_MEMO_KEY = "attached"


def converted(request: Request, convert: Convert[T]) -> list[T]:
    """`convert` is given runs of messages that each begin with a reply, so that no call is parted from its result."""
    messages = request.messages
    converter, count, last, done = request.memo.get(_MEMO_KEY, (None, 0, None, []))
    if converter != convert or count > len(messages) or (count and messages[count - 1] is not last):
        count, done = 0, []
    # What follows the latest reply may still be reordered or merged with what comes next, so it is not kept.
    settled = max(_place_of_latest_reply(messages), count)
    if settled > count:
        done += convert(messages[count:settled])
        request.memo[_MEMO_KEY] = convert, settled, messages[settled - 1], done
    return [*done, *convert(messages[settled:])]


def _place_of_latest_reply(messages: Sequence[Message]) -> int:
    places = reversed(range(len(messages)))
    return next((place for place in places if isinstance(messages[place], AssistantMessage)), 0)


async def has_lost_its_thinking(port: SessionPort) -> bool:
    """Whether the view ends in the results of a reply whose thinking a reset has dropped.

    Anthropic, Gemini and DeepSeek want the thinking behind a turn's calls back until the user speaks again, so the user
    must then be made to speak. OpenAI does without it.
    """
    view = port.view
    if not (view.messages and isinstance(view.messages[-1], ToolResult)):
        return False
    reply = view.messages[_place_of_latest_reply(view.messages)]
    if not isinstance(reply, AssistantMessage) or reply.asked_at >= view.reset_at:
        return False
    logged = await port.log.event(reply.seq)
    assert isinstance(logged, AssistantMessage)
    return any(isinstance(part, Thinking | Opaque) and part.origin != openai_responses.ORIGIN for part in logged.parts)
