"""Asks a server how long a context it serves for a model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..runtime.errors import ProviderError
from .body import Json

if TYPE_CHECKING:
    from .endpoint import Endpoint

# Each states the window being served. A model's trained length is not among them: a local server may serve less.
_WINDOW_KEYS = (
    "n_ctx",  # llama.cpp, under `meta`
    "max_model_len",  # vLLM, SGLang
    "loaded_context_length",  # LM Studio
    "max_input_tokens",  # Anthropic, LiteLLM
    "context_length",  # OpenRouter, Together, Ollama's loaded models
    "context_window",  # Groq
    "max_context_length",  # Mistral
)
_LISTINGS = {"ollama": "../api/ps", "lmstudio": "../api/v0/models"}


async def describe(endpoint: Endpoint, path: str) -> Any:
    """What the server has at `path`, or None. Raises if it is down or refuses the key, as a request would."""
    try:
        return await endpoint.fetch(path, object)
    except ProviderError as error:
        if error.kind == "connection" or error.status == 401:
            raise
        return None


async def listed_model(endpoint: Endpoint, vendor: str, model: str) -> Json:
    """The model's entry in the server's list."""
    match await describe(endpoint, _LISTINGS.get(vendor, "models")):
        case {"data": [*listed]} | {"models": [*listed]} | [*listed]:
            entries = [entry for entry in listed if isinstance(entry, dict)]
        case _:
            return {}
    for entry in entries:
        if entry.get("id", entry.get("name")) in (model, f"{model}:latest"):
            return {} if entry.get("state") == "not-loaded" else entry
    match entries:
        case [{"owned_by": "llamacpp"} as entry]:  # It serves its one model under any name.
            return entry
    return {}


def stated(entry: Json, keys: tuple[str, ...] = _WINDOW_KEYS) -> int | None:
    fields = {**entry, **meta} if isinstance(meta := entry.get("meta"), dict) else entry
    return next((value for key in keys if isinstance(value := fields.get(key), int) and value > 0), None)
