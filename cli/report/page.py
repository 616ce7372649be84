"""Fills the page's template. The script in it draws the chart and the log from data, and sets only text."""

from __future__ import annotations

import base64
import hashlib
import shlex
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import IO, Any

import jinja2
import msgspec
from msgspec import Struct

from foldline.cli.ui.terminal import safe
from foldline.cli.ui.wording import (
    TRIGGERS,
    body_of,
    call_line,
    counted,
    event_range,
    fold_line,
    kind_of,
    part_text,
    summary_of,
    title_of,
)
from foldline.kernel import Audit, CorruptLog
from foldline.runtime.log.content import ToolCall
from foldline.runtime.log.events import (
    AssistantMessage,
    CompactionFailed,
    Event,
    ResultsPruned,
    Rewound,
    SummaryImported,
    ToolResult,
)
from foldline.runtime.log.rewind import is_taken_back

from .history import History, Shrink, trace

_SCRIPTS = ("data.js", "log.js", "chart.js", "page.js")  # In the order in which they build on each other.
_STEPS_TO_LOOK_AT = 3  # After a compaction, for one whose size was reported. An aborted request has none.
_FOR_THE_SCRIPT = ("seq", "kind", "tag", "step", "sizes", "spans", "kept", "undone")


class Subject(Struct, frozen=True):
    """The session that a report is about.

    Attributes:
        session_id: Its id.
        store: Its store, as it should be written after `--store` in a shell.
        length: How many events it has, damaged or not.
        audit: What verifying it gave.
    """

    session_id: str
    store: str
    length: int
    audit: Audit | CorruptLog


def write_report(file: IO[bytes], subject: Subject, events: Sequence[Event]) -> None:
    """Write the page a piece at a time. `events` is the log from its start, up to any damage that the audit names."""
    files = resources.files(__package__) / "templates"
    page, style, *scripts = ((files / name).read_text("utf-8") for name in ("report.html", "report.css", *_SCRIPTS))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(visible=safe, hash=_hash, counted=counted, json=_json)
    history = trace(events)
    shrinks = [_shrink(shrink, history) for shrink in history.shrinks]
    pieces = environment.from_string(page).generate(
        subject=subject,
        verified=isinstance(subject.audit, Audit),
        shown=len(events),
        times=(events[0].at, events[-1].at) if events else (),
        history=history,
        figures=_figures(history, shrinks),
        shrinks=shrinks,
        kinds={shrink["kind"] for shrink in shrinks},
        rows=_rows(events),
        data={
            "command": _context_command(subject),
            "steps": [(s.seq, s.asked_at, s.tokens, s.cached, s.estimated, s.window, *s.marks) for s in history.steps],
            "shrinks": [{key: shrink[key] for key in _FOR_THE_SCRIPT} for shrink in shrinks],
            "takenBack": [(taken.start, taken.stop - 1) for taken in history.taken_back],
        },
        style=style,
        script="\n".join(scripts),
    )
    for piece in pieces:
        file.write(piece.encode())


