"""Real exchanges with llama.cpp, played back."""

import itertools
import json
import random

import httpx
import pytest

from foldline.providers import Anthropic, OpenAIChat, OpenAIResponses
from foldline.runtime import ProviderError
from support.fake_calls import ask, shown

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
apis = pytest.mark.parametrize("api", ["chat", "responses", "messages"])
PROVIDERS = {"chat": OpenAIChat, "responses": OpenAIResponses, "messages": Anthropic}


async def play(path, chunks, status=200):
    """The reply, or the kind of the error."""

    async def content():
        for chunk in chunks:
            yield chunk

    def answer(request):
        return httpx.Response(status, headers={"content-type": "text/event-stream"}, content=content())

    asked = json.loads(path.with_suffix(".request.json").read_text())["body"]
    provider = PROVIDERS[path.name.partition("_")[0]](
        "smol",
        base_url="http://llama.test/v1",
        context_window=256 if "overflow" in path.name else 2048,
        max_output_tokens=asked.get("max_tokens") or asked.get("max_output_tokens"),
        max_retries=0,
        http_client=httpx.AsyncClient(transport=httpx.MockTransport(answer)),
    )
    try:
        reply = await ask(provider, deltas=(deltas := []))
    except ProviderError as error:
        return error.kind
    assert shown(deltas) == reply.text
    return reply


@apis
async def test_each_capture_means_what_it_should(corpus, api):
    async def outcome(name, suffix="sse", status=200):
        path = corpus / f"llama-cpp-wire/{api}_{name}_stream.{suffix}"
        return await play(path, [path.read_bytes()], status)

    for name in ("text", "after_tool_result"):
        reply = await outcome(name)
        assert reply.text and reply.usage.input_tokens and reply.usage.output_tokens
    called = await outcome("tool_call")
    assert (called.finish, json.loads(called.calls[0].arguments).keys()) == ("stop", {"city"})
    cut = [(await outcome(name)).finish for name in ("max_tokens", "tool_call_truncated", "overflow_generation")]
    assert cut == ["length", "length", "window"]
    assert await outcome("shared_kv_full_a") == "capacity"
    assert await outcome("overflow_prompt", "json", 400) == "context"


@apis
async def test_a_capture_reads_the_same_however_its_bytes_are_split(corpus, api):
    paths, rng = sorted(corpus.glob(f"llama-cpp-wire/{api}_*.sse")), random.Random(0)
    assert len(paths) == 8
    for path in paths:
        data = path.read_bytes()
        whole = await play(path, [data])
        for cuts in (range(1, len(data)), *(sorted(rng.sample(range(1, len(data)), 20)) for _ in range(3))):
            assert await play(path, [data[a:b] for a, b in itertools.pairwise([0, *cuts, len(data)])]) == whole, path


@apis
async def test_a_tool_call_whose_stream_ends_early_is_never_returned(corpus, api):
    path = corpus / f"llama-cpp-wire/{api}_tool_call_stream.sse"
    events = [event + b"\n\n" for event in path.read_bytes().split(b"\n\n")[:-1]]
    last = -3 if api == "chat" else -1  # Chat's reply is whole once it has a finish reason.
    assert {await play(path, events[:count]) for count in range(len(events) + last + 1)} == {"connection"}
