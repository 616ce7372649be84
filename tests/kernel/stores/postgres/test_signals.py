import anyio
import pytest

from foldline.kernel.stores import PostgresStore
from foldline.kernel.stores.contract import opened
from support.postgres import CONNECTIONS, drop_connections, eventually, sql

pytestmark = pytest.mark.anyio


async def test_equal_empty_and_large_signals_from_two_senders_arrive_whole_and_in_order(database):
    sizes = [0, 0, 1, 1, 5849, 5850, 5851, 20_000, 20_000, 1_000_000]
    heard = []

    async def send(store, letter):
        for size in sizes:
            await store.signal(letter * (size + 1))

    async with opened(PostgresStore(database)) as receiver, opened(PostgresStore(database)) as one:
        receiver.listen(heard.append)
        async with opened(PostgresStore(database)) as other, anyio.create_task_group() as group:
            group.start_soon(send, one, b"a")
            group.start_soon(send, other, b"b")
        await eventually(lambda: len(heard) == 2 * len(sizes))
        await one.signal(b"", receiver.address)
        await eventually(lambda: heard[-1] == b"")
    for letter in b"a", b"b":
        assert [message for message in heard if message[:1] == letter] == [letter * (size + 1) for size in sizes]


async def test_signals_flow_again_after_the_connections_are_lost(url):
    heard = []
    async with opened(PostgresStore(url)) as receiver, opened(PostgresStore(url)) as sender:
        receiver.listen(heard.append)
        drop_connections(url)
        listening = f"SELECT count(*) {CONNECTIONS} AND query LIKE 'LISTEN%' AND state = 'idle'"
        await eventually(lambda: sql(url, listening) == [(2,)])
        await sender.signal(b"stop")
        await eventually(lambda: heard == [b"stop"])


async def test_channels_cannot_be_known_without_reading_the_schema(database):
    channels = set()
    for _ in range(2):
        sql(database, "DROP SCHEMA IF EXISTS foldline CASCADE")
        async with opened(PostgresStore(database)):
            latest = f"SELECT query {CONNECTIONS} AND query LIKE 'LISTEN%' ORDER BY backend_start DESC"
            channels.add(sql(database, latest)[0][0].partition(";")[0])
    assert len(channels) == 2


async def test_a_receiver_that_raises_still_gets_the_next_signal(database, caplog):
    heard = []
    async with opened(PostgresStore(database)) as receiver, opened(PostgresStore(database)) as sender:
        receiver.listen(lambda message: heard.append(int(message)))
        for message in b"not a number", b"1":
            await sender.signal(message)
        await eventually(lambda: heard == [1])
    assert "could not be handled" in caplog.text
