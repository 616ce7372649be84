"""All that the built-in providers share. Each adds only its wire format."""

from __future__ import annotations

import functools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

from ..runtime.content import Usage
from ..runtime.errors import ProviderError
from ..runtime.events import AssistantMessage, Finish, Message
from ..runtime.provider import Emit, Limits, Request
from ..runtime.updates import TextReset
from .body import Body, Json
from .discovery import listed_model, stated
from .reader import Reader
from .vendors import VENDORS, known_window, vendor_at

if TYPE_CHECKING:
    import httpx

    from .endpoint import Endpoint

_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[ -~]*", re.ASCII)
_RESERVED = frozenset({"messages", "input", "system", "instructions", "stream"})


class HTTPProvider(ABC):
    """`model` on the server at `base_url`. docs/providers.md describes each option."""

    _home: ClassVar[str]  # The vendor whose API this is.
    _path: ClassVar[str]
    _array: ClassVar[str]  # The field that holds the history.
    _reader: ClassVar[type[Reader]]

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        context_window: int | None = None,
        max_output_tokens: int | None = None,
        reasoning_effort: str | None = None,
        extra_headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        max_retries: int = 3,
        idle_timeout: float = 300.0,
        max_connections: int | None = None,
        http_client: httpx.AsyncClient | None = None,
        vendor: str | None = None,
    ) -> None:
        if not model:
            raise ValueError("The model's name is empty.")
        sizes = {"context_window": context_window, "max_output_tokens": max_output_tokens}
        for option, size in {**sizes, "max_connections": max_connections}.items():
            if size is not None and (not isinstance(size, int) or size < 1):
                raise ValueError(f"{option} must be a positive whole number, not {size!r}.")
        self._extra_body = dict(extra_body or {})
        if reserved := sorted(_RESERVED & self._extra_body.keys()):
            raise ValueError(f"extra_body cannot set {reserved[0]!r}, which comes from the session.")
        self._extra_tools = list(self._extra_body.pop("tools", ()))
        self._base_url = base_url or VENDORS[vendor if vendor in VENDORS else self._home].base_url
        host = vendor_at(self._base_url)
        self.model = model
        self.vendor = vendor or host or f"{self._home}-compatible"
        self.name = f"{model} at {_public_part(self._base_url)}/{self._path}"
        variable = VENDORS[host].key_variable if host else ""
        key = (os.environ.get(variable, "") if api_key is None else api_key).strip()
        extra = {name.lower(): value.strip() for name, value in (extra_headers or {}).items()}
        self._headers = {"user-agent": "foldline", **self._base_headers(key), **extra}
        for name, value in self._headers.items():
            if not _HEADER.fullmatch(f"{name}:{value}"):
                raise ValueError(f"The header {name!r} holds a character that HTTP does not allow. Check the key.")
        self._missing_variable = "" if key or extra or http_client else variable
        self._window, self._cap, self._effort = context_window, max_output_tokens, reasoning_effort
        self._limits: Limits | None = None
        self._http: Json = {"max_retries": max_retries, "idle_timeout": idle_timeout}
        self._http.update(max_connections=max_connections, http_client=http_client)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @abstractmethod
    def _fixed(self, request: Request) -> Json:
        """The fields that hold the instructions and tools."""

    @abstractmethod
    def _opening(self, request: Request) -> Iterable[Any]:
        """What stands in the history before the first message."""

    @abstractmethod
    def _items(self, messages: Sequence[Message], start: int) -> Iterable[Any]:
        """The wire form of `messages[start:]`. It may depend on earlier messages, but not on later ones."""

    @abstractmethod
    def _settings(self, cap: int | None) -> Json:
        """The other fields. One that is None is left out."""

    def _base_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def _request_headers(self, request: Request) -> dict[str, str]:
        return {}

    @functools.cached_property
    def _endpoint(self) -> Endpoint:
        from .endpoint import Endpoint

        if self._missing_variable:
            raise ProviderError(f"{self.name} needs a key. Set {self._missing_variable}, or pass api_key=.", "auth")
        return Endpoint(self._base_url, self._headers, label=self.name, **self._http)

    async def limits(self) -> Limits:
        if self._limits is None:
            self._limits = await self._discover()
        return self._limits

    async def _discover(self) -> Limits:
        ask = not self._window and vendor_at(self._base_url) != "openai"  # OpenAI's list states no windows.
        entry = await listed_model(self._endpoint, self.vendor, self.model) if ask else {}
        return Limits(self._choose_window(entry), self._cap)

    def _choose_window(self, entry: Json) -> int:
        local = (
            self.vendor in VENDORS and not VENDORS[self.vendor].key_variable
        )  # It may serve less than the model can.
        if window := self._window or stated(entry) or (None if local else known_window(self.model)):
            return window
        raise ProviderError(
            f"The context window of {self.name} is unknown, and the server does not state it. "
            "Pass context_window= (on the command line, --window) with the number of tokens that the server allows."
        )

    async def generate(self, request: Request, emit: Emit) -> AssistantMessage:
        cap = request.max_output_tokens or self._cap
        body = self._body(request).close(self._fields(self._settings(cap)) | {"stream": True})
        reader = await self._stream(body, emit, self._request_headers(request))
        finish = self._finish(reader.finish or "stop", reader.usage, cap)
        return AssistantMessage(tuple(reader.parts()), reader.usage, finish)

    async def aclose(self) -> None:
        if "_endpoint" in vars(self):
            await self._endpoint.aclose()

    async def _stream(self, body: list[bytes], emit: Emit, headers: Mapping[str, str]) -> Reader:
        last: Reader | None = None

        def start() -> Reader:
            nonlocal last
            if last and last.spoke:
                emit(TextReset())
            last = self._reader(self.name, emit)
            return last

        return await self._endpoint.stream(self._path, body, start, headers)

    def _body(self, request: Request) -> Body:
        body: Body | None = request.memo.get(self.name)
        if body is None or body.owner is not self or body.messages > len(request.messages):
            body = Body(self, {key: value for key, value in self._fixed(request).items() if value}, self._array)
            body.extend(self._opening(request))
            request.memo[self.name] = body
        body.extend(self._items(request.messages, body.messages))
        body.messages = len(request.messages)
        return body

    def _fields(self, settings: Json) -> Json:
        fields = {"model": self.model, **settings}
        for key, value in self._extra_body.items():
            ours = fields.get(key)
            fields[key] = ours | value if isinstance(ours, dict) and isinstance(value, dict) else value
        return {key: value for key, value in fields.items() if value is not None}

    def _finish(self, finish: Finish, usage: Usage, cap: int | None) -> Finish:
        """Most servers report a full window as if the output cap had been reached."""
        if finish == "length" and (self._fills_window(usage) or 0 < usage.output_tokens < (cap or 0)):
            return "window"
        return finish

    def _fills_window(self, usage: Usage) -> bool:
        return usage.total_tokens == (self._limits.context_window if self._limits else self._window)


def _public_part(base_url: str) -> str:
    """The URL without its scheme, and without the credentials or query, either of which can hold a key."""
    try:
        url = urlsplit(base_url)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and base_url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("base_url must be an http:// or https:// URL, such as http://127.0.0.1:8080/v1.")
    return url.netloc.rpartition("@")[2] + url.path.rstrip("/")
