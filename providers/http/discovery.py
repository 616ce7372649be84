"""Asks a server how long a context it serves for a model."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

import msgspec

from foldline.runtime.errors import ProviderError

if TYPE_CHECKING:
    from .endpoint import Endpoint

# Each states the window being served. A model's trained length is not among them: a local server may serve less.
_WINDOW_KEYS = (
    "max_model_len",  # vLLM, SGLang
    "max_input_tokens",  # Anthropic, LiteLLM
    "context_length",  # OpenRouter, Together, Ollama's loaded models
    "context_window",  # Groq
    "max_context_length",  # Mistral
)

_OLLAMA_DEFAULT = 4096
_OLLAMA_ADVICE = (
    "Ollama serves {} with a window of only {:,} tokens, so sessions will fold very often. "
    "To raise it, restart Ollama with OLLAMA_CONTEXT_LENGTH set, for example to 32768."
)


class Served(NamedTuple):
    window: int
    max_output_tokens: int | None = None
    advice: str = ""  # What the user should be told about it.


async def ask_server(endpoint: Endpoint, vendor: str, model: str) -> Served | None:
    """Raises `ProviderError` only if the server is down or refuses the key."""
    match vendor:
        case "ollama":  # It picks the window as it loads the model, and a request with no prompt loads it.
            await _page(endpoint, "../api/generate", msgspec.json.encode({"model": model, "stream": False}))
            served = _stated(_find(await _page(endpoint, "../api/ps"), model))
            if served and served.window <= _OLLAMA_DEFAULT:
                return served._replace(advice=_OLLAMA_ADVICE.format(model, served.window))
            return served
        case "lmstudio":
            return _stated(_find(await _page(endpoint, "../api/v0/models"), model), ("loaded_context_length",))
        case "anthropic" | "anthropic-compatible":  # The list is paged, and leaves out aliases.
            if served := _stated(await _page(endpoint, f"models/{quote(model, safe='')}")):
                return served
    if served := _stated(_find(await _page(endpoint, "models"), model)):
        return served
    with suppress(ProviderError):
        match await _page(endpoint, "../props"):  # llama.cpp
            case {"default_generation_settings": settings}:
                return _stated(settings, ("n_ctx",))
    return None


async def _page(endpoint: Endpoint, path: str, *body: bytes) -> object:
    try:
        return await endpoint.fetch(path, object, body)
    except ProviderError as error:
        if error.kind == "connection" or error.status == 401:
            raise
        return None


def _find(listing: object, model: str) -> object:
    match listing:
        case {"data": list(entries)} | {"models": list(entries)} | list(entries):
            for entry in entries:
                match entry:
                    case {"id": name} | {"name": name} if name in (model, f"{model}:latest"):
                        return entry
    return None


def _stated(entry: object, keys: tuple[str, ...] = _WINDOW_KEYS) -> Served | None:
    if not isinstance(entry, dict):
        return None
    if "meta" in entry and (served := _stated(entry["meta"], ("n_ctx",))):  # llama.cpp
        return served
    sizes = {key: value for key, value in entry.items() if isinstance(value, int) and value > 0}
    return next((Served(sizes[key], sizes.get("max_tokens")) for key in keys if key in sizes), None)
