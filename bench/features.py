"""Time each of the kernel's features at one size and at ten times that, and two things that must not slow a turn.

The sessions are real transcripts, repeated. The model answers at once, with no HTTP, and the store is a SQLite file.
"""

import argparse
import itertools
import logging
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

import anyio

from bench.drivers.mock_server import SUMMARY_TEXT
from bench.search import copies, fts5, transcript_texts
from bench.tables import markdown
from foldline.kernel import Agent, Hooks, RuntimeKernel, tool
from foldline.kernel.stores.sqlite.backup import back_up
from foldline.providers import Fallback
from foldline.runtime import AssistantMessage, Limits, ProviderError, Text, ToolCall, ToolResult, count_tokens

ROUNDS = 30
WINDOW = 200_000
SECRET = "hunter2-correct-horse"


class Model:
    """Makes the calls that the prompt lists, as in `call: work work`, and then answers."""

    def __init__(self, name="model"):
        self.name, self._ids = name, itertools.count()

    async def limits(self):
        return Limits(WINDOW)

    async def generate(self, request, emit):
        last = request.messages[-1]
        if isinstance(last, ToolResult) or not last.text.startswith("call:"):
            return AssistantMessage((Text("Done."),))
        return AssistantMessage(tuple(ToolCall(f"c{next(self._ids)}", name) for name in last.text.split()[1:]))


class Down(Model):
    async def generate(self, request, emit):
        raise ProviderError("The server is overloaded.", "capacity")


class PassThrough(Hooks):
    async def on_input(self, context, text):
        return text

    async def around_model(self, context, request, call):
        return await call()

    async def around_tool(self, context, tool_call, call):
        return await call()


async def work() -> str:
    """Do some work."""
    return "It is done."


@tool(external=True)
def ask_client() -> str:
    """Ask the client."""


async def summarize(span):
    return SUMMARY_TEXT


def agent_with(provider=None, **options):
    return Agent(provider or Model(), tools=[work, ask_client], **{"summarizer": summarize, **options})


def session_of(texts, megabytes):
    messages, size, source = [], 0, copies(texts)
    while size < megabytes * 1e6:
        messages.append(next(source))
        size += len(messages[-1].text.encode())
    return messages


class Times(defaultdict):
    """Milliseconds, by what took them."""

    def __init__(self):
        super().__init__(list)

    @contextmanager
    def of(self, operation):
        began = time.perf_counter()
        yield
        self[operation].append((time.perf_counter() - began) * 1000)


async def time_turns(kernel, times, scale):
    """Each kind of turn has a session of its own, with `scale` times as many hooks, calls, pins or agents."""
    team = [agent_with(name=f"agent{number}") for number in range(5 * scale)]
    plain, fallback = agent_with(), agent_with(Fallback(*(Down(f"down{n}") for n in range(scale)), Model()))
    kinds = {
        "A turn with one call": (plain, "call: work"),
        "with 2 or 20 hooks": (agent_with(hooks=[PassThrough() for _ in range(2 * scale)]), "call: work"),
        "with 10 or 100 calls in order": (plain, "call:" + " work" * 10 * scale),
        "with 20 or 200 pins": (plain, "call: work"),
        "behind 1 or 10 providers that are down": (fallback, "call: work"),
    }
    for number in range(20 * scale):
        await kernel.pin("with 20 or 200 pins", f"Rule {number}: leave module_{number}.py as it is.")
    triage = agent_with(handoffs=team)
    for number in range(ROUNDS):
        for name, (agent, prompt) in kinds.items():
            with times.of(name):
                assert (await kernel.process_turn(name, prompt, agent=agent)).steps == 2
        with times.of("with a hand-off to one of 5 or 50 agents"):
            await kernel.process_turn(f"handed{number}", "call: transfer_to_agent0", agent=triage)
        with times.of("with 1 or 10 external calls, answered and resumed"):
            turn = await kernel.process_turn("external", "call:" + " ask_client" * scale)
            for pending in turn.pending_results:
                await kernel.submit_result("external", pending.call_id, "Yes.")
            assert (await kernel.resume_turn("external")).status == "completed"


async def time_history(kernel, times, messages, store):
    """The session is imported in spans that fill half of the window, and folded after each."""
    await kernel.import_messages("s", [{"role": "user", "content": f"My password is {SECRET}"}])
    span, size = [], 0
    for message in messages:
        span.append(message)
        if (size := size + len(message.text)) > WINDOW * 2:
            await kernel.import_messages("s", span)
            with times.of("A fold, with its checkpoint"):
                assert (await kernel.compact_session("s")).kind == "compacted"
            span, size = [], 0
    await kernel.search_history("s", "index all of it")
    for number in range(ROUNDS):
        turn = await kernel.process_turn("s", "call: work")
        with times.of("Rewind a turn"):
            await kernel.rewind("s", turn.turn_id)
        with times.of("Search"):
            assert await kernel.search_history("s", f"why did test {number} fail")
        with times.of("Set metadata"):
            await kernel.set_metadata("s", {"user": "u1", "title": f"Try {number}"})
        with times.of("List a user's sessions"):
            assert await kernel.list_sessions(where={"user": "u1"}, order="recent")
    with times.of("Back up"):
        back_up(store, store.with_name("backup.db"))
    with times.of("Verify"):
        await kernel.verify_session("s")
    with times.of("Redact from the first message"):
        assert (await kernel.redact("s", SECRET)).events
    with times.of("Delete"):
        await kernel.delete_session("s")


