"""Spans and log records. Neither holds any message's content, and neither costs anything unless it is set up."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from foldline.runtime.log.content import Usage
from foldline.runtime.log.events import AssistantMessage
from foldline.runtime.provider import Emit, Provider, Request, model_name

Annotate = Callable[[Mapping[str, Any]], None]

_UNTRACED: AbstractContextManager[Annotate | None] = nullcontext()
_logger = logging.getLogger("foldline")


def log(level: int, event: str, **fields: object) -> None:
    """Through structlog if the application has configured it, else through `logging` if that has a handler."""
    if "structlog" in sys.modules and sys.modules["structlog"].is_configured():
        sys.modules["structlog"].get_logger("foldline").log(level, event, **fields)
    elif _logger.isEnabledFor(level) and _logger.hasHandlers():
        import structlog

        render = structlog.processors.KeyValueRenderer(key_order=["event"])
        structlog.wrap_logger(_logger, [render], structlog.stdlib.BoundLogger).log(level, event, **fields)


def span(operation: str, subject: str, attributes: Mapping[str, Any]) -> AbstractContextManager[Annotate | None]:
    """A span by the GenAI conventions. An application that traces has imported OpenTelemetry, so nothing else does."""
    return _span(operation, subject, attributes) if "opentelemetry.trace" in sys.modules else _UNTRACED


@contextmanager
def _span(operation: str, subject: str, attributes: Mapping[str, Any]) -> Iterator[Annotate]:
    from opentelemetry import trace

    def annotate(more: Mapping[str, Any]) -> None:
        current.set_attributes({key: value for key, value in more.items() if value is not None})
        if more.get("error.type"):
            current.set_status(trace.StatusCode.ERROR)

    kind = trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL
    with trace.get_tracer("foldline").start_as_current_span(
        f"{operation} {subject}", kind=kind, record_exception=False, set_status_on_exception=False
    ) as current:
        annotate({"gen_ai.operation.name": operation, **attributes})
        try:
            yield annotate
        except Exception as error:  # Its text may quote a message, so only its type is recorded.
            annotate({"error.type": type(error).__name__})
            raise


def model_attributes(provider: Provider) -> dict[str, Any]:
    return {"gen_ai.provider.name": getattr(provider, "vendor", "custom"), "gen_ai.request.model": model_name(provider)}


def usage_attributes(usage: Usage) -> dict[str, Any]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }


async def generate(provider: Provider, request: Request, emit: Emit) -> AssistantMessage:
    with span("chat", model_name(provider), {"gen_ai.request.max_tokens": request.max_output_tokens}) as annotate:
        if annotate:
            annotate(model_attributes(provider))
        reply = await provider.generate(request, emit)
        if not isinstance(reply, AssistantMessage):
            raise TypeError(f"{provider.name} returned {type(reply).__name__} from generate, not an AssistantMessage.")
        if annotate:
            finish = "tool_call" if reply.finish == "stop" and reply.calls else reply.finish
            annotate({"gen_ai.response.finish_reasons": [finish], **usage_attributes(reply.usage)})
        return reply
