"""The command that copies a whole SQLite store."""

from __future__ import annotations

import os
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from anyio import to_thread

from foldline.cli.ui.terminal import out, out_json, progress
from foldline.cli.ui.wording import counted
from foldline.kernel.stores import SQLiteStore
from foldline.kernel.stores.sqlite.backup import back_up

from .opening import existing_store


async def backup(args: Namespace) -> None:
    """`foldline backup`."""
    store, target = existing_store(args.store), Path(os.path.expanduser(args.file))
    if not isinstance(store, SQLiteStore):
        raise ValueError(
            "This command copies SQLite stores. Back up PostgreSQL with its own tool, which is consistent under load: "
            "pg_dump --schema=foldline --format=custom --file=FILE URL"
        )
    if store.path is None:
        raise ValueError("A store in memory has nothing to copy. Name a file with --store.")
    if args.file == "-":
        raise ValueError("A backup cannot go to standard output. Give a file's path.")

    # On Ctrl-C the copying is told to stop, and the executor waits for it to remove what it has written.
    cancelled = threading.Event()
    with progress("Copying"), ThreadPoolExecutor(1) as executor:
        copying = executor.submit(back_up, store.path, target, replace=args.force, cancelled=cancelled.is_set)
        try:
            sessions = await to_thread.run_sync(copying.result, abandon_on_cancel=True)
        except FileExistsError as error:
            raise ValueError(f"{error} Choose another path, or pass --force to replace it.") from None
        finally:
            cancelled.set()

    size = target.stat().st_size
    if args.json:
        out_json({"file": str(target), "sessions": sessions, "bytes": size})
    else:
        out(f"Copied {counted(sessions, 'session')} to {target} ({size / 1e6:,.1f} MB).")
