"""Separates the thinking that a server leaves in a reply's text, between tags, from the answer."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Literal

from foldline.runtime.log.content import clean
from foldline.runtime.updates import Delta, TextDelta, TextReset, ThinkingDelta

_OPENINGS = ("<think>", "<thought>")  # The second is Gemini's.

# Some chat templates write the opening tag themselves, so only the closing one comes, on a line of its own.
_LONE_CLOSING = re.compile(r"^</think>\n", re.MULTILINE)


class ThinkTags:
    """Only a closed pair of tags at the very start counts. A tag anywhere else is text that the model wrote."""

    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        self._state: Literal["start", "thinking", "gap", "answer"] = "start"
        self._held = ""  # What may yet turn out to be a tag.
        self._lead: list[str] = []  # The blank space at the start.
        self.opening = ""
        self.thinking: list[str] = []
        self.answer: list[str] = []

    def feed(self, text: str) -> None:
        if self._state == "start":
            text = self._look_for_opening(self._held + text)
        if self._state == "thinking":
            text = self._look_for_closing(self._held + text)
        if self._state == "gap" and (text := text.lstrip()):
            self._state = "answer"
        if self._state == "answer":
            self._say(text)

    def close(self, *, thought_elsewhere: bool) -> None:
        """`thought_elsewhere` says that the server has a field for thinking, so a lone closing tag is only text."""
        if self._state in ("start", "thinking"):
            # Without its closing tag, nothing tells the answer from the thinking, so nothing is hidden.
            unclosed, self.thinking = "".join([*self._lead, self.opening, *self.thinking, self._held]), []
            self._say(unclosed)
        elif not (self.opening or thought_elsewhere) and (found := _LONE_CLOSING.search(text := "".join(self.answer))):
            before = text[: found.start()]
            if "<think>" not in before and before.count("```") % 2 == 0:
                self.answer, self.opening = [], "<think>"
                self._emit(TextReset())
                self._think(before)
                self._say(text[found.end() :].lstrip())

    def _look_for_opening(self, text: str) -> str:
        start, self._held = text.lstrip(), ""
        self._lead.append(text.removesuffix(start))
        if opening := next((tag for tag in _OPENINGS if start.startswith(tag)), ""):
            self._state, self.opening = "thinking", opening
            return start.removeprefix(opening)
        if any(tag.startswith(start) for tag in _OPENINGS):
            self._held = start
            return ""
        self._state = "answer"
        return "".join([*self._lead, start])

    def _look_for_closing(self, text: str) -> str:
        closing = self.opening.replace("<", "</")
        thinking, found, rest = text.partition(closing)
        self._held = ""
        if found:
            self._state = "gap"
        elif (at := text.rfind("<")) >= 0 and closing.startswith(text[at:]):
            thinking, self._held = text[:at], text[at:]
        self._think(thinking)
        return rest

    def _think(self, text: str) -> None:
        if text:
            self.thinking.append(text)
            self._emit(ThinkingDelta(clean(text)))

    def _say(self, text: str) -> None:
        if text:
            self.answer.append(text)
            self._emit(TextDelta(clean(text)))
