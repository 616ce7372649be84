"""Takes back what a failed attempt has streamed."""

from __future__ import annotations

from foldline.runtime.provider import Emit
from foldline.runtime.updates import Delta, TextReset


class Retractable:
    """An `emit` that remembers whether readers have been shown anything."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._shown = emit, False

    def __call__(self, delta: Delta) -> None:
        self._shown = not isinstance(delta, TextReset)
        self._emit(delta)

    def retract(self) -> None:
        if self._shown:
            self(TextReset())
