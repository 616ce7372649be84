"""Checks of who owns a session."""

from __future__ import annotations

from foldline.kernel.stores.base import Store

from .harness import check, expect, extend


@check
async def a_session_has_one_owner_until_it_is_released(store: Store, other: Store) -> None:
    expect([await store.own("s"), await store.own("s"), await other.own("s")], [True, False, False])
    expect(await other.own("s/child"), True)
    await extend(other, "s", b"reading and writing need no ownership")
    await store.release("s")
    expect([await other.own("s"), await store.own("s")], [True, False])


@check
async def closing_gives_up_that_stores_sessions_and_no_others(store: Store, other: Store) -> None:
    expect([await store.own("mine"), await other.own("theirs")], [True, True])
    await store.aclose()
    await store.open()
    expect(await other.own("mine"), True)
    expect(await store.own("theirs"), store is other)


@check
async def asking_who_is_owned_takes_nothing(store: Store, other: Store) -> None:
    expect([await store.own("mine"), await other.own("theirs")], [True, True])
    for asker in store, other:
        expect(await asker.owned(["mine", "free", "theirs", "mine"]), {"mine", "theirs"})
    expect(await store.owned([]), set())
    expect([await other.own("mine"), await other.own("free")], [False, True])
    await store.release("mine")
    expect(await other.owned(["mine", *map(str, range(1000))]), set())
