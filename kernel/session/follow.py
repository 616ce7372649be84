"""Reads a session as it happens: what is logged, then what is live, with no gap and nothing twice."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable

import anyio

from foldline.kernel.history.listing import with_true_status
from foldline.kernel.history.reader import LogReader
from foldline.kernel.history.replay import load_view
from foldline.kernel.history.writer import now
from foldline.runtime.log.events import AssistantMessage, Event, TurnEnded
from foldline.runtime.updates import Delta, TextDelta, ThinkingDelta, Update

from .actor import Actor
from .core import Core
from .feed import Feed, Logged
from .jobs import refuse_self_wait

_POLL_SECONDS = 0.2  # Signals from other processes can be lost, so the store is asked as well.


def join(core: Core, feed: Feed) -> None:
    """Have `feed` get the session's updates, starting with the reply so far and how far each running call has come."""
    if job := core.running:
        feed.put(Logged(core.writer.head.count))
        if job.reply.thinking:
            feed.put(ThinkingDelta("".join(job.reply.thinking)))
        if job.reply.text:
            feed.put(TextDelta("".join(job.reply.text)))
        for progress in job.progress.values():
            feed.put(progress)
    core.feeds.append(feed)


async def follow(
    actor: Actor, feed: Feed, after: int, forever: bool, ask_others: Callable[[], None]
) -> AsyncGenerator[Update, None]:
    """`feed` has joined the actor. After `ask_others`, it also gets the updates of turns in other processes.

    The log is the authority on events, and the feed is the only source of deltas. A delta is passed on unless the log
    has already given the whole reply that it belongs to.
    """
    core, log = actor.core, actor.core.log
    last = (await log.head()).count  # The last event that is known to exist.
    deltas_follow = 0  # The event after which the feed's next delta was sent.
    reply_given = 0  # The latest reply, or end of a turn, that has been read from the log.
    seemed_dead_at = told_dead_at = 0
    is_streaming = False  # Deltas are coming in, so their turn is alive and the store need not be asked about it.
    while not feed.closed:
        update = None if after < last else feed.take()
        is_streaming = isinstance(update, Delta) if update else is_streaming
        if isinstance(update, Event | Logged):
            deltas_follow, last = update.seq, max(last, update.seq)
            if update.seq == after + 1 and not isinstance(update, Logged):
                after += 1
                yield update
        elif update:
            if deltas_follow >= reply_given or not isinstance(update, Delta):
                yield update
        elif after < last:
            async for page in log.pages(after + 1, last):
                for _, event in page:
                    reply_given = event.seq if isinstance(event, AssistantMessage | TurnEnded) else reply_given
                    yield await log.with_media(event)
            after = last
        elif core.running:
            if not forever:
                refuse_self_wait(log, "follow")
            with anyio.move_on_after(_POLL_SECONDS):  # The turn's end may not reach the log, and so not this feed.
                await feed.wait()
        elif is_streaming:
            is_streaming = False
            with anyio.move_on_after(_POLL_SECONDS):
                await feed.wait()
        else:
            if not forever:
                refuse_self_wait(log, "follow")
            is_busy = actor.is_working or await log.is_owned()
            if is_busy or forever:
                ask_others()
            info = await log.store.info(log.session_id)
            last = max(last, info.events) if info else last
            if after < last:
                continue
            if info and info.status == "running" and not is_busy and told_dead_at != last:
                # A worker that has lost its connection is back within moments, so once is not enough.
                if seemed_dead_at == last and (await with_true_status(log.store, [info]))[0].status == "interrupted":
                    told_dead_at = last
                    yield await _interruption(log, last)
                    continue
                seemed_dead_at = last
            elif not (is_busy or forever or actor.is_working):
                return
            with anyio.move_on_after(_POLL_SECONDS):
                await feed.wait()


async def _interruption(log: LogReader, last: int) -> TurnEnded:
    """The end that the next write will log. Its `seq` is the last event's, so a reader keeps its place."""
    view = await load_view(log, await log.head_at(last))
    return TurnEnded("interrupted", seq=last, at=now(), turn_id=view.state.turn_id)
