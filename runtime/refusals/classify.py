"""Reads a server's refusal, whether it came as an HTTP error or as an event in a stream.

Statuses and codes are trusted before words. Among overflows, the figures decide.
"""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from foldline.runtime.errors import ErrorKind, ProviderError
from foldline.runtime.log.content import clean

from . import wordings
from .wordings import figure, plain

IN_A_STREAM = 200  # The status of a refusal that came as an event, after the response itself had succeeded.

_READ = 16_384  # Characters searched. A server may echo the whole request after its complaint.
_MOST_LABELS, _LONGEST_LABEL = 32, 200  # The same bound, for the fields beside the message.
_SHOWN = 1_000  # Characters of the message that the error quotes.


class _Complaint(NamedTuple):
    message: str
    labels: list[str]  # The codes, types and figures beside the message, as `key: value`.
    status: int  # The status that the body gives, if it gives one.


def classify_refusal(status: int, body: str) -> ProviderError:
    """`status` is the response's, or `IN_A_STREAM`. The error quotes `body`, so that must hold no key."""
    complaint = _read(body)
    message = plain(complaint.message[:_READ])
    text = "\n".join([message, *map(plain, complaint.labels[:_MOST_LABELS])])
    shown = " ".join(clean(complaint.message[:_SHOWN]).split()) or "no reason was given"
    error = ProviderError(shown if status == IN_A_STREAM else f"HTTP {status}: {shown}", status=status)
    error.kind = _kind(complaint.status if status == IN_A_STREAM else status, message, text)
    match error.kind:
        case "context":
            _weigh(error, text)
        case "max_tokens":
            error.max_output_tokens = wordings.highest_cap(message)
            error.window = figure(wordings.NAMED_WINDOW, message)
        case "exceeds_rate_allowance":
            error.window, error.prompt_tokens = figure(wordings.ALLOWANCE, text), figure(wordings.REQUESTED, text)
    error.retry_after = _stated_wait(text)
    return error


def _read(body: str) -> _Complaint:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return _Complaint(body, [], 0)
    messages: list[str] = []
    labels: list[str] = []
    status = 0
    pending: list[tuple[str, Any]] = [("message", value)]
    for key, item in pending:
        match key, item:
            case "response", {"error": error}:  # The rest of a failed response repeats the request.
                pending.append(("error", error))
            case "input" | "failed_generation" | "choices" | "usage", _:  # The user's words, or the model's.
                pass
            case _, dict():
                pending += item.items()
            case _, list():
                pending += [(key, entry) for entry in item]
            case "message" | "Message" | "error" | "errors" | "detail" | "msg" | "raw" | "loc", str():
                messages.append(item)
            case "code" | "status" | "status_code", _ if re.fullmatch(r"[45]\d\d", str(item)):
                status = int(item)
            case _, str() | int() if key != "param":
                labels.append(f"{key}: {item}"[:_LONGEST_LABEL])
    return _Complaint(" ".join(messages) or body, labels, status)


def _kind(status: int, message: str, text: str) -> ErrorKind:
    """`status` is 0 for an event in a stream that names none. `text` is the message and its labels."""

    def says(pattern: str) -> bool:
        return re.search(pattern, text) is not None

    if says(wordings.MODELS_MISTAKE):  # Its text is about what the model wrote, and another attempt may do better.
        return "capacity"
    if status == 402 or says(wordings.BILLING):
        return "billing"
    if status == 429 or says(wordings.THROTTLED):
        allowance, requested = figure(wordings.ALLOWANCE, text), figure(wordings.REQUESTED, text)
        too_large = says(wordings.PER_PERIOD) and allowance and requested and requested > allowance
        return "exceeds_rate_allowance" if too_large else "rate_limit"
    states_window = figure(wordings.WINDOW, text) and says(r"\b(?:input|prompt|context)")
    if status == 401 or (status == 403 and not states_window):  # Together answers an overflow with a 403.
        return "auth"
    if not 400 <= status < 500 and says(wordings.STRAINED) and not states_window:
        return "capacity"
    if says("context size has been exceeded"):  # llama.cpp's slots share a cache. Each request fitted alone.
        return "capacity"
    if says(wordings.BYTES):
        return "bytes"
    if wordings.blames_cap_alone(message):
        return "max_tokens"
    if wordings.says_overflow(text) and not says("must be greater"):
        return "context"
    if status == 413:
        return "bytes"
    if status == 403 or says(wordings.AUTH):
        return "auth"
    if says(wordings.THINKING):
        return "thinking"
    if says(wordings.NO_TOOLS):
        return "tools_unsupported"
    if says("failed to parse|jinja|roles must alternate|not supported"):  # Local servers answer these with a 500.
        return "bad_request"
    if not status:
        return "bad_request" if says(wordings.FINAL) and not says(wordings.BUSY) else "capacity"
    # Bedrock reports a model's failure as 424, and Groq a lack of room as 498.
    return "capacity" if status in (408, 409, 424) or status >= 498 else "bad_request"


def _weigh(error: ProviderError, text: str) -> None:
    """Tell from an overflow's figures whether the input, the output cap or only their sum is too large."""
    window, prompt, output = (figure(each, text) for each in (wordings.WINDOW, wordings.PROMPT, wordings.OUTPUT))
    error.window = window
    error.prompt_tokens = None if "at least" in text else prompt  # vLLM stops counting at the limit.
    if window and output and not (prompt and prompt >= window):
        error.kind = "max_tokens" if output >= window else "input_plus_output"


def _stated_wait(text: str) -> float | None:
    if found := re.search(r"(?:again in|retry (?:in|after)|retrydelay:) (?:(\d+)m)?(\d+(?:\.\d+)?) ?(ms|s)", text):
        return float(found[1] or 0) * 60 + float(found[2]) * (0.001 if found[3] == "ms" else 1)
    return None
