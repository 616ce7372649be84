"""How a checkpoint's room is divided between its summary and its ledger.

The summary is written first, within the room less `ledger_share`. The ledger then takes what the summary has left.
"""

from __future__ import annotations

from foldline.runtime.log.ledger import Ledger
from foldline.runtime.sizing.tokens import count_tokens

from .render import render_ledger

MAX_CHECKPOINT_TOKENS = 8000
"""The most room that a checkpoint is given, however large the window. Every later request pays for it."""

_LONGEST_SUMMARY = 4000  # Tokens. It leaves the ledger a full page of the largest checkpoint.


def ledger_share(summarize: object, room: int) -> int:
    """The tokens that are kept for the ledger, however long the summary.

    Args:
        summarize: The summarizer. One whose `writes_ledger` is true needs no ledger beside it, and gets all the room.
        room: The checkpoint's room, in tokens.
    """
    return 0 if getattr(summarize, "writes_ledger", False) else max(room // 3, room - _LONGEST_SUMMARY)


def ledger_beside(summary: str, ledger: Ledger, share: int, spare: int, room: int) -> str:
    """The text of the ledger that is shown beside `summary`.

    Args:
        summary: The summary as it was written, which may be shorter or longer than was asked for.
        ledger: The ledger of all that the checkpoint covers.
        share: From `ledger_share`. The ledger keeps this much beside a summary that overran, as far as `spare` allows.
        spare: The most that the checkpoint can take before the fold gains nothing.
        room: What the checkpoint should take.
    """
    if not share:
        return ""
    written = count_tokens(summary)
    # Beyond its room, a checkpoint takes only half of what is spare, so that the fold is still worth making.
    beyond_room = min(share, (spare - written) // 2)
    return render_ledger(ledger, max(min(room, spare) - written, beyond_room))
