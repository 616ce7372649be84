"""Tools, made from plain typed functions."""

from __future__ import annotations

import functools
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, overload

import anyio
import msgspec

from foldline.runtime.compaction.summarizer import awaited
from foldline.runtime.log.content import Content, Media, Text, ToolSpec, as_content, clean

from .context import CallContext
from .schema import Codec, to_json

Approval = bool | Callable[[Mapping[str, Any]], bool]


class ToolError(Exception):
    """Raise this in a tool to give the model exactly this text as an error."""


@dataclass(frozen=True)
class Tool:
    """`parse` turns the model's JSON into keyword arguments for `function`, or raises `ValueError`."""

    spec: ToolSpec
    function: Callable[..., Any]
    parse: Callable[[str], dict[str, Any]]
    context_parameter: str | None = None
    needs_approval: Approval = False
    safe_to_repeat: bool = False
    timeout: float | None = None
    parallel: bool = False
    keep_latest: bool = False
    external: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.spec.name):
            raise ValueError(f"A tool's name is 1 to 64 letters, digits, _ or -, not {self.spec.name!r}. Pass name=.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, owner: object, kind: type | None = None) -> Tool:
        """Bind a decorated method."""
        return self if owner is None else replace(self, function=self.function.__get__(owner, kind))

    @functools.cached_property
    def _is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    async def asks_first(self, arguments: str) -> bool:
        if not self.needs_approval:
            return False
        with suppress(Exception):  # Whatever goes wrong in deciding, a person decides.
            try:
                parsed = self.parse(arguments)
            except ValueError:
                return False  # The call cannot run, so there is nothing to approve.
            return not callable(self.needs_approval) or bool(await awaited(self.needs_approval(parsed)))
        return True

    async def run(self, arguments: str, context: Callable[[], CallContext]) -> tuple[Content, ...]:
        try:
            given = self.parse(arguments)
        except ValueError as error:
            raise ToolError(f"The arguments are invalid, so {self.spec.name} was not run: {error}") from None
        if self.context_parameter:
            given[self.context_parameter] = context()
        if self.timeout is None:
            return as_result(await self._call(given))
        with anyio.move_on_after(self.timeout):
            return as_result(await self._call(given))
        raise ToolError(f"{self.spec.name} timed out after {self.timeout:g} s. It may have taken effect.")

    async def _call(self, given: dict[str, Any]) -> object:
        if self._is_async:
            return await self.function(**given)
        # With a limiter of its own, a tool that hangs cannot use up the threads of other sessions.
        call, limiter = functools.partial(self.function, **given), anyio.CapacityLimiter(1)
        return await awaited(await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter))


def as_result(value: object) -> tuple[Content, ...]:
    if isinstance(value, str | Text | Media):
        return as_content([value])
    if isinstance(value, list | tuple) and any(isinstance(item, Text | Media) for item in value):
        return as_content(item if isinstance(item, str | Text | Media) else to_json(item) for item in value)
    try:
        return (Text("Done." if value is None else to_json(value)),)
    except (TypeError, UnicodeError):  # The tool has run, so what JSON cannot hold must not read as a failure.
        return (Text(clean(repr(value))),)


@overload
def tool(
    function: Callable[..., Any],
    *,
    name: str | None = ...,
    description: str | None = ...,
    needs_approval: Approval = ...,
    safe_to_repeat: bool = ...,
    timeout: float | None = ...,
) -> Tool: ...
@overload
def tool(
    *,
    name: str | None = ...,
    description: str | None = ...,
    needs_approval: Approval = ...,
    safe_to_repeat: bool = ...,
    timeout: float | None = ...,
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    needs_approval: Approval = False,
    safe_to_repeat: bool = False,
    timeout: float | None = None,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Give a function options as a tool. It can still be called as before.

    `needs_approval` may be a predicate, which is given the validated arguments as a mapping.
    `safe_to_repeat` lets a resumed turn run a call again if a crash left its outcome unknown.
    """

    def wrap(function: Callable[..., Any]) -> Tool:
        function = function.function if isinstance(function, Tool) else function
        spec, parse, context_parameter = _describe(function, name, description)
        return Tool(spec, function, parse, context_parameter, needs_approval, safe_to_repeat, timeout)

    return wrap(function) if function else wrap


def _describe(
    function: Callable[..., Any], name: str | None, description: str | None
) -> tuple[ToolSpec, Callable[[str], dict[str, Any]], str | None]:
    import docstring_parser

    source = function.func if isinstance(function, functools.partial) else function
    name = name or getattr(source, "__name__", type(source).__name__)
    doc = docstring_parser.parse(inspect.getdoc(source) or "")
    notes = {parameter.arg_name: parameter.description for parameter in doc.params}
    fields: list[Any] = []
    context_parameter = None
    try:
        for place, (key, parameter) in enumerate(inspect.signature(function, eval_str=True).parameters.items()):
            kind = Any if parameter.annotation is parameter.empty else parameter.annotation
            if CallContext in getattr(typing.get_origin(kind) or kind, "__mro__", ()):
                context_parameter = key
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(f"the parameter {key} cannot be passed by name")
            elif not (
                parameter.kind is parameter.VAR_KEYWORD or (key, place) == ("self", 0) or _is_bound(function, key)
            ):
                fields.append(_field(parameter, kind, notes.get(key)))
        codec = Codec(msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True))
    except (TypeError, NameError) as error:
        raise TypeError(f"{name} cannot be a tool: {error}") from None

    def parse(arguments: str) -> dict[str, Any]:
        return msgspec.structs.asdict(codec.decode(arguments.strip() or "{}"))

    return ToolSpec(name, clean(description or (doc.description or "").strip()), codec.schema), parse, context_parameter


def _is_bound(function: Callable[..., Any], key: str) -> bool:
    """What `functools.partial` has fixed is the application's to set, and may be a secret."""
    return isinstance(function, functools.partial) and key in function.keywords


def _field(parameter: inspect.Parameter, kind: Any, note: str | None) -> tuple[Any, ...]:
    note = next((extra for extra in getattr(kind, "__metadata__", ()) if isinstance(extra, str)), note)
    kind = Annotated[kind, msgspec.Meta(description=note)] if note else kind
    default = parameter.default
    if default is parameter.empty:
        return parameter.name, kind
    plain = default is None or isinstance(default, str | int | float)
    return parameter.name, kind, default if plain else msgspec.field(default_factory=lambda: default)
