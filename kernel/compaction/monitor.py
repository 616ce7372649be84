"""The overflow monitor: counts tokens beside the turn, never in its way, and says when the soft mark is passed."""

from __future__ import annotations

from collections.abc import Sequence

from foldline.kernel.counting import count, counted_view
from foldline.kernel.ports import Look, SessionPort
from foldline.runtime.compaction.cut import pressure_on
from foldline.runtime.sizing.size import Size


async def is_fold_due(port: SessionPort, look: Look, streaming: Sequence[str]) -> bool:
    """`streaming` is the text of the reply in progress, which is emptied once that reply is in the view."""
    reply = Size.of(["".join(streaming)])
    await count([reply])
    view = await counted_view(port)
    load, marks = pressure_on(view, look.folding.budget(view))
    return load + (reply.tokens() if streaming else 0) > marks.soft
