"""Reads a server's refusal, whether it came as an HTTP error or as an event in a stream.

Statuses and codes are trusted before words, and figures before either. The patterns describe kinds of wording
(something that is measured, and a word for too much of it), so that they hold for servers never seen.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..runtime.content import clean
from ..runtime.errors import ErrorKind, ProviderError

_READ = 16_384  # Characters searched. A server may echo the whole request after its complaint.
_SHOWN = 1_000

_N = r"(\d{1,10})\b"
_TOO_MUCH = (
    r"(?:exceed|too[ _](?:long|large|big|many|high)|(?:greater|larger|longer|more|bigger) than|overflow|"
    r"over the|above the|beyond|must be (?:<|less|at most|no more)|(?:not|n't|cannot) fit|out of range|surpass)"
)
_WINDOW = (
    r"(?:context[ _-]?(?:length|window|size|limit)|model[ _]len(?:gth)?|n_ctx|num_ctx|max_seq_len|sequence length)"
)
_CAP = r"max(?:imum)?[ _]?(?:completion|output|new|gen)?[ _]?tokens"

_BILLING = (
    r"insufficient[ _](?:quota|balance|credit|funds)|spend(?:ing)?[ _]limit|credit balance|(?:more|out of) credits|"
    r"billing[ _](?:error|hard|not)|payment required|usage limits|budget (?:has been )?exceeded|余额不足"
)
_PER_PERIOD = r"per[ _-]?(?:min|hour|day)|\b[tr]p[md]\b"
_THROTTLED = (
    rf"rate[ _-]?limit|throttl|too many (?:concurrent )?requests|resource[ _]exhausted|please wait|{_PER_PERIOD}"
)
_AUTH = r"authentication|unauthori[sz]ed|permission[ _](?:error|denied)|api[ _-]?key.{0,20}(?:not valid|invalid)"
_BUSY = r"overload|server[ _]error|api_error|unavailable|internal|capacity|time(?:d )?out|try again|upstream"
_BYTES = (
    rf"request_too_large|(?:entity|payload|body).{{0,30}}{_TOO_MUCH}|{_TOO_MUCH}.{{0,60}}\d ?(?:bytes|[km]i?b)\b|"
    r"too (?:many|much) (?:images|media)|(?:max(?:imum)?|at most)(?: of)? \d+ (?:pdf pages|image)"
)
_OVERFLOW = "|".join(
    [
        rf"{_WINDOW}.{{0,80}}(?:{_TOO_MUCH}|\bfull\b|reached)|{_TOO_MUCH}.{{0,80}}(?:{_WINDOW}|\bcontext\b(?! dead))",
        rf"max(?:imum)? (?:{_WINDOW}|(?:prompt|input) (?:length|tokens))|context length of only|context.?overflow",
        rf"\b(?:prompt|input|conversation|messages|history)s?(?:\b(?![.\[])|_).{{0,60}}{_TOO_MUCH}.{{0,60}}"
        r"(?:token|length|limit)",
        r"(?:prompt|input|conversation|messages?|history|request|text)(?: is| was| are)?[ _]too[ _](?:long|large)",
        rf"too[ _]many[ _](?:\w+ ){{0,2}}tokens|token.{{0,40}}{_TOO_MUCH}|{_TOO_MUCH}.{{0,40}}token[ _]limit",
        r"reduce the (?:length|size) of|range of input length|tokens?_limit_(?:reached|exceeded)",
        rf"{_CAP} must be at least 1, got (?:-|0)",
        r"(?:上下文|输入|prompt|token).{0,20}(?:超[过出长]|过长)|超[过出].{0,20}(?:上下文|长度)",
    ]
)
_NAMES_INPUT = r"\b(?:prompts?|inputs?|messages|conversation)(?:\b|_)"
_CAP_TOO_HIGH = rf"(?:{_CAP}|output tokens).{{0,80}}(?:{_TOO_MUCH}|range|> ?\d|less than|at most|between)"
_THINKING = (
    r"signature.{0,40}thinking|thinking.{0,60}(?:block|signature)|thought.?signature|encrypted[ _]content|"
    r"of type .reasoning|required .reasoning|reasoning_content|\brs_\w+.{0,10} not found|"
    r"compaction_(?:signature_invalid|content_mismatch)"
)
_NO_TOOLS = (
    r"(?:not|n't|no endpoints found that) support (?:tool|function)(?:s\b| use| call)|"
    r"(?:tools|tool (?:use|calling)|function calling)\W{0,2} (?:is |are )?(?:not (?:supported|enabled)|unsupported)|"
    r"tools param requires|tool choice requires|(?:unsupported parameter|argument supplied): \W?tools\b"
)

_WINDOW_FIGURE = (
    rf"n_ctx\W+{_N}",
    rf"(?:\+ \d+|tokens) > {_N}",
    rf"{_N} (?:tokens? )?(?:maximum|max\b|context)",
    rf"(?:{_WINDOW}|(?:prompt|input) (?:length|limit))(?: is| of| only|[ (:=]|max_total_tokens)+{_N}",
    rf"(?:limit|allowed|maximum|max size|must be <=?|\[1,)(?: is| of|[ (:=])+{_N}(?! ?char)",
)
_PROMPT_FIGURE = (
    rf"(?:n_prompt_tokens|n_keep)\W+{_N}",
    rf"{_N}\W{{1,2}}(?:tokens )?(?:in (?:the|your) (?:messages|prompt)|of text input|from the input|inputs?\W+tokens)",
    rf"{_N}(?: \+ \d+| tokens) >",
    rf"(?:resulted in|contains|token count(?: of)?|(?:request|input|prompt)(?: length| has)?)[ (:]+{_N}",
)
_OUTPUT_FIGURE = (
    rf"{_N}\W{{1,2}}(?:tokens )?(?:(?:in|for) the (?:completion|output)|output tokens|{_CAP})",
    rf"\d \+ {_N}",
    rf"{_CAP}\W*(?:is too large\W*)?{_N}",
)
_CAP_FIGURE = (rf"(?:> |at most |equal to\W+|<= ?|\[1, ?|1 and |(?:limit|maximum)(?: value)?(?: of| is)\W+){_N}",)


class _Complaint(NamedTuple):
    message: str
    labels: str  # The codes, types and figures beside the message, as `key: value`.
    status: int  # The status that the body gives, if it gives one.


def classify_error(status: int, body: str, headers: Mapping[str, str] | None = None) -> ProviderError:
    """The error for a refusal. For an event in a stream, `status` is 200 and `body` is the event's data."""
    complaint = _read(body)
    words = re.sub(r"(?<=\d),(?=\d{3}\b)", "", " ".join(complaint.message[:_READ].lower().split()))
    text = f"{words}\n{complaint.labels[:_READ].lower()}"
    shown = " ".join(clean(complaint.message[:_SHOWN]).split()) or "no reason was given"
    error = ProviderError(shown if status == 200 else f"HTTP {status}: {shown}", status=status)
    error.kind = _kind(complaint.status if status == 200 else status, text)
    if error.kind == "context":
        _weigh(error, words, text)
    elif error.kind == "exceeds_rate_allowance":
        error.window, error.prompt_tokens = _allowance(text)
    error.retry_after = _retry_after(headers or {}, text)
    return error


