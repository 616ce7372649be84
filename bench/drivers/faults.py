"""Puts one driver through one fault, and prints what came of it as JSON. `python -m bench.frameworks` runs this."""

from __future__ import annotations

import harness  # isort: split

import argparse
import asyncio
import importlib
import json
import os
import re
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

# The size at which a runtime is told to summarize.
SCENARIOS = {"overflow": 100_000, "summary_empty": 12_000, "summary_500": 12_000, "stall": 12_000}
SCENARIOS |= dict.fromkeys(["crash", "reopen"])


class Setup(harness.Setup):
    during_tool: Callable[[], Awaitable[None]] | None = None

    async def run_tool(self, query: str) -> str:
        if self.during_tool:
            await self.during_tool()
        return await super().run_tool(query)


async def stored(peer: Any, driver: str) -> object:
    """The session's messages, through the runtime's ordinary API."""
    match driver:
        case "langgraph":
            return (await peer.agent.aget_state({"configurable": {"thread_id": "s"}})).values["messages"]
        case "openai_agents":
            return await peer._session("s").get_items()
        case "pydantic_ai":
            return (await peer._load("s")).messages
    return await peer.stored("s")


class Faults(harness.Bench):
    """Each scenario returns its turns. `seeded` and the labels of the turns say which messages should be stored."""

    seeded = faulty_summaries = 0

    async def start(self, seeded: int, **config: object) -> None:
        await self.peer.seed("warm", harness.history(2, "warm"))
        await self._timed("warm", "warm")  # So that no turn below pays for imports.
        self.seeded = seeded
        self._control("/_config", **config)
        await self.peer.seed("s", harness.history(seeded))

    async def attempt(self, label: str) -> harness.Json:
        try:
            return {"label": label, **await asyncio.wait_for(self._timed("s", label), 45)}
        except Exception as error:
            return {"label": label, "error": type(error).__name__}

    async def overflow(self) -> list[harness.Json]:
        """The turn's first request fits. The one that carries the tool's result does not."""

        async def shrink() -> None:
            self.setup.during_tool = None
            self._control("/_config", context_limit=self._control("/_drain")["last_bytes"] // 4 + 50)

        await self.start(100)
        self.setup.during_tool = shrink
        return [await self.attempt("OVERFLOW"), await self.attempt("NEXT")]

    async def summary_empty(self, mode: str = "empty") -> list[harness.Json]:
        """The session starts above the threshold. The summarizer fails for two turns, 3 s apart, and then works."""
        await self.start(130, summary_mode=mode)
        turns = [await self.attempt("FIRST")]
        await asyncio.sleep(3)  # So that a summary in the background meets the fault too.
        turns.append(await self.attempt("NEXT"))
        self.faulty_summaries = self._control("/_drain")["summary_calls"]
        self._control("/_config", summary_mode="ok")
        return [*turns, await self.attempt("THIRD")]

    async def summary_500(self) -> list[harness.Json]:
        return await self.summary_empty("500")

    async def stall(self) -> list[harness.Json]:
        """The session grows through the threshold. A summary takes 2 s, and the user pauses 1 s between turns."""
        await self.start(70, summary_delay=2.0)
        turns = []
        for number in range(14):
            turns.append(await self.attempt(f"TURN-{number:02}"))
            await asyncio.sleep(1)
        return turns

    async def crash(self) -> None:
        """This process is killed half a second into a tool. `reopen` follows, on the same store."""

        async def die() -> None:
            await asyncio.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)

        await self.start(2)
        await self._timed("s", "BEFORE")
        self.setup.during_tool = die
        await self._timed("s", "KILLED")

    async def reopen(self) -> list[harness.Json]:
        self.seeded = 2
        return [await self.attempt("NEXT"), await self.attempt("AGAIN")]


async def run(options: argparse.Namespace) -> harness.Json:
    driver, _, variant = options.target.partition(":")
    importlib.import_module(f"driver_{driver}")
    [peer_type] = harness.Peer.__subclasses__()
    peer = peer_type(Setup(options.port, options.store, variant or "default", SCENARIOS[options.scenario], 128_000))
    await peer.open()
    try:
        bench = Faults(peer, options)
        turns = await getattr(bench, options.scenario)()
        text = repr(await stored(peer, driver))
    finally:
        await peer.close()
    expected = [f"seed-{number:04}-s" for number in range(bench.seeded)] + [turn["label"] for turn in turns]
    expected += ["BEFORE", "KILLED"] if options.scenario == "reopen" else []
    found = set(re.findall(r"([\w-]+) the quick brown fox", text))
    missing = [label for label in expected if label not in found]
    return {"turns": turns, "missing": missing, "faulty_summaries": bench.faulty_summaries}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", metavar="DRIVER[:VARIANT]")
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--store", type=Path, required=True)
    print(json.dumps(asyncio.run(run(parser.parse_args()))))
