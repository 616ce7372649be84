"""Has text tokenized in a thread, so that the pure code can then measure it without holding up the event loop."""

from __future__ import annotations

from collections.abc import Iterable

from anyio import to_thread

from foldline.runtime.sizing.size import Size
from foldline.runtime.sizing.tokens import is_loaded
from foldline.runtime.view.view import View

from .ports import SessionPort

_COUNT_INLINE = 8000  # Bytes that take less time to count than to hand to a thread.


async def count(sizes: Iterable[Size]) -> None:
    todo = [size for size in sizes if not size.counted]
    if not is_loaded() or sum(size.text_bytes for size in todo) > _COUNT_INLINE:
        await to_thread.run_sync(lambda: [size.text_tokens() for size in todo], abandon_on_cancel=True)


async def counted_view(port: SessionPort) -> View:
    """The session's current view, with its text counted."""
    while True:
        view = port.view
        await count(view.total.uncounted())
        if view is port.view:
            return view
