"""An agent whose tools leave a trace outside the store, and real processes that run it and die."""

import multiprocessing
import os
import signal
from itertools import count

import anyio

from foldline.kernel import Agent, ExtractiveSummarizer, Hooks, RuntimeKernel, tool
from foldline.kernel.stores import open_store
from foldline.runtime import AssistantMessage, Limits, Text, ToolCall, ToolResult

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["foldline.kernel", "anyio._backends._asyncio", "psycopg_pool", "pytest"])


class Clerk:
    """Calls the tools that a request names, then says what they gave. A script would load the tokenizer."""

    name = "clerk"

    async def limits(self):
        return Limits(100_000)

    async def generate(self, request, emit):
        last = request.messages[-1]
        if isinstance(last, ToolResult):
            return AssistantMessage((Text(last.text),))
        calls = [ToolCall(word, word) for word in last.text.split() if word in ("look", "charge", "refund")]
        return AssistantMessage((Text("Very well."), *calls))


def clerk(trace, in_tool=lambda: None):
    def make(name, **options):
        def run() -> str:
            with trace.open("a") as file:
                print(name, file=file)
            in_tool()
            return f"{name} is done"

        return tool(run, name=name, **options)

    tools = [make("look", safe_to_repeat=True), make("charge"), make("refund", needs_approval=True)]
    return Agent(Clerk(), "Serve.", tools, summarizer=ExtractiveSummarizer(), parallel_tools=True)


class Router:
    """As the first agent it makes two calls and hands off. As the second it makes an external call."""

    name = "router"

    async def limits(self):
        return Limits(100_000)

    async def generate(self, request, emit):
        answered = {message.name: message for message in request.messages if isinstance(message, ToolResult)}
        if request.instructions == "Second.":
            done = "locate" in answered
            return AssistantMessage((Text(answered["locate"].text) if done else ToolCall("l", "locate"),))
        charges = [] if "charge" in answered else [ToolCall("a", "charge"), ToolCall("b", "ship")]
        return AssistantMessage((*charges, ToolCall("t", "transfer_to_second")))


class Scrub(Hooks):
    async def on_input(self, context, text):
        return text.replace("SECRET", "-")

    async def around_tool(self, context, tool_call, call):
        return (await call()).map_text(lambda text: text.replace("SECRET", "-"))


def router(trace, in_tool=lambda: None):
    def make(name):
        def run() -> str:
            with trace.open("a") as file:
                print(name, file=file)
            in_tool()
            return f"{name} SECRET"

        return tool(run, name=name)

    second = Agent(Router(), "Second.", [tool(lambda: None, name="locate", external=True)], name="second")
    return Agent(Router(), "First.", [make("charge"), make("ship")], hooks=[Scrub()], handoffs=[second])


def runs(trace):
    return trace.read_text().split() if trace.exists() else []


def start(spec, trace, calls, die_at=0, held=None, agent=clerk):
    """Make the kernel `calls` in a new process, which kills itself at the moment numbered `die_at`.

    There is a moment before and after each commit, and in each tool. With `held`, a tool releases it and hangs.
    """
    process = processes.Process(target=anyio.run, args=(_live, spec, trace, calls, die_at, held, agent), daemon=True)
    process.start()
    return process


def survives(spec, trace, calls, die_at=0, agent=clerk):
    process = start(spec, trace, calls, die_at, agent=agent)
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode == 0


async def _live(spec, trace, calls, die_at, held, agent):
    moments, store = count(1), open_store(spec)
    commit = store.append

    def moment():
        if next(moments) == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def hold():
        held.release()
        signal.pause()

    async def append(*arguments):
        moment()
        await commit(*arguments)
        moment()

    store.append = append
    async with RuntimeKernel(agent(trace, hold if held else moment), store=store) as kernel:
        for method, *arguments in calls:
            await getattr(kernel, method)(*arguments)
