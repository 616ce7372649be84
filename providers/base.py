"""All that the built-in providers share. Each adds only its wire format."""

from __future__ import annotations

import functools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple
from urllib.parse import SplitResult, urlsplit

from foldline.runtime.errors import ProviderError
from foldline.runtime.log.events import AssistantMessage, Finish, Message
from foldline.runtime.provider import Emit, Limits, Request

from .http.body import Body, Json
from .http.discovery import Served, ask_server
from .http.media import REFUSED_THROUGH, sendable, set_media_aside
from .http.reader import Reader
from .vendors import VENDORS, known_window, vendor_at

if TYPE_CHECKING:
    import httpx

    from .http.endpoint import Endpoint

NO_TEXT = "(empty)"  # Stands in where a server refuses an empty message.

_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[ -~]*", re.ASCII)
_RESERVED = frozenset({"messages", "input", "system", "instructions", "stream"})
_CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class Quirk(NamedTuple):
    """A rule that only some servers have: the refusal that reveals it, and a vendor that is known to have it."""

    refusal: str
    vendor: str = ""


class HTTPProvider(ABC):
    """`model` on the server at `base_url`. docs/providers.md describes each option."""

    _home: ClassVar[str]  # The vendor whose API this is.
    _path: ClassVar[str]
    _array: ClassVar[str]  # The field that holds the history.
    _reader: ClassVar[type[Reader]]
    _known_quirks: ClassVar[Mapping[str, Quirk]] = {}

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
        self._extra_body = dict(extra_body or {})
        for field in filter(self._extra_body.get, _CAP_FIELDS):  # The budget has to know the cap, and may lower it.
            max_output_tokens = self._extra_body.pop(field)
        if max_retries < 0 or not idle_timeout > 0:
            raise ValueError("max_retries must be 0 or more, and idle_timeout must be above 0.")
        for option, size in (
            ("context_window", context_window),
            ("max_output_tokens", max_output_tokens),
            ("max_connections", max_connections),
        ):
            if size is not None and (not isinstance(size, int) or size < 1):
                raise ValueError(f"{option} must be a positive whole number, not {size!r}.")
        if reserved := sorted(_RESERVED & self._extra_body.keys()):
            raise ValueError(f"extra_body cannot set {reserved[0]!r}, which comes from the session.")
        self._extra_tools = list(self._extra_body.pop("tools", ()))
        url = _parsed(base_url or VENDORS[vendor if vendor in VENDORS else self._home].base_url)
        url = url._replace(path=self._root(url.path.rstrip("/")))
        self._base_url = url.geturl()
        host = vendor_at(self._base_url)
        self.model = model
        self.vendor = vendor or host or f"{self._home}-compatible"
        # The URL's credentials and query are left out, since either can hold a key.
        self.name = f"{model} at {url.netloc.rpartition('@')[2]}{url.path}/{self._path}"
        variable = VENDORS[host].key_variable if host else ""
        key = (os.environ.get(variable, "") if api_key is None else api_key).strip()
        extra = {name.lower(): value.strip() for name, value in (extra_headers or {}).items()}
        self._headers = {"user-agent": "foldline", **self._base_headers(key), **extra}
        for name, value in self._headers.items():
            if not _HEADER.fullmatch(f"{name}:{value}"):
                raise ValueError(f"The header {name!r} holds a character that HTTP does not allow. Check the key.")
        self._missing_variable = "" if key or extra or http_client else variable
        self._window, self._cap, self._effort = context_window, max_output_tokens, reasoning_effort
        self._quirks = frozenset(name for name, quirk in self._known_quirks.items() if quirk.vendor == self.vendor)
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
    def _items(self, previous: Message | None, messages: Sequence[Message]) -> Iterable[Any]:
        """The wire form of `messages`, which follow `previous`. They never part the results of one reply."""

    @abstractmethod
    def _settings(self, cap: int | None) -> Json:
        """The other fields. One that is None is left out."""

    def _root(self, path: str) -> str:
        """The path under which the API is, given that of the base URL."""
        return path

    def _base_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def _request_headers(self, request: Request, fields: Json) -> dict[str, str]:
        return {}

    @functools.cached_property
    def _endpoint(self) -> Endpoint:
        from .http.endpoint import Endpoint

        if self._missing_variable:
            raise ProviderError(f"{self.name} needs a key. Set {self._missing_variable}, or pass api_key=.", "auth")
        return Endpoint(self._base_url, self._headers, label=self.name, **self._http)

    def _default_cap(self, served: Served) -> int | None:
        return None

    async def limits(self) -> Limits:
        if self._limits is None:
            served = Served(self._window) if self._window else await self._discover()
            self._window = served.window
            self._limits = Limits(served.window, self._cap or self._default_cap(served))
        return self._limits

    async def _discover(self) -> Served:
        local = self.vendor in VENDORS and not VENDORS[self.vendor].key_variable
        known = None if local else known_window(self.model)  # A local server may serve less than the model can.
        try:
            served = await ask_server(self._endpoint, self.vendor, self.model)
        except ProviderError:
            if not known:
                raise
            served = None
        if served:
            return served
        if known:
            return Served(known)
        raise ProviderError(
            f"The context window of {self.name} is unknown, and the server does not state it. "
            "Pass context_window= (on the command line, --window) with the number of tokens that the server allows."
        )

    async def generate(self, request: Request, emit: Emit) -> AssistantMessage:
        cap = request.max_output_tokens or self._cap
        while True:
            quirks = self._quirks
            try:
                reader = await self._stream(request, self._fields(self._settings(cap)), emit)
                return AssistantMessage(tuple(reader.parts()), reader.usage, self._finish(reader, cap))
            except ProviderError as error:
                refusal = str(error).removeprefix(self.name)
                revealed = {name for name, quirk in self._known_quirks.items() if re.search(quirk.refusal, refusal)}
                self._quirks |= revealed
                if revealed <= quirks and not (error.kind == "bad_request" and set_media_aside(request, refusal)):
                    raise

    async def aclose(self) -> None:
        if "_endpoint" in vars(self):
            await self._endpoint.aclose()

    async def _stream(self, request: Request, fields: Json, emit: Emit) -> Reader:
        body, headers = self._body(request).close({**fields, "stream": True}), self._request_headers(request, fields)
        return await self._endpoint.stream(self._path, body, headers, lambda: self._reader(self.name), emit)

    def _body(self, request: Request) -> Body:
        messages, refused = request.messages, request.memo.get(REFUSED_THROUGH, 0)
        dialect = (self, self._quirks, refused)
        body: Body | None = request.memo.get(self.name)
        if body is None or body.dialect != dialect or body.messages > len(messages):
            body = Body(dialect, {key: value for key, value in self._fixed(request).items() if value}, self._array)
            body.extend(self._opening(request))
            request.memo[self.name] = body
        new = [sendable(messages[at], refused=at < refused) for at in range(body.messages, len(messages))]
        body.extend(self._items(messages[body.messages - 1] if body.messages else None, new))
        body.messages = len(messages)
        return body

    def _fields(self, settings: Json) -> Json:
        fields = {"model": self.model, **settings}
        for key, value in self._extra_body.items():
            ours = fields.get(key)
            fields[key] = ours | value if isinstance(ours, dict) and isinstance(value, dict) else value
        return {key: value for key, value in fields.items() if value is not None}

    def _finish(self, reader: Reader, cap: int | None) -> Finish:
        """Most servers report a full window as if the output cap had been reached."""
        stopped_short = 0 < reader.usage.output_tokens < (cap or 0)
        if reader.finish == "length" and (stopped_short or reader.usage.total_tokens == self._window):
            return "window"
        return reader.finish or "stop"


def _parsed(base_url: str) -> SplitResult:
    try:
        url = urlsplit(base_url)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and base_url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("base_url must be an http:// or https:// URL, such as http://127.0.0.1:8080/v1.")
    return url
