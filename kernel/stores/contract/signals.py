"""Checks of signals. A store whose data cannot be shared has nobody to send them to."""

from __future__ import annotations

import anyio

from foldline.kernel.stores.base import Store

from .harness import check, expect

_PATIENCE_SECONDS = 10


class _Inbox:
    def __init__(self, store: Store) -> None:
        self._messages: list[bytes] = []
        self._arrival = anyio.Event()
        store.listen(self._receive)

    def _receive(self, message: bytes) -> None:
        self._messages.append(message)
        self._arrival.set()

    async def take(self, count: int) -> list[bytes]:
        """All that has arrived, once that is `count` messages or it is plain that no more will come."""
        with anyio.move_on_after(_PATIENCE_SECONDS):
            while len(self._messages) < count:
                self._arrival = anyio.Event()
                await self._arrival.wait()
        messages, self._messages = self._messages, []
        return messages


@check
async def signals_of_any_size_reach_the_other_store_in_order(store: Store, other: Store) -> None:
    mine = _Inbox(store)
    if store is other:
        await store.signal(b"unheard")
        expect(await mine.take(0), [])
        return
    theirs = _Inbox(other)
    expect(store.address != other.address, True)
    messages = [b"", bytes(range(256)) * 2000, *(b"%d" % n for n in range(100))]
    for n, message in enumerate(messages):
        await store.signal(message, other.address if n % 3 else None)
    expect(await theirs.take(len(messages)), messages)
    await other.signal(b"reply", store.address)
    expect(await mine.take(1), [b"reply"])


@check
async def a_signal_for_a_store_that_is_gone_is_dropped(store: Store, other: Store) -> None:
    if store is other:
        await store.signal(b"unheard", store.address)
        return
    before, address = _Inbox(other), other.address
    await store.signal(b"first")
    expect(await before.take(1), [b"first"])
    await other.aclose()
    await store.signal(b"missed", address)
    await store.signal(b"missed")
    await other.open()
    after = _Inbox(other)
    await store.signal(b"last", other.address)
    heard = await after.take(1)
    if heard[-1:] != [b"last"]:  # A signal that was still on its way may reach the store when it opens again.
        heard += await after.take(1)
    expect((heard[-1:], await before.take(0)), ([b"last"], []))
