"""The process that the soaks kill. It writes down what it was told and what it did, outside the store."""

import gc
import hashlib
import json
import os
import random
import shutil
import time
from collections import deque
from contextlib import contextmanager, suppress

import anyio

from foldline.kernel import Agent, FoldlineError, InvalidCall, NotFound, NotScrubbed, RuntimeKernel, SessionBusy, tool
from foldline.kernel.stores import HeadMoved, SQLiteStore, StoreError, open_store
from foldline.kernel.stores.contract import chained
from foldline.runtime import (
    AssistantMessage,
    Event,
    Limits,
    Text,
    TextDelta,
    ToolCall,
    ToolResult,
    TurnStarted,
    UserMessage,
    count_tokens,
)
from foldline.runtime.compaction.prompt import HEADINGS

PHASES = ("streaming", "in a tool", "folding", "committing")
WINDOW = 3000
READ_BYTES = 1 << 20  # A tool reads this much of each file, so that a long soak does not slow down as its store grows.
COPY_BYTES = 16 << 20  # For the same reason, it copies only the files that are smaller than this.
LINGER_SECONDS = 0.3  # A forked child that lives this long outlives its parent, and meets the next worker.

count_tokens("Workers are forked from a server that has imported this, so that none waits for the tokenizer.")


def fingerprint(event):
    return hashlib.sha256(repr(event).encode()).hexdigest()[:16]


def flaw_in(messages):
    """Why a provider would refuse these messages, or None."""
    if not isinstance(messages[0], UserMessage) or isinstance(messages[-1], AssistantMessage):
        return "it does not start with the user, or ends with the model"
    due = []
    for message in messages:
        if isinstance(message, ToolResult):
            if not due or due.pop(0) != message.call_id:
                return "a result answers no call"
        elif due:
            break
        elif isinstance(message, AssistantMessage):
            due = [call.id for call in message.calls]
    ids = [call.id for message in messages if isinstance(message, AssistantMessage) for call in message.calls]
    if due or len(ids) > len(set(ids)):
        return "a call has no result, or no id of its own"
    return "it does not fit" if sum(count_tokens(message.text) for message in messages) > WINDOW else None


