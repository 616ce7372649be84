from __future__ import annotations

import harness  # isort: split

from typing import Any

from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool
from openai import AsyncOpenAI


class OpenAIAgents(harness.Peer):
    """openai-agents with SQLiteSession. Its compaction needs the Responses API, so there is none here."""

    def __init__(self, setup: harness.Setup) -> None:
        super().__init__(setup)

        @function_tool
        async def lookup(query: str) -> str:
            """Look something up."""
            return await setup.run_tool(query)

        model = OpenAIChatCompletionsModel(harness.MODEL, AsyncOpenAI(base_url=setup.base_url, api_key=harness.API_KEY))
        self.agent = Agent(name="bench", instructions=harness.INSTRUCTIONS, model=model, tools=[lookup])
        self.sessions: dict[str, SQLiteSession] = {}

    def _session(self, session: str) -> SQLiteSession:
        if session not in self.sessions:
            self.sessions[session] = SQLiteSession(session, self.setup.store / "sessions.db")
        return self.sessions[session]

    async def seed(self, session: str, history: harness.History) -> None:
        items: list[Any] = [{"role": role, "content": text} for role, text in history]
        await self._session(session).add_items(items)

    async def turn(self, session: str, text: str, on_text: harness.OnText) -> None:
        run = Runner.run_streamed(self.agent, text, session=self._session(session), max_turns=harness.MOST_STEPS)
        async for event in run.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                on_text(event.data.delta)

    async def release(self, session: str) -> None:
        self.sessions.pop(session).close()

    async def close(self) -> None:
        for session in list(self.sessions):
            await self.release(session)


if __name__ == "__main__":
    harness.main(OpenAIAgents)
