from decimal import Decimal

import pytest
from genai_prices import Usage as PricedUsage
from genai_prices import calc_price

from foldline.kernel import Agent, NotFound, RuntimeKernel, ToolContext
from foldline.providers import ScriptedProvider
from foldline.runtime import AssistantMessage, Text, ToolCall, Usage

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
THOUSAND = Usage(1000)


def served(model, vendor, usage=THOUSAND, address="", first=None):
    replies = [AssistantMessage((part,), usage) for part in ([first] if first else []) + [Text("OK")] * 9]
    provider = ScriptedProvider(replies, name=f"{model} at {address}/v1/chat" if address else model)
    provider.model, provider.vendor = model, vendor
    return provider


async def dollars_per_million(provider):
    async with RuntimeKernel(Agent(provider), store=":memory:") as kernel:
        await kernel.process_turn("s", "Go")
        return await kernel.read_cost("s") * 1000


@pytest.mark.parametrize(
    ("model", "vendor", "address", "listed_at"),
    [
        ("gpt-4o", "openai", "", "openai"),
        ("gpt-4o", "openai-compatible", "gateway.test", "openai"),
        ("openai/gpt-oss-120b", "openrouter", "", "openrouter"),
        ("openai/gpt-oss-120b", "groq", "", "groq"),
        ("gpt-oss-120b", "openai-compatible", "api.cerebras.ai", "cerebras"),
        ("gemini-2.5-flash", "gemini", "", "google"),
        ("google/gemini-2.5-flash", "vertex", "", "google"),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", "bedrock", "", "aws"),
    ],
)
async def test_the_price_is_that_of_the_vendor_that_served_the_model(model, vendor, address, listed_at):
    listed = calc_price(PricedUsage(input_tokens=1000), model.removeprefix("google/"), provider_id=listed_at)
    assert await dollars_per_million(served(model, vendor, address=address)) == listed.total_price * 1000 > 0


async def test_a_local_model_costs_nothing():
    assert await dollars_per_million(served("deepseek-r1", "ollama")) == 0


@pytest.mark.parametrize("model", ["deepseek-r1", "gpt-oss-120b"])
async def test_an_open_model_on_an_unknown_server_is_not_given_a_hosted_price(model):
    with pytest.raises(NotFound, match="vendor="):
        await dollars_per_million(served(model, "openai-compatible", address="127.0.0.1:9000"))


@pytest.mark.parametrize(("for_an_hour", "dollars"), [(0, 5), (1000, 8)])
async def test_cache_writes_are_priced_by_how_long_they_last(for_an_hour, dollars):
    usage = Usage(1000, cache_write_tokens=1000, cache_write_1h_tokens=for_an_hour)
    assert await dollars_per_million(served("claude-opus-5-6", "anthropic", usage)) == dollars


async def test_the_listed_sessions_add_up_to_what_was_spent():
    helper = served("gpt-4o", "openai")
    main = served("gpt-4o", "openai", first=ToolCall("c1", "get_help"))

    async def get_help(context: ToolContext) -> str:
        """Ask another agent."""
        return await context.delegate(Agent(helper, name="helper"), "Help.")

    async with RuntimeKernel(Agent(main, tools=[get_help]), store=":memory:") as kernel:
        await kernel.process_turn("s", "Go")
        await kernel.fork_session("s", "fork")
        assert await kernel.read_cost("fork") == 0
        await kernel.process_turn("fork", "More")
        await kernel.fork_session("fork", "fork of a fork")
        await kernel.process_turn("s", "More")
        total = sum([await kernel.read_cost(session.session_id) for session in await kernel.list_sessions()])
    assert (len(main.requests), len(helper.requests), total) == (4, 1, 5 * Decimal("0.0025"))
