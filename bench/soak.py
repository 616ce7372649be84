"""What the two soaks share: a private store, the workers on it, and the audit of their notes against its logs."""

import argparse
import json
import multiprocessing
import sqlite3
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import anyio

from foldline.kernel import CorruptLog, RuntimeKernel
from foldline.runtime import (
    AssistantMessage,
    CheckpointRecorded,
    ToolResult,
    TurnEnded,
    TurnStarted,
    UserMessage,
    remaining_events,
)
from tests.support.postgres import Cluster, sql

from . import soak_worker

CHECKS = {
    "event": "acknowledged events missing or changed",
    "turn": "acknowledged turns lost",
    "doubled": "requests logged twice",
    "interleaved": "events outside their turn",
    "corrupt": "logs that do not verify",
    "invalid": "invalid requests",
    "twice": "unsafe calls run twice",
    "unlogged": "calls run but not logged",
    "fork": "acknowledged forks missing or changed",
    "steer": "steering lost or doubled",
    "rewind": "rewinds lost",
    "redact": "redacted text still there",
    "error": "unexpected errors",
}

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__, "trio", "anyio._backends._trio", "anyio._backends._asyncio"])


class Rig:
    def __init__(self, stack, store, sabotage):
        self._stack, self._sabotage = stack, sabotage
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.cluster = stack.enter_context(Cluster()) if store == "postgres" else None
        self.folder = folder / "store"  # Tools read and copy all that is in it.
        self.folder.mkdir()
        self.spec = self.cluster.url if self.cluster else str(self.folder / "sessions.db")
        self._path = folder / "notes"
        self._file = stack.enter_context(self._path.open("a+b"))
        self._notes, self._unfinished = defaultdict(list), b""
        self.facts = Counter()

    def start(self, seed, method, *arguments):
        """A worker process, with its `busy` counts. It runs on trio if `seed` is odd, and else on asyncio."""
        busy = _processes.RawArray("i", len(soak_worker.PHASES))
        setup = self.spec, self._path, seed, busy, self._sabotage
        process = _processes.Process(target=soak_worker.main, args=(setup, method, *arguments))
        process.start()
        process.busy = busy
        self._stack.callback(end, process)
        return process

    def finish(self, process):
        process.join(600)
        if process.exitcode != 0:
            self._notes["error"].append([f"a worker hung or crashed (exit code {process.exitcode})"])

    def visit(self):
        """Open and close a SQLite store as another program would. If it seems unused, SQLite deletes its log."""
        if not self.cluster:
            with closing(sqlite3.connect(self.spec)) as db:
                db.execute("SELECT count(*) FROM sqlite_master").fetchall()

    def notes(self):
        """All that the workers have written down so far, by kind."""
        *lines, self._unfinished = (self._unfinished + self._file.read()).split(b"\n")
        for line in lines:
            kind, *fields = json.loads(line[max(line.rfind(b'["'), 0) :])  # A kill can cut the note before short.
            self._notes[kind].append(fields)
        return self._notes

    def audit(self):
        """What each check found wrong."""
        if self._sabotage:
            self._damage()
        found, notes = defaultdict(list), self.notes()
        logs = anyio.run(self._read, found)
        forks = {name: logs.pop(name) for name in list(logs) if name.startswith("fork-")}
        found["fork"] = [new for old, new, count in notes["forked"] if forks.get(new) != logs.get(old, [])[:count]]
        self._audit_meddling(logs, notes, found)
        logged = [event for log in logs.values() for event in log]
        prints = {(name, event.seq, soak_worker.fingerprint(event)) for name, log in logs.items() for event in log}
        found["event"] = [note for note in notes["event"] if tuple(note) not in prints]
        answers = {(name, *answer) for name, log in logs.items() for answer in _answers(log, found["interleaved"])}
        found["turn"] = [note for note in notes["answered"] if tuple(note) not in answers or note[1] not in note[2]]
        # A turn's id is free again after a rewind, so a retry may then log its request anew.
        standing = [event for log in logs.values() for event in remaining_events(log)]
        requests = Counter(each.text for each in standing if isinstance(each, UserMessage) and each.kind == "request")
        found["doubled"] = [text for text, count in requests.items() if count > 1]
        runs = Counter(map(tuple, notes["ran"]))
        again = [call for call, count in runs.items() if count > 1]
        found["twice"] = [call for call in again if call[0] != "look"]
        replies = [event for event in logged if isinstance(event, AssistantMessage)]
        calls = {(call.name, json.loads(call.arguments)["ticket"]) for reply in replies for call in reply.calls}
        found["unlogged"] = list(runs.keys() - calls)
        found["invalid"], found["error"] = notes["invalid"], notes["error"]
        self.facts.update(
            {
                "events logged": len(logged),
                "turns acknowledged": len(notes["answered"]),
                "turns interrupted": sum(isinstance(e, TurnEnded) and e.status == "interrupted" for e in logged),
                "folds": sum(isinstance(event, CheckpointRecorded) for event in logged),
                "calls run": len(runs),
                "  that read or copied the store": sum(name in ("grep", "copy") for name, _ in runs),
                "  that forked the process": sum(name == "fork" for name, _ in runs),
                "calls closed as unknown": sum(isinstance(e, ToolResult) and "unknown" in e.text for e in logged),
                "safe calls run again": len(again) - len(found["twice"]),
            }
        )
        return found

    def _audit_meddling(self, logs, notes, found):
        events = [(name, event) for name, log in logs.items() for event in log]
        said = Counter((name, event.text) for name, event in events if isinstance(event, UserMessage))
        found["steer"] = [note for note in notes["steered"] if said[tuple(note)] != 1]
        rewinds = Counter(name for name, event in events if event.type == "rewound")
        found["rewind"] = list(Counter(name for (name,) in notes["rewound"]) - rewinds)
        if notes["redacted"]:
            kept = repr(events).encode() + b"".join(path.read_bytes() for path in self.folder.iterdir())
            found["redact"] = [note for note in notes["redacted"] if note[1].encode() in kept]
        for kind in "forked", "stopped", "steered", "rewound", "redacted":
            if notes[kind]:
                self.facts[f"times a session was {kind}"] = len(notes[kind])

    async def _read(self, found):
        logs = {}
        async with RuntimeKernel(store=self.spec) as kernel:
            for session in await kernel.list_sessions(limit=1_000_000, subagents=True):
                try:
                    logs[session.session_id] = await kernel.read_events(session.session_id)
                    await kernel.verify_session(session.session_id)
                except CorruptLog as error:
                    found["corrupt"].append(str(error))
        return logs

    def _damage(self):
        """In a way that leaves the events readable, so that the other checks fail for reasons of their own."""
        if self.cluster:
            sql(self.spec, "UPDATE foldline.events SET label = 'wrong' WHERE seq = 3")
        else:
            with closing(sqlite3.connect(self.spec)) as db, db:
                db.execute("UPDATE events SET label = 'wrong' WHERE place = 1 << 32 | 3")


