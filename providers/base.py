"""All that providers over HTTP share. Each adds only its wire format."""

from __future__ import annotations

import functools
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import structs

from foldline.runtime.errors import ProviderError
from foldline.runtime.log.content import Usage
from foldline.runtime.log.events import AssistantMessage, Finish, Message
from foldline.runtime.provider import Emit, Limits, Request

from .http.body import Body, Json
from .http.credentials import Credentials, KeySource, check_headers
from .http.discovery import Served, ask_server
from .http.media import sendable
from .http.reader import StreamReader
from .profiles import learn, profile_for
from .schemas import strict
from .settings import accepted, nearest_effort
from .vendors import VENDORS, find_address

if TYPE_CHECKING:
    import httpx
    import msgspec

    from .http.endpoint import Endpoint

NO_TEXT = "(empty)"  # Stands in where a server refuses an empty message.

_RESERVED = frozenset({"messages", "input", "system", "instructions", "stream"})
_CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_LONGEST_CACHE_KEY = 64  # OpenAI's limit.
_logger = logging.getLogger("foldline")


class HTTPProvider(ABC):
    """A model behind an API that takes JSON and streams server-sent events.

    The built-in providers are subclasses, and all take these arguments. For a wire format of your own, set `path` and
    `reader`, and write `fixed_fields`, `history_items` and `request_fields`. You get pooled connections, retries,
    timeouts, classified errors without keys in them, and a history that is encoded only once.

    Args:
        model: The model's name at this server.
        base_url: The server's address. By default it is the vendor's, or what `OPENAI_BASE_URL` or
            `ANTHROPIC_BASE_URL` says for those two.
        api_key: The key, or a function, sync or async, that gives the current one before each request. By default it
            comes from the vendor's environment variable, but only for that vendor's own address.
        context_window: The tokens that input and output share. By default the server is asked, and then a table.
        max_output_tokens: The cap on each reply.
        reasoning_effort: As in `ModelSettings`, which overrides it. Unlike those, it applies to summaries too.
        extra_headers: Added to each request, in place of any of ours by the same name.
        extra_body: Fields added to each request. `None` removes one of ours, and `tools` are added to the agent's.
        max_retries: How often to try again after a rate limit, an overload or a lost connection.
        idle_timeout: The seconds for which the server may send nothing of its reply. Keep-alives do not count.
        max_connections: The most requests in flight at once. By default, half of the limit on open files.
        http_client: A client of your own, for its certificates, proxy or authentication. You close it.
        vendor: Whose rules and prices apply. By default `base_url` tells.

    Attributes:
        path: Where requests are posted, under the base URL.
        reader: Reads a reply's events.
        history_field: The field of a request that holds the history.
        setting_fields: The API's name for each of the `ModelSettings` that it has.

    Raises:
        ValueError: An argument is not valid. Nothing is sent until the first call.
    """

    path: ClassVar[str]
    reader: ClassVar[type[StreamReader]]
    history_field: ClassVar[str] = "messages"
    setting_fields: ClassVar[Mapping[str, str]] = {"temperature": "temperature", "top_p": "top_p"}

    _home: ClassVar[str] = ""  # The vendor whose API this is.
    _own_headers: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | KeySource | None = None,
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
        check_patience(max_retries, idle_timeout)
        self._window, self._cap = context_window, max_output_tokens
        self._default_settings: Json = {"reasoning_effort": reasoning_effort} if reasoning_effort else {}
        self._take_extra_body(dict(extra_body or {}))
        check_sizes(context_window=context_window, max_output_tokens=self._cap, max_connections=max_connections)

        url, self._owner, key_variables = find_address(base_url, vendor if vendor in VENDORS else self._home)
        url = url._replace(path=self._api_root(url.path.rstrip("/")))
        self._base_url = url.geturl()
        self.model = model
        self.vendor = vendor or self._owner or f"{self._home or 'custom'}-compatible"
        # The URL's credentials and query are left out, since either can hold a key.
        self.name = f"{model} at {url.netloc.rpartition('@')[2]}{url.path}/{self.path}"

        if api_key is None:
            api_key = next(filter(None, (os.environ.get(name, "").strip() for name in key_variables)), "")
        self._credentials = Credentials(api_key if callable(api_key) else api_key.strip(), self.auth_headers)
        self._extra_headers = {name.lower(): value.strip() for name, value in (extra_headers or {}).items()}
        check_headers(self._extra_headers)
        needs_key = self._owner and VENDORS[self._owner].key_variables
        self._missing_variable = key_variables[0] if needs_key and not (api_key or extra_headers or http_client) else ""

        self._profile = profile_for(self.vendor, model)
        self._limits: Limits | None = None
        self._reported_left_out: set[str] = set()
        self._http: Json = {"max_retries": max_retries, "idle_timeout": idle_timeout}
        self._http.update(max_connections=max_connections, http_client=http_client)

    def _take_extra_body(self, fields: Json) -> None:
        """Take out the fields that cannot simply be added to each request."""
        if reserved := sorted(_RESERVED & fields.keys()):
            raise ValueError(f"extra_body cannot set {reserved[0]!r}, which comes from the session.")
        for name in filter(fields.get, _CAP_FIELDS):  # The budget has to know the cap, and may lower it.
            self._cap = fields.pop(name)
        for name in ("temperature", "top_p"):  # Many models refuse these.
            if fields.get(name) is not None and name in self.setting_fields:
                self._default_settings[name] = fields.pop(name)
        self._extra_tools = list(fields.pop("tools", None) or ())
        self._extra_body = fields

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    # What a wire format supplies. In each of the fields that it gives, a value of `None` is left out.

    @abstractmethod
    def fixed_fields(self, request: Request) -> Json:
        """The fields that hold the instructions and tools. They are encoded once, and an empty one is left out."""

    def opening_items(self, request: Request) -> Iterable[Any]:
        """What stands in the history before the first message, such as a system message."""
        return ()

    @abstractmethod
    def history_items(self, previous: Message | None, messages: Sequence[Message]) -> Iterable[Any]:
        """The wire form of `messages`, which are new since the last request and follow `previous`.

        The results of one reply's calls always come together.
        """

    @abstractmethod
    def request_fields(self, request: Request) -> Json:
        """The fields that may change with each request, such as the output cap.

        `model`, `stream`, `extra_body` and the settings in `setting_fields` are added for you.
        """

    def auth_headers(self, key: str) -> dict[str, str]:
        """The headers that carry `key`, with names in lower case."""
        return {"authorization": f"Bearer {key}"}

    # The `Provider` protocol

    async def limits(self) -> Limits:
        """The model's window, output cap and price step. The server is asked at most once.

        Raises:
            ProviderError: The window is unknown, or the server is down or refuses the key.
        """
        if self._limits is None:
            served = Served(self._window) if self._window else await self._discover()
            if served.advice and not self._window:  # Another session may have found the same meanwhile.
                _logger.warning("%s", served.advice)
            self._window = served.window
            cap = self._cap or self._default_cap(served)
            self._limits = Limits(served.window, cap, price_step=self._profile.price_step)
        return self._limits

    async def generate(self, request: Request, emit: Emit) -> AssistantMessage:
        """Send `request`, pass deltas to `emit` as they come, and return the whole reply.

        If a refusal reveals a rule of the server's, the request is sent again under that rule, as all later ones are.
        Cancelling it closes the connection, which tells the server to stop.

        Raises:
            ProviderError: The request was refused, or still failed after the retries.
        """
        if self._cap and not request.max_output_tokens:
            request = structs.replace(request, max_output_tokens=self._cap)
        while True:
            profile, sent = self._profile, list(self._settings(request))
            try:
                reader = await self._stream(request, self._fields(request), emit)
            except ProviderError as error:
                if error.transient or error.too_large:
                    raise
                refusal = str(error).removeprefix(self.name)
                self._profile = learn(self._profile, refusal, sent, request.output_schema)
                # Another session may have learned the rule meanwhile, so what counts is whether this request kept it.
                if learn(profile, refusal, sent, request.output_schema) == profile:
                    raise
            else:
                usage, finish = self._usage(reader), self._finish(reader, request.max_output_tokens)
                extra = {"error": reader.complaint} if reader.complaint else None
                return AssistantMessage(tuple(reader.parts()), usage, finish, extra=extra)

    async def aclose(self) -> None:
        """Close the idle connections. The provider still works afterwards."""
        if "_endpoint" in vars(self):
            await self._endpoint.aclose()

    # The server

    @functools.cached_property
    def _endpoint(self) -> Endpoint:
        from .http.endpoint import Endpoint  # httpx is slow to import.

        if self._missing_variable:
            raise ProviderError(f"{self.name} needs a key. Set {self._missing_variable}, or pass api_key=.", "auth")
        headers = {"user-agent": "foldline", **self._own_headers, **self._extra_headers}
        return Endpoint(self._base_url, headers, self._credentials, label=self.name, **self._http)

    def _api_root(self, path: str) -> str:
        """The path under which the API is, given that of the base URL."""
        return path

    async def _discover(self) -> Served:
        known, served = self._profile.window, None
        try:
            if self._profile.states_window:
                served = await ask_server(self._endpoint, self.vendor, self.model)
        except ProviderError:
            if not known:
                raise
        if served:
            return served
        if known:
            return Served(known)
        raise unknown_window(self.name)

    def _default_cap(self, served: Served) -> int | None:
        return None

    # Writing a request

    async def _stream(self, request: Request, fields: Json, emit: Emit) -> StreamReader:
        body, headers = self._body(request), self._request_headers(request, fields)
        blocks = body.close({**body.carried, **fields, "stream": True})
        start = functools.partial(self.reader, self.name, bool(request.tools))
        return await self._endpoint.stream(self.path, blocks, headers, start, emit)

    def _request_headers(self, request: Request, fields: Json) -> dict[str, str]:
        return {}

    def _body(self, request: Request) -> Body:
        """The instructions, tools and history, of which only the messages that the memo lacks are encoded now."""
        messages, dialect = request.messages, (self, self._profile)
        body: Body | None = request.memo.get(self.name)
        if body is None or body.dialect != dialect or body.messages > len(messages):
            fixed = {key: value for key, value in self.fixed_fields(request).items() if value}
            body = Body(dialect, fixed, self.history_field)
            body.extend(self.opening_items(request))
            request.memo[self.name] = body
        new = list(map(sendable, messages[body.messages :]))
        body.extend(self.history_items(messages[body.messages - 1] if body.messages else None, new))
        body.carried |= self._carried_fields(new)
        body.messages = len(messages)
        return body

    def _carried_fields(self, messages: Sequence[Message]) -> Json:
        """Fields that these messages add to every later request."""
        return {}

    def _fields(self, request: Request) -> Json:
        """All the fields that follow the history."""
        settings = {self.setting_fields[name]: value for name, value in self._settings(request).items()}
        fields = {"model": self.model, **settings, **self.request_fields(request)}
        for key, value in self._extra_body.items():
            ours = fields.get(key)
            fields[key] = ours | value if isinstance(ours, dict) and isinstance(value, dict) else value
        return {key: value for key, value in fields.items() if value is not None}

    def _settings(self, request: Request) -> Json:
        """The settings to send, by their names in `ModelSettings`. The cap is the request's own."""
        wanted = self._default_settings | (request.settings.chosen() if request.settings else {})
        wanted = {
            name: value for name, value in wanted.items() if name != "max_output_tokens" and value not in ([], ())
        }
        if not wanted:
            return wanted
        if effort := wanted.get("reasoning_effort"):
            wanted["reasoning_effort"] = nearest_effort(effort, self._profile)
        reasoning = self._is_reasoning(wanted.get("reasoning_effort"))
        kept = accepted(wanted, self._profile, self.setting_fields, reasoning=reasoning)
        for name in sorted(wanted.keys() - kept.keys() - self._reported_left_out):
            self._reported_left_out.add(name)
            _logger.warning("%s does not take %s, so it is left out.", self.name, name)
        return kept

    def _is_reasoning(self, effort: str | None) -> bool:
        match self._extra_body:
            case {"reasoning_effort": str(forced)} | {"reasoning": {"effort": str(forced)}}:
                effort = forced
        return effort != "none" if effort else self._profile.reasons_by_default

    def _native_schema(self, request: Request) -> msgspec.Raw | None:
        """The schema to which the server should hold the answer, if it can."""
        support, has_tools = self._profile.native_output, request.tools or self._extra_tools
        if request.output_schema and (support == "always" or (support == "without_tools" and not has_tools)):
            return strict(request.output_schema, for_output=True)
        return None

    def _cache_key(self, request: Request) -> str | None:
        return request.cache_key[:_LONGEST_CACHE_KEY] or None if self._profile.cache_key else None

    def _breakpoint(self) -> Json | None:
        """The `cache_control` that ends a prefix which Claude should cache, unless the user has turned it off."""
        chosen = self._extra_body.get("cache_control", {})
        return None if chosen is None else {"type": "ephemeral", **chosen}

    def _moving_breakpoint(self, request: Request) -> Json | None:
        """The top-level breakpoint, which follows the end of the history."""
        # A summary of a transcript is only that and the instruction. No request extends it, so a write would be wasted.
        read_once = request.purpose == "summary" and len(request.messages) <= 2
        return self._breakpoint() if self._profile.automatic_breakpoint and not read_once else None

    # Reading a reply

    def _usage(self, reader: StreamReader) -> Usage:
        usage = reader.usage
        # Routers report cache writes as one figure, whatever their lifetime.
        if (
            usage.cache_write_tokens
            and not usage.cache_write_1h_tokens
            and (self._breakpoint() or {}).get("ttl") == "1h"
        ):
            return structs.replace(usage, cache_write_1h_tokens=usage.cache_write_tokens)
        return usage

    def _finish(self, reader: StreamReader, cap: int | None) -> Finish:
        """Most servers report a full window as if the output cap had been reached."""
        stopped_short = 0 < reader.usage.output_tokens < (cap or 0)
        if reader.finish == "length" and (stopped_short or reader.usage.total_tokens == self._window):
            return "window"
        return reader.finish or "stop"


def check_patience(max_retries: int, idle_timeout: float) -> None:
    if max_retries < 0 or not idle_timeout > 0:  # Written so that NaN is refused too.
        raise ValueError("max_retries must be 0 or more, and idle_timeout must be above 0.")


def check_sizes(**sizes: int | None) -> None:
    for option, size in sizes.items():
        if size is not None and (not isinstance(size, int) or size < 1):
            raise ValueError(f"{option} must be a positive whole number, not {size!r}.")


def unknown_window(name: str) -> ProviderError:
    return ProviderError(
        f"The context window of {name} is unknown, and the server does not state it. "
        "Pass context_window= (on the command line, --window) with the number of tokens that the server allows."
    )
