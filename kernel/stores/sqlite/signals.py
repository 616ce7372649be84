"""Messages between the processes that share a SQLite store, over Unix sockets and with no server.

Each store that listens has a socket in `/tmp/foldline-<user id>`, a folder that only that user can enter. Its name is
a hash of the database's identity, followed by the store's address. The sockets are not beside the database, because a
socket's path can have only about 100 bytes, and because they would break any code that reads or copies that folder.

A sender keeps one connection to each receiver, and writes each message to it after its length. One thread does all of
the waiting, and sleeps while nothing is sent.
"""

from __future__ import annotations

import hashlib
import os
import re
import socket
import stat
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from selectors import EVENT_READ, EVENT_WRITE, PollSelector

from .forks import in_child, no_fork

_ROOT = Path("/tmp")  # Not $TMPDIR, which can differ between the processes, and be too long.
_LENGTH = struct.Struct(">Q")
_READ_BYTES = 1 << 18
# Messages for a receiver are dropped while it is this far behind, and has taken nothing for this long.
_BACKLOG_BYTES = 8 << 20
_STUCK_SECONDS = 0.5
_FLUSH_SECONDS = 0.25  # How long closing waits for receivers to take what is left.
_ACCEPT_PAUSE_SECONDS = 0.01  # After a sender's connection could not be accepted.
_ADDRESS = re.compile("[0-9a-f]{16}")


def new_address() -> str:
    return os.urandom(8).hex()


def _private_folder() -> Path:
    folder = _ROOT / f"foldline-{os.geteuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a folder that only this user can enter")
    return folder


