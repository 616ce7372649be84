"""The routes that both protocols serve."""

from __future__ import annotations

import inspect
import logging
import traceback
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import anyio
import msgspec

from foldline.kernel import (
    Blocked,
    ContextBudgetExhausted,
    EventRefused,
    InvalidCall,
    NotFound,
    RuntimeKernel,
    SessionBusy,
    StoreError,
    TurnFailed,
)

from . import answers, ids, messages
from .access import Access, Action, Authorize, ChatRequest
from .asgi import Connection, Receive, Refusal, Scope, Send
from .commands import Answer, Command, Outcome, Rejoin, Say
from .reading import Session
from .transcript import Exchange, text_of

DEFAULT_MAX_BODY_BYTES = 16_000_000  # Clients send the whole conversation each time, with its images.

T = TypeVar("T")

_METHODS = {"messages": "GET", "stream": "GET", "stop": "POST", "steer": "POST", "resume": "POST"}

# The kernel's own messages name sessions, stores and servers, so a client is told these instead. The first fit counts.
_REFUSALS: list[tuple[type[Exception] | tuple[type[Exception], ...], int, str]] = [
    ((ContextBudgetExhausted, EventRefused), 413, "The message is too long."),
    (SessionBusy, 409, "The conversation is busy. Try again."),
    (NotFound, 404, "There is no such conversation."),
    (TurnFailed, 502, "The model could not be reached. Try again."),
    (StoreError, 503, "The conversation could not be read or stored. Try again."),
    (Exception, 500, "The server met an error."),
]

_logger = logging.getLogger("foldline.chat")


class _Steering(msgspec.Struct):
    text: str
    id: str | None = None


