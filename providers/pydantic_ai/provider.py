"""A provider that hands its requests to a model of pydantic-ai's."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import anyio

from foldline.providers.base import check_patience, check_sizes, unknown_window
from foldline.providers.errors.retry import wait_before_retry
from foldline.providers.profiles import profile_for
from foldline.providers.retractable import Retractable
from foldline.runtime.errors import ProviderError
from foldline.runtime.log.events import AssistantMessage
from foldline.runtime.provider import Emit, Limits, Request

if TYPE_CHECKING:
    from pydantic_ai.models import Model

# Where pydantic-ai's name for a service is not ours.
_VENDORS = {"google": "gemini", "google-cloud": "vertex"}


class PydanticAI:
    """Any model of pydantic-ai's, such as Gemini on its own API, or a model on Bedrock or Vertex AI.

    It needs `foldline[pydantic-ai]`, and pydantic-ai's extra for that model. Most such models run only on asyncio.

    Args:
        model: A `pydantic_ai.models.Model`, or pydantic-ai's name for one.
        context_window: The tokens that input and output share. By default it comes from Foldline's table, or else
            from the model's profile.
        max_output_tokens: The cap on each reply. By default it is the model's own `max_tokens`, if it has one.
        model_settings: pydantic-ai's settings, for each request. An agent's or a turn's `ModelSettings` override them.
        max_retries: How often to try again after a rate limit, an overload or a lost connection.
        idle_timeout: The seconds for which the model may stream nothing.
        vendor: Whose prices apply. By default it is the model's `system`.

    Raises:
        ImportError: pydantic-ai is not installed.
        ValueError: An argument is not valid.
    """

    def __init__(
        self,
        model: Model | str,
        *,
        context_window: int | None = None,
        max_output_tokens: int | None = None,
        model_settings: Mapping[str, Any] | None = None,
        max_retries: int = 3,
        idle_timeout: float = 300.0,
        vendor: str | None = None,
    ) -> None:
        if not importlib.util.find_spec("pydantic_ai"):
            raise ImportError("PydanticAI needs the pydantic-ai-slim package, so install foldline[pydantic-ai].")
        from pydantic_ai.models import infer_model

        check_sizes(context_window=context_window, max_output_tokens=max_output_tokens)
        check_patience(max_retries, idle_timeout)
        self._model = infer_model(model)
        self._settings = {**(self._model.settings or {}), **(model_settings or {})}
        self._window, self._cap = context_window, max_output_tokens or self._settings.get("max_tokens")
        self._max_retries, self._idle_timeout = max_retries, idle_timeout
        self._open = False
        self.model = self._model.model_name
        self.vendor = vendor or _VENDORS.get(self._model.system, self._model.system)
        if self.vendor not in ("openai", "azure"):  # These refuse an organization that is not verified.
            self._settings.setdefault("thinking_summary", True)
        # The URL's credentials and query are left out, since either can hold a key.
        host = urlsplit(self._model.base_url or "").netloc.rpartition("@")[2] or self._model.system
        self.name = f"{self.model} at {host}/{type(self._model).__name__}"

    def __repr__(self) -> str:
        return f"<PydanticAI {self.name}>"

    async def limits(self) -> Limits:
        """The model's window, output cap and price step.

        Raises:
            ProviderError: The window is unknown.
        """
        # Our table comes first because it has the limit on input, which can be well below the whole window.
        profile = profile_for(self.vendor, self.model)
        if not (window := self._window or profile.window or self._model.context_window):
            raise unknown_window(self.name)
        return Limits(window, self._cap, price_step=profile.price_step)

    async def generate(self, request: Request, emit: Emit) -> AssistantMessage:
        """Send `request`, pass deltas to `emit` as they come, and return the whole reply. Cancelling ends the stream.

        Raises:
            ProviderError: The request was refused, or still failed after the retries.
        """
        from . import call

        if not self._open:  # This keeps the model's connections between requests.
            self._open = True
            await self._model.__aenter__()
        settings = call.settings_for(request, self._settings, self._cap)
        speak, attempts = Retractable(emit), itertools.count(1)
        while True:
            try:
                return await call.stream(self._model, self.name, request, settings, self._idle_timeout, speak)
            except ProviderError as error:
                speak.retract()
                if (wait := wait_before_retry(error, next(attempts), self._max_retries)) is None:
                    error.args = (f"{self.name}: {error}",)
                    raise
            await anyio.sleep(wait)

    async def aclose(self) -> None:
        """Close the model's connections once no request is using them. The provider still works afterwards."""
        if self._open:
            self._open = False
            await self._model.__aexit__(None, None, None)
