"""The commands that only look: sessions, show, context, search and verify."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Sequence
from typing import IO

import anyio
from msgspec.structs import asdict

from foldline.cli.ui.terminal import note, out, out_json, progress, safe_json
from foldline.cli.ui.wording import body_of, counted, fullness, kind_of, local_time, title_of
from foldline.kernel import Context, CorruptLog, Hit, RuntimeKernel
from foldline.kernel.history.index import indexed_through
from foldline.kernel.history.reader import PAGE, LogReader
from foldline.runtime.log.events import Event

from .opening import all_sessions, beside, existing_session, existing_store

_STYLES = {"user": "bold cyan", "assistant": "bold green", "result": "bold blue", "error": "bold red"}


async def sessions(args: Namespace) -> None:
    async with RuntimeKernel(store=existing_store(args.store)) as kernel:
        found = await all_sessions(kernel)
    if args.json:
        out_json(found)
    elif not found:
        note("The store has no sessions.")
    else:
        width = min(max(len("SESSION"), *(len(info.session_id) for info in found)), 48)
        out(f"{'SESSION':{width}}  {'EVENTS':>9}  UPDATED", "bold")
        for info in found:
            out(f"{info.session_id:{width}}  {info.events:>9,}  {local_time(info.updated_at)}")


async def events_between(kernel: RuntimeKernel, session_id: str, after: int, last: int) -> AsyncIterator[Event]:
    for start in range(after, last, PAGE):
        for event in await kernel.read_events(session_id, after=start, limit=min(PAGE, last - start)):
            yield event


async def write_array(file: IO[bytes], events: AsyncIterator[Event]) -> None:
    separator = b""
    file.write(b"[")
    async for event in events:
        file.write(separator + safe_json(event))
        separator = b",\n"
    file.write(b"]\n")


async def show(args: Namespace) -> None:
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
    async with existing_session(args) as (kernel, _):
        with progress("Rebuilding the context"):
            seen = await kernel.read_context(args.session, args.at)
    if args.json:
        out_json(seen)
    else:
        out(str(seen))
        note(f"\n{size_line(seen)}")


def size_line(seen: Context) -> str:
    facts = [fullness(seen.tokens, seen.context_window), counted(len(seen.messages), "message")]
    facts += [f"events 1-{seen.checkpoint.coverage.boundary} folded"] if seen.checkpoint else []
    facts += [counted(len(seen.pins), "pin")] if seen.pins else []
    return f"After event {seen.seq}: {', '.join(facts)}."


async def search(args: Namespace) -> None:
    async def watch() -> None:
        while (indexed := await indexed_through(LogReader(store, args.session))) < length:
            move_on(f"Indexing, which is done once: {indexed:,} of {length:,} events")
            await anyio.sleep(1)

    store = existing_store(args.store)
    async with existing_session(args, store=store) as (kernel, length):
        with progress("Searching") as move_on:
            async with beside(watch):
                hits = await kernel.search_history(args.session, " ".join(args.query), args.limit)
    if args.json:
        out_json(hits)
    else:
        print_hits(hits)


def print_hits(hits: Sequence[Hit]) -> None:
    for hit in hits:
        out(f"#{hit.seq} {hit.role}", _STYLES.get(hit.role, _STYLES["result"]))
        out(f"{hit.text.strip()}\n")
    if not hits:
        note("Nothing matches.")


async def verify(args: Namespace) -> None:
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
