"""Finds what a Claude Code user typed during a turn, where only the lines about its input queue hold it.

A `queue-operation` line records each text that is put in the queue, and each time that one leaves it. Most texts are
also written as a message or an attachment when they reach the model. Some are not.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .fields import Fields, texts_in

_MOST_WAITING = 100  # Only this many of the latest texts are looked for, so that the search stays linear.


@dataclass(eq=False)
class Queued:
    """A text in the queue. `index` is of the line at which it left the queue, or else of the one that put it there."""

    content: Any
    index: int
    withdrawn: bool = False  # The user took it back to edit it.
    mid_turn: bool = False  # It left the queue during a turn, and not as the next request.


def only_in_queue(lines: Sequence[Any]) -> dict[int, list[Queued]]:
    """The texts that no message or attachment repeats, by their `index`."""
    queue = _Queue()
    for index, line in enumerate(lines):
        match line:
            case {"type": "queue-operation"}:
                queue.operate(line, index)
            case {"attachment": {"type": "queued_command", "prompt": content}}:
                queue.deliver(content, as_attachment=True)
            case {"type": "user", "message": {"content": content}} | {"subtype": "local_command", "content": content}:
                queue.deliver(content, as_attachment=False)
            case {"type": "assistant"}:
                queue.replied_at = index
    found: dict[int, list[Queued]] = {}
    for queued in queue.undelivered:
        found.setdefault(queued.index, []).append(queued)
    return found


class _Queue:
    def __init__(self) -> None:
        self.undelivered: dict[Queued, None] = {}  # An ordered set.
        self.replied_at = -1
        self._waiting: deque[Queued] = deque(maxlen=_MOST_WAITING)  # Still in Claude Code's queue.
        self._expected: deque[Queued] = deque(maxlen=_MOST_WAITING)  # May yet appear as a message.

    def operate(self, line: Fields, index: int) -> None:
        operation, text = line.get("operation"), _text(line.get("content"))
        named = [queued for queued in self._waiting if _text(queued.content) == text][:1]
        if operation == "enqueue" or (text and not named and not self._is_expected(text)):
            self._waiting.append(queued := Queued(line.get("content"), index))
            self._expected.append(queued)
            self.undelivered |= {queued: None} if queued.content else {}
            named = [queued]
        if operation == "enqueue":
            return
        waiting = list(self._waiting)
        unnamed = waiting if operation == "popAll" else waiting[-1:] if operation == "popOne" else waiting[:1]
        for queued in named if text else unnamed:
            self._waiting.remove(queued)
            queued.index, queued.mid_turn = index, operation == "remove"
            queued.withdrawn = operation in ("popAll", "popOne") or line.get("reason") == "pulled_back"

    def _is_expected(self, text: str) -> bool:
        return any(_text(queued.content) == text for queued in self._expected)

    def deliver(self, content: Any, *, as_attachment: bool) -> None:
        """Several texts can arrive as one message, a line apart, and a slash command arrives inside tags."""
        delivered = f"\n{_text(content)}\n" if self._expected else ""
        for queued in [queued for queued in self._expected if queued in self.undelivered]:
            # Once the model has answered a text that was slipped in, the same words in a message are a new request.
            if queued.mid_turn and queued.index < self.replied_at and not as_attachment:
                continue
            text = _text(queued.content)
            command = f"<command-name>{text.partition(' ')[0]}<"
            if found := next((form for form in (f"\n{text}\n", command) if form in delivered), None):
                delivered = delivered.replace(found, "\n", 1)
                del self.undelivered[queued]


def _text(content: Any) -> str:
    return "\n".join(texts_in(content))
