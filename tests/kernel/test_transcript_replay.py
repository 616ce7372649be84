"""Real sessions, replayed turn by turn over HTTP against a server that refuses what OpenAI refuses."""

import json
from collections import deque

import pytest

from foldline.cli.transcripts import read_transcript
from foldline.kernel import Agent, RuntimeKernel, Tool, ToolError
from foldline.runtime import AssistantMessage, CheckpointRecorded, ResultsPruned, ToolSpec, UserMessage
from foldline.runtime.intake import mend_history
from support.fake_chat import FakeChat
from support.fake_server import Response
from support.model import SUMMARY, logged

pytestmark = pytest.mark.anyio

FILES = ["pi-coding.jsonl", "claude-code-design.jsonl", "swe-agent-pandas.json", "openai-chat-airline.json"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Replay:
    """Plays the model's part and the tools' part of a transcript."""

    def __init__(self, messages, healthy):
        self.healthy = healthy
        self.left = deque(mend_history(messages))
        self.instructions = self.left.popleft().text if self.left[0].kind == "system" else ""
        self.results = []
        names = {call.name for m in self.left if isinstance(m, AssistantMessage) for call in m.calls}
        self.tools = [Tool(ToolSpec(name, "", '{"type":"object"}'), self.run, lambda _: {}) for name in sorted(names)]

    def reply(self, body):
        if "## Critical Context" in str(body["messages"][-1]["content"])[-400:]:
            return SUMMARY if self.healthy else Response(401, {"error": {"message": "No summaries."}})
        if not self.left or isinstance(self.left[0], UserMessage):
            return "(interrupted)"
        reply = self.left.popleft()
        self.results = [self.left.popleft() for _ in reply.calls]
        return AssistantMessage(reply.parts)

    async def run(self):
        result = self.results.pop(0)
        if result.is_error:
            raise ToolError(result.text)
        return list(result.parts)

    async def play(self, kernel, window):
        while self.left:
            prompt = self.left.popleft() if isinstance(self.left[0], UserMessage) else "Continue."
            if isinstance(prompt, UserMessage) and len(prompt.text) > window * 2:
                await kernel.import_messages("s", [prompt])  # No turn could hold it, so it joins the history.
                prompt = "Continue."
            assert (await kernel.process_turn("s", prompt)).status == "completed"


async def replayed(path, window, healthy=True):
    replay = Replay(read_transcript(path).messages, healthy)
    with FakeChat(replay.reply, window=window) as fake:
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
    assert await replayed(corpus / "transcripts" / name, window, healthy)


async def test_a_replayed_session_exports_whole(corpus):
    def gist(message):
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        return message["role"], message["content"] or "", [(call["name"], call["arguments"]) for call in calls]

    path = corpus / "transcripts" / "openai-chat-airline.json"
    exported = [gist(message) for message in await replayed(path, 16_000) if message["content"] != "(interrupted)"]
    assert exported == [gist(message) for message in json.loads(path.read_text())[1:]]
