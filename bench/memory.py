"""Use many sessions in turn, and report the process's peak memory. Each store is measured in a process of its own."""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import anyio

from foldline.kernel import Agent, RuntimeKernel
from foldline.providers import ScriptedProvider
from foldline.runtime import ToolCall, ToolResult
from tests.support.postgres import Cluster

LIMIT_MB = 400  # What docs/performance.md states for a process with the default `memory_budget`.


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


async def use(spec, sessions, rounds, size, hoard):
    def fetch(key: str) -> str:
        """Fetch a record."""
        return f"{key} holds these words. " * (size // 30)

    def script(request):
        if not hoard:
            provider.requests.clear()
        request.memo["body"] = "".join(message.text for message in request.messages).encode()  # As HTTP providers do.
        last = request.messages[-1]
        return "It is done." if isinstance(last, ToolResult) else ToolCall("c", "fetch", f'{{"key":"{last.text}"}}')

    provider, peaks = ScriptedProvider(script), {}
    async with RuntimeKernel(Agent(provider, "Work.", [fetch]), store=spec) as kernel:
        for done, n in enumerate([*range(sessions)] * rounds, 1):
            turn = await kernel.process_turn(f"s{n}", f"key{done:06}")
            assert turn.steps == 2, turn
            if done in (1, sessions // 10, sessions // 2) or not done % sessions:
                peaks[done] = peak_mb()
    return peaks


def measure(*arguments):
    return anyio.run(use, *arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["sqlite", "postgres"], action="append", help="both, by default")
    parser.add_argument("--sessions", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=2, help="turns for each session")
    parser.add_argument("--size", type=int, default=20_000, help="bytes in each turn's tool result")
    parser.add_argument("--sabotage", action="store_true", help="keep every request, so that the check fails")
    arguments, columns = parser.parse_args(), {}
    for store in arguments.store or ["sqlite", "postgres"]:
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            spec = stack.enter_context(Cluster()).url if store == "postgres" else f"{folder}/sessions.db"
            process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            work = arguments.sessions, arguments.rounds, arguments.size, arguments.sabotage
            columns[store] = process.submit(measure, spec, *work).result()
    print(f"{'peak MB after':16}", *(f"{store:>9}" for store in columns))
    for turns in columns[store]:
        print(f"{turns:9,} turns ", *(f"{column[turns]:9.0f}" for column in columns.values()))
    if any(max(column.values()) > LIMIT_MB for column in columns.values()):
        sys.exit(f"That is over {LIMIT_MB} MB.")


if __name__ == "__main__":
    main()
