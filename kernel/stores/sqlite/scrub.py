"""Removes from a store's files what has been deleted from its tables, while other connections go on writing.

With `secure_delete`, SQLite zeroes a row that it deletes and a page that it frees. Two kinds of copy outlast that:
old versions of pages in the write-ahead log, and rows that SQLite once moved to another page, which stay behind in
the unused middle of the page that they left. `VACUUM` removes the second kind, but it writes the whole file twice and
no session can commit meanwhile. So the unused middles are zeroed here, in the file. SQLite never reads those bytes,
so a reader sees no change and a crash at any point does no harm.

    1. Alone: empty the log, and keep checkpoints off, so that the database file stands still.
    2. While others commit to the log: go through the whole file.
    3. Alone: empty the log again, and go through the pages that were in it.

The layouts of a page and of the log are those of https://www.sqlite.org/fileformat2.html.
"""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Callable

from .file import SCRUBBING, FileDatabase
from .locks import EXCLUSIVE, Busy

SCRUB_SECONDS = 5  # How long to wait for a backup, or another program, to finish reading.

_OTHER_SCRUB_SECONDS = 600
_RETRY_SECONDS = 0.1  # Each attempt to be alone holds up the writers, so they get time in between.
_PAGES_PER_READ = 256

# A page of a table or an index begins with its type, which gives the size of its header.
_HEADER_BYTES = {0x02: 12, 0x05: 12, 0x0A: 8, 0x0D: 8}
_CELL_COUNT_AND_START = struct.Struct(">3xHH")
_CELL_POINTER_BYTES = 2
# Every other page begins with a page number, in four bytes. Below this, the first of them cannot look like a type.
_MOST_PAGES = min(_HEADER_BYTES) << 24

_LOG_HEADER_BYTES = 32
_FRAME_HEADER_BYTES = 24  # It begins with the number of the page that follows it.


def scrub(database: FileDatabase) -> None:
    """Raises `Busy` if someone goes on reading an old snapshot, which keeps its bytes in the files."""
    with database.file.holding(EXCLUSIVE, SCRUBBING, seconds=_OTHER_SCRUB_SECONDS):
        query = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_auto_vacuum"
        [(page_size, page_count, auto_vacuum)] = database.read(lambda db: db.execute(query).fetchall())
        try:
            # Pages cannot be told apart by their first byte in a file of 128 GB, or in one with pointer maps.
            if auto_vacuum or page_count >= _MOST_PAGES - page_count // 16:  # The margin is for growth meanwhile.
                database.write(lambda db: db.execute("VACUUM"))
                _when_alone(database, lambda: database.checkpoint("TRUNCATE"))
            else:
                _Sweep(database, page_size).run()
        finally:
            database.allow_checkpoints()


def _when_alone(database: FileDatabase, work: Callable[[], None]) -> None:
    deadline = time.monotonic() + SCRUB_SECONDS
    while True:
        try:
            with database.alone():
                return work()
        except Busy:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_RETRY_SECONDS)


class _Sweep:
    def __init__(self, database: FileDatabase, page_size: int) -> None:
        self._database, self._page_size = database, page_size
        self._descriptor = database.file.descriptor
        self._logged: set[int] = set()

    def run(self) -> None:
        db = self._database.db
        try:
            _when_alone(self._database, self._hold_still)
            page_count = os.fstat(self._descriptor).st_size // self._page_size
            for first in range(1, page_count + 1, _PAGES_PER_READ):
                self._zero_unused(first, _PAGES_PER_READ)
            os.fsync(self._descriptor)
            _when_alone(self._database, self._finish)
        finally:
            db.rollback()
            # A cached page would bring its old bytes back. Emptying the log clears every cache but this connection's.
            db.execute("PRAGMA shrink_memory")

    def _hold_still(self) -> None:
        """Empty the log and begin a read, which keeps even other programs from changing the database file."""
        db = self._database.db
        db.rollback()
        self._database.checkpoint("TRUNCATE")
        db.execute("BEGIN")
        db.execute("SELECT count(*) FROM sqlite_master").fetchall()
        if os.path.getsize(self._database.log_path):  # Another program has committed in between.
            raise Busy

    def _finish(self) -> None:
        frame_size = _FRAME_HEADER_BYTES + self._page_size
        with open(self._database.log_path, "rb", buffering=0) as log:
            for frame in range(_LOG_HEADER_BYTES, os.fstat(log.fileno()).st_size, frame_size):
                self._logged.add(int.from_bytes(os.pread(log.fileno(), 4, frame)))
        self._hold_still()
        for page in self._logged - {0}:
            self._zero_unused(page, 1)
        os.fsync(self._descriptor)
        self._database.db.rollback()

    def _zero_unused(self, first: int, count: int) -> None:
        """Zero what lies between the cell pointers and the cells, in `count` pages from the page number `first`.

        Page 1 has only the schema, and its first byte is no type, so it is passed over.
        """
        size = self._page_size
        offset = (first - 1) * size
        pages = os.pread(self._descriptor, count * size, offset)
        for page in range(0, len(pages) - size + 1, size):
            if header := _HEADER_BYTES.get(pages[page]):
                cells, cells_start = _CELL_COUNT_AND_START.unpack_from(pages, page)
                start, end = page + header + cells * _CELL_POINTER_BYTES, page + cells_start
                if start < end <= page + size and not pages.startswith(zeros := bytes(end - start), start):
                    os.pwrite(self._descriptor, zeros, offset + start)
