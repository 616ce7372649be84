"""Reads the transcripts of other agents as events that `RuntimeKernel.import_messages` takes.

Whatever holds text in a file is imported, reported in `Transcript.notes`, or refused with `TranscriptError`.

`source` turns the file into JSON records, and `reader` tells their format. Each format has a module, which adds events
to a `Draft` with the help of `messages` and `blocks`.
"""

from .reader import read_transcript
from .source import TranscriptError
from .transcript import Summary, Transcript

__all__ = ["Summary", "Transcript", "TranscriptError", "read_transcript"]
