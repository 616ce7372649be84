"""Turns an HTTP error response into a `ProviderError`. The runtime reads its body, and this adds what headers say."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping

from foldline.runtime.errors import ProviderError
from foldline.runtime.refusals.classify import classify_refusal


def classify_error(status: int, body: str, headers: Mapping[str, str] | None = None) -> ProviderError:
    """Tell what a server's refusal means.

    Args:
        status: The HTTP status. For an event in a stream, pass 200.
        body: The response's text, or the event's data. Take any key out of it first, since the error quotes it.
        headers: The response's headers, with names in lower case. They may say how long to wait.

    Returns:
        An error to raise, with its `kind` and any limits that the server stated.
    """
    error = classify_refusal(status, body)
    if (wait := _retry_after(headers or {})) is not None:
        error.retry_after = wait
    return error


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit
    if (date := parsedate_tz(headers.get("retry-after", ""))) and date[0] <= 9999:
        return max(0.0, mktime_tz(date) - time.time())
    return None
