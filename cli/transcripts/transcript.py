"""What reading a transcript gives."""

from __future__ import annotations

from bisect import bisect_right
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from foldline.runtime.log.events import Event, Message, Rewound, SummaryImported

Format = Literal[
    "openai-chat",
    "openai-responses",
    "anthropic",
    "gemini",
    "claude-code",
    "codex",
    "gemini-cli",
    "opencode",
    "pi",
    "swe-agent",
    "atif",
    "cursor",
    "droid",
    "qwen-code",
    "foldline",
]

_PROGRAMS: dict[Format, str] = {
    "openai-responses": "OpenAI",
    "anthropic": "Anthropic",
    "claude-code": "Claude Code",
    "codex": "Codex CLI",
    "gemini-cli": "Gemini CLI",
    "opencode": "opencode",
    "pi": "pi",
    "droid": "Droid",
    "qwen-code": "Qwen Code",
}


class Summary(Struct, frozen=True):
    """What the other program wrote when it compacted its history.

    Attributes:
        place: How many items of `Transcript.messages` came before it.
        covers: How many of those it stood in for. The program went on showing the rest.
        text: The summary. It is empty if the file has only an encrypted one.
        tokens_before: The program's own count of its context at the time, or 0.
        at: When it was written, in milliseconds since 1970, or 0.
    """

    place: int
    covers: int
    text: str
    tokens_before: int = 0
    at: int = 0


class Transcript(Struct, frozen=True):
    """Another agent's session.

    Attributes:
        format: Which format the file turned out to be in.
        messages: Every message, in the order written, with a `Rewound` wherever the user went back to an earlier one.
        notes: What was skipped, and what was or will be mended. Each is a line for a person, and ends with a count.
        summaries: The other program's own summaries.
        log: The whole log, if the file is Foldline's own export. It is for `RuntimeKernel.import_events`.
    """

    format: Format
    messages: list[Message | Rewound]
    notes: list[str]
    summaries: list[Summary]
    log: tuple[Event, ...] = ()

    @property
    def events(self) -> list[Message | Rewound | SummaryImported]:
        """`messages` with the summaries in their places: all that `RuntimeKernel.import_messages` should be given."""
        places = [summary.place for summary in self.summaries]

        def renumbered(number: int) -> int:
            return number + bisect_right(places, number - 1)

        messages = [replace(m, first=renumbered(m.first)) if isinstance(m, Rewound) else m for m in self.messages]
        events: list[Message | Rewound | SummaryImported] = []
        program, done = _PROGRAMS.get(self.format, ""), 0
        for summary in self.summaries:
            kept_from = renumbered(summary.covers + 1) if summary.covers < summary.place else 0
            events += messages[done : summary.place]
            events.append(SummaryImported(summary.text, program, summary.tokens_before, kept_from, at=summary.at))
            done = summary.place
        return events + messages[done:]
