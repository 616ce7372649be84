"""Tools, made from plain typed functions."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, Generic, Self, TypedDict, Unpack, overload

import anyio
import msgspec
from typing_extensions import ParamSpec, TypeVar

from foldline.kernel.user_code import call_in_thread, call_user_code, contained
from foldline.runtime.log.content import Content, ToolSpec

from .annotations import layers
from .context import CallContext
from .results import as_result, collect, collect_async
from .schema import to_json
from .signature import Signature

__all__ = ["MAX_NAME_LENGTH", "Approval", "Tool", "ToolError", "as_result", "as_tool", "tool"]

P = ParamSpec("P", default=...)
R = TypeVar("R", covariant=True, default=Any)
Rest = ParamSpec("Rest", default=...)

Approval = bool | Callable[[Mapping[str, Any]], bool | Awaitable[bool]]

MAX_NAME_LENGTH = 64
"""The longest name that every provider accepts."""


class ToolError(Exception):
    """Raise this in a tool to give the model this text as an error, without the name of an exception in front."""


@dataclass(frozen=True)
class Tool(Generic[P, R]):
    """A function together with what the model is shown of it. Make one with `tool`, which explains the options.

    It can be called like the function, and has the function's name, docstring and signature.

    Attributes:
        spec: The name, the description and the JSON Schema that the model sees.
        function: What is run.
        parse: Turns the model's JSON into arguments by name, or raises `ValueError`.
        context_parameter: The name of the parameter that takes the context, if there is one.

    Raises:
        ValueError: The name or the timeout is invalid.
    """

    spec: ToolSpec
    function: Callable[P, R]
    parse: Callable[[str], dict[str, Any]]
    context_parameter: str | None = None
    needs_approval: Approval = False
    safe_to_repeat: bool = False
    timeout: float | None = None
    parallel: bool = False
    keep_latest: bool = False
    external: bool = False
    _signature: Signature | None = field(default=None, repr=False)
    __name__: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]+", self.spec.name) or len(self.spec.name) > MAX_NAME_LENGTH:
            raise ValueError(f"A tool's name is 1 to 64 letters, digits, _ or -, not {self.spec.name!r}. Pass name=.")
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"The timeout of {self.spec.name} must be above 0 seconds, not {self.timeout!r}.")
        # What `functools.update_wrapper` does, for a frozen class.
        names = ("__module__", "__name__", "__qualname__", "__doc__")
        copied = {name: getattr(self.function, name) for name in names if hasattr(self.function, name)}
        vars(self).update({"__name__": self.spec.name, "__wrapped__": self.function} | copied)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload
    def __get__(self, owner: None, kind: type | None = None) -> Self: ...
    @overload
    def __get__(self: Tool[Concatenate[Any, Rest], R], owner: object, kind: type | None = None) -> Tool[Rest, R]: ...
    def __get__(self, owner: object, kind: type | None = None) -> Tool[..., R]:
        """Bind a decorated method."""
        if owner is None or not self._lacks_its_object:
            return self
        return replace(self, function=self.function.__get__(owner, kind))

    @property
    def _lacks_its_object(self) -> bool:
        """Whether the function is a method that has not been bound yet."""
        return self._signature is not None and self._signature.is_unbound and not inspect.ismethod(self.function)

    async def asks_first(self, arguments: str, on_error: Callable[[Exception], None] = lambda error: None) -> bool:
        """Whether a call with these arguments must wait for approval. If the predicate fails, it must."""
        if not self.needs_approval:
            return False
        try:
            with contained():
                try:
                    parsed = self.parse(arguments)
                except ValueError:
                    return False  # The call cannot run, so there is nothing to approve.
                return not callable(self.needs_approval) or bool(await call_user_code(self.needs_approval, parsed))
        except Exception as error:
            on_error(error)
            return True

    def repaired(self, arguments: str) -> str:
        """The arguments as JSON, as they are after validation. It is empty if they say the same as `arguments` do."""
        with suppress(Exception), contained():
            validated = to_json(self.parse(arguments))
            with suppress(msgspec.MsgspecError):
                written = msgspec.json.decode(arguments.strip() or "{}", type=dict[str, Any])
                if written.items() <= msgspec.json.decode(validated).items():  # The rest are defaults.
                    return ""
            return validated
        return ""

    async def run(self, arguments: str, context: Callable[[], CallContext]) -> tuple[Content, ...]:
        """Validate a call's arguments, run the function, and turn what it returns into content.

        Cancellation reaches an async function as `call_user_code` describes. A sync one runs on in its thread.

        Args:
            arguments: The JSON text that the model wrote.
            context: Makes the context, if the function asks for one.

        Raises:
            ToolError: The arguments are invalid, the call timed out, or its result has no JSON form.
            Exception: Whatever the function raised.
        """
        name = self.spec.name
        with contained():  # A validator is the user's code too.
            try:
                given = self.parse(arguments)
            except ValueError as error:
                raise ToolError(f"The arguments are invalid, so {name} was not run: {error}") from None
        if self.context_parameter:
            given[self.context_parameter] = context()
        by_place, by_name = self._signature.arrange(given) if self._signature else ([], given)
        call = functools.partial(self.function, *by_place, **by_name)
        value = await (self._call(call) if self.timeout is None else self._call_within(self.timeout, call))
        try:
            with contained():
                return as_result(value)
        except Exception as error:
            raise ToolError(f"{name} ran, but its result cannot be shown: {error}.") from error

    async def _call_within(self, seconds: float, call: Callable[[], Any]) -> object:
        failure = None
        with anyio.move_on_after(seconds) as scope:
            try:
                return await self._call(call)
            except Exception as error:
                if not scope.cancel_called:
                    raise
                failure = error  # Its cleanup failed, but what the model needs to know is the timeout.
        raise ToolError(f"{self.spec.name} timed out after {seconds:g} s. It may have taken effect.") from failure

    async def _call(self, call: Callable[[], Any]) -> object:
        """A generator does its work only as it is read, so reading it is part of the call."""
        if self._is_async:
            value = await call_user_code(call)
        else:
            value = await call_in_thread(lambda: collect(made) if isinstance(made := call(), Iterator) else made)
            if inspect.isawaitable(value):  # An async function behind a sync decorator.
                value = await call_user_code(lambda: value)
        if isinstance(value, AsyncIterator):
            return await call_user_code(collect_async, value)
        return await call_in_thread(lambda: collect(value)) if isinstance(value, Iterator) else value

    @functools.cached_property
    def _is_async(self) -> bool:
        callables = self.function, type(self.function).__call__
        return any(inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) for each in callables)


class _Options(TypedDict, total=False):
    name: str | None
    description: str | None
    needs_approval: Approval
    safe_to_repeat: bool
    timeout: float | None
    parallel: bool
    keep_latest: bool
    external: bool


@overload
def tool(function: Callable[P, R], **options: Unpack[_Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, **options: Unpack[_Options]) -> Any:
    """Give a function options as a tool. It can still be called as before.

    Use it as `@tool`, as `@tool(timeout=30)` or as `tool(function, timeout=30)`. A function that wraps a tool, as a
    partial or through a decorator, keeps that tool's options unless others are given.

    Args:
        function: A sync or async function, a method, a partial or any other callable with a typed signature.

    Keyword Args:
        name (str): What the model calls it, in place of the function's name.
        description (str): What the model is told of it, in place of the docstring.
        needs_approval (bool | Callable): Whether a call waits for `approve`. A predicate, sync or async, is given the
            validated arguments as a mapping.
        safe_to_repeat (bool): Whether a resumed turn may run a call again if a crash left its outcome unknown. Such
            calls also run side by side.
        timeout (float): Seconds after which a call is cancelled, and gets an error result.
        parallel (bool): Whether it may run beside other such calls. Otherwise a reply's calls run in the order written.
        keep_latest (bool): Whether its newest call and result survive folds and prunes word for word.
        external (bool): Whether it is run elsewhere. The turn then waits for `submit_result`.

    Returns:
        The tool, or a decorator that makes it.

    Raises:
        TypeError: An option is unknown, or the signature cannot be shown to a model.
        ValueError: The name or the timeout is invalid.
    """
    if unknown := options.keys() - _Options.__optional_keys__:
        raise TypeError(f"tool() has no option {min(unknown)!r}. It has {', '.join(_Options.__annotations__)}.")
    if function is None:
        return functools.partial(tool, **options)
    if isinstance(function, classmethod):
        raise TypeError("Put @classmethod above @tool.")
    if not callable(function):
        raise TypeError(f"A tool is a function, an Agent or an MCPServer, not {type(function).__name__}.")
    chosen: dict[str, Any] = dict(options)
    if inner := next((layer for layer in layers(function) if isinstance(layer, Tool)), None):
        chosen = {key: getattr(inner, key, None) for key in _Options.__annotations__}
        chosen |= {"name": inner.spec.name, "description": inner.spec.description, **options}
    function = function.function if isinstance(function, Tool) else function
    function = function.__func__ if isinstance(function, staticmethod) else function
    signature = Signature(function, chosen.pop("name", None), chosen.pop("description", None))
    return Tool(signature.spec, function, signature.parse, signature.context_parameter, **chosen, _signature=signature)


def as_tool(item: Callable[..., Any]) -> Tool:
    """One of an agent's tools, ready to run.

    Raises:
        TypeError: It cannot be a tool.
    """
    made = item if isinstance(item, Tool) else tool(item)
    if made._lacks_its_object:
        raise TypeError(f"{made.spec.name} cannot be a tool without its object. Take the method from an instance.")
    return made
