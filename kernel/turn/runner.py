"""The turn runner: asks the model, runs its calls, and goes round until there is an answer."""

from __future__ import annotations

import anyio
from msgspec.structs import replace

from foldline.kernel import tracing
from foldline.kernel.errors import ContextBudgetExhausted, describe
from foldline.kernel.ids import new_id
from foldline.kernel.session.messages import Begin, Commit, End, Job, Setup, inside
from foldline.kernel.user_code import contained
from foldline.runtime.errors import FoldlineError
from foldline.runtime.log.content import Text, clean
from foldline.runtime.log.events import ApprovalRequested, AssistantMessage, Event, Status
from foldline.runtime.log.normalize import NOT_RUN, error_result, user_message

from .admission import configuration
from .step import Step
from .tool_calls import run_calls

MAX_RETRIES = 2  # For unusable replies in a row.


async def run_turn(job: Job) -> None:
    """Never raises: however the turn ends, its end is logged, and the job holds the result."""
    session = job.session
    inside.set((*inside.get(), job))
    names = {"gen_ai.agent.name": job.agent.name, "gen_ai.conversation.id": session.id}
    try:
        with tracing.span("invoke_agent", job.agent.name, names) as annotate:
            ending = await _attempt(job)
            if job is session.job:
                await _end(job, *ending)
            if annotate:
                annotate(tracing.model_attributes(job.agent.provider) | tracing.usage_attributes(job.turn.usage))
                annotate({"foldline.turn.id": job.turn.turn_id, "foldline.turn.status": job.turn.status})
                annotate({"error.type": job.error and type(job.error).__name__})
    finally:
        session.finish(job)


async def _attempt(job: Job) -> tuple[Status, str]:
    try:
        with job.scope, contained():
            setup = await job.session.pool.equip(job.agent)
            await anyio.lowlevel.checkpoint_if_cancelled()  # A turn that was withdrawn leaves no trace.
            if not await job.session.ask(Begin(job, setup, configuration(setup))):
                return job.turn.status, job.turn.reason
            if job.agent.max_seconds is None:
                return await _converse(job, setup)
            with anyio.move_on_after(job.agent.max_seconds):
                return await _converse(job, setup)
            return "limit_reached", "max_seconds"
    except Exception as error:
        job.error = error
        return "failed", "context_budget_exhausted" if isinstance(error, ContextBudgetExhausted) else describe(error)
    return "stopped", ""


async def _end(job: Job, status: Status, reason: str) -> None:
    text = clean("".join(job.text))
    so_far = [AssistantMessage((Text(text),), finish="interrupted", asked_at=job.asked_at)] if text else []
    try:
        await job.session.ask(End(job, so_far, status, clean(reason[:2000])))
    except Exception as error:
        job.error, status, reason = job.error or error, "failed", describe(job.error or error)
    if job.turn.status == "running":
        job.turn = replace(job.turn, status=status, reason=reason)


async def _converse(job: Job, setup: Setup) -> tuple[Status, str]:
    session, agent, start = job.session, job.agent, job.turn
    retries = 0
    while True:
        if session.view.state.calls:
            await run_calls(job, setup)
            if session.view.state.calls:
                return "awaiting_approval", ""
        if job.turn.steps - start.steps >= agent.max_steps:
            return "limit_reached", "max_steps"
        if agent.max_tokens and job.turn.usage.total_tokens - start.usage.total_tokens >= agent.max_tokens:
            return "limit_reached", "max_tokens"

        reply = await Step(job, setup).ask()
        complaint = _complaint(job, reply)
        events = [reply, *(_objections(reply, complaint) if complaint else await _approvals(setup, reply))]
        job.text.clear()  # From here on, the reply is logged whole even if the turn is stopped.
        if complaint or reply.calls or reply.finish == "pause":
            await session.ask(Commit(job, events))
        elif await session.ask(End(job, events, "completed")):
            if len(inside.get()) == 1:  # A sub-agent's session is over, so it needs no fold.
                session.monitor.watch(job, setup, "pre_turn")
            return "completed", ""
        if (retries := retries + 1 if complaint else 0) > MAX_RETRIES:
            raise FoldlineError(f"The model gave {retries} unusable replies in a row. {complaint}")
        session.monitor.watch(job, setup, "mid_turn")


def _complaint(job: Job, reply: AssistantMessage) -> str | None:
    """Why the reply can neither be acted on nor stand as the answer, in words for the model."""
    if reply.finish == "invalid":
        return "The reply was malformed. Try again."
    if reply.calls:
        return None if reply.finish in ("stop", "pause") else "The reply was cut off. Do less at a time."
    if job.output and reply.finish != "pause":
        try:
            job.output.decode_reply(reply.text)
        except ValueError as error:
            return f"The answer does not match the schema: {str(error)[:1000]}. Give the corrected JSON alone."
    return None


def _objections(reply: AssistantMessage, complaint: str) -> list[Event]:
    return [error_result(call, f"{NOT_RUN} {complaint}") for call in reply.calls] or [user_message(complaint, "notice")]


async def _approvals(setup: Setup, reply: AssistantMessage) -> list[Event]:
    return [
        ApprovalRequested(call.id, new_id("approval"))
        for call in reply.calls
        if call.name in setup.tools and await setup.tools[call.name].asks_first(call.arguments)
    ]
