"""Rewrites JSON Schemas into forms that servers take. The kernel still validates against the original."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

Schema = dict[str, Any]

# Where a schema holds other schemas: as the value, as a list, or by name. Any other keyword's value is data.
_ONE = ("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_UNIONS = ("anyOf", "oneOf")

_BOOKKEEPING = frozenset({"$schema", "$id", "$comment", "discriminator"})
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

# Definitions that each use the next one twice grow exponentially when they are written out in place.
_MOST_INLINED_NODES = 5_000

# What every service's strict mode takes, and what can be left out of it without changing which values are valid.
_STRICT_KEYWORDS = frozenset({"type", "description", "properties", "items", "enum", "anyOf"})
_IMPLIED = frozenset({"title", "default", "examples", "required", "additionalProperties"})
_DEEPEST_STRICT = 10  # OpenAI's limit.


class _TooLarge(Exception):
    pass


class _NotStrict(Exception):
    pass


@functools.lru_cache(maxsize=1024)
def portable(schema: str) -> msgspec.Raw:
    """A tool's parameters in a form that all servers take, and that allows every value which `schema` allows.

    References are written out in place, since Ollama and several models see `{}` for one. Enums get a `type` and
    arrays get `items`, and the top is a plain object, since servers refuse the request otherwise.
    """
    try:
        return _encoded(_as_object(_rewritten(schema)))
    except RecursionError:
        return msgspec.Raw(schema)


@functools.lru_cache(maxsize=1024)
def strict(schema: str, *, for_output: bool = False) -> msgspec.Raw | None:
    """`schema` as strict modes want it, with every object closed and every property required, or `None`.

    A tool has no strict form if that would hide a constraint from the model, or force it to give an optional
    argument. An output loses neither, since the model is also shown its schema in full.
    """
    try:
        root = _rewritten(schema)
        return _encoded(_strict(root, for_output, 0)) if root.get("type") == "object" else None
    except (_NotStrict, RecursionError):
        return None


def _encoded(schema: Schema) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(schema))


def _rewritten(text: str) -> Schema:
    root = msgspec.json.decode(text)
    try:
        return _Rewriter(root, inline=True).rewrite(root, ("#",))
    except _TooLarge:
        return _Rewriter(root, inline=False).rewrite(root, ())


class _Rewriter:
    def __init__(self, root: Any, *, inline: bool) -> None:
        self._root, self._inline, self._inlined_nodes = root, inline, 0
        self._dropped = _BOOKKEEPING | {"$defs", "definitions"} if inline else _BOOKKEEPING

    def rewrite(self, node: Any, within: tuple[str, ...]) -> Schema:
        """`within` lists the references that are being written out, the root first."""
        if not isinstance(node, dict):
            return {}
        self._inlined_nodes += len(within) > 1
        if self._inlined_nodes > _MOST_INLINED_NODES:
            raise _TooLarge
        schema = dict(self._keywords(node, within))
        if self._inline and isinstance(schema.get("$ref"), str):
            schema = _merged(self._referred(schema.pop("$ref"), within), schema)
        if len(schema.get("allOf", ())) == 1:
            schema = _merged(schema.pop("allOf")[0], schema)
        _type_enum(schema)
        _type_items(schema)
        return schema

    def _keywords(self, node: Schema, within: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            if key in self._dropped:
                continue
            if isinstance(value, list) and (key in _LISTS or key == "items"):  # A list of `items` is an older tuple.
                yield "prefixItems" if key == "items" else key, [self.rewrite(it, within) for it in value]
            elif isinstance(value, dict) and key in _ONE:
                yield key, self.rewrite(value, within)
            elif isinstance(value, dict) and key in _BY_NAME:
                yield key, {name: self.rewrite(it, within) for name, it in value.items() if it is not False}
            elif key not in _LISTS and key not in _BY_NAME:
                yield key, value

    def _referred(self, reference: str, within: tuple[str, ...]) -> Schema:
        target = _resolve(self._root, reference)
        if reference not in within:
            return self.rewrite(target, (*within, reference))
        # A type that holds itself cannot be written out for ever, so the model is pointed at the enclosing copy.
        name = target.get("title") or reference.rpartition("/")[2].strip("#") or "object"
        stand_in = {"description": f"Has the same form as the enclosing {name}."}
        if "type" in target:
            stand_in["type"] = target["type"]
        return stand_in


def _merged(base: Schema, extension: Schema) -> Schema:
    """A schema that refers to another may add properties of its own."""
    merged = base | extension
    if "properties" in base and "properties" in extension:
        merged["properties"] = base["properties"] | extension["properties"]
    if required := [*_required(base), *_required(extension)]:
        merged["required"] = list(dict.fromkeys(required))
    return merged


def _resolve(root: Any, reference: str) -> Any:
    """What a JSON pointer points at. One that leads nowhere, or to another document, allows anything."""
    document, _, pointer = reference.partition("#")
    if document or pointer[:1] not in ("", "/"):
        return {}
    try:
        for step in pointer.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            root = root[int(key)] if isinstance(root, list) else root[key]
    except (LookupError, TypeError, ValueError):
        return {}
    return root


def _type_enum(schema: Schema) -> None:
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "type" in schema or not isinstance(schema.get("enum"), list):
        return
    by_type: dict[str, list[Any]] = {}
    for value in schema["enum"]:
        by_type.setdefault(_TYPES.get(type(value), "null"), []).append(value)
    if len(by_type) == 1:
        schema["type"] = next(iter(by_type))
    elif by_type:
        del schema["enum"]
        schema["anyOf"] = [{"type": kind, "enum": values} for kind, values in by_type.items()]


def _type_items(schema: Schema) -> None:
    kind = schema.get("type")
    if not (kind == "array" or (isinstance(kind, list) and "array" in kind)) or isinstance(schema.get("items"), dict):
        return
    members = schema.get("prefixItems", [])
    if schema.get("items") is False:
        schema.setdefault("maxItems", len(members))
    # A server that does not know `prefixItems` holds a tuple's members to `items`, so that must allow each of them.
    is_tuple = members and schema.get("maxItems") == len(members)
    kinds = [member for at, member in enumerate(members) if member not in members[:at]] if is_tuple else [{}]
    schema["items"] = kinds[0] if len(kinds) == 1 else {"anyOf": kinds}


def _as_object(schema: Schema) -> Schema:
    """OpenAI and Anthropic refuse a choice or a conjunction at the top, so its branches' properties are pooled."""
    properties, required = dict(schema.get("properties", {})), _required(schema)
    for keyword in (*_UNIONS, "allOf"):
        branches = [_as_object(branch) for branch in schema.get(keyword, ())]
        for name in dict.fromkeys(name for branch in branches for name in branch["properties"]):
            forms = [branch["properties"][name] for branch in branches if name in branch["properties"]]
            properties.setdefault(name, forms[0] if forms.count(forms[0]) == len(forms) else {"anyOf": forms})
        for name in (name for branch in branches for name in _required(branch)):
            if name not in required and (keyword == "allOf" or all(name in _required(it) for it in branches)):
                required.append(name)
    rest = {key: value for key, value in schema.items() if key not in (*_LISTS, "not", "enum", "required")}
    return {**rest, "type": "object", "properties": properties, **({"required": required} if required else {})}


