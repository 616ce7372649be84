"""Forks and sub-agents: which sessions come from which."""

from __future__ import annotations

from contextlib import suppress

from foldline.kernel.errors import InvalidCall
from foldline.kernel.ids import parent_of
from foldline.kernel.stores.base import HeadMoved
from foldline.runtime.errors import CorruptLog
from foldline.runtime.log.events import SubagentStarted

from .reader import LogReader
from .replay import head_at, load_view


async def fork(log: LogReader, new_id: str, at: int | None) -> int:
    head = await head_at(log, at)
    state = (await load_view(log, head)).state
    if state.calls:
        # An open call may be running or awaiting approval, and either must happen in one session alone.
        if at is not None:
            raise InvalidCall(
                f"Calls are open at event {at} of {log.session_id!r}. Fork at {state.replied - 1} instead."
            )
        head = await head_at(log, state.replied - 1)
    try:
        await log.store.fork(log.session_id, new_id, head)
    except HeadMoved:
        raise InvalidCall(f"Session {new_id!r} exists already, or {log.session_id!r} has just been deleted.") from None
    return head.count


async def own_children(log: LogReader) -> list[str]:
    """The sub-agents that this session started. Those that a fork only remembers belong to its source."""
    children = []
    for seq in await log.locate("child", (await log.head()).count, limit=1_000_000):
        with suppress(CorruptLog):  # A damaged session can still be deleted.
            event = await log.event(seq)
            if isinstance(event, SubagentStarted) and parent_of(event.session_id) == log.session_id:
                children.append(event.session_id)
    return children
