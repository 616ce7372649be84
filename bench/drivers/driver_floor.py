from __future__ import annotations

import harness  # isort: split

import importlib
import sqlite3
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import anyio
import anyio.to_thread
import msgspec

from mock_server import TOOL_ARGUMENTS, TOOL_NAME


class Call(msgspec.Struct):
    id: str


class Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[Call] | None = None


class Choice(msgspec.Struct):
    delta: Delta


class Chunk(msgspec.Struct):
    choices: list[Choice]


_decode = msgspec.json.Decoder(Chunk).decode
_encode = msgspec.json.Encoder().encode
_TOOL = {
    "name": TOOL_NAME,
    "description": "Look something up.",
    "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
}
_PREFIX = _encode(
    {
        "model": harness.MODEL,
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [{"type": "function", "function": _TOOL}],
        "messages": [{"role": "system", "content": harness.INSTRUCTIONS}],
    }
).removesuffix(b"]}")


class Floor(harness.Peer):
    """No framework: each message is encoded once, and the SSE is parsed with msgspec.

    The variant is CLIENT,LOOP,SYNCHRONOUS,PLACE, from httpx|httpx2, asyncio|trio, none|normal|full and
    loop|thread. A turn makes four WAL commits: the user message, the tool call, its result and the reply.
    """

    def __init__(self, setup: harness.Setup) -> None:
        super().__init__(setup)
        client, _, synchronous, self.place = setup.variant.split(",")
        http = importlib.import_module(client)
        limits = http.Limits(max_connections=1000, max_keepalive_connections=100)  # The openai SDK's limits.
        self.client = http.AsyncClient(limits=limits, timeout=60, headers={"content-type": "application/json"})
        self.url = http.URL(setup.base_url + "/chat/completions")
        self.bodies: dict[str, bytearray] = {}
        self.writer = anyio.CapacityLimiter(1)
        self.db: sqlite3.Connection | None = None
        if synchronous != "none":
            self.db = sqlite3.connect(setup.store / "log.db", check_same_thread=False)
            self.db.executescript(
                f"PRAGMA journal_mode=WAL; PRAGMA synchronous={synchronous};"
                "CREATE TABLE log(id INTEGER PRIMARY KEY, session TEXT, body BLOB);"
                "CREATE INDEX by_session ON log(session);"
            )

    @staticmethod
    def run(variant: str, entry: Callable[[], Coroutine[Any, Any, harness.Json]]) -> harness.Json:
        return anyio.run(entry, backend=variant.split(",")[1])

    async def gather(self, jobs: Sequence[Callable[[], Coroutine[Any, Any, None]]]) -> None:
        async with anyio.create_task_group() as group:
            for job in jobs:
                group.start_soon(job)

    def _append(self, session: str, message: harness.Json) -> bytes:
        encoded = _encode(message)
        self.bodies[session] += b"," + encoded
        return encoded

    async def _commit(self, session: str, *rows: bytes) -> None:
        if (db := self.db) is None:
            return

        def write() -> None:
            with db:
                db.executemany("INSERT INTO log(session, body) VALUES (?, ?)", [(session, row) for row in rows])

        if self.place == "thread":
            await anyio.to_thread.run_sync(write, limiter=self.writer)
        else:
            write()

    async def _complete(self, session: str, on_text: harness.OnText) -> tuple[str, str]:
        """Return the reply's text and its tool call id."""
        text, call_id, rest = "", "", b""
        async with self.client.stream("POST", self.url, content=b"".join((self.bodies[session], b"]}"))) as response:
            response.raise_for_status()
            async for data in response.aiter_raw():
                *events, rest = (rest + data).split(b"\n\n")
                for event in events:
                    for choice in _decode(event[6:]).choices if event != b"data: [DONE]" else ():
                        if choice.delta.content:
                            on_text(choice.delta.content)
                            text += choice.delta.content
                        elif choice.delta.tool_calls:
                            call_id = choice.delta.tool_calls[0].id
        return text, call_id

    async def seed(self, session: str, history: harness.History) -> None:
        self.bodies[session] = bytearray(_PREFIX)
        await self._commit(session, *(self._append(session, {"role": role, "content": text}) for role, text in history))

    async def turn(self, session: str, text: str, on_text: harness.OnText) -> None:
        await self._commit(session, self._append(session, {"role": "user", "content": text}))
        _, call_id = await self._complete(session, on_text)
        call = {"id": call_id, "type": "function", "function": {"name": TOOL_NAME, "arguments": TOOL_ARGUMENTS}}
        await self._commit(session, self._append(session, {"role": "assistant", "tool_calls": [call]}))
        output = await self.setup.run_tool(harness.TOOL_ARGUMENTS)
        await self._commit(session, self._append(session, {"role": "tool", "tool_call_id": call_id, "content": output}))
        reply, _ = await self._complete(session, on_text)
        await self._commit(session, self._append(session, {"role": "assistant", "content": reply}))

    async def release(self, session: str) -> None:
        del self.bodies[session]

    async def close(self) -> None:
        await self.client.aclose()
        if self.db:
            self.db.close()


if __name__ == "__main__":
    harness.main(Floor)
