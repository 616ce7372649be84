from __future__ import annotations

import harness  # isort: split

import os
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from typing import Any

import anyio

from foldline.kernel import Agent, ModelSummarizer, RuntimeKernel
from foldline.providers import Anthropic, OpenAIChat, OpenAIResponses
from foldline.runtime import CompactionPolicy, TextDelta

PROVIDERS = {"chat": OpenAIChat, "responses": OpenAIResponses, "anthropic": Anthropic}


class Foldline(harness.Peer):
    """Default settings. The variant is one of responses, anthropic, trio and postgres, or the default."""

    def __init__(self, setup: harness.Setup) -> None:
        super().__init__(setup)

        async def lookup(query: str) -> str:
            """Look something up."""
            return await setup.run_tool(query)

        def model(url: str) -> Any:
            provider = PROVIDERS.get(setup.variant, OpenAIChat)
            return provider(harness.MODEL, base_url=url, api_key=harness.API_KEY, context_window=setup.window)

        policy = CompactionPolicy(high_water=setup.compact_at) if setup.compact_at else CompactionPolicy()
        summarizer = ModelSummarizer(model(setup.summarizer_url))
        agent = Agent(model(setup.base_url), harness.INSTRUCTIONS, [lookup], policy, summarizer)
        store = os.environ["BENCH_DATABASE"] if setup.variant == "postgres" else setup.store / "sessions.db"
        self.kernel = RuntimeKernel(agent, store=store)
        self.stack = AsyncExitStack()

    @staticmethod
    def run(variant: str, entry: Callable[[], Coroutine[Any, Any, harness.Json]]) -> harness.Json:
        return anyio.run(entry, backend="trio" if variant == "trio" else "asyncio")

    async def gather(self, jobs: Sequence[Callable[[], Coroutine[Any, Any, None]]]) -> None:
        async with anyio.create_task_group() as group:
            for job in jobs:
                group.start_soon(job)

    async def open(self) -> None:
        await self.stack.enter_async_context(self.kernel)

    async def seed(self, session: str, history: harness.History) -> None:
        await self.kernel.import_messages(session, [{"role": role, "content": text} for role, text in history])

    async def turn(self, session: str, text: str, on_text: harness.OnText) -> None:
        async with self.kernel.stream_turn(session, text) as stream:
            async for update in stream:
                if isinstance(update, TextDelta):
                    on_text(update.text)

    async def close(self) -> None:
        await self.stack.aclose()


if __name__ == "__main__":
    harness.main(Foldline)