class _Peer:
    """A connection to a receiver, and what has yet to be written to it."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unsent = bytearray()
        self._written_at = 0.0

    def is_stuck(self) -> bool:
        return len(self.unsent) >= _BACKLOG_BYTES and time.monotonic() - self._written_at >= _STUCK_SECONDS

    def write(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent, getattr(socket, "MSG_NOSIGNAL", 0))]
            self._written_at = time.monotonic()
        except BlockingIOError:
            pass
        except OSError:  # The receiver is gone. The thread sees that too, and closes the connection.
            self.unsent.clear()


class Signals:
    """One open store's end. Making one raises `OSError` if there is nowhere safe for sockets."""

    def __init__(self, database: Path, address: str) -> None:
        status = database.stat()
        self._prefix = hashlib.sha256(f"{status.st_dev} {status.st_ino}".encode()).hexdigest()[:16] + "-"
        self._folder, self._address = _private_folder(), address
        self._deliver: Callable[[bytes], None] = lambda message: None
        self._listener: socket.socket | None = None
        self._peers: dict[str, _Peer] = {}  # By address.
        self._unread: dict[socket.socket, bytearray] = {}  # For each connection from a sender.
        self._closing_at: float | None = None
        self._lock = threading.Lock()  # Guards the peers.
        with no_fork:
            self._alarm, self._bell = socket.socketpair()  # Wakes the thread, to look at what there is to wait for.
            in_child.add(self._close_sockets)
        self._bell.setblocking(False)
        self._thread = threading.Thread(target=self._work, name="foldline-signals", daemon=True)
        self._thread.start()

    def _path(self, address: str) -> str:
        return str(self._folder / f"{self._prefix}{address}")

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            self._bell.send(b"!")

    def listen(self, deliver: Callable[[bytes], None]) -> None:
        """Have `deliver` called, on another thread, with each message."""
        self._deliver = deliver
        path = self._path(self._address)
        with no_fork, socket.socket(socket.AF_UNIX) as listener:
            # A socket that refuses connections is taken for a dead process's, so it gets its name once it listens.
            listener.bind(f"{path}.new")
            listener.listen(socket.SOMAXCONN)
            listener.setblocking(False)
            os.rename(f"{path}.new", path)
            self._listener = listener.dup()
        self._wake()

    def send(self, message: bytes, to: str | None) -> None:
        """Never blocks. What a receiver cannot take at once is left for the thread."""
        frame = _LENGTH.pack(len(message)) + message
        for address in self._others() if to is None else [to]:
            with self._lock:
                peer = self._peers.get(address) or self._connect(address)
                if peer and not peer.is_stuck():
                    idle = not peer.unsent
                    peer.unsent += frame
                    if idle:
                        peer.write()
                        if peer.unsent:
                            self._wake()

    def _others(self) -> list[str]:
        names = []
        with suppress(OSError):
            names = os.listdir(self._folder)
        addresses = [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]
        return [address for address in addresses if address != self._address]

    def _connect(self, address: str) -> _Peer | None:
        with no_fork:
            if _ADDRESS.fullmatch(address) and (connection := _dial(self._path(address))):
                self._peers[address] = _Peer(connection)
                self._wake()
        return self._peers.get(address)

    def close(self) -> None:
        """Stop listening, and wait a moment for what has been sent to be taken."""
        with suppress(OSError):
            os.unlink(self._path(self._address))
        self._closing_at = time.monotonic() + _FLUSH_SECONDS
        self._wake()
        self._thread.join()
        self._close_sockets()

    def _close_sockets(self) -> None:
        with no_fork:
            in_child.discard(self._close_sockets)
            peers = [peer.socket for peer in self._peers.values()]
            for one in self._alarm, self._bell, self._listener, *peers, *self._unread:
                if one:
                    one.close()

    # The thread

    def _work(self) -> None:
        self._clear_dead()
        while self._closing_at is None:
            self._serve(None)
        while any(peer.unsent for peer in self._peers.values()) and time.monotonic() < self._closing_at:
            self._serve(self._closing_at - time.monotonic())

    def _clear_dead(self) -> None:
        """Remove the sockets that this store's dead processes left. Those of other stores are not its business."""
        for address in filter(_ADDRESS.fullmatch, self._others()):
            with no_fork:
                if alive := _dial(self._path(address)):
                    alive.close()

    def _serve(self, seconds: float | None) -> None:
        with PollSelector() as selector:  # It has no descriptor of its own for a forked child to share.
            selector.register(self._alarm, EVENT_READ, partial(self._alarm.recv, _READ_BYTES))
            if self._listener:
                selector.register(self._listener, EVENT_READ, partial(self._accept, self._listener))
            for sender in self._unread:
                selector.register(sender, EVENT_READ, partial(self._read, sender))
            with self._lock:
                for address, peer in self._peers.items():
                    if peer.unsent:
                        selector.register(peer.socket, EVENT_WRITE, partial(self._flush, peer))
                    else:  # A receiver writes nothing, so its end is readable only once it is closed.
                        selector.register(peer.socket, EVENT_READ, partial(self._hang_up, address))
            for key, _ in selector.select(seconds):
                key.data()

    def _accept(self, listener: socket.socket) -> None:
        try:
            with no_fork:
                sender, _ = listener.accept()
                self._unread[sender] = bytearray()
            sender.setblocking(False)
        except OSError:  # Most likely the process is out of descriptors, and trying again at once would spin.
            time.sleep(_ACCEPT_PAUSE_SECONDS)

    def _read(self, sender: socket.socket) -> None:
        try:
            data = sender.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            with no_fork:
                del self._unread[sender]
                sender.close()
            return
        unread = self._unread[sender]
        unread += data
        while len(unread) >= _LENGTH.size and len(unread) >= (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
            self._deliver(bytes(unread[_LENGTH.size : end]))
            del unread[:end]

    def _flush(self, peer: _Peer) -> None:
        with self._lock:
            peer.write()

    def _hang_up(self, address: str) -> None:
        with self._lock, no_fork:
            self._peers.pop(address).socket.close()


def _dial(path: str) -> socket.socket | None:
    """A connection to the socket at `path`, if it takes one at once. If its process is dead, the socket is removed."""
    peer = None
    try:
        peer = socket.socket(socket.AF_UNIX)
        peer.setblocking(False)
        peer.connect(path)
    except OSError as error:
        if peer:
            peer.close()
        if isinstance(error, ConnectionRefusedError):
            with suppress(OSError):
                os.unlink(path)
        return None
    return peer
