"""What the kernel needs from a store. A store keeps bytes, and knows nothing of what they mean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from foldline.runtime.errors import FoldlineError

FORMAT = 1  # The version of the tables. See docs/stored-format.md.


class StoreError(FoldlineError):
    """The store could not be opened, read or written. What it held before is still there."""


class HeadMoved(StoreError):
    """The session's head is not the one that the writer expected, so nothing was written."""


class Head(Struct, frozen=True, gc=False):
    """How many events a session has, and the hash chain's value after the last."""

    count: int
    digest: bytes


EMPTY = Head(0, bytes(32))  # The head of a session that does not exist.


class Row(Struct, frozen=True, gc=False):
    """One stored event. The few that must be found without a scan have a `label`."""

    seq: int
    digest: bytes
    body: bytes
    label: str | None = None


class Blob(Struct, frozen=True, gc=False):
    """Media that the event `seq` refers to."""

    seq: int
    sha256: str
    data: bytes


class SessionInfo(Struct, frozen=True, gc=False):
    session_id: str
    events: int
    updated_at: float  # Seconds since 1970.


class Append(Struct, frozen=True, gc=False):
    """The arguments of one `Store.append`, as they wait for a commit."""

    session_id: str
    expected: Head
    rows: Sequence[Row]
    blobs: Sequence[Blob]


def head_moved(session_id: str) -> HeadMoved:
    return HeadMoved(f"Another writer has changed session {session_id!r}, so nothing was written. Read it again.")


def fork_refused(session_id: str, new_id: str) -> HeadMoved:
    return HeadMoved(f"Session {new_id!r} exists already, or {session_id!r} has changed, so nothing was copied.")


def not_open() -> StoreError:
    return StoreError("The store is not open. Use it inside `async with RuntimeKernel(...)`.")


def already_open() -> StoreError:
    return StoreError("The store is already open. A kernel opens and closes its store, so give each one its own.")


def check_format(name: str, version: int) -> None:
    if version != FORMAT:
        raise StoreError(f"The store {name} has format {version}, and this release reads {FORMAT}. Upgrade Foldline.")


class Store(Protocol):
    """Every method raises `StoreError` if it fails. A write is all or nothing, and is durable once it returns.

    A session that does not exist reads as an empty one. A store can be opened again after it is closed.
    A write whose caller is cancelled may still happen, whole.
    """

    async def open(self) -> None: ...

    async def aclose(self) -> None:
        """Give up all ownership and free all resources."""

    async def own(self, session_id: str) -> bool:
        """Take the session at once, unless anyone has it, this store included. Ownership dies with the process."""

    async def release(self, session_id: str) -> None:
        """Give up a session that this store owns. Never fails."""

    async def head(self, session_id: str) -> Head: ...

    async def append(self, session_id: str, expected: Head, rows: Sequence[Row], blobs: Sequence[Blob] = ()) -> None:
        """Add `rows` if the head is still `expected`, else raise `HeadMoved`. `EMPTY` creates the session.

        There is at least one row, and they are numbered on from `expected`.
        """

    async def read(self, session_id: str, first: int, last: int) -> list[Row]:
        """The rows from `first` to `last` inclusive, in order, as they are stored: a missing one is just absent."""

    async def locate(self, session_id: str, label: str, last: int, limit: int) -> list[int]:
        """The newest `limit` events up to `last` that have this label, newest first."""

    async def read_blob(self, sha256: str) -> bytes | None: ...

    async def indexed(self, session_id: str) -> int:
        """The last event that the search index covers."""

    async def index(
        self, session_id: str, after: int, through: Head, terms: Sequence[tuple[int, Sequence[str]]]
    ) -> None:
        """Record the distinct search terms of some events, each given with its `seq`, and move `indexed` to `through`.

        Does nothing unless `indexed` is still `after` and the event `through.count` still has `through.digest`.
        """

    async def find(self, session_id: str, terms: Sequence[str], limit: int) -> list[int]:
        """The newest `limit` indexed events that have all of `terms`, newest first. A rare false hit is allowed."""

    async def fork(self, session_id: str, new_id: str, through: Head) -> None:
        """Copy the events up to `through`, one at least, and share their blobs.

        Raises `HeadMoved` if `new_id` exists, or if the event `through.count` does not have `through.digest`.
        """

    async def delete(self, session_id: str) -> None:
        """Remove the session's events, its index entries, and the blobs that no other session refers to."""

    async def sessions(self, after: str, limit: int) -> list[SessionInfo]:
        """The first `limit` sessions whose ids sort after `after`, by code point."""
