"""Logs a client's approvals and results, and resumes the turn. Doing so twice doubles nothing."""

from __future__ import annotations

from collections.abc import Sequence

from foldline.kernel import InvalidCall, NotFound, SessionBusy, ToolError

from .access import Access
from .asgi import Refusal
from .commands import Answer, Outcome, Result, Verdict
from .reading import Session
from .transcript import Call, Exchange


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
    if exchange.is_waiting and exchange.pauses[-1] == asked_at:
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
