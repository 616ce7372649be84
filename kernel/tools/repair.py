"""Reads JSON as models really write it, wherever it can mean only one thing.

`read_json` forgives slips of syntax, and `fit` forgives values in the wrong form for their schema. Neither guesses:
nothing that was cut off is completed, and what has two readings is left for validation to refuse.
"""

from __future__ import annotations

import datetime
import json
import re
from typing import Any

_FENCE = re.compile(r"```\w*+\s*+(.*)```", re.DOTALL)
_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)"""
    r"|(?P<comment>//[^\n]*+|/\*(?:[^*]|\*(?!/))*+(?:\*/)?)"
    r"|(?P<comma>,(?=\s*+[\]}]))"
    r"|(?P<word>[A-Za-z_]\w*+)(?P<colon>\s*+:)?",
    re.DOTALL,
)
_ESCAPE = re.compile(r'\\(u[0-9a-fA-F]{4}|.)|"', re.DOTALL)
# What a server's template leaves behind: a bracket too many, or the token that ends a call.
_LEFTOVERS = re.compile(r"(?:[\s\]};]|<\|\w++\|>|</[\w:]++>)*+")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_ENVELOPES = {"arguments", "args", "parameters", "params", "properties", "input", "kwargs"}
_MOST_REFERENCES = 64  # An MCP server's schema may refer to itself in a circle.
_BAD_TIME = re.compile(r"Invalid RFC3339 encoded (datetime|date|time)(?: - at `\$(.*)`)?")
_STEP = re.compile(r"\.([^.\[]+)|\[(\d+|\.\.\.)\]")
_NOTHING: Any = object()


def read_json(text: str) -> Any:
    """The value that `text` stands for.

    Beyond JSON, it reads a code fence, Python's quotes and constants, bare keys, comments, trailing commas, raw line
    breaks in strings, and a value that was sent twice.

    Raises:
        ValueError: It is cut off, or is no JSON in any reading.
    """
    text = text.strip().removeprefix("\ufeff")
    if fenced := _FENCE.fullmatch(text):
        text = fenced[1]
    try:
        return _only_value(text.strip())
    except ValueError:
        return _only_value(_TOKEN.sub(_as_json, text).strip())


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_decode = json.JSONDecoder(strict=False, parse_constant=_refuse_constant).raw_decode


def _only_value(text: str) -> Any:
    """Some servers stream `{}` ahead of the arguments, and some stream the arguments twice."""
    value, at = _decode(text)
    while not _LEFTOVERS.fullmatch(text, at):
        while text[at].isspace():
            at += 1
        other, at = _decode(text, at)
        if not (isinstance(value, dict) and isinstance(other, dict)) or (value and other and value != other):
            raise ValueError("there is more than one value")
        value = value or other
    return value


def _as_json(token: re.Match[str]) -> str:
    if word := token["word"]:
        return f'"{word}":' if token["colon"] else _PYTHON_WORDS.get(word, word)
    string = token["string"]
    if not string:
        return " "
    if len(string) < 2 or string[-1] != string[0]:
        raise ValueError("a string is cut off")
    escapes = {found[1] for found in _ESCAPE.finditer(string[1:-1]) if found[1] and len(found[1]) == 1}
    unknown = escapes - set("\"'\\/bfnrt")
    # "\d+" is a pattern with one backslash. But the \n of "C:\data\new" may or may not be a line break.
    if unknown and (escapes & set("\\bfnrt") or (string[0] == "'" and unknown & set("0avxU"))):
        raise ValueError("a string has an invalid escape")

    def escaped(found: re.Match[str]) -> str:
        return "'" if found[1] == "'" else "\\" + found[0] if found[1] is None or found[1] in unknown else found[0]

    return f'"{_ESCAPE.sub(escaped, string[1:-1])}"'


def fit(value: Any, schema: dict[str, Any]) -> Any:
    """`value` in the form that `schema` asks for, as far as that is certain. What already has that form is kept."""
    return _Fitter(schema).fit(value, schema)


def fit_arguments(value: Any, schema: dict[str, Any]) -> Any:
    """As `fit`, for the whole of a call's arguments, which may also have one level of nesting too many or too few."""
    fitter = _Fitter(schema)
    value = fitter.fit({} if value is None or value == [] or value == "" else value, {"type": "object"})
    names = schema.get("properties")
    if isinstance(value, dict) and isinstance(names, dict) and value and not value.keys() & names.keys():
        first = next(iter(value))
        if len(value) == 1 and first in _ENVELOPES and not schema.get("additionalProperties"):
            inner = fitter.fit(value[first], {"type": "object"})
            value = inner if isinstance(inner, dict) else value
        elif len(names) == 1:
            # The fields of the only parameter, given as if they were the parameters.
            [(name, only)] = names.items()
            if any(value.keys() <= choice.get("properties", {}).keys() for choice in fitter.choices(only)):
                value = {name: value}
    return fitter.fit(value, schema)


def complete_time(value: Any, problem: str) -> Any:
    """`value` with the date or time that msgspec refused written in full, such as `10:00:00` for `10:00`.

    Its schemas do not tell a time from other text, so the place is taken from its message, `problem`.
    """
    found = _BAD_TIME.fullmatch(problem)
    if not found:
        return value

    def within(part: Any, steps: list[str]) -> Any:
        if not steps:
            return _in_full(part, found[1]) if isinstance(part, str) else part
        if isinstance(part, dict):
            return {key: within(item, steps[1:]) if steps[0] in (key, "...") else item for key, item in part.items()}
        if isinstance(part, list):
            return [within(item, steps[1:]) if steps[0] == str(at) else item for at, item in enumerate(part)]
        return part

    return within(value, [name or place for name, place in _STEP.findall(found[2] or "")])


