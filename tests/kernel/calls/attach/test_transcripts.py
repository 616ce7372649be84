"""Real sessions, run through `attach` in each format, with a restart between every call and its result."""

from collections import deque

import pytest

from foldline.cli.transcripts import read_transcript
from foldline.kernel import ContextBudgetExhausted, RuntimeKernel
from foldline.runtime import (
    AssistantMessage,
    CheckpointRecorded,
    ResultsPruned,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    UserMessage,
)
from support.model import logged

pytestmark = pytest.mark.anyio

FILES = ["pi-coding.jsonl", "claude-code-design.jsonl", "swe-agent-pandas.json", "openai-chat-airline.json"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def play_until_a_call(session, loop, left):
    while left:
        message = left.popleft()
        if isinstance(message, AssistantMessage):
            parts = [part for part in message.parts if isinstance(part, Text | ToolCall) and part != Text("")]
            if isinstance((await session.history(last=1))[0], AssistantMessage):
                await session.append({"role": "user", "content": "Continue."})
            await loop.ask(session, [Thinking("Let me see."), *(parts or ["(interrupted)"])])
            if message.calls:
                return
        elif isinstance(message, ToolResult):
            await session.append(message)
        elif isinstance(message, UserMessage):
            try:
                await session.append(loop.write([UserMessage(message.parts, message.kind)]))
            except ContextBudgetExhausted:  # No request could hold it, so it joins the history.
                await session.append([message, {"role": "user", "content": "Continue."}])


@pytest.mark.parametrize("window", [8000, 32_000])
@pytest.mark.parametrize("name", FILES)
async def test_no_request_is_refused(corpus, tmp_path, name, window, loop_class):
    messages = read_transcript(corpus / "transcripts" / name).messages
    loop, left = loop_class(window), deque(messages)
    while left:
        async with RuntimeKernel(store=tmp_path / "db") as kernel:
            await play_until_a_call(kernel.attach("s", context_window=window, format=loop.format), loop, left)
        del loop.requests[:]
    async with RuntimeKernel(store=tmp_path / "db") as kernel:
        await kernel.verify_session("s")
        assert window > 16_000 or await logged(kernel, CheckpointRecorded | ResultsPruned)
        results = [event.text for event in await logged(kernel, ToolResult) if "outcome unknown" not in event.text]
    assert loop.refusals == []
    assert results == [m.text for m in messages if isinstance(m, ToolResult) and "outcome unknown" not in m.text]
