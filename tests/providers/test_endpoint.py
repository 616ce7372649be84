"""Retries, timeouts, connections and secrets, which all three providers share."""

import gzip
import re
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager

import anyio
import httpx
import pytest

from foldline.providers import OpenAIChat
from foldline.providers.http import events
from foldline.runtime import ProviderError, Request, TextReset
from support.fake_calls import CALL, ask, assistant, shown, user
from support.fake_chat import FakeChat
from support.fake_server import Cut, Response, Stream, sse

pytestmark = pytest.mark.anyio
KEY = "sk-very-secret-key"
HI = sse({"choices": [{"delta": {"content": "Hi"}}]})
END = sse({"choices": [{"delta": {}, "finish_reason": "stop"}]}) + sse("[DONE]")
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


async def failure(provider):
    with pytest.raises(ProviderError) as raised:
        await ask(provider)
    return raised.value


@pytest.mark.parametrize("then", [None, OVERLOADED], ids=["cut", "error event"])
async def test_a_broken_stream_is_retracted_and_asked_for_again(fake_class, then, waits):
    deltas = []
    with fake_class([Cut(["The first attempt, which is lost.", CALL], then=then), "Second"]) as fake:
        reply = await ask(fake.provider(), deltas=deltas)
    assert (reply.text, reply.calls, shown(deltas)) == ("Second", [], "Second")
    assert deltas.count(TextReset()) == len(waits) == 1
    assert fake.requests[0] == fake.requests[1]


async def test_an_overflow_inside_a_stream_is_not_retried(fake_class):
    overflow = {"type": "error", "error": {"code": "context_length_exceeded", "message": "No."}}
    with fake_class([Cut("Hello", then=overflow)]) as fake:
        assert (await failure(fake.provider())).kind == "context"
    assert len(fake.requests) == 1


async def test_a_call_that_the_cap_cut_off_is_marked(fake_class):
    with fake_class([assistant(CALL, finish="length")]) as fake:
        assert (await ask(fake.provider(), max_output_tokens=20)).finish == "length"


async def test_waits_double_unless_the_server_names_one(waits):
    script, deltas = [Response(500), Response(529), Response(429, headers={"retry-after": "9"}), "Done"], []
    with FakeChat(script) as fake:
        assert (await ask(fake.provider(), deltas=deltas)).text == "Done"
    assert 0.375 <= waits[0] <= 0.5 and 0.75 <= waits[1] <= 1 and waits[2] == 9
    assert TextReset() not in deltas


@pytest.mark.parametrize(
    ("response", "attempts", "kind"),
    [
        (Response(503), 4, "capacity"),
        (Response(503, headers={"x-should-retry": "false"}), 1, "capacity"),
        (Response(400, headers={"x-should-retry": "true"}), 4, "bad_request"),
        (Response(429, headers={"retry-after": "3600"}), 1, "rate_limit"),
        (Response(429, {"error": {"code": "insufficient_quota"}}), 1, "billing"),
        (Response(307, headers={"location": "/elsewhere"}), 1, "bad_request"),
        (Response(200, {"error": {"message": "prompt is too long"}}), 1, "context"),
        (Response(200, "<html>Welcome</html>"), 1, "bad_request"),
        (Response(None), 4, "connection"),
        (Stream([HI, b"data: {not json\n\n", END]), 4, "connection"),
    ],
)
async def test_only_what_may_pass_is_retried(response, attempts, kind, waits):
    with FakeChat(lambda body: response) as fake:
        assert (await failure(fake.provider())).kind == kind
    assert len(fake.requests) == attempts


async def test_a_silent_server_is_given_up_on():
    with FakeChat([Stream([HI, never := threading.Event()])]) as fake:
        error = await failure(fake.provider(idle_timeout=0.05, max_retries=0))
        never.set()
    assert error.kind == "connection" and "idle_timeout=" in str(error)


