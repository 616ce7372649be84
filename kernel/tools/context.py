"""What a tool can ask for besides the model's arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

import anyio
from typing_extensions import TypeVar

Deps = TypeVar("Deps", default=Any)


@dataclass(frozen=True)
class CallContext(Generic[Deps]):
    """The part of `ToolContext` that does not refer to the kernel, which is built on top of tools.

    Attributes:
        session_id: The session.
        turn_id: The turn.
        call_id: The id of the call that is running.
        deps: What the turn was given as `deps`.
    """

    session_id: str
    turn_id: str
    call_id: str
    deps: Deps = field(repr=False)
    _report: Callable[[str], None] = field(repr=False)

    async def progress(self, message: str) -> None:
        """Tell the session's readers how far the call has come. They get a `ToolProgress`, which is not logged.

        Args:
            message: A few words, such as `3 of 9 built`.
        """
        self._report(str(message))
        await anyio.lowlevel.checkpoint()

    async def delegate(self, agent: Any, task: str) -> str:
        """See `ToolContext.delegate`."""
        raise NotImplementedError
