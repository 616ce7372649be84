"""Reads a function's signature and docstring: what the model is shown, and how its arguments reach the function."""

from __future__ import annotations

import copy
import functools
import inspect
import re
import typing
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from inspect import Parameter
from typing import Annotated, Any

import msgspec
import typing_extensions

from foldline.runtime.log.content import ToolSpec, clean

from . import pydantic_types
from .annotations import Namespace, layers, signature_of
from .context import CallContext
from .repair import fit_arguments
from .schema import Codec, Described, Schema, add_definitions, describe, with_msgspec

_LEFT_OUT: Any = object()


@dataclass(frozen=True)
class _Argument:
    """A parameter that the model fills in."""

    name: str
    kind: Any
    default: Any
    note: str | None


class Signature:
    """A function as a tool.

    Attributes:
        spec: What the model is shown.
        context_parameter: The name of the parameter that takes the context, if there is one.
        is_unbound: Whether it is a method that still lacks its `self`.

    Raises:
        TypeError: The function cannot be a tool. The message says why.
    """

    def __init__(self, function: Callable[..., Any], name: str | None, description: str | None) -> None:
        import docstring_parser

        source = next(layer for layer in layers(function) if not isinstance(layer, functools.partial))
        name = name or getattr(source, "__name__", None) or type(source).__name__
        has_own_doc = inspect.isroutine(source) or isinstance(source, type) or source.__doc__
        call = type(source).__call__
        doc = docstring_parser.parse(
            inspect.getdoc(source if has_own_doc or not inspect.isfunction(call) else call) or ""
        )
        self.context_parameter: str | None = None
        self.is_unbound = False
        self._by_place: list[str] = []
        self._rest: str | None = None  # The name of *args.
        self._others: str | None = None  # The name of **kwargs, if the model may fill it.
        try:
            arguments = self._read(function, {each.arg_name.lstrip("*"): each.description for each in doc.params})
            kinds = [each.kind for each in arguments] + [
                a.default for a in arguments if pydantic_types.is_field(a.default)
            ]
            described = describe(kinds, lambda: _by_msgspec(arguments), lambda: _by_pydantic(arguments))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} cannot be a tool: {error}") from None
        self._codec: Codec[dict[str, Any]] = Codec(*described, repair=self._repair)
        self.spec = ToolSpec(name, clean(description or (doc.description or "").strip()), self._codec.schema)

    def parse(self, arguments: str) -> dict[str, Any]:
        """The validated arguments, by parameter. Raises `ValueError`, saying what is wrong and where."""
        given = self._codec.decode(arguments.strip() or "{}")
        if self._others and (taken := self._names & given[self._others].keys()):
            raise ValueError(f"{self._others} cannot hold `{min(taken)}`")
        return given

    def arrange(self, given: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """What `parse` gave, with the context, as positional and keyword arguments."""
        by_name = dict(given)
        by_place = [by_name.pop(name) for name in self._by_place]
        by_place += by_name.pop(self._rest) if self._rest else ()
        others = by_name.pop(self._others) if self._others else {}
        return by_place, by_name | others

    def _read(self, function: Callable[..., Any], notes: dict[str, str | None]) -> list[_Argument]:
        parameters = list(signature_of(function).parameters.values())
        # What `functools.partial` has fixed is the application's to set, and may be a secret.
        fixed = {key for layer in layers(function) if isinstance(layer, functools.partial) for key in layer.keywords}
        self._names = fixed | {each.name for each in parameters if each.kind is not Parameter.VAR_KEYWORD} | {"self"}
        if parameters and _is_receiver(parameters[0], function):
            self.is_unbound = True
            del parameters[0]
        has_rest = any(each.kind is Parameter.VAR_POSITIONAL for each in parameters)
        namespace, arguments = Namespace(function), list[_Argument]()
        for parameter in (each for each in parameters if each.name not in fixed):
            name, default, kind = parameter.name, parameter.default, namespace.evaluate(parameter)
            if parameter.kind is Parameter.POSITIONAL_ONLY or (has_rest and parameter.kind < Parameter.VAR_POSITIONAL):
                self._by_place.append(name)
            if kind is CallContext:
                if self.context_parameter:
                    raise TypeError(f"both {self.context_parameter} and {name} ask for the context")
                self.context_parameter = name
                continue
            if parameter.kind is Parameter.VAR_POSITIONAL:
                if kind is Any and parameters[-1].kind is Parameter.VAR_KEYWORD:
                    raise TypeError(
                        "(*args, **kwargs) says nothing of its arguments. Does a decorator lack functools.wraps?"
                    )
                self._rest, kind, default = name, list[kind], ()  # type: ignore[valid-type]
            elif parameter.kind is Parameter.VAR_KEYWORD:
                if typing.get_origin(kind) in (typing.Unpack, typing_extensions.Unpack):
                    arguments += _unpacked(typing.get_args(kind)[0], notes)
                    continue
                if kind is Any and arguments:  # It is there to pass things on, which is not for a model to do.
                    continue
                self._others, kind, default = name, dict[str, kind], {}  # type: ignore[valid-type]
            note = next(
                (extra for extra in getattr(kind, "__metadata__", ()) if isinstance(extra, str)), notes.get(name)
            )
            arguments.append(_Argument(name, kind, Parameter.empty if default is ... else default, note))
        return arguments

    def _repair(self, value: Any, schema: Schema) -> Any:
        if self._others and isinstance(value, dict) and self._others not in value:
            # The model may give what is meant for **kwargs beside the other arguments, as Python would.
            known = {key: item for key, item in value.items() if key in schema["properties"]}
            value = {**known, self._others: {key: item for key, item in value.items() if key not in known}}
        return fit_arguments(value, schema)


def _is_receiver(first: Parameter, function: Callable[..., Any]) -> bool:
    """Whether this is the `self` or `cls` of a function that is being decorated in a class."""
    in_class = re.search(r"\w\.\w+$", getattr(function, "__qualname__", "")) and not inspect.ismethod(function)
    return first.name == "self" or bool(first.name == "cls" and in_class and first.annotation is first.empty)


def _unpacked(fields: Any, notes: dict[str, str | None]) -> list[_Argument]:
    """The arguments of `**kwargs: Unpack[SomeTypedDict]`."""
    arguments = []
    for name, kind in typing.get_type_hints(fields, include_extras=True).items():
        is_required = name in fields.__required_keys__
        if (marker := typing.get_origin(kind)) in (typing.Required, typing.NotRequired):
            is_required, kind = marker is typing.Required, typing.get_args(kind)[0]
        arguments.append(_Argument(name, kind, Parameter.empty if is_required else _LEFT_OUT, notes.get(name)))
    return arguments


def _is_shown(default: object) -> bool:
    """Whether a default goes into the schema. An object may be large, or private."""
    return default is None or isinstance(default, str | int | float)


def _fresh(default: object) -> object:
    """A call that changes a mutable default must not change it for the next, which may be another session's."""
    return default if isinstance(default, Hashable) else copy.deepcopy(default)


def _by_msgspec(arguments: list[_Argument]) -> Described:
    def field(argument: _Argument) -> tuple[Any, ...]:
        name, kind, default = argument.name, argument.kind, argument.default
        kind = Annotated[kind, msgspec.Meta(description=argument.note)] if argument.note else kind
        if default is Parameter.empty:
            return name, kind
        return name, kind, default if _is_shown(default) else msgspec.field(default_factory=lambda: _fresh(default))

    fields = map(field, arguments)
    schema, validate = with_msgspec(
        msgspec.defstruct("Arguments", list(fields), kw_only=True, forbid_unknown_fields=True)
    )

    def parse(text: str) -> dict[str, Any]:
        return {key: value for key, value in msgspec.structs.asdict(validate(text)).items() if value is not _LEFT_OUT}

    return schema, parse


def _by_pydantic(arguments: list[_Argument]) -> Described:
    """All of the arguments go to pydantic at once, since its validators and default factories may read each other's."""
    import pydantic

    fields: dict[str, Any] = {}
    unshown_defaults: dict[str, Any] = {}
    from_msgspec: dict[str, Schema] = {}
    for argument in arguments:
        name, kind, default = argument.name, argument.kind, argument.default
        if not (pydantic_types.needs_pydantic([kind, default]) or pydantic_types.can_adapt(kind)):
            from_msgspec[name], decode = with_msgspec(kind)
            kind = Annotated[Any, pydantic.PlainValidator(functools.partial(_through_msgspec, decode))]
        if pydantic_types.is_field(default):
            kind = Annotated[kind, default]
        elif _is_shown(default):
            kind = Annotated[kind, pydantic.Field(default=default)]
        elif default is not Parameter.empty:
            kind = typing.NotRequired[kind]
            unshown_defaults |= {} if default is _LEFT_OUT else {name: default}
        fields[name] = kind
    make_typed_dict: Any = typing_extensions.TypedDict
    whole = make_typed_dict("Arguments", fields)
    whole.__pydantic_config__ = pydantic.ConfigDict(extra="forbid")
    schema, validate = pydantic_types.adapt(whole)
    properties = schema["properties"]
    for name, own in from_msgspec.items():
        add_definitions(schema.setdefault("$defs", {}), own.pop("$defs", {}), from_other_library=True)
        properties[name] |= own
    for argument in arguments:
        if argument.note and argument.name in properties:
            properties[argument.name].setdefault("description", argument.note)
    for each in properties.values():
        each.pop("title", None)  # It only repeats the name.
    return schema, lambda text: {name: _fresh(default) for name, default in unshown_defaults.items()} | validate(text)


def _through_msgspec(decode: Callable[[str], Any], value: Any) -> Any:
    try:
        return decode(msgspec.json.encode(value).decode())
    except msgspec.MsgspecError as error:
        raise ValueError(str(error)) from None
