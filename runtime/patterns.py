"""Regular expressions that are compiled when they are first used.

Compiling those of the ledger, of search and of masking would take a third of the time that importing Foldline does, and
many programs never fold, search or fail.
"""

from __future__ import annotations

import re
from typing import AnyStr, cast


class _Lazy:
    def __init__(self, source: str | bytes, flags: int) -> None:
        self._source, self._flags = source, flags

    def __getattr__(self, name: str) -> object:
        value = getattr(re.compile(self._source, self._flags), name)
        setattr(self, name, value)  # From now on it is found without this method.
        return value


def regex(source: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """As `re.compile`. Use the result through its own methods, since the functions of `re` do not take it."""
    return cast("re.Pattern[AnyStr]", _Lazy(source, flags))