async def test_a_server_that_lingers_after_its_last_event_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(events, "_LINGER_SECONDS", 0)
    with FakeChat([Stream([HI, END, never := threading.Event(), b"data: {late\n\n"]), "Next"]) as fake:
        provider = fake.provider(max_connections=1)
        assert (await provider.generate(Request([user("Hello")]), print)).text == "Hi"
        assert (await ask(provider)).text == "Next"
        never.set()
    assert len(fake.sockets) == 2


async def test_an_endless_stream_is_refused(monkeypatch):
    monkeypatch.setattr("foldline.providers.http.events.MAX_RESPONSE_BYTES", 2**20)
    with FakeChat([Stream([b"data: ", b"x" * 2**21])]) as fake:
        assert "limit of 1 MiB" in str(await failure(fake.provider()))


async def test_one_connection_serves_many_requests_and_losing_it_costs_no_backoff(waits):
    with FakeChat(["One", "Two", Response(None), "Three"]) as fake:
        provider = fake.provider(max_retries=0)
        texts = [(await provider.generate(Request([user("Hello")]), print)).text for _ in range(3)]
        await provider.aclose()
    assert (texts, len(fake.sockets), waits) == (["One", "Two", "Three"], 2, [])


async def test_requests_beyond_the_cap_wait_for_a_connection():
    with FakeChat() as fake:
        provider = fake.provider(max_connections=3)
        async with anyio.create_task_group() as group:
            for _ in range(30):
                group.start_soon(provider.generate, Request([user("Hello")]), print)
        await provider.aclose()
    assert (len(fake.requests), len(fake.sockets)) == (30, 3)


async def test_a_request_cancelled_at_any_point_gives_its_connection_back():
    async def cancel_after(steps, scope):
        for _ in range(steps):
            await anyio.lowlevel.checkpoint()
        scope.cancel()

    with FakeChat() as fake:
        provider = fake.provider(max_connections=1, max_retries=0)
        for steps in range(30):
            async with anyio.create_task_group() as group:
                group.start_soon(cancel_after, steps, group.cancel_scope)
                await provider.generate(Request([user("Hello")]), print)
            with anyio.fail_after(10):
                assert (await provider.generate(Request([user("Hello")]), print)).text == "OK"
        await provider.aclose()


async def test_closing_spares_a_request_that_another_kernel_has_in_flight():
    replies, spoke = [], anyio.Event()

    async def slow():
        replies.append(await provider.generate(Request([user("Hello")]), lambda delta: spoke.set()))

    with FakeChat([Stream([HI, go_on := threading.Event(), END])]) as fake:
        provider = fake.provider(max_retries=0)
        async with anyio.create_task_group() as group:
            group.start_soon(slow)
            await spoke.wait()
            await provider.aclose()
            go_on.set()
        await provider.aclose()
    assert replies[0].text == "Hi"


def test_a_provider_moves_between_event_loops_closed_or_not():
    with FakeChat() as fake:
        provider = fake.provider(max_retries=0)
        for backend in ("asyncio", "trio", "asyncio"):
            assert anyio.run(provider.generate, Request([user("Hello")]), print, backend=backend).text == "OK"
        for backend in ("asyncio", "trio"):
            assert anyio.run(ask, provider, backend=backend).text == "OK"


async def test_a_shared_memo_encodes_each_message_once_and_gives_the_same_request(fake_class):
    class Counted(list):
        reads = 0

        def __getitem__(self, at):
            self.reads += 1
            return super().__getitem__(at)

        def __iter__(self):
            raise AssertionError("The whole history was read.")

    history = [user("é" * 2000) if at % 2 == 0 else assistant("Noted.") for at in range(201)]
    with fake_class(window=10**6) as fake:
        provider, memo = fake.provider(), {}
        await provider.generate(Request(history, memo=memo), print)
        longer = Counted([*history, assistant("More?"), user("Yes.")])
        await provider.generate(Request(longer, memo=memo), print)
        await ask(provider, *history, assistant("More?"), user("Yes."))
    assert longer.reads <= 3
    assert fake.requests[1] == fake.requests[2]


