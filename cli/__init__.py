"""The `foldline` command. Only the parser is imported until a command runs, so that `--help` is instant."""

from __future__ import annotations

from collections.abc import Sequence

from .arguments import build_parser

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    parser = build_parser()
    args = parser.parse_args(argv)
    if "function" not in args:
        parser.print_help()
        return 2
    from .dispatch import dispatch

    return dispatch(args)
