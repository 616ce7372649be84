"""The public face. A call that writes goes to the session's actor, and one that reads goes straight to the store."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from decimal import Decimal
from functools import partial
from typing import Any, Self, Unpack, cast

import anyio
from anyio import to_thread
from msgspec.structs import replace

from foldline.runtime.compaction.summarizer import Summarizer
from foldline.runtime.log.checkpoint import ContextCompactionOutcome
from foldline.runtime.log.content import Usage, clean
from foldline.runtime.log.events import Event, Message, UserKind
from foldline.runtime.log.normalize import Prompt, mend_history, user_message
from foldline.runtime.log.openai_chat import from_chat, to_chat
from foldline.runtime.turn import Output, Turn
from foldline.runtime.updates import Update
from foldline.runtime.view.view import View

from .agent import Agent
from .cost import cost_of
from .errors import InvalidCall, NotFound
from .history import fork as lineage
from .history import replay
from .history.audit import Audit, audit, check_whole_log
from .history.reader import LogReader
from .history.search import Hit, search
from .ids import check_id, new_id
from .session import edits
from .session.actor import Session
from .session.feed import Feed
from .session.follow import follow, is_owned
from .session.messages import Append, Compact, Delete, Fold, Job, inside, refuse_self_wait
from .session.registry import Pool
from .stores import SessionInfo, Store, open_store
from .tools.schema import codec_for
from .turn import stream as turns
from .turn.stream import ResumeOptions, TurnOptions, TurnStream


class RuntimeKernel:
    """Runs sessions inside `async with`. Without an `agent` it can do all but take turns, unless a call gives one.

    Leaving the block stops running turns, which can be resumed later. It waits for folds, unless it was cancelled.
    """

    def __init__(self, agent: Agent | None = None, *, store: str | os.PathLike[str] | Store) -> None:
        self.agent = agent
        self._store = open_store(store)
        self._live: Pool | None = None

    async def __aenter__(self) -> Self:
        if self._live:
            raise InvalidCall("The kernel is open already.")
        await self._store.open()
        self._group = await anyio.create_task_group().__aenter__()
        self._live = Pool(self, self._store, self._group)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None or issubclass(kind, Exception):
                await self._pool.wind_down(abandon_folds=kind is not None)
        finally:
            try:
                with anyio.CancelScope(shield=True):
                    await self._pool.aclose()
            finally:
                self._live = None
                await self._group.__aexit__(None, None, None)  # It never sees the caller's error, so never wraps it.

    async def process_turn(
        self,
        session_id: str,
        prompt: Prompt,
        *,
        output_type: type[Output] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Turn[Output]:
        """Take a turn, after any that are ahead of it. Raises `TurnFailed`. Cancellation stops the turn."""
        return await self._run(session_id, prompt or "", output_type, options)

    async def resume_turn(
        self, session_id: str, *, output_type: type[Output] | None = None, **options: Unpack[ResumeOptions]
    ) -> Turn[Output]:
        """Continue the session's last turn, if it ended as anything but `completed`."""
        return await self._run(session_id, None, output_type, cast(TurnOptions, options))

    @asynccontextmanager
    async def stream_turn(
        self,
        session_id: str,
        prompt: Prompt | None,
        *,
        output_type: type[Output] | None = None,
        **options: Unpack[TurnOptions],
    ) -> AsyncIterator[TurnStream[Output]]:
        """Take a turn, or with `None` resume one, and stream it. Leaving the block early stops it."""
        with self._session(session_id) as session:
            job = self._job(session, prompt, output_type, options)
            job.feed = Feed()
            await turns.submit(job)
        stream: TurnStream[Output] = TurnStream(job, job.feed)
        try:
            yield stream
        finally:
            await turns.abandon(job)
        if not stream.exhausted:
            turns.result_of(job)

    async def start_turn(
        self,
        session_id: str,
        prompt: Prompt | None,
        *,
        output_type: type[Output] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Turn[Output]:
        """As `stream_turn`, but return once the turn is durable. It goes on whatever becomes of the caller."""
        with self._session(session_id) as session:
            job = self._job(session, prompt, output_type, options)
            same = (
                other for other in (session.job, *session.queue) if other and other.turn.turn_id == job.turn.turn_id
            )
            twin = next(same, None)
            job = twin or job
            job.announced = job.announced or anyio.Event()
            if not twin:
                job.context.run(inside.set, ())
                await turns.submit(job)
            if not job.started_at:
                await job.announced.wait()
        return job.turn if job.started_at else turns.result_of(job)

    @asynccontextmanager
    async def follow(
        self, session_id: str, *, after: int = 0, forever: bool = False
    ) -> AsyncIterator[AsyncIterator[Update]]:
        """The events after `after`, then live updates until the session is idle, or `forever`."""
        with self._session(session_id) as session:
            async with aclosing(follow(session, max(after, 0), forever)) as updates:
                yield updates

    async def steer(self, session_id: str, text: str) -> None:
        """Log a message that the running turn hears at its next step. With no turn running, the next one hears it."""
        await self._stand(session_id, text, "steer")

    async def stop(self, session_id: str) -> bool:
        """End the turn and the fold that this kernel is running for the session, and say whether there was either."""
        session = self._pool.sessions.get(check_id(session_id, "session id"))
        running = [work for work in (session.job, session.fold) if work] if session else []
        for work in running:
            work.scope.cancel()
        for work in running:
            if work not in inside.get():
                await work.done.wait()
        return bool(running)

    async def approve(self, session_id: str, call_id: str) -> None:
        """Allow one of `turn.pending_approvals`. It runs when the turn is resumed."""
        await self._append(session_id, partial(edits.verdict, session_id, call_id, True, ""))

    async def deny(self, session_id: str, call_id: str, reason: str = "") -> None:
        await self._append(session_id, partial(edits.verdict, session_id, call_id, False, reason))

    async def pin(self, session_id: str, text: str) -> int:
        """Add a standing rule, which survives every fold verbatim. Returns its id."""
        return await self._stand(session_id, text, "pin")

    async def unpin(self, session_id: str, pin_id: int) -> None:
        await self._append(session_id, partial(edits.unpin, session_id, pin_id))

    async def compact_session(
        self,
        session_id: str,
        *,
        focus: str | None = None,
        summarize: Summarizer | None = None,
        checkpoint_id: str | None = None,
        agent: Agent | None = None,
    ) -> ContextCompactionOutcome:
        """Fold now, beside any running turn. A failure is an outcome. Cancellation stops the fold."""
        with self._session(session_id) as session:
            refuse_self_wait(session, "compact_session", Fold)
            agent = agent or self.agent
            setup = await self._pool.equip(agent, with_servers=False) if agent else None
            self._pool.close_later(summarize)
            chosen_id = None if checkpoint_id is None else check_id(checkpoint_id, "checkpoint id")
            fold = Fold(session, "manual", setup, False, new_id("fold"), focus and clean(focus), summarize, chosen_id)
            try:
                while not fold.done.is_set():
                    await (await session.ask(Compact(fold))).done.wait()
            finally:
                fold.scope.cancel()
        if fold.error:
            raise fold.error
        return fold.outcome

    async def read_turn(self, session_id: str, turn_id: str) -> Turn[Any]:
        log = self._log(session_id)
        head = await replay.existing_head(log)
        if not (turn := await replay.load_turn(log, check_id(turn_id, "turn id"), head.count)):
            raise NotFound(f"Session {session_id!r} has no turn {turn_id!r}.")
        if turn.status == "running" and not await is_owned(log):
            moved = await log.head() != head
            return await self.read_turn(session_id, turn_id) if moved else replace(turn, status="interrupted")
        return turns.with_output(
            turn, codec_for(self.agent.output_type) if self.agent and self.agent.output_type else None
        )

    async def read_events(self, session_id: str, *, after: int = 0, limit: int | None = None) -> list[Event]:
        """The log, or up to `limit` of its events after the one numbered `after`. An unknown session has none."""
        return await self._log(session_id, strict=True).read_whole(max(after, 0), limit)

    async def read_context(self, session_id: str, at: int | None = None) -> replay.Context:
        """What the model sees now, or after the event `at`. A reply's `asked_at` gives the request that it answered."""
        return await replay.load_context(self._log(session_id), at)

    async def read_usage(self, session_id: str) -> Usage:
        """All that the session has used, its summarizers and sub-agents included."""
        log = self._log(session_id)
        return (await replay.load_view(log, await replay.existing_head(log))).state.usage

    async def read_cost(self, session_id: str, turn_id: str | None = None) -> Decimal:
        """What the session, or one turn, cost in US dollars at list prices. It needs the `cost` extra."""
        await (self.read_turn(session_id, turn_id) if turn_id else replay.existing_head(self._log(session_id)))
        return await cost_of(self._log(session_id), turn_id)

    async def search_history(self, session_id: str, query: str, limit: int = 5) -> list[Hit]:
        return await search(self._log(session_id), clean(query), limit)

    async def verify_session(self, session_id: str) -> Audit:
        """Audit the whole log. Raises `CorruptLog`, naming the first bad event."""
        return await audit(self._log(session_id, strict=True))

    async def import_messages(self, session_id: str, messages: Iterable[Mapping[str, Any] | Message]) -> int:
        """Append a history of OpenAI Chat dicts or messages, all or nothing. Returns how many events that took."""
        mended = await to_thread.run_sync(lambda: mend_history(from_chat(messages)))
        return len(await self._append(session_id, partial(edits.history, session_id, mended)))

    async def export_messages(self, session_id: str) -> list[dict[str, Any]]:
        """The whole history, folded or not, as OpenAI Chat dicts."""
        return to_chat(await self._log(session_id).read_whole())

    async def import_events(self, session_id: str, events: Sequence[Event]) -> None:
        """Make a new session from all that `read_events` gave for another, which may be in another store."""
        await to_thread.run_sync(check_whole_log, events)
        await self._append(session_id, partial(edits.whole_log, session_id, events))

    async def fork_session(self, session_id: str, new_id: str, at: int | None = None) -> int:
        """Copy the log up to the event `at`, or else up to the last at which no call is open. Returns that event."""
        return await lineage.fork(self._log(session_id), check_id(new_id, "session id"), at)

    async def list_sessions(self, *, after: str = "", limit: int = 100) -> list[SessionInfo]:
        """A page of sessions in order of id. For the next, pass the last id as `after`."""
        return await self._pool.store.sessions(clean(after), max(limit, 0))

    async def delete_session(self, session_id: str) -> None:
        """Stop the session and remove all of it, with its sub-agents' sessions. Its forks are unharmed."""
        with self._session(session_id) as session:
            refuse_self_wait(session, "delete_session", Job, Fold)
            for job in list(session.queue):
                session.cancel(job)
            await self.stop(session_id)
            for child in await lineage.own_children(session.log):
                await self.delete_session(child)
            await session.ask(Delete())

    @property
    def _pool(self) -> Pool:
        if not self._live:
            raise InvalidCall("The kernel is not open. Use it inside `async with`.")
        return self._live

    def _log(self, session_id: str, *, strict: bool = False) -> LogReader:
        return LogReader(self._pool.store, check_id(session_id, "session id"), strict=strict)

    @contextmanager
    def _session(self, session_id: str) -> Iterator[Session]:
        session = self._pool.hold(check_id(session_id, "session id"))
        try:
            yield session
        finally:
            session.pool.let_go(session)

    def _job(self, session: Session, prompt: Prompt | None, output_type: object, options: TurnOptions) -> Job:
        refuse_self_wait(session, "A turn", Job, Fold)
        if not (agent := options.get("agent") or self.agent):
            raise InvalidCall("A turn needs an agent. Give one to the kernel, or pass agent=.")
        turn_id, typed = options.get("turn_id"), output_type or agent.output_type
        return Job(
            session,
            Turn(session.id, new_id("turn") if turn_id is None else check_id(turn_id, "turn id")),
            agent,
            () if prompt is None else turns.opening_messages(prompt, options, output_type),
            may_repeat=turn_id is not None,
            may_switch=options.get("agent") is not None,
            deps=options.get("deps"),
            output=codec_for(typed) if typed else None,
        )

    async def _run(
        self, session_id: str, prompt: Prompt | None, output_type: object, options: TurnOptions
    ) -> Turn[Any]:
        with self._session(session_id) as session:
            job = self._job(session, prompt, output_type, options)
            await turns.submit(job)
            await turns.wait_for(job, job.done)
        return turns.result_of(job)

    async def _append(self, session_id: str, write: Callable[[View], Awaitable[Sequence[Event]]]) -> list[Event]:
        with self._session(session_id) as session:
            logged: list[Event] = await session.ask(Append(write))
        return logged

    async def _stand(self, session_id: str, text: str, kind: UserKind) -> int:
        message = user_message(text, kind)
        with self._session(session_id) as session:
            agent = session.job.agent if session.job else self.agent
            setup = await self._pool.equip(agent, with_servers=False) if agent else None
            return (await self._append(session_id, partial(edits.standing_message, session_id, message, setup)))[0].seq
