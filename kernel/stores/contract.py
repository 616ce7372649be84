"""The checks that every store must pass. They need no test framework, and fit any:

@pytest.mark.anyio
@pytest.mark.parametrize("check", CHECKS)
async def test_my_store(check, tmp_path):
    await run_check(check, lambda: MyStore(tmp_path))
"""

from __future__ import annotations

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

import anyio

from foldline.runtime.log.chain import link

from .base import EMPTY, Blob, Head, HeadMoved, Row, Store

__all__ = ["CHECKS", "chained", "extend", "opened", "run_check"]

# A check is given two open stores on the same data, as two processes would have.
Check = Callable[[Store, Store], Awaitable[None]]
CHECKS: list[Check] = []


@asynccontextmanager
async def opened(store: Store) -> AsyncIterator[Store]:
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
    await store.append(session_id, head, rows, [Blob(rows[-1].seq, _hash(blob), blob)] if blob else [])
    return Head(rows[-1].seq, rows[-1].digest)


def _check(check: Check) -> Check:
    CHECKS.append(check)
    return check


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _expect(found: object, wanted: object) -> None:
    if found != wanted:  # Not `assert`, which -O removes.
        raise AssertionError(f"The store gave {found!r:.300}, not {wanted!r:.300}.")


async def _accepted(write: Awaitable[None]) -> bool:
    try:
        await write
    except HeadMoved:
        return False
    return True


async def _bodies(store: Store, session_id: str) -> list[bytes]:
    return [row.body for row in await store.read(session_id, 1, 10_000)]


@_check
async def a_session_that_does_not_exist_reads_as_empty(store: Store, other: Store) -> None:
    _expect(await store.head("s"), EMPTY)
    _expect(await store.read("s", 1, 10), [])
    _expect(await store.locate("s", "label", 10, 10), [])
    _expect(await store.indexed("s"), 0)
    _expect(await store.find("s", ["term"], 10), [])
    _expect(await store.read_blob(_hash(b"none")), None)
    await store.delete("s")
    _expect(await store.sessions("", 10), [])


@_check
async def rows_come_back_byte_for_byte_and_outlast_closing(store: Store, other: Store) -> None:
    rows = chained(EMPTY, [b"{}", bytes(range(256)), b"x" * 1_000_000], "label")
    rows += chained(Head(3, rows[-1].digest), [b"%d" % n for n in range(1000)])
    await store.append("s", EMPTY, rows)
    _expect(await other.read("s", 1, len(rows)), rows)
    await store.aclose()
    await store.open()
    _expect(await store.head("s"), Head(len(rows), rows[-1].digest))
    _expect(await store.read("s", 2, 4), rows[1:4])


@_check
async def a_range_stays_inside_its_session(store: Store, other: Store) -> None:
    for name in "abc":
        await extend(store, name, name.encode(), label="label")
    _expect([row.body for row in await store.read("b", 0, 2**40)], [b"b"])
    _expect(await store.read("b", 2, 1), [])
    _expect(await store.locate("b", "label", 2**40, 10), [1])


@_check
async def an_append_on_a_stale_head_writes_nothing(store: Store, other: Store) -> None:
    stale = await extend(store, "s", b"1")
    head = await extend(other, "s", b"2")
    for wrong in EMPTY, stale, Head(head.count, stale.digest), Head(head.count + 1, head.digest):
        blobs = [Blob(wrong.count + 1, _hash(b"blob"), b"blob")]
        _expect(await _accepted(store.append("s", wrong, chained(wrong, [b"3", b"4"]), blobs)), False)
    _expect(await _accepted(store.append("absent", head, chained(head, [b"3"]))), False)
    _expect(await store.head("s"), head)
    _expect(await _bodies(store, "s"), [b"1", b"2"])
    _expect(await store.read_blob(_hash(b"blob")), None)
    _expect([info.session_id for info in await store.sessions("", 10)], ["s"])


