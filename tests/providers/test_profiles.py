"""What each vendor and model is sent: settings, caching and thinking summaries, and its window and price step."""

import json

import anyio
import httpx
import pytest
from genai_prices.data_snapshot import get_snapshot

from foldline.providers import from_name
from foldline.runtime import ModelSettings, ProviderError, Request
from support.fake_anthropic import FakeAnthropic
from support.fake_calls import LOOKUP, PDF, ask, assistant, user
from support.fake_chat import FakeChat
from support.fake_responses import FakeResponses
from support.fake_server import Refusal, require

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
ALL = ModelSettings(
    temperature=0, top_p=0.5, top_k=5, stop_sequences=["END"], seed=7, presence_penalty=1, frequency_penalty=1
)
FIELDS = {"temperature", "top_p", "top_k", "stop", "stop_sequences", "seed", "random_seed"}


async def sent(server, model, vendor=None, *messages, options=None, **fields):
    with server(model=model, vendor=vendor) as fake:
        await ask(fake.provider(context_window=100_000, **options or {}), *messages, **fields)
    [body] = fake.requests
    return body


async def limits(name, **options):
    silent = httpx.AsyncClient(transport=httpx.MockTransport(lambda request: httpx.Response(404)))
    return await from_name(name, http_client=silent, **options).limits()


@pytest.mark.parametrize(
    ("server", "model", "vendor", "fields"),
    [
        (FakeResponses, "gpt-6-luna", "openai", ""),
        (FakeResponses, "gpt-5.4", "openai", "temperature top_p"),
        (FakeResponses, "gpt-4o", "openai", "temperature top_p"),
        (FakeChat, "gpt-4o", "openai", "temperature top_p stop seed"),
        (FakeChat, "o3", None, "seed"),
        (FakeAnthropic, "claude-opus-5-6", "anthropic", "stop_sequences"),
        (FakeAnthropic, "claude-haiku-4-5", "anthropic", "temperature top_k stop_sequences"),
        (FakeChat, "mistral-large-latest", "mistral", "temperature top_p top_k stop random_seed"),
        (FakeChat, "claude-opus-5-distill", "ollama", "temperature top_p top_k stop seed"),
    ],
)
async def test_a_model_is_sent_the_settings_that_it_takes_and_no_others(server, model, vendor, fields):
    assert (await sent(server, model, vendor, settings=ALL)).keys() & FIELDS == set(fields.split())


@pytest.mark.parametrize(("server", "model"), [(FakeResponses, "gpt-6-luna"), (FakeAnthropic, "claude-opus-5-6")])
async def test_a_temperature_that_would_be_refused_is_left_out_with_one_warning(server, model, caplog):
    with server(model=model) as fake:
        provider = fake.provider(extra_body={"temperature": 0})
        await ask(provider)
        await ask(provider)
        with pytest.raises(Refusal, match="temperature"):
            fake.check({**fake.requests[0], "temperature": 0}, fake.headers[0])
    assert fake.refusals == [] and caplog.text.count("does not take temperature") == 1


async def test_sampling_depends_on_whether_the_model_reasons():
    def settings(effort):
        return ModelSettings(temperature=0, reasoning_effort=effort)

    assert "temperature" in await sent(FakeResponses, "gpt-6-luna", settings=settings("none"))
    assert "temperature" not in await sent(FakeResponses, "gpt-5.4", settings=settings("low"))
    assert "temperature" in await sent(FakeAnthropic, "claude-sonnet-4-6", settings=settings("low"))
    thinking = {"extra_body": {"thinking": {"type": "adaptive"}}}
    assert "temperature" not in await sent(FakeAnthropic, "claude-sonnet-4-6", options=thinking, settings=ALL)


@pytest.mark.parametrize(
    ("server", "model", "asked", "given"),
    [
        (FakeResponses, "gpt-6.3-astra", "none", "low"),
        (FakeResponses, "gpt-5", "max", "high"),
        (FakeResponses, "gpt-4o", "low", None),
        (FakeAnthropic, "claude-sonnet-4-6", "xhigh", "max"),
        (FakeAnthropic, "claude-haiku-4-5", "low", None),
        (FakeAnthropic, "unheard-of", "ultra", "ultra"),
    ],
)
async def test_an_effort_becomes_the_nearest_that_the_model_has(server, model, asked, given):
    settings = ModelSettings(reasoning_effort=asked)
    body = await sent(server, model, options={"reasoning_effort": "medium"}, settings=settings)
    assert (body.get("reasoning") or body.get("output_config") or {}).get("effort") == given


