"""A turn as its caller sees it: handed to the actor, waited for, and returned or raised."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Generic, TypedDict

import anyio
from msgspec.structs import replace

from foldline.kernel.agent import Agent
from foldline.kernel.errors import ContextBudgetExhausted, InvalidCall, TurnFailed, describe
from foldline.kernel.session.feed import Feed
from foldline.kernel.session.messages import Job, Submit, inside
from foldline.kernel.tools.schema import Codec, codec_for, to_json
from foldline.runtime.errors import FoldlineError, ProviderError
from foldline.runtime.log.events import UserMessage
from foldline.runtime.log.normalize import Prompt, user_message, user_messages
from foldline.runtime.turn import Output, Turn
from foldline.runtime.updates import Update

MAX_DEPTH = 4  # Turns within turns.


class ResumeOptions(TypedDict, total=False):
    agent: Agent | None  # For this call alone.
    deps: Any  # The application's own objects, for tools to find in their `ToolContext`. They are not logged.


class TurnOptions(ResumeOptions, total=False):
    turn_id: str | None  # A repeat returns the first turn instead of running a second.
    context: str | Mapping[str, Any] | None  # Facts that change, such as the date. They are logged with the message.


def opening_messages(prompt: Prompt, options: TurnOptions, output_type: object) -> list[UserMessage]:
    if unknown := options.keys() - TurnOptions.__annotations__.keys():
        raise TypeError(f"A turn takes no {min(unknown)}=.")
    context = options.get("context")
    notes = [context if isinstance(context, str) else to_json(context)] if context else []
    notes += [codec_for(output_type).instruction()] if output_type else []
    return [*(user_message(note, "context") for note in notes), *user_messages(prompt)]


async def submit(job: Job) -> None:
    if sum(isinstance(work, Job) and not work.done.is_set() for work in inside.get()) > MAX_DEPTH:
        raise InvalidCall(f"Agents are nested more than {MAX_DEPTH} deep.")
    await job.session.pool.pace()
    try:
        await job.session.ask(Submit(job))
    except anyio.get_cancelled_exc_class():
        if not job.announced:  # Or else it is meant to outlive its caller.
            job.scope.cancel()  # The actor will still come to it, and will find it stopped.
        raise


async def wait_for(job: Job, event: anyio.Event) -> None:
    """If the caller is cancelled first, the turn is stopped."""
    try:
        await event.wait()
    except BaseException:
        await abandon(job)
        raise


async def abandon(job: Job) -> None:
    """Stop the turn, unless it is over, and wait for its last writes even if cancelled."""
    if not job.done.is_set():
        job.session.cancel(job)
        with anyio.CancelScope(shield=True):
            await job.done.wait()


def with_output(turn: Turn[Any], output: Codec[Any] | None) -> Turn[Any]:
    if output and turn.status == "completed":
        with suppress(ValueError):  # The turn was run for another type, or for none.
            return replace(turn, output=output.decode_reply(turn.text))
    return turn


def result_of(job: Job) -> Turn[Any]:
    turn, error = job.turn, job.error
    if isinstance(error, ContextBudgetExhausted):
        error.turn = turn if job.started_at else error.turn
        raise error
    if isinstance(error, FoldlineError) and not isinstance(error, ProviderError) and not job.started_at:
        raise error
    if error or turn.status == "failed":
        kind = ContextBudgetExhausted if turn.reason == "context_budget_exhausted" else TurnFailed
        problem = describe(error) if error else turn.reason
        raise kind(f"Turn {turn.turn_id} of session {turn.session_id!r} failed: {problem}", turn) from error
    return with_output(turn, job.output)


class TurnStream(Generic[Output]):
    """A turn's deltas, fold notices and logged events, in order. If the turn fails, iteration ends by raising."""

    def __init__(self, job: Job, feed: Feed) -> None:
        self._job, self._feed = job, feed
        self.exhausted = False

    @property
    def turn(self) -> Turn[Output]:
        return with_output(self._job.turn, self._job.output)

    def __aiter__(self) -> TurnStream[Output]:
        return self

    async def __anext__(self) -> Update:
        while (update := self._feed.take()) is None:
            if self._feed.closed:
                self.exhausted = True
                result_of(self._job)
                raise StopAsyncIteration
            await self._feed.wait()
        return update
