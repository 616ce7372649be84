from __future__ import annotations

import harness  # isort: split

from collections.abc import AsyncIterable
from typing import Any

from pydantic_ai import Agent, Conversation, RunContext, UsageLimits
from pydantic_ai import messages as m
from pydantic_ai.capabilities import CompactionThreshold
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai_harness.compaction import FallbackCompaction, SummarizingCompaction
from pydantic_ai_harness.conversation_store import SqliteConversationStore
from pydantic_ai_harness.step_persistence import SqliteStepStore, StepPersistence, continue_run

# A Conversation carries its usage from run to run, so the default limit of 50 requests ends it at turn 26.
UNLIMITED = UsageLimits(request_limit=None)


def _model(base_url: str) -> OpenAIChatModel:
    return OpenAIChatModel(harness.MODEL, provider=OpenAIProvider(base_url=base_url, api_key=harness.API_KEY))


class PydanticAI(harness.Peer):
    """pydantic-ai with its official harness. Variants:

    default     SqliteConversationStore; load, run and save on every turn, as its README shows
    warm        the same, but the Conversation stays in memory between turns
    steps       message_history in memory, with StepPersistence on SQLite for crash recovery
    background  steps, with the experimental background compaction
    """

    def __init__(self, setup: harness.Setup) -> None:
        super().__init__(setup)

        async def lookup(query: str) -> str:
            """Look something up."""
            return await setup.run_tool(query)

        self.stepwise = setup.variant in ("steps", "background")
        self.store = SqliteConversationStore(database=setup.store / "conversations.db")
        self.live: dict[str, Conversation] = {}
        capabilities: list[Any] = []
        if self.stepwise:
            self.steps = SqliteStepStore(database=setup.store / "steps.db")
            capabilities.append(StepPersistence(store=self.steps))
        if setup.compact_at:
            strategy: Any = SummarizingCompaction(_model(setup.summarizer_url), keep_messages=harness.KEEP_MESSAGES)
            if setup.variant == "background":
                strategy = FallbackCompaction(
                    fallback_chain=[strategy], max_tokens=setup.compact_at, background_start=0.85
                )
            capabilities += [CompactionThreshold(tokens=setup.compact_at), strategy]
        self.agent = Agent(
            _model(setup.base_url), instructions=harness.INSTRUCTIONS, tools=[lookup], capabilities=capabilities
        )

    async def seed(self, session: str, history: harness.History) -> None:
        messages: list[m.ModelMessage] = [
            m.ModelRequest([m.UserPromptPart(text)]) if role == "user" else m.ModelResponse([m.TextPart(text)])
            for role, text in history
        ]
        conversation = Conversation(conversation_id=session, messages=messages)
        if self.stepwise:  # StepPersistence cannot be seeded; the first turn's snapshot stores the history.
            self.live[session] = conversation
        else:
            await self.store.save(conversation)

    async def _load(self, session: str) -> Conversation:
        if not self.stepwise:
            return await self.store.load(session) or Conversation(conversation_id=session)
        for run in reversed(await self.steps.list_runs(conversation_id=session)):
            try:
                return Conversation(conversation_id=session, messages=await continue_run(self.steps, run_id=run.run_id))
            except LookupError:  # That run never reached a settled step.
                continue
        return Conversation(conversation_id=session)

    async def turn(self, session: str, text: str, on_text: harness.OnText) -> None:
        async def on_events(_: RunContext[Any], events: AsyncIterable[m.AgentStreamEvent]) -> None:
            async for event in events:
                if isinstance(event, m.PartStartEvent) and isinstance(event.part, m.TextPart):
                    on_text(event.part.content)
                elif isinstance(event, m.PartDeltaEvent) and isinstance(event.delta, m.TextPartDelta):
                    on_text(event.delta.content_delta)

        # Popped, so that a failed or cancelled turn makes the next one reload from the store.
        before = self.live.pop(session, None) or await self._load(session)
        if self.stepwise:
            result = await self.agent.run(
                text, message_history=before.messages, conversation_id=session, event_stream_handler=on_events
            )
            after = Conversation(conversation_id=session, messages=result.all_messages())
        else:
            result = await self.agent.run(
                text, conversation=before, usage_limits=UNLIMITED, event_stream_handler=on_events
            )
            after = result.conversation
            await self.store.save(after)
        if self.setup.variant != "default":
            self.live[session] = after

    async def release(self, session: str) -> None:
        self.live.pop(session, None)


if __name__ == "__main__":
    harness.main(PydanticAI)
