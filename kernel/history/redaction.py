"""Writes a log again without some text.

Every event from the first that held the text gets a new digest, so no old hash is left to confirm a guess with.
Whatever was derived from the text, and may hold pieces of it, is derived again or dropped.
"""

from __future__ import annotations

from anyio import to_thread
from msgspec import Struct
from msgspec.structs import replace

from foldline.kernel.stores.base import EMPTY, Rewrite, Row, Store
from foldline.runtime.compaction.draft import LEDGER_AUTHOR, derived_id
from foldline.runtime.errors import FoldlineError
from foldline.runtime.ledger.extract import extend_ledger
from foldline.runtime.ledger.render import render_ledger
from foldline.runtime.log.chain import encode_event, link
from foldline.runtime.log.checkpoint import Coverage, HistoryCompactCheckpoint
from foldline.runtime.log.content import Text
from foldline.runtime.log.events import (
    AssistantMessage,
    CheckpointRecorded,
    DamagedCheckpoint,
    Event,
    Message,
    Redacted,
    Rewound,
    ThinkingDropped,
    ToolResult,
    TurnEnded,
)
from foldline.runtime.log.redact import MARKER, Eraser, without_provider_state
from foldline.runtime.sizing.tokens import count_tokens
from foldline.runtime.turn import add_as_run
from foldline.runtime.view.text import is_recalled

from .family import descendants
from .reader import LogReader, Page
from .seal import label_of
from .writer import now


class Redaction(Struct, frozen=True):
    """What `RuntimeKernel.redact` did. `str()` gives a notice fit to show a user.

    Attributes:
        session_id: The session.
        events: How many events held the text, those of sub-agents included.
        forks: The sessions that are related to this one by forking, and still hold the text. Redact each of them too.
    """

    session_id: str
    events: int
    forks: tuple[str, ...] = ()

    def __str__(self) -> str:
        done = f"Redacted from {self.events:,} event{'s' * (self.events != 1)}." if self.events else "No event held it."
        return f"{done} These forks still hold it: {', '.join(self.forks)}." if self.forks else done


async def redact(store: Store, eraser: Eraser, session_ids: list[str]) -> int:
    """Rewrite all of these sessions or none, and return how many events held the text. The caller owns them all."""
    rewrites: list[Rewrite] = []
    held = 0
    for session_id in session_ids:
        log = LogReader(store, session_id)
        head, info, rewriter = await log.head(), await store.info(session_id), _Rewriter(eraser)
        async for page in log.pages(1, head.count):
            await to_thread.run_sync(rewriter.add, page)
        metadata = eraser.value(info.metadata) if info else {}
        if rewriter.rows or (info and metadata != info.metadata):
            rewrites.append(Rewrite(session_id, head, rewriter.finish(), metadata))
            held += rewriter.held
    await (store.rewrite(rewrites) if rewrites else store.delete())  # Either finishes a scrub that is still owed.
    return held


async def forks_holding(log: LogReader, eraser: Eraser) -> tuple[str, ...]:
    """A relative is named if it holds the text itself or in a sub-agent's session, since redacting it reaches both."""
    holding = []
    for relative in await log.store.relatives(log.session_id):
        for session_id in (relative, *await descendants(LogReader(log.store, relative))):
            if await _holds(LogReader(log.store, session_id), eraser):
                holding.append(relative)
                break
    return tuple(holding)


async def _holds(log: LogReader, eraser: Eraser) -> bool:
    def any_holds(page: Page) -> bool:
        return any(eraser.event(event) != event for _, event in page)

    try:
        async for page in log.pages(1, (await log.head()).count):
            if await to_thread.run_sync(any_holds, page):
                return True
    except FoldlineError:
        return True  # What cannot be read cannot be ruled out.
    info = await log.store.info(log.session_id)
    return info is not None and eraser.value(info.metadata) != info.metadata


class _Rewriter:
    """Is given a log's pages in order. `rows` are the new ones, from the first event that held the text."""

    def __init__(self, eraser: Eraser) -> None:
        self._eraser = eraser
        self.rows: list[Row] = []
        self.held = 0
        self._digests = [EMPTY.digest]
        self._messages: list[Message] = []  # Those that no rewind has taken back, for ledgers to be made from.
        self._checkpoints: dict[str | None, HistoryCompactCheckpoint] = {}  # The new ones, by their old ids.

    def add(self, page: Page) -> None:
        for row, old in page:
            event = self._eraser.event(old)
            self.held += event != old
            if self.rows or event != old or isinstance(old, DamagedCheckpoint):
                self._write(event := self._without_traces(event))
            else:
                self._digests.append(row.digest)
            add_as_run(self._messages, event)
            if isinstance(event, Rewound):
                self._messages = [message for message in self._messages if message.seq < event.first]
            elif isinstance(event, CheckpointRecorded) and isinstance(old, CheckpointRecorded):
                self._checkpoints[old.checkpoint.checkpoint_id] = event.checkpoint

    def finish(self) -> list[Row]:
        self._write(Redacted(self.held, seq=len(self._digests), at=now()))
        return self.rows

    def _write(self, event: Event) -> None:
        body = encode_event(event)
        self._digests.append(link(self._digests[-1], body))
        self.rows.append(Row(event.seq, self._digests[-1], body, label_of(event)))

    def _without_traces(self, event: Event) -> Event:
        match event:
            case AssistantMessage():
                return without_provider_state(event)
            case ToolResult() if is_recalled(event) and self._eraser.has_a_piece(event.text):
                return replace(event, parts=(Text(MARKER),), clip=0)
            case CheckpointRecorded():
                return replace(event, checkpoint=self._rebuilt(event.checkpoint))
            case DamagedCheckpoint():  # Its bytes may hold the text. All that it did for the view was to reset it.
                return ThinkingDropped(seq=event.seq, at=now())
            case TurnEnded(outcome=outcome) if outcome and (new := self._checkpoints.get(outcome.checkpoint_id)):
                return replace(event, outcome=replace(outcome, checkpoint_id=new.checkpoint_id))
        return event

    def _rebuilt(self, old: HistoryCompactCheckpoint) -> HistoryCompactCheckpoint:
        """A ledger holds texts cut short and names taken apart, so it is made anew from the events as they now are."""
        previous, boundary = self._checkpoints.get(old.previous_checkpoint_id), old.coverage.boundary
        folded = previous.coverage.boundary if previous else 0
        is_all_ledger = old.author == LEDGER_AUTHOR and not old.degraded
        summary = "" if is_all_ledger else old.summary
        if old.degraded and summary and previous:
            summary = previous.summary
        room = count_tokens(old.summary if is_all_ledger else old.ledger_text)
        covered = [message for message in self._messages if folded < message.seq <= boundary]
        ledger = extend_ledger(previous.ledger if previous else None, covered, room + count_tokens(summary))
        text = render_ledger(ledger, room)
        if is_all_ledger:
            summary, text = text or MARKER, ""
        coverage = Coverage(boundary, self._digests[boundary].hex())
        previous_id = previous.checkpoint_id if previous else None
        new_id = derived_id(coverage.source_digest, previous_id, summary, text)
        return replace(
            old,
            checkpoint_id=new_id if old.checkpoint_id.startswith("cp_") else old.checkpoint_id,
            coverage=coverage,
            summary=summary,
            native=None,
            ledger_text=text,
            ledger=ledger,
            previous_checkpoint_id=previous_id,
            degraded=old.degraded or old.native is not None,
        )
