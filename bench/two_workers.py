"""Time control from another worker, with two uvicorn processes on one store. Exits with 1 if a stop is too slow.

A turn always starts on one worker, and every other request goes to the other. The model writes the time as its text,
so a reader can tell how late each delta is.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, asynccontextmanager, contextmanager

import anyio
import httpx
import uvicorn
from httpx_sse import aconnect_sse
from starlette.applications import Starlette
from starlette.routing import Mount

from foldline.integrations.vercel_ai import Access, VercelAIApp
from foldline.kernel import Agent, RuntimeKernel
from foldline.providers import ScriptedProvider
from foldline.runtime import TextDelta
from tests.support.postgres import scratch_database

SECONDS_PER_DELTA = 0.02
DELTAS = 10  # Those that are timed for each reader in each round.
STOP = "A stop, until it has been answered and the reader's stream has ended"


class Clock(ScriptedProvider):
    """Writes the time for ever. In a turn that has been steered, it gives the number of times that it was told."""

    def __init__(self):
        super().__init__(lambda request: f"Told {sum(message.text == 'Steer' for message in request.messages)}")

    async def generate(self, request, emit):
        while not any(message.text == "Steer" for message in request.messages):
            emit(TextDelta(f"{time.monotonic()} "))
            await anyio.sleep(SECONDS_PER_DELTA)
        return await super().generate(request, emit)


def serve(store, descriptor):
    kernel = RuntimeKernel(Agent(Clock()), store=store)

    @asynccontextmanager
    async def lifespan(app):
        async with kernel:
            yield

    chat = VercelAIApp(kernel, authorize=lambda request: Access(request.chat_id))
    config = uvicorn.Config(Starlette(routes=[Mount("/", chat)], lifespan=lifespan), log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


@contextmanager
def worker(store):
    """Gives its URL and its process. Requests wait in the socket's queue until it has started."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-m", "bench.two_workers", "--serve", store, str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with process:
        try:
            yield url, process
        finally:
            process.kill()


class Trial:
    def __init__(self, client, figures):
        self.client, self.figures = client, figures

    @contextmanager
    def timing(self, name):
        start = time.monotonic()
        yield
        self.figures[name].append(time.monotonic() - start)

    @asynccontextmanager
    async def chunks(self, method, url, **options):
        async with aconnect_sse(self.client, method, url, **options) as source:
            yield (json.loads(event.data) async for event in source.aiter_sse() if event.data != "[DONE]")

    def start(self, url, chat):
        message = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Go"}]}
        return self.chunks("POST", f"{url}/", json={"id": chat, "messages": [message]})

    async def post(self, url, **body):
        (await self.client.post(url, json=body)).raise_for_status()

    async def time_deltas(self, chunks, name):
        """Returns their text."""
        text, since, timed = "", time.monotonic(), 0
        while timed < DELTAS:
            text += (delta := (await next_of(chunks, "text-delta"))["delta"])
            if (written := float(delta.split()[0])) > since:
                self.figures[name].append(time.monotonic() - written)
                timed += 1
        return text

    async def control(self, one, other, chat):
        async with self.start(one, chat) as chunks:
            text = await self.time_deltas(chunks, "A delta, to a reader on the same worker")
        # That tab has been closed, and the turn goes on.
        asked = time.monotonic()
        async with self.chunks("GET", f"{other}/{chat}/stream") as chunks:
            rejoined = (await next_of(chunks, "text-delta"))["delta"]
            self.figures["Rejoining, until the text so far has come"].append(time.monotonic() - asked)
            rejoined += await self.time_deltas(chunks, "A delta, to a reader on the other worker")
            with self.timing("Steering, until it is durable"):
                await self.post(f"{other}/{chat}/steer", text="Steer")
            with self.timing(STOP):
                await self.post(f"{other}/{chat}/stop")
                assert [chunk async for chunk in chunks][-1]["type"] == "abort"
        await self.post(f"{other}/{chat}/resume")
        logged, told = await self.texts_once_ended(one, chat)
        assert logged.startswith(rejoined) and rejoined.startswith(text) and told == "Told 1", (logged, rejoined, told)

    async def kill(self, one, process, other, chat):
        async with self.start(one, chat) as chunks:
            await next_of(chunks, "text-delta")
        async with self.chunks("GET", f"{other}/{chat}/stream") as chunks:
            await next_of(chunks, "text-delta")
            await self.post(f"{other}/{chat}/steer", text="Steer")
            with self.timing("A worker is killed, until its reader has been told"):
                process.kill()
                assert "interrupted" in (await next_of(chunks, "error"))["errorText"]
        reply = (await self.client.get(f"{other}/{chat}/messages")).json()[-1]
        assert reply["metadata"]["status"] == "interrupted"
        await self.post(f"{other}/{chat}/resume")
        assert await self.texts_once_ended(other, chat) == ["Told 1"]

    async def texts_once_ended(self, url, chat):
        await self.client.get(f"{url}/{chat}/stream")
        reply = (await self.client.get(f"{url}/{chat}/messages")).json()[-1]
        return [part["text"] for part in reply["parts"] if part["type"] == "text"]


async def next_of(chunks, chunk_type):
    while (chunk := await anext(chunks))["type"] != chunk_type:
        pass
    return chunk


async def measure(store, rounds, kills):
    figures = defaultdict(list)
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        trial = Trial(client, figures)
        with worker(store) as (one, _), worker(store) as (other, _):
            for number in range(rounds):
                await trial.control(*((one, other) if number % 2 else (other, one)), f"chat{number}")
            for number in range(kills):
                with worker(store) as (doomed, process):
                    await trial.kill(doomed, process, other, f"doomed{number}")
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--limit", type=float, default=250, help="the most milliseconds that a stop may take")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve[0], int(options.serve[1]))
    with ExitStack() as stack:
        if options.store == "sqlite":
            store = f"{stack.enter_context(tempfile.TemporaryDirectory())}/sessions.db"
        else:
            server = os.environ.get("FOLDLINE_POSTGRES_URL") or parser.error("Set FOLDLINE_POSTGRES_URL to a server.")
            store = stack.enter_context(scratch_database(server))
        figures = anyio.run(measure, store, options.rounds, options.kills)
    print(f"| On {options.store}, in ms | Median | Worst | Samples |\n|---|---|---|---|")
    for name, seconds in figures.items():
        print(f"| {name} | {statistics.median(seconds) * 1000:.1f} | {max(seconds) * 1000:.1f} | {len(seconds)} |")
    return int(max(figures[STOP]) * 1000 > options.limit)


if __name__ == "__main__":
    sys.exit(main())
