"""The ids of sessions, turns and approvals."""

from __future__ import annotations

import os
import re

from .errors import InvalidCall


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(8).hex()}"


def check_id(value: str, what: str) -> str:
    if not (isinstance(value, str) and 0 < len(value) <= 512 and value.isprintable()):
        raise InvalidCall(f"A {what} is 1 to 512 printable characters, not {value!r:.80}.")
    return value


def child_id(parent: str, agent_name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", agent_name)
    return check_id(f"{parent}/{name}-{os.urandom(4).hex()}", "sub-agent's session id")


def parent_of(child: str) -> str:
    return child.rpartition("/")[0]