class ChatApp(ABC):
    """An ASGI application. It goes by the end of a request's path, so it can be mounted anywhere."""

    _stream_headers: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        kernel: RuntimeKernel[Any, Any],
        *,
        authorize: Authorize,
        show_errors: bool = False,
        max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
    ) -> None:
        if not isinstance(kernel, RuntimeKernel):
            raise TypeError(f"{type(self).__name__} takes a RuntimeKernel, not {type(kernel).__name__}.")
        if not callable(authorize):
            raise TypeError("authorize must be a function from a ChatRequest to an Access, or to None to refuse it.")
        self._kernel, self._authorize = kernel, authorize
        self._show_errors, self._max_body_bytes = show_errors, max_body_bytes
        # A command reads the log and then acts on what it found, so those for one session take turns.
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    # What a protocol provides

    @abstractmethod
    def _parse(self, body: dict[str, Any]) -> tuple[str, Command]:
        """The chat's id, and what is asked. Raises `Refusal` if the body is not valid."""

    @abstractmethod
    def _messages(self, exchanges: list[Exchange]) -> object:
        """The history, as JSON values."""

    @abstractmethod
    async def _rejoin(self, session: Session) -> Outcome | None:
        """What to stream to a client that comes back. `None` if there is nothing."""

    @abstractmethod
    def _events(self, request: ChatRequest, session: Session, outcome: Outcome) -> AsyncGenerator[bytes, None]:
        """The response, as server-sent events."""

    @abstractmethod
    def _error_event(self, message: str) -> bytes:
        """The end of a response that cannot go on."""

    # Serving

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one request. Cancelling this, or closing the connection, does not stop a turn that has begun.

        Raises:
            TypeError: `authorize` returned something that is neither an `Access` nor `None`.
            Exception: Whatever `authorize` raises is left for your framework to handle.
        """
        if scope["type"] != "http":
            return None
        connection = Connection(scope, receive, send)
        try:
            route, request, command = await self._read(connection)
            access = await self._admit(request)
        except Refusal as refusal:
            return await _refuse(connection, refusal)
        session = Session(self._kernel, access.session_id, self._show_errors)
        try:
            response = await self._act(route, request, command, session, access)
        except Exception as error:
            return await _refuse(connection, _refusal_for(error, session))
        if isinstance(response, Outcome):
            return await connection.stream(self._guarded_events(request, session, response), self._stream_headers)
        return await connection.respond(204 if response is None else 200, response)

    async def _read(self, connection: Connection) -> tuple[str, ChatRequest, Command]:
        *_, chat_id, route = "", "", *connection.segments
        route = route if chat_id and route in _METHODS else ""
        if connection.scope["method"] != _METHODS.get(route, "POST"):
            paths = ", ".join(f"{method} /{{id}}/{name}" for name, method in _METHODS.items())
            raise Refusal(405, f"The routes are POST /, {paths}.")
        body = {} if _METHODS.get(route) == "GET" else await connection.read_json(self._max_body_bytes)
        chat_id, command = (chat_id, Rejoin()) if route else self._parse(body)
        text = text_of(command.parts) if isinstance(command, Say) else ""
        if route == "steer" and not (text := convert(body, _Steering).text).strip():
            raise Refusal(422, "The message is empty.")
        action = _action(route, command)
        request = ChatRequest(ids.checked(chat_id, "chat id"), action, text, connection.headers, body, connection.scope)
        return route, request, command

    async def _admit(self, request: ChatRequest) -> Access:
        given = self._authorize(request)
        access = await given if inspect.isawaitable(given) else given
        if access is None:
            raise Refusal(403, "You may not do that in this conversation.")
        if not isinstance(access, Access):  # Above all, `True` and `False` are not taken for answers.
            raise TypeError(f"authorize must return an Access or None, not {type(access).__name__}.")
        return access

    async def _act(
        self, route: str, request: ChatRequest, command: Command, session: Session, access: Access
    ) -> object:
        """Gives an `Outcome` to stream, a JSON value, or `None` for no content."""
        if route == "messages":
            return self._messages(await session.history())
        if route == "stop":
            return {"stopped": await self._kernel.stop(session.id)}
        if route == "steer":
            steer_id = convert(request.body, _Steering).id
            await self._kernel.steer(
                session.id, request.text, steer_id=steer_id and ids.checked(steer_id, "message id")
            )
            return None
        if route != "resume" and isinstance(command, Rejoin):
            return await self._rejoin(session)
        async with self._locks.setdefault(session.id, anyio.Lock(fast_acquire=True)):
            if isinstance(command, Say):
                return await messages.say(session, access, command)
            if isinstance(command, Answer):
                return await answers.answer(session, access, command)
            await answers.resume(session, access)
            return None

    async def _guarded_events(
        self, request: ChatRequest, session: Session, outcome: Outcome
    ) -> AsyncGenerator[bytes, None]:
        """The status has been sent by now, so an error becomes an event."""
        try:
            async with aclosing(self._events(request, session, outcome)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except Exception as error:
            yield self._error_event(str(_refusal_for(error, session)))


def convert(value: object, kind: type[T]) -> T:
    """Part of a body as a struct. Keys that the struct does not have are ignored."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise Refusal(422, f"The body is not valid: {error!s:.300}") from None


def _action(route: str, command: Command) -> Action:
    if isinstance(command, Answer):
        return "approve" if command.verdicts else "submit_result"
    by_route: dict[str, Action] = {"stop": "stop", "steer": "steer", "resume": "resume"}
    return "send" if isinstance(command, Say) else by_route.get(route, "read")


def _refusal_for(error: Exception, session: Session) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, Blocked):
        return Refusal(403, error.reason)
    status, message = next((status, message) for kind, status, message in _REFUSALS if isinstance(error, kind))
    if status >= 500:
        # An exception's text may hold a key. That of an `InvalidCall` is the kernel's, and says what to mend.
        detail = str(error) if isinstance(error, InvalidCall) else ""
        where = "".join(traceback.format_tb(error.__traceback__))
        _logger.error("A request for session %r failed: %s %s\n%s", session.id, type(error).__name__, detail, where)
    return Refusal(status, message)


async def _refuse(connection: Connection, refusal: Refusal) -> None:
    await connection.respond(refusal.status, {"error": str(refusal)})
