"""Takes things back: rewinds a session, redacts text from it, or deletes it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from foldline.kernel.history import redaction
from foldline.kernel.history.family import descendants
from foldline.kernel.history.redaction import Redaction
from foldline.kernel.ids import check_id
from foldline.kernel.session import edits
from foldline.kernel.session.jobs import refuse_self_wait
from foldline.kernel.session.messages import Append, Erase, HoldQueue, Stop
from foldline.runtime.log.redact import Eraser

from .control import stop, stop_here
from .open_kernel import OpenKernel

T = TypeVar("T")


async def rewind(kernel: OpenKernel, session_id: str, turn_id: str) -> None:
    with kernel.registry.lease(check_id(session_id, "session id")) as actor:
        log = actor.core.log
        refuse_self_wait(log, "rewind")
        await edits.start_of_turn(log, check_id(turn_id, "turn id"), (await log.existing_head()).count)
        await stop(kernel, session_id, queued_too=True)
        await actor.core.ask_patiently(Append(partial(edits.rewind, log, turn_id)))


async def redact(kernel: OpenKernel, session_id: str, text: str) -> Redaction:
    eraser, log = Eraser(text), kernel.log(session_id)
    await log.existing_head()
    with kernel.registry.lease(session_id) as actor:
        refuse_self_wait(actor.core.log, "redact")
        actor.core.mailbox.tell(HoldQueue(True))  # Turns that are queued run afterwards.
        try:
            await stop(kernel, session_id)
            await actor.core.ask_patiently(Append(partial(edits.calls_holding, eraser)))
            changed = await _erase(kernel, session_id, partial(redaction.redact, kernel.store, eraser))
        finally:
            actor.core.mailbox.tell(HoldQueue(False))
    return Redaction(session_id, changed, await redaction.forks_holding(log, eraser))


async def delete(kernel: OpenKernel, session_id: str) -> None:
    with kernel.registry.lease(check_id(session_id, "session id")) as actor:
        refuse_self_wait(actor.core.log, "delete_session")
        await stop_here(kernel, session_id, Stop(queued_too=True))
        await _erase(kernel, session_id, lambda session_ids: kernel.store.delete(*session_ids))


async def _erase(kernel: OpenKernel, session_id: str, work: Callable[[list[str]], Awaitable[T]]) -> T:
    others = await descendants(kernel.log(session_id))
    for other in others:
        await stop_here(kernel, other, Stop(queued_too=True))
    try:
        with kernel.registry.lease(session_id) as actor:
            return await actor.core.ask_patiently(Erase(work))
    finally:
        for other in others:
            kernel.registry.drop_if_idle(other)
