"""Throwaway PostgreSQL databases, and throwaway servers for whatever must restart one."""

import os
import shutil
import socket
import subprocess
import tempfile
import threading
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from select import select
from urllib.parse import urlsplit

import anyio
import psycopg

_USER = "postgres" if os.geteuid() == 0 else None  # The servers refuse to run as root.

# The rows of pg_stat_activity for the connections that stores have to the current database.
CONNECTIONS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'foldline'"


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


def drop_connections(url):
    """End the connections that stores have to this database, and wait until they have gone."""
    pids = [pid for pid, _ in sql(url, f"SELECT pid, pg_terminate_backend(pid) {CONNECTIONS}")]
    sql(url, "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE pid = ANY (%s)", pids)


def session_locks(url):
    """How many sessions are locked in this database."""
    ours = "locktype = 'advisory' AND classid::bigint < 1 << 30 AND datname = current_database()"
    return sql(url, f"SELECT count(*) FROM pg_locks JOIN pg_database ON oid = database WHERE {ours}")[0][0]


async def eventually(holds):
    """Wait for something that happens in a server, which has no event to wait on."""
    with anyio.fail_after(20):
        while not holds():
            await anyio.sleep(0.01)


def server_programs():
    """The folder that holds `pg_ctl`, or None. Debian keeps it off the PATH."""
    found = max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None) or shutil.which("pg_ctl")
    return found and Path(found).resolve().parent


class Cluster:
    """A private server on loopback, with some settings. With `standby_of` it is a replica of another."""

    def __init__(self, *settings, standby_of=None):
        self._settings, self._primary = settings, standby_of

    def __enter__(self):
        self._folder, self.port = _private_folder(), _free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        if self._primary:
            self._run("pg_basebackup", "-R", "--checkpoint=fast", "--no-sync", f"--dbname={self._primary.url}")
        else:
            self._run("initdb", "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8")
        self.start()
        return self

    def __exit__(self, *_):
        if Path(self._folder, "data/postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        options += "".join(f" -c {setting}" for setting in self._settings)
        self._run("pg_ctl", "start", "--log=log", f"--options={options}")

    def crash(self):
        """Stop with no checkpoint, so that the next start must recover."""
        self._run("pg_ctl", "stop", "--mode=immediate")

    def stop(self):
        """Stop in good order, after the standbys have caught up."""
        self._run("pg_ctl", "stop", "--mode=fast")

    def promote(self):
        self._run("pg_ctl", "promote")

    def _run(self, program, *arguments):
        command = [server_programs() / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._folder, user=_USER, check=True, stdout=subprocess.DEVNULL)


def pgbouncer_program():
    return shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")


@contextmanager
def pgbouncer(url, *settings):
    """A private PgBouncer before the database at `url`. It gives the pooled URL."""
    folder, port, server = _private_folder(), _free_port(), urlsplit(url)
    Path(folder, "users").write_text('"postgres" ""')
    lines = ["[databases]", f"* = host=127.0.0.1 port={server.port}", "[pgbouncer]", "listen_addr = 127.0.0.1"]
    lines += [f"listen_port = {port}", "unix_socket_dir =", "auth_type = trust", "auth_file = users", *settings]
    Path(folder, "pgbouncer.ini").write_text("\n".join(lines))
    command = [pgbouncer_program(), "pgbouncer.ini"]
    with subprocess.Popen(command, cwd=folder, user=_USER, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("process up" in line for line in process.stderr)
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield url.replace(f":{server.port}", f":{port}")
        finally:
            process.kill()
            shutil.rmtree(folder)


class Relay:
    """Stands before a database, as a network that can fail.

    Attributes:
        url: The database's URL through the relay.
        cut_at: Cut the connection at the next request that holds these bytes.
        deliver: Whether that request still reaches the server, so that only its reply is lost.
        flowing: While it is clear, connections are accepted and nothing is carried.
    """

    def __init__(self, url):
        self.cut_at = None
        self.deliver = True
        self.flowing = threading.Event()
        self.flowing.set()
        self._pairs, self._forgotten = [], []
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = urlsplit(url).port
        self.url = url.replace(f":{port}", f":{self._listener.getsockname()[1]}")
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.flowing.set()
        for end in [self._listener, *(end for pair in self._pairs for end in pair)]:
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def reset_clients(self):
        """End every connection for its client, while the server goes on believing in it."""
        self._forgotten = self._pairs.copy()
        for client, _ in self._forgotten:
            with suppress(OSError):
                client.shutdown(socket.SHUT_WR)

    def _accept(self, port):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                self._pairs.append(pair := (client, socket.create_connection(("127.0.0.1", port))))
                threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, client, server):
        with suppress(OSError, ValueError):
            while data := (source := select([client, server], [], [])[0][0]).recv(65536):
                self.flowing.wait()
                if (client, server) in self._forgotten:
                    return
                if source is client and self.cut_at and self.cut_at in data:
                    self.cut_at = None
                    if self.deliver:
                        server.sendall(data)
                        server.recv(65536)
                    break
                (server if source is client else client).sendall(data)
        if (client, server) not in self._forgotten:
            client.close()
            server.close()


def _private_folder():
    folder = tempfile.mkdtemp(prefix="foldline-postgres-")
    if _USER:
        shutil.chown(folder, _USER)
    return folder


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]
