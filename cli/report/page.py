"""Fills the page's template. The script in it draws the chart and the log from data, and sets only text."""

from __future__ import annotations

import base64
import hashlib
import shlex
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from foldline.cli.ui.terminal import safe
from foldline.cli.ui.wording import TRIGGERS, body_of, counted, fold_line, kind_of, summary_of, title_of
from foldline.kernel import Audit, CorruptLog
from foldline.runtime.log.events import AgentConfigured, CheckpointRecorded, Event, Message, ResultsPruned

from .history import History, Shrink, trace


def render_report(session_id: str, events: Sequence[Event], audit: Audit | CorruptLog) -> bytes:
    """`events` is the log from its start, up to any damage that `audit` names."""
    files = resources.files(__package__) / "templates"
    page, style, script = ((files / f"report.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js"))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters.update(visible=safe, hash=_hash, counted=counted)
    history = trace(events)
    shrinks = [_shrink(shrink) for shrink in history.shrinks]
    data = {
        "session": shlex.quote(session_id),
        "events": [(kind_of(e), safe(title_of(e)), e.at, safe(body_of(e))) for e in events],
        "steps": [(s.seq, s.asked_at, s.tokens, s.cached, s.estimated, s.window, *s.marks) for s in history.steps],
        "shrinks": [{key: each[key] for key in ("seq", "kind", "step", "sizes", "spans", "kept")} for each in shrinks],
    }
    return (
        environment.from_string(page)
        .render(
            session_id=session_id,
            audit=audit,
            verified=isinstance(audit, Audit),
            models=list(dict.fromkeys(event.model for event in events if isinstance(event, AgentConfigured))),
            figures=_figures(events, history),
            estimated=sum(step.estimated for step in history.steps),
            shrinks=shrinks,
            data=data,
            style=style,
            script=script,
        )
        .encode()
    )


def _hash(source: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"


def _figures(events: Sequence[Event], history: History) -> dict[str, str]:
    sent = sum(step.tokens for step in history.steps if not step.estimated)
    cached = sum(step.cached for step in history.steps)
    return {
        "Messages": f"{sum(isinstance(event, Message) for event in events):,}",
        "Steps": f"{len(history.steps):,}",
        "Folds": f"{sum(isinstance(shrink.event, CheckpointRecorded) for shrink in history.shrinks):,}",
        "Prunes": f"{sum(isinstance(shrink.event, ResultsPruned) for shrink in history.shrinks):,}",
        "Peak tokens": f"{max((step.tokens for step in history.steps), default=0):,}",
        "From cache": f"{cached / sent:.0%}" if sent else "unknown",
    }


def _shrink(shrink: Shrink) -> dict[str, Any]:
    event, replaced = shrink.event, shrink.replaced
    fold = event if isinstance(event, CheckpointRecorded) else None
    sizes = (event.tokens_before, event.tokens_after) if isinstance(event, CheckpointRecorded | ResultsPruned) else ()
    return {
        "seq": event.seq,
        "at": event.at,
        "kind": "fold" if fold else "prune" if isinstance(event, ResultsPruned) else "failed",
        "line": fold_line(event),
        "trigger": TRIGGERS[event.trigger],
        "step": shrink.step,
        "sizes": sizes,
        "count": len(replaced),
        "spans": [(replaced[0], replaced[-1])] if fold and replaced else [(seq, seq) for seq in replaced],
        "kept": fold.checkpoint.carried if fold else (),
        "fold": fold,
        "summary": summary_of(fold) if fold else "",
    }
