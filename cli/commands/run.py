"""`foldline run`: one turn. The reply goes to standard output, and all else to standard error."""

from __future__ import annotations

import shlex
import sys
from argparse import Namespace

from anyio import to_thread

from foldline.cli.exits import Exit
from foldline.cli.ui.conversation import Conversation, fold_notice, unfinished
from foldline.cli.ui.keyboard import Keyboard
from foldline.cli.ui.terminal import note, out_json
from foldline.cli.ui.wording import Fold
from foldline.kernel import RuntimeKernel, TurnFailed

from .attachments import read_attachment
from .opening import agent_from, length_of, open_kernel, session_for, store_for


async def run(args: Namespace) -> Exit:
    """`foldline run`."""
    agent, store = agent_from(args), store_for(args)
    prompt = await to_thread.run_sync(sys.stdin.read, abandon_on_cancel=True) if args.prompt == "-" else args.prompt
    attachments = [read_attachment(name) for name in args.attach]
    async with open_kernel(agent, store) as kernel:
        session_id = await session_for(args, kernel)
        if args.session is None:
            note(f"Session {session_id}")
        keyboard = Keyboard() if sys.stdin.isatty() else None
        talk = Conversation(kernel, session_id, await length_of(store, session_id), keyboard, silent=args.json)
        try:
            turn = await talk.take_turn([prompt, *attachments] if attachments else prompt)
        except TurnFailed as failure:
            if args.json:
                out_json(failure.turn)
            raise
        if not turn:
            note("Stopped. The session is kept.")
            return Exit.INTERRUPTED
        if args.json:
            out_json(turn)
        sys.stdout.flush()
    async with RuntimeKernel(store=store) as kernel:  # A fold may have followed the turn, and closing waited for it.
        for event in await kernel.read_events(session_id, after=talk.seen):
            if isinstance(event, Fold):
                note(*fold_notice(event))
    if turn.status == "completed":
        return Exit.DONE
    chat = shlex.join(["foldline", "chat", "-s", session_id])
    note(f"{unfinished(turn)} To go on, type /resume in `{chat}`, with the same options.", "yellow")
    return Exit.UNFINISHED
