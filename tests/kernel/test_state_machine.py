"""Random sessions, with the promises checked on every request. Set FOLDLINE_EXAMPLES for a longer search."""

import itertools
import os
import tempfile
from contextlib import ExitStack, suppress
from functools import partial

import anyio
import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from foldline.kernel import Agent, ContextBudgetExhausted, Hooks, RuntimeKernel, tool
from foldline.runtime import (
    AssistantMessage,
    CompactionPolicy,
    Message,
    ProviderError,
    Text,
    Thinking,
    ToolResult,
    TurnEnded,
    UserMessage,
)
from support.model import SUMMARY, Model, call, idle, logged, read, words
from support.promises import check_requests, contents

INSTRUCTIONS = {"first": "Follow the rules.", "second": "Mind the money."}
SECRET = "<secret>"
SUMMARIES = {
    "good": lambda request: SUMMARY,
    "slow": lambda request: later(SUMMARY),
    "hangs": lambda request: anyio.sleep_forever(),
    "raises": lambda request: ProviderError("Down.", "capacity"),
    "crashes": lambda request: KeyError("bug"),
    "empty": lambda request: "",
    "malformed": lambda request: "Sure!",
    "cut off": lambda request: AssistantMessage((Text(SUMMARY),), finish="length"),
    "too long": lambda request: f"{SUMMARY} {words(20_000)}",
    "calls": lambda request: call("pay", number=-1),
}
WINDOWS = st.sampled_from([2500, 4000, 16_000])
SIZES = st.sampled_from([1, 60, 500, 1200])
ACTIONS = st.sampled_from(
    [1, 300, 1500, 30_000, "fail", "pay", "steer", "pin", "fold", "stop", "ask", "hand off", "plan", "leak"]
)
STEPS = st.lists(st.tuples(SIZES, st.lists(ACTIONS, min_size=1, max_size=3)), max_size=5)


async def later(reply):
    for _ in range(300):
        await anyio.lowlevel.checkpoint()
    return reply


async def make_event():
    return anyio.Event()


async def is_set_soon(event):
    with anyio.move_on_after(60):
        await event.wait()
    return event.is_set()


class Scrub(Hooks):
    async def on_input(self, context, text):
        return text.removesuffix(SECRET)

    async def around_model(self, context, request, call):
        return (await call()).map_text(lambda text: text.removesuffix(SECRET))

    async def around_tool(self, context, tool_call, call):
        return (await call()).map_text(lambda text: text.removesuffix(SECRET))


def ask():
    raise AssertionError("An external tool never runs here.")


def plan(number: int):
    return f"plan {number}"


