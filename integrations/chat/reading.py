"""Reads a session's log into transcripts: the whole history, or one turn as it happens."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from foldline.kernel import NotFound, RuntimeKernel, SessionInfo, Turn
from foldline.runtime import AssistantMessage, Event, Rewound, TurnEnded, TurnStarted, remaining_events

from . import ids
from .transcript import Change, Exchange, Transcript

_FIRST_PAGE = 32  # Events. It is about two turns, and each further page is twice as long.


@dataclass(frozen=True)
class Session:
    """A session that a request has been given access to."""

    kernel: RuntimeKernel[Any, Any]
    id: str
    show_errors: bool

    async def info(self) -> SessionInfo:
        """A session that does not exist yet reads as an empty one."""
        try:
            return await self.kernel.read_session(self.id)
        except NotFound:
            return SessionInfo(self.id, 0, 0)

    async def history(self, before: int | None = None) -> list[Exchange]:
        """The whole conversation, folded or not, or its part `before` an event."""
        info = await self.info()
        events = await self.kernel.read_events(self.id, limit=info.events if before is None else before - 1)
        transcript = Transcript(show_errors=self.show_errors)
        _run_through(transcript.replay(remaining_events(events)))
        exchanges = transcript.exchanges
        # A turn that has no end in the log, and that nobody is running, died with its process.
        if before is None and exchanges and exchanges[-1].status == "running" and info.status != "running":
            _run_through(transcript.add(TurnEnded("interrupted", turn_id=exchanges[-1].turn_id)))
        return exchanges

    async def turn(self, turn_id: str) -> Turn[Any] | None:
        """It may be one that has been taken back."""
        try:
            return await self.kernel.read_turn(self.id, turn_id)
        except NotFound:
            return None

    async def last_turn(self) -> Turn[Any] | None:
        """The latest that has not been taken back."""
        return await self.find_turn(None)

    async def find_turn(self, message_id: str | None, previous_id: str = "") -> Turn[Any] | None:
        """The standing turn that answers a message, or any message.

        The log is read from its end, and no further back than the turn of the message before, `previous_id`.
        """
        events: list[Event] = []
        unread, size = (await self.info()).events, _FIRST_PAGE
        while unread:
            after = max(unread - size, 0)
            events = await self.kernel.read_events(self.id, after=after, limit=unread - after) + events
            unread, size = after, size * 2
            for event in reversed(remaining_events(events)):
                if isinstance(event, TurnStarted):
                    if message_id in (None, answers := ids.message_id_of(event.turn_id)):
                        return await self.turn(event.turn_id)
                    if answers == previous_id:
                        return None
        return None

    async def just_taken_back(self, message_id: str) -> int:
        """Where the turn began that the latest rewind took back, if that is recent and the turn was this message's."""
        recent = await self.kernel.read_events(self.id, after=(await self.info()).events - _FIRST_PAGE)
        if rewind := next((event for event in reversed(recent) if isinstance(event, Rewound)), None):
            (started,) = await self.kernel.read_events(self.id, after=rewind.first - 1, limit=1)
            return rewind.first if ids.message_id_of(started.turn_id) == message_id else 0
        return 0

    async def events_of(self, turn: Turn[Any]) -> list[Event]:
        """The turn's events so far, with any steering and folds that came before the next turn."""
        events = await self.kernel.read_events(self.id, after=turn.first_seq - 1)
        for place, event in enumerate(events):
            if isinstance(event, Rewound) or (isinstance(event, TurnStarted) and event.turn_id != turn.turn_id):
                return events[:place]
        return events

    async def exchange(self, turn: Turn[Any]) -> Exchange:
        return TurnReader(self, await self.events_of(turn), None).exchange


class TurnReader:
    """Follows one turn for a client that has already seen its `events` up to `seen`, or all of them if that is `None`.

    Attributes:
        first_seq: The turn's first event.
        exchange: The turn as far as its changes have been taken.
    """

    def __init__(self, session: Session, events: Sequence[Event], seen: int | None) -> None:
        self._session, self._events = session, events
        self._transcript = Transcript(show_errors=session.show_errors)
        self.first_seq = events[0].seq
        self._unseen = len(events) if seen is None else max(seen - self.first_seq + 1, 1)
        while self._unseen < len(events) and not self._is_past_opening(self._unseen):
            self._unseen += 1
        _run_through(self._transcript.replay(events, 0, self._unseen))
        self.exchange = self._transcript.exchanges[0]

    def _is_past_opening(self, place: int) -> bool:
        """False for the events that open a turn. The client that sent the message has those."""
        event = self._events[place]
        return event.type != "agent_configured" and getattr(event, "kind", "") not in ("context", "request")

    async def changes(self) -> AsyncGenerator[Iterator[Change], None]:
        """Until the turn ends. Each batch must be used up before the next is asked for. Leaving stops nothing."""
        kernel, session_id, transcript = self._session.kernel, self._session.id, self._transcript
        yield transcript.replay(self._events, self._unseen)
        if self.exchange.status != "running":
            return
        async with kernel.follow(session_id, after=self._events[-1].seq) as updates:
            async for update in updates:
                following: list[Event] = []
                if isinstance(update, AssistantMessage) and len(update.calls) > 1:
                    following = await kernel.read_events(session_id, after=update.seq, limit=1)
                yield transcript.add(update, *following)
                if self.exchange.status != "running":
                    return
        yield transcript.add(TurnEnded("interrupted", turn_id=self.exchange.turn_id))  # This kernel is closing.


def _run_through(changes: Iterator[Change]) -> None:
    deque(changes, maxlen=0)
