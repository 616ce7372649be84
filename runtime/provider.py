"""What the kernel needs from a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

from msgspec import Struct, field, structs

from .errors import ProviderError
from .log.checkpoint import NativeState
from .log.content import ToolSpec, Usage
from .log.events import AssistantMessage, Message
from .updates import Delta

Emit = Callable[[Delta], None]


class Limits(Struct, frozen=True, gc=False):
    """`context_window` is what input and output share, in tokens. With no `max_output_tokens`, no cap is sent."""

    context_window: int
    max_output_tokens: int | None = None
    max_request_bytes: int = 20_000_000
    price_step: int | None = None  # Above this many input tokens, a request is charged at a higher rate.


class ModelSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a model should answer. A field that is `None` is left to the provider."""

    temperature: float | None = None
    top_p: float | None = None
    max_output_tokens: int | None = None

    def over(self, base: ModelSettings | None) -> ModelSettings:
        """These settings, with those of `base` for the fields that they leave unset."""
        chosen = {name: value for name, value in structs.asdict(self).items() if value is not None}
        return structs.replace(base, **chosen) if base else self


class Request(Struct, frozen=True):
    """One call to a model.

    `messages` starts with a user message and has none that is empty. Each reply's calls have ids that are distinct
    in the request and match `[A-Za-z0-9_-]{1,40}`, and arguments that are a JSON object. Their results follow at once,
    in the same order. Any thinking, opaque part or `native` state came from this provider, under this same prefix.

    `memo` is the provider's to write in. Requests share one for as long as each differs from the last only by more
    messages at the end and by `max_output_tokens`, so a provider can keep what it has already encoded there.
    """

    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    max_output_tokens: int | None = None
    native: NativeState | None = None  # Stands before `messages`.
    memo: dict[str, Any] = field(default_factory=dict)
    purpose: Literal["turn", "summary"] = "turn"
    settings: ModelSettings | None = None  # The agent's and the turn's. A summary has none.
    output_schema: str | None = None  # The JSON Schema that the final answer must match. The messages state it too.
    cache_key: str = ""  # The same for all of a session's requests. It does not reveal the session's id.


class Provider(Protocol):
    """A model. It may also have a `model` name for traces and prices, and an `async aclose()`.

    The kernel calls `aclose` as it closes. The provider must still work afterwards, in another event loop too.
    """

    @property
    def name(self) -> str:
        """Tells this model on this server from all others. It is logged, and tags the provider's opaque state."""

    async def limits(self) -> Limits:
        """Called for every turn, so keep what had to be fetched. Raises `ProviderError` if the window is unknown."""

    async def generate(self, request: Request, emit: Emit) -> AssistantMessage:
        """Pass deltas to `emit` as they come, then return the whole reply, or raise `ProviderError`."""


@runtime_checkable
class CompactingProvider(Protocol):
    async def compact(self, request: Request, focus: str | None) -> tuple[NativeState, Usage]:
        """Compact all of `request` into state that can stand in for it, or raise `ProviderError`."""


@runtime_checkable
class ProviderChain(Protocol):
    """Stands for several providers. The kernel asks it which one to use before each request."""

    def current(self) -> Provider:
        """The provider that should take the next request."""

    def record(self, provider: Provider, error: ProviderError | None) -> bool:
        """Take note of how a call to `provider` went. After an error, say whether another provider should be tried."""


def model_name(provider: Provider) -> str:
    return getattr(provider, "model", provider.name)
