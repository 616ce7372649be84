"""Checks of appending and reading."""

from __future__ import annotations

import anyio

from foldline.kernel.stores.base import EMPTY, Blob, Head, Row, Store

from .harness import accepted, bodies_of, chained, check, expect, extend, sha256


@check
async def a_session_that_does_not_exist_reads_as_empty(store: Store, other: Store) -> None:
    expect(await store.head("s"), EMPTY)
    expect(await store.read("s", 1, 10), [])
    expect(await store.locate("s", "label", 10, 10), [])
    expect(await store.read_index("s", [0]), {})
    expect(await store.read_blob(sha256(b"none")), None)
    await store.delete("s")
    expect(await store.sessions("", 10), [])


@check
async def rows_come_back_byte_for_byte_and_outlast_closing(store: Store, other: Store) -> None:
    rows = chained(EMPTY, [b"{}", bytes(range(256)), b"x" * 1_000_000], "label")
    rows += chained(Head(3, rows[-1].digest), [b"%d" % n for n in range(1000)])
    await store.append("s", EMPTY, rows)
    expect(await other.read("s", 1, len(rows)), rows)
    await store.aclose()
    await store.open()
    expect(await store.head("s"), Head(len(rows), rows[-1].digest))
    expect(await store.read("s", 2, 4), rows[1:4])


@check
async def a_range_stays_inside_its_session(store: Store, other: Store) -> None:
    for name in "abc":
        await extend(store, name, name.encode(), label="label")
    expect([row.body for row in await store.read("b", 0, 2**40)], [b"b"])
    expect(await store.read("b", 2, 1), [])
    expect(await store.locate("b", "label", 2**40, 10), [1])


@check
async def an_append_on_a_stale_head_writes_nothing(store: Store, other: Store) -> None:
    stale = await extend(store, "s", b"1")
    head = await extend(other, "s", b"2")
    for wrong in EMPTY, stale, Head(head.count, stale.digest), Head(head.count + 1, head.digest):
        blobs = [Blob(wrong.count + 1, sha256(b"blob"), b"blob")]
        expect(await accepted(store.append("s", wrong, chained(wrong, [b"3", b"4"]), blobs)), False)
    expect(await accepted(store.append("absent", head, chained(head, [b"3"]))), False)
    expect(await store.head("s"), head)
    expect(await bodies_of(store, "s"), [b"1", b"2"])
    expect(await store.read_blob(sha256(b"blob")), None)
    expect([info.session_id for info in await store.sessions("", 10)], ["s"])


@check
async def of_racing_appends_one_wins_in_each_session(store: Store, other: Store) -> None:
    names = [f"s{n}" for n in range(12)]
    heads = dict.fromkeys(names, EMPTY) | {name: await extend(store, name, b"first") for name in names[::2]}
    winners: dict[str, list[bytes]] = {name: [] for name in names}

    async def race(writer: Store, name: str, body: bytes) -> None:
        if await accepted(writer.append(name, heads[name], chained(heads[name], [body, body]))):
            winners[name] += body, body

    async with anyio.create_task_group() as group:
        for name in names:
            for n, writer in enumerate([store, other, store, other]):
                group.start_soon(race, writer, name, b"%d" % n)
    for name in names:
        expect(len(winners[name]), 2)
        expect((await bodies_of(store, name))[heads[name].count :], winners[name])


@check
async def a_cancelled_caller_leaves_no_half_write_and_no_owner(store: Store, other: Store) -> None:
    owned = False
    with anyio.move_on_after(0):
        owned = await store.own("s")
    if owned:
        await store.release("s")
    with anyio.move_on_after(0):
        await store.append("s", EMPTY, chained(EMPTY, [b"1", b"2"]))
    await extend(store, "later", b"1")
    expect(await bodies_of(store, "s") in ([], [b"1", b"2"]), True)
    expect(await other.own("s"), True)


@check
async def labels_are_found_newest_first(store: Store, other: Store) -> None:
    long = "".join(sha256(b"%d" % n) for n in range(100))
    for label in "a", None, "b", "a", "a", long + "x", long + "y":
        await extend(store, "s", b"{}", label=label)
    expect(await other.locate("s", "a", 7, 10), [5, 4, 1])
    expect(await other.locate("s", "a", 4, 1), [4])
    expect(await other.locate("s", long + "x", 7, 10), [6])
    expect(await other.locate("s", "%", 7, 10), [])


@check
async def a_read_stops_after_the_row_that_passes_its_size(store: Store, other: Store) -> None:
    await extend(store, "s", *[b"x" * 10] * 5)
    for max_bytes, count in (0, 1), (9, 1), (10, 2), (29, 3), (30, 4), (1000, 5):
        expect(await other.read("s", 1, 10, max_bytes), (await store.read("s", 1, 10))[:count])
    expect([row.seq for row in await other.read("s", 3, 4, 1000)], [3, 4])


@check
async def skipped_rows_have_no_body_and_no_size(store: Store, other: Store) -> None:
    rows = chained(EMPTY, [b"1", b"x" * 100_000, b"3", b"y" * 100_000, b"5", b"6"], "label")
    await store.append("s", EMPTY, rows)
    wanted = [Row(row.seq, row.digest, b"", row.label) if row.seq in (2, 4) else row for row in rows]
    expect(await other.read("s", 1, 6, skip=[4, 2, 99]), wanted)
    expect(await other.read("s", 1, 6, 2, skip=(2, 4)), wanted[:5])
