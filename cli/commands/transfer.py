"""The commands that move a session into or out of a file: import, export and report."""

from __future__ import annotations

import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from anyio import from_thread, to_thread

from foldline.cli.transcripts import read_transcript
from foldline.cli.ui.terminal import note, out, out_json, progress, safe_json
from foldline.cli.ui.wording import counted
from foldline.kernel import Audit, CorruptLog, InvalidCall, RuntimeKernel
from foldline.kernel.ids import check_id
from foldline.kernel.stores import open_store
from foldline.runtime.log.events import Event, Message

from .opening import existing_session, length_of, store_in_a_shell
from .reading import events_between, write_array


async def import_(args: Namespace) -> None:
    """`foldline import`. The whole file is read before anything is stored."""
    store, session_id = open_store(args.store), check_id(args.session, "session id")
    with progress(f"Reading {args.file}") as move_on:
        transcript = await to_thread.run_sync(read_transcript, args.file, abandon_on_cancel=True)
        count = sum(isinstance(message, Message) for message in transcript.messages)
        messages = counted(count, "message")
        move_on(f"Storing {messages}")
        async with RuntimeKernel(store=store) as kernel:
            if events := len(transcript.log):
                await kernel.import_events(session_id, transcript.log)
            elif await length_of(store, session_id) and not args.append:
                raise InvalidCall(f"Session {session_id!r} exists already. Choose another id, or pass --append.")
            else:
                events = await kernel.import_messages(session_id, transcript.events)
    if args.json:
        facts = {"format": transcript.format, "messages": count, "events": events}
        out_json({"session_id": session_id, **facts, "notes": transcript.notes})
        return
    out(f"Imported {messages} ({transcript.format}) into {session_id!r}, as {counted(events, 'event')}.")
    for line in transcript.notes:
        out(f"  {line}")


async def export(args: Namespace) -> None:
    """`foldline export`."""
    async with existing_session(args) as (kernel, length):
        with _output(args) as file:
            events = events_between(kernel, args.session, 0, length)
            if args.format == "openai-chat":
                messages = await kernel.export_messages(args.session)
                file.write(b"[" + b",\n".join(map(safe_json, messages)) + b"]\n")
            elif args.json:
                await write_array(file, events)
            else:
                async for event in events:
                    file.write(safe_json(event) + b"\n")
    if args.output != "-":
        written = counted(len(messages), "message") if args.format == "openai-chat" else counted(length, "event")
        note(f"Wrote {written} to {args.output}.")


async def report(args: Namespace) -> None:
    """`foldline report`. A damaged log is shown up to the damage, and the command then fails."""
    from foldline.cli.report import PagedLog, Subject, write_report

    def read(after: int, limit: int) -> list[Event]:
        return from_thread.run(partial(kernel.read_events, args.session, after=after, limit=limit))

    if args.json and args.output == "-":
        raise ValueError("The page and --json cannot share standard output. Give -o a file.")
    audit: Audit | CorruptLog
    async with existing_session(args) as (kernel, length):
        with _output(args) as file:
            try:
                audit = await kernel.verify_session(args.session)
            except CorruptLog as damage:
                audit = damage
            sound = audit.events if isinstance(audit, Audit) else audit.seq - 1
            subject = Subject(args.session, store_in_a_shell(args.store), max(length, sound), audit)
            await to_thread.run_sync(write_report, file, subject, PagedLog(sound, read), abandon_on_cancel=True)
    if args.json:
        out_json({"session_id": args.session, "file": args.output, "events": sound, "ok": isinstance(audit, Audit)})
    elif args.output != "-":
        out(f"Wrote the report of {counted(sound, 'event')} to {args.output}.")
    if isinstance(audit, CorruptLog):
        raise audit


@contextmanager
def _output(args: Namespace) -> Iterator[IO[bytes]]:
    """Where `-o` points. A file appears whole or not at all, and only its owner can read it, as with the store."""
    if args.output == "-":
        yield sys.stdout.buffer
        return
    given = Path(args.output)
    path, store = given.resolve(), Path(os.path.expanduser(args.store)).resolve()
    if str(path) in (str(store), f"{store}-wal", f"{store}-shm", f"{store}-owners"):
        raise ValueError(f"{given} belongs to the store. Give -o another file.")
    if given.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot write {given}: {'it is a folder' if given.is_dir() else 'there is no such folder'}.")
    with progress(f"Writing {given}"):
        if given.exists() and not given.is_file():  # A pipe or a device must not be replaced.
            with given.open("wb") as file:
                yield file
            return
        with tempfile.TemporaryDirectory(prefix=".foldline-", dir=path.parent) as folder:
            draft = Path(folder, "draft")
            draft.touch(0o600)
            with draft.open("wb") as file:
                yield file
            os.replace(draft, path)
