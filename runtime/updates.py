"""What a stream's reader is told besides the events that are logged."""

from __future__ import annotations

from msgspec import Struct

from .log.checkpoint import ContextCompactionOutcome, Trigger
from .log.events import Event


class _Update(Struct, frozen=True, gc=False, tag_field="type"):
    pass


class TextDelta(_Update, frozen=True, tag="text_delta"):
    """More of the reply's text."""

    text: str


class ThinkingDelta(_Update, frozen=True, tag="thinking_delta"):
    """More of the model's thinking."""

    text: str


class TextReset(_Update, frozen=True, tag="text_reset"):
    """This step's text and thinking so far are void, because the request is being made again."""


class FoldStarted(_Update, frozen=True, tag="fold_started"):
    """A fold has begun, of a view of this many `tokens`."""

    trigger: Trigger
    tokens: int


class FoldProgress(_Update, frozen=True, tag="fold_progress"):
    """The fold has come to this `stage`, such as `summarizing`."""

    stage: str


class FoldEnded(_Update, frozen=True, tag="fold_ended"):
    """The fold is over, with this `outcome`."""

    outcome: ContextCompactionOutcome


class ToolProgress(_Update, frozen=True, tag="tool_progress"):
    """The running call `call_id`, of the tool `name`, says how far it has come."""

    call_id: str
    name: str
    message: str


Delta = TextDelta | ThinkingDelta | TextReset
Update = Delta | FoldStarted | FoldProgress | FoldEnded | ToolProgress | Event
"""Anything that a stream gives its reader."""