class Sessions(RuleBasedStateMachine):
    backend = "asyncio"

    @initialize(window=WINDOWS, tail=st.sampled_from([None, 0, 10**6]))
    def begin(self, window, tail):
        self.stack = ExitStack()
        self.folder = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.portal = self.stack.enter_context(start_blocking_portal(self.backend))
        self.live = self.stack.enter_context(ExitStack())
        self.policy = CompactionPolicy(tail_tokens=tail, deadline=0.05)
        self.serial = itertools.count()
        self.session, self.summary, self.plan, self.turn = "s", "good", [], None
        self.pins, self.standing, self.accepted, self.known = {}, [], [], []
        self.requests, self.approved, self.paid, self.models, self.broken = {}, set(), [], [], []
        self.turns, self.leaks, self.redacted_at = [], [], 0
        self.change_model(window)
        self.restart()

    def run(self, function, *arguments, **options):
        return self.portal.call(partial(function, *arguments, **options))

    def reply(self, request):
        """Instructions, pins, and this turn's request and steering are there, each once."""
        texts = [message.text.removeprefix("Standing rule:\n") for message in request.messages]
        if request.instructions not in INSTRUCTIONS.values() or any(texts.count(t) != 1 for t in self.due):
            self.broken.append((self.due, texts))
        number = next(self.serial)
        self.requests[f"reply {number}"] = request
        size, actions = self.plan.pop(0) if self.plan else (60, [])
        calls = [self.call_for(action, request) for action in actions]
        return [Thinking(f"reply {number}"), words(size, number) + SECRET, *calls]

    @property
    def due(self):
        return [*self.pins.values(), *self.standing]

    def call_for(self, action, request):
        if action in ("pay", "plan"):
            return call(action, number=next(self.serial))
        if action in ("ask", "hand off"):
            return call("ask" if action == "ask" else next(t.name for t in request.tools if "transfer" in t.name))
        return call("read", tokens=action) if isinstance(action, int) else call("act", action=action)

    async def act(self, action: str):
        if action == "wait":
            self.waiting.set()
            await anyio.sleep_forever()
        with anyio.CancelScope(shield=True):
            match action:
                case "steer" | "pin":
                    await self.say(action)
                case "leak":
                    self.leaks.append(f"key-{next(self.serial)}-leaked")
                    return self.leaks[-1]
                case "fold":
                    await self.kernel.compact_session(self.session)
                case "stop":
                    await self.kernel.stop(self.session)
                case _:
                    raise OSError(action + SECRET)
        return None

    async def pay(self, number: int):
        self.paid.append(number)

    async def say(self, kind):
        text = f"{kind} {next(self.serial)} {words(20)}"
        kernel = self.other if len(text) % 2 else self.kernel
        with suppress(ContextBudgetExhausted):
            if kind == "steer":
                await kernel.steer(self.session, text + SECRET)
                self.standing.append(text)
            elif len(self.pins) < 3:
                self.pins[await kernel.pin(self.session, text + SECRET)] = text
            else:
                return
            self.accepted.append(text)

    def ended(self, turn):
        self.turn = turn
        assert turn.status in ("completed", "stopped", "awaiting_approval", "awaiting_result", "limit_reached")
        if turn.status == "completed":
            self.standing = []

    @rule(size=SIZES, steps=STEPS)
    def take_turn(self, size, steps):
        prompt = f"request {next(self.serial)} {words(min(size, 500))}"
        self.plan, self.standing = list(steps), [prompt]
        self.ended(self.run(self.kernel.process_turn, self.session, prompt + SECRET, agent=self.agent))
        self.accepted.append(prompt)
        self.turns.append(self.turn)

    @rule(steer=st.booleans())
    def stop_from_elsewhere(self, steer):
        prompt = f"request {next(self.serial)}"
        self.plan, self.standing, self.waiting = [(1, ["wait"])], [prompt], self.run(make_event)
        turn = self.run(self.kernel.start_turn, self.session, prompt, agent=self.agent)
        assert self.run(is_set_soon, self.waiting), self.run(self.kernel.read_turn, self.session)
        if steer:
            self.run(self.say, "steer")
        assert self.run(self.other.stop, self.session)
        self.accepted.append(prompt)
        self.ended(self.run(self.other.read_turn, self.session, turn.turn_id))
        assert self.turn.status == "stopped"

    @precondition(lambda self: self.turns)
    @rule(back=st.integers(1, 3))
    def rewind(self, back):
        turn, self.turns = self.turns[-back:][0], self.turns[:-back]
        self.run(self.other.rewind, self.session, turn.turn_id)
        after = self.run(self.kernel.read_context, self.session)
        if turn.first_seq > 1:
            assert contents(after) == contents(self.run(self.kernel.read_context, self.session, turn.first_seq - 1))
        self.pins, self.standing, self.turn = {pin.seq: pin.text for pin in after.pins}, [], None

    @precondition(lambda self: self.leaks)
    @rule()
    def redact(self):
        self.run(self.audit)
        leak, before = self.leaks.pop(), self.known
        self.run(self.other.redact, self.session, leak)
        self.known = self.run(self.kernel.read_events, self.session)
        self.redacted_at = len(self.known)
        assert leak not in str(self.known)
        texts = [[e.text for e in log if isinstance(e, Message)] for log in (before, self.known)]
        assert [text.replace(leak, "[redacted]") for text in texts[0]] == texts[1], "Nothing else is lost."

    @precondition(lambda self: self.turn and self.turn.status != "completed")
    @rule(approve=st.booleans())
    def answer_and_resume(self, approve):
        for asked in self.turn.pending_approvals:
            self.approved |= {asked.arguments["number"]} if approve else set()
            self.run(self.kernel.approve if approve else self.kernel.deny, self.session, asked.call_id)
        for asked in self.turn.pending_results:
            self.run(self.other.submit_result, self.session, asked.call_id, f"answered{SECRET}")
        self.ended(self.run(self.kernel.resume_turn, self.session, agent=self.agent))

    @precondition(lambda self: self.turn)
    @rule(kind=st.sampled_from(["pin", "steer"]))
    def speak(self, kind):
        self.run(self.say, kind)

    @precondition(lambda self: self.pins)
    @rule()
    def unpin(self):
        self.run(self.kernel.unpin, self.session, self.pins.popitem()[0])

    @rule()
    def fold(self):
        outcome = self.run(self.kernel.compact_session, self.session, agent=self.agent)
        assert outcome.reason not in ("store_failed", "session_busy"), outcome

    @rule(summary=st.sampled_from(list(SUMMARIES)))
    def change_summarizer(self, summary):
        self.summary = summary

    @rule(window=WINDOWS)
    def change_model(self, window):
        model = Model(self.reply, window, name=f"m{window}", summary=lambda r: SUMMARIES[self.summary](r))
        self.models.append(model)
        tools = [read, self.act, tool(self.pay, needs_approval=True), tool(ask, external=True)]
        make = partial(Agent, model, tools=[*tools, tool(plan, keep_latest=True)], policy=self.policy)
        second = make(instructions=INSTRUCTIONS["second"], name="second", handoffs=[lambda: self.agent])
        self.agent = make(instructions=INSTRUCTIONS["first"], name="first", handoffs=[second], hooks=[Scrub()])

    @rule()
    def restart(self):
        self.live.close()
        kernels = (RuntimeKernel(self.agent, store=f"{self.folder}/db") for _ in range(2))
        self.kernel, self.other = (self.live.enter_context(self.portal.wrap_async_context_manager(k)) for k in kernels)

    @precondition(lambda self: self.turn)
    @rule()
    def fork(self):
        self.run(self.audit)
        source, self.session = self.session, f"fork {next(self.serial)}"
        at = self.run(self.kernel.fork_session, source, self.session)
        kept = {m.text for m in self.run(logged, self.kernel, UserMessage, self.session)}
        self.accepted, self.standing = ([t for t in texts if t in kept] for texts in (self.accepted, self.standing))
        self.pins = {pin.seq: pin.text for pin in self.run(self.kernel.read_context, self.session).pins}
        self.known, self.turn = self.known[:at], None
        self.turns = []
        self.run(self.kernel.delete_session, source)

    async def audit(self):
        kernel, session = self.kernel, self.session
        await idle(kernel, session)
        events = await kernel.read_events(session)
        assert events[: len(self.known)] == self.known, "No event changes."
        self.known = events
        said = [event.text for event in events if isinstance(event, UserMessage) and event.kind != "unpin"]
        assert all(said.count(text) == 1 for text in self.accepted), "Nothing is lost or doubled."
        assert all(e.text == words(len(e.text.split())) for e in events if isinstance(e, ToolResult) and e.clip)
        assert not any(isinstance(event, TurnEnded) and event.status == "running" for event in events)
        assert SECRET not in str(events), "Hooks run before anything is logged."
        replies = [event for event in events[self.redacted_at :] if isinstance(event, AssistantMessage)]
        requests = [self.requests[reply.parts[0].text] for reply in replies]
        await check_requests(kernel, session, requests, after=self.redacted_at)
        for reply, request in zip(replies, requests, strict=True):
            in_charge = (await kernel.read_context(session, reply.asked_at)).handed_to or "first"
            assert request.instructions == INSTRUCTIONS[in_charge], "The session stays with the agent that it went to."
        if events:
            await kernel.verify_session(session)

    def teardown(self):
        with getattr(self, "stack", ExitStack()):
            if hasattr(self, "kernel"):
                self.run(self.audit)
                assert not self.broken
                assert not any(model.refused or model.invalid for model in self.models), "Requests are valid and fit."
                assert len(self.paid) == len(set(self.paid)) and set(self.paid) <= self.approved


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_promises_hold_on_every_request(backend):
    examples = int(os.environ.get("FOLDLINE_EXAMPLES", 0))
    options = settings(
        max_examples=examples or 15,
        stateful_step_count=25,
        derandomize=not examples,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(type("Sessions", (Sessions,), {"backend": backend}), settings=options)
