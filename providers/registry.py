"""One string picks a provider."""

from __future__ import annotations

from typing import Any

from .anthropic.provider import Anthropic
from .base import HTTPProvider
from .openai_chat.provider import OpenAIChat
from .openai_responses.provider import OpenAIResponses
from .vendors import VENDORS

_APIS: dict[str, type[HTTPProvider]] = {"chat": OpenAIChat, "responses": OpenAIResponses, "messages": Anthropic}

# These name a wire format, which many servers speak. So with a `base_url`, it is the address that tells the vendor.
_FORMATS = {"openai": "responses", "openai-responses": "responses", "openai-chat": "chat", "anthropic": "messages"}


def from_name(name: str, **options: Any) -> HTTPProvider:
    """Make the provider that a string names.

    Args:
        name: `VENDOR:MODEL`, such as `anthropic:claude-opus-5-6` or `ollama:qwen3:8b`. With a `base_url`, a name with
            no known vendor is a model on a Chat Completions server.
        **options: Arguments of `HTTPProvider`. One that is `None` is left out.

    Raises:
        ValueError: The name picks nothing, or an option is not valid.
    """
    options = {option: value for option, value in options.items() if value is not None}
    vendor, colon, model = name.partition(":")
    if colon and vendor in _FORMATS:
        return _APIS[_FORMATS[vendor]](model, **options)
    if colon and vendor in VENDORS:
        if not (VENDORS[vendor].base_url or options.get("base_url")):
            raise ValueError(f"{vendor} has an address for each customer or region, so give its base URL too.")
        return _APIS[VENDORS[vendor].api](model, **{"vendor": vendor, **options})
    if options.get("base_url"):
        return OpenAIChat(name, **options)
    raise ValueError(
        f"{name!r} names no known vendor. Write VENDOR:MODEL, with one of {', '.join(sorted({*VENDORS, *_FORMATS}))}, "
        "or give the base URL of a Chat Completions server."
    )
