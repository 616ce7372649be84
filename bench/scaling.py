"""How each operation's time grows with the log. The logs differ in length, and have views of the same size."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import anyio

from bench.drivers.mock_server import CHUNK_TEXT, TOOL_ARGUMENTS, TOOL_NAME
from bench.tables import markdown
from foldline.kernel import Agent, ModelSummarizer, RuntimeKernel, tool
from foldline.providers import OpenAIChat
from foldline.runtime import count_tokens

MOCK = Path(__file__).parent / "drivers" / "mock_server.py"
RESULT = "tool result " * 85
BATCH = 50_000


def history(first, count):
    """Short messages, in which names come and go as they do in real work."""
    pick = random.Random(first).randrange
    return [
        {"role": ("user", "assistant")[n % 2], "content": f"Ticket T{n} is about src/part_{pick(500)}.py, so mend it."}
        for n in range(first, first + count)
    ]


class Times:
    def __init__(self):
        self.samples = defaultdict(lambda: defaultdict(list))

    @contextmanager
    def of(self, operation, size):
        began = time.perf_counter()
        yield
        self.samples[operation][size].append((time.perf_counter() - began) * 1000)


async def whole_log_operations(kernel, size, times):
    batches = [history(first, min(BATCH, size - first)) for first in range(0, size, BATCH)]
    with times.of("Import", size):
        while batches:
            await kernel.import_messages("s", batches.pop(0))
    with times.of("First fold, extractive", size):
        assert (await kernel.compact_session("s")).kind == "compacted"
    with times.of("First search, which builds the index", size):
        assert await kernel.search_history("s", "T500")
    with times.of("Verify", size):
        assert (await kernel.verify_session("s")).events > size
    with times.of("Fork", size):
        await kernel.fork_session("s", "fork")


async def everyday_operations(agent, store, size, times, serial):
    began = time.perf_counter()
    async with RuntimeKernel(agent, store=store) as kernel:
        await kernel.process_turn("s", "Resume")
        times.samples["Cold resume: open, and take a turn"][size].append((time.perf_counter() - began) * 1000)
        await kernel.import_messages("s", history(size + serial * 100, 100))
        for _ in range(10):
            with times.of("Turn", size):
                assert (await kernel.process_turn("s", "Go on")).steps == 2
        with times.of("Rolling fold", size):
            assert (await kernel.compact_session("s")).kind == "compacted"
        await kernel.search_history("s", "T0")
        with times.of("Search", size):
            assert await kernel.search_history("s", f"ticket T{serial * 7} part")


async def disk_ratio(agent, store, turns=300):
    """The turn that `python -m bench` times."""
    prompt = ("the quick brown fox jumps over the lazy dog " * 10)[:400]
    async with RuntimeKernel(agent, store=store) as kernel:
        for _ in range(turns):
            await kernel.process_turn("s", prompt)
        assert await kernel.search_history("s", "fox")
    return store.stat().st_size / (turns * len(prompt + TOOL_NAME + TOOL_ARGUMENTS + RESULT + CHUNK_TEXT * 20))


async def measure(url, stores, folder, rounds):
    async def lookup(query: str) -> str:
        return RESULT

    model, writer = (OpenAIChat("m", base_url=url + path, context_window=10**6) for path in ("/v1", "/summarizer/v1"))
    agent, times = Agent(model, tools=[tool(lookup, name=TOOL_NAME)], summarizer=ModelSummarizer(writer)), Times()
    count_tokens("Load the tokenizer first.")
    for size, store in stores.items():
        async with RuntimeKernel(store=store) as kernel:
            await whole_log_operations(kernel, size, times)
    for serial in range(rounds):
        for size, store in list(stores.items())[:: -1 if serial % 2 else 1]:
            await everyday_operations(agent, store, size, times, serial)
    rows = [[name, *(median(by_size[size]) for size in stores)] for name, by_size in times.samples.items()]
    header = ["Median ms", *(f"{size:,} events" for size in stores), "Last / first"]
    print(markdown(header, [[*row, f"{row[-1] / row[1]:,.2f}x"] for row in rows]))
    print(f"\nA SQLite store, with its index, is {await disk_ratio(agent, folder / 'disk.db'):.2f}x its payload.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1000, 10_000, 100_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--postgres", action="store_true", help="use a private PostgreSQL server instead of SQLite")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=".")))
        stores = {size: folder / f"{size}.db" for size in options.sizes}
        if options.postgres:
            from tests.support.postgres import Cluster, scratch_database

            server = stack.enter_context(Cluster()).url
            stores = {size: stack.enter_context(scratch_database(server)) for size in options.sizes}
        mock = stack.enter_context(subprocess.Popen([sys.executable, MOCK], stdout=subprocess.PIPE, text=True))
        stack.callback(mock.terminate)
        anyio.run(measure, f"http://127.0.0.1:{mock.stdout.readline().strip()}", stores, folder, options.rounds)


if __name__ == "__main__":
    main()
