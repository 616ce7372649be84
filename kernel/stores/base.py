"""What the kernel needs from a store. A store keeps bytes, and knows nothing of what they mean."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Literal, Protocol

from msgspec import Struct, field

from foldline.runtime.errors import FoldlineError

FORMAT = 2  # The version of the tables. See docs/stored-format.md.

Order = Literal["id", "recent"]
NO_FILTER: Mapping[str, str] = MappingProxyType({})


class StoreError(FoldlineError):
    """The store could not be opened, read or written. What it held before is still there."""


class HeadMoved(StoreError):
    """The session's head is not the one that the writer expected, so nothing was written."""


class NotScrubbed(StoreError):
    """A delete or a rewrite has been committed, but the old bytes are still in the store's files.

    Unlike every other `StoreError`, it follows a change that did happen. The next delete or rewrite that succeeds
    removes the bytes, even one that finds nothing to change.
    """


class Head(Struct, frozen=True, gc=False):
    """How many events a session has, and the hash chain's value after the last."""

    count: int
    digest: bytes


EMPTY = Head(0, bytes(32))
"""The head of a session that does not exist."""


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
    """A session, as a list of sessions shows it.

    Attributes:
        session_id: Its id.
        events: How many events its log has.
        updated_at: When it was last appended to, in seconds since 1970. During a turn it can lag by a second.
        status: The status of its latest turn, or `""` if it has had none.
        metadata: The application's own keys and values, such as a user and a title.
        parent: For a sub-agent's session, the id of the session that started it. Otherwise `""`.
        inherited: For a fork, how many of its events were copied from its source. Otherwise 0.
    """

    session_id: str
    events: int
    updated_at: float
    status: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    parent: str = ""
    inherited: int = 0


class Append(Struct, frozen=True, gc=False):
    """The arguments of one `Store.append`, as they wait for a commit."""

    session_id: str
    expected: Head
    rows: Sequence[Row]
    blobs: Sequence[Blob]
    status: str | None = None
    parent: str = ""


class Rewrite(Struct, frozen=True, gc=False):
    """One session's part in a `Store.rewrite`.

    Attributes:
        session_id: A session that exists.
        expected: The head that it must still have.
        rows: In order, and at least one. Each replaces the stored row that has its `seq`, and they may go on past
            the head. The last becomes the head, so its `seq` is at least `expected.count`.
        metadata: If given, replaces all of the session's metadata.
    """

    session_id: str
    expected: Head
    rows: Sequence[Row]
    metadata: Mapping[str, str] | None = None


def head_moved(session_id: str) -> HeadMoved:
    return HeadMoved(f"Another writer has changed session {session_id!r}, so nothing was written. Read it again.")


def fork_refused(session_id: str, new_id: str) -> HeadMoved:
    return HeadMoved(f"Session {new_id!r} exists already, or {session_id!r} has changed, so nothing was copied.")


def not_open() -> StoreError:
    return StoreError("The store is not open. Use it inside `async with RuntimeKernel(...)`.")


def already_open() -> StoreError:
    return StoreError("The store is already open. A kernel opens and closes its store, so give each one its own.")


def check_format(name: str, version: int) -> None:
    """Refuse a store that this release can neither use nor migrate."""
    if not 1 <= version <= FORMAT:
        raise StoreError(f"The store {name} has format {version}, and this release reads {FORMAT}. Upgrade Foldline.")


