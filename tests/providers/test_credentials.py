"""Gateways that the environment names, tokens that expire, and certificates. Nothing here leaves loopback."""

import ssl
import subprocess

import httpx
import pytest

from foldline.providers import from_name
from foldline.runtime import ProviderError
from support.fake_calls import ask
from support.fake_chat import FakeChat
from support.fake_server import Response

pytestmark = pytest.mark.anyio


async def request_of(name, **options):
    """The request that a provider makes, caught before any network."""
    seen = []
    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda it: seen.append(it) or httpx.Response(404)))
    with pytest.raises(ProviderError, match="404"):
        await ask(from_name(name, context_window=1000, http_client=client, **options))
    return str(seen[0].url), seen[0].headers.get("authorization")


async def test_the_environments_gateway_gets_the_traffic_and_the_key_of_its_own_vendor_alone(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    settings = {"OPENAI_BASE_URL": "https://a.test/v1", "ANTHROPIC_BASE_URL": "https://b.test"}
    for name, value in {**settings, "OPENAI_API_KEY": "o", "ANTHROPIC_AUTH_TOKEN": "t", "GROQ_API_KEY": "g"}.items():
        monkeypatch.setenv(name, value)
    assert await request_of("openai:m") == ("https://a.test/v1/responses", "Bearer o")
    assert await request_of("openai-chat:m") == ("https://a.test/v1/chat/completions", "Bearer o")
    assert await request_of("anthropic:m") == ("https://b.test/v1/messages", "Bearer t")
    assert await request_of("groq:m") == ("https://api.groq.com/openai/v1/chat/completions", "Bearer g")
    assert await request_of("openai:m", base_url="https://c.test/v1") == ("https://c.test/v1/responses", None)


def test_a_gateway_variable_that_is_no_url_is_named(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "gateway:4000")
    with pytest.raises(ValueError, match="OPENAI_BASE_URL must be"):
        from_name("openai:m")


@pytest.mark.parametrize(
    ("vendor", "base_url", "path", "key"),
    [
        ("azure", "https://acme.openai.azure.com/openai/v1", "responses", "Bearer z"),
        ("azure", "https://acme.openai.azure.com.other.test/openai/v1", "responses", None),
        ("bedrock", "https://bedrock-mantle.us-east-1.api.aws/v1", "chat/completions", "Bearer b"),
        ("bedrock", "http://bedrock-mantle.us-east-1.api.aws/v1", "chat/completions", None),
        ("vertex", "https://aiplatform.googleapis.com/v1/projects/p/endpoints/openapi", "chat/completions", None),
    ],
)
async def test_a_cloud_needs_its_address_and_gets_its_own_key(vendor, base_url, path, key, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "z")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "b")
    assert await request_of(f"{vendor}:m", base_url=base_url) == (f"{base_url}/{path}", key)
    with pytest.raises(ValueError, match="base URL"):
        from_name(f"{vendor}:m")


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_key_function_is_called_for_each_attempt_and_an_expired_token_is_replaced(fake_class, is_async):
    tokens = iter(["first-token", "second-token", "third-token"])

    async def fetch():
        return next(tokens)

    with fake_class(["One", Response(401), "Two"]) as fake:
        provider = fake.provider(api_key=fetch if is_async else lambda: next(tokens), context_window=9000)
        assert [(await ask(provider)).text for _ in range(2)] == ["One", "Two"]
    assert [headers["authorization"][7:-6] for headers in fake.headers] == ["first", "second", "third"]


async def test_a_token_that_is_refused_again_is_an_error_that_does_not_hold_it():
    with FakeChat(lambda body: Response(401, {"error": "Bad short-lived-token"})) as fake:
        with pytest.raises(ProviderError, match=r"Bad \[redacted\]"):
            await ask(fake.provider(api_key=lambda: "short-lived-token"))
        assert len(fake.requests) == 2


@pytest.mark.parametrize("function", [lambda: None, lambda: "secret\nx: y", lambda: int("secret")])
async def test_a_key_function_that_fails_is_named_and_not_quoted(function):
    with FakeChat() as fake, pytest.raises(ProviderError, match="api_key function") as raised:
        await ask(fake.provider(api_key=function))
    assert (raised.value.kind, fake.requests) == ("auth", []) and "secret" not in str(raised.value)


async def test_a_server_is_trusted_only_with_a_certificate_that_the_system_or_the_environment_names(
    tmp_path, monkeypatch
):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    command += " subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with FakeChat(tls=context) as fake:
        with pytest.raises(ProviderError, match="CERTIFICATE_VERIFY_FAILED"):
            await ask(fake.provider(max_retries=0))
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert (await ask(fake.provider())).text == "OK"
