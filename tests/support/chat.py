"""Clients for the chat protocols that call an ASGI application directly, and a real server for those that cannot."""

import json
import socket
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from itertools import count

import anyio
import uvicorn

from foldline.integrations.chat import Access
from foldline.runtime import AssistantMessage, Text, TextDelta, TextReset, Thinking, ThinkingDelta
from support.model import Model

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def anyone(request):
    return Access(request.chat_id)


@dataclass
class Response:
    status: int = 0
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    grown: anyio.Event = field(default_factory=anyio.Event)
    left: anyio.Event = field(default_factory=anyio.Event)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        lines = [line[6:] for line in self.body.split(b"\n\n") if line.startswith(b"data: ")]
        return [json.loads(line) for line in lines if line != b"[DONE]"]

    @property
    def text(self):
        return "".join(each["delta"] for each in self.of_type("text-delta", "TEXT_MESSAGE_CONTENT"))

    def of_type(self, *types):
        return [event for event in self.events if event["type"] in types]

    async def until(self, text):
        with anyio.fail_after(20):
            while text.encode() not in self.body:
                self.grown = anyio.Event()
                await self.grown.wait()


@asynccontextmanager
async def streaming(app, method, path, body=None, headers=None):
    """Gives the response as it grows. The block ends once the application has returned."""
    response = Response()
    unsent = [body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()]
    encoded = [(k.encode(), v.encode()) for k, v in {"content-type": "application/json", **(headers or {})}.items()]

    async def receive():
        if unsent:
            return {"type": "http.request", "body": unsent.pop()}
        await response.left.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        response.status = message.get("status", response.status)
        response.headers |= {name.decode(): value.decode() for name, value in message.get("headers", ())}
        response.body += message.get("body", b"")
        response.grown.set()

    scope = {"type": "http", "method": method, "path": path, "raw_path": path.encode(), "headers": encoded}
    with anyio.fail_after(30):
        async with anyio.create_task_group() as group:
            group.start_soon(app, scope, receive, send)
            yield response


class Client:
    """Knows what both protocols have in common. Its chat is `s`."""

    def __init__(self, app, chat="s"):
        self.app, self.chat = app, chat

    def stream(self, body):
        return streaming(self.app, "POST", "/chat", body)

    def rejoin(self):
        return streaming(self.app, "GET", f"/chat/{self.chat}/stream")

    async def post(self, body, route="", headers=None):
        path = f"/chat/{self.chat}/{route}" if route else "/chat"
        async with streaming(self.app, "POST", path, body, headers) as response:
            return response

    async def get(self, route):
        async with streaming(self.app, "GET", f"/chat/{self.chat}/{route}") as response:
            return response

    async def say(self, text, id="m1"):
        return await self.post(self.message(text, id))

    async def texts(self):
        return [text for message in (await self.get("messages")).json if (text := self.text_of(message))]


class VercelClient(Client):
    def user(self, text, id):
        return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}

    def message(self, text, id="m1", before=()):
        return {"id": self.chat, "messages": [*before, self.user(text, id)], "trigger": "submit-message"}

    def edit(self, text, id="m1"):
        return {**self.message(text, id), "messageId": id}

    def regenerate(self, text, id, response):
        return {**self.message(text, id), "trigger": "regenerate-message", "messageId": response.events[0]["messageId"]}

    def attachment(self, media_type, data):
        part = {"type": "file", "mediaType": media_type, "url": f"data:{media_type};base64,{data}"}
        return {"id": self.chat, "messages": [{"id": "m1", "role": "user", "parts": [part]}]}

    def _answer(self, *parts):
        return {"id": self.chat, "messages": [{"id": "a", "role": "assistant", "parts": list(parts)}]}

    def verdict(self, approval_id, approved=True, arguments=None):
        approval = {"id": approval_id, "approved": approved}
        body = self._answer({"type": "tool-x", "toolCallId": "c", "state": "approval-responded", "approval": approval})
        return {**body, "editedArgs": {approval_id: arguments}} if arguments else body

    def result(self, call_id, output):
        return self._answer({"type": "tool-x", "toolCallId": call_id, "state": "output-available", "output": output})

    def approvals(self, response):
        return [chunk["approvalId"] for chunk in response.of_type("tool-approval-request")]

    def calls(self, response):
        return list(dict.fromkeys(chunk["toolCallId"] for chunk in response.of_type("tool-input-available")))

    def ending(self, response):
        return response.of_type("message-metadata")[-1]["messageMetadata"]["status"]

    def text_of(self, message):
        return "".join(part["text"] for part in message["parts"] if part["type"] == "text")


class AGUIClient(Client):
    _runs = count()

    def _run(self, messages, **more):
        return {"threadId": self.chat, "runId": f"run-{next(self._runs)}", "messages": messages, **more}

    def user(self, text, id):
        return {"id": id, "role": "user", "content": text}

    def message(self, text, id="m1", before=()):
        return self._run([*before, self.user(text, id)])

    def edit(self, text, id="m1"):
        return self.message(text, id)

    def regenerate(self, text, id, response):
        return self.message(text, id)

    def attachment(self, media_type, data):
        return self.message([{"type": "image", "source": {"type": "data", "mimeType": media_type, "value": data}}])

    def verdict(self, approval_id, approved=True, arguments=None):
        payload = {"approved": approved, "editedArgs": arguments}
        return self._run([], resume=[{"interruptId": approval_id, "status": "resolved", "payload": payload}])

    def result(self, call_id, output):
        return self._run([{"id": "t", "role": "tool", "toolCallId": call_id, "content": output}])

    def approvals(self, response):
        return [interrupt["id"] for interrupt in response.events[-1]["outcome"].get("interrupts", ())]

    def calls(self, response):
        return [event["toolCallId"] for event in response.of_type("TOOL_CALL_START")]

    def ending(self, response):
        last = response.events[-1]
        return last["code"] if last["type"] == "RUN_ERROR" else last["metadata"]["foldline"]["status"]

    def text_of(self, message):
        return message.get("content") if message["role"] in ("user", "assistant") else ""


class Streamer(Model):
    """Its one reply is made of these moves: a delta, a string of text, or a function to wait for."""

    def __init__(self, *moves):
        super().__init__()
        self.moves = moves

    async def generate(self, request, emit):
        moves, self.moves = self.moves, ()
        return await perform(moves, emit) if moves else await super().generate(request, emit)


async def perform(moves, emit):
    thinking = text = ""
    for move in moves:
        if callable(move):
            await move()
            continue
        emit(TextDelta(move) if isinstance(move, str) else move)
        text += move if isinstance(move, str) else ""
        thinking += move.text if isinstance(move, ThinkingDelta) else ""
        if isinstance(move, TextReset):
            thinking = text = ""
    return AssistantMessage((*([Thinking(thinking)] if thinking else []), Text(text)))


@contextmanager
def serving(app):
    """Runs uvicorn in a thread, on a free loopback port, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            while not server.started:
                assert thread.is_alive(), "The server did not start."
                time.sleep(0.01)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(20)
