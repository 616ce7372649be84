"""A cheap model server on loopback, for Chat Completions, Responses and Messages. It prints its port.

POST /v1/...             one tool call, then text once the last message is a tool result
POST /summarizer/v1/...  a short summary, with a delay of its own
POST /_config            update `Config` from a JSON object
POST /_drain             return and reset the counters

Request bodies are never parsed. A token is four request bytes. With a `script`, a request that names a session, as in
`[session-7]`, gets the next reply of that session's transcript.
"""

from __future__ import annotations

import asyncio
import dataclasses
import json
import re
import socket
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

Json = dict[str, Any]

TOOL_NAME = "lookup"
TOOL_ARGUMENTS = '{"query":"status"}'
CHUNK_TEXT = "lorem ipsum dolor.. "
SUMMARY_TEXT = "\n\n".join(
    f"## {heading}\n" + "SUMMARY of the earlier conversation, in which the status was looked up many times. " * 3
    for heading in ("Goal", "Progress", "Key Decisions", "Next Steps", "Critical Context")
).strip()

_CONTENT_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
_RESULT = re.compile(rb'"role": ?"tool"|"type": ?"(tool_result|function_call_output)"')
_SESSION = re.compile(rb"\[session-(\d+)\]")
_STREAM = re.compile(rb'"stream": ?true')
_EDGE = 16_384  # Top-level options sit before or after "messages", so only the edges are searched.
_SSE_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


@dataclasses.dataclass
class Config:
    """Every field is a `/_config` key."""

    reply_delay: float = 0.0  # Seconds before the first byte.
    summary_delay: float = 0.0
    script: str = ""  # The path of a file that `bench.transcripts` wrote.


