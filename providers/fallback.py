"""Goes on with another model while one is down."""

from __future__ import annotations

import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec import structs

from foldline.runtime.errors import ProviderError
from foldline.runtime.log.content import Opaque, Thinking
from foldline.runtime.log.events import AssistantMessage, Message
from foldline.runtime.provider import Emit, Limits, Provider, Request, model_name

from .retractable import Retractable

T = TypeVar("T")

# Each attempt on a provider that is still down costs a session some seconds and its cached prefix, so attempts get
# rarer, but only up to this many times `cooldown`.
_LONGEST_REST = 32
_logger = logging.getLogger("foldline")


class _Member:
    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        self.rest = 0.0  # The seconds for which it was last passed over. It is 0 while it works.
        self.rests_until = 0.0
        self.just_failed = False  # It has failed since any member last answered.


class Fallback:
    """Uses the first of several providers that is not having an outage.

    An outage is a rate limit, an overload or a lost connection that outlasts the provider's own retries, or an account
    that is out of credit. A refused key or request is no outage, and fails the turn as usual. Each provider has its
    own window, thinking state and price. All sessions that share a `Fallback` share what it has found out.

    Args:
        *providers: The models, in order of preference.
        cooldown: The seconds after which a provider that failed is tried again. It doubles with each failure in a
            row, up to 32 times this, and is never less than the server asked for.

    Raises:
        TypeError: One of `providers` is not a provider.
        ValueError: There is no provider, or `cooldown` is negative.
    """

    def __init__(self, *providers: Provider, cooldown: float = 10.0) -> None:
        if not providers or not cooldown >= 0:
            raise ValueError("Fallback needs at least one provider, and a cooldown of 0 seconds or more.")
        self._members: list[_Member] = []
        for provider in providers:
            if not hasattr(provider, "generate"):
                raise TypeError(f"Fallback takes providers, such as from_name(...), not {type(provider).__name__}.")
            for each in provider.providers if isinstance(provider, Fallback) else [provider]:
                self._members.append(_Member(each))
        self._cooldown = cooldown
        self._answered = self._members[0].provider

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(repr, self.providers))})"

    @property
    def providers(self) -> tuple[Provider, ...]:
        """The models, in order of preference."""
        return tuple(member.provider for member in self._members)

    @property
    def name(self) -> str:
        """The name of the provider that answered last, or at first of the preferred one."""
        return self._answered.name

    @property
    def model(self) -> str:
        """That provider's model."""
        return model_name(self._answered)

    @property
    def vendor(self) -> str:
        """That provider's vendor."""
        return getattr(self._answered, "vendor", "")

    def current(self) -> Provider:
        """The provider that should take the next request. One that is resting is chosen only if no other is left."""
        untried, now = [member for member in self._members if not member.just_failed], time.monotonic()
        return next((member for member in untried if member.rests_until <= now), untried[0]).provider

    def record(self, provider: Provider, error: ProviderError | None) -> bool:
        """Take note of how a call went.

        Args:
            provider: The provider that was called.
            error: How it failed, or `None` if it did not.

        Returns:
            Whether to ask `current()` again and retry. That is so after an outage, until every provider has failed.
        """
        outage = error if error and (error.transient or error.kind == "billing") else None
        for member in self._members:
            if member.provider is provider and outage:
                self._rest(member, outage)
            elif member.provider is provider:
                member.rest = member.rests_until = 0.0
                self._answered = provider
        go_on = outage is not None and not all(member.just_failed for member in self._members)
        if not go_on:
            for member in self._members:
                member.just_failed = False
        return go_on

    def _rest(self, member: _Member, error: ProviderError) -> None:
        now = time.monotonic()
        if not member.rest:
            _logger.warning("%s is having an outage (%s), so it is passed over.", member.provider.name, error.kind)
        if member.rests_until <= now:  # Requests that were in flight together count as one failure.
            member.rest = min(member.rest * 2, self._cooldown * _LONGEST_REST) or self._cooldown
        member.rests_until = now + max(member.rest, error.retry_after or 0)
        member.just_failed = True

    async def limits(self) -> Limits:
        """The limits of the first provider that can state them.

        Raises:
            ProviderError: The last provider's error, or one that is no outage.
        """
        return (await self._first_to(lambda provider: provider.limits()))[1]

    async def generate(self, request: Request, emit: Emit) -> AssistantMessage:
        """The reply of the first provider that gives one. Cancelling it counts as no failure.

        This is for summarizers and other direct callers. The kernel asks `current()` instead, so that it can fit each
        request to that provider's window.

        Raises:
            ProviderError: The last provider's error, or one that is no outage.
        """
        speak = Retractable(emit)

        async def ask(provider: Provider) -> AssistantMessage:
            speak.retract()
            return await provider.generate(_fitted(request, provider.name, await provider.limits()), speak)

        provider, reply = await self._first_to(ask)
        self.record(provider, None)
        return reply

    async def _first_to(self, call: Callable[[Provider], Awaitable[T]]) -> tuple[Provider, T]:
        # Other sessions' successes can put a provider that failed here back in line, so the attempts are counted too.
        attempts_left = len(self._members)
        while True:
            provider, attempts_left = self.current(), attempts_left - 1
            try:
                return provider, await call(provider)
            except ProviderError as error:
                if not (self.record(provider, error) and attempts_left):
                    raise

    async def aclose(self) -> None:
        """Close each provider that can be closed."""
        for provider in self.providers:
            if aclose := getattr(provider, "aclose", None):
                await aclose()


def _fitted(request: Request, name: str, limits: Limits) -> Request:
    """`request` with no other provider's state, and with a cap that this one takes."""
    if request.native and request.native.origin != name:
        raise ProviderError(f"{name} cannot read the history that {request.native.origin} compacted.", "thinking")
    messages = [own for message in request.messages if (own := _own_parts(message, name)).parts or own is message]
    cap = request.max_output_tokens and min(
        request.max_output_tokens, limits.max_output_tokens or limits.context_window
    )
    memo = request.memo.setdefault(f"memo of {name}", {})
    return structs.replace(request, messages=messages, max_output_tokens=cap, memo=memo)


def _own_parts(message: Message, name: str) -> Message:
    parts = tuple(part for part in message.parts if not isinstance(part, Thinking | Opaque) or part.origin == name)
    return message if len(parts) == len(message.parts) else structs.replace(message, parts=parts)