async def test_the_environments_proxy_is_used_unless_the_host_is_exempt(monkeypatch):
    with FakeChat(["From the proxy"]) as proxy, FakeChat(["Direct"]) as server:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        assert (await ask(server.provider())).text == "From the proxy"
        monkeypatch.setenv("no_proxy", "example.com, 127.0.0.1")
        assert (await ask(server.provider())).text == "Direct"
    assert proxy.targets == [f"{server.url}/chat/completions"]


async def test_https_is_tunnelled_through_the_proxy_and_its_password_stays_out_of_errors(monkeypatch):
    with FakeChat() as proxy, FakeChat() as server:
        monkeypatch.setenv("https_proxy", proxy.url.removesuffix("/v1").replace("//", f"//me:{KEY}@"))
        monkeypatch.setenv("no_proxy", "")
        error = await failure(server.provider(base_url=server.url.replace("http:", "https:"), max_retries=0))
    assert (proxy.targets, server.sockets) == ([httpx.URL(server.url).netloc.decode()], [])
    assert "ProxyError: 404" in str(error) and KEY not in str(error)


async def test_a_cap_among_the_extra_fields_is_known_to_the_budget(fake_class):
    with fake_class() as fake:
        provider = fake.provider(extra_body={"max_tokens": 500}, context_window=9000)
        assert (await provider.limits()).max_output_tokens == 500
        await ask(provider, max_output_tokens=100)
    assert fake.cap(fake.requests[0]) == 100


async def test_a_key_that_the_server_echoes_with_escapes_is_redacted_too():
    with FakeChat([Response(401, r'{"error": "Bad key abcd\/efgh"}')]) as fake:
        assert str(await failure(fake.provider(api_key="abcd/efgh"))).endswith("Bad key [redacted]")


async def test_the_users_own_client_is_used_and_left_open():
    with FakeChat() as fake:
        async with httpx.AsyncClient(headers={"x-team": "a"}, params={"v": "2"}, auth=("me", "pw")) as client:
            await ask(fake.provider(http_client=client))
            assert not client.is_closed
    assert (fake.headers[0]["x-team"], fake.headers[0]["authorization"]) == ("a", "Basic bWU6cHc=")
    assert fake.targets == ["/v1/chat/completions?v=2"]


async def test_extra_headers_and_fields_are_sent_and_none_removes_one_of_ours():
    extra = {"temperature": 0, "stream_options": None, "tools": [{"type": "function", "function": {"name": "web"}}]}
    with FakeChat() as fake:
        await ask(fake.provider(extra_headers={"X-Title": "Mine"}, extra_body=extra, api_key=f" {KEY}\r\n"))
    assert fake.requests[0].keys() == {"model", "messages", "stream", "temperature", "tools"}
    assert (fake.headers[0]["x-title"], fake.headers[0]["authorization"]) == ("Mine", f"Bearer {KEY}")


@pytest.mark.parametrize(
    "echo", [Response(401, {"error": f"Bad key {KEY}"}), Stream([sse({"error": f"Invalid {KEY}"})])]
)
@pytest.mark.parametrize("where", ["api_key", "header", "password", "query"])
async def test_a_key_reaches_no_name_repr_or_error(where, echo):
    with FakeChat([echo]) as fake:
        provider = fake.provider(
            **{
                "api_key": {"api_key": KEY},
                "header": {"extra_headers": {"Api-Key": KEY}},
                "password": {"base_url": fake.url.replace("//", f"//me:{KEY}@")},
                "query": {"base_url": f"{fake.url}/?key={KEY}"},
            }[where]
        )
        error = await failure(provider)
    assert "[redacted]" in str(error) and error.__context__ is None
    assert KEY not in f"{provider.name} {provider!r} {error!r}"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"api_key": f"{KEY}\nx-evil: 1"}, "HTTP does not allow"),
        ({"base_url": f"localhost:8080/{KEY}"}, "http:// or https://"),
        ({"base_url": f"http://me:{KEY}/v1"}, "http:// or https://"),
        ({"context_window": 0}, "context_window must be a positive"),
        ({"max_output_tokens": "100"}, "max_output_tokens must be a positive"),
        ({"idle_timeout": 0}, "idle_timeout must be above 0"),
        ({"extra_body": {"stream": False}}, "cannot set 'stream'"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, complaint):
    with pytest.raises(ValueError, match=complaint) as raised:
        OpenAIChat("model", **options)
    assert KEY not in str(raised.value)


