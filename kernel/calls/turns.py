"""A turn as its caller sees it: handed to the actor, waited for, and returned or raised."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypedDict

import anyio
from msgspec.structs import replace

from foldline.kernel.agent import Agent
from foldline.kernel.errors import ContextBudgetExhausted, InvalidCall, NotFound, TurnFailed, describe
from foldline.kernel.history.family import status_of_unfinished
from foldline.kernel.history.reader import LogReader
from foldline.kernel.history.replay import latest_turn_id, load_turn, load_view, turn_marks
from foldline.kernel.ids import check_id, new_id
from foldline.kernel.ports import TurnSpec
from foldline.kernel.session.actor import Actor
from foldline.kernel.session.feed import Feed, Logged
from foldline.kernel.session.jobs import TurnJob, enclosing_jobs, refuse_self_wait
from foldline.kernel.session.messages import Stop, Submit
from foldline.kernel.setup import in_charge
from foldline.kernel.tools.context import Deps
from foldline.kernel.tools.schema import codec_for, to_json
from foldline.runtime.errors import FoldlineError, ProviderError
from foldline.runtime.log.events import UserMessage
from foldline.runtime.log.normalize import Prompt, user_message, user_messages
from foldline.runtime.provider import ModelSettings
from foldline.runtime.turn import Output, Turn
from foldline.runtime.updates import Update

from .open_kernel import OpenKernel

MAX_DEPTH = 4  # Turns within turns.

_NEW_ONLY = ("turn_id", "context")  # A call that resumes may still pass these as `None`.
_STALL_CHECK_SECONDS = 0.25


class _SharedOptions(TypedDict, Generic[Deps], total=False):
    agent: Agent[Any, Any] | None
    deps: Deps
    settings: ModelSettings | None


class TurnOptions(_SharedOptions[Deps], total=False):
    """The keywords of a new turn. `RuntimeKernel.process_turn` explains them."""

    turn_id: str | None
    context: str | Mapping[str, Any] | None


class StartOptions(TurnOptions[Deps], total=False):
    """The keywords of `stream_turn` and `start_turn`, which take a new turn or resume one."""

    only_interrupted: bool


class ResumeOptions(_SharedOptions[Deps], total=False):
    """The keywords of a resumed turn. `RuntimeKernel.resume_turn` explains them."""

    only_interrupted: bool


def turn_spec(kernel: OpenKernel, prompt: Prompt | None, options: Mapping[str, Any]) -> TurnSpec:
    """With no prompt, the turn is a resumed one."""
    known = {"output_type", *(ResumeOptions if prompt is None else TurnOptions).__annotations__}
    if unknown := {name for name in options.keys() - known if options[name] is not None or name not in _NEW_ONLY}:
        which = "A resumed turn" if prompt is None else "A turn"
        raise TypeError(f"{which} takes no {min(unknown)}=. It takes {', '.join(sorted(known))}.")
    agent, settings, turn_id = (
        options.get("agent") or kernel.default_agent(),
        *map(options.get, ("settings", "turn_id")),
    )
    if not isinstance(agent, Agent):
        raise InvalidCall("A turn needs an agent. Give one to the kernel, or pass agent=.")
    if not isinstance(settings, ModelSettings | None):
        raise TypeError(f"settings must be ModelSettings, not {type(settings).__name__}.")
    return TurnSpec(
        turn_id=new_id("turn") if turn_id is None else check_id(turn_id, "turn id"),
        agent=agent,
        messages=() if prompt is None else _opening_messages(prompt, options),
        deps=options.get("deps"),
        output_type=options.get("output_type"),
        settings=settings,
        passed=frozenset(name for name in options if options[name] is not None or name not in ("agent", "turn_id")),
        only_interrupted=options.get("only_interrupted", False),
    )


def _opening_messages(prompt: Prompt, options: Mapping[str, Any]) -> list[UserMessage]:
    context, output_type = options.get("context"), options.get("output_type")
    notes = [context if isinstance(context, str) else to_json(context)] if context else []
    notes += [codec_for(output_type).instruction()] if output_type else []
    return [*(user_message(note, "context") for note in notes), *user_messages(prompt)]


def _job(actor: Actor, spec: TurnSpec, listener: Callable[[Update | None], None] | None = None) -> TurnJob:
    log = actor.core.log
    if enclosing := enclosing_jobs.get():
        refuse_self_wait(log, "A turn")
        if sum(isinstance(job, TurnJob) and not job.done.is_set() for job in enclosing) > MAX_DEPTH:
            raise InvalidCall(f"Agents are nested more than {MAX_DEPTH} deep.")
    return TurnJob(log=log, spec=spec, turn=Turn(log.session_id, spec.turn_id), listener=listener)


async def run_turn(
    kernel: OpenKernel, session_id: str, spec: TurnSpec, listener: Callable[[Update | None], None] | None = None
) -> Turn[Any]:
    with kernel.registry.lease(check_id(session_id, "session id")) as actor:
        job = _job(actor, spec, listener)
        await anyio.lowlevel.checkpoint_if_cancelled()
        try:
            await actor.core.mailbox.ask(Submit(job))
            await job.done.wait()
        except anyio.get_cancelled_exc_class():
            await _abandon(actor, job)
            raise
    return _result_of(job)


async def start_turn(kernel: OpenKernel, session_id: str, spec: TurnSpec) -> Turn[Any]:
    with kernel.registry.lease(check_id(session_id, "session id")) as actor:
        job = _job(actor, spec)
        job.durable = anyio.Event()
        job.context.run(enclosing_jobs.set, ())  # It outlives its caller, so it is no part of the caller's turn.
        await anyio.lowlevel.checkpoint_if_cancelled()
        job = await actor.core.mailbox.ask(Submit(job))
        if job.durable and not (job.started_at or job.done.is_set()):
            await job.durable.wait()
    turn = job.turn if job.started_at else _result_of(job)
    if not turn.first_seq:
        raise InvalidCall(f"A turn of session {session_id!r} was stopped before it began, so nothing was logged.")
    return turn


@asynccontextmanager
async def stream_turn(kernel: OpenKernel, session_id: str, spec: TurnSpec) -> AsyncIterator[TurnStream[Any]]:
    feed = Feed()
    with kernel.registry.lease(check_id(session_id, "session id")) as actor:
        job = _job(actor, spec, lambda update: feed.put(update) if update else feed.close())
        stream: TurnStream[Any] = TurnStream(job, feed)
        await anyio.lowlevel.checkpoint_if_cancelled()
        try:
            await actor.core.mailbox.ask(Submit(job))
            yield stream
        finally:
            await _abandon(actor, job)
    if not stream._is_exhausted:
        _result_of(job)


async def _abandon(actor: Actor, job: TurnJob) -> None:
    """Stop the turn, unless it is over. Even if cancelled, wait for its end, as long as the store answers."""
    if job.done.is_set():
        return
    actor.core.mailbox.tell(Stop(job))
    # A turn that the actor refused, or has yet to come to, is not among its unfinished ones.
    while (job in actor.turns.unfinished or actor.core.mailbox.unanswered) and not actor.is_stalled:
        with anyio.move_on_after(_STALL_CHECK_SECONDS, shield=True):
            await job.done.wait()
            return


def _result_of(job: TurnJob) -> Turn[Any]:
    turn, error = job.turn, job.error
    if isinstance(error, ContextBudgetExhausted):
        error.turn = turn if job.started_at else replace(error.turn, turn_id=turn.turn_id)
        raise error
    if isinstance(error, FoldlineError) and not isinstance(error, ProviderError) and not job.started_at:
        raise error
    if error or turn.status == "failed":
        kind = ContextBudgetExhausted if turn.reason == "context_budget_exhausted" else TurnFailed
        problem = describe(error) if error else turn.reason
        raise kind(f"Turn {turn.turn_id} of session {turn.session_id!r} failed: {problem}", turn) from error
    return _with_output(turn, job.output_type)


def _with_output(turn: Turn[Any], output_type: object) -> Turn[Any]:
    if output_type and turn.status == "completed":
        with suppress(ValueError):  # The turn was run for another type, or for none.
            return replace(turn, output=codec_for(output_type).decode_reply(turn.text))
    return turn


async def read_turn(kernel: OpenKernel, session_id: str, turn_id: str | None) -> Turn[Any]:
    log, agent = kernel.log(session_id), kernel.default_agent()
    if turn_id is None and not (turn_id := await latest_turn_id(log)):
        raise NotFound(f"Session {session_id!r} has had no turn.")
    while True:
        head = await log.existing_head()
        if not (marks := await turn_marks(log, check_id(turn_id, "turn id"), head.count, even_taken_back=True)):
            raise NotFound(f"Session {session_id!r} has no turn {turn_id!r}.")
        turn = await load_turn(log, turn_id, marks, head.count)
        if turn.status != "running" or await log.is_owned():
            return _with_output(turn, agent and await _output_type_of(log, turn, agent))
        if await log.head() == head:  # Or else it has ended between the two looks.
            return replace(turn, status=await status_of_unfinished(log, marks[-1]))


async def _output_type_of(log: LogReader, turn: Turn[Any], first: Agent[Any, Any]) -> object:
    if not first.handoffs:
        return first.output_type
    state = (await load_view(log, await log.head_at(turn.last_seq))).state
    return in_charge(first, state).output_type or first.output_type


class TurnStream(Generic[Output]):
    """A turn's deltas, fold notices and logged events, in order.

    Iterate over it with `async for`. If the turn fails, the iteration ends by raising `TurnFailed`.
    """

    def __init__(self, job: TurnJob, feed: Feed) -> None:
        self._job, self._feed = job, feed
        self._is_exhausted = False

    @property
    def turn(self) -> Turn[Output]:
        """The turn as it stands. It can be ahead of what has been read from the stream."""
        return _with_output(self._job.turn, self._job.output_type)

    def __aiter__(self) -> TurnStream[Output]:
        return self

    async def __anext__(self) -> Update:
        while (update := self._feed.take()) is None:
            if self._feed.closed:
                self._is_exhausted = True
                _result_of(self._job)
                raise StopAsyncIteration
            await self._feed.wait()
        if isinstance(update, Logged):
            return await self._job.log.with_media(await self._job.log.event(update.seq))
        return update