@_check
async def of_racing_appends_one_wins_in_each_session(store: Store, other: Store) -> None:
    names = [f"s{n}" for n in range(12)]
    heads = dict.fromkeys(names, EMPTY) | {name: await extend(store, name, b"first") for name in names[::2]}
    winners: dict[str, list[bytes]] = {name: [] for name in names}

    async def race(writer: Store, name: str, body: bytes) -> None:
        if await _accepted(writer.append(name, heads[name], chained(heads[name], [body, body]))):
            winners[name] += body, body

    async with anyio.create_task_group() as group:
        for name in names:
            for n, writer in enumerate([store, other, store, other]):
                group.start_soon(race, writer, name, b"%d" % n)
    for name in names:
        _expect(len(winners[name]), 2)
        _expect((await _bodies(store, name))[heads[name].count :], winners[name])


@_check
async def a_cancelled_caller_leaves_no_half_write_and_no_owner(store: Store, other: Store) -> None:
    owned = False
    with anyio.move_on_after(0):
        owned = await store.own("s")
    if owned:
        await store.release("s")
    with anyio.move_on_after(0):
        await store.append("s", EMPTY, chained(EMPTY, [b"1", b"2"]))
    await extend(store, "later", b"1")
    _expect(await _bodies(store, "s") in ([], [b"1", b"2"]), True)
    _expect(await other.own("s"), True)


@_check
async def a_session_has_one_owner_until_it_is_released(store: Store, other: Store) -> None:
    _expect([await store.own("s"), await store.own("s"), await other.own("s")], [True, False, False])
    _expect(await other.own("s/child"), True)
    await extend(other, "s", b"reading and writing need no ownership")
    await store.release("s")
    _expect([await other.own("s"), await store.own("s")], [True, False])


@_check
async def closing_gives_up_that_stores_sessions_and_no_others(store: Store, other: Store) -> None:
    _expect([await store.own("mine"), await other.own("theirs")], [True, True])
    await store.aclose()
    await store.open()
    _expect(await other.own("mine"), True)
    _expect(await store.own("theirs"), store is other)


@_check
async def labels_are_found_newest_first(store: Store, other: Store) -> None:
    long = "".join(_hash(b"%d" % n) for n in range(100))
    for label in "a", None, "b", "a", "a", long + "x", long + "y":
        await extend(store, "s", b"{}", label=label)
    _expect(await other.locate("s", "a", 7, 10), [5, 4, 1])
    _expect(await other.locate("s", "a", 4, 1), [4])
    _expect(await other.locate("s", long + "x", 7, 10), [6])
    _expect(await other.locate("s", "%", 7, 10), [])


@_check
async def sessions_are_listed_by_code_point_whatever_their_ids(store: Store, other: Store) -> None:
    widest = "".join(chr(0x20000 + n * 37) for n in range(512))
    names = ["a", "A", "a ", "a/b", "é", "e\u0301", "\uffee", "01", "1", "NULL", "'; --", '{"\\%_,}', widest]
    for name in names:
        await extend(store, name, name.encode(), b"{}")
    listed: list[str] = []
    while page := await other.sessions(listed[-1] if listed else "", 5):
        _expect([(info.events, info.updated_at > 1e9) for info in page], [(2, True)] * min(len(page), 5))
        listed += [info.session_id for info in page]
    _expect(listed, sorted(names))
    _expect([(await _bodies(store, name))[0].decode() for name in names], names)