def test_httpx_is_not_imported_until_a_request_is_made():
    code = "import sys, foldline.providers as p; p.from_name('ollama:x'); sys.exit('httpx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@contextmanager
def raw_server(answer):
    """Gives `answer` to each request as soon as a little of it has come, and hangs up."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            head = b"".join(iter(self.rfile.readline, b"\r\n"))
            self.rfile.read(min(int(re.search(rb"content-length: (\d+)", head)[1]), 10_000))
            self.wfile.write(answer)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_address[1]}/v1"
        yield OpenAIChat("m", base_url=url, context_window=1000, max_retries=0)
        server.shutdown()


async def test_a_large_upload_that_the_server_cuts_off_counts_as_too_many_bytes():
    with raw_server(b"") as provider:
        assert (await failure(provider)).kind == "connection"
        with pytest.raises(ProviderError) as raised:
            await provider.generate(Request([user("x" * 18_000_000)]), lambda delta: None)
    assert raised.value.kind == "bytes"


async def test_a_compressed_stream_is_read():
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-encoding: gzip\r\n\r\n"
    with raw_server(head + gzip.compress(HI + END)) as provider:
        assert (await provider.generate(Request([user("Hi")]), lambda delta: None)).text == "Hi"


async def test_an_error_whose_body_is_cut_short_is_known_by_its_status():
    with raw_server(b"HTTP/1.1 401 No\r\ncontent-length: 99\r\n\r\n{") as provider:
        assert (await failure(provider)).kind == "auth"


async def test_a_malformed_proxy_setting_is_named_and_not_quoted(monkeypatch):
    with FakeChat() as fake:
        monkeypatch.setenv("http_proxy", fake.url.replace("//", "//127.0.0.1:hunter2/x@"))
        monkeypatch.setenv("no_proxy", "")
        error = await failure(fake.provider(context_window=1000))
    assert "HTTP_PROXY" in str(error) and "hunter2" not in str(error)
    assert error.__suppress_context__


@pytest.mark.parametrize(
    "keep_alive",
    [b": PROCESSING\n\n", sse({"type": "ping"}), b'data: {"choices":[{"delta":{"content":""}}]}\n\n', b"\n"],
)
async def test_keep_alives_do_not_put_off_the_idle_timeout_but_tokens_do(keep_alive, monkeypatch):
    clock, real_time = [0], anyio.current_time
    monkeypatch.setattr(anyio, "current_time", lambda: real_time() + clock[0])

    async def served(*chunks):
        async def slowly():
            for chunk in chunks:
                clock[0] += 40
                yield chunk

        answer = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=slowly())
        client = httpx.AsyncClient(transport=httpx.MockTransport(lambda request: answer))
        return await ask(OpenAIChat("m", base_url="http://x.test", http_client=client, max_retries=0))

    assert (await served(*[HI, keep_alive] * 10, END)).text == "Hi" * 10
    with pytest.raises(ProviderError, match="idle_timeout="):
        await served(HI, *[keep_alive] * 10, END)


async def test_a_last_event_with_no_blank_line_after_it_is_read():
    with FakeChat([Stream([HI, b'data: {"choices":[{"finish_reason":"stop"}]}'])]) as fake:
        assert (await ask(fake.provider(max_retries=0))).text == "Hi"
