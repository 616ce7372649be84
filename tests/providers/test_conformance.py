import importlib.util
import json
from pathlib import Path

import pytest
from msgspec import structs

from foldline.providers import OpenAIChat
from foldline.providers.conformance import ConformanceError, check_provider
from foldline.providers.scripted import as_message
from foldline.runtime import ModelSettings, ProviderError, TextDelta
from support.fake_calls import ask, obliging, shown
from support.fake_chat import FakeChat
from support.fake_server import FakeServer, Response, Stream, require, sse, weigh

pytestmark = pytest.mark.anyio
ROOT = Path(__file__).parents[2]


async def test_each_provider_conforms_and_only_the_oversized_request_is_refused(fake_class):
    with fake_class(obliging, window=4000) as fake:
        await check_provider(fake.provider())
    [refusal] = fake.refusals
    assert "context" in refusal or "too long" in refusal


class Stammers(OpenAIChat):
    async def generate(self, request, emit):
        emit(TextDelta("Er"))
        return await super().generate(request, emit)


class HidesCuts(OpenAIChat):
    async def generate(self, request, emit):
        return structs.replace(await super().generate(request, emit), finish="stop")


class MisreadsErrors(OpenAIChat):
    async def generate(self, request, emit):
        try:
            return await super().generate(request, emit)
        except ProviderError as error:
            raise ProviderError(str(error)) from None


class TrustsItsMemo(OpenAIChat):
    async def generate(self, request, emit):
        return await super().generate(request.memo.setdefault("first", request), emit)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("broken", "check"),
    [
        (Stammers, "streams_text"),
        (HidesCuts, "reports_a_reply_cut_off"),
        (MisreadsErrors, "reports_an_overflow"),
        (TrustsItsMemo, "calls_a_tool"),
    ],
)
async def test_a_broken_provider_is_told_which_check_it_failed(broken, check):
    with FakeChat(obliging, window=4000) as fake, pytest.raises(ConformanceError, match=f"\n{check}: "):
        await check_provider(broken(fake.model, base_url=fake.url))


async def test_a_check_can_be_skipped_but_only_by_its_name():
    with FakeChat(obliging, window=4000) as fake:
        provider = HidesCuts(fake.model, base_url=fake.url)
        await check_provider(provider, skip=["reports_a_reply_cut_off"])
        with pytest.raises(ValueError, match="No check is named 'images'"):
            await check_provider(provider, skip=["images"])


class FakeOllama(FakeServer):
    def post(self, path, headers, body):
        prompt = weigh([message["content"] for message in body["messages"]])
        require(path == "/api/chat" and body["truncate"] is False, "The prompt would be cut silently.")
        require(prompt < body["options"]["num_ctx"], "the input length exceeds the context length")
        reply = as_message(obliging(body))
        calls = [{"function": {"name": call.name, "arguments": json.loads(call.arguments)}} for call in reply.calls]
        lines = [{"message": {"content": letter}, "done": False} for letter in reply.text]
        lines.append({"message": {"content": "", "tool_calls": calls}, "done": False})
        end = {"done": True, "done_reason": reply.finish, "prompt_eval_count": prompt, "eval_count": 5}
        lines.append({"message": {"content": ""}, **end})
        return Response(200, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))


async def test_the_example_provider_conforms_and_is_the_one_in_the_docs():
    path = ROOT / "examples/custom_provider.py"
    example = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("example", path))
    spec.loader.exec_module(example)
    with FakeOllama() as fake:
        await check_provider(example.Ollama("qwen3", 4000, fake.url.replace("/v1", "/api/chat")))
    assert len(path.read_text().splitlines()) < 60
    assert path.read_text() in (ROOT / "docs/custom-provider.md").read_text()


async def test_the_subclass_in_the_docs_gets_retries_pooling_and_settings(waits):
    class FakeTalk(FakeServer):
        def post(self, path, headers, body):
            return self.script(body)

    page, names = (ROOT / "docs/custom-provider.md").read_text(), {}
    exec(page.split("```python")[1].partition("```")[0], names)
    events = [sse({"token": "H"}), sse({"token": "i"}), sse({"done": {"read": 5, "written": 2}})]
    with FakeTalk([Response(503), Stream([events[0], sse({"error": "Overloaded"})]), Stream(events)]) as fake:
        provider, settings = names["Talk"]("talk-1", base_url=fake.url), ModelSettings(temperature=0)
        reply = await ask(provider, settings=settings, deltas=(deltas := []))
    assert (reply.text, shown(deltas), reply.usage.input_tokens, len(fake.sockets)) == ("Hi", "Hi", 5, 1)
    turns = [{"kind": "user_message", "text": "Hello"}]
    assert fake.requests == [{"turns": turns, "model": "talk-1", "temperature": 0, "stream": True}] * 3
