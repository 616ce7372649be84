"""Real sessions, replayed turn by turn over HTTP against a server that refuses what OpenAI refuses."""

import json

import pytest

from foldline.cli.transcripts import read_transcript
from foldline.kernel import Agent, RuntimeKernel
from foldline.runtime import CheckpointRecorded, ResultsPruned, ToolResult
from support.fake_chat import FakeChat
from support.fake_server import Response
from support.model import SUMMARY, logged
from support.replay import Replay

pytestmark = pytest.mark.anyio

FILES = ["pi-coding.jsonl", "claude-code-design.jsonl", "swe-agent-pandas.json", "openai-chat-airline.json"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def replayed(path, window, healthy=True):
    def answer(body):
        if "## Critical Context" not in str(body["messages"][-1]["content"])[-400:]:
            return replay.reply()
        return SUMMARY if healthy else Response(401, {"error": {"message": "No summaries."}})

    replay = Replay(read_transcript(path).messages)
    with FakeChat(answer, window=window) as fake:
        async with RuntimeKernel(Agent(fake.provider(), replay.instructions, replay.tools), store=":memory:") as kernel:
            await replay.play(kernel, window)
            await kernel.verify_session("s")
            assert fake.refusals == []
            assert window > 16_000 or await logged(kernel, CheckpointRecorded | ResultsPruned)
            return await kernel.export_messages("s")


@pytest.mark.parametrize("healthy", [True, False], ids=["healthy", "failing"])
@pytest.mark.parametrize("window", [8000, 32_000, 128_000])
@pytest.mark.parametrize("name", FILES)
async def test_no_request_is_refused(corpus, name, window, healthy):
    path = corpus / "transcripts" / name
    results = {message["content"] for message in await replayed(path, window, healthy) if message["role"] == "tool"}
    assert results >= {m.text for m in read_transcript(path).messages if isinstance(m, ToolResult) and m.text}


async def test_a_replayed_session_exports_whole(corpus):
    def gist(message):
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        return message["role"], message["content"] or "", [(call["name"], call["arguments"]) for call in calls]

    path = corpus / "transcripts" / "openai-chat-airline.json"
    exported = [gist(message) for message in await replayed(path, 16_000) if message["content"] != "(interrupted)"]
    assert exported == [gist(message) for message in json.loads(path.read_text())[1:]]
