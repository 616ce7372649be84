"""Throwaway PostgreSQL databases, and throwaway servers for whatever must restart one."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg


def sql(url, statement, *arguments):
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement, arguments or None)
        return cursor.fetchall() if cursor.description else []


@contextmanager
def scratch_database(server_url):
    name = f"foldline_{uuid.uuid4().hex}"
    sql(server_url, f"CREATE DATABASE {name}")
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        sql(server_url, f"DROP DATABASE {name} WITH (FORCE)")


def server_programs():
    """The folder that holds `pg_ctl`, or None. Debian keeps it off the PATH."""
    found = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
    return found and Path(found).parent


class Cluster:
    """A private server on loopback."""

    def __enter__(self):
        self._folder = tempfile.mkdtemp(prefix="foldline-postgres-")
        self._user = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.
        if self._user:
            shutil.chown(self._folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._run("initdb", "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8")
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "start", "--log=log", f"--options={options}")

    def crash(self):
        """Stop with no checkpoint, so that the next start must recover."""
        self._run("pg_ctl", "stop", "--mode=immediate")

    def _run(self, program, *arguments):
        command = [server_programs() / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)
