"""What the kernel needs from a model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

from msgspec import Struct, field, structs

from .errors import ProviderError
from .log.checkpoint import NativeState
from .log.content import ToolSpec, Usage
from .log.events import AssistantMessage, Message
from .updates import Delta

Emit = Callable[[Delta], None]
"""Passes a `TextDelta`, a `ThinkingDelta` or a `TextReset` to the session's readers. It never waits."""


class Limits(Struct, frozen=True, gc=False):
    """How large a model's requests may be.

    Attributes:
        context_window: The tokens that input and output share.
        max_output_tokens: The cap on a reply. With `None`, no cap is sent.
        max_request_bytes: The size of the largest request that the server takes.
        price_step: Above this many input tokens a request is charged at a higher rate, so by default a session folds
            before it gets there.
    """

    context_window: int
    max_output_tokens: int | None = None
    max_request_bytes: int = 20_000_000
    price_step: int | None = None


class ModelSettings(Struct, frozen=True, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """How a model should answer, for an agent or for one turn. Summaries are written without them.

    A field that is `None` is left to the provider. The built-in providers leave out a setting that their model would
    refuse, and log a warning once, so the same settings serve any model.

    Attributes:
        temperature: How freely the model samples. 0 is the most repeatable.
        top_p: Sample only from the likeliest tokens that add up to this probability.
        top_k: Sample only from this many of the likeliest tokens.
        max_output_tokens: The cap on each reply, its thinking included.
        reasoning_effort: `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`. A model that is known to lack
            the level gets the nearest that it has.
        stop_sequences: Texts at which a reply ends.
        seed: Makes sampling repeatable, as far as the server can.
        presence_penalty: Discourages tokens that have appeared at all.
        frequency_penalty: Discourages tokens by how often they have appeared.

    Raises:
        ValueError: A value is of the wrong type, or out of range.
    """

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_output_tokens: int | None = None
    reasoning_effort: str | None = None
    stop_sequences: Sequence[str] | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.chosen().items():
            wanted, is_valid = _VALID_SETTINGS[name]
            if not is_valid(value):
                raise ValueError(f"{name} must be {wanted}, not {value!r:.80}.")

    def chosen(self) -> dict[str, Any]:
        """The settings that are not `None`, by name."""
        return {name: value for name, value in structs.asdict(self).items() if value is not None}

    def over(self, base: ModelSettings | None) -> ModelSettings:
        """These settings, with those of `base` for the fields that they leave unset."""
        return structs.replace(base, **self.chosen()) if base else self


def _is_number(value: object, least: float = -math.inf, most: float = math.inf) -> bool:
    return (
        isinstance(value, int | float) and type(value) is not bool and least <= value <= most and abs(value) < math.inf
    )


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != ""


_VALID_SETTINGS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "temperature": ("a number from 0 up", lambda value: _is_number(value, 0)),
    "top_p": ("a number from 0 to 1", lambda value: _is_number(value, 0, 1)),
    "top_k": ("a whole number from 1 up", lambda value: type(value) is int and value >= 1),
    "max_output_tokens": ("a whole number from 1 up", lambda value: type(value) is int and value >= 1),
    "reasoning_effort": ("a word such as 'low' or 'high'", _is_text),
    "stop_sequences": ("a list of texts", lambda value: isinstance(value, list | tuple) and all(map(_is_text, value))),
    "seed": ("a whole number", lambda value: type(value) is int),
    "presence_penalty": ("a number", _is_number),
    "frequency_penalty": ("a number", _is_number),
}


class Request(Struct, frozen=True):
    """One call to a model.

    `messages` starts with a user message and has none that is empty. Each reply's calls have ids that are distinct
    in the request and match `[A-Za-z0-9_-]{1,40}`, and arguments that are a JSON object. Their results follow at once,
    in the same order. Any thinking, opaque part or `native` state came from this provider, under this same prefix.

    Attributes:
        messages: The history.
        instructions: The system prompt.
        tools: What the model may call.
        max_output_tokens: The cap on the reply. It already takes `settings` and the room in the window into account.
        native: The provider's own compacted state, which stands before `messages`.
        memo: The provider's to write in. Requests share one for as long as they have the same instructions, tools and
            native state, and each only adds messages to the last. So a provider can keep encoded history there.
        purpose: Whether this is a step of a turn, or asks for a fold's summary.
        settings: The agent's and the turn's. A summary has none.
        output_schema: The JSON Schema that the final answer must match. The messages state it too, and the kernel
            validates the answer, so a provider may ignore it.
        cache_key: The same for all of a session's requests. It does not reveal the session's id.
    """

    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    max_output_tokens: int | None = None
    native: NativeState | None = None
    memo: dict[str, Any] = field(default_factory=dict)
    purpose: Literal["turn", "summary"] = "turn"
    settings: ModelSettings | None = None
    output_schema: str | None = None
    cache_key: str = ""


class Provider(Protocol):
    """A model. It may also have a `model` and a `vendor` name, for traces and prices, and an `async aclose()`.

    The kernel calls `aclose` as it closes. The provider must still work afterwards, in another event loop too.
    """

    @property
    def name(self) -> str:
        """Tells this model on this server from all others. It is logged, and tags the provider's opaque state."""

    async def limits(self) -> Limits:
        """Called for every turn, so keep what had to be fetched. Raises `ProviderError` if the window is unknown."""

    async def generate(self, request: Request, emit: Emit) -> AssistantMessage:
        """Pass deltas to `emit` as they come, then return the whole reply, or raise `ProviderError`.

        It is cancelled when a turn is stopped, and must leave the provider fit for the next request.
        """


@runtime_checkable
class CompactingProvider(Protocol):
    """A provider whose server can compact a history itself."""

    async def compact(self, request: Request, focus: str | None) -> tuple[NativeState, Usage]:
        """Compact all of `request` into state that can stand in for it, or raise `ProviderError`."""


@runtime_checkable
class ProviderChain(Protocol):
    """Stands for several providers. The kernel asks it which one to use before each request."""

    @property
    def providers(self) -> Sequence[Provider]:
        """All that it chooses among, which is always the same."""

    def current(self) -> Provider:
        """The provider that should take the next request."""

    def record(self, provider: Provider, error: ProviderError | None) -> bool:
        """Take note of how a call to `provider` went. After an error, say whether another provider should be tried."""


def model_name(provider: Provider) -> str:
    """The name under which the provider's model is traced and priced."""
    return getattr(provider, "model", provider.name)
