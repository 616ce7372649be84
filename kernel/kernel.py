"""The public face. A call that writes goes to the session's actor, and one that reads goes straight to the store."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

import anyio
from anyio import to_thread
from msgspec.structs import replace

from foldline.runtime.compaction.policy import CompactionPolicy
from foldline.runtime.compaction.summarizer import Summarizer
from foldline.runtime.log.checkpoint import ContextCompactionOutcome
from foldline.runtime.log.content import Usage, clean
from foldline.runtime.log.events import ApprovalAnswered, Event, Status
from foldline.runtime.log.normalize import Imported, Prompt, mend_history, user_message
from foldline.runtime.log.openai_chat import to_chat
from foldline.runtime.log.rewind import remaining_events
from foldline.runtime.provider import Limits
from foldline.runtime.turn import Output, Turn
from foldline.runtime.updates import Update

from .agent import Agent
from .calls import answers, control, erasing, subagents, turns
from .calls.attach.formats import FormatName
from .calls.attach.session import AttachedSession, ToolDefinition
from .calls.host_task import HostTask
from .calls.open_kernel import OpenKernel
from .calls.turns import ResumeOptions, StartOptions, TurnOptions, TurnStream
from .cost import cost_of
from .errors import ErrorReport, InvalidCall, NotFound
from .history import family, listing, replay
from .history.audit import Audit, audit, check_whole_log
from .history.redaction import Redaction
from .history.search import Hit, search
from .ids import check_id
from .ports import TurnPort, TurnSpec
from .session import edits
from .session.registry import DEFAULT_MEMORY_BUDGET
from .stores import SessionInfo, Store, open_store
from .stores.base import NO_FILTER, Order
from .tools.context import CallContext, Deps

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")


class RuntimeKernel(Generic[Deps, Output]):
    """Runs sessions. Open one for the life of your program, with `async with` or with `open` and `aclose`.

    Closing it stops running turns, with the reason `shutdown`, and they can be resumed later. It waits for folds,
    unless it was cancelled or failed.

    Any method raises `InvalidCall` if the kernel is not open or an id is not valid, `StoreError` if the store fails,
    and `CorruptLog` if what it reads is damaged. One that writes raises `SessionBusy` if another process keeps the
    session for 5 s. Unless a method says otherwise, cancelling it ends the wait, and its write happens whole or not at
    all.

    Args:
        agent: The agent that takes turns. Without one, the kernel can do all else, and a turn must bring its own.
        store: A SQLite file's path, `":memory:"`, a PostgreSQL URL, or a `Store`.
        on_error: Called with an `ErrorReport` for each exception that the kernel catches, such as one from a tool or a
            summarizer. It is the way to get their tracebacks. It must not block.
        memory_budget: About how many bytes idle sessions may take, by default 240 MB. Beyond it, those least likely to
            be needed soon are dropped from memory, and are read from the store when they are next used.
    """

    def __init__(
        self,
        agent: Agent[Deps, Output] | None = None,
        *,
        store: str | os.PathLike[str] | Store,
        on_error: Callable[[ErrorReport], object] | None = None,
        memory_budget: int = DEFAULT_MEMORY_BUDGET,
    ) -> None:
        if not isinstance(agent, Agent | None):
            raise TypeError(f"A kernel takes an Agent, such as Agent(provider), not {type(agent).__name__}.")
        if not (isinstance(memory_budget, int) and memory_budget >= 0):
            raise ValueError(f"memory_budget is a number of bytes, not {memory_budget!r}.")
        self.agent = agent
        self._store = open_store(store)
        self._on_error, self._memory_budget = on_error, memory_budget
        self._live: OpenKernel | None = None
        self._host: HostTask | None = None

    # Opening and closing

    async def __aenter__(self) -> Self:
        if self._live:
            raise InvalidCall("The kernel is open already.")
        await self._store.open()
        self._group = await anyio.create_task_group().__aenter__()
        try:
            self._live = OpenKernel(
                self._store,
                self._group,
                default_agent=lambda: self.agent,
                make_context=self._tool_context,
                serve=control.serve,
                on_error=self._on_error,
                memory_budget=self._memory_budget,
            )
        except BaseException:
            await self._group.__aexit__(None, None, None)
            await self._store.aclose()
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None or issubclass(kind, Exception):
                await self._open.wind_down(abandon_folds=kind is not None)
        finally:
            try:
                with anyio.CancelScope(shield=True):
                    await self._open.aclose()
            finally:
                self._live = None
                await self._group.__aexit__(None, None, None)  # It never sees the caller's error, so never wraps it.

    async def open(self) -> Self:
        """Open the kernel without `async with`, as a notebook or a test fixture must. Close it with `aclose`.

        Returns:
            The kernel itself.

        Raises:
            InvalidCall: It is open already.
        """
        host = HostTask(self)
        await host.enter()
        self._host = host
        return self

    async def aclose(self) -> None:
        """Close a kernel that `open` opened. Any task of the same event loop may call it, and more than once.

        If this is cancelled, the kernel still closes.

        Raises:
            InvalidCall: The kernel was opened by `async with`, which must close it.
        """
        host, self._host = self._host, None
        if host:
            await host.leave()
        elif self._live and not self._live.is_closing:
            raise InvalidCall("The kernel was opened by `async with`. Leave that block to close it.")

    @property
    def _open(self) -> OpenKernel:
        if not self._live:
            raise InvalidCall("The kernel is not open. Use it inside `async with`, or after `await kernel.open()`.")
        return self._live

    def _tool_context(self, port: TurnPort, spec: TurnSpec, call_id: str, report: Callable[[str], None]) -> CallContext:
        return ToolContext(port.session_id, port.turn.turn_id, call_id, spec.deps, report, self, port)

    # Turns

    @overload
    async def process_turn(
        self, session_id: str, prompt: Prompt, *, output_type: None = None, **options: Unpack[TurnOptions[Deps]]
    ) -> Turn[Output]: ...
    @overload
    async def process_turn(
        self, session_id: str, prompt: Prompt, *, output_type: TypeForm[T], **options: Unpack[TurnOptions[Deps]]
    ) -> Turn[T]: ...
    async def process_turn(self, session_id: str, prompt: Prompt, **options: Any) -> Turn[Any]:
        """Take a turn, after any that are ahead of it in this session. Cancellation stops the turn.

        Args:
            session_id: An id that you choose. The session is created by its first write.
            prompt: Text, a list of text and `Media`, or several user messages.

        Keyword Args:
            agent (Agent): Another agent than the kernel's, for this call alone. If the session has been handed to an
                agent that this one's hand-offs lead to, that agent takes the turn.
            turn_id (str): An id for the turn. A call with the same id and prompt returns the first turn, and does not
                run a second.
            context (str | Mapping): Facts that change, such as the date. They are logged with the message, so the
                instructions stay cached.
            output_type (type): The type that the answer must have, in place of the agent's.
            deps (Deps): Your own objects, for tools and hooks. They are not logged.
            settings (ModelSettings): Laid over the agent's.

        Returns:
            The turn as it ended. Check its `status`, since it may be waiting for an approval or have met a limit.

        Raises:
            TurnFailed: An error, which is its `__cause__`, ended the turn.
            ContextBudgetExhausted: The request cannot be made to fit. If it never could, nothing is logged.
            Blocked: A hook refused the prompt. Nothing is logged.
            InvalidCall: There is no agent, or `turn_id` has been used with another prompt.
            ValueError: The prompt is empty.
            TypeError: A keyword is unknown.
        """
        return await turns.run_turn(self._open, session_id, turns.turn_spec(self._open, prompt or "", options))

    @overload
    async def resume_turn(
        self, session_id: str, *, output_type: None = None, **options: Unpack[ResumeOptions[Deps]]
    ) -> Turn[Output]: ...
    @overload
    async def resume_turn(
        self, session_id: str, *, output_type: TypeForm[T], **options: Unpack[ResumeOptions[Deps]]
    ) -> Turn[T]: ...
    async def resume_turn(self, session_id: str, **options: Any) -> Turn[Any]:
        """Continue the session's last turn, if it ended as anything but `completed`. Cancellation stops it again.

        Args:
            session_id: The session.

        Keyword Args:
            agent (Agent): Needed if the turn ran with another model, other instructions or other tools.
            deps (Deps): Needed if the turn began with it. So are `output_type` and `settings`.
            output_type (type): As for `process_turn`.
            settings (ModelSettings): As for `process_turn`.
            only_interrupted (bool): Resume only a turn whose process died or shut down. Of several workers that find
                the same such turn, one then runs it.

        Returns:
            The turn as it ended, with the id that it had.

        Raises:
            InvalidCall: There is no turn to resume, or a keyword that it needs is missing.
            NotFound: There is no such session.
            SessionBusy: Another process is running the turn.
            TurnFailed: As for `process_turn`.
        """
        return await turns.run_turn(self._open, session_id, turns.turn_spec(self._open, None, options))

    @overload
    def stream_turn(
        self, session_id: str, prompt: Prompt | None, *, output_type: None = None, **options: Unpack[StartOptions[Deps]]
    ) -> AbstractAsyncContextManager[TurnStream[Output]]: ...
    @overload
    def stream_turn(
        self, session_id: str, prompt: Prompt | None, *, output_type: TypeForm[T], **options: Unpack[StartOptions[Deps]]
    ) -> AbstractAsyncContextManager[TurnStream[T]]: ...
    def stream_turn(
        self, session_id: str, prompt: Prompt | None, **options: Any
    ) -> AbstractAsyncContextManager[TurnStream[Any]]:
        """Take a turn and stream it. Leaving the block early, or being cancelled, stops the turn.

        It takes the keywords, and raises the errors, of `process_turn` or of `resume_turn`.

        Args:
            session_id: The session.
            prompt: As for `process_turn`, or `None` to resume the last turn.

        Returns:
            A context manager that gives the stream.
        """
        return turns.stream_turn(self._open, session_id, turns.turn_spec(self._open, prompt, options))

    @overload
    async def start_turn(
        self, session_id: str, prompt: Prompt | None, *, output_type: None = None, **options: Unpack[StartOptions[Deps]]
    ) -> Turn[Output]: ...
    @overload
    async def start_turn(
        self, session_id: str, prompt: Prompt | None, *, output_type: TypeForm[T], **options: Unpack[StartOptions[Deps]]
    ) -> Turn[T]: ...
    async def start_turn(self, session_id: str, prompt: Prompt | None, **options: Any) -> Turn[Any]:
        """Start a turn, and return once its request is durable. The turn goes on whatever becomes of the caller.

        It takes the keywords of `process_turn` or of `resume_turn`, and raises what they do if the turn cannot begin.

        Args:
            session_id: The session.
            prompt: As for `process_turn`, or `None` to resume the last turn.

        Returns:
            The turn as it stands. To see the rest, `follow` the session after `turn.first_seq - 1`.

        Raises:
            InvalidCall: It was still queued when the session was rewound or deleted, or the kernel closed.
        """
        return await turns.start_turn(self._open, session_id, turns.turn_spec(self._open, prompt, options))

    # A loop of your own

    def attach(
        self,
        session_id: str,
        *,
        context_window: int,
        summarizer: Summarizer | None = None,
        policy: CompactionPolicy | None = None,
        tools: Iterable[ToolDefinition] | None = None,
        instructions: str | None = None,
        max_output_tokens: int | None = None,
        format: FormatName = "chat",
    ) -> AttachedSession:
        """Use a session from a loop that calls the model itself. The kernel's agent, and its hooks, play no part.

        Args:
            session_id: An id that you choose. The session is created by its first write.
            context_window: The model's window. If the server says that it is smaller, the session learns that.
            summarizer: Who writes summaries, such as `ModelSummarizer(provider)`. By default the ledger does.
            policy: When to fold, and how far.
            tools: Your tools, as your API takes them. They count towards each request's size.
            instructions: The system prompt. By default it is the one that the session has.
            max_output_tokens: The cap that you put on replies, so that as much room is kept for one.
            format: The messages that go in and come out: OpenAI's `chat` or `responses`, or `anthropic`.

        Returns:
            The session, which is also an async context manager that gives itself.

        Raises:
            ValueError: A size is not above 0, or the format is unknown.
            TypeError: Another argument is not of a kind that can be used.
        """
        limits = Limits(context_window, max_output_tokens)
        session = AttachedSession(self._open, session_id, limits, policy or CompactionPolicy(), summarizer, format)
        session.configure(instructions=instructions, tools=tools)
        return session

    # Controlling a session, from any process

    def follow(
        self, session_id: str, *, after: int = 0, forever: bool = False
    ) -> AbstractAsyncContextManager[AsyncIterator[Update]]:
        """Read a session as it happens: logged events, the reply and the calls in progress, and then live updates.

        If the turn's process has died, the reader gets a `TurnEnded` with the status `interrupted`. That one is not
        logged yet, and has the `seq` of the last event that is. Leaving the block does not affect the session.

        Args:
            session_id: The session.
            after: The last event that the reader already has.
            forever: Go on waiting for later turns. Otherwise the updates end when the session is idle.

        Returns:
            A context manager that gives the updates.
        """
        return control.following(self._open, session_id, after, forever)

    async def steer(
        self, session_id: str, text: str, *, steer_id: str | None = None, agent: Agent[Any, Any] | None = None
    ) -> None:
        """Log a message that the running turn hears at its next step. With no turn running, the next one hears it.

        Args:
            session_id: The session.
            text: The message. It is durable when this returns.
            steer_id: An id for the message. A second call with the same id does nothing.
            agent: The agent whose hooks and window apply if no turn is running, in place of the kernel's.

        Raises:
            NotFound: There is no such session.
            Blocked: A hook refused it.
            ContextBudgetExhausted: It would leave no room for a request.
        """
        delivery_id = "" if steer_id is None else check_id(steer_id, "steer id")
        message = replace(user_message(text, "steer"), delivery_id=delivery_id)
        await control.say(self._open, session_id, message, agent)

    async def stop(self, session_id: str) -> bool:
        """End the session's running turn, and the fold beside it, and wait until they have ended.

        The text so far is kept, open calls are closed, and the turn can be resumed. Turns that are queued still run.

        Args:
            session_id: The session.

        Returns:
            Whether there was anything to stop.
        """
        return await control.stop(self._open, session_id)

    async def pin(self, session_id: str, text: str, *, agent: Agent[Any, Any] | None = None) -> int:
        """Add a standing rule, which survives every fold word for word.

        Args:
            session_id: The session.
            text: The rule.
            agent: The agent whose hooks and window apply if no turn is running, in place of the kernel's.

        Returns:
            The pin's id, for `unpin`.

        Raises:
            Blocked: A hook refused it.
            ContextBudgetExhausted: It would leave no room for a request.
        """
        return await control.say(self._open, session_id, user_message(text, "pin"), agent)

    async def unpin(self, session_id: str, pin_id: int) -> None:
        """Withdraw a pin. The model is told that it no longer applies.

        Args:
            session_id: The session.
            pin_id: What `pin` returned.

        Raises:
            NotFound: There is no such pin.
        """
        await self._open.append(session_id, partial(edits.unpin, session_id, pin_id))

    async def approve(self, session_id: str, call_id: str, arguments: Mapping[str, Any] | None = None) -> None:
        """Allow a call that waits for approval. It runs when the turn is resumed. Approving again does nothing.

        Args:
            session_id: The session.
            call_id: From `turn.pending_approvals`, or from the streamed `ApprovalRequested`.
            arguments: All the arguments to run it with, in place of the model's. The model is told.

        Raises:
            NotFound: No such call is waiting.
            InvalidCall: It has been answered otherwise, or the arguments are not valid for its tool.
        """
        await answers.approve(self._open, session_id, call_id, arguments)

    async def deny(self, session_id: str, call_id: str, reason: str = "") -> None:
        """Refuse a call that waits for approval. The model is told when the turn is resumed.

        Args:
            session_id: The session.
            call_id: As for `approve`.
            reason: For the model.

        Raises:
            NotFound: No such call is waiting.
            InvalidCall: It has been approved.
        """
        answer = ApprovalAnswered(call_id, False, clean(reason))
        await self._open.append(session_id, partial(edits.verdict, session_id, answer))

    async def submit_result(
        self,
        session_id: str,
        call_id: str,
        result: object,
        *,
        agent: Agent[Any, Any] | None = None,
        deps: Deps | None = None,
    ) -> None:
        """Answer a call of an external tool. Once all have their results, call `resume_turn`.

        Args:
            session_id: The session.
            call_id: From `turn.pending_results`.
            result: Anything that a tool may return, or an exception for a call that failed.
            agent: The agent whose `around_tool` hooks see the result first, if not the kernel's.
            deps: For those hooks.

        Raises:
            NotFound: No such call is waiting, perhaps because it has been answered.
            TypeError: The result has no JSON form.
        """
        await answers.submit_result(self._open, session_id, call_id, result, agent, deps)

    async def compact_session(
        self,
        session_id: str,
        *,
        focus: str | None = None,
        summarize: Summarizer | None = None,
        checkpoint_id: str | None = None,
        agent: Agent[Any, Any] | None = None,
    ) -> ContextCompactionOutcome:
        """Fold now, beside any running turn. Cancellation stops the fold, and leaves the view as it was.

        Args:
            session_id: The session.
            focus: What the summary should give most room to.
            summarize: Who writes it, in place of the agent's summarizer. With no agent either, the ledger does.
            checkpoint_id: An id for the checkpoint.
            agent: The agent whose model and policy apply, if not the one in charge.

        Returns:
            What came of it. A summarizer's failure is an outcome, and is not raised.
        """
        chosen_id = None if checkpoint_id is None else check_id(checkpoint_id, "checkpoint id")
        return await control.compact(self._open, session_id, focus and clean(focus), summarize, chosen_id, agent)

    # Reading

    async def read_turn(self, session_id: str, turn_id: str | None = None) -> Turn[Output]:
        """A turn as it stands, or a fold by hand.

        Args:
            session_id: The session.
            turn_id: The turn. By default it is the latest one that has not been taken back.

        Returns:
            The turn. Its status is `interrupted` if its process has died.

        Raises:
            NotFound: There is no such session or turn.
        """
        return await turns.read_turn(self._open, session_id, turn_id)

    async def read_events(self, session_id: str, *, after: int = 0, limit: int | None = None) -> list[Event]:
        """The raw log, with all that has been folded or taken back.

        Args:
            session_id: The session. One that does not exist has no events.
            after: The last event to leave out.
            limit: The most events to give.

        Returns:
            The events, in order.
        """
        return await self._open.log(session_id, strict=True).read_whole(max(after, 0), limit)

    async def read_context(self, session_id: str, at: int | None = None) -> replay.Context:
        """What the model sees now, or saw earlier.

        Args:
            session_id: The session.
            at: The event after which to look. A reply's `asked_at` gives the request that it answered.

        Returns:
            The instructions, tools and messages, with their size.

        Raises:
            NotFound: There is no such session or event.
        """
        return await replay.load_context(self._open.log(session_id), at)

    async def read_usage(self, session_id: str) -> Usage:
        """The tokens that a session has used.

        Args:
            session_id: The session.

        Returns:
            The total, with summarizers and sub-agents. A fork counts only what it has used since it was made.

        Raises:
            NotFound: There is no such session.
        """
        return await replay.load_usage(self._open.log(session_id))

    async def read_cost(self, session_id: str, turn_id: str | None = None) -> Decimal:
        """What a session, or one turn, has cost. It needs the `cost` extra.

        Args:
            session_id: The session.
            turn_id: The turn, if not all of them.

        Returns:
            US dollars at list prices, counted as by `read_usage`.

        Raises:
            NotFound: There is no such session or turn, or no price for its model.
        """
        log = self._open.log(session_id)
        await (self.read_turn(session_id, turn_id) if turn_id else log.existing_head())
        return await cost_of(log, turn_id)

    async def search_history(
        self, session_id: str, query: str, limit: int = 5, *, include_rewound: bool = False
    ) -> list[Hit]:
        """Search a session's messages, folded or not.

        Args:
            session_id: The session.
            query: Words, a question, a phrase or a name. It is always plain text.
            limit: The most hits to give.
            include_rewound: Also search what has been taken back.

        Returns:
            The hits, best first.
        """
        return await search(self._open.log(session_id), clean(query), limit, include_rewound=include_rewound)

    async def verify_session(self, session_id: str) -> Audit:
        """Check every event, image and checkpoint against the hash chain.

        Args:
            session_id: The session.

        Returns:
            What was checked, and the chain's last value.

        Raises:
            CorruptLog: It names the first event that is wrong.
            NotFound: There is no such session.
        """
        return await audit(self._open.log(session_id, strict=True))

    # Listing

    async def list_sessions(
        self,
        *,
        after: str | SessionInfo = "",
        limit: int = 100,
        where: Mapping[str, str] | None = None,
        status: Status | None = None,
        order: Order = "id",
        subagents: bool = False,
    ) -> list[SessionInfo]:
        """One page of sessions.

        Args:
            after: The last session of the page before, or its id.
            limit: The most to give.
            where: Only sessions whose metadata has all of these keys and values.
            status: Only sessions whose latest turn has this status. `interrupted` finds what a dead worker left.
            order: By `id`, or the most `recent` first.
            subagents: Include the sessions of sub-agents.

        Returns:
            The page. There are no more once it is shorter than `limit`.
        """
        return await listing.list_sessions(self._open.store, after, limit, where or NO_FILTER, status, order, subagents)

    async def read_session(self, session_id: str) -> SessionInfo:
        """One session, as `list_sessions` would give it.

        Args:
            session_id: The session.

        Returns:
            Its size, status and metadata.

        Raises:
            NotFound: There is no such session.
        """
        if not (info := await self._open.store.info(check_id(session_id, "session id"))):
            raise NotFound(f"There is no session {session_id!r}.")
        return (await listing.with_true_status(self._open.store, [info]))[0]

    async def set_metadata(self, session_id: str, metadata: Mapping[str, str | None]) -> None:
        """Merge your own keys into a session's metadata, such as its user and its title. No model is shown them.

        Args:
            session_id: The session. It is created if need be.
            metadata: Keys of up to 128 characters, and values of up to 4,096. `None` removes a key.

        Raises:
            InvalidCall: A key or a value is not such text.
        """
        changes = listing.checked_metadata(metadata, may_remove=True)
        while not await self._open.store.set_metadata(check_id(session_id, "session id"), changes):
            await control.create(self._open, session_id)

    # Moving history in and out

    async def import_messages(self, session_id: str, messages: Iterable[Mapping[str, Any] | Imported]) -> int:
        """Append a history, all or nothing. Calls that have no result are closed.

        Args:
            session_id: The session. It is created if need be.
            messages: OpenAI Chat dicts or messages. A leading system message serves as the instructions of an agent
                that has none. A `Rewound` or a `SummaryImported` among them counts these items from 1.

        Returns:
            How many events that took.

        Raises:
            ValueError: A message is malformed. The error gives its number.
            InvalidCall: A turn is running.
        """
        mended = await to_thread.run_sync(mend_history, messages)
        return len(await self._open.append(session_id, partial(edits.history, session_id, mended)))

    async def export_messages(self, session_id: str) -> list[dict[str, Any]]:
        """The whole conversation, folded or not, less what has been taken back.

        Args:
            session_id: The session.

        Returns:
            OpenAI Chat dicts.
        """
        return to_chat(remaining_events(await self._open.log(session_id).read_whole()))

    async def import_events(self, session_id: str, events: Sequence[Event]) -> None:
        """Make a new session with the same log and digest as another, which may be in another store.

        Args:
            session_id: The new session.
            events: All that `read_events` gave for the other.

        Raises:
            ValueError: They are not a whole log.
            InvalidCall: The session exists already.
        """
        await to_thread.run_sync(check_whole_log, events)
        await self._open.append(session_id, partial(edits.whole_log, session_id, events))

    async def fork_session(self, session_id: str, new_id: str, at: int | None = None) -> int:
        """Copy a session, with its checkpoints and metadata, and without its open calls or approvals.

        Args:
            session_id: The session to copy.
            new_id: The copy's id.
            at: The last event to copy. By default it is the last at which no call is open.

        Returns:
            The last event that was copied.

        Raises:
            NotFound: There is no such session or event.
            InvalidCall: `new_id` exists, or calls are open at that event.
        """
        return await family.fork(self._open.log(session_id), check_id(new_id, "session id"), at)

    # Taking things back

    async def rewind(self, session_id: str, turn_id: str) -> None:
        """Go back to just before a turn, to edit its message or to have it answered anew. A running turn is stopped.

        What is taken back stays in the log, and leaves the view, the ledger and the model's search. What its tools did
        is not undone.

        Args:
            session_id: The session.
            turn_id: The first turn to take back. Its id can then be used again.

        Raises:
            NotFound: There is no such session or turn, or it has been taken back already.
        """
        await erasing.rewind(self._open, session_id, turn_id)

    async def redact(self, session_id: str, text: str) -> Redaction:
        """Erase a text for good, from a session and those of its sub-agents, all or nothing. A running turn is stopped.

        Args:
            session_id: The session.
            text: Matched exactly, and also as JSON, URLs and HTML escape it. It is replaced by `[redacted]`.

        Returns:
            How many events held it, and which forks still do.

        Raises:
            NotFound: There is no such session.
            ValueError: The text is shorter than 3 characters.
            NotScrubbed: It is erased, but another program keeps the old bytes in the store's files. Try again later.
        """
        return await erasing.redact(self._open, session_id, text)

    async def delete_session(self, session_id: str) -> None:
        """Remove a session and those of its sub-agents, all or nothing. Its forks are unharmed.

        A turn that this kernel is running is stopped. One in another process is not, so `stop` it first.

        Args:
            session_id: The session. If it does not exist, nothing happens.

        Raises:
            NotScrubbed: It is deleted, but another program keeps its bytes in the store's files. Try again later.
        """
        await erasing.delete(self._open, session_id)


@dataclass(frozen=True)
class ToolContext(CallContext[Deps]):
    """Given to a tool's parameter of this type, which the model never sees.

    Attributes:
        kernel: The kernel. A tool may read, pin, steer or fold its own session. A call that would wait for its own
            turn raises `SessionBusy`.
    """

    kernel: RuntimeKernel[Deps, Any]
    _port: TurnPort = field(repr=False)

    async def delegate(self, agent: Agent[Any, Any], task: str) -> str:
        """Have another agent do a task, in a new session that is linked to this one. Cancellation stops it.

        It gets this turn's `deps`. Its usage counts towards this turn, even if it fails.

        Args:
            agent: The sub-agent.
            task: All that it needs to know, since it sees nothing of this session.

        Returns:
            Its answer.

        Raises:
            TurnFailed: Its turn failed.
            InvalidCall: It did not finish, its answer was cut off, or agents are nested more than 4 deep.
        """
        return await subagents.delegate(
            self.kernel._open, self._port, self.call_id, agent, task, self.deps, self._report
        )