def _answers(log, strays):
    """Each completed turn's request and answer. An event outside the bounds of its turn goes into `strays`."""
    running, requests, replies = None, {}, {}
    for event in log:
        match event:
            case TurnStarted():
                strays += [event] * bool(running)
                running = event.turn_id
            case TurnEnded() if event.turn_id == running:
                running = None
                if event.status == "completed":
                    yield requests.get(event.turn_id), replies.get(event.turn_id)
            case UserMessage(kind="request") | AssistantMessage() if event.turn_id == running:
                (requests if isinstance(event, UserMessage) else replies)[running] = event.text
            case UserMessage(kind="request") | AssistantMessage():
                strays.append(event)
            case ToolResult() if running and event.turn_id != running:
                strays.append(event)


def end(process):
    process.kill()
    process.join()


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--store", choices=["sqlite", "postgres"], action="append", help="both, by default")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sabotage", action="store_true", help="break the workers and the store, so that checks fail")
    return parser


def run(soak, arguments, checks):
    """Soak each store, print the table, and exit with 1 if a check found anything."""
    columns, failed = {}, False
    for store in arguments.store or ["sqlite", "postgres"]:
        with ExitStack() as stack:
            rig = Rig(stack, store, arguments.sabotage)
            soak(rig, arguments)
            found = rig.audit()
        columns[store] = dict(rig.facts) | {f"check: {CHECKS[check]}": len(found[check]) for check in checks}
        for check in filter(found.get, checks):
            failed = True
            print(f"{store}: {CHECKS[check]}, such as {found[check][0]!r:.200}", file=sys.stderr)
    print(f"{'':48}", *(f"{store:>9}" for store in columns))
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    for label in sorted(labels, key=lambda label: label.startswith("check")):
        print(f"{label:48}", *(f"{column.get(label, 0):9,}" for column in columns.values()))
    sys.exit(failed)