def _in_full(text: str, kind: str) -> str:
    try:
        if kind == "time":
            return datetime.time.fromisoformat(text).isoformat() if ":" in text else text
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        return text
    if kind == "datetime":
        return moment.isoformat()
    return moment.date().isoformat() if moment.time() == datetime.time() else text


class _Fitter:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root

    def fit(self, value: Any, schema: Any) -> Any:
        choices = self.choices(schema)
        if not any(_admits(choice, value) for choice in choices):
            readings = [found for choice in choices if (found := self._convert(value, choice)) is not _NOTHING]
            if not readings or any(reading != readings[0] for reading in readings):
                return value
            value = readings[0]
        if isinstance(value, dict | list):
            fitting = [choice for choice in choices if _admits(choice, value)]
            fitting = fitting if len(fitting) == 1 else [choice for choice in fitting if _has_tags(choice, value)]
            if len(fitting) == 1:
                [only] = fitting
                return self._object(value, only) if isinstance(value, dict) else self._array(value, only)
        return value

    def choices(self, schema: Any) -> list[dict[str, Any]]:
        """The alternatives that `schema` allows, each with one type at most. `{}` allows anything."""
        found: list[dict[str, Any]] = []
        waiting, references = [schema], 0
        while waiting:
            each = waiting.pop()
            if not isinstance(each, dict) or references > _MOST_REFERENCES:
                return [{}]
            if each.get("nullable"):
                found.append({"type": "null"})
            if isinstance(reference := each.get("$ref"), str):
                target: Any = self._root
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                waiting.append(target)
                references += 1
            elif isinstance(each.get("type"), list):
                waiting += [{**each, "type": kind} for kind in each["type"]]
            elif "type" not in each and isinstance(members := each.get("anyOf") or each.get("oneOf"), list):
                waiting += members
            else:
                found.append(each)
        return found

    def _convert(self, value: Any, choice: dict[str, Any]) -> Any:
        """What `value` must mean if it is meant as `choice`, or `_NOTHING`."""
        kind = choice.get("type")
        if isinstance(value, list) and len(value) == 1 and kind != "null":
            return value[0] if _admits(choice, value[0]) else _NOTHING
        if (allowed := _allowed(choice)) is not None:
            spelt = str(value).strip().casefold()
            matches = [option for option in allowed if str(option).casefold() == spelt]
            return matches[0] if len(matches) == 1 and value is not None else _NOTHING
        if kind == "string":  # Not a float, since 1.10 has already become 1.1.
            return str(value) if type(value) is int else _NOTHING
        if isinstance(value, str):
            if kind == "boolean" and (word := value.strip().lower()) in _TRUTH:
                return _TRUTH[word]
            if kind == "null" and not value.strip():
                return None
            try:
                inner = read_json(value)
            except ValueError:
                pass
            else:
                if _admits(choice, inner):
                    return inner
                if inner is None or isinstance(inner, list):
                    return _NOTHING
                if kind == "array" and isinstance(inner, dict):
                    value = inner
        # One item for a list. But "a, b" and "ls -l" may be meant as two.
        is_one = value is not None and (not isinstance(value, str) or re.fullmatch(r"[^\s,;|\[{]+", value))
        if kind == "array" and is_one and "prefixItems" not in choice:
            item = self.fit(value, choice.get("items"))
            if any(_admits(each, item) for each in self.choices(choice.get("items"))):
                return [item]
        return _NOTHING

    def _array(self, items: list[Any], schema: dict[str, Any]) -> list[Any]:
        first, rest = schema.get("prefixItems") or [], schema.get("items")
        return [self.fit(item, first[place] if place < len(first) else rest) for place, item in enumerate(items)]

    def _object(self, given: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
        properties, others = schema.get("properties") or {}, schema.get("additionalProperties")
        fitted = {}
        for key, value in given.items():
            if key not in properties and not others and not schema.get("patternProperties"):
                meant = [name for name in properties if _folded(name) == _folded(key)]
                if len(meant) == 1 and meant[0] not in given and meant[0] not in fitted:
                    key = meant[0]
                elif others is False and (value is None or (not key and not value)):
                    continue
            if key not in properties:
                fitted[key] = self.fit(value, others)
                continue
            value = self.fit(value, properties[key])
            # Models that must send every key send nothing in this way.
            is_left_out = value in (None, "", "null", "None") and key not in (schema.get("required") or ())
            if not is_left_out or any(_admits(choice, value) for choice in self.choices(properties[key])):
                fitted[key] = value
        return fitted


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _allowed(choice: dict[str, Any]) -> list[Any] | None:
    return [choice["const"]] if "const" in choice else choice["enum"] if isinstance(choice.get("enum"), list) else None


def _admits(choice: dict[str, Any], value: Any) -> bool:
    """Whether `value` is of the right kind. Bounds, patterns and members are for validation to check."""
    if (allowed := _allowed(choice)) is not None:
        return value in allowed
    match choice.get("type"):
        case "string":
            return isinstance(value, str)
        case "integer":
            return type(value) is int or (type(value) is float and value.is_integer())
        case "number":
            return type(value) in (int, float)
        case "boolean":
            return isinstance(value, bool)
        case "null":
            return value is None
        case "array":
            return isinstance(value, list)
        case "object":
            return isinstance(value, dict)
    return True


def _has_tags(choice: dict[str, Any], value: dict[str, Any] | list[Any]) -> bool:
    """Whether `value` has the fixed fields by which a union tells `choice` from its other members."""
    if isinstance(value, list):
        return True
    fields = (choice.get("properties") or {}).items()
    return all(_admits(field, value[key]) for key, field in fields if key in value and _is_tag(field))


def _is_tag(field: Any) -> bool:
    return isinstance(field, dict) and len(_allowed(field) or ()) == 1