class Store(Protocol):
    """Keeps sessions' logs, says who owns each, and carries signals between the processes that share it.

    Every method raises `StoreError` if it fails. A write is all or nothing, and is durable once it returns.
    A write whose caller is cancelled may still happen, whole. A session that does not exist reads as an empty one.
    """

    async def open(self) -> None:
        """Connect, and create or migrate the tables if need be. A store can be opened again after it is closed."""

    async def aclose(self) -> None:
        """Give up all ownership, stop listening and free all resources."""

    # Ownership

    async def own(self, session_id: str) -> bool:
        """Take the session at once, unless anyone has it, this store included. Ownership dies with the process."""

    async def release(self, session_id: str) -> None:
        """Give up a session that this store owns. Never fails."""

    async def owned(self, session_ids: Sequence[str]) -> set[str]:
        """Which of these sessions anyone owns now, this store included. Asking never gets in the way of `own`."""

    # The log

    async def head(self, session_id: str) -> Head:
        """The session's head, which is `EMPTY` if it does not exist."""

    async def append(
        self,
        session_id: str,
        expected: Head,
        rows: Sequence[Row],
        blobs: Sequence[Blob] = (),
        status: str | None = None,
        parent: str = "",
    ) -> None:
        """Add rows to the end of a session.

        Args:
            session_id: The session.
            expected: The head that it must still have. `EMPTY` creates the session.
            rows: At least one, numbered on from `expected`.
            blobs: The media that these rows refer to.
            status: If given, becomes the session's status in the same write.
            parent: Recorded if this append creates the session, and otherwise ignored.

        Raises:
            HeadMoved: The head is not `expected`.
        """

    async def read(
        self, session_id: str, first: int, last: int, max_bytes: int | None = None, skip: Sequence[int] = ()
    ) -> list[Row]:
        """A range of rows, in order, as they are stored: a missing one is just absent.

        Args:
            session_id: The session.
            first: The `seq` of the first row.
            last: The `seq` of the last row.
            max_bytes: Stop after the row that takes the total size of the bodies past this.
            skip: Rows that come with an empty body, which is not read and does not count towards `max_bytes`.
        """

    async def locate(self, session_id: str, label: str, last: int, limit: int) -> list[int]:
        """The newest `limit` events up to `last` that have this label, newest first."""

    async def read_blob(self, sha256: str) -> bytes | None:
        """The media that has this hash, or `None` if no session refers to it."""

    async def fork(self, session_id: str, new_id: str, through: Head, status: str = "") -> None:
        """Copy a session's metadata and its events up to `through`, one at least, and share their blobs.

        The copy has the given `status`, no parent and an empty search index. Its `inherited` is `through.count`.

        Raises:
            HeadMoved: `new_id` exists, or the event `through.count` does not have `through.digest`.
        """

    async def relatives(self, session_id: str) -> list[str]:
        """The other sessions that forking connects to this one, even through a deleted session, sorted by id."""

    async def delete(self, *session_ids: str) -> None:
        """Remove all of these sessions or none: events, metadata, index, and the blobs that no other session uses.

        Raises:
            NotScrubbed: They are deleted, but their bytes could not yet be removed from the files.
        """

    async def rewrite(self, rewrites: Sequence[Rewrite]) -> None:
        """Replace rows in all of these sessions or in none, and empty their search indexes. Blobs are untouched.

        Raises:
            HeadMoved: A session's head is not the expected one.
            NotScrubbed: The rows are replaced, but the old bytes could not yet be removed from the files.
        """

    # The list of sessions

    async def info(self, session_id: str) -> SessionInfo | None:
        """What `sessions` would say of this session, or `None` if it does not exist."""

    async def sessions(
        self,
        after: str | SessionInfo,
        limit: int,
        *,
        where: Mapping[str, str] = NO_FILTER,
        statuses: Sequence[str] = (),
        order: Order = "id",
        subagents: bool = False,
    ) -> list[SessionInfo]:
        """One page of sessions.

        Args:
            after: `""` for the first page, and then the last session of the page before. Its `SessionInfo` keeps
                its place even if that session has since changed or gone. With `order="recent"`, an id stands for
                where that session is now, and nothing comes after one that does not exist.
            limit: The most to give.
            where: Only sessions whose metadata has all of these keys and values.
            statuses: If any are given, only sessions that have one of them.
            order: `"id"` sorts by code point. `"recent"` sorts by `updated_at` and then by id, both descending.
            subagents: Include the sessions that have a parent.
        """

    async def set_metadata(self, session_id: str, changes: Mapping[str, str | None]) -> bool:
        """Merge `changes` into the session's metadata, where `None` removes a key.

        It needs no ownership and leaves `updated_at` as it is. Gives `False` if there is no such session.
        """

    # The search index: for each session, opaque pages under keys from 0 to 2**63 - 1

    async def read_index(self, session_id: str, keys: Sequence[int]) -> dict[int, bytes]:
        """These pages, all as they were at one moment. Those that do not exist are left out."""

    async def write_index(
        self, session_id: str, through: Head, expected: bytes | None, pages: Mapping[int, bytes | None]
    ) -> bool:
        """Put pages, or with `None` remove them, all at once.

        Does nothing and gives `False` unless page 0 still equals `expected` (`None` if it must be absent) and the
        event `through.count` still has `through.digest`.
        """

    # Signals: best effort, never kept, of any size, and in order from any one sender

    @property
    def address(self) -> str:
        """Where signals reach this store. No other open store has the same."""

    def listen(self, receive: Callable[[bytes], None]) -> None:
        """Have `receive` called on the event loop with each signal, until the store closes. Call it once, when open."""

    async def signal(self, message: bytes, to: str | None = None) -> None:
        """Send `message` to the store whose address is `to`, or to every other open store on the same data.

        A receiver that is gone or stuck causes no error and no long wait.
        """
