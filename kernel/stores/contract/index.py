"""Checks of the search index."""

from __future__ import annotations

import anyio

from foldline.kernel.stores.base import Head, Store

from .harness import check, expect, extend


@check
async def index_pages_are_put_replaced_and_removed_in_one_session(store: Store, other: Store) -> None:
    head = await extend(store, "s", b"1")
    pages = {0: b"root", 1: b"", 2**63 - 1: bytes(range(256)) * 400} | {n << 40: b"%d" % n for n in range(1, 2000)}
    expect(await store.read_index("s", [0]), {})
    expect(await store.write_index("s", head, None, pages), True)
    expect(await store.write_index("t", await extend(store, "t", b"1"), None, {0: b"other", 5: b"other"}), True)
    expect(await other.read_index("s", [5, *pages]), pages)
    await extend(store, "s", b"2")
    expect(await other.write_index("s", head, b"root", {0: b"new", 1: None, 2: b"added", 5: None}), True)
    expect(await store.read_index("s", [0, 0, 1, 2, 5]), {0: b"new", 2: b"added"})
    expect([await store.read_index("s", []), await store.read_index("t", [5])], [{}, {5: b"other"}])


@check
async def an_index_write_that_is_out_of_date_does_nothing(store: Store, other: Store) -> None:
    head = await extend(store, "s", b"1")
    expect(await store.write_index("s", head, b"", {1: b"late"}), False)
    expect(await store.write_index("s", head, None, {0: b"root"}), True)
    for through, root in (head, None), (head, b"old"), (Head(1, bytes(32)), b"root"), (Head(2, head.digest), b"root"):
        expect(await other.write_index("s", through, root, {0: None, 1: b"late"}), False)
    expect(await other.write_index("absent", head, None, {0: b"late"}), False)
    expect([await store.read_index(name, [0, 1]) for name in ("s", "absent")], [{0: b"root"}, {}])


@check
async def of_racing_index_writes_one_wins(store: Store, other: Store) -> None:
    head = await extend(store, "s", b"1")
    winners = []

    async def race(writer: Store, n: int) -> None:
        if await writer.write_index("s", head, None, {0: b"%d" % n, n: b"mine"}):
            winners.append({0: b"%d" % n, n: b"mine"})

    async with anyio.create_task_group() as group:
        for n in range(1, 7):
            group.start_soon(race, (store, other)[n % 2], n)
    expect(winners, [await store.read_index("s", range(7))])
