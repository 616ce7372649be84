"""Puts tool calls together from a stream's pieces.

OpenAI sends a call's id and name once, and its arguments as pieces to join. Other servers repeat the id or the name,
give all calls one index or none, send the arguments so far each time, or send them again whole at the end.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from foldline.providers.http.reader import to_json

_JSON = json.JSONDecoder()


class Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None  # JSON text, though some servers send the object itself.


class CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Any = None  # Gemini's thought signature.


class Call(Struct, gc=False):
    id: str = ""
    name: str = ""
    pieces: list[str] = []
    extra_content: Any = None


class Calls:
    def __init__(self) -> None:
        self.all: list[Call] = []
        self._at_index: dict[int | None, Call] = {}

    def add(self, delta: CallDelta) -> None:
        function, call_id = delta.function or Function(), str(delta.id or "")
        name, piece = function.name or "", function.arguments
        if not isinstance(piece, str):
            piece = "" if piece is None else to_json(piece)
        call = self._continued(delta.index, call_id, name)
        if call is None or _starts_another(call, delta.index, call_id, name, piece):
            if not (call_id or name or piece):
                return
            self.all.append(call := Call())
        self._at_index[delta.index] = call
        call.id = call.id or call_id
        call.name = name if name.startswith(call.name) else call.name + name
        call.extra_content = call.extra_content or delta.extra_content
        if piece:
            call.pieces.append(piece)

    def _continued(self, index: int | None, call_id: str, name: str) -> Call | None:
        """The call that a piece belongs to, unless it starts another."""
        if call_id and (index is None or not name):
            for call in reversed(self.all):
                if call.id == call_id:
                    return call
        if index is None and self.all:
            return self.all[-1]
        return self._at_index.get(index)


def _starts_another(call: Call, index: int | None, call_id: str, name: str, piece: str) -> bool:
    if not (name and call.name):
        return False
    is_new_id = bool(call_id) and call_id != call.id
    if name != call.name:
        return is_new_id or index is None or bool(call.pieces)  # Otherwise the name itself comes in pieces.
    if is_new_id and not piece:
        return True
    if call_id == call.id != "" or not piece.lstrip().startswith("{"):
        return False
    # The same tool again, with an opening brace. That is another call if this one's arguments are complete.
    may_be_complete = not call.pieces or call.pieces[-1].rstrip()[-1:] in ("}", "")
    so_far = _objects_in("".join(call.pieces)) if may_be_complete else None
    if is_new_id:
        return so_far is not None
    return bool(so_far and any(so_far)) and so_far != _objects_in(piece)


def arguments_of(pieces: Sequence[str]) -> str:
    """The JSON text that `pieces` stand for. What cannot be read in any of the known ways is left as it was written."""
    joined = "".join(pieces)
    values = _objects_in(joined)
    if values is not None and len(values) == 1:
        return joined
    if values is None:
        so_far_each_time = all(later.startswith(earlier) for earlier, later in itertools.pairwise(pieces))
        return _unquoted(pieces[-1] if so_far_each_time or pieces[-1].startswith("".join(pieces[:-1])) else joined)
    # Several objects are one call's only if the last has all that the others have: placeholders, repeats or drafts.
    filled = [value for value in values if value] or [{}]
    return to_json(filled[-1]) if all(_is_draft(value, filled[-1]) for value in filled) else joined


def _is_draft(draft: dict[str, Any], final: dict[str, Any]) -> bool:
    return all(key in final and final[key] == value for key, value in draft.items())


def _objects_in(text: str) -> list[dict[str, Any]] | None:
    """The JSON objects that stand one after another in `text`, or `None` if it holds anything else."""
    values = []
    try:
        while text := text.lstrip():
            value, end = _JSON.raw_decode(text)
            values.append(value)
            text = text[end:]
    except (ValueError, RecursionError):
        return None
    return values if all(isinstance(value, dict) for value in values) else None


def _unquoted(text: str) -> str:
    """Some servers encode the arguments twice, as a JSON string that holds the object."""
    try:
        inner = json.loads(text) if text.startswith('"') else None
    except ValueError:
        return text
    return inner if isinstance(inner, str) and len(_objects_in(inner) or ()) == 1 else text
