"""What the model is told when a reply cannot be used, or when it goes round in circles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from foldline.kernel.tools.schema import Codec
from foldline.runtime.log.content import ToolCall
from foldline.runtime.log.events import AssistantMessage, Event, ToolResult, UserMessage
from foldline.runtime.log.normalize import user_message
from foldline.runtime.log.recovery import NOT_RUN, error_result

WARN_AT = 3  # Failures of one call.
STOP_AT = 6

_MAX_QUOTED = 1000  # Characters of an error.


def complaint_about(reply: AssistantMessage, output: Codec[Any] | None) -> str | None:
    """Why the reply can neither be acted on nor stand as the answer, in words for the model."""
    is_cut_off = reply.finish in ("length", "window", "interrupted")
    if reply.finish == "invalid":
        detail = str((reply.extra or {}).get("error", ""))[:_MAX_QUOTED]
        return f"The reply was malformed{f' ({detail})' if detail else ''}. Try again."
    if reply.calls:
        return None if reply.finish in ("stop", "pause") else "The reply was cut off. Do less at a time."
    if reply.finish == "pause":
        return None
    if not reply.text.strip():
        if is_cut_off:
            return "The reply was cut off before it had any text. Think less, and answer."
        return "The provider withheld the reply." if reply.finish == "refusal" else "The reply was empty. Answer now."
    if output and is_cut_off:
        return "The answer was cut off. Give a shorter one, as JSON alone."
    if output:
        try:
            output.decode_reply(reply.text)
        except ValueError as error:
            return f"The answer does not match the schema: {str(error)[:_MAX_QUOTED]}. Give the corrected JSON alone."
    return None


def objections(reply: AssistantMessage, complaint: str) -> list[Event]:
    """The events that put `complaint` to the model."""
    refused: list[Event] = [error_result(call, f"{NOT_RUN} {complaint}") for call in reply.calls]
    return refused or [user_message(complaint, "notice")]


class RepeatedFailures:
    """Counts how often each call has failed with nothing new in between.

    A call that succeeds with a result not seen before starts every count again: to edit a file and run the same failing
    test is progress. To read the same file and run it again is not.
    """

    def __init__(self) -> None:
        self._failures: Counter[tuple[str, bytes]] = Counter()
        self._seen: set[int] = set()
        self._worst = ("", 0)  # Among the latest reply's calls: a tool's name, and its call's failures.

    def note(self, answered: Iterable[tuple[ToolCall, ToolResult]]) -> None:
        """Take in the calls of one reply."""
        failed = set()
        for call, result in answered:
            if result.is_error:
                failed.add((call.name, _canonical(call.arguments)))
            elif self._failures and (success := hash((call.name, call.arguments, result.text))) not in self._seen:
                self._seen.add(success)
                self._failures.clear()
        self._failures.update(failed)
        self._worst = max(((key[0], self._failures[key]) for key in failed), key=lambda pair: pair[1], default=("", 0))

    @property
    def is_hopeless(self) -> bool:
        return self._worst[1] >= STOP_AT

    def warning(self) -> UserMessage | None:
        name, times = self._worst
        if times < WARN_AT:
            return None
        return user_message(
            f"The same call of {name[:64]} has now failed {times} times, and repeating it will end the turn. "
            "Change its arguments, try another way, or tell the user what is wrong.",
            "notice",
        )


def _canonical(arguments: str) -> bytes:
    """The same for arguments that differ only in their spacing or the order of their keys."""
    with suppress(msgspec.MsgspecError, RecursionError):
        return msgspec.json.encode(msgspec.json.decode(arguments), order="sorted")
    return arguments.encode()