async def sizes(texts, megabytes):
    columns = []
    for scale in 1, 10:
        columns.append(times := Times())
        with TemporaryDirectory(dir=".") as folder:
            async with RuntimeKernel(agent_with(), store=(store := Path(folder, "db"))) as kernel:
                await time_turns(kernel, times, scale)
                await time_history(kernel, times, session_of(texts, megabytes * scale), store)
    rows = [[name, *(median(column[name]) for column in columns)] for name in columns[0]]
    header = ["Median ms", f"{megabytes} MB", f"{megabytes * 10} MB", "Ratio"]
    print(markdown(header, [[name, f"{a:,.2f}", f"{b:,.2f}", f"{b / a:.1f}x"] for name, a, b in rows]))


async def neighbour(texts, megabytes):
    """The slowest turn of another session during each operation, against the time that FTS5 takes to index the text."""
    messages, times = session_of(texts, megabytes), Times()

    async def take_turns(operation, done):
        for number in itertools.count():
            with times.of(operation):
                await anyio.sleep(0.01)  # A stalled event loop shows in this too.
                await kernel.process_turn(f"{operation}{number // 20}", "Hello")
            if done.is_set():
                return

    with TemporaryDirectory(dir=".") as folder:
        with times.of("FTS5"):
            fts5(dict(enumerate(message.text for message in messages)), f"{folder}/fts5.db").close()
        async with RuntimeKernel(agent_with(), store=f"{folder}/db") as kernel:
            operations = {
                "Import": lambda: kernel.import_messages("s", messages),
                "Search": lambda: kernel.search_history("s", "why did the build fail"),
                "Fold": lambda: kernel.compact_session("s"),
                "Delete": lambda: kernel.delete_session("s"),
            }
            for name, operation in operations.items():
                async with anyio.create_task_group() as group:
                    group.start_soon(take_turns, name, done := anyio.Event())
                    await anyio.sleep(0.05)
                    with times.of(f"{name} itself"):
                        await operation()
                    done.set()
    [plain] = times["FTS5"]
    rows = [
        [name, *times[f"{name} itself"], max(times[name]), f"{max(times[name]) / plain:.2f}x"] for name in operations
    ]
    print(markdown([f"{megabytes} MB", "ms", "Slowest other turn, ms", f"Of FTS5's {plain:,.0f} ms"], rows))


async def summarizer_down(texts, turns=200):
    """Two sessions take turns, one a little below the soft mark and one a little past it."""
    attempts, wall, cpu = [], Times(), defaultdict(float)

    async def fail(span):
        attempts.append(span.token_budget)
        raise ProviderError("The server is overloaded.", "capacity")

    with TemporaryDirectory(dir=".") as folder:
        async with RuntimeKernel(agent_with(summarizer=fail), store=f"{folder}/db") as kernel:
            for name, share in ("Below the soft mark", 0.5), ("Past it", 0.68):
                source, messages, tokens = copies(texts), [], 0
                while tokens < WINDOW * share:
                    messages.append(message := next(source))
                    tokens += count_tokens(message.text) + 8
                await kernel.import_messages(name, messages)
                await kernel.process_turn(name, "call: work")
            for name in ["Below the soft mark", "Past it"] * 4:
                began = time.process_time()
                for _ in range(turns // 4):
                    with wall.of(name):
                        await kernel.process_turn(name, "call: work")
                await anyio.sleep(0.2)  # An attempt in the background counts too.
                cpu[name] += (time.process_time() - began) * 1000 / turns
            assert attempts and not (await kernel.read_context("Past it")).checkpoint
    rows = [[name, median(wall[name]), mean(wall[name]), cpu[name]] for name in wall]
    rows.append(["Ratio", *(f"{past / below:.2f}x" for below, past in zip(rows[0][1:], rows[1][1:], strict=True))])
    print(markdown([f"{turns} turns, {len(attempts)} failed summaries", "p50 ms", "Mean ms", "CPU ms"], rows))


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.features", description=__doc__)
    parser.add_argument("measure", choices=["sizes", "neighbour", "summarizer-down"])
    parser.add_argument("corpus", type=Path, help="a folder with transcripts/")
    parser.add_argument("--megabytes", type=int, help="the session's size: 2 for `sizes`, and 20 for `neighbour`")
    options = parser.parse_args()
    texts = transcript_texts(options.corpus)
    logging.disable(logging.WARNING)  # The outages are on purpose.
    count_tokens("Load the tokenizer first.")
    match options.measure:
        case "sizes":
            anyio.run(sizes, texts, options.megabytes or 2)
        case "neighbour":
            anyio.run(neighbour, texts, options.megabytes or 20)
        case "summarizer-down":
            anyio.run(summarizer_down, texts)


if __name__ == "__main__":
    main()
