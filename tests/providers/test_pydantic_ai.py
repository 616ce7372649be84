"""`PydanticAI`, with pydantic-ai's own test models, and with its real model classes against the strict fakes."""

import json
import threading

import anyio
import pytest
from pydantic_ai.models import test as test_models
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.function import DeltaThinkingPart, FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from foldline.kernel import Agent, ExtractiveSummarizer, RuntimeKernel
from foldline.providers import PydanticAI
from foldline.providers.conformance import check_provider
from foldline.runtime import ModelSettings, ProviderError, TextDelta, Thinking, ThinkingDelta
from support.fake_anthropic import FakeAnthropic
from support.fake_calls import CALL, PDF, PICTURE, ask, assistant, obliging, result, shown, user
from support.fake_chat import FakeChat
from support.fake_responses import FakeResponses
from support.fake_server import Cut, Response, Stream

pytestmark = [pytest.mark.slow, pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
KEY = "hush-hush-key"
MODELS = {FakeChat: "gpt-4o", FakeResponses: "gpt-6-luna", FakeAnthropic: "claude-opus-5-6"}


def wrapped(fake, **options):
    name, options = MODELS[type(fake)], {"context_window": fake.window, "max_output_tokens": 500, **options}
    if isinstance(fake, FakeAnthropic):
        service = AnthropicProvider(base_url=fake.url.removesuffix("/v1"), api_key=KEY)
        return PydanticAI(AnthropicModel(name, provider=service), **options)
    service = OpenAIProvider(base_url=fake.url, api_key=KEY)
    if isinstance(fake, FakeChat):
        return PydanticAI(OpenAIChatModel(name, provider=service), **options)
    return PydanticAI(OpenAIResponsesModel(name, provider=service, settings={"openai_store": False}), **options)


def lookup(query: str) -> str:
    """Look something up."""
    return "High tide is at noon. " * 30


async def test_its_test_model_calls_the_agents_tool_and_answers():
    agent = Agent(PydanticAI(test_models.TestModel(call_tools=["lookup"]), context_window=8000), tools=[lookup])
    async with RuntimeKernel(agent, store=":memory:") as kernel:
        turn = await kernel.process_turn("s", "When is high tide?")
    assert "High tide is at noon." in turn.text and turn.usage.input_tokens


async def test_instructions_settings_and_deltas_pass_through():
    seen = []

    async def stream(messages, info):
        seen.append(info)
        yield {0: DeltaThinkingPart(content="Hm")}
        yield {0: DeltaThinkingPart(content="m.")}
        yield "Ye"
        yield "s."

    provider = PydanticAI(FunctionModel(stream_function=stream), model_settings={"seed": 1, "temperature": 1})
    settings = ModelSettings(temperature=0)
    await ask(provider, instructions="Be brief.", settings=settings, max_output_tokens=9, deltas=(deltas := []))
    assert deltas == [ThinkingDelta("Hm"), ThinkingDelta("m."), TextDelta("Ye"), TextDelta("s.")]
    assert seen[0].instructions == "Be brief."
    assert seen[0].model_settings.items() >= {"seed": 1, "temperature": 0, "max_tokens": 9}.items()


async def test_a_real_model_class_conforms(fake_class):
    with fake_class(obliging, window=4000) as fake:
        await check_provider(wrapped(fake))
    assert len(fake.refusals) == 1


@pytest.mark.parametrize("server", [FakeResponses, FakeAnthropic])
async def test_signed_thinking_goes_back_across_a_restart_and_not_across_a_fold(server, tmp_path):
    def script(body):
        asked = "Look it up" in json.dumps((body.get("messages") or body["input"])[-1])
        return [Thinking("Private thought."), CALL if asked else "Done."]

    with server(script) as fake:
        for fold in (False, False, True):
            agent = Agent(wrapped(fake), "Be brief.", [lookup], summarizer=ExtractiveSummarizer())
            async with RuntimeKernel(agent, store=tmp_path / "log.db") as kernel:
                if fold:
                    assert (await kernel.compact_session("s")).kind == "compacted"
                assert (await kernel.process_turn("s", "Look it up.")).text == "Done."
    assert [json.dumps(body).count("Private thought") for body in fake.requests] == [0, 1, 2, 3, 0, 1]
    assert fake.refusals == []


async def test_media_is_sent_and_cached_tokens_are_counted():
    with FakeAnthropic() as fake:
        reply = await ask(wrapped(fake), user("See", PICTURE), assistant(CALL), result(CALL, PDF))
    sent = json.dumps(fake.requests[0])
    assert "iVBORyBwaXhlbHM=" in sent and "JVBERi0xLjc=" in sent and "cache_control" in sent
    assert reply.usage.cached_tokens == reply.usage.input_tokens // 2 > 0


async def test_a_broken_stream_is_retracted_and_asked_for_again(fake_class, waits):
    with fake_class([Cut("The first attempt, which is lost."), "Second"]) as fake:
        reply = await ask(wrapped(fake), deltas=(deltas := []))
    assert reply.text == shown(deltas) == "Second"


@pytest.mark.parametrize(
    ("status", "message", "kind", "attempts"),
    [
        (400, "prompt is too long: 9000 tokens > 8000 maximum", "context", 1),
        (400, "That makes no sense.", "bad_request", 1),
        (401, f"Bad key {KEY}", "auth", 1),
        (429, "Slow down.", "rate_limit", 2),
        (529, "Overloaded", "capacity", 2),
        (None, "", "connection", 2),
    ],
)
async def test_errors_are_classified_and_hold_no_key(fake_class, status, message, kind, attempts, waits):
    with fake_class(lambda body: Response(status, fake.error(message))) as fake, pytest.raises(ProviderError) as raised:
        await ask(wrapped(fake, max_retries=1))
    error = raised.value
    assert (error.kind, len(fake.requests), error.window) == (kind, attempts, 8000 if kind == "context" else None)
    assert KEY not in str(error) and error.__context__ is None


async def test_a_silent_model_is_given_up_on():
    with FakeChat([Stream([never := threading.Event()])]) as fake, anyio.fail_after(20):
        with pytest.raises(ProviderError, match="idle_timeout="):
            await ask(wrapped(fake, idle_timeout=0.05, max_retries=0))
        never.set()


async def test_the_window_is_known_from_the_models_name_and_never_guessed():
    with FakeResponses() as fake:
        limits = await wrapped(fake, context_window=None).limits()
    assert (limits.context_window, limits.price_step) == (922_000, 272_000)
    assert (await PydanticAI(test_models.TestModel(profile={"context_window": 5000})).limits()).context_window == 5000
    with pytest.raises(ProviderError, match="context_window="):
        await PydanticAI("test").limits()
