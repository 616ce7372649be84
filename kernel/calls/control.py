"""Stops, steers, follows and folds a session, whichever process is running its turn."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

import anyio
from msgspec.structs import replace

from foldline.kernel.errors import InUseElsewhere, SessionBusy
from foldline.kernel.history.writer import in_use
from foldline.kernel.hooks import HookContext
from foldline.kernel.ids import check_id, new_id
from foldline.kernel.ports import FoldSpec
from foldline.kernel.session import core, edits
from foldline.kernel.session.actor import Actor
from foldline.kernel.session.feed import Feed
from foldline.kernel.session.follow import follow, join
from foldline.kernel.session.jobs import FoldJob, enclosing_jobs, refuse_self_wait
from foldline.kernel.session.messages import Append, Compact, Refresh, Stop
from foldline.kernel.session.signals import Request
from foldline.kernel.setup import AnyAgent, Folding, Setup, in_charge
from foldline.runtime.compaction.summarizer import Summarizer
from foldline.runtime.log.checkpoint import ContextCompactionOutcome
from foldline.runtime.log.events import UserMessage
from foldline.runtime.updates import Update

from .open_kernel import OpenKernel

_RETRY_SECONDS = 0.01


async def current_setup(kernel: OpenKernel, actor: Actor, chosen: AnyAgent | None = None) -> Setup | None:
    """Of the agent in charge, starting from the `chosen` one, the running turn's or the kernel's."""
    job = actor.turns.current
    if not (first := chosen or (job.spec.agent if job else kernel.default_agent())):
        return None
    if first.handoffs:
        await actor.core.mailbox.ask(Refresh())
    agent, parent_hooks = in_charge(first, actor.core.view.state), job.spec.parent_hooks if job else None
    return await kernel.plugins.set_up(first, agent, parent_hooks, with_servers=False)


def hook_context(actor: Actor, setup: Setup) -> HookContext[object]:
    job = actor.core.running
    turn_id, deps = (job.turn.turn_id, job.spec.deps) if job else ("", None)
    return HookContext(actor.core.session_id, turn_id, setup.agent.name, deps)


async def serve(kernel: OpenKernel, request: Request) -> bool:
    """Do what another process has asked for."""
    if request.message:
        await _say_here(kernel, request.session_id, request.message)
        return True
    return await stop_here(
        kernel, request.session_id, Stop(started_by=request.started_by, queued_too=request.queued_too)
    )


async def stop_here(kernel: OpenKernel, session_id: str, command: Stop) -> bool:
    if not kernel.registry.find(check_id(session_id, "session id")):
        return False
    with kernel.registry.lease(session_id) as actor:
        jobs = await actor.core.mailbox.ask(command)
    for job in jobs:
        if job not in enclosing_jobs.get():  # A tool may stop its own turn, but cannot wait for it.
            await job.done.wait()
    return bool(jobs)


async def stop(kernel: OpenKernel, session_id: str, *, queued_too: bool = False) -> bool:
    log, actor = kernel.log(session_id), kernel.registry.find(session_id)
    runs_here = actor is not None and actor.core.running is not None
    info = None if runs_here else await kernel.store.info(session_id)
    runs_here = actor is not None and actor.core.running is not None
    stopped_here = await stop_here(kernel, session_id, Stop(queued_too=queued_too))
    if runs_here or not (info and info.status == "running" and await log.is_owned()):
        return stopped_here
    request = Request(new_id("stop"), kernel.store.address, session_id, started_by=info.events, queued_too=queued_too)
    with kernel.peers.asking(request) as ask:
        heard_at = anyio.current_time()
        while not ((reply := await ask()) and reply.is_final):
            if not await log.is_owned():
                return True
            heard_at = anyio.current_time() if reply else heard_at
            _check_patience(session_id, heard_at)
    reply.raise_any_error(session_id)
    return reply.succeeded or stopped_here or (await log.head()).count > info.events


async def say(kernel: OpenKernel, session_id: str, message: UserMessage, agent: AnyAgent | None) -> int:
    """Log steering or a pin exactly once, here or in the process that runs the turn. Returns its `seq`."""
    log = kernel.log(session_id)
    with suppress(InUseElsewhere):
        return await _say_here(kernel, session_id, message, agent)
    message = replace(message, delivery_id=message.delivery_id or new_id("delivery"))
    with kernel.peers.asking(Request(new_id("say"), kernel.store.address, session_id, message)) as ask:
        heard_at = anyio.current_time()
        while not ((reply := await ask()) and reply.is_final):
            actor = kernel.registry.find(session_id)
            if (actor and actor.core.running) or not await log.is_owned():
                with suppress(InUseElsewhere):
                    return await _say_here(kernel, session_id, message, agent)
            heard_at = anyio.current_time() if reply else heard_at
            _check_patience(session_id, heard_at)
    reply.raise_any_error(session_id)
    return await _delivered_at(kernel, session_id, message)


def _check_patience(session_id: str, heard_at: float) -> None:
    if anyio.current_time() > heard_at + core.BUSY_SECONDS:
        raise SessionBusy(f"Session {session_id!r} is in use by another kernel, which does not answer. Try again.")


async def _say_here(kernel: OpenKernel, session_id: str, message: UserMessage, agent: AnyAgent | None = None) -> int:
    with kernel.registry.lease(session_id) as actor:
        setup = await current_setup(kernel, actor, None if actor.turns.current else agent)
        if setup and setup.hooks.on_input:
            if not actor.is_working and await actor.core.log.is_owned():
                raise in_use(session_id)  # The running turn's hooks will see the message, so these need not.
            message = await setup.hooks.screen(hook_context(actor, setup), message)
        logged = await actor.core.mailbox.ask(Append(partial(edits.standing_message, actor.core.log, message, setup)))
    return logged[0].seq if logged else await _delivered_at(kernel, session_id, message)


async def _delivered_at(kernel: OpenKernel, session_id: str, message: UserMessage) -> int:
    log = kernel.log(session_id)
    return await edits.delivered_at(log, message, (await log.head()).count)


async def create(kernel: OpenKernel, session_id: str) -> None:
    """Make the session exist, unless another process is doing so at this moment."""
    with kernel.registry.lease(session_id) as actor:
        try:
            await actor.core.mailbox.ask(Append(edits.creation))
        except InUseElsewhere:
            await anyio.sleep(_RETRY_SECONDS)


@asynccontextmanager
async def following(
    kernel: OpenKernel, session_id: str, after: int, forever: bool
) -> AsyncIterator[AsyncIterator[Update]]:
    feed = Feed()
    with (
        kernel.registry.lease(check_id(session_id, "session id")) as actor,
        kernel.peers.reader(session_id, feed) as ask_others,
    ):
        join(actor.core, feed)
        if forever:
            ask_others()
        try:
            async with aclosing(follow(actor, feed, max(after, 0), forever, ask_others)) as updates:
                yield updates
        finally:
            actor.core.feeds.remove(feed)


async def compact(
    kernel: OpenKernel,
    session_id: str,
    focus: str | None,
    summarize: Summarizer | None,
    checkpoint_id: str | None,
    agent: AnyAgent | None,
) -> ContextCompactionOutcome:
    with kernel.registry.lease(check_id(session_id, "session id")) as actor:
        refuse_self_wait(actor.core.log, "compact_session", FoldJob)
        setup = await current_setup(kernel, actor, agent)
        kernel.plugins.close_later(summarize)
        folding = setup.folding(hook_context(actor, setup)) if setup else Folding()
        spec = FoldSpec(folding, "manual", focus=focus, summarize=summarize, checkpoint_id=checkpoint_id)
        return await fold_by_hand(actor, spec)


async def fold_by_hand(actor: Actor, spec: FoldSpec) -> ContextCompactionOutcome:
    job = FoldJob(log=actor.core.log, spec=spec, turn_id=new_id("fold"))
    try:
        while not job.done.is_set():  # Another fold by hand may be ahead of it.
            await (await actor.core.mailbox.ask(Compact(job))).done.wait()
    finally:
        if not job.done.is_set():
            actor.core.mailbox.tell(Stop(job))
    if job.error:
        raise job.error
    return job.outcome
