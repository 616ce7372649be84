from __future__ import annotations

import harness  # isort: split

from typing import Annotated, Any

import aiosqlite
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessageChunk, AnyMessage
from langchain_core.runnables import RunnableConfig
from langchain_openai import ChatOpenAI
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.pregel._messages import _messages_delta_reducer
from pydantic import SecretStr


class DeltaState(AgentState[Any]):
    messages: Annotated[list[AnyMessage], DeltaChannel(_messages_delta_reducer)]


def _model(base_url: str) -> ChatOpenAI:
    return ChatOpenAI(model=harness.MODEL, base_url=base_url, api_key=SecretStr(harness.API_KEY), stream_usage=True)


def _thread(session: str) -> RunnableConfig:
    return {"configurable": {"thread_id": session}, "recursion_limit": 4 * harness.MOST_STEPS}


class LangGraph(harness.Peer):
    """langchain's create_agent with AsyncSqliteSaver. Variants:

    default  as documented
    delta    messages in the beta DeltaChannel
    resume   finish an interrupted run before starting the next turn
    """

    def __init__(self, setup: harness.Setup) -> None:
        super().__init__(setup)

        async def lookup(query: str) -> str:
            """Look something up."""
            return await setup.run_tool(query)

        middleware: list[Any] = []
        if setup.compact_at:
            middleware.append(
                SummarizationMiddleware(
                    _model(setup.summarizer_url),
                    trigger=("tokens", setup.compact_at),
                    keep=("messages", harness.KEEP_MESSAGES),
                )
            )
        self.connection = aiosqlite.connect(setup.store / "checkpoints.db")
        self.agent: Any = create_agent(
            _model(setup.base_url),
            [lookup],
            system_prompt=harness.INSTRUCTIONS,
            middleware=middleware,
            checkpointer=AsyncSqliteSaver(self.connection),
            state_schema=DeltaState if setup.variant == "delta" else None,
        )

    async def seed(self, session: str, history: harness.History) -> None:
        if history:
            messages = [{"role": role, "content": text, "id": text.split()[0]} for role, text in history]
            await self.agent.aupdate_state(_thread(session), {"messages": messages}, as_node="model")

    async def turn(self, session: str, text: str, on_text: harness.OnText) -> None:
        if self.setup.variant == "resume" and (await self.agent.aget_state(_thread(session))).next:
            await self.agent.ainvoke(None, _thread(session))
        request = {"messages": [{"role": "user", "content": text}]}
        async for chunk, metadata in self.agent.astream(request, _thread(session), stream_mode="messages"):
            if isinstance(chunk, AIMessageChunk) and metadata["langgraph_node"] == "model":
                on_text(chunk.text)

    async def close(self) -> None:
        await self.connection.close()


if __name__ == "__main__":
    harness.main(LangGraph)
