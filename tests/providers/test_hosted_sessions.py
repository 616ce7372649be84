"""Whole sessions with real models' names, against fakes that keep those models' and their vendors' rules."""

import enum
import json
from dataclasses import dataclass

import pytest
from msgspec import structs

from foldline.kernel import Agent, ExtractiveSummarizer, RuntimeKernel, TurnFailed
from foldline.providers import Fallback
from foldline.runtime import CheckpointRecorded, ModelSettings, ResultsPruned, Text, Thinking, ToolCall
from support.fake_anthropic import FakeAnthropic
from support.fake_calls import PDF, PICTURE
from support.fake_chat import FakeChat
from support.fake_responses import FakeResponses
from support.fake_server import Response, require

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
SUMMARY = "\n".join(
    f"## {heading}\nPlanting pears in the orchard."
    for heading in ("Goal", "Progress", "Key Decisions", "Next Steps", "Critical Context")
)
PLANT = ToolCall("call_1", "plant", '{"tree":{"kind":"pear"},"rows":[]}')


class Kind(enum.Enum):
    PEAR = "pear"


@dataclass
class Tree:
    kind: Kind


def plant(tree: Tree, rows: list) -> str:
    """Plant a tree."""
    return "Planted. " * 300


def last_of(body):
    return json.dumps((body.get("messages") or body["input"])[-1])


def gardener(body):
    if "Next Steps" in last_of(body):
        return SUMMARY
    if "Plant one" in last_of(body):
        return [Thinking("Hmm."), Text(f"{body['model']} is planting.", '{"phase":"commentary"}'), PLANT]
    return [Thinking("Hmm."), '{"kind": "pear"}']


@pytest.mark.parametrize(
    ("server", "model", "vendor"),
    [
        (FakeResponses, "gpt-6.3-astra", "openai"),
        (FakeChat, "gpt-4o", "openai"),
        (FakeAnthropic, "claude-opus-5-6", "anthropic"),
        (FakeAnthropic, "claude-haiku-4-5", "anthropic"),
        (FakeChat, "anthropic/claude-opus-5.6", "openrouter"),
        (FakeChat, "gemini-flash-latest", "gemini"),
        (FakeChat, "magistral-medium-latest", "mistral"),
        (FakeChat, "openai/gpt-oss-120b", "groq"),
        (FakeChat, "deepseek-v4-pro", "deepseek"),
        (FakeChat, "qwen3", "ollama"),
    ],
)
async def test_tools_files_settings_typed_output_and_a_fold_meet_no_refusal(server, model, vendor):
    settings = ModelSettings(temperature=0.25, top_p=0.9, top_k=9, seed=1, reasoning_effort="minimal")
    with server(gardener, model=model, vendor=vendor) as fake:
        agent = Agent(fake.provider(context_window=100_000), "Be brief.", [plant], settings=settings)
        async with RuntimeKernel(agent, store=":memory:") as kernel:
            await kernel.process_turn("s", ["Plant one.", PDF])
            await kernel.process_turn("s", "Plant one.")
            assert (await kernel.compact_session("s")).kind == "compacted"
            await kernel.process_turn("s", "Plant one.")
            assert (await kernel.process_turn("s", "Which?", output_type=Tree)).output == Tree(Kind.PEAR)
    summaries = [body for body in fake.requests if "Next Steps" in last_of(body)]
    assert fake.refusals == [] and summaries and not any("temperature" in body for body in summaries)


async def test_phase_and_namespace_outlive_the_dropping_of_thinking():
    call = structs.replace(PLANT, labels='{"namespace":"orchard"}')
    with FakeResponses([[Thinking("Hmm."), Text("Pflanzen, für Sie.", '{"phase":"commentary"}'), call]]) as fake:
        async with RuntimeKernel(store=":memory:") as kernel:
            for instructions in ("Be brief.", "Be kind."):
                await kernel.process_turn("s", "Go.", agent=Agent(fake.provider(), instructions, [plant]))
    sent = json.dumps(fake.requests[-1])
    assert fake.refusals == [] and "Hmm" not in sent and "commentary" in sent and "orchard" in sent


async def test_a_file_that_is_refused_in_words_that_do_not_name_it_strands_no_session(fake_class):
    def text_only(body):
        require("iVBOR" not in json.dumps(body), "Invalid 'messages[0]'.")
        return "OK"

    with fake_class(text_only) as fake:
        async with RuntimeKernel(Agent(fake.provider()), store=":memory:") as kernel:
            for prompt in (["See.", PICTURE], "Never mind.", "Still there?"):
                assert (await kernel.process_turn("s", prompt)).text == "OK"
    assert len(fake.refusals) == 1


async def test_a_call_that_groq_rejects_is_fed_back():
    report = {"message": "missing properties: 'tree'", "code": "tool_use_failed"}
    report["failed_generation"] = '{"name": "plant", "arguments": {}}'
    with FakeChat([Response(400, {"error": report}), PLANT, "Done."], vendor="groq") as fake:
        async with RuntimeKernel(Agent(fake.provider(), tools=[plant]), store=":memory:") as kernel:
            assert (await kernel.process_turn("s", "Go.")).text == "Done."
    assert "missing properties" in json.dumps(fake.requests[1]) and fake.refusals == []


async def test_a_session_folds_before_the_price_steps_up():
    history = [{"role": role, "content": "pear " * 5000} for role in ("user", "assistant") * 11]
    with FakeAnthropic(model="claude-haiku-5-5", window=1_000_000) as fake:
        agent = Agent(fake.provider(), summarizer=ExtractiveSummarizer())
        async with RuntimeKernel(agent, store=":memory:") as kernel:
            await kernel.import_messages("s", history)
            assert (await kernel.process_turn("s", "Go.")).usage.input_tokens < 100_000


async def test_an_outage_moves_a_session_to_a_smaller_model_and_back():
    down = []
    with (
        FakeAnthropic(lambda body: Response(529) if down else gardener(body), model="claude-opus-5-6") as first,
        FakeResponses(gardener, model="gpt-6-luna", window=3000) as second,
    ):
        chain = Fallback(first.provider(max_retries=0), second.provider(), cooldown=0)
        agent = Agent(chain, tools=[plant], summarizer=ExtractiveSummarizer())
        async with RuntimeKernel(agent, store=":memory:") as kernel:
            for _ in range(6):
                await kernel.process_turn("s", "Plant one.")
            down.append(True)
            assert (await kernel.process_turn("s", "Plant one.")).status == "completed"
            down.clear()
            await kernel.process_turn("s", "Plant one.")
            events = await kernel.read_events("s")
            down.append(True)
            second.script = lambda body: Response(402)
            with pytest.raises(TurnFailed, match="402"):
                await kernel.process_turn("s", "Go.")
    models = [event.model for event in events if event.type == "agent_configured"]
    assert (models[0], models[1], models[-1]) == ("claude-opus-5-6", "gpt-6-luna", "claude-opus-5-6")
    assert any(isinstance(event, CheckpointRecorded | ResultsPruned) for event in events)
    assert first.refusals == second.refusals == []
