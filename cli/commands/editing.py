"""The commands that change a store: compact, fork, redact and delete."""

from __future__ import annotations

import sys
from argparse import Namespace

from anyio import to_thread
from msgspec.structs import asdict

from foldline.cli.exits import Exit
from foldline.cli.ui.tasks import beside
from foldline.cli.ui.terminal import note, out, out_json, progress
from foldline.cli.ui.wording import counted
from foldline.kernel import Agent, RuntimeKernel
from foldline.runtime.log.checkpoint import ContextCompactionOutcome
from foldline.runtime.provider import model_name
from foldline.runtime.updates import FoldProgress

from .opening import existing_session, provider_from


async def compact(args: Namespace) -> Exit:
    """`foldline compact`."""
    provider = provider_from(args)
    async with existing_session(args, Agent(provider) if provider else None) as (kernel, length):
        if not provider:
            unused = ", which takes no --focus" if args.focus else ""
            note(f"No --model was given, so this uses the extractive summarizer{unused}.")
        outcome = await fold(kernel, args.session, length, args.focus)
    if args.json:
        out_json({**asdict(outcome), "summarizer": model_name(provider) if provider else "extractive"})
    else:
        out(str(outcome))
    return Exit.FAILED if outcome.kind == "failed" else Exit.DONE


async def fold(kernel: RuntimeKernel, session_id: str, length: int, focus: str | None) -> ContextCompactionOutcome:
    """Fold a session of `length` events, and show each stage."""

    async def watch() -> None:
        async with kernel.follow(session_id, after=length, forever=True) as updates:
            async for update in updates:
                if isinstance(update, FoldProgress):
                    move_on(f"Folding: {update.stage}")

    with progress("Folding: measuring") as move_on:
        async with beside(watch):
            return await kernel.compact_session(session_id, focus=focus)


async def fork(args: Namespace) -> None:
    """`foldline fork`."""
    async with existing_session(args) as (kernel, _):
        with progress("Copying"):
            events = await kernel.fork_session(args.session, args.new_session, args.at)
    if args.json:
        out_json({"session_id": args.new_session, "forked_from": args.session, "events": events})
    else:
        out(f"Copied {counted(events, 'event')} of {args.session!r} to {args.new_session!r}.")


async def redact(args: Namespace) -> None:
    """`foldline redact`. It names the forks that still hold the text, and never prints the text itself."""
    async with existing_session(args) as (kernel, _):
        text = await _secret_text() if args.text in (None, "-") else args.text
        with progress("Redacting"):
            redaction = await kernel.redact(args.session, text)
    if args.json:
        out_json(redaction)
        return
    out(str(redaction))
    if redaction.forks:
        note("A fork is a session of its own. Run `foldline redact` on each of them too.", "yellow")


async def _secret_text() -> str:
    if sys.stdin.isatty():
        from foldline.cli.ui.keyboard import Keyboard

        text = await Keyboard().answer("The text to erase for good: ", hidden=True)
    else:  # `echo` adds a newline, and an editor may add a byte-order mark.
        text = (await to_thread.run_sync(sys.stdin.read, abandon_on_cancel=True)).lstrip("\ufeff").strip()
    if not text:
        raise ValueError("No text was given, so nothing was redacted.")
    return text


async def delete(args: Namespace) -> Exit:
    """`foldline delete`. It asks first, if there is a terminal to ask on."""
    async with existing_session(args) as (kernel, length):
        what = f"{args.session!r} and its {counted(length, 'event')}"
        if sys.stdin.isatty() and not args.yes:
            from foldline.cli.ui.keyboard import Keyboard

            if (await Keyboard().answer(f"Delete {what} for good? [y/N] ") or "").lower() not in ("y", "yes"):
                note("Nothing was deleted.")
                return Exit.FAILED
        with progress("Deleting"):
            await kernel.delete_session(args.session)
    if args.json:
        out_json({"session_id": args.session, "events": length})
    else:
        out(f"Deleted {what}.")
    return Exit.DONE
