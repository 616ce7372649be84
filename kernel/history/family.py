"""Forks and sub-agents: which sessions come from which."""

from __future__ import annotations

from contextlib import suppress

from foldline.kernel.errors import InvalidCall
from foldline.kernel.ids import parent_of
from foldline.kernel.stores.base import HeadMoved
from foldline.runtime.errors import CorruptLog
from foldline.runtime.log.events import SubagentStarted

from .reader import LogReader
from .replay import load_view


async def fork(log: LogReader, new_id: str, at: int | None) -> int:
    head = await log.existing_head(at)
    state = (await load_view(log, head)).state
    if state.calls:
        # An open call may be running or awaiting approval, and either must happen in one session alone.
        before_calls = state.replied - 1
        if at is not None:
            raise InvalidCall(f"Calls are open at event {at} of {log.session_id!r}. Fork at {before_calls} instead.")
        head = await log.existing_head(before_calls)
        state = (await load_view(log, head)).state
    # A copy of a running turn was left by no worker, so whoever looks for interrupted turns must not resume it.
    status = "stopped" if state.status == "running" else state.status or ""
    try:
        await log.store.fork(log.session_id, new_id, head, status)
    except HeadMoved:
        raise InvalidCall(f"Session {new_id!r} exists already, or {log.session_id!r} has just been deleted.") from None
    return head.count


async def descendants(log: LogReader) -> list[str]:
    """The sessions of this one's sub-agents, and of theirs. Those that a fork only remembers belong to its source."""
    found: list[str] = []
    for seq in await log.locate_all("child", (await log.head()).count):
        with suppress(CorruptLog):  # A damaged session can still be deleted.
            event = await log.event(seq)
            if isinstance(event, SubagentStarted) and parent_of(event.session_id) == log.session_id:
                found += [event.session_id, *await descendants(LogReader(log.store, event.session_id))]
    return found
