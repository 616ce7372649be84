"""The key that a request carries, and keeping it out of errors."""

from __future__ import annotations

import inspect
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping

import anyio.to_thread

from foldline.runtime.errors import ProviderError
from foldline.runtime.secrets import MASK

KeySource = Callable[[], str | Awaitable[str]]

_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[ -~]*", re.ASCII)
_SECRET_NAME = re.compile("auth|key|token|secret|cookie")
_SHORTEST_SECRET = 8  # A shorter value is a placeholder such as "none", and may be a word of the error too.
_TOKENS_KEPT = 64  # An error may echo a token that has been replaced since its request was sent.


def check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not _HEADER.fullmatch(f"{name}:{value}"):
            raise ValueError(f"The header {name!r} holds a character that HTTP does not allow. Check the key.")


def without_keys(text: str, keys: Iterable[str]) -> str:
    """`text`, with each of these keys masked wherever a server has echoed it."""
    for key in keys:
        if len(key) >= _SHORTEST_SECRET:
            text = text.replace(key, MASK)
    return text


class Credentials:
    """`headers_for` gives the headers that carry a key."""

    def __init__(self, key: str | KeySource, headers_for: Callable[[str], dict[str, str]]) -> None:
        self._source = key if callable(key) else None
        self._headers_for = headers_for
        self._fixed = {} if callable(key) or not key else headers_for(key)
        self._secrets: list[str] = []
        self._tokens: deque[str] = deque([] if callable(key) else [key], _TOKENS_KEPT)
        check_headers(self._fixed)

    @property
    def renewable(self) -> bool:
        return self._source is not None

    async def headers(self) -> dict[str, str]:
        if self._source is None:
            return self._fixed
        try:
            # A plain function may block while it fetches a new token.
            is_async = inspect.iscoroutinefunction(self._source)
            given = self._source() if is_async else await anyio.to_thread.run_sync(self._source, abandon_on_cancel=True)
            token = await given if inspect.isawaitable(given) else given
        except Exception as error:  # Its text may quote a secret.
            raise ProviderError(f"The api_key function raised {type(error).__name__}.", "auth") from error
        if not isinstance(token, str) or not (token := token.strip()) or not _HEADER.fullmatch(f"key:{token}"):
            raise ProviderError("The api_key function must return the key, as one line of ASCII text.", "auth")
        if token not in self._tokens:
            self._tokens.append(token)
        return self._headers_for(token)

    def hide(self, named_values: Iterable[tuple[str, str]]) -> None:
        """Also redact those of these headers and query parameters whose names suggest a secret."""
        self._secrets += [value.rpartition(" ")[2] for name, value in named_values if _SECRET_NAME.search(name)]

    def redact(self, text: str) -> str:
        return without_keys(text, (*self._tokens, *self._secrets))
