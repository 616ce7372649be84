"""Where logs are kept. `Store` is the protocol, and `contract` holds the checks that any store must pass."""

from __future__ import annotations

import os
import re
from typing import cast

from .base import EMPTY, Blob, Head, HeadMoved, NotScrubbed, Rewrite, Row, SessionInfo, Store, StoreError
from .postgres.store import PostgresStore
from .sqlite.store import SQLiteStore

__all__ = [
    "EMPTY",
    "Blob",
    "Head",
    "HeadMoved",
    "NotScrubbed",
    "PostgresStore",
    "Rewrite",
    "Row",
    "SQLiteStore",
    "SessionInfo",
    "Store",
    "StoreError",
    "open_store",
]


def open_store(spec: str | os.PathLike[str] | Store) -> Store:
    """The store that `spec` names: a file's path, `":memory:"`, a PostgreSQL URL, or a store. It is not open yet."""
    if not isinstance(spec, str | os.PathLike):
        if not hasattr(spec, "own"):
            raise TypeError(f"A store is a path, ':memory:', a PostgreSQL URL or a Store, not {type(spec).__name__}.")
        return spec
    url = re.match(r"([A-Za-z][\w+.-]*)://", spec) if isinstance(spec, str) else None
    if not url:
        return cast(Store, SQLiteStore(spec))
    if url[1] in ("postgresql", "postgres"):
        return cast(Store, PostgresStore(os.fspath(spec)))
    raise StoreError(f"No store has {url[1]}:// URLs. Give a SQLite file's path, ':memory:' or postgresql://...")
