from types import SimpleNamespace

import httpx
import pytest

from foldline.runtime import LimitLearned, Media, ProviderError, Text, Thinking, UserMessage
from support.loops import AnthropicLoop
from support.model import chatter, logged

pytestmark = pytest.mark.anyio

GO = {"role": "user", "content": "Go"}
OVERFLOW = "This model's maximum context length is 4000 tokens. However, your messages resulted in 7000 tokens."
BODY = {"error": {"message": OVERFLOW, "code": "context_length_exceeded"}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def raised_by(client):
    response = httpx.Response(400, json=BODY, request=httpx.Request("POST", "http://127.0.0.1/v1"))
    error = RuntimeError("The request failed.")
    match client:
        case "openai" | "anthropic":
            return pytest.importorskip(client).BadRequestError("Error code: 400", response=response, body=BODY)
        case "foldline":
            return ProviderError(OVERFLOW, "context", window=4000)
        case "httpx":
            return httpx.HTTPStatusError("400", request=response.request, response=response)
        case "wrapped":
            error.__cause__ = raised_by("httpx")
        case "google":
            error.code, error.details = 400, BODY
        case "aws":
            error.response = {"ResponseMetadata": {"HTTPStatusCode": 400}, "Error": {"Message": OVERFLOW}}
        case "requests":
            error.response = SimpleNamespace(status_code=400, text=response.text)
        case "stream":
            error.body = BODY["error"]
    return error


@pytest.mark.parametrize(
    "client", ["foldline", "openai", "anthropic", "httpx", "wrapped", "google", "aws", "requests", "stream"]
)
async def test_a_clients_exception_teaches_the_window(kernel, client):
    session = kernel.attach("s", context_window=128_000)
    await session.append([*chatter(60), GO])
    await session.prepare()
    assert await session.recover(raised_by(client))
    await session.prepare()
    context = await kernel.read_context("s")
    assert context.context_window == 4000 and context.tokens < 3000


async def test_a_loop_recovers_from_a_window_that_is_smaller_than_it_was_told(kernel, loop_class):
    loop = loop_class(4000, recovers=True)
    session = kernel.attach("s", context_window=128_000, format=loop.format)
    await session.append(chatter(45))
    for _ in range(3):
        await session.append(GO)
        await loop.ask(session)
    assert len(loop.refusals) == 1 and await logged(kernel, LimitLearned)


async def test_thinking_that_is_refused_is_dropped(kernel):
    loop = AnthropicLoop(recovers=True)
    session = kernel.attach("s", context_window=8000, format="anthropic")
    await session.append(GO)
    await loop.ask(session, [Thinking("Hm."), "OK"])
    loop.fake.account = "another"
    await session.append(GO)
    await loop.ask(session)
    assert len(loop.refusals) == 1 and "signature" not in loop.last


async def test_an_image_is_withheld_only_for_as_long_as_that_may_help(kernel):
    session = kernel.attach("s", context_window=8000)
    await session.append(UserMessage((Text("Look"), Media("image/png", b"png"))))
    await session.prepare()
    assert await session.recover(400, b"Could not process image")
    assert "image_url" not in str(await session.prepare())
    assert not await session.recover(400, "Unknown parameter")
    assert "image_url" in str(await session.prepare())


async def test_a_server_that_takes_no_tools_is_offered_none(kernel):
    session = kernel.attach("s", context_window=8000)
    await session.append(GO)
    await session.prepare()
    assert await session.recover(400, {"error": "gemma does not support tools"})
    await session.prepare()
    assert session.tools == []


@pytest.mark.parametrize("refusal", [(KeyError("bug"),), (429, "Rate limit reached"), (401, "Bad key"), (500, "")])
async def test_what_has_no_remedy_changes_nothing(kernel, refusal):
    session = kernel.attach("s", context_window=8000)
    await session.append([*chatter(10), GO])
    before = await session.prepare()
    assert not await session.recover(*refusal)
    assert await session.prepare() == before


async def test_a_server_that_refuses_everything_is_given_up(kernel):
    session = kernel.attach("s", context_window=128_000, max_output_tokens=4000)
    await session.append([*chatter(60), GO])
    answers = [await session.prepare() and await session.recover(400, BODY) for _ in range(9)]
    assert answers[0] and False in answers