@_check
async def search_finds_events_with_every_term_in_one_session(store: Store, other: Store) -> None:
    odd = ['"', "OR", "a*", "NEAR(", "東京", "x" * 5000, "nul\0", "Red"]
    head = await extend(store, "s", b"1", b"2", b"3", b"4", b"5")
    await store.index("s", 0, head, [(1, ["red", "fox"]), (2, []), (3, ["red"]), (4, odd), (5, ["fox", "red"])])
    await store.index("t", 0, await extend(store, "t", b"1", b"2"), [(2, ["red", "hen"])])
    _expect(await other.indexed("s"), 5)
    _expect(await other.find("s", ["red"], 10), [5, 3, 1])
    _expect(await other.find("s", ["red"], 2), [5, 3])
    _expect(await other.find("s", ["fox", "red"], 10), [5, 1])
    _expect(await other.find("s", ["hen"], 10), [])
    _expect([await other.find("s", [term], 10) for term in odd], [[4]] * len(odd))


@_check
async def indexing_that_is_out_of_date_does_nothing(store: Store, other: Store) -> None:
    first, second = await extend(store, "s", b"1"), await extend(store, "s", b"2")
    await store.index("s", 0, first, [])
    await other.index("s", 0, second, [(2, ["late"])])
    await other.index("s", 1, Head(2, first.digest), [(2, ["late"])])
    await other.index("absent", 0, first, [(1, ["late"])])
    _expect((await store.indexed("s"), await store.find("s", ["late"], 10)), (1, []))
    await other.index("s", 1, second, [(2, ["late"])])
    _expect((await store.indexed("s"), await store.find("s", ["late"], 10)), (2, [2]))


@_check
async def a_fork_copies_a_prefix_and_goes_its_own_way(store: Store, other: Store) -> None:
    point = await extend(store, "s", b"1", b"2", label="label")
    await extend(store, "s", b"3", label="label")
    await store.fork("s", "fork", point)
    _expect(await other.head("fork"), point)
    await extend(other, "fork", b"other")
    _expect(await _bodies(store, "fork"), [b"1", b"2", b"other"])
    _expect(await _bodies(store, "s"), [b"1", b"2", b"3"])
    _expect(await store.locate("fork", "label", 3, 10), [2, 1])


@_check
async def a_fork_onto_a_session_or_from_a_changed_one_is_refused(store: Store, other: Store) -> None:
    point, taken = await extend(store, "s", b"1"), await extend(store, "taken", b"other")
    for source, new, through in ("s", "taken", point), ("s", "s", point), ("s", "new", taken), ("absent", "new", point):
        _expect(await _accepted(store.fork(source, new, through)), False)
    _expect([await store.head(name) for name in ("s", "taken", "new")], [point, taken, EMPTY])


@_check
async def a_blob_lasts_as_long_as_a_session_refers_to_it(store: Store, other: Store) -> None:
    early, late = b"early\0", b"late" * 100_000
    await extend(store, "s", b"1", blob=early)
    point = await extend(store, "s", b"2", blob=early)
    await extend(store, "s", b"3", blob=late)
    _expect(await other.read_blob(_hash(late)), late)
    await store.fork("s", "fork", point)
    await store.delete("s")
    _expect([await other.read_blob(_hash(blob)) for blob in (early, late)], [early, None])
    _expect(await _bodies(other, "fork"), [b"1", b"2"])
    await store.delete("fork")
    _expect(await other.read_blob(_hash(early)), None)


@_check
async def a_deleted_session_starts_afresh_and_its_neighbours_are_untouched(store: Store, other: Store) -> None:
    for name in "s/child", "s":
        head = await extend(store, name, b"1", b"2", label="label")
        await store.index(name, 0, head, [(2, ["term"])])
    await other.delete("s")
    _expect(await _accepted(store.append("s", head, chained(head, [b"3"]))), False)
    _expect([info.session_id for info in await store.sessions("", 10)], ["s/child"])
    await extend(store, "s", b"new", b"new")
    _expect(await _bodies(store, "s"), [b"new", b"new"])
    _expect([await store.indexed(name) for name in ("s", "s/child")], [0, 2])
    _expect([await store.find(name, ["term"], 10) for name in ("s", "s/child")], [[], [2]])
    _expect([await store.locate(name, "label", 2, 10) for name in ("s", "s/child")], [[], [2, 1]])
