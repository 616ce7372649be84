"""Reads a session as it happens: what is logged, then what is live, with no gap and nothing twice."""

from __future__ import annotations

from collections.abc import AsyncGenerator

import anyio

from foldline.kernel.history.reader import LogReader
from foldline.runtime.log.events import AssistantMessage, Event, TurnEnded
from foldline.runtime.updates import Delta, TextDelta, Update

from .actor import Session
from .feed import Feed
from .messages import Fold, Job, refuse_self_wait

_POLL_SECONDS = 0.2  # Another process's events are seen this late at most. Its deltas are not seen at all.


async def is_owned(log: LogReader) -> bool:
    with anyio.CancelScope(shield=True):
        if free := await log.store.own(log.session_id):
            await log.store.release(log.session_id)
    return not free


async def follow(session: Session, after: int, forever: bool) -> AsyncGenerator[Update, None]:
    feed, log = Feed(), session.log
    if session.running and session.running.text:
        feed.put(TextDelta("".join(session.running.text)))
    live = session.journal.head.count if session.running else 0  # The event that the feed's next delta follows.
    settled = 0  # Deltas from before this event belong to a reply that has been given whole.
    session.feeds.append(feed)
    try:
        last = (await log.head()).count
        while not feed.closed:
            update = None if after < last else feed.take()
            if isinstance(update, Event):
                live, last = update.seq, max(last, update.seq)
                if update.seq == after + 1:
                    after += 1
                    yield update
            elif update:
                if live >= settled or not isinstance(update, Delta):
                    yield update
            elif after < last:
                async for page in log.pages(after + 1, last):
                    for _, event in page:
                        settled = event.seq if isinstance(event, AssistantMessage | TurnEnded) else settled
                        yield await log.with_media(event)
                after = last
            else:
                if not forever:
                    refuse_self_wait(session, "follow", Job, Fold)
                if session.running:
                    await feed.wait()
                    continue
                busy = forever or session.job or session.fold or await is_owned(log)
                last = (await log.head()).count
                if after >= last and not (busy or session.job):
                    return
                with anyio.move_on_after(_POLL_SECONDS if after >= last else 0):
                    await feed.wait()
    finally:
        session.feeds.remove(feed)
