"""The port through which an attached loop reaches its session's actor."""

from __future__ import annotations

import contextvars
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from foldline.kernel.calls.open_kernel import OpenKernel
from foldline.kernel.errors import InvalidCall
from foldline.kernel.ports import Look
from foldline.kernel.session.actor import Actor
from foldline.kernel.session.child_ports import ReadingPort
from foldline.kernel.session.messages import Append, Edit, Refresh, Watch
from foldline.runtime.log.events import Event
from foldline.runtime.view.view import View


class AttachedPort(ReadingPort):
    """A `RequestPort` that works inside `connected`. Between two such blocks the actor may be dropped and replaced."""

    actor: Actor

    def __init__(self, kernel: OpenKernel, session_id: str) -> None:
        self._kernel = kernel
        self.session_id, self.log = session_id, kernel.log(session_id)

    @contextmanager
    def connected(self) -> Iterator[None]:
        with self._kernel.registry.lease(self.session_id) as self.actor:
            self._core = self.actor.core
            yield

    async def refresh(self) -> View:
        """The view, with whatever other processes have logged."""
        await self._core.mailbox.ask(Refresh())
        return self.view

    async def edit(self, edit: Edit) -> list[Event]:
        """Log what `edit` makes of the current view, unless a turn is running."""

        async def outside_turns(view: View) -> Sequence[Event]:
            self.refuse_running_turn()
            return await edit(view)

        logged = await self._core.ask_patiently(Append(outside_turns))
        if logged and self.view.head < logged[-1].seq:  # The actor leaves a large import for whoever needs the view.
            await self.refresh()
        return logged

    def refuse_running_turn(self) -> None:
        if self._core.running:
            raise InvalidCall(
                f"A turn is running in session {self.session_id!r}, so an attached loop must wait until it has ended."
            )

    async def commit(self, *events: Event) -> None:
        async def as_given(view: View) -> Sequence[Event]:
            return events

        if events:
            await self.edit(as_given)

    def watch(self, look: Look) -> None:
        self._core.mailbox.tell(Watch(look, None, contextvars.copy_context()))
