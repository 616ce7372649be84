"""One attempt at a request through pydantic-ai, and what its errors mean."""

from __future__ import annotations

import json
from typing import Any, cast

import anyio
import msgspec
from pydantic_ai import exceptions
from pydantic_ai import messages as theirs
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from foldline.providers.errors.response import classify_error
from foldline.providers.http.credentials import without_keys
from foldline.providers.schemas import portable, strict
from foldline.runtime.errors import ErrorKind, ProviderError
from foldline.runtime.log.content import clean
from foldline.runtime.log.events import AssistantMessage
from foldline.runtime.provider import Emit, Request
from foldline.runtime.refusals.classify import IN_A_STREAM
from foldline.runtime.secrets import mask_secrets
from foldline.runtime.updates import TextDelta, ThinkingDelta

from .messages import history_for, reply_from

# Caching is on, as in the built-in providers. Retries are ours, since they can take back what was shown.
_DEFAULTS = {"cache": True, "max_retries": 0}

# What pydantic-ai's class of an error says, for one whose words do not tell us.
_KINDS: tuple[tuple[type[Exception], ErrorKind], ...] = (
    (exceptions.ModelContextWindowExceededError, "context"),
    (exceptions.ModelQuotaExceededError, "billing"),
    (exceptions.ModelAuthenticationError, "auth"),
    (exceptions.ModelRateLimitError, "rate_limit"),
    (exceptions.ModelConnectionError, "connection"),
    (exceptions.ModelRequestRejectedError, "bad_request"),
)


def settings_for(request: Request, own: dict[str, Any], cap: int | None) -> ModelSettings:
    """pydantic-ai leaves out what a model refuses. Its names are ours, but for the two that are changed here."""
    chosen = request.settings.chosen() if request.settings else {}
    chosen.pop("max_output_tokens", None)
    if cap := request.max_output_tokens or cap:
        chosen["max_tokens"] = cap
    if effort := chosen.pop("reasoning_effort", None):
        chosen["thinking"] = effort != "none" and effort
    return cast(ModelSettings, _DEFAULTS | own | chosen)


async def stream(
    model: Model, origin: str, request: Request, settings: ModelSettings, idle_timeout: float, emit: Emit
) -> AssistantMessage:
    history, parameters = history_for(request, origin), _parameters(model, request)
    try:
        with anyio.move_on_after(idle_timeout) as idle:
            opening = model_request_stream(model, history, model_settings=settings, model_request_parameters=parameters)
            async with model, opening as response:
                async for event in response:
                    idle.deadline = anyio.current_time() + idle_timeout
                    _show(event, emit)
                finished = response.get()
            if _was_cut(finished):
                raise ProviderError("The stream ended before the reply did.", "connection")
            return reply_from(finished, origin, settings.get("max_tokens"))
    except (exceptions.AgentRunError, exceptions.UserError) as raised:
        error = _classified(raised, model)  # It is raised outside this block, so that it has no cause that holds a key.
    else:
        silence = f"The model sent nothing for {idle_timeout:g} s. If it is slow, raise idle_timeout="
        error = ProviderError(silence, "connection")
    raise error


def _was_cut(response: theirs.ModelResponse) -> bool:
    """pydantic-ai takes any end of a Chat Completions stream for a stop. A real stop has a reason or usage."""
    unexplained = not (response.usage.output_tokens or (response.provider_details or {}).get("finish_reason"))
    return response.state in ("incomplete", "interrupted") or bool(response.provider_url and unexplained)


def _parameters(model: Model, request: Request) -> ModelRequestParameters:
    parameters = ModelRequestParameters(
        function_tools=[
            ToolDefinition(
                name=tool.name,
                description=tool.description,
                parameters_json_schema=msgspec.json.decode(portable(tool.schema)),
            )
            for tool in request.tools
        ],
        instruction_parts=[theirs.InstructionPart(request.instructions)] if request.instructions else None,
    )
    # Not every model that has native output can still call a tool under it, and its profile does not say.
    is_native = not request.tools and model.profile.get("supports_json_schema_output")
    if is_native and request.output_schema and (schema := strict(request.output_schema, for_output=True)):
        parameters.output_mode = "native"
        parameters.output_object = OutputObjectDefinition(msgspec.json.decode(schema), name="answer")
    return parameters


def _show(event: theirs.ModelResponseStreamEvent, emit: Emit) -> None:
    match event:
        case theirs.PartStartEvent(part=theirs.TextPart(content=text)) if text:
            emit(TextDelta(clean(text)))
        case theirs.PartDeltaEvent(delta=theirs.TextPartDelta(content_delta=text)) if text:
            emit(TextDelta(clean(text)))
        case theirs.PartStartEvent(part=theirs.ThinkingPart(content=thought)) if thought:
            emit(ThinkingDelta(clean(thought)))
        case theirs.PartDeltaEvent(delta=theirs.ThinkingPartDelta(content_delta=str(thought))) if thought:
            emit(ThinkingDelta(clean(thought)))


def _classified(raised: Exception, model: Model) -> ProviderError:
    body = getattr(raised, "body", None) or str(raised)
    text = body if isinstance(body, str) else json.dumps(body, default=str)
    key = getattr(getattr(model, "client", None), "api_key", None)
    if isinstance(key, str):
        text = without_keys(text, [key])
    status = getattr(raised, "status_code", IN_A_STREAM)
    error = classify_error(status, mask_secrets(text), getattr(raised, "headers", None))
    error.retry_after = getattr(raised, "retry_after", None) or error.retry_after
    if isinstance(raised, exceptions.UserError):
        error.kind = "bad_request"
    elif error.kind in ("bad_request", "capacity"):
        error.kind = next((kind for category, kind in _KINDS if isinstance(raised, category)), error.kind)
    return error
