"""A session's actor: the only writer of its log, and the supervisor of its children.

    callers ──┐                       ┌── turn runner        asks the model and runs its calls
              ├──► mailbox ──► actor ─┼── overflow monitor   says when a fold is due
    children ─┘                       └── compactor          proposes a prune or a checkpoint

It handles the commands in `messages.py` one at a time. It waits for the store and for nothing else: never for a model,
a tool, a reader, or another process's hold on the session. It owns the session in the store while a turn runs, and
otherwise only within one command.

`turn_queue.py` has its handling of turns, `fold_slot.py` that of folds, and `core.py` what those two share.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, assert_never

import anyio

from foldline.kernel.errors import InUseElsewhere, SessionBusy, closed
from foldline.kernel.history.family import descendants
from foldline.kernel.history.reader import LogReader
from foldline.kernel.history.writer import in_use
from foldline.kernel.stores.base import HeadMoved

from .core import Core, Host
from .fold_slot import FoldSlot
from .jobs import Job, TurnJob
from .mailbox import Letter
from .messages import (
    AnyCommand,
    Append,
    Begin,
    Commit,
    Compact,
    Complete,
    End,
    Erase,
    HoldQueue,
    Pause,
    Propose,
    Refresh,
    Stop,
    Submit,
    Watch,
)
from .supervisor import Supervisor, as_failure
from .turn_queue import TurnQueue

_STALLED_SECONDS = 2.0  # A command that has taken this long is waiting for a store that does not answer.


class Actor:
    """`on_rest` is called whenever the actor finds that it has no turn, fold or command left."""

    def __init__(self, host: Host, log: LogReader, on_rest: Callable[[Actor], None]) -> None:
        self.core = Core(host, log)
        self.folds = FoldSlot(self.core)
        self.turns = TurnQueue(self.core, self.folds.breaker.turn_began)
        self.closed = anyio.Event()
        self._on_rest = on_rest
        self._children: Supervisor | None = None
        self._handling_since: float | None = None

    @property
    def is_working(self) -> bool:
        """Whether a turn, a fold or a command is under way."""
        folds = self.folds
        return bool(self.turns.unfinished or folds.unfinished or folds.is_looking or self.core.mailbox.unanswered)

    @property
    def is_idle(self) -> bool:
        """Whether it could be dropped. Indexing goes on after a fold is over, and nobody waits for that."""
        return not (self.is_working or (self._children and self._children.running))

    @property
    def is_stalled(self) -> bool:
        return self._handling_since is not None and anyio.current_time() - self._handling_since > _STALLED_SECONDS

    async def serve(self) -> None:
        """Runs until the mailbox closes. It is shielded, so that a cancelled application still gets its last writes."""
        mailbox = self.core.mailbox
        try:
            with anyio.CancelScope(shield=True):
                async with anyio.create_task_group() as group:
                    self.core.children = self._children = Supervisor(group, self._note_change)
                    try:
                        while letter := await mailbox.next():
                            await self._answer(letter)
                            del letter  # It may hold a large result, and the next may be long in coming.
                    finally:
                        mailbox.refuse_the_rest()
                        group.cancel_scope.cancel()
                        await self.core.writer.release()
        finally:
            self._dismiss()

    def _dismiss(self) -> None:
        """Leave nobody waiting. No shield stops asyncio's own cancellation, and then a child may never have started."""
        for turn in list(self.turns.unfinished):
            self.turns.finish(turn)
        for fold in list(self.folds.unfinished):
            self.folds.finish(fold)
        for feed in self.core.feeds:
            feed.close()
        self.core.writer.forget()  # The actor is in a reference cycle, so its view would wait for a full collection.
        self.closed.set()
        self._on_rest(self)

    def _note_change(self) -> None:
        if not self.is_working:
            for feed in self.core.feeds:
                feed.wake()
            self._on_rest(self)

    async def _answer(self, letter: Letter) -> None:
        core = self.core
        self._handling_since = anyio.current_time()
        try:
            try:
                letter.answer = await self._handle(letter.command)
            finally:
                if not core.running and core.writer.is_owner:
                    await self._release()
        except HeadMoved:  # The store lost its connection, and with it this kernel's ownership.
            letter.error = InUseElsewhere(f"Another kernel has written to session {core.session_id!r}. Try again.")
        except BaseException as error:
            letter.error = closed()
            letter.error = as_failure(error)
            if not letter.answered:
                core.report("actor", letter.error)
        finally:
            self._handling_since = None
            core.mailbox.answer(letter)
            self._note_change()

    async def _release(self) -> None:
        """Whatever the command has written stands, so a failure here is not its failure."""
        try:
            await self.core.writer.release()
        except BaseException as error:
            self.core.report("actor", as_failure(error))

    async def _handle(self, command: AnyCommand) -> object:
        core, turns, folds = self.core, self.turns, self.folds
        match command:
            case Commit(job, events):
                await turns.commit(job, events)
            case Submit(job):
                return turns.submit(job)
            case Begin():
                return await turns.begin(command)
            case Complete(job, events):
                return await turns.complete(job, events)
            case Pause(job, call_ids):
                return await turns.pause(job, call_ids)
            case End(job, ending):
                await turns.end(job, ending)
            case Stop():
                return self._stop(command)
            case HoldQueue(holds):
                turns.hold(holds)
            case Watch():
                folds.watch(command)
            case Compact(fold):
                return await folds.compact(fold)
            case Propose(fold, proposal):
                return await folds.propose(fold, proposal)
            case Append(edit):
                await core.take_over()
                return await core.append(await edit(core.view))
            case Refresh():
                await core.refresh()
            case Erase():
                return await self._erase(command)
            case _:
                assert_never(command)
        return None

    def _stop(self, stop: Stop) -> list[Job]:
        turn = self.turns.current
        if stop.started_by is not None and not (turn and 0 < turn.started_at <= stop.started_by):
            return []
        wanted = (
            [stop.job] if stop.job else [*(self.turns.waiting if stop.queued_too else ()), turn, self.folds.current]
        )
        jobs = [job for job in wanted if job]
        for job in jobs:
            if isinstance(job, TurnJob):
                self.turns.stop(job)
            else:
                job.scope.cancel()
        return jobs

    async def _erase(self, erase: Erase[Any]) -> object:
        core, store = self.core, self.core.log.store
        await core.own()
        if core.running:
            raise SessionBusy(f"Session {core.session_id!r} keeps getting new turns. Try again when it is idle.")
        others = await descendants(core.log)
        async with AsyncExitStack() as owned:
            for session_id in others:
                if not await store.own(session_id):
                    raise in_use(session_id)
                owned.push_async_callback(store.release, session_id)
            try:
                return await erase.work([core.session_id, *others])
            finally:
                core.writer.forget()
