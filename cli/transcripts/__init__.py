"""Reads the transcripts of other agents as messages that `RuntimeKernel.import_messages` takes."""

from .reader import read_transcript
from .source import TranscriptError
from .transcript import Summary, Transcript

__all__ = ["Summary", "Transcript", "TranscriptError", "read_transcript"]
