"""A scripted model that holds every request to the rules of `Request`, and the props that kernel tests share."""

import json
import random
import re

import anyio

from foldline.kernel import Agent, RuntimeKernel
from foldline.providers import ScriptedProvider
from foldline.runtime import AssistantMessage, ProviderError, ToolCall, ToolResult, UserMessage, as_text

SUMMARY = "## Goal\nShip.\n## Progress\nHalf.\n## Key Decisions\nNone.\n## Next Steps\nRest.\n## Critical Context\nNil."
_WORDS = ["river", "stone", "light", "paper", "green", "north", "table", "music", "cloud", "glass", "horse", "field"]


def words(count, seed=0):
    """Text of about `count` tokens."""
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


def call(name, id="c", /, **arguments):
    return ToolCall(id, name, json.dumps(arguments))


def shown(request):
    return "\n".join([request.instructions, *map(as_text, request.messages)])


def wants_summary(request):
    last = request.messages[-1]
    return isinstance(last, UserMessage) and last.kind == "notice" and "## Critical Context" in last.text


def check_valid(request):
    assert isinstance(request.messages[0], UserMessage), "A request starts with a user message."
    due, seen = [], set()
    for message in request.messages:
        assert message.parts and (message.text.strip() or not message.text), "A message is empty."
        if isinstance(message, ToolResult):
            assert due and due.pop(0) == message.call_id, "A result does not follow its call."
            continue
        assert not due, "A call has no result."
        for each in message.calls if isinstance(message, AssistantMessage) else ():
            assert re.fullmatch(r"[A-Za-z0-9_-]{1,40}", each.id) and each.id not in seen
            assert isinstance(json.loads(each.arguments), dict)
            seen.add(each.id)
            due.append(each.id)
    assert not due, "A call has no result."


class Model(ScriptedProvider):
    """Says "OK" once a list of replies runs out. Requests for a summary go to `summary`, and not to the script.

    It has a real window of `window` tokens, and claims `claims` if that is given.
    """

    def __init__(self, script=(), window=128_000, *, summary=SUMMARY, claims=None, **options):
        super().__init__(self._reply, context_window=window, **options)
        replies = None if callable(script) else iter(script)
        self.script = script if callable(script) else lambda request: next(replies, "OK")
        self.summary, self.claims = summary, claims
        self.asked, self.summaries, self.refused, self.invalid = [], [], [], []

    async def limits(self):
        limits = await super().limits()
        return type(limits)(self.claims or limits.context_window, limits.max_output_tokens)

    async def generate(self, request, emit):
        try:
            check_valid(request)
        except AssertionError as problem:
            self.invalid.append(problem)
            raise
        self.emit = emit
        try:
            return await super().generate(request, emit)
        except ProviderError as error:
            self.refused += [error] if error.too_large else []
            raise

    def _reply(self, request):
        if wants_summary(request):
            self.summaries.append(request)
            return self.summary(request) if callable(self.summary) else self.summary
        self.asked.append(request)
        return self.script(request)

    @property
    def last(self):
        return shown(self.asked[-1])


class Gate:
    """Holds up whoever calls it until it is opened, and then gives `result`."""

    def __init__(self, result="passed"):
        self.result, self.calls = result, 0
        self.reached, self.opened = anyio.Event(), anyio.Event()

    async def __call__(self, *_):
        self.calls += 1
        self.reached.set()
        await self.opened.wait()
        return self.result

    def open(self):
        self.opened.set()

    @property
    def tool(self):
        async def wait():
            return await self()

        return wait


def read(tokens: int, seed: int = 0) -> str:
    """Read some text."""
    return words(tokens, seed)


async def broken(span):
    raise RuntimeError("no summary today")


def kernel_for(model, *tools, store=":memory:", **options):
    return RuntimeKernel(Agent(model, tools=tools, **options), store=store)


def chatter(turns, tokens=100):
    return [
        {"role": role, "content": f"{role} {turn}: {words(tokens // 2, turn)}"}
        for turn in range(turns)
        for role in ("user", "assistant")
    ]


async def logged(kernel, kind, session="s"):
    return [event for event in await kernel.read_events(session) if isinstance(event, kind)]


async def idle(kernel, session="s"):
    """Wait until the session has neither a turn nor a fold under way."""
    async with kernel.follow(session, after=len(await kernel.read_events(session))) as updates:
        async for _ in updates:
            pass
