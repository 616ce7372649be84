"""Fixtures for empty stores, and for processes that use them."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from support.postgres import scratch_database, sql

__all__ = ["_database", "database", "path", "spawn", "spec"]


@pytest.fixture(scope="session")
def _database(postgres_url):
    with scratch_database(postgres_url) as url:
        yield url


@pytest.fixture
def database(_database):
    """The URL of an empty PostgreSQL database."""
    sql(_database, "DROP SCHEMA IF EXISTS foldline CASCADE")
    return _database


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sessions.db"


@pytest.fixture(params=["sqlite", "postgres"])
def spec(request):
    """What names an empty store that processes can share."""
    return str(request.getfixturevalue("path" if request.param == "sqlite" else "database"))


@pytest.fixture
def spawn():
    """Start a process that runs the body of an async function, in which `store` is not yet open."""
    with ExitStack() as stack:

        def start(spec, body):
            program = (
                "import anyio, os, sys\n"
                "from foldline.kernel.stores import *\n"
                "from foldline.kernel.stores.contract import *\n"
                f"async def main(store):{body}\n"
                "anyio.run(main, open_store(sys.argv[1]))"
            )
            command = [sys.executable, "-u", "-c", program, str(spec)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start
