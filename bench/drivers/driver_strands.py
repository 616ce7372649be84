from __future__ import annotations

import harness  # isort: split

from typing import Any

from openai import AsyncOpenAI
from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager, SummarizingConversationManager
from strands.context_manager import ContextManager, Offload
from strands.models.openai import OpenAIModel
from strands.session import FileSessionManager, SnapshotSessionManager
from strands.storage import LocalFileStorage

THRESHOLD = 0.85


class Strands(harness.Peer):
    """strands-agents, one live Agent for each session and a shared OpenAI client. Variants:

    default  SnapshotSessionManager and ContextManager, which it now recommends
    message  the same, saving after every message
    legacy   FileSessionManager and SummarizingConversationManager, both deprecated
    """

    def __init__(self, setup: harness.Setup) -> None:
        super().__init__(setup)

        @tool
        async def lookup(query: str) -> str:
            """Look something up."""
            return await setup.run_tool(query)

        self.lookup = lookup
        self.window = int((setup.compact_at or 10**8) / THRESHOLD)
        client = AsyncOpenAI(base_url=setup.base_url, api_key=harness.API_KEY)
        self.model = OpenAIModel(client=client, model_id=harness.MODEL, context_window_limit=self.window)
        self.agents: dict[str, Agent] = {}

    def _open(self, session: str, messages: Any = None) -> tuple[Agent, Any]:
        options = self._legacy(session) if self.setup.variant == "legacy" else self._recommended(session)
        agent = Agent(self.model, messages, [self.lookup], harness.INSTRUCTIONS, callback_handler=None, **options)
        return agent, options["session_manager"]

    def _summarizer(self) -> OpenAIModel:
        # No shared client: the legacy manager calls its summarizer on another thread's event loop.
        client_args = {"base_url": self.setup.summarizer_url, "api_key": harness.API_KEY}
        return OpenAIModel(client_args=client_args, model_id=harness.MODEL, context_window_limit=10**6)

    def _recommended(self, session: str) -> dict[str, Any]:
        context: Any = False
        if self.setup.compact_at:
            summarize = Offload.summarize("*", {"model": self._summarizer()})
            strategy = summarize.when(context_utilization=THRESHOLD, preserve_recent=harness.KEEP_MESSAGES)
            context = ContextManager(strategies=[strategy])
        storage = LocalFileStorage(str(self.setup.store))
        when: Any = "message" if self.setup.variant == "message" else "invocation"
        manager = SnapshotSessionManager(session, storage=storage, save_latest_on=when)
        return {"session_manager": manager, "context_manager": context}

    def _legacy(self, session: str) -> dict[str, Any]:
        manager: Any = NullConversationManager()
        if self.setup.compact_at:
            manager = SummarizingConversationManager(
                preserve_recent_messages=harness.KEEP_MESSAGES,
                summarization_agent=Agent(self._summarizer(), callback_handler=None),
                proactive_compression={"compression_threshold": THRESHOLD},
            )
        return {"session_manager": FileSessionManager(session, str(self.setup.store)), "conversation_manager": manager}

    async def seed(self, session: str, history: harness.History) -> None:
        agent, manager = self._open(session, [{"role": role, "content": [{"text": text}]} for role, text in history])
        if isinstance(manager, SnapshotSessionManager):
            await manager.save_snapshot(agent, is_latest=True)
        self.agents[session] = agent

    async def turn(self, session: str, text: str, on_text: harness.OnText) -> None:
        if session not in self.agents:
            self.agents[session], _ = self._open(session)
        async for event in self.agents[session].stream_async(text):
            if "data" in event:
                on_text(event["data"])

    async def release(self, session: str) -> None:
        del self.agents[session]


if __name__ == "__main__":
    harness.main(Strands)
