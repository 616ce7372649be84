"""The three frameworks with Foldline's adapters. The log is the only store. A variant is FRAMEWORK[,high]."""

from __future__ import annotations

import harness  # isort: split

from collections.abc import Sequence
from typing import Any

from foldline.kernel import ModelSummarizer, RuntimeKernel
from foldline.providers import OpenAIChat
from foldline.runtime import CompactionPolicy

WINDOW = 128_000


class PydanticAI:
    def __init__(self, kernel: Any, base_url: str, tool: Any, options: harness.Json) -> None:
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        from foldline.integrations.pydantic_ai import FoldlineCapability

        model = OpenAIChatModel(harness.MODEL, provider=OpenAIProvider(base_url=base_url, api_key=harness.API_KEY))
        capability = FoldlineCapability(kernel, **options)
        self.agent = Agent(model, instructions=harness.INSTRUCTIONS, tools=[tool], capabilities=[capability])
        self.stored = capability.messages

    async def turn(self, session: str, text: str, on_text: harness.OnText) -> None:
        async with self.agent.run_stream(text, conversation_id=session) as result:
            async for piece in result.stream_text(delta=True, debounce_by=None):
                on_text(piece)


class LangGraph:
    def __init__(self, kernel: Any, base_url: str, tool: Any, options: harness.Json) -> None:
        from langchain.agents import create_agent
        from langchain_openai import ChatOpenAI

        from foldline.integrations.langchain import FoldlineMiddleware

        model = ChatOpenAI(model=harness.MODEL, base_url=base_url, api_key=harness.API_KEY, stream_usage=True)
        middleware = FoldlineMiddleware(kernel, **options)
        self.agent = create_agent(model, [tool], system_prompt=harness.INSTRUCTIONS, middleware=[middleware])
        self.stored = middleware.messages

    async def turn(self, session: str, text: str, on_text: harness.OnText) -> None:
        config = {"configurable": {"thread_id": session}}
        async for chunk, metadata in self.agent.astream({"messages": text}, config, stream_mode="messages"):
            if metadata["langgraph_node"] == "model":
                on_text(chunk.text)


class OpenAIAgents:
    def __init__(self, kernel: Any, base_url: str, tool: Any, options: harness.Json) -> None:
        from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
        from openai import AsyncOpenAI

        from foldline.integrations.openai_agents import FoldlineSession

        model = OpenAIChatCompletionsModel(harness.MODEL, AsyncOpenAI(base_url=base_url, api_key=harness.API_KEY))
        self.agent = Agent(name="bench", instructions=harness.INSTRUCTIONS, model=model, tools=[function_tool(tool)])
        self.run, self.session = Runner.run_streamed, lambda name: FoldlineSession(kernel, name, **options)

    async def stored(self, session: str) -> Sequence[object]:
        return await self.session(session).get_items()

    async def turn(self, session: str, text: str, on_text: harness.OnText) -> None:
        log = self.session(session)
        async for event in self.run(log.wrap(self.agent), text, session=log).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                on_text(event.data.delta)


FRAMEWORKS = {"pydantic_ai": PydanticAI, "langgraph": LangGraph, "openai_agents": OpenAIAgents}


class Adapted(harness.Peer):
    """The size at which the others summarize is the soft mark, where a fold starts, or with `high` the high mark."""

    def __init__(self, setup: harness.Setup) -> None:
        super().__init__(setup)

        async def lookup(query: str) -> str:
            """Look something up."""
            return await setup.run_tool(query)

        name, _, mark = setup.variant.partition(",")
        policy = CompactionPolicy(**{f"{mark or 'soft'}_water": setup.compact_at} if setup.compact_at else {})
        writer = OpenAIChat(
            harness.MODEL, base_url=setup.summarizer_url, api_key=harness.API_KEY, context_window=WINDOW
        )
        options = {"context_window": WINDOW, "policy": policy, "summarizer": ModelSummarizer(writer)}
        self.kernel = RuntimeKernel(store=setup.store / "sessions.db")
        self.framework = FRAMEWORKS[name](self.kernel, setup.base_url, lookup, options)

    async def open(self) -> None:
        await self.kernel.open()

    async def seed(self, session: str, history: harness.History) -> None:
        await self.kernel.import_messages(session, [{"role": role, "content": text} for role, text in history])

    async def turn(self, session: str, text: str, on_text: harness.OnText) -> None:
        await self.framework.turn(session, text, on_text)

    async def stored(self, session: str) -> Sequence[object]:
        return await self.framework.stored(session)

    async def close(self) -> None:
        await self.kernel.aclose()


if __name__ == "__main__":
    harness.main(Adapted)
