"""Choosing a provider by name, its key, and its window. No request here leaves the process or loopback."""

import httpx
import pytest

from foldline.providers import Anthropic, OpenAIChat, OpenAIResponses, from_name
from foldline.runtime import ProviderError
from support.fake_calls import ask
from support.fake_chat import FakeChat

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


def serving(pages, seen=None):
    """A client with no network, which answers from `pages` and otherwise with 404."""

    def answer(request):
        if seen is not None:
            seen.append(request)
        page = pages.get(request.url.path, 404)
        return httpx.Response(page) if isinstance(page, int) else httpx.Response(200, json=page)

    return httpx.AsyncClient(transport=httpx.MockTransport(answer))


@pytest.mark.parametrize(
    ("name", "kind", "vendor", "model"),
    [
        ("openai:gpt-6-luna", OpenAIResponses, "openai", "gpt-6-luna"),
        ("openai-chat:gpt-4o", OpenAIChat, "openai", "gpt-4o"),
        ("anthropic:claude-opus-5-6", Anthropic, "anthropic", "claude-opus-5-6"),
        ("ollama:qwen3:8b", OpenAIChat, "ollama", "qwen3:8b"),
        ("openrouter:meta/llama:free", OpenAIChat, "openrouter", "meta/llama:free"),
    ],
)
async def test_a_name_picks_the_format_the_vendor_and_the_model(name, kind, vendor, model):
    provider = from_name(name, base_url=None, context_window=None)
    assert (type(provider), provider.vendor, provider.model) == (kind, vendor, model)


async def test_a_name_with_no_vendor_needs_a_server():
    assert from_name("qwen3:8b", base_url="http://127.0.0.1:1/v1").model == "qwen3:8b"
    with pytest.raises(ValueError, match=r"VENDOR:MODEL.*anthropic"):
        from_name("antropic:claude")
    with pytest.raises(ValueError, match="name is empty"):
        from_name("openai:")


@pytest.mark.parametrize("path", ["/anthropic", "/anthropic/", "/anthropic/v1", "/anthropic/v1/"])
async def test_anthropics_base_url_may_be_written_with_or_without_its_version(path):
    seen = []
    with pytest.raises(ProviderError, match="404"):
        provider = Anthropic("m", base_url=f"http://x.test{path}?a=1", http_client=serving({}, seen))
        await ask(provider, max_output_tokens=9)
    assert [request.url for request in seen] == ["http://x.test/anthropic/v1/messages?a=1"]


async def test_names_tell_apart_models_servers_and_formats():
    made = [
        (OpenAIChat, "a", None),
        (OpenAIChat, "b", None),
        (OpenAIResponses, "a", None),
        (OpenAIChat, "a", "http://x"),
    ]
    assert len({kind(model, base_url=url).name for kind, model, url in made}) == 4


@pytest.mark.parametrize(
    ("name", "base_url", "key"),
    [
        ("openai:m", None, "OPENAI"),
        ("anthropic:m", None, "ANTHROPIC"),
        ("deepseek:m", None, "DEEPSEEK"),
        ("anthropic:m", "https://api.deepseek.com/anthropic/v1", "DEEPSEEK"),
        ("ollama:m", None, None),
        ("openai:m", "https://gateway.test/v1", None),
        ("deepseek:m", "https://gateway.test/v1", None),
        ("openai:m", "http://api.openai.com/v1", None),
        ("openai:m", "https://api.openai.com.gateway.test/v1", None),
    ],
)
async def test_a_key_from_the_environment_goes_only_to_its_own_vendor(name, base_url, key, monkeypatch):
    for vendor in ("OPENAI", "ANTHROPIC", "DEEPSEEK"):
        monkeypatch.setenv(f"{vendor}_API_KEY", f"secret-of-{vendor}")
    seen = []
    with pytest.raises(ProviderError, match="404"):
        await ask(from_name(name, base_url=base_url, context_window=1000, http_client=serving({}, seen)))
    sent = {value.removeprefix("Bearer ") for value in seen[0].headers.values() if "secret" in value}
    assert sent == ({f"secret-of-{key}"} if key else set())


async def test_a_missing_key_is_named_before_any_request(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with FakeChat() as proxy:  # Were a request made after all, it would end here.
        monkeypatch.setenv("https_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(ProviderError, match="Set OPENAI_API_KEY"):
            await ask(from_name("openai:gpt-5"))
    assert proxy.targets == []


@pytest.mark.parametrize(
    ("name", "pages", "window"),
    [
        ("vllm:m", {"/v1/models": {"data": [{"id": "x", "max_model_len": 1}, {"id": "m", "max_model_len": 900}]}}, 900),
        ("llamacpp:m", {"/v1/models": {"data": [{"id": "m", "meta": {"n_ctx": 900, "n_ctx_train": 8192}}]}}, 900),
        ("llamacpp:any", {"/props": {"default_generation_settings": {"n_ctx": 900}}}, 900),
        ("ollama:m", {"/api/ps": {"models": [{"name": "m:latest", "context_length": 900}]}}, 900),
        ("lmstudio:m", {"/api/v0/models": {"data": [{"id": "m", "loaded_context_length": 900}]}}, 900),
        ("openrouter:openai/gpt-5", {"/api/v1/models": {"data": [{"id": "openai/gpt-5", "context_length": 900}]}}, 900),
        ("anthropic:claude-opus-5", {"/v1/models/claude-opus-5": {"max_input_tokens": 900}}, 900),
        ("anthropic:claude-opus-5", {"/v1/models/claude-opus-5": 401}, 1_000_000),
        ("anthropic:claude-sonnet-4-5-20250929", {}, 200_000),
        ("anthropic:claude-sonnet-4-6", {}, 1_000_000),
        ("openai:gpt-5", {}, 272_000),
        ("openai:gpt-5.4-mini", {}, 272_000),
        ("openai:gpt-6.3-astra", {}, 922_000),
        ("openai:ft:gpt-4o-mini:acme", {}, 128_000),
    ],
)
async def test_the_window_is_the_servers_or_else_the_tables_and_is_asked_for_once(name, pages, window):
    seen = []
    provider = from_name(name, http_client=serving(pages, seen))
    assert (await provider.limits()).context_window == window
    seen.clear()
    assert (await provider.limits()).context_window == window and seen == []


@pytest.mark.parametrize(
    ("name", "pages"),
    [
        ("openai:gpt-99x", {}),
        ("ollama:deepseek-v4", {"/api/ps": {"models": []}}),
        ("lmstudio:m", {"/api/v0/models": {"data": [{"id": "m", "max_context_length": 131072}]}}),
        ("vllm:m", {"/v1/models": {"data": [None, {"id": "m", "max_model_len": "many", "meta": 3}]}}),
    ],
)
async def test_a_window_is_never_guessed(name, pages):
    with pytest.raises(ProviderError, match="context_window="):
        await from_name(name, http_client=serving(pages)).limits()


async def test_the_users_window_needs_no_request():
    seen = []
    limits = await from_name("vllm:m", context_window=777, http_client=serving({}, seen)).limits()
    assert (limits.context_window, limits.max_output_tokens, seen) == (777, None, [])


async def test_a_refused_key_is_not_reported_as_an_unknown_window():
    with pytest.raises(ProviderError) as raised:
        await from_name("vllm:m", http_client=serving({"/v1/models": 401})).limits()
    assert raised.value.kind == "auth"
