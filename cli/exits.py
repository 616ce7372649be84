"""The command's exit codes."""

from enum import IntEnum


class Exit(IntEnum):
    """How a command ended."""

    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    NOT_FOUND = 3
    DAMAGED = 4
    BUSY = 5
    UNFINISHED = 6
    INTERRUPTED = 130  # This and the next are what a shell reports for the signal.
    BROKEN_PIPE = 141
