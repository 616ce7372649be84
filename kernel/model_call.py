"""One call to a model, passed through the agent's hooks."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from foldline.runtime.log.content import NO_USAGE, Text, Thinking, Usage
from foldline.runtime.log.events import AssistantMessage
from foldline.runtime.provider import Emit, Limits, Provider, Request, model_name
from foldline.runtime.updates import Delta, TextDelta, TextReset, ThinkingDelta

from . import tracing
from .hooks import HookChain, HookContext


class HookedCall:
    """A hook may ask the model several times, or never, and may return any reply. All usage is counted."""

    def __init__(self, provider: Provider, request: Request, emit: Emit) -> None:
        self._provider, self._request, self._emit = provider, request, emit
        self._holds = self._has_streamed = False
        self._replies: list[AssistantMessage] = []

    async def through(self, hooks: HookChain, context: HookContext[Any]) -> AssistantMessage:
        """The reply that the hooks settle on, with the usage of the model's last. Readers end up with its text."""
        self._holds = hooks.holds_deltas
        reply = await hooks.call_model(context, self._request, self._ask)
        real = self._replies.pop() if self._replies else None
        if self._holds or real is None or _said(real) != _said(reply):
            self._void_text()
            for part in reply.parts:
                if isinstance(part, Text | Thinking) and part.text:
                    self._emit(TextDelta(part.text) if isinstance(part, Text) else ThinkingDelta(part.text))
        return replace(reply, usage=real.usage if real else NO_USAGE)

    def discarded_usage(self) -> list[Usage]:
        """Of the replies that `through` has not returned."""
        return [reply.usage for reply in self._replies if reply.usage != NO_USAGE]

    async def _ask(self) -> AssistantMessage:
        self._void_text()
        self._replies.append(await tracing.generate(self._provider, self._request, self._pass_on))
        return self._replies[-1]

    def _pass_on(self, delta: Delta) -> None:
        if not self._holds:
            self._has_streamed = True
            self._emit(delta)

    def _void_text(self) -> None:
        if self._has_streamed:
            self._has_streamed = False
            self._emit(TextReset())


def _said(reply: AssistantMessage) -> list[str]:
    return [part.text for part in reply.parts if isinstance(part, Text | Thinking)]


class HookedProvider:
    """A provider whose calls go through hooks, for a summarizer to use."""

    def __init__(self, provider: Provider, hooks: HookChain, context: HookContext[Any]) -> None:
        self._provider, self._context = provider, context
        self._hooks = HookChain(hooks.hooks)
        self._hooks.holds_deltas = False  # No reader sees a summary's deltas. They show that it is making progress.

    # Those of a `Fallback` change with the provider that answers.

    @property
    def name(self) -> str:
        return self._provider.name

    @property
    def model(self) -> str:
        return model_name(self._provider)

    @property
    def vendor(self) -> str:
        return getattr(self._provider, "vendor", "")

    async def limits(self) -> Limits:
        return await self._provider.limits()

    async def generate(self, request: Request, emit: Emit) -> AssistantMessage:
        call = HookedCall(self._provider, request, emit)
        reply = await call.through(self._hooks, self._context)
        return replace(reply, usage=sum(call.discarded_usage(), reply.usage))
