"""Foldline's own lossless export: a log's events, from the first. Nothing in it is mended, as its hashes must hold."""

from __future__ import annotations

from typing import Any, get_args

import msgspec

from foldline.runtime.log.events import Event, Message

from .source import Record, Source
from .transcript import Transcript

_TYPES = [kind.__struct_config__.tag for kind in get_args(Event)]


def is_event(value: Any) -> bool:
    """Whether the record is an event of an export."""
    return isinstance(value, dict) and "seq" in value and "role" not in value and value.get("type") in _TYPES


def read_export(source: Source, records: list[Record], notes: list[str]) -> Transcript:
    """Read every record as an event. Raises `TranscriptError` if one is unknown, missing or out of place."""
    log: list[Event] = []
    for seq, record in enumerate(records, 1):
        try:
            log.append(msgspec.convert(record.value, Event))
        except (msgspec.MsgspecError, RecursionError) as error:
            raise source.error(record, f"it is no event that this release knows ({error})") from None
        if log[-1].seq != seq:
            raise source.error(record, f"event {seq} should be here, not {log[-1].seq}. An export must be whole")
    return Transcript("foldline", [event for event in log if isinstance(event, Message)], notes, [], tuple(log))