@dataclasses.dataclass(frozen=True)
class Reply:
    """A successful completion: text pieces, and the arguments of each call. Only Chat can have both, or two calls."""

    id: str
    prompt_tokens: int
    pieces: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self.pieces)}
        if self.calls:
            message.update(content=message["content"] or None, tool_calls=self._tool_calls())
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason()}
        return {**self._envelope("chat.completion"), "choices": [choice], "usage": self._usage()}

    def chat(self) -> list[bytes]:
        """The SSE events, each framed as one HTTP chunk."""
        envelope = self._envelope("chat.completion.chunk")

        def event(delta: Json, finish: str | None = None) -> bytes:
            choice = {"index": 0, "delta": delta, "finish_reason": finish}
            return _frame(_encode({**envelope, "choices": [choice]}))

        body = []
        if self.pieces:
            encoded = {piece: event({"content": piece}) for piece in set(self.pieces)}
            body += [event({"role": "assistant", "content": ""}), *(encoded[p] for p in self.pieces)]
        for index, call in enumerate(self._tool_calls()):
            body.append(event({"role": "assistant", "content": None, "tool_calls": [{"index": index, **call}]}))
        usage = _frame(_encode({**envelope, "choices": [], "usage": self._usage()}))
        return [*body, event({}, self._finish_reason()), usage + _frame(b"[DONE]") + b"0\r\n\r\n"]

    def responses(self) -> list[bytes]:
        item: Json = {"type": "message", "content": [{"type": "output_text", "text": "".join(self.pieces)}]}
        if self.calls:
            item = {"type": "function_call", "call_id": f"call_{self.id}", **self._tool_calls()[0]["function"]}
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": self._usage()["completion_tokens"]}
        return _stream(
            {"type": "response.created", "response": {"id": self.id, "status": "in_progress"}},
            *({"type": "response.output_text.delta", "delta": piece} for piece in self.pieces),
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"status": "completed", "output": [item], "usage": usage}},
        )

    def messages(self) -> list[bytes]:
        block: Json = {"type": "text", "text": ""}
        deltas = [{"type": "text_delta", "text": piece} for piece in self.pieces]
        if self.calls:
            block = {"type": "tool_use", "id": f"call_{self.id}", "name": TOOL_NAME, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": TOOL_ARGUMENTS}]
        ending = {"stop_reason": "tool_use" if self.calls else "end_turn"}
        return _stream(
            {"type": "message_start", "message": {"id": self.id, "usage": {"input_tokens": self.prompt_tokens}}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": ending, "usage": {"output_tokens": self._usage()["completion_tokens"]}},
            {"type": "message_stop"},
        )

    def _envelope(self, kind: str) -> Json:
        return {"id": f"chatcmpl-{self.id}", "object": kind, "created": 1_700_000_000, "model": "mock"}

    def _tool_calls(self) -> list[Json]:
        return [
            {"id": f"call_{self.id}_{index}", "type": "function", "function": {"name": TOOL_NAME, "arguments": each}}
            for index, each in enumerate(self.calls)
        ]

    def _finish_reason(self) -> str:
        return "tool_calls" if self.calls else "stop"

    def _usage(self) -> Json:
        completion = sum(map(len, self.pieces + self.calls)) // 4
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": completion,
            "total_tokens": self.prompt_tokens + completion,
        }


_APIS = {b"/v1/chat/completions": Reply.chat, b"/v1/responses": Reply.responses, b"/v1/messages": Reply.messages}


def turns_of(script: Json, session: int) -> list[Json]:
    """The sessions share the transcripts out in turn."""
    turns: list[Json] = script["transcripts"][session % len(script["transcripts"])]
    return turns


def _stream(*events: Json) -> list[bytes]:
    *frames, last = (_frame(_encode(event)) for event in events)
    return [*frames, last + b"0\r\n\r\n"]


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _frame(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def _send_json(writer: asyncio.StreamWriter, status: int, value: object) -> None:
    body = _encode(value)
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)


def _error(message: str, code: str | None = None, kind: str = "invalid_request_error") -> Json:
    return {"error": {"message": message, "type": kind, "param": "messages", "code": code}}


class MockServer:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._serial = time.time_ns()  # Keeps ids unique across restarts.
        self._last_body = b""
        self._script: Json = {}
        self._replies_left: dict[int, Iterator[Json]] = {}  # For each session.
        self._reset()

    def _reset(self) -> None:
        self._counts = {"connections": 0, "model_calls": 0, "summary_calls": 0}
        self._cpu_start = time.process_time()

    async def serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._counts["connections"] += 1
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = _CONTENT_LENGTH.search(head)
                body = await reader.readexactly(int(length[1])) if length else b""
                await self._route(head.split(b" ", 2)[1], body, writer)
                await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    async def _route(self, path: bytes, body: bytes, writer: asyncio.StreamWriter) -> None:
        if stream := _APIS.get(path.removeprefix(b"/summarizer")):
            await self._complete(body, writer, stream, summarizer=path.startswith(b"/summarizer"))
        elif path == b"/_config":
            self.config = dataclasses.replace(self.config, **json.loads(body))
            self._script = json.loads(Path(self.config.script).read_text()) if self.config.script else {}
            _send_json(writer, 200, dataclasses.asdict(self.config))
        elif path == b"/_drain":
            report = {
                **self._counts,
                "cpu_s": time.process_time() - self._cpu_start,
                "last_bytes": len(self._last_body),
                "last_messages": self._last_body.count(b'"role":') + self._last_body.count(b'"function_call'),
            }
            _send_json(writer, 200, report)
            self._reset()
        else:
            _send_json(writer, 404, _error("Unknown path."))

    async def _complete(
        self, body: bytes, writer: asyncio.StreamWriter, stream: Callable[[Reply], list[bytes]], *, summarizer: bool
    ) -> None:
        config = self.config
        self._counts["summary_calls" if summarizer else "model_calls"] += 1
        if not summarizer:
            self._last_body = body
        if delay := config.summary_delay if summarizer else config.reply_delay:
            await asyncio.sleep(delay)
        if _STREAM.search(body[-_EDGE:]) or _STREAM.search(body[:_EDGE]):
            writer.write(_SSE_HEAD)
            for event in stream(self._reply(body, summarizer)):
                if writer.is_closing():
                    return
                writer.write(event)
        else:
            _send_json(writer, 200, self._reply(body, summarizer).whole())

    def _reply(self, body: bytes, summarizer: bool) -> Reply:
        self._serial += 1
        reply_id, tokens = f"{self._serial:x}", len(body) // 4
        if summarizer:
            return Reply(reply_id, tokens, (SUMMARY_TEXT,))
        if self._script and (named := _SESSION.search(body)):
            return Reply(reply_id, tokens, *self._scripted(int(named[1])))
        # Quotes inside JSON strings are escaped, so the last bare "role" is the last message's.
        if _RESULT.search(body, body.rfind(b'"role":')):
            return Reply(reply_id, tokens, (CHUNK_TEXT,) * 20)
        return Reply(reply_id, tokens, calls=(TOOL_ARGUMENTS,))

    def _scripted(self, session: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The text pieces and calls of the session's next reply."""
        turns = turns_of(self._script, session)
        reply = next(self._replies_left.setdefault(session, (each for turn in turns for each in turn["replies"])))
        text, size = reply["text"], len(CHUNK_TEXT)
        calls = (json.dumps({"query": f"{session} {call}"}) for call in reply["calls"])
        return tuple(text[at : at + size] for at in range(0, len(text), size)), tuple(calls)


async def serve() -> None:
    handler = MockServer(Config()).serve_connection
    async with await asyncio.start_server(handler, "127.0.0.1", 0, limit=1 << 24, backlog=1024) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve())
