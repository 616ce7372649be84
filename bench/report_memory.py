"""Peak memory of `foldline report`, as a whole process, against the size of the transcript that was imported."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from .commands import run, write_transcript

TARGET = 3


def repeat(transcript: Path, into: Path, megabytes: float) -> None:
    """The transcript over and over. That suits formats whose lines have no ids, such as pi's first and Chat's."""
    data = transcript.read_bytes().rstrip() + b"\n"
    with into.open("wb") as file:
        for _ in range(max(round(megabytes * 1e6 / len(data)), 1)):
            file.write(data)


def measure(source: Path | None, megabytes: float) -> tuple[float, float, float]:
    """The transcript's size and the report's peak memory, in MB, and the report's seconds."""
    with tempfile.TemporaryDirectory() as name:
        transcript = Path(name, "transcript.jsonl")
        if source:
            repeat(source, transcript, megabytes)
        else:
            write_transcript(transcript, max(int(megabytes * 1e6 / 5000), 1), 4450)
        run("import s transcript.jsonl", Path(name))
        seconds, peak = run("report s -o report.html", Path(name))
        return transcript.stat().st_size / 1e6, peak, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transcripts", nargs="*", type=Path, help="real ones, to measure beside a generated one")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[20, 100], help="sizes (default: 20 100)")
    args = parser.parse_args()
    print(f"{'transcript':28}{'MB':>8}{'peak MB':>10}{'ratio':>8}{'seconds':>10}")
    for source in (None, *args.transcripts):
        for megabytes in args.megabytes:
            size, peak, seconds = measure(source, megabytes)
            name, verdict = (
                source.name if source else "generated, with no usage",
                "" if peak <= TARGET * size else "  over",
            )
            print(f"{name:28}{size:>8.0f}{peak:>10.0f}{peak / size:>8.1f}{seconds:>10.1f}{verdict}")


if __name__ == "__main__":
    main()
