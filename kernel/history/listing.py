"""Lists sessions, and keeps their metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import get_args

from msgspec.structs import replace

from foldline.kernel.errors import InvalidCall
from foldline.kernel.stores.base import Order, SessionInfo, Store
from foldline.runtime.log.content import clean
from foldline.runtime.log.events import Status

MAX_KEY_LENGTH = 128
MAX_VALUE_LENGTH = 4096

# A store only knows that a turn has no end yet. Whether it is still running depends on whether anyone owns its session.
_STORED_AS: dict[str, tuple[str, ...]] = {"interrupted": ("interrupted", "running")}


def checked_metadata(given: Mapping[str, str | None], *, may_remove: bool) -> dict[str, str | None]:
    if not isinstance(given, Mapping):
        raise InvalidCall(f"Metadata is a mapping of text to text, not {type(given).__name__}.")
    for key, value in given.items():
        if not (isinstance(key, str) and 0 < len(key) <= MAX_KEY_LENGTH and key.isprintable()):
            raise InvalidCall(f"A metadata key is 1 to {MAX_KEY_LENGTH} printable characters, not {key!r:.80}.")
        if value is None and may_remove:
            continue
        if not isinstance(value, str):
            raise InvalidCall(f"The metadata value of {key!r} must be a str, not {type(value).__name__}.")
        if len(value) > MAX_VALUE_LENGTH or "\0" in value:
            raise InvalidCall(f"The metadata value of {key!r} has a NUL, or more than {MAX_VALUE_LENGTH:,} characters.")
    return {key: value and clean(value) for key, value in given.items()}


async def list_sessions(
    store: Store,
    after: str | SessionInfo,
    limit: int,
    where: Mapping[str, str],
    status: Status | None,
    order: Order,
    subagents: bool,
) -> list[SessionInfo]:
    if order not in get_args(Order):
        raise InvalidCall(f"The order is 'id' or 'recent', not {order!r}.")
    if status is not None and status not in get_args(Status):
        raise InvalidCall(f"The status is one of {', '.join(get_args(Status))}, not {status!r}.")
    wanted = {key: value or "" for key, value in checked_metadata(where, may_remove=False).items()}
    statuses = _STORED_AS.get(status, (status,)) if status else ()
    after = clean(after) if isinstance(after, str) else after
    found: list[SessionInfo] = []
    while len(found) < limit:
        page = await store.sessions(after, limit, where=wanted, statuses=statuses, order=order, subagents=subagents)
        found += [info for info in await with_true_status(store, page) if status in (None, info.status)]
        if len(page) < limit:
            break
        after = page[-1]
    return found[:limit]


async def with_true_status(store: Store, sessions: list[SessionInfo]) -> list[SessionInfo]:
    """The same sessions, with `interrupted` in place of `running` where the turn's process has died."""
    running = [info.session_id for info in sessions if info.status == "running"]
    unowned = set(running) - await store.owned(running) if running else set()

    async def looked_at_again(info: SessionInfo) -> SessionInfo:
        latest = await store.info(info.session_id) or info  # The turn may just have ended, between the two looks.
        return replace(info, status="interrupted" if latest.events == info.events else latest.status)

    return [await looked_at_again(info) if info.session_id in unowned else info for info in sessions]
