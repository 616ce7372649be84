"""Where a server is, and how to speak of it and of its failures without showing a password."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from foldline.kernel.stores.base import StoreError

# With the keepalives, the client gives up on a host that has died after 25 s.
_DEFAULTS: dict[str, Any] = {
    "application_name": "foldline",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}
_ADVICE: dict[type, str] = {
    errors.DiskFull: " Nothing was written. Free some space and try again.",
    errors.OutOfMemory: " If many turns run at once, raise the server's max_locks_per_transaction.",
    errors.InsufficientPrivilege: " The role must own the schema foldline, or be allowed to create it.",
}
# A refused connection has no error code. These are the words of PostgreSQL and of PgBouncer.
_FULL = re.compile(r"too many (clients|connections)|connection slots|no more connections allowed")
_EACH_HOST = re.compile(r"^- host: .*?hostaddr: \S+: (?:connection failed: )?(.*)", re.MULTILINE)

_UNESCAPED_PASSWORD = re.compile(r"\w+://([^/?]*@[^/?]*@|[^/?]*/[^?]*@)")
_MISPLACED_PASSWORD = re.compile(r"(password|pwd)\s*=|://|:.*@", re.IGNORECASE)


class Address:
    """A `postgresql://` URL or a libpq keyword string.

    Attributes:
        name: The hosts, ports and database, which are fit to show.
        as_given: The connection string. If it lists several hosts, it picks the one that takes writes.
        primary: The same, but it never accepts a server that is read-only.
    """

    def __init__(self, address: str) -> None:
        given = _parse(address)
        place = ":".join(given[part] for part in ("host", "port") if part in given)
        self.name = f"postgresql://{place}/{given.get('dbname', '')}"
        settings = _DEFAULTS | given | {"client_encoding": "utf8"}
        self.primary = make_conninfo(**settings | {"target_session_attrs": "read-write"})
        hosts = given.get("host") or given.get("hostaddr") or os.environ.get("PGHOST", "")
        picks_primary = "," in hosts and given.get("target_session_attrs", "any") == "any"
        self.as_given = self.primary if picks_primary else make_conninfo(**settings)

    def explain(self, error: Exception) -> StoreError:
        """The error to give a caller for what the driver raised."""
        return StoreError(f"The store {self.name} failed: {reason(error)}.{_ADVICE.get(type(error), '')}")


def reason(error: Exception) -> str:
    """What went wrong, in one line. The later lines of a server's message are left out, since they can quote a row."""
    first = str(error).partition("\n")[0]
    for_each_host = [] if getattr(error, "sqlstate", None) else _EACH_HOST.findall(str(error))
    text = "; ".join(for_each_host) or first
    return text + (". Raise the server's max_connections, or run fewer workers" if is_full(error) else "")


def is_full(error: Exception) -> bool:
    """Whether a connection was refused because the server has all that it allows."""
    return bool(_FULL.search(str(error)))


def _parse(address: str) -> dict[str, Any]:
    with suppress(psycopg.Error, UnicodeError):  # Their messages quote the address.
        given: dict[str, Any] = conninfo_to_dict(address)
        # A slip in the syntax puts the password, or its end, in a field that errors show.
        shown = [given.get(field, "") for field in given.keys() - {"password", "sslpassword"}]
        if not (
            _UNESCAPED_PASSWORD.match(address)
            or any(map(_MISPLACED_PASSWORD.search, shown))
            or not re.fullmatch(r"[\d, ]*", given.get("port", ""))
        ):
            return given
    raise StoreError(
        "The PostgreSQL address is malformed. Write postgresql://user:password@host:port/database, with any @, / or % "
        "in a part percent-encoded, or else host=... dbname=... password='...' with spaces between."
    )
