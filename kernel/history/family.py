"""Forks and sub-agents: which sessions come from which."""

from __future__ import annotations

from contextlib import suppress

from foldline.kernel.errors import InvalidCall
from foldline.kernel.ids import parent_of
from foldline.kernel.stores.base import HeadMoved
from foldline.runtime.errors import CorruptLog
from foldline.runtime.log.events import Status, SubagentStarted

from .reader import LogReader
from .replay import latest_status, load_view


async def fork(log: LogReader, new_id: str, at: int | None) -> int:
    head = await log.existing_head(at)
    view = await load_view(log, head)
    if view.state.calls:
        # An open call may be running or awaiting approval, and either must happen in one session alone.
        before_calls = view.state.replied - 1
        if at is not None:
            raise InvalidCall(f"Calls are open at event {at} of {log.session_id!r}. Fork at {before_calls} instead.")
        head = await log.existing_head(before_calls)
        view = await load_view(log, head)
    status = "stopped" if view.state.status == "running" else latest_status(view)  # See `status_of_unfinished`.
    try:
        await log.store.fork(log.session_id, new_id, head, status)
    except HeadMoved:
        raise InvalidCall(f"Session {new_id!r} exists already, or {log.session_id!r} has just been deleted.") from None
    return head.count


async def status_of_unfinished(log: LogReader, started_at: int) -> Status:
    """Of a turn that has no end and that nobody runs. One that a fork copied while it ran was left by no worker."""
    info = await log.store.info(log.session_id)
    return "stopped" if info and started_at <= info.inherited else "interrupted"


async def descendants(log: LogReader) -> list[str]:
    """The sessions of this one's sub-agents, and of theirs. Those that a fork only remembers belong to its source."""
    found: list[str] = []
    for seq in await log.locate_all("child", (await log.head()).count):
        with suppress(CorruptLog):  # A damaged session can still be deleted.
            event = await log.event(seq)
            if isinstance(event, SubagentStarted) and parent_of(event.session_id) == log.session_id:
                found += [event.session_id, *await descendants(LogReader(log.store, event.session_id))]
    return found
