"""The commands that only look: sessions, show, context, search and verify."""

from __future__ import annotations

import shlex
import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Sequence
from typing import IO

import anyio
from msgspec.structs import asdict

from foldline.cli.ui.tasks import beside
from foldline.cli.ui.terminal import note, out, out_json, progress, safe_json
from foldline.cli.ui.wording import body_of, counted, fullness, kind_of, local_time, title_of
from foldline.kernel import Context, CorruptLog, Hit, RuntimeKernel, SessionInfo
from foldline.kernel.history.index import indexed_through
from foldline.kernel.history.reader import PAGE, LogReader
from foldline.runtime.ledger.excerpts import shorten
from foldline.runtime.log.events import Event

from .opening import existing_session, existing_store

_WIDEST_ID, _WIDEST_VALUE = 48, 60  # Characters in the table of sessions.
_STYLES = {"user": "bold cyan", "assistant": "bold green", "result": "bold blue", "error": "bold red"}


async def sessions(args: Namespace) -> None:
    """`foldline sessions`."""
    if len(where := dict(args.where)) < len(set(args.where)):
        raise ValueError("--where gives one key two values, and a session must match every --where.")
    found: list[SessionInfo] = []
    async with RuntimeKernel(store=existing_store(args.store)) as kernel:
        while page := await kernel.list_sessions(
            after=found[-1] if found else "",
            limit=min(args.limit - len(found), PAGE) if args.limit else PAGE,
            where=where,
            status=args.status,
            order="recent" if args.recent else "id",
            subagents=args.subagents,
        ):
            found += page
    if args.json:
        out_json(found)
    elif found:
        _print_sessions(found)
    else:
        note("No session matches." if where or args.status else "The store has no sessions.")


def _print_sessions(found: list[SessionInfo]) -> None:
    width = min(max(len("SESSION"), *(len(info.session_id) for info in found)), _WIDEST_ID)
    status_width = max(len("STATUS"), *(len(info.status) for info in found))
    heading = f"{'SESSION':{width}}  {'EVENTS':>9}  {'UPDATED':19}  {'STATUS':{status_width}}"
    out(f"{heading}  METADATA" if any(info.metadata for info in found) else heading.rstrip(), "bold")
    for info in found:
        metadata = " ".join(
            f"{key}={shlex.quote(shorten(value, _WIDEST_VALUE))}" for key, value in info.metadata.items()
        )
        facts = f"{info.events:>9,}  {local_time(info.updated_at)}  {info.status or '-':{status_width}}"
        out(f"{info.session_id:{width}}  {facts}  {metadata}".rstrip())


async def events_between(kernel: RuntimeKernel, session_id: str, after: int, last: int) -> AsyncIterator[Event]:
    """The events after `after` and up to `last`, read a page at a time."""
    for start in range(after, last, PAGE):
        for event in await kernel.read_events(session_id, after=start, limit=min(PAGE, last - start)):
            yield event


async def write_array(file: IO[bytes], events: AsyncIterator[Event]) -> None:
    """Write events as one JSON array, without holding them all."""
    separator = b""
    file.write(b"[")
    async for event in events:
        file.write(separator + safe_json(event))
        separator = b",\n"
    file.write(b"]\n")


async def show(args: Namespace) -> None:
    """`foldline show`."""
    async with existing_session(args) as (kernel, length):
        after = max(length - args.last, 0) if args.last else args.after
        events = events_between(kernel, args.session, after, min(length, after + (args.limit or length)))
        if args.json:
            await write_array(sys.stdout.buffer, events)
            return
        async for event in events:
            heading = f"#{event.seq} {title_of(event)} · {local_time(event.at / 1000)}"
            out(heading, _STYLES.get(kind_of(event), "bold magenta" if kind_of(event) == "fold" else "dim"))
            out(f"{body}\n" if (body := body_of(event)) else "")


async def context(args: Namespace) -> None:
    """`foldline context`."""
    async with existing_session(args) as (kernel, _):
        with progress("Rebuilding the context"):
            seen = await kernel.read_context(args.session, args.at)
    if args.json:
        out_json(seen)
    else:
        out(str(seen))
        note(f"\n{size_line(seen)}")


def size_line(seen: Context) -> str:
    """How large a view is, and what it holds, in one line."""
    facts = [fullness(seen.tokens, seen.context_window), counted(len(seen.messages), "message")]
    facts += [f"events 1-{seen.checkpoint.coverage.boundary} folded"] if seen.checkpoint else []
    facts += [counted(len(seen.pins), "pin")] if seen.pins else []
    return f"After event {seen.seq}: {', '.join(facts)}."


async def search(args: Namespace) -> None:
    """`foldline search`."""

    async def watch() -> None:
        while (indexed := await indexed_through(LogReader(store, args.session))) < length:
            move_on(f"Indexing, which is done once: {indexed:,} of {length:,} events")
            await anyio.sleep(1)

    store = existing_store(args.store)
    async with existing_session(args, store=store) as (kernel, length):
        with progress("Searching") as move_on:
            async with beside(watch):
                query = " ".join(args.query)
                hits = await kernel.search_history(args.session, query, args.limit, include_rewound=args.rewound)
    if args.json:
        out_json(hits)
    else:
        print_hits(hits)


def print_hits(hits: Sequence[Hit]) -> None:
    """Print each hit under its number, speaker and time."""
    for hit in hits:
        when = f" · {local_time(hit.at / 1000)}" if hit.at else ""
        out(f"#{hit.seq} {hit.speaker or hit.role}{when}", _STYLES.get(hit.role, _STYLES["result"]))
        out(f"{hit.text.strip()}\n")
    if not hits:
        note("Nothing matches.")


async def verify(args: Namespace) -> None:
    """`foldline verify`."""
    async with existing_session(args) as (kernel, length):
        try:
            with progress(f"Verifying {counted(length, 'event')}"):
                audit = await kernel.verify_session(args.session)
        except CorruptLog as damage:
            if args.json:
                out_json({"ok": False, "session_id": args.session, "seq": damage.seq, "error": str(damage)})
            raise
    if args.json:
        out_json({"ok": True, **asdict(audit)})
    else:
        out(str(audit))
