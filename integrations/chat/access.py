"""How an application says who may do what in which session."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from foldline.kernel import Agent
from foldline.runtime import ModelSettings

Action = Literal["read", "send", "approve", "submit_result", "steer", "stop", "resume"]
"""What a request wants. `send` covers editing and regenerating, and `approve` covers denying."""


@dataclass(frozen=True)
class ChatRequest:
    """A request, as `authorize` is given it. All of it comes from the client, so none of it can be trusted.

    Attributes:
        chat_id: The client's id for the conversation, which AG-UI calls the thread.
        action: What it wants. A request that has both approvals and results is `approve`.
        text: The user's message, for `send` and `steer`.
        headers: The HTTP headers, with their names in lower case.
        body: The JSON body, in which a client may have put keys of its own. It is empty for a GET.
        scope: The ASGI scope, with whatever your middleware added. Starlette's `Request(scope)` wraps it.
    """

    chat_id: str
    action: Action
    text: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    body: Mapping[str, Any] = field(repr=False)
    scope: MutableMapping[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Access:
    """Lets a request go ahead.

    Attributes:
        session_id: The session that it acts on. Put the user's id in it, and nobody can name another's session.
        deps: For the turn's tools and hooks.
        agent: The agent that takes the turn, if not the kernel's.
        settings: Laid over the agent's.
        context: Facts for the model, such as the date. They are logged with a new message, and no client is sent them.
        metadata: Given to the session when a message is sent. A key that the session already has keeps its value.
    """

    session_id: str
    _: KW_ONLY
    deps: Any = field(default=None, repr=False)
    agent: Agent[Any, Any] | None = field(default=None, repr=False)
    settings: ModelSettings | None = None
    context: str | Mapping[str, Any] | None = field(default=None, repr=False)
    metadata: Mapping[str, str] = field(default_factory=dict)


Authorize = Callable[[ChatRequest], Awaitable[Access | None] | Access | None]
"""Called once for each request, before the session is touched. `None` refuses the request, with the status 403."""
