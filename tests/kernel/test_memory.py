"""What a kernel keeps in memory between turns."""

import gc
import tracemalloc

import pytest

from foldline.kernel import Agent, RuntimeKernel
from foldline.kernel.stores import SQLiteStore
from foldline.providers import OpenAIChat, ScriptedProvider
from foldline.runtime import Media, Text, UserMessage

pytestmark = pytest.mark.anyio

TEXT = "word " * 20_000  # A session with this takes about 240 KB.
ROOM_FOR_TEN = 2_500_000


class CountingStore(SQLiteStore):
    """Notes each session whose log is read from its start."""

    def __init__(self):
        super().__init__(":memory:")
        self.opened = []

    async def read(self, session_id, first, *rest):
        self.opened += [session_id] * (first == 1)
        return await super().read(session_id, first, *rest)


def kernel_with_room_for_ten():
    agent, store = Agent(ScriptedProvider(lambda request: "OK", context_window=10**7)), CountingStore()
    return RuntimeKernel(agent, store=store, memory_budget=ROOM_FOR_TEN), store


async def cold_turns(kernel, store, sessions, text="Hello"):
    store.opened.clear()
    for session in sessions:
        await kernel.process_turn(session, text)
    return len(store.opened)


async def test_of_sessions_that_are_visited_in_turn_only_the_surplus_starts_cold():
    kernel, store = kernel_with_room_for_ten()
    async with kernel:
        await cold_turns(kernel, store, "abcdefghijkl", TEXT)
        await cold_turns(kernel, store, "abcdefghijkl")
        for _ in range(3):
            assert 2 <= await cold_turns(kernel, store, "abcdefghijkl") <= 3


async def test_sessions_that_are_no_longer_used_give_way_to_those_that_are():
    kernel, store = kernel_with_room_for_ten()
    async with kernel:
        await cold_turns(kernel, store, "ABCDEFGHabcdefghijkl", TEXT)
        assert await cold_turns(kernel, store, "ABCDEFGH") == 8
        await cold_turns(kernel, store, "ABCDEFGH")
        assert await cold_turns(kernel, store, "ABCDEFGH") == 0


class Encoding(OpenAIChat):
    """Keeps its request encoded, as it would to send it."""

    async def generate(self, request, emit):
        self._body(request)
        return await ScriptedProvider(["OK"]).generate(request, emit)


@pytest.mark.parametrize(
    "history",
    [
        [UserMessage((Text("A short message."),))] * 200,
        [UserMessage((Text("plain words " * 400),))] * 8,
        [UserMessage((Text("短い言葉です。" * 300),))] * 8,
        [UserMessage((Text("mostly plain words " * 200 + "🙂"),))] * 8,
        [UserMessage((Text("Look."), Media("image/png", bytes(5000))))] * 8,
    ],
    ids=["short", "long", "japanese", "emoji", "image"],
)
async def test_idle_sessions_take_about_what_the_budget_says(history):
    budget = 1_500_000
    agent = Agent(Encoding("m", base_url="http://127.0.0.1:1", api_key="none", context_window=10**7))
    store = SQLiteStore(":memory:")
    async with RuntimeKernel(agent, store=store) as kernel:
        for session in range(20):
            await kernel.import_messages(f"s{session}", history)
        await kernel.process_turn("first", "Hello")
    async with RuntimeKernel(agent, store=store, memory_budget=budget) as kernel:
        tracemalloc.start()
        try:
            for session in range(20):
                await kernel.process_turn(f"s{session}", "Hello")
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert budget * 0.7 < held < budget * 1.15
