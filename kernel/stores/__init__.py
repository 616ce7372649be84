"""Where logs are kept. `Store` is the protocol, and `contract` holds the checks that any store must pass."""

from __future__ import annotations

import os
import re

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


# Two or more of libpq's `keyword=value` pairs, or one whose keyword is surely libpq's. A path such as
# `user=7/sessions.db` is neither, and nor is another library's `Host=db;Password=...`, which SQLiteStore refuses.
_SERVER = "host|hostaddr|dbname|service"
_LIBPQ_KEYWORDS = re.compile(
    rf"""\s*(?: ({_SERVER}) \s*= (?! .* \.(db|sqlite3?) $) [^;]* $
              | ({_SERVER}|user|port) \s*=\s* [^\s;]* \s+ [a-z_]+ \s*=
              | [a-z_]+ \s*= .* \s ({_SERVER}|user|port) \s*= )""",
    re.VERBOSE | re.DOTALL,
)
_URL_SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")


def open_store(spec: str | os.PathLike[str] | Store) -> Store:
    """The store that `spec` names. It is not open yet.

    Args:
        spec: A SQLite file's path, `":memory:"`, a PostgreSQL URL, a libpq string such as `"host=db dbname=app"`,
            or a store, which is returned as it is.

    Raises:
        StoreError: `spec` is text that names no store. The error does not repeat it, as it may hold a password.
        TypeError: `spec` is none of these types.
    """
    if not isinstance(spec, str | os.PathLike):
        if not hasattr(spec, "own"):
            raise TypeError(f"A store is a path, ':memory:', a PostgreSQL URL or a Store, not {type(spec).__name__}.")
        return spec
    if not isinstance(spec, str) or os.path.isfile(spec):
        return SQLiteStore(spec)
    url = _URL_SCHEME.match(spec)
    if url and url[1] not in ("postgresql", "postgres"):
        raise StoreError(f"No store has {url[1]}:// URLs. Give a SQLite file's path, ':memory:' or postgresql://...")
    if url or _LIBPQ_KEYWORDS.match(spec):
        return PostgresStore(spec)
    return SQLiteStore(spec)