def _hash(source: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"


def _json(value: object) -> str:
    """JSON that nothing in it can take out of a `<script>` element."""
    return msgspec.json.encode(value).replace(b"<", b"\\u003c").decode()


def _context_command(subject: Subject) -> tuple[str, str]:
    """The command that prints a request: what comes before the number of its event, and what comes after."""
    session, options = shlex.quote(subject.session_id), f"--store {subject.store} --at "
    if subject.session_id.startswith("-"):
        return f"foldline context {options}", f" -- {session}"
    return f"foldline context {session} {options}", ""


def _rows(events: Sequence[Event]) -> Iterator[tuple[Any, ...]]:
    """Each event's kind, title, time and texts. A result also says which text of which event is its call."""
    calls: defaultdict[str, deque[tuple[int, int]]] = defaultdict(deque)
    for event in events:
        call = None
        if isinstance(event, AssistantMessage):
            texts = [call_line(part) if isinstance(part, ToolCall) else part_text(part) for part in event.parts]
            calls.clear()
            for place, part in enumerate(event.parts):
                if isinstance(part, ToolCall):
                    calls[part.id].append((event.seq, place))
        else:
            texts = [body_of(event)]
            if isinstance(event, ToolResult) and calls[event.call_id]:
                call = calls[event.call_id].popleft()
        yield kind_of(event), safe(title_of(event)), event.at, [safe(text) for text in texts], call


def _figures(history: History, shrinks: list[dict[str, Any]]) -> dict[str, str]:
    sent = sum(step.tokens for step in history.steps if not step.estimated)
    cached = sum(step.cached for step in history.steps)
    kinds = Counter(shrink["kind"] for shrink in shrinks)
    counts = {
        "Messages": history.messages,
        "Steps": len(history.steps),
        "Folds": kinds["fold"],
        "Prunes": kinds["prune"],
    }
    counts |= Counter(f"Compacted by {shrink['program']}" for shrink in shrinks if shrink["kind"] == "imported")
    counts |= {"Rewinds": kinds["rewind"]} if kinds["rewind"] else {}
    counts["Peak tokens"] = max((step.tokens for step in history.steps), default=0)
    figures = {name: f"{count:,}" for name, count in counts.items()}
    return figures | {"From cache": f"{cached / sent:.0%}" if sent else "unknown"}


def _shrink(shrink: Shrink, history: History) -> dict[str, Any]:
    """`tag` is put on each event in `spans`, but for those that are `kept`."""
    event, replaced = shrink.event, shrink.replaced
    facts: dict[str, Any] = {
        "seq": event.seq,
        "at": event.at,
        "step": shrink.step,
        "count": len(shrink.released) + len(replaced),
        "spans": _spans([*shrink.released, *replaced]),
        "undone": is_taken_back(event.seq, history.taken_back),
        "sizes": (),
        "kept": (),
        "tag": "",
    }
    if isinstance(event, Rewound):
        return facts | {"kind": "rewind", "tag": "taken back", "line": body_of(event), "trigger": "a rewind"}
    if isinstance(event, SummaryImported):
        return facts | _imported(event, shrink, history)
    facts |= {"line": fold_line(event), "trigger": TRIGGERS.get(event.trigger, event.trigger)}
    if isinstance(event, CompactionFailed):
        return facts | {"kind": "failed"}
    facts["sizes"] = event.tokens_before, event.tokens_after
    if isinstance(event, ResultsPruned):
        return facts | {"kind": "prune", "tag": "pruned"}
    facts |= {"fold": event, "summary": summary_of(event), "kept": event.checkpoint.carried}
    return facts | {"kind": "fold", "tag": "folded"}


def _imported(event: SummaryImported, shrink: Shrink, history: History) -> dict[str, Any]:
    """The other program may not say how large its context was, but the requests on either side do."""
    steps, program = history.steps, event.program or "the other program"
    before = event.tokens_before or (steps[shrink.step - 1].tokens if shrink.step else 0)
    following = steps[shrink.step : shrink.step + _STEPS_TO_LOOK_AT]
    after = min(following, key=lambda step: step.estimated).tokens if following else 0
    sizes = (before, after) if before > after > 0 else ()
    line = f"{event.program or 'The other program'} compacted {event_range(1, (event.kept_from or event.seq) - 1)}"
    return {
        "kind": "imported",
        "tag": safe(f"compacted by {program}"),
        "line": line + (": {:,} → {:,} tokens".format(*sizes) if sizes else ""),
        "trigger": "before the import",
        "sizes": sizes,
        "program": program,
        "summary": body_of(event),
    }


def _spans(seqs: Sequence[int]) -> list[list[int]]:
    """The first and last of each run of consecutive numbers."""
    spans: list[list[int]] = []
    for seq in seqs:
        if spans and spans[-1][1] == seq - 1:
            spans[-1][1] = seq
        else:
            spans.append([seq, seq])
    return spans
