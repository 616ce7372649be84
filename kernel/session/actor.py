"""A session's actor: the only writer of its log, and the supervisor of its runner, monitor and compactor.

Children and callers send it the commands in `work.py`, and it handles one at a time. It waits for the store and for
nothing else: never for a model, a tool, a reader, or another process's hold on the session.

    idle ── Submit ──► starting ── Begin ──► running ── End ──► idle, or the next turn in the queue
                                             (Commit)

It owns the session in the store from Begin to End, and otherwise only within one command. At most one fold is under
way, in any of these states, from Compact to Propose.
"""

from __future__ import annotations

import contextvars
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, assert_never

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from foldline.kernel import tracing
from foldline.kernel.compaction.breaker import Breaker
from foldline.kernel.compaction.compactor import run_fold
from foldline.kernel.compaction.monitor import Monitor
from foldline.kernel.errors import ContextBudgetExhausted, InvalidCall, NotFound, SessionBusy, closed
from foldline.kernel.history.reader import LogReader
from foldline.kernel.history.replay import load_turn
from foldline.kernel.history.writer import LogWriter
from foldline.kernel.stores.base import HeadMoved
from foldline.kernel.turn.admission import opening
from foldline.kernel.turn.runner import run_turn
from foldline.runtime.log.events import (
    AssistantMessage,
    CheckpointRecorded,
    Event,
    TurnEnded,
    TurnStarted,
    UsageRecorded,
)
from foldline.runtime.log.normalize import close_calls, recover
from foldline.runtime.turn import advance
from foldline.runtime.updates import Update
from foldline.runtime.view.view import View

from .feed import Feed
from .messages import Append, Begin, Command, Commit, Compact, Delete, End, Fold, Job, Propose, Submit

if TYPE_CHECKING:
    from .registry import Pool

MAX_QUEUED_TURNS = 1000
BUSY_SECONDS = 5.0


class _Letter:
    __slots__ = ("answer", "answered", "command", "error")

    def __init__(self, command: Command) -> None:
        self.command = command
        self.answered = anyio.Event()
        self.answer: Any = None
        self.error: Exception | None = None