class Worker:
    """It is its own model too. `busy` is shared memory, which counts the tasks in each of `PHASES`."""

    name = "soak"

    def __init__(self, spec, notes, seed, busy, sabotage):
        self.notes = os.open(notes, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.random, self.busy, self.sabotage = random.Random(seed), busy, sabotage
        self.folder = notes.with_name("store")
        self.store = open_store(spec)
        self.write, self.store.append = self.store.append, self.append

    def note(self, *fields):
        os.write(self.notes, json.dumps(fields).encode() + b"\n")  # The system has it now, so no kill can lose it.

    @contextmanager
    def phase(self, name):
        self.busy[PHASES.index(name)] += 1
        try:
            yield
        finally:
            self.busy[PHASES.index(name)] -= 1

    def misbehaves(self, chance):
        return self.sabotage and self.random.random() < chance

    async def append(self, session_id, expected, rows, *rest, **options):
        if rows[-1].body.startswith(b'{"type":"turn_ended"') and self.misbehaves(0.2):
            return
        with self.phase("committing"):
            try:
                await self.write(session_id, expected, rows, *rest, **options)
            except StoreError as error:
                if isinstance(self.store, SQLiteStore) and not isinstance(error, HeadMoved):  # No server can fail.
                    self.note("error", repr(error))
                raise

    def drop_locks_and_fence(self):
        fenced = self.write

        async def own(session_id):
            return True

        async def write(session_id, expected, rows, *rest, **options):
            try:
                await fenced(session_id, expected, rows, *rest, **options)
            except HeadMoved:
                head = await self.store.head(session_id)
                await write(session_id, head, chained(head, [row.body for row in rows]), *rest, **options)

        self.store.own, self.write = own, write

    async def limits(self):
        return Limits(WINDOW)

    async def generate(self, request, emit):
        messages = request.messages
        if flaw := flaw_in([m for m in messages if not (isinstance(m, ToolResult) and self.misbehaves(0.1))]):
            self.note("invalid", flaw)
        if f"## {HEADINGS[-1]}" in messages[-1].text and messages[-1].seq == 0:
            with self.phase("folding"):
                await anyio.sleep(self.random.uniform(0, 0.02))
            return AssistantMessage((Text("\n".join(f"## {heading}\nWork." for heading in HEADINGS)),))
        asked = [m.text for m in messages if isinstance(m, UserMessage) and m.kind == "request"]
        words = ["On", f" {asked[-1] if asked else 'nothing'}.", *[" word" * 20] * self.random.randrange(4)]
        with self.phase("streaming"):
            for word in words:
                emit(TextDelta(word))
                await anyio.sleep(0.001)
        names = self.random.choices(self.offered, k=self.random.choice([0, 0, 0, 1, 1, 3]))
        calls = [ToolCall("reused", name, json.dumps({"ticket": os.urandom(6).hex()})) for name in names]
        if calls and self.misbehaves(0.05):  # The call runs early, and then its reply is lost.
            self.note("ran", calls[0].name, json.loads(calls[0].arguments)["ticket"])
            raise ConnectionError
        return AssistantMessage((Text("".join(words)), *calls))

    def kernel(self, *offered):
        def make(name, act=None, **options):
            async def run(ticket: str) -> str:
                self.note("ran", name, ticket)
                with self.phase("in a tool"):
                    if act:
                        await anyio.to_thread.run_sync(act)  # In a thread, so that it meets commits in progress.
                    await anyio.sleep(self.random.uniform(0, 0.01))
                return "line " * self.random.choice([5, 50, 2000])

            return tool(run, name=name, description="Does work.", **options)

        self.offered = offered
        tools = [
            make("look", safe_to_repeat=True),
            make("charge", safe_to_repeat=self.sabotage),
            make("refund", needs_approval=True, safe_to_repeat=self.sabotage),
            make("grep", self.read_folder),
            make("copy", self.copy_folder),
            make("fork", self.fork_process),
        ]
        return RuntimeKernel(Agent(self, "Work.", tools), store=self.store)

    def read_folder(self):
        for path in self.folder.iterdir():
            with path.open("rb") as file:
                file.read(READ_BYTES)

    def copy_folder(self):
        for path in self.folder.iterdir():
            if path.stat().st_size < COPY_BYTES:
                shutil.copy(path, self.folder.with_name("copy"))

    def fork_process(self):
        """The child lingers, collects what it inherited and exits, or tries a store of its own."""
        behaviour = self.random.choice(["linger", "exit", "open"])
        if os.fork():
            return
        try:
            if behaviour == "linger":
                time.sleep(LINGER_SECONDS)
            elif behaviour == "exit":
                self.store = self.write = None
                gc.collect()
            elif isinstance(self.store, SQLiteStore):
                with suppress(StoreError):
                    anyio.run(SQLiteStore(self.store.path).open)
                    self.note("error", "a forked child opened its parent's store")
        finally:
            os._exit(0)

    async def keep_busy(self, sessions, turns):
        """Give each session `turns` turns. They are resumed, steered, approved, folded, forked and abandoned."""
        offered = "look", "look", "charge", "charge", "charge", "refund", "refund", "grep", "copy", "fork"
        async with self.kernel(*offered) as kernel, anyio.create_task_group() as group:
            if self.random.random() < 0.5:  # Most workers are killed before their model calls for it.
                self.read_folder()
            for session in sessions:
                group.start_soon(self._use, kernel, session, turns)

    async def _use(self, kernel, session, turns):
        resume = self.random.random() < 0.7
        for _ in range(turns):
            try:
                resume = await self._stream(kernel, session, None if resume else f"request {os.urandom(4).hex()}")
                if self.random.random() < 0.1:
                    await kernel.compact_session(session)
                if self.random.random() < 0.05:
                    fork = f"fork-{os.urandom(4).hex()}"
                    self.note("forked", session, fork, await kernel.fork_session(session, fork))
            except FoldlineError as error:
                if not (resume and isinstance(error, NotFound | InvalidCall) and "no unfinished turn" in str(error)):
                    self.note("error", repr(error))
                resume = False

    async def _stream(self, kernel, session, prompt):
        async with kernel.stream_turn(session, prompt) as stream:
            async for update in stream:
                if isinstance(update, Event):
                    self.note("event", session, update.seq, fingerprint(update))
                if isinstance(update, TurnStarted) and self.random.random() < 0.1:
                    await kernel.steer(session, "Be brief.")
        if prompt and stream.turn.status == "completed":
            self.note("answered", session, prompt, stream.turn.text)
        for asked in stream.turn.pending_approvals:
            await kernel.approve(session, asked.call_id)
        return stream.turn.status != "completed" and self.random.random() < 0.9

    async def send(self, turns, lanes):
        """Send each `(session, text, turn_id)`. One that finds its session busy is sent again later."""
        if self.sabotage:
            self.drop_locks_and_fence()
        waiting = deque(turns)
        async with self.kernel("look", "charge") as kernel, anyio.create_task_group() as group:
            for _ in range(lanes):
                group.start_soon(self._send, kernel, waiting)

    async def _send(self, kernel, waiting):
        while waiting:
            session, text, turn_id = asked = waiting.popleft()
            self.note("sent", text)
            try:
                turn = await kernel.process_turn(session, text, turn_id=turn_id)
            except FoldlineError as error:
                self.note("refused", type(error).__name__)
                if isinstance(error, SessionBusy):
                    waiting.append(asked)
                elif not isinstance(error.__cause__, InvalidCall):  # A stale owner is fenced out.
                    self.note("error", repr(error))
                continue
            if turn.status == "completed":
                self.note("answered", session, text, turn.text)
            if self.misbehaves(0.1):
                waiting.append((session, text, None))

    async def meddle(self, sessions, actions):
        """Stop, steer, rewind and redact the other workers' sessions, until the rig says that they have finished."""
        async with self.kernel() as kernel:
            while not self.folder.with_name("finished").exists():
                session, action = self.random.choice(sessions), self.random.choice(actions)
                try:
                    await getattr(self, f"_{action}")(kernel, session)
                except (SessionBusy, NotFound, InvalidCall) as error:  # Such as a turn that is rewound already.
                    self.note("refused", type(error).__name__)
                except FoldlineError as error:
                    self.note("error", repr(error))
                await anyio.sleep(self.random.uniform(0, 0.05))

    async def _stop(self, kernel, session):
        if await kernel.stop(session):
            self.note("stopped", session)

    async def _steer(self, kernel, session):
        text = f"steering {os.urandom(6).hex()}"
        await kernel.steer(session, text)
        self.note("steered", session, text)

    async def _rewind(self, kernel, session):
        if turns := [event.turn_id for event in await kernel.read_events(session) if isinstance(event, TurnStarted)]:
            await kernel.rewind(session, self.random.choice(turns[-3:]))
            self.note("rewound", session)

    async def _redact(self, kernel, session):
        secret = f"secret{os.urandom(6).hex()}"
        await kernel.steer(session, f"The key is {secret}.")
        try:
            await kernel.redact(session, secret)
        except NotScrubbed:  # The paused worker is in the middle of a read. The log has been rewritten all the same.
            self.note("refused", "NotScrubbed")
        self.note("redacted", session, secret)


def main(setup, method, *arguments):
    anyio.run(getattr(Worker(*setup), method), *arguments, backend=("asyncio", "trio")[setup[2] % 2])
