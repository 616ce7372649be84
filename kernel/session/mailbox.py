"""The channel into a session's actor."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, cast

import anyio

from foldline.kernel.errors import closed

from .messages import Answer, AnyCommand, Command


class Letter:
    __slots__ = ("answer", "answered", "command", "error")

    def __init__(self, command: Command[Any], answered: anyio.Event | None) -> None:
        self.command = cast(AnyCommand, command)
        self.answered = answered  # `None` if nobody waits for the answer.
        self.answer: object = None
        self.error: Exception | None = None


class Mailbox:
    """Commands are handled one at a time, in the order in which they were sent.

    It has no limit, so sending never waits. It stays short all the same, since nearly every sender awaits its answer.
    """

    def __init__(self) -> None:
        self._send, self._receive = anyio.create_memory_object_stream[Letter](math.inf)
        self.unanswered = 0
        self._in_hand: Letter | None = None

    async def ask(self, command: Command[Answer]) -> Answer:
        """Send a command and wait for its answer. Cancellation ends the wait, but does not take the command back."""
        answered = anyio.Event()
        if not self._post(letter := Letter(command, answered)):
            raise closed()
        await answered.wait()
        if letter.error:
            raise letter.error
        return cast(Answer, letter.answer)

    def tell(self, command: Command[Any]) -> None:
        """Send a command and go on. An actor that has closed ignores it."""
        self._post(Letter(command, None))

    def _post(self, letter: Letter) -> bool:
        try:
            self._send.send_nowait(letter)
        except (anyio.ClosedResourceError, anyio.BrokenResourceError):
            return False
        self.unanswered += 1
        return True

    async def next(self) -> Letter | None:
        """`None` once the mailbox is closed and empty."""
        try:
            # With letters waiting, this saves the trip through the event loop that `receive` always makes.
            self._in_hand = self._receive.receive_nowait() if self.unanswered else await self._receive.receive()
        except anyio.EndOfStream:
            return None
        return self._in_hand

    def answer(self, letter: Letter) -> None:
        self.unanswered -= 1
        self._in_hand = None
        if letter.answered:
            letter.answered.set()

    def close(self) -> None:
        """Take no more letters. Those that are waiting are still handled."""
        self._send.close()

    def refuse_the_rest(self) -> None:
        self.close()
        with self._receive, suppress(anyio.EndOfStream):
            while True:
                letter = self._in_hand or self._receive.receive_nowait()
                letter.error = closed()
                self.answer(letter)