def _read(body: str) -> _Complaint:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return _Complaint(body, "", 0)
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
                labels.append(f"{key}: {item}")
    return _Complaint(" ".join(messages) or body, "\n".join(labels), status)


def _kind(status: int, text: str) -> ErrorKind:
    """`status` is 0 for an event in a stream that names none. `context` stands for any excess of tokens."""

    def says(pattern: str) -> bool:
        return re.search(pattern, text) is not None

    if status == 402 or says(_BILLING):
        return "billing"
    if status == 401:
        return "auth"
    if status == 429 or says(_THROTTLED):
        allowance, requested = _allowance(text)
        too_large = says(_PER_PERIOD) and allowance and requested and requested > allowance
        return "exceeds_rate_allowance" if too_large else "rate_limit"
    if says("context size has been exceeded"):  # llama.cpp's slots share a cache. Each request fitted alone.
        return "capacity"
    if says(_BYTES):
        return "bytes"
    if says(_OVERFLOW) or says(_CAP_TOO_HIGH):
        return "context"
    if status == 413 or says("string_above_max_length"):
        return "bytes"
    if status == 403 or says(_AUTH):
        return "auth"
    if says(_THINKING):
        return "thinking"
    if says(_NO_TOOLS):
        return "tools_unsupported"
    if says("failed to parse|jinja|roles must alternate|not supported"):  # Local servers answer these with a 500.
        return "bad_request"
    if status in (408, 409) or status >= 500 or (not status and (says(_BUSY) or not says("invalid|not.found|policy"))):
        return "capacity"
    return "bad_request"


def _weigh(error: ProviderError, words: str, text: str) -> None:
    """Tell from the figures whether the input, the output cap or only their sum is too large."""
    window, prompt, output = (_figure(each, text) for each in (_WINDOW_FIGURE, _PROMPT_FIGURE, _OUTPUT_FIGURE))
    if re.search(_CAP_TOO_HIGH, words) and not re.search(_NAMES_INPUT, words):
        error.kind = "max_tokens"
        if re.search(_WINDOW, words):
            error.window = window
        else:
            error.max_output_tokens = _figure(_CAP_FIGURE, words)
        return
    error.window = window
    error.prompt_tokens = None if "at least" in words else prompt  # vLLM stops counting at the limit.
    if window and output and not (prompt and prompt >= window):
        error.kind = "max_tokens" if output >= window else "input_plus_output"


def _figure(patterns: tuple[str, ...], text: str) -> int | None:
    return next((int(found[1]) for pattern in patterns if (found := re.search(pattern, text))), None)


def _allowance(text: str) -> tuple[int | None, int | None]:
    return _figure((rf"limit\W+{_N}",), text), _figure((rf"requested\W+{_N}",), text)


def _retry_after(headers: Mapping[str, str], text: str) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit
    if (date := parsedate_tz(headers.get("retry-after", ""))) and date[0] <= 9999:
        return max(0.0, mktime_tz(date) - time.time())
    if found := re.search(r"(?:again in|retry (?:in|after)|retrydelay:) (?:(\d+)m)?(\d+(?:\.\d+)?) ?(ms|s)", text):
        return float(found[1] or 0) * 60 + float(found[2]) * (0.001 if found[3] == "ms" else 1)
    return None
