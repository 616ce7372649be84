"""Tells the user what an import skipped or mended."""

from __future__ import annotations

from collections import Counter, defaultdict

from .source import Record, Source

_MOST_EXAMPLES = 6
_LONGEST_NAME = 40


class Notes:
    """Counts how often each thing happened, and remembers where."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._counts: Counter[str] = Counter()
        self._examples: defaultdict[str, dict[str, Record]] = defaultdict(dict)

    def count(self, note: str, times: int = 1) -> None:
        """Count `note`, which is a sentence about a kind of thing, such as "Repeated lines, skipped"."""
        self._counts[note] += times

    def point(self, note: str, name: str, record: Record) -> None:
        """Count `note`, and have it say at which line the key or type `name` first occurs."""
        self.count(note)
        if len(self._examples[note]) <= _MOST_EXAMPLES:
            self._examples[note].setdefault(name[:_LONGEST_NAME], record)

    def lines(self) -> list[str]:
        """A line for each note, which ends with its count."""
        return [f"{note}{self._where(note)}: {count:,}" for note, count in self._counts.items() if count]

    def _where(self, note: str) -> str:
        examples = [f'"{name}" at line {self._source.line_of(at)}' for name, at in self._examples[note].items()]
        if len(examples) > _MOST_EXAMPLES:
            examples[-1] = "and others"
        return f" ({', '.join(examples)})" if examples else ""
