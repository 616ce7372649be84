"""What the contract cannot say about signals: other processes, and the sockets themselves."""

import os
import signal
import tempfile
from pathlib import Path

import anyio
import pytest

from foldline.kernel.stores import SQLiteStore
from foldline.kernel.stores.contract import extend, opened
from foldline.kernel.stores.sqlite import signals

pytestmark = pytest.mark.anyio

ECHO = """
        from foldline.kernel.stores.sqlite import signals
        signals._ROOT = signals.Path({root!r})
        send, receive = anyio.create_memory_object_stream(1000)
        async with opened(store):
            store.listen(send.send_nowait)
            print(store.address)
            async for message in receive:
                await store.signal(message[::-1])"""


@pytest.fixture
def folder(monkeypatch):
    """Where the sockets go, in this test alone."""
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        monkeypatch.setattr(signals, "_ROOT", Path(root))
        yield Path(root, f"foldline-{os.geteuid()}")


@pytest.fixture
def echo(spawn, folder):
    """Starts a process that sends back each message reversed, and gives it with its address."""

    def start(path):
        process = spawn(path, ECHO.format(root=str(folder.parent)))
        return process, process.stdout.readline().strip()

    return start


@pytest.fixture
def inbox():
    send, receive = anyio.create_memory_object_stream(1000)
    with send, receive:
        yield send.send_nowait, receive.receive


async def test_signals_cross_processes_on_a_long_path_and_only_within_one_store(tmp_path, echo, inbox, folder):
    path = tmp_path / ("long" * 50) / "sessions.db"
    path.parent.mkdir()
    deliver, receive = inbox
    strays = []
    async with opened(SQLiteStore(path)) as store, opened(SQLiteStore(tmp_path / "other.db")) as stranger:
        store.listen(deliver)
        stranger.listen(strays.append)
        _, address = echo(path)
        large = os.urandom(10_000_000)
        await store.signal(large, address)
        await store.signal(b"ab")
        with anyio.fail_after(20):
            assert [await receive(), await receive()] == [large[::-1], b"ba"]
        assert folder.stat().st_mode & 0o777 == 0o700
        assert all(file.is_file() for file in path.parent.iterdir())
    assert strays == []


async def test_a_stuck_receiver_holds_up_nobody_and_a_dead_ones_socket_is_cleared(path, echo, inbox, folder):
    deliver, receive = inbox
    async with opened(SQLiteStore(path)) as store, opened(SQLiteStore(path)) as other:
        other.listen(deliver)
        stuck, address = echo(path)
        stuck.send_signal(signal.SIGSTOP)
        with anyio.fail_after(20):
            for _ in range(12):
                await store.signal(bytes(1_000_000), address)
            await store.signal(b"through")
            assert await receive() == b"through"
        stuck.kill()
        stuck.wait()
        await other.signal(b"unheard")
        assert [file.name[-16:] for file in folder.iterdir()] == [other.address]
    assert list(folder.iterdir()) == []


async def test_a_signal_sent_just_before_closing_arrives(path, inbox, folder):
    deliver, receive = inbox
    async with opened(SQLiteStore(path)) as other:
        other.listen(deliver)
        async with opened(SQLiteStore(path)) as store:
            await store.signal(b"unheard", "../no address")
            await store.signal(bytes(500_000))
        with anyio.fail_after(20):
            assert await receive() == bytes(500_000)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_receiver_that_raises_gets_the_next_signal(path, inbox, folder, caplog):
    deliver, receive = inbox
    async with opened(SQLiteStore(path)) as store, opened(SQLiteStore(path)) as other:
        other.listen(lambda message: deliver(int(message)))
        for message in b"no number", b"7":
            await store.signal(message)
        with anyio.fail_after(20):
            assert await receive() == 7
    assert "ValueError" in caplog.text


async def test_a_folder_that_others_can_enter_is_not_used_and_the_store_still_works(path, folder, caplog):
    folder.mkdir()
    folder.chmod(0o777)
    async with opened(SQLiteStore(path)) as store:
        store.listen(print)
        await store.signal(b"unheard")
        assert (await extend(store, "s", b"{}")).count == 1
        assert list(folder.iterdir()) == []
    assert caplog.text.count("cannot reach other processes") == 1
