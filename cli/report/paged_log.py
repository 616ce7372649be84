"""A stored log as a sequence, so that a report needs memory for a few pages of it and not for all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import overload

from foldline.runtime.log.events import Event

_PAGE = 200  # Events.
_PAGES_KEPT = 2  # Enough to look back at the last step from the start of a page.


class PagedLog(Sequence[Event]):
    """The first `length` events of a log. `read(after, limit)` fetches some of them."""

    def __init__(self, length: int, read: Callable[[int, int], Sequence[Event]]) -> None:
        self._length = length
        self._page = lru_cache(_PAGES_KEPT)(lambda page: read(page * _PAGE, min(_PAGE, length - page * _PAGE)))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Event]:
        return map(self.__getitem__, range(self._length))

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | Sequence[Event]:
        if isinstance(index, slice):
            return [self[place] for place in range(self._length)[index]]
        page, place = divmod(range(self._length)[index], _PAGE)
        return self._page(page)[place]
