"""The mock server, with faults: a context limit, a summarizer that fails, and OpenAI's rule about unanswered calls."""

from __future__ import annotations

import asyncio
import dataclasses
import json
from typing import Any

from mock_server import Config, Json, MockServer, Reply, _error, _send_json


@dataclasses.dataclass
class Faults(Config):
    context_limit: int = 0  # Tokens, or 0 for none. The summarizer has none.
    summary_mode: str = "ok"  # Or `empty`, or `500`.


def has_unpaired_call(messages: list[Json]) -> bool:
    unanswered: set[str] = set()
    for message in messages:
        if message["role"] == "tool" and message["tool_call_id"] in unanswered:
            unanswered.remove(message["tool_call_id"])
        elif unanswered or message["role"] == "tool":
            return True
        else:
            unanswered = {call["id"] for call in message.get("tool_calls") or ()}
    return bool(unanswered)


class FaultyServer(MockServer):
    config: Faults

    async def _complete(self, body: bytes, writer: asyncio.StreamWriter, stream: Any, *, summarizer: bool) -> None:
        limit, tokens = self.config.context_limit, len(body) // 4
        if summarizer and self.config.summary_mode == "500":
            self._counts["summary_calls"] += 1
            _send_json(writer, 500, _error("The server had an error.", kind="server_error"))
        elif not summarizer and 0 < limit < tokens:
            sizes = f"maximum context length is {limit} tokens. However, your messages resulted in {tokens} tokens."
            _send_json(writer, 400, _error(f"This model's {sizes}", "context_length_exceeded"))
        elif has_unpaired_call(json.loads(body)["messages"]):
            _send_json(writer, 400, _error("Each of 'tool_calls' must be followed by a tool message that answers it."))
        else:
            await super()._complete(body, writer, stream, summarizer=summarizer)

    def _reply(self, body: bytes, summarizer: bool) -> Reply:
        reply = super()._reply(body, summarizer)
        return dataclasses.replace(reply, pieces=("",)) if summarizer and self.config.summary_mode == "empty" else reply


async def serve() -> None:
    handler = FaultyServer(Faults()).serve_connection
    async with await asyncio.start_server(handler, "127.0.0.1", 0, limit=1 << 24) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve())
