"""How a checkpoint's room is divided between its summary and its ledger."""

from __future__ import annotations

from foldline.runtime.log.ledger import Ledger
from foldline.runtime.sizing.tokens import count_tokens

from .render import render_ledger

MAX_CHECKPOINT_TOKENS = 8000
"""The most room that a checkpoint is given, however large the window."""


def ledger_share(summarize: object, room: int) -> int:
    """The part of a checkpoint's `room` that is kept for the ledger, unless the summary is itself the ledger."""
    return 0 if getattr(summarize, "writes_ledger", False) else min(room // 3, 2000)


def ledger_beside(summary: str, ledger: Ledger, share: int, spare: int, room: int) -> str:
    """The ledger's text, shortened if the summary has left less than twice its `share` of the `spare` tokens."""
    return render_ledger(ledger, max(min(share, (spare - count_tokens(summary)) // 2), 0)) if share else ""
