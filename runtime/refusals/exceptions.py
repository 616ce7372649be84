"""Finds the server's refusal in an exception that some other client raised."""

from __future__ import annotations

import json

from foldline.runtime.errors import ProviderError
from foldline.runtime.secrets import mask_secrets

from .classify import IN_A_STREAM, classify_refusal

_DEEPEST_CAUSE = 8  # Frameworks wrap a client's error, and a chain of causes can be a circle.


def refusal_in(error: BaseException) -> ProviderError | None:
    """The refusal that `error` or one of its causes stands for, or `None` if no server answered."""
    cause: BaseException | None = error
    for _ in range(_DEEPEST_CAUSE):
        if cause is None or isinstance(cause, ProviderError):
            return cause
        if answer := _answer_in(cause):
            return refusal_from(*answer)
        cause = cause.__cause__
    return None


def refusal_from(status: int, body: object) -> ProviderError:
    """`body` is the response's text, its bytes or its decoded JSON."""
    if isinstance(body, bytes):
        body = body.decode(errors="replace")
    return classify_refusal(status, mask_secrets(body if isinstance(body, str) else json.dumps(body, default=str)))


def _answer_in(error: BaseException) -> tuple[int, object] | None:
    """Clients are told apart by their attributes, so that none has to be installed."""
    match error:
        case object(status_code=int(status), body=body):  # OpenAI, Anthropic, pydantic-ai and LiteLLM.
            return status, body or str(error)
        case object(code=int(status), details=body):  # Google.
            return status, body or str(error)
        case object(response={"ResponseMetadata": {"HTTPStatusCode": int(status)}, "Error": body}):  # AWS.
            return status, body
        case object(response=object(status_code=int(status)) as response):  # httpx and requests.
            try:
                return status, getattr(response, "text", "")
            except RuntimeError:  # A streamed response that has not been read.
                return status, ""
        case object(body=dict(body)):
            return IN_A_STREAM, body
    return None
