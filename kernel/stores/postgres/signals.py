"""Signals between stores, as NOTIFY and LISTEN.

A notification is text of under 8,000 bytes, so a signal travels as pieces of base64. They are sent in one transaction,
and the server delivers a transaction's notifications together and in order.
"""

from __future__ import annotations

import base64
import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import psycopg
from psycopg import sql

from .connections import Connections, Late, Link, in_background
from .ownership import Ownership

_PIECE_LENGTH = 7_800  # This leaves room in a notification for the sender and the numbers before the piece.
_CHECK_SECONDS = 0.25  # How often the listener checks that the store is still open and on the same server.
_RETRY_SECONDS = (0.05, 1.0)  # The first and the longest pause between attempts to listen.
_ANSWER_SECONDS = 10.0  # For the server to answer LISTEN.


def channel(secret: str, to: str | None) -> str:
    """The channel of one store, or of all.

    Any role can use any channel whose name it knows, so the names come from a secret that is kept in the schema.
    """
    return "foldline_" + hashlib.sha256(f"{secret} {to!r}".encode()).hexdigest()[:32]


def pieces(sender: str, number: int, message: bytes) -> Iterator[str]:
    """The notifications for one signal. `number` keeps them apart from others, since the server merges equal ones."""
    text = base64.b64encode(message).decode()
    starts = range(0, len(text) or 1, _PIECE_LENGTH)
    for place, start in enumerate(starts, 1):
        yield f"{sender} {number} {place} {len(starts)} {text[start : start + _PIECE_LENGTH]}"


class Listener:
    """A thread with a connection of its own, which calls `deliver` with each signal until the store closes.

    Attributes:
        tried: Set once it is listening, or has failed to for the first time.
    """

    def __init__(
        self, connections: Connections, ownership: Ownership, secret: str, deliver: Callable[[bytes], None]
    ) -> None:
        self.tried = threading.Event()
        self._connections = connections
        self._channels = channel(secret, None), channel(secret, ownership.address)
        self._ownership = ownership
        self._deliver = deliver
        self._parts: list[str] = []
        in_background("foldline-listener", self._run)

    def _run(self) -> None:
        connections, pause = self._connections, 0.0
        while not connections.closing.wait(pause):
            if not self._ownership.connected:  # The main connection comes first, if the server has room for only one.
                pause = _RETRY_SECONDS[0]
                continue
            pause = min(max(pause * 2, _RETRY_SECONDS[0]), _RETRY_SECONDS[1])
            with suppress(psycopg.Error, OSError, Late):
                link = connections.configure(connections.connect())
                try:
                    self._subscribe(link)
                    pause = _RETRY_SECONDS[0]
                    while link.generation == connections.generation and not connections.closing.is_set():
                        for notice in link.db.notifies(timeout=_CHECK_SECONDS):
                            self._take_in(notice)
                finally:
                    connections.discard(link)
            self.tried.set()
        self.tried.set()

    def _subscribe(self, link: Link) -> None:
        link.answer_by = time.monotonic() + _ANSWER_SECONDS
        link.db.execute(sql.SQL("LISTEN {}; LISTEN {}").format(*map(sql.Identifier, self._channels)))
        link.answer_by = None
        self.tried.set()

    def _take_in(self, notice: psycopg.Notify) -> None:
        with suppress(ValueError):  # Not a signal.
            sender, _, place, count, text = notice.payload.split(" ")
            if sender == self._ownership.address and notice.channel == self._channels[0]:
                return
            if place == "1":
                self._parts.clear()
            self._parts.append(text)
            if place == count:
                parts, self._parts = self._parts, []
                self._deliver(base64.b64decode("".join(parts)))
