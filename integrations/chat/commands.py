"""What a client can ask for, in no protocol's terms, and how each is done so that doing it twice doubles nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from foldline.kernel import InvalidCall, NotFound, SessionBusy, ToolError, Turn
from foldline.runtime import Media, Text, TurnEnded

from . import ids
from .access import Access
from .asgi import Refusal
from .reading import Session
from .transcript import Call, Exchange, Parts, text_of

MAX_ITEMS = 1000  # The parts of a message, or the answers in a request.


@dataclass(frozen=True)
class Say:
    """A user's message.

    Attributes:
        message_id: The client's id for it.
        parts: Its text and media.
        redo: Whether a turn that already answers this message is taken back, with all that came after it.
        attempt: The request's own id, if the protocol has one.
        reply_id: The reply that is to be written anew, if the client says.
        previous_id: The user's message before this one, as far as the client knows.
    """

    message_id: str
    parts: Parts
    redo: Literal["never", "if_edited", "always"]
    attempt: str = ""
    reply_id: str = ""
    previous_id: str = ""

    def __post_init__(self) -> None:
        ids.checked(self.message_id, "message id")
        if not any(isinstance(part, Media) or part.text.strip() for part in self.parts):
            raise Refusal(422, "The message is empty.")


@dataclass(frozen=True)
class Verdict:
    approval_id: str
    approved: bool
    reason: str = ""
    arguments: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Result:
    """What came of an external call. `value` is anything that a tool may return."""

    call_id: str
    value: object
    error: str | None = None


@dataclass(frozen=True)
class Answer:
    """Answers to what the last turn waits for. If the request ends in a user's message, that is `message_id`."""

    verdicts: Sequence[Verdict]
    results: Sequence[Result]
    message_id: str = ""


@dataclass(frozen=True)
class Rejoin:
    """Asks only to see the session."""


Command = Say | Answer | Rejoin


@dataclass(frozen=True)
class Outcome:
    """The turn that the response shows.

    Attributes:
        turn: `None` if the session has no turn.
        seen: The last of its events that the client has. 0 is none of them, and `None` is all.
        is_new: This request has added the turn to the conversation, and has changed nothing before it.
    """

    turn: Turn[Any] | None
    seen: int | None = 0
    is_new: bool = False


# Messages


async def say(session: Session, access: Access, message: Say) -> Outcome:
    if ids.is_made_up(message.message_id):
        raise Refusal(409, "That message did not start a turn, so it cannot be edited or answered anew.")
    outcome = await _find_or_start(session, access, message)
    if access.metadata:
        has = (await session.info()).metadata
        if missing := {key: value for key, value in access.metadata.items() if key not in has}:
            await session.kernel.set_metadata(session.id, missing)
    return outcome


async def _find_or_start(session: Session, access: Access, message: Say) -> Outcome:
    turn_id = ids.turn_id_for(message.message_id, message.attempt)
    names_one_attempt = bool(message.attempt) or message.redo == "never"
    if names_one_attempt and (earlier := await session.turn(turn_id)):
        standing = await session.find_turn(message.message_id)
        if not standing or standing.turn_id != turn_id:
            raise Refusal(409, "That message has since been edited, answered anew or taken back.")
        if not await _is_same_message(session, earlier, message):
            try:  # A hook may have rewritten it, and only the kernel can tell.
                await _start(session, access, message, turn_id)
            except InvalidCall:
                raise Refusal(409, "Another message has that id. Give each message an id of its own.") from None
        return Outcome(earlier)

    old = None if message.redo == "never" else await session.find_turn(message.message_id, message.previous_id)
    if not old:
        is_at_rest = (await session.info()).status in ("", "completed")  # Or else the last turn's calls get closed.
        return Outcome(await _start(session, access, message, turn_id), is_new=is_at_rest)
    if await _is_retry(session, old, message):
        return Outcome(old)
    # Two workers that get the same request at once choose the same id here, so they run one turn between them.
    turn_id = ids.turn_id_for(message.message_id, message.attempt or str(old.first_seq))
    with suppress(NotFound):
        await session.kernel.rewind(session.id, old.turn_id)
    return Outcome(await _start(session, access, message, turn_id))


async def _is_retry(session: Session, old: Turn[Any], message: Say) -> bool:
    """Whether `old` is already the turn that the message asks for."""
    has_been_replaced = message.reply_id not in ("", ids.made_up("reply", old.first_seq))
    is_under_way = old.status == "running" and not message.reply_id
    if not (has_been_replaced or is_under_way or message.redo == "if_edited"):
        return False
    last = await session.last_turn()
    if not (last and last.turn_id == old.turn_id):
        if has_been_replaced:
            raise Refusal(409, "That reply has already been replaced. Reload the conversation.")
        return False
    return has_been_replaced or await _is_same_message(session, old, message)


async def _is_same_message(session: Session, turn: Turn[Any], message: Say) -> bool:
    def essence(parts: Parts) -> tuple[str, list[bytes]]:
        return text_of(parts), [part.data for part in parts if isinstance(part, Media)]

    return essence((await session.exchange(turn)).request) == essence(message.parts)


async def _start(session: Session, access: Access, message: Say, turn_id: str) -> Turn[Any]:
    """It waits for a turn that is ahead of it, in this process or in another."""
    while True:
        try:
            return await session.kernel.start_turn(
                session.id,
                message.parts,
                turn_id=turn_id,
                agent=access.agent,
                deps=access.deps,
                settings=access.settings,
                context=access.context,
            )
        except SessionBusy:
            if (twin := await session.turn(turn_id)) and twin.status == "running":
                return twin
            if not await _wait_for_running_turn(session):
                raise


