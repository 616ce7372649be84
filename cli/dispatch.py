"""Runs a command, and turns whatever ends it into one line and an exit code."""

from __future__ import annotations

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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = anyio.run(resolve_name(f"{__package__}.{args.function}"), args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return Exit.BROKEN_PIPE
    except (FoldlineError, ValueError, OSError) as error:
        complain(error)
        return next((code for kinds, code in _CODES if isinstance(error, kinds)), Exit.FAILED)
    return int(code or Exit.DONE)
