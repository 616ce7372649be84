"""Reads records as a transcript, and sums one up."""

import json
import tempfile
from pathlib import Path

from foldline.cli.transcripts import read_transcript
from foldline.runtime.log.events import Rewound


def read(*lines):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "t").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return read_transcript(Path(folder, "t"))


def outline(transcript):
    """Each message's kind and text, and each rewind's first message."""
    return [
        ("rewound", m.first) if isinstance(m, Rewound) else (getattr(m, "kind", m.type.split("_")[0]), m.text)
        for m in transcript.messages
    ]


def noted(transcript, words):
    return sum(int(note.rpartition(" ")[2]) for note in transcript.notes if words in note)
