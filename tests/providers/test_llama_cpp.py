"""Sessions on a real llama.cpp server, whose model is tiny and slow. It calls a tool only after a few examples."""

import json
import random
from dataclasses import replace

import pytest

from foldline.kernel import Agent, ExtractiveSummarizer, RuntimeKernel
from foldline.providers import Anthropic, OpenAIChat, OpenAIResponses
from foldline.runtime import CheckpointRecorded, LimitLearned, ProviderError, TextDelta, ToolResult, count_tokens
from support.fake_calls import shown

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
every_api = pytest.mark.parametrize("api", [OpenAIChat, OpenAIResponses, Anthropic])
WINDOW = 2048
WORDS = ["river", "stone", "cloud", "field", "light", "house", "road", "wind", "tree", "boat", "hill", "rain"]


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"18C and sun in {city}"


def examples():
    for city in ("Oslo", "Rome", "Lima", "Cairo"):
        call = {"name": "get_weather", "arguments": json.dumps({"city": city})}
        yield {"role": "user", "content": f"Weather in {city}?"}
        yield {"role": "assistant", "tool_calls": [{"id": city, "type": "function", "function": call}]}
        yield {"role": "tool", "tool_call_id": city, "content": "12C, rain"}
        yield {"role": "assistant", "content": f"It is 12C with rain in {city}."}


def notes(seed, words):
    return f"Note {seed}: " + " ".join(random.Random(seed).choices(WORDS, k=words))


def watched(api, url, cap, **options):
    """A provider that keeps the errors that the server gave it."""

    class Watched(api):
        async def generate(self, request, emit):
            try:
                return await super().generate(request, emit)
            except ProviderError as error:
                errors.append(error)
                raise

    errors = []
    return Watched("smol", base_url=url, max_output_tokens=cap, extra_body={"temperature": 0}, **options), errors


async def ask_for_the_weather(kernel):
    await kernel.import_messages("s", examples())
    async with kernel.stream_turn("s", "Weather in Paris?") as stream:
        updates = [update async for update in stream]
    result = [event for event in await kernel.read_events("s") if isinstance(event, ToolResult)][-1]
    assert result.text == "18C and sun in Paris"
    assert stream.turn.status == "completed"
    assert sum(isinstance(update, TextDelta) for update in updates) > 1
    assert shown(updates) == stream.turn.text


@every_api
async def test_each_api_finds_the_window_calls_a_tool_and_streams_its_answer(llama_url, api):
    provider, errors = watched(api, llama_url, 40)
    async with RuntimeKernel(Agent(provider, tools=[get_weather]), store=":memory:") as kernel:
        await ask_for_the_weather(kernel)
        assert (await kernel.read_context("s")).context_window == WINDOW
    assert errors == []


@every_api
async def test_each_api_recovers_from_a_real_overflow(llama_url, api):
    provider, errors = watched(api, llama_url, 16, context_window=8 * WINDOW)
    history = [{"role": ("user", "assistant")[at % 2], "content": notes(at, 300)} for at in range(8)]
    async with RuntimeKernel(Agent(provider, summarizer=ExtractiveSummarizer()), store=":memory:") as kernel:
        await kernel.import_messages("s", history)
        turn = await kernel.process_turn("s", "Say hello.")
        assert (await kernel.read_context("s")).context_window == WINDOW
        assert (await kernel.export_messages("s"))[:8] == history
    assert [(error.kind, error.window) for error in errors] == [("context", WINDOW)]
    assert turn.text and turn.context_compaction_outcome.kind == "compacted"


async def test_a_session_takes_in_three_windows_across_a_tool_call_an_overflow_and_a_restart(llama_url, tmp_path):
    """This model is asked for summaries and cannot write one. That is slow, so after the restart it is not asked."""
    provider, errors = watched(OpenAIChat, llama_url, 32, context_window=8 * WINDOW)
    agent, store = Agent(provider, tools=[get_weather]), tmp_path / "sessions.db"
    prompts = [f"{notes(at, 780)}\nSay OK." for at in range(8)]
    assert sum(map(count_tokens, prompts)) > 3 * WINDOW

    async with RuntimeKernel(agent, store=store) as kernel:
        await ask_for_the_weather(kernel)
        turns = [await kernel.process_turn("s", prompt) for prompt in prompts[:3]]
    assert ("context", WINDOW) in [(error.kind, error.window) for error in errors]

    async with RuntimeKernel(replace(agent, summarizer=ExtractiveSummarizer()), store=store) as kernel:
        assert (await kernel.read_context("s")).context_window == WINDOW
        turns += [await kernel.process_turn("s", prompt) for prompt in prompts[3:]]
        await kernel.verify_session("s")
        events, exported = await kernel.read_events("s"), await kernel.export_messages("s")
    assert {turn.status for turn in turns} == {"completed"}
    assert sum(isinstance(event, CheckpointRecorded) for event in events) >= 3
    assert any(isinstance(event, LimitLearned) for event in events)
    assert [message["content"] for message in exported if message.get("content") in prompts] == prompts
