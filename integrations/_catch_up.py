"""Brings a session's log up to date with the list of messages that a framework holds.

That list may be the whole conversation or only the current run. It may also be behind the log after a crash, or have
been edited. Each logged message has a key, by which the two are lined up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from foldline.kernel import AttachedSession
from foldline.runtime import AssistantMessage, Message, UserMessage

from ._originals import Originals, is_system_prompt

T = TypeVar("T")

_NEWEST = 8  # Messages among which the framework's last one nearly always is.


async def catch_up(
    session: AttachedSession, originals: Originals, held: Sequence[T], events_of: Callable[[T], list[Message]]
) -> None:
    """Append what is new in `held`. As a rule that costs only what is new, since the search starts from the end."""

    def key(message: Message) -> str | None:
        return originals.fact(message, "key")  # type: ignore[no-any-return]

    newest = await session.history(last=_NEWEST)
    last_key = next(filter(None, map(key, reversed(newest))), None)
    theirs: list[Message] = []  # Newest first, for now.
    for item in reversed(held):
        for message in reversed(events_of(item)):
            if key(message) == last_key:
                await session.append(theirs[::-1])
                return
            theirs.append(message)
    theirs.reverse()
    if not newest:
        await session.append(theirs)
        return

    theirs = [message for message in theirs if not is_system_prompt(message)]  # The log has its own beginning.
    has_history = any(isinstance(message, AssistantMessage) for message in theirs)
    ours = [each for each in (await session.history() if has_history else newest) if not is_system_prompt(each)]
    their_count, our_count = _in_common(theirs, ours, key, by_content=has_history)
    new, beyond = theirs[their_count:], [message for message in ours[our_count:] if key(message)]
    if our_count and beyond and not _was_interrupted(beyond, new):
        await session.rewind(beyond[0].seq)
    await session.append(new)


def _in_common(
    theirs: list[Message], ours: list[Message], key: Callable[[Message], str | None], *, by_content: bool
) -> tuple[int, int]:
    """How many messages of each list reach to the last one that the two share."""
    places = {key(message): count for count, message in enumerate(ours, 1)}
    for count in range(len(theirs), 0, -1):
        if place := places.get(key(theirs[count - 1])):
            return count, place
    # An application that stores plain text builds the messages anew for each run, with new ids and times.
    their_count = our_count = 0
    for count, message in enumerate(ours if by_content else (), 1):
        if their_count < len(theirs) and _gist(message) == _gist(theirs[their_count]):
            their_count, our_count = their_count + 1, count
    return their_count, our_count


def _gist(message: Message) -> object:
    calls = [call.id for call in message.calls] if isinstance(message, AssistantMessage) else None
    return message.type, message.text, calls


def _was_interrupted(beyond: list[Message], new: list[Message]) -> bool:
    """Whether the log is ahead because a run died before the framework saved it, and not because it was taken back."""
    has_answer = any(isinstance(message, AssistantMessage) and not message.calls for message in beyond)
    return not has_answer and (not new or isinstance(new[0], UserMessage))
