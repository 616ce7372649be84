"""Ways to look at a SQLite store as another program would."""

import sqlite3
from contextlib import closing


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def files(folder):
    """Reading them also drops this process's POSIX locks on them."""
    return {file.name: file.read_bytes() for file in folder.iterdir()}
