"""Runs a command, and turns whatever ends it into one line and an exit code."""

from __future__ import annotations

import codecs
import io
import os
import sys
from argparse import Namespace
from pkgutil import resolve_name

import anyio

from foldline.cli.ui.terminal import complain
from foldline.kernel import CorruptLog, FoldlineError, NotFound, SessionBusy

from .exits import Exit
from .transcripts import TranscriptError

_CODES = (
    (NotFound, Exit.NOT_FOUND),
    (CorruptLog, Exit.DAMAGED),
    (SessionBusy, Exit.BUSY),
    ((ValueError, TranscriptError), Exit.BAD_INPUT),
)


def dispatch(args: Namespace) -> int:
    """Run the command that `args` names, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An ASCII locale, as in a bare container or cron, is one that nobody chose.
        encoding = "utf-8" if codecs.lookup(sys.stdout.encoding).name == "ascii" else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        code = anyio.run(resolve_name(f"{__package__}.{args.function}"), args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return Exit.BROKEN_PIPE
    except (FoldlineError, ValueError, OSError) as error:
        try:
            sys.stdout.flush()
        except OSError:  # The trouble is standard output itself, as on a full disk.
            _discard_output()
        complain(error)
        return next((code for kinds, code in _CODES if isinstance(error, kinds)), Exit.FAILED)
    return int(code or Exit.DONE)


def _discard_output() -> None:
    """Python flushes once more as it exits, and would print that this failed too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
