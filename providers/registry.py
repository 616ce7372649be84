"""One string picks a provider."""

from __future__ import annotations

from typing import Any

from .anthropic.provider import Anthropic
from .base import HTTPProvider
from .openai_chat.provider import OpenAIChat
from .openai_responses.provider import OpenAIResponses
from .vendors import VENDORS

_FORMATS: dict[str, type[HTTPProvider]] = {
    "openai": OpenAIResponses,
    "openai-responses": OpenAIResponses,
    "openai-chat": OpenAIChat,
    "anthropic": Anthropic,
}


def from_name(name: str, **options: Any) -> HTTPProvider:
    """The provider for `VENDOR:MODEL`, such as `anthropic:claude-opus-5-6` or `ollama:qwen3:8b`.

    `options` go to its constructor, and one that is None is left out. With a `base_url`, a name with no known vendor
    is a model on a Chat Completions server. Raises `ValueError` for a name that picks nothing.
    """
    options = {option: value for option, value in options.items() if value is not None}
    vendor, colon, model = name.partition(":")
    if colon and vendor in _FORMATS:
        return _FORMATS[vendor](model, **options)
    if colon and vendor in VENDORS:
        return OpenAIChat(model, **{"vendor": vendor, **options})
    if options.get("base_url"):
        return OpenAIChat(name, **options)
    raise ValueError(
        f"{name!r} names no known vendor. Write VENDOR:MODEL, with one of {', '.join(sorted({*VENDORS, *_FORMATS}))}, "
        "or give the base URL of a Chat Completions server."
    )