class Session:
    _children: TaskGroup

    def __init__(self, pool: Pool, session_id: str) -> None:
        self.pool = pool
        self.id = session_id
        self.log = LogReader(pool.store, session_id)
        self.journal = LogWriter(self.log)
        self.job: Job | None = None
        self.queue: deque[Job] = deque()
        self.fold: Fold | None = None
        self.feeds: list[Feed] = []
        self.holds = 0  # Callers and children who are using this actor, which is not dropped while there are any.
        self.monitor = Monitor(self)
        self.breaker = Breaker()
        self.closed = anyio.Event()
        self._post, self._mailbox = anyio.create_memory_object_stream[_Letter](64)

    @property
    def view(self) -> View:
        return self.journal.view

    @property
    def running(self) -> Job | None:
        """The turn that has begun, if there is one. While there is, this actor owns the session."""
        return self.job if self.job and self.job.started_at else None

    async def ask(self, command: Command) -> Any:
        """Send a command and wait for the answer. Cancellation does not take back a command that has been sent."""
        pause, deadline = 0.001, 0.0
        while True:
            letter = _Letter(command)
            try:
                self._post.send_nowait(letter)
            except anyio.WouldBlock:
                await self._post.send(letter)
            except (anyio.ClosedResourceError, anyio.BrokenResourceError):
                raise closed() from None
            await letter.answered.wait()
            if letter.error is None:
                return letter.answer
            deadline = deadline or anyio.current_time() + BUSY_SECONDS
            contended = isinstance(letter.error, SessionBusy) and not isinstance(command, Submit)
            if not contended or anyio.current_time() > deadline:
                raise letter.error
            await anyio.sleep(pause := min(pause * 1.5, 0.02))

    async def serve(self) -> None:
        """Runs until `close`. It is shielded, so that a cancelled application still gets its last writes made."""
        try:
            with anyio.CancelScope(shield=True):
                async with anyio.create_task_group() as self._children:
                    try:
                        while letter := await self._next_letter():
                            await self._answer(letter)
                            del letter
                    finally:
                        self._dismiss()
        finally:  # No shield stops asyncio's own cancellation, and then children may not even have started.
            if self.job and not self.job.done.is_set():
                self.finish(self.job)
            if self.fold:
                self.finish_fold(self.fold)
            self.pool.drop(self)
            self.journal.forget()  # The actor is in a reference cycle, so its view would wait for a full collection.
            self.closed.set()

    async def _answer(self, letter: _Letter) -> None:
        self.holds += 1
        try:
            try:
                letter.answer = await self._handle(letter.command)
            finally:
                if not self.running:
                    await self.journal.release()
        except HeadMoved:  # The store lost its connection, and with it this kernel's ownership.
            letter.error = SessionBusy(f"Another kernel has written to session {self.id!r}. Try again.")
        except Exception as error:
            letter.error = error
        except BaseException:
            letter.error = closed()
            raise
        finally:
            letter.answered.set()
            self.pool.let_go(self)

    def _dismiss(self) -> None:
        """Leave nobody waiting for this actor."""
        self.close()
        with self._mailbox, suppress(anyio.EndOfStream):
            while True:
                letter = self._mailbox.receive_nowait()
                letter.error = closed()
                letter.answered.set()
        for job in list(self.queue):
            self.cancel(job)
        for feed in self.feeds:
            feed.close()
        self.monitor.close()
        self._children.cancel_scope.cancel()

    async def _next_letter(self) -> _Letter | None:
        try:
            with suppress(anyio.WouldBlock):
                return self._mailbox.receive_nowait()
            return await self._mailbox.receive()
        except anyio.EndOfStream:
            return None

    def close(self) -> None:
        self._post.close()

    def spawn(
        self, context: contextvars.Context, child: Callable[..., Coroutine[Any, Any, None]], *args: object
    ) -> None:
        context.run(self._children.start_soon, child, *args)

    def publish(self, update: Update) -> None:
        if self.job and self.job.feed and self.job.started_at:
            self.job.feed.put(update)
        for feed in self.feeds:
            feed.put(update)

    def cancel(self, job: Job) -> None:
        """Stop a turn, or take it out of the queue. Its `done` is set once that has happened."""
        job.scope.cancel()
        if job in self.queue:
            self.queue.remove(job)
            job.turn = replace(job.turn, status="stopped")
            self.finish(job)

    def finish(self, job: Job) -> None:
        job.done.set()
        if job.announced:
            job.announced.set()
        if job.feed:
            job.feed.close()
        for feed in self.feeds:
            feed.wake()
        self.pool.let_go(self)

    def finish_fold(self, fold: Fold) -> None:
        if self.fold is fold:
            self.fold = None
        fold.done.set()
        for feed in self.feeds:
            feed.wake()

    async def _handle(self, command: Command) -> object:
        match command:
            case Commit(job, events):
                await self._commit(job, events)
            case Submit(job):
                self._submit(job)
            case Begin():
                return await self._begin(command)
            case End():
                return await self._end(command)
            case Append(write):
                await self._take_over()
                return await self._append(await write(self.view), self.running.turn.turn_id if self.running else "")
            case Compact(fold):
                return await self._compact(fold)
            case Propose():
                return await self._propose(command)
            case Delete():
                await self.journal.own()
                if self.running:
                    raise SessionBusy(f"Session {self.id!r} cannot be deleted while it keeps getting new turns.")
                await self.log.store.delete(self.id)
                self.journal.forget()
            case _:
                assert_never(command)
        return None

    def _submit(self, job: Job) -> None:
        if len(self.queue) >= MAX_QUEUED_TURNS:
            raise SessionBusy(f"Session {self.id!r} already has {MAX_QUEUED_TURNS:,} turns waiting.")
        if self.pool.closing:
            raise closed()
        self.holds += 1
        self.queue.append(job)
        self._start_next()

    def _start_next(self) -> None:
        if self.queue and not self.job:
            self.job = job = self.queue.popleft()
            self.spawn(job.context, run_turn, job)

    async def _begin(self, begin: Begin) -> bool:
        job, journal = begin.job, self.journal
        await journal.own()
        if job.messages and not job.may_repeat and journal.sound:
            # The head that this actor knows is nearly always right, and the append is refused if it is not.
            try:
                return await self._open(begin)
            except (HeadMoved, ContextBudgetExhausted):
                pass
        await journal.catch_up()
        state = self.view.state
        if not job.messages and (state.status in (None, "completed") or not self.view.messages):
            problem = NotFound if not journal.head.count else InvalidCall
            raise problem(f"Session {self.id!r} has no unfinished turn to resume.")
        if job.may_repeat or not job.messages:
            turn_id = job.turn.turn_id if job.messages else state.turn_id
            if earlier := await load_turn(self.log, turn_id, journal.head.count):
                job.turn = earlier
                if job.messages:
                    await self._append(recover(state, begin.setup.is_repeatable), "")
                    return False
        return await self._open(begin)

    async def _open(self, begin: Begin) -> bool:
        await self._append(await opening(self.view, begin), begin.job.turn.turn_id)
        self.breaker.turn_began()
        if begin.job.announced:
            begin.job.announced.set()
        return True

    async def _commit(self, job: Job, events: Sequence[Event]) -> None:
        if not await self._still_runs(job):
            raise InvalidCall(f"Turn {job.turn.turn_id!r} of session {self.id!r} has been ended elsewhere.")
        await self._append(events, job.turn.turn_id)

    async def _still_runs(self, job: Job) -> bool:
        """False if the turn is over, as when the store lost its connection and another process took the session."""
        if job is not self.running:
            return False
        await self._refresh()
        state = self.view.state
        return state.status == "running" and state.started is not None and state.started.seq == job.started_at

    async def _end(self, end: End) -> bool:
        job = end.job
        if job is not self.job:
            return True
        if end.status == "completed" and job.started_at:
            heard = max(event.asked_at for event in end.events if isinstance(event, AssistantMessage))
            done = all(steer.seq <= heard for steer in self.view.state.unheard)
            await self._commit(job, [*end.events, TurnEnded("completed")] if done else end.events)
            if done:
                self.job = None
                self._start_next()
            return done
        try:
            if await self._still_runs(job):
                closing = [] if end.status == "awaiting_approval" else close_calls(self.view.state)
                failure = job.error.turn if isinstance(job.error, ContextBudgetExhausted) else None
                ended = TurnEnded(end.status, end.reason, failure.context_compaction_outcome if failure else None)
                await self._append([*closing, *end.events, ended], job.turn.turn_id)
        finally:
            self.job = None
            self._start_next()
        return True

    async def _refresh(self) -> None:
        """Make the view current. While a turn runs, nobody else can have changed the log."""
        if not (self.running and self.journal.sound):
            await self.journal.catch_up()

    async def _take_over(self) -> None:
        """Own the session, with its view current and no turn left open by a process that died."""
        await self.journal.own()
        await self._refresh()
        if not self.running and self.view.state.status == "running":
            await self._append(recover(self.view.state, self.pool.is_repeatable), "")

    async def _compact(self, fold: Fold) -> Fold:
        if self.fold and (fold.trigger != "manual" or self.fold.trigger == "manual"):
            return self.fold
        await self._refresh()
        if self.fold:
            self.fold.scope.cancel()
        self.fold = fold
        self.holds += 1
        self.spawn(fold.context, run_fold, fold)
        return fold

    async def _propose(self, proposal: Propose) -> list[Event] | None:
        fold, planned = proposal.fold, proposal.head
        if fold is not self.fold or (await self.log.head()).count < planned.count:
            return None
        await self._take_over()
        if self.view.folded_at != proposal.folded_at or await self.log.head_at(planned.count) != planned:
            return None
        state, events = self.view.state, list(proposal.events)
        usage = sum((event.usage for event in events if isinstance(event, UsageRecorded)), state.usage)
        for index, event in enumerate(events):
            if isinstance(event, CheckpointRecorded):
                if not event.checkpoint.serves(self.view.origin):
                    return None
                checkpoint = replace(event.checkpoint, carried=state.carried(event.checkpoint.coverage.boundary))
                events[index] = replace(event, checkpoint=checkpoint, session_usage=usage)
        return await self._append(events, fold.turn_id or (self.running.turn.turn_id if self.running else ""))

    async def _append(self, events: Sequence[Event], turn_id: str) -> list[Event]:
        if not events:
            return []
        logged, job = await self.journal.append(events, turn_id), self.job
        for event in logged:
            if job and event.turn_id == job.turn.turn_id:
                job.turn = advance(job.turn, event)
                if isinstance(event, TurnStarted):
                    job.started_at = event.seq
            if isinstance(event, TurnEnded):
                tracing.log(logging.INFO, "turn_ended", session_id=self.id, turn_id=event.turn_id, status=event.status)
            self.publish(event)
        return logged
