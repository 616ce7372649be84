"""When a failed request is sent again."""

from __future__ import annotations

import random

from foldline.runtime.errors import ProviderError

# These are the official SDKs' figures, in seconds.
_FIRST_WAIT = 0.5
_LONGEST_BACKOFF = 8.0
_LONGEST_WAIT = 120.0  # Rather than wait longer than this for a server, the turn fails, and can be resumed.
_LEAST_SHARE = 0.75  # Each backoff is cut by up to a quarter, so that sessions do not all come back at once.


def wait_before_retry(error: ProviderError, attempt: int, max_retries: int, advice: str | None = None) -> float | None:
    """The seconds to wait after `attempt`, which counts from 1, or `None` to give up.

    `advice` is the server's `x-should-retry` header, which overrides the kind of the error.
    """
    if attempt > max_retries or not (advice == "true" if advice else error.transient):
        return None
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= _LONGEST_WAIT else None
    backoff: float = min(_FIRST_WAIT * 2 ** min(attempt - 1, 32), _LONGEST_BACKOFF)
    return backoff * random.uniform(_LEAST_SHARE, 1)