def _required(schema: Schema) -> list[str]:
    return list(names) if isinstance(names := schema.get("required"), list) else []


def _strict(node: Schema, for_output: bool, depth: int) -> Schema:
    schema = {key: value for key, value in node.items() if key in _STRICT_KEYWORDS}
    if for_output and "oneOf" in node:
        schema["anyOf"] = node["oneOf"]
    hides_constraint = not for_output and node.keys() - _STRICT_KEYWORDS - _IMPLIED
    if hides_constraint or depth > _DEEPEST_STRICT or "prefixItems" in node or not schema.keys() & {"type", "anyOf"}:
        raise _NotStrict
    if "anyOf" in schema:
        schema["anyOf"] = [_strict(branch, for_output, depth) for branch in schema["anyOf"]]
    if "items" in schema:
        schema["items"] = _strict(schema["items"] if isinstance(schema["items"], dict) else {}, for_output, depth + 1)
    if "object" in str(schema.get("type")):
        properties = schema.get("properties", {})
        takes_any_key = node.get("additionalProperties", not properties) is not False or "patternProperties" in node
        if takes_any_key or not (for_output or properties.keys() == set(_required(node))):
            raise _NotStrict
        schema["properties"] = {name: _strict(it, for_output, depth + 1) for name, it in properties.items()}
        schema.update(required=list(properties), additionalProperties=False)
    return schema