async def test_settings_may_differ_between_requests_that_share_a_memo(fake_class):
    with fake_class() as fake:
        provider, memo = fake.provider(), {}
        for settings in (ModelSettings(temperature=0.5), None):
            await ask(provider, settings=settings, memo=memo)
    assert [body.get("temperature") for body in fake.requests] == [0.5, None]


async def test_a_setting_that_an_unknown_model_refuses_is_left_out_but_a_wrong_value_is_an_error():
    def script(body):
        require("top_k" not in body, "Unrecognized request argument supplied: top_k")
        require(body["temperature"] <= 1, "temperature: range: 0..1")
        return "OK"

    with FakeChat(script) as fake:
        provider = fake.provider()
        await ask(provider, settings=ModelSettings(temperature=1, top_k=5))
        with pytest.raises(ProviderError, match="range"):
            await ask(provider, settings=ModelSettings(temperature=2, top_k=5))
    assert len(fake.requests) == 3


@pytest.mark.parametrize(
    "wrong",
    [{"temperature": -1}, {"temperature": "0"}, {"top_p": float("nan")}, {"stop_sequences": "END"}, {"seed": True}],
)
async def test_a_setting_that_no_model_could_take_is_refused_at_once(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
        ModelSettings(**wrong)


async def test_thinking_summaries_are_asked_for_only_where_they_are_hidden():
    assert (await sent(FakeResponses, "gpt-6-luna"))["reasoning"] == {"summary": "auto"}
    assert "reasoning" not in await sent(FakeResponses, "gpt-4o")
    assert (await sent(FakeAnthropic, "claude-opus-5-6"))["thinking"] == {"type": "adaptive", "display": "summarized"}
    assert "thinking" not in await sent(FakeAnthropic, "claude-opus-4-8")
    off = {"extra_body": {"thinking": {"type": "disabled"}}}
    assert (await sent(FakeAnthropic, "claude-opus-5", options=off))["thinking"] == {"type": "disabled"}
    assert "include_thoughts" in json.dumps(await sent(FakeChat, "gemini-flash-latest", "gemini"))
    assert "extra_body" not in await sent(FakeChat, "gemini-3.5-flash", "gemini", options={"reasoning_effort": "low"})


async def test_an_organization_that_may_not_have_summaries_goes_on_without_them():
    def script(body):
        require("reasoning" not in body, "Your organization must be verified to generate reasoning summaries.")
        return "OK"

    with FakeResponses(script, model="gpt-6-luna") as fake:
        provider = fake.provider()
        assert [(await ask(provider)).text for _ in range(2)] == ["OK", "OK"]
    assert len(fake.refusals) == 1


@pytest.mark.parametrize("model", ["anthropic/claude-sonnet-4.5", "~anthropic/claude-haiku-latest"])
async def test_claude_through_openrouter_gets_both_breakpoints(model):
    body = await sent(FakeChat, model, "openrouter", instructions="Be brief.")
    assert body["cache_control"] == body["messages"][0]["content"][0]["cache_control"] == {"type": "ephemeral"}
    off = {"extra_body": {"cache_control": None}}
    assert "cache_control" not in json.dumps(await sent(FakeChat, model, "openrouter", options=off, instructions="Hi"))
    assert "cache_control" not in json.dumps(await sent(FakeChat, "qwen/qwen3", "openrouter", instructions="Hi"))


async def test_a_transcript_that_is_summarized_once_is_not_written_to_the_cache():
    assert "cache_control" not in await sent(FakeAnthropic, "m", None, user("Text"), user("Sum up"), purpose="summary")


@pytest.mark.parametrize(("model", "in_input"), [("gpt-6.2-sol", True), ("gpt-6.3-astra", True), ("gpt-6-luna", False)])
async def test_the_newest_gpts_get_their_instructions_inside_the_cached_prefix(model, in_input):
    with FakeResponses(model=model) as fake:
        provider, setup = fake.provider(), {"instructions": "Be brief.", "tools": [LOOKUP], "cache_key": "k"}
        await ask(provider, **setup)
        state, _ = await provider.compact(Request([user("Hi"), assistant("Yes?")], **setup), None)
        await ask(provider, native=state, **setup)
    assert (fake.requests[0]["input"][0]["content"] == "Be brief.") == in_input
    assert [json.dumps(body).count("Be brief.") for body in fake.requests] == [1, 1, 1]


@pytest.mark.parametrize(
    ("server", "vendor", "key"),
    [(FakeResponses, "openai", "k"), (FakeChat, "openai", "k"), (FakeChat, "mistral", "k"), (FakeChat, "groq", None)],
)
async def test_the_cache_key_goes_to_those_that_take_one(server, vendor, key):
    assert (await sent(server, "m", vendor, cache_key="k")).get("prompt_cache_key") == key


async def test_mistral_gets_a_pdf_as_a_document_url():
    part = (await sent(FakeChat, "m", "mistral", user(PDF)))["messages"][0]["content"][0]
    assert (part["document_url"], part["document_name"]) == ("data:application/pdf;base64,JVBERi0xLjc=", "report.pdf")
    with FakeChat(vendor="mistral") as fake, pytest.raises(ProviderError, match="Input tag"):
        await ask(fake.provider(vendor=None), user(PDF))


@pytest.mark.parametrize(
    ("name", "window", "step"),
    [
        ("gemini:gemini-flash-latest", 1_000_000, None),
        ("gemini:models/gemini-pro-latest", 1_000_000, 200_000),
        ("vertex:google/gemini-2.5-pro", 1_000_000, 200_000),
        ("bedrock:us.anthropic.claude-opus-4-1-20250805-v1:0", 200_000, None),
        ("bedrock:arn:aws:bedrock:us-east-1:1:inference-profile/global.anthropic.claude-haiku-5-5", 1_000_000, 100_000),
        ("bedrock:openai.gpt-5.6-sol", 922_000, 272_000),
        ("anthropic:claude-opus-4-6@20260205", 1_000_000, None),
        ("anthropic:claude-opus-4-20250514", 200_000, None),
        ("openrouter:anthropic/claude-sonnet-4.6", 1_000_000, None),
        ("azure:gpt-6-luna", 922_000, 272_000),
        ("openai:chatgpt-4o-latest", 128_000, None),
        ("openai:gpt-5.3-chat-latest", 128_000, None),
    ],
)
async def test_aliases_and_cloud_ids_have_their_models_window_and_price_step(name, window, step):
    found = await limits(name, base_url="http://cloud.test/v1")
    assert (found.context_window, found.price_step) == (window, step)


@pytest.mark.slow
async def test_the_price_steps_are_those_in_genai_prices():
    ours, theirs = {}, {}
    for vendor in get_snapshot().providers:
        for model in vendor.models if vendor.id in ("openai", "anthropic", "google", "aws", "x-ai") else ():
            prices = model.prices[-1].prices if isinstance(model.prices, list) else model.prices
            retired = "1.5" in model.id
            if (tiers := getattr(prices.input_mtok, "tiers", None)) and not retired:
                found = await limits(f"openai:{model.id}", base_url="http://gateway.test/v1", context_window=10**6)
                ours[model.id], theirs[model.id] = round(found.price_step or 0, -1), round(tiers[0].start, -1)
    assert ours == theirs and len(ours) > 30


@pytest.mark.parametrize(("window", "warnings"), [(4096, 1), (32_768, 0)])
async def test_ollamas_small_default_window_is_pointed_out_once(window, warnings, caplog):
    with FakeChat(vendor="ollama") as fake:
        fake.pages["/api/ps"] = {"models": [{"name": "fake:latest", "context_length": window}]}
        provider = fake.provider()
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(provider.limits)
        assert (await provider.limits()).context_window == window
        await provider.aclose()
    assert caplog.text.count("OLLAMA_CONTEXT_LENGTH") == warnings