async def _wait_for_running_turn(session: Session) -> bool:
    """False if there is none."""
    info = await session.info()
    if info.status != "running":
        return False
    async with session.kernel.follow(session.id, after=info.events) as updates:
        async for update in updates:
            if isinstance(update, TurnEnded):
                break
    return True


# Approvals and results


async def answer(session: Session, access: Access, given: Answer) -> Outcome:
    """Only the last turn's own approvals and external calls can be answered. All are checked before any is logged."""
    if not (turn := await session.last_turn()):
        raise Refusal(409, "Nothing in this conversation is waiting for an answer.")
    exchange = await session.exchange(turn)
    if given.message_id not in ("", exchange.message_id):
        raise Refusal(409, "Send the answers first, and the new message in a request of its own.")
    verdicts, results = _match_verdicts(exchange, given.verdicts), _match_results(exchange, given.results)
    if not (verdicts or results):
        raise Refusal(409, "No call of an external tool in the last turn has that id.")

    for call, verdict in verdicts:
        if call.awaits_approval:
            await _log_verdict(session, verdict)
    for call, result in results:
        if call.awaits_result:
            await _log_result(session, access, call, result)

    # A retry finds its answers logged. It must get the same response, and must not resume a turn that has gone on.
    exchange = await session.exchange(turn)
    answered = {call.id for call, _ in (*verdicts, *results)}
    answered_at = max(_answered_at(call) for call in exchange.calls if call.id in answered)
    asked_at = max((seq for seq in exchange.pauses if seq < answered_at), default=answered_at - 1)
    if exchange.status.startswith("awaiting") and exchange.pauses[-1] == asked_at:
        await resume(session, access)
    return Outcome(turn, asked_at)


def _match_verdicts(exchange: Exchange, verdicts: Sequence[Verdict]) -> list[tuple[Call, Verdict]]:
    calls = {call.approval_id: call for call in exchange.calls if call.awaits_approval or call.verdict}
    for verdict in verdicts:
        if not (call := calls.get(verdict.approval_id)):
            raise Refusal(409, f"This conversation is not waiting for the approval {verdict.approval_id!r:.80}.")
        if call.verdict and call.verdict.approved != verdict.approved:
            raise Refusal(409, f"That call has already been {'approved' if call.verdict.approved else 'denied'}.")
    return [(calls[verdict.approval_id], verdict) for verdict in verdicts]


def _match_results(exchange: Exchange, results: Sequence[Result]) -> list[tuple[Call, Result]]:
    """Clients send back results that they were shown, so a result for any other call is passed over."""
    calls = {call.id: call for call in exchange.calls if call.is_external}
    return [(calls[result.call_id], result) for result in results if result.call_id in calls]


def _answered_at(call: Call) -> int:
    answer = call.result if call.is_external and call.result else call.verdict or call.result
    return answer.seq if answer else 0


async def _log_verdict(session: Session, verdict: Verdict) -> None:
    try:
        if verdict.approved:
            await session.kernel.approve(session.id, verdict.approval_id, verdict.arguments)
        else:
            await session.kernel.deny(session.id, verdict.approval_id, verdict.reason)
    except (NotFound, SessionBusy):
        await _raise_unless_answered(session, verdict.approval_id)
    except InvalidCall as error:  # It says which argument is wrong, or how the call was answered meanwhile.
        raise Refusal(409 if verdict.arguments is None else 422, str(error)) from None


async def _log_result(session: Session, access: Access, call: Call, result: Result) -> None:
    value = result.value if result.error is None else ToolError(result.error)
    try:
        await session.kernel.submit_result(session.id, call.logged_id, value, agent=access.agent, deps=access.deps)
    except (NotFound, SessionBusy):
        await _raise_unless_answered(session, call.logged_id)
    except (TypeError, RecursionError):
        raise Refusal(422, "That result cannot be given to a model.") from None


async def _raise_unless_answered(session: Session, pending_id: str) -> None:
    """Another worker may have got the same request at the same moment."""
    turn = await session.last_turn()
    if not turn or any(each.call_id == pending_id for each in (*turn.pending_approvals, *turn.pending_results)):
        raise Refusal(409, "The answer was not taken, because the conversation is busy. Try again.")


async def resume(session: Session, access: Access) -> None:
    """Continue the last turn, unless it is running or has completed."""
    kernel, before = session.kernel, await session.info()
    if before.status in ("", "running", "completed"):
        return
    try:
        # Naming the agent lets a turn go on after a deployment has changed its instructions.
        agent = access.agent or kernel.agent
        await kernel.start_turn(session.id, None, agent=agent, deps=access.deps, settings=access.settings)
    except (InvalidCall, SessionBusy):
        if (await session.info()).events == before.events:  # Or else another worker has resumed it.
            raise


def as_parts(items: Sequence[str | Text | Media]) -> Parts:
    """Blank text is left out, since clients send it beside attachments."""
    parts = (Text(item) if isinstance(item, str) else item for item in items)
    return tuple(part for part in parts if isinstance(part, Media) or part.text.strip())


def check_count(items: Sequence[object], what: str) -> None:
    if len(items) > MAX_ITEMS:
        raise Refusal(413, f"A request may have {MAX_ITEMS:,} {what} at most.")
