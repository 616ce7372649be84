import time

import pytest

from foldline.providers import Fallback, ScriptedProvider
from foldline.providers.conformance import check_provider
from foldline.runtime import ProviderError, Thinking
from support.fake_anthropic import FakeAnthropic
from support.fake_calls import ask, obliging, shown, user
from support.fake_chat import FakeChat
from support.fake_responses import FakeResponses
from support.fake_server import Cut, Response

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
DOWN = ProviderError("Overloaded.", "capacity")


@pytest.fixture
def clock(monkeypatch):
    """Seconds to add to the time."""
    ahead, real_time = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real_time() + ahead[0])
    return ahead


def model(name, *failures):
    return ScriptedProvider([*failures, *[name] * 9], name=name)


async def test_it_goes_on_with_the_next_and_tries_the_first_again_ever_more_rarely(clock):
    first = model("first", DOWN, DOWN)
    chain, answers = Fallback(first, model("second")), []
    for clock[0] in (0, 9, 11, 30, 32, 33):
        answers.append(((await ask(chain)).text, len(first.requests)))
        assert chain.model == answers[-1][0]
    assert answers == [("second", 1), ("second", 1), ("second", 2), ("second", 2), ("first", 3), ("first", 4)]


async def test_a_wait_that_the_server_names_is_kept(clock):
    chain = Fallback(model("first", ProviderError("Later.", "rate_limit", retry_after=600)), model("second"))
    assert [(await ask(chain)).text for clock[0] in (0, 599, 601)] == ["second", "second", "first"]


@pytest.mark.parametrize("kind", ["auth", "bad_request", "context", "thinking"])
async def test_a_refusal_is_no_outage(kind):
    chain = Fallback(model("first", ProviderError("No.", kind)), model("second"))
    with pytest.raises(ProviderError, match="No"):
        await ask(chain)
    assert (await ask(chain)).text == "first"


async def test_when_all_are_down_each_is_tried_once_and_the_next_request_starts_over():
    chain = Fallback(model("a", DOWN, DOWN), Fallback(model("b", DOWN), model("c", DOWN)), cooldown=0)
    with pytest.raises(ProviderError, match="Overloaded"):
        await ask(chain)
    assert [len(provider.requests) for provider in chain.providers] == [1, 1, 1]
    assert (await ask(chain)).text == "b"


async def test_a_provider_that_is_resting_is_tried_before_giving_up():
    chain = Fallback(model("first", DOWN), ScriptedProvider(["second", DOWN]))
    assert [(await ask(chain)).text for _ in range(2)] == ["second", "first"]


async def test_the_next_provider_gets_no_foreign_thinking_and_readers_no_half_reply():
    with FakeResponses([[Thinking("Private."), "One"], Cut("Half of a reply, and no more.")]) as first:
        with FakeAnthropic(["Two"]) as second:
            chain = Fallback(first.provider(max_retries=0), second.provider())
            reply = await ask(chain, user("Hi"), await ask(chain), user("And?"), deltas=(deltas := []))
        assert (reply.text, shown(deltas), second.refusals) == ("Two", "Two", [])
    assert "Private" in str(first.requests[1]) and "Private" not in str(second.requests)


async def test_it_conforms_while_its_first_provider_is_down():
    with FakeChat(lambda body: Response(503), window=4000) as first, FakeAnthropic(obliging, window=4000) as second:
        await check_provider(Fallback(first.provider(max_retries=0), second.provider(), cooldown=3600))
    assert len(first.requests) == 1


async def test_it_needs_providers():
    with pytest.raises(ValueError, match="at least one"):
        Fallback()
    with pytest.raises(TypeError, match="from_name"):
        Fallback("openai:gpt-5")
