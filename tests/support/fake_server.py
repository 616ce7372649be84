"""What the strict fakes share: a real HTTP server on loopback, in threads, so that it serves any event loop.

    with FakeChat(["Hello", ToolCall("c1", "lookup")], window=4_000) as fake:
        provider = fake.provider()          # or OpenAIChat(fake.model, base_url=fake.url)
        ...
    assert fake.refusals == []

The script is a list of replies, or a function from the request's JSON body to a reply. Once a list runs out, the reply
is "OK". A reply is anything that `ScriptedProvider` takes, or a `Response`, a `Cut` or a `Stream`.
"""

import contextlib
import functools
import itertools
import json
import re
import socket
import socketserver
import threading
from dataclasses import dataclass, field

import msgspec

from foldline.providers.scripted import as_message
from foldline.runtime import count_tokens

MEDIA_TOKENS = 765
tokens_in = functools.lru_cache(maxsize=65_536)(count_tokens)


@dataclass
class Response:
    """A whole HTTP response. With no status, the server hangs up instead."""

    status: int | None
    body: str | dict | list = ""
    headers: dict = field(default_factory=dict)


@dataclass
class Stream:
    """An event stream of exactly these chunks. A chunk that is a `threading.Event` is waited for."""

    chunks: list


@dataclass
class Cut:
    """The stream of `reply` without its last `missing` events, and then `then`, if that is an event."""

    reply: object
    missing: int = 3
    then: dict | None = None


class Refusal(Exception):
    def __init__(self, message, code=None, status=400):
        super().__init__(message)
        self.code, self.status = code, status


def require(condition, message, code=None):
    if not condition:
        raise Refusal(message, code)


def pieces(text):
    return re.findall(r"(?s).{1,12}", text)


def sse(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)}\n\n".encode()


def weigh(value):
    """The tokens in a piece of a request: its texts, and a flat price for each image or file."""
    if isinstance(value, str):
        return tokens_in(value)
    if isinstance(value, list):
        return sum(map(weigh, value))
    if not isinstance(value, dict):
        return 0
    if value.get("type") in ("image_url", "file", "input_image", "input_file", "image", "document"):
        return MEDIA_TOKENS
    return sum(weigh(item) for key, item in value.items() if key not in _UNCOUNTED)


_UNCOUNTED = {"type", "role", "id", "call_id", "tool_call_id", "tool_use_id", "signature", "encrypted_content"}


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        fake = self.server.fake
        fake.sockets.append(self.connection)
        with contextlib.suppress(OSError):
            while line := self.rfile.readline():
                target = line.split()[1].decode()
                fields = (text.decode().partition(":") for text in iter(lambda: self.rfile.readline().strip(), b""))
                headers = {name.lower(): value.strip() for name, _, value in fields}
                size = int(headers.get("content-length", 0))
                if len(raw := self.rfile.read(size)) < size or not self.send(fake.answer(target, headers, raw)):
                    return

    def send(self, answer):
        if isinstance(answer, Stream):
            self.wfile.write(
                b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
            )
            for chunk in answer.chunks:
                if isinstance(chunk, threading.Event):
                    chunk.wait(30)
                elif chunk:
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            return self.wfile.write(b"0\r\n\r\n")
        body = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
        fields = {"content-type": "application/json", "content-length": len(body), **answer.headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        return answer.status and self.wfile.write(f"HTTP/1.1 {answer.status} X\r\n{head}\r\n".encode() + body)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


class FakeServer:
    """`requests` holds each POST's body, refused or not, `headers` its headers and `refusals` each complaint.

    With a real `model`'s name or a `vendor`, it also keeps the rules in fake_rules.py that those have.
    """

    model = "fake"

    def __init__(self, script=(), *, window=128_000, max_bytes=20_000_000, model=None, vendor=None, tls=None):
        self.model, self.vendor, self.tls = model or self.model, vendor, tls
        replies = None if callable(script) else iter(script)
        self.script = script if callable(script) else lambda body: next(replies, "OK")
        self.window, self.max_bytes = window, max_bytes
        self.requests, self.headers, self.targets, self.refusals, self.sockets = [], [], [], [], []
        self.pages = {"/v1/models": {"object": "list", "data": [{"id": self.model, "max_model_len": window}]}}
        self.serial = itertools.count(1)

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        if self.tls:
            self._server.socket = self.tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._server.server_address[1]}/v1"
        self.account = self.url  # What signatures and encrypted items are bound to.
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        for connection in self.sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def provider(self, **options):
        return self.provider_class(self.model, **{"base_url": self.url, "vendor": self.vendor, **options})

    def answer(self, target, headers, raw):
        self.targets.append(target)
        path = re.sub(r"^http://[^/]+|\?.*", "", target)
        if not raw:
            return Response(200, self.pages[path]) if path in self.pages else Response(404, self.error("Not found"))
        body = msgspec.json.decode(raw)
        self.requests.append(body)
        self.headers.append(headers)
        try:
            if len(raw) > self.max_bytes:
                raise Refusal("Request exceeds the maximum size", "request_too_large", 413)
            return self.post(path, headers, body)
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            return Response(refusal.status, self.error(str(refusal), refusal.code))

    def post(self, path, headers, body):
        if path != self.path:
            raise Refusal(f"Nothing is at {path}.", status=404)
        require(body.get("stream") is True, "This fake only streams.")
        prompt = self.check(body, headers)
        reply = self.script(body)
        if isinstance(reply, Response | Stream):
            return reply
        message = as_message(reply.reply if isinstance(reply, Cut) else reply)
        output = 1 + weigh([getattr(part, "text", None) or getattr(part, "arguments", "") for part in message.parts])
        if message.finish == "length":
            output = self.cap(body) or output
        events = list(self.events(body, message, prompt, output))
        if isinstance(reply, Cut):
            events = events[: -reply.missing] + ([reply.then] if reply.then else [])
        return Stream([b"".join(map(sse, events))])

    def cap(self, body):
        return body.get("max_tokens") or body.get("max_completion_tokens") or body.get("max_output_tokens") or 0

    def error(self, message, code=None):
        return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}
