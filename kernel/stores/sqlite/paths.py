"""Tells the path of a store from the other things that people pass as one."""

from __future__ import annotations

import os
import re
from pathlib import Path

from foldline.kernel.stores.base import StoreError

_PASSWORD = r"""(^|[\s;&?,{(/'"])(\w*password|passwd|pwd)['"]?\s*(=|:\s)"""
_KEYWORD = r"""^['"\s]*(host|hostaddr|dbname|user|port|service|server|database|data source|dsn)\s*="""
_UNLESS_A_FILE = r"(?!\S*\.(db|sqlite3?)$)"  # As in `user=7/sessions.db`.

# These may hold a password, so they must become neither a file's name nor part of an error.
_NOT_PATHS = (
    (f"(?i){_PASSWORD}|{_KEYWORD}{_UNLESS_A_FILE}", "a connection string"),
    (r"://|^[^/]*\b(postgres|postgresql|sqlite)(\+\w+)?:/|^file:", "a URL"),
    (r"^[^/:@]+:[^/]*@|^[^/:]+:/[^/:@]+:[^/]*@", "an address with a password"),
    (r"^(\$\w+|\$\{\w+\}|\$\(\w+\))$", "a variable that was not expanded"),
    (r"(?i)^\s*:?memory:\s*$|^\s*:memory\s*$", "a misspelling of ':memory:'"),
    (r"[\x00-\x1f]", "text with a line break or a control character"),
)


def store_path(given: str | os.PathLike[str]) -> Path | None:
    """The absolute path that `given` names, or `None` for `":memory:"`.

    Raises:
        StoreError: It is plainly not a path. The error does not repeat it.
    """
    text = os.fspath(given)
    if text == ":memory:":
        return None
    if not text.strip():
        raise StoreError("The store's path is empty. Give a file's path, or ':memory:'.")
    for pattern, what in _NOT_PATHS:
        if re.search(pattern, text) and not os.path.isfile(text):  # A store that exists keeps opening.
            raise StoreError(
                f"The store looks like {what}, not a file's path. Give a path such as sessions.db, ':memory:', "
                "or a PostgreSQL URL such as postgresql://user@host/database."
            )
    return Path(os.path.expanduser(text)).resolve()  # `Path.expanduser` raises for a name such as `~draft.db`.
