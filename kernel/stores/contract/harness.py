"""Runs a check, and gives checks their ways to write to a store and to compare what it says."""

from __future__ import annotations

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from foldline.kernel.stores.base import Blob, Head, HeadMoved, Row, SessionInfo, Store
from foldline.runtime.log.chain import link

# A check is given two open stores on the same data, as two processes would have.
Check = Callable[[Store, Store], Awaitable[None]]
CHECKS: list[Check] = []


@asynccontextmanager
async def opened(store: Store) -> AsyncIterator[Store]:
    """Keep `store` open for a block."""
    await store.open()
    try:
        yield store
    finally:
        await store.aclose()


async def run_check(check: Check, make_store: Callable[[], Store]) -> None:
    """Raise `AssertionError` if the check fails.

    `make_store` gives a store that is not open. Its data starts empty, and is the same on each call. If the data
    cannot be shared, it gives the same object each time.
    """
    store, other = make_store(), make_store()
    async with opened(store):
        if other is store:
            await check(store, store)
        else:
            async with opened(other):
                await check(store, other)


def chained(head: Head, bodies: Sequence[bytes], label: str | None = None) -> list[Row]:
    """Rows that follow `head`."""
    rows, digest = [], head.digest
    for seq, body in enumerate(bodies, head.count + 1):
        digest = link(digest, body)
        rows.append(Row(seq, digest, body, label))
    return rows


async def extend(store: Store, session_id: str, *bodies: bytes, label: str | None = None, blob: bytes = b"") -> Head:
    """Append to a session, with a blob on the last row if there is one, and give the new head."""
    head = await store.head(session_id)
    rows = chained(head, bodies, label)
    await store.append(session_id, head, rows, [Blob(rows[-1].seq, sha256(blob), blob)] if blob else [])
    return Head(rows[-1].seq, rows[-1].digest)


def check(function: Check) -> Check:
    """Add a function to `CHECKS`."""
    CHECKS.append(function)
    return function


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def expect(found: object, wanted: object) -> None:
    if found != wanted:  # Not `assert`, which -O removes.
        raise AssertionError(f"The store gave {found!r:.300}, not {wanted!r:.300}.")


async def accepted(write: Awaitable[None]) -> bool:
    """Whether the write was made, and not refused with `HeadMoved`."""
    try:
        await write
    except HeadMoved:
        return False
    return True


async def bodies_of(store: Store, session_id: str) -> list[bytes]:
    return [row.body for row in await store.read(session_id, 1, 10_000)]


async def ids_of(store: Store, **options: Any) -> list[str]:
    """Every session that `sessions` gives with these options, fetched in small pages."""
    found: list[SessionInfo] = []
    while page := await store.sessions(found[-1] if found else "", 2, **options):
        expect(len(page) <= 2 and page[0] not in found, True)
        found += page
    return [info.session_id for info in found]


async def info_of(store: Store, session_id: str) -> SessionInfo:
    info = await store.info(session_id)
    if info is None:
        raise AssertionError(f"The store gave no info for the session {session_id!r}, which exists.")
    return info


async def log_status(store: Store, session_id: str, status: str | None, parent: str = "") -> Head:
    """Append one row with this status and parent, and give the new head."""
    head = await store.head(session_id)
    [row] = chained(head, [b"{}"])
    await store.append(session_id, head, [row], (), status, parent)
    return Head(row.seq, row.digest)
