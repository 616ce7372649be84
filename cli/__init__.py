"""The `foldline` command. Only the parser is imported until a command runs, so that `--help` is instant."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from .arguments import build_parser

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The words after `foldline`. By default, those of this process.

    Returns:
        The exit code.

    Raises:
        SystemExit: The words are not a command, or they ask for help or the version.
    """
    _open_closed_streams()
    parser = build_parser()
    args = parser.parse_args(argv)
    if "function" not in args:
        parser.print_help()
        return 2
    from .dispatch import dispatch

    return dispatch(args)


def _open_closed_streams() -> None:
    """Treat a closed standard stream as /dev/null. Otherwise the next file to be opened would get its descriptor."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
