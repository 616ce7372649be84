"""A kernel shields its commits, and still no blocked server outlasts its caller's timeout."""

import asyncio

import anyio
import psycopg
import pytest

from foldline.kernel import Agent, RuntimeKernel
from foldline.kernel.stores.postgres import client
from foldline.providers import ScriptedProvider

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("inside", [True, False], ids=["a turn", "the whole kernel"])
async def test_a_timeout_ends_while_the_server_is_still_blocked(url, inside, monkeypatch):
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 3600)
    timed_out = asyncio.Event()

    async def application():
        with anyio.CancelScope() as whole:
            async with RuntimeKernel(Agent(ScriptedProvider(lambda request: "OK")), store=url) as kernel:
                await kernel.process_turn("s", "Hello")
                db.execute("LOCK foldline.events")
                with anyio.CancelScope() as turn:
                    (turn if inside else whole).deadline = anyio.current_time() + 0.2
                    await kernel.process_turn("s", "Again")
                if turn.cancelled_caught:
                    timed_out.set()
        if whole.cancelled_caught:
            timed_out.set()

    with psycopg.connect(url) as db:
        task = asyncio.create_task(application())
        with anyio.move_on_after(20) as waited:
            await timed_out.wait()
    await task
    assert not waited.cancelled_caught
