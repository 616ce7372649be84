"""A transcript file as JSON values, each of which can be traced to its line."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from foldline.runtime.errors import FoldlineError
from foldline.runtime.log.content import clean

MAX_BYTES = 1_000_000_000
MAX_DEPTH = 100

TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_GAP = re.compile(r"[\s\ufeff]*+")  # Files that were joined together have a BOM in the middle.
_PUNCTUATION = re.compile(r"[\s,:]*+")
_BREAK = re.compile(r"[^\n]*+[\r\n]*+")
_decode = json.JSONDecoder().raw_decode


class TranscriptError(FoldlineError):
    """The file is no transcript that can be read. `line` is where the trouble is, or 0 for the whole file."""

    def __init__(self, path: Path, line: int, problem: str) -> None:
        super().__init__(f"Cannot read {path}{f', line {line}' if line else ''}: {problem}.")
        self.line = line


class Record(NamedTuple):
    """A value, reached by the keys and indexes in `route` from the one that starts at the character `start`."""

    value: Any
    start: int
    route: tuple[str | int, ...] = ()

    def child(self, key: str | int) -> Record:
        """The value under a key or at an index."""
        return Record(self.value[key], self.start, (*self.route, key))

    def children(self) -> Iterator[Record]:
        """The items of a list."""
        return map(self.child, range(len(self.value)))


class Source:
    """JSON and JSON Lines are both a run of values. `torn` is the last line's number if it was cut short."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = self._read().rstrip("\0 \t\r\n")
        self.records: list[Record] = []
        self.torn = 0
        at = self._skip(_GAP, 0)
        while at < len(self.text):
            try:
                value, end = _decode(self.text, at)
            except json.JSONDecodeError as error:
                if not self._is_torn(at, error):
                    raise self._syntax_error(at, error) from None
                self.torn = error.lineno
                break
            except RecursionError:
                raise TranscriptError(path, self._line(at), TOO_DEEP) from None
            except ValueError:
                raise TranscriptError(path, self._line(at), "it has a number with thousands of digits") from None
            self.records.append(Record(value, at))
            at = self._skip(_GAP, end)

    def _read(self) -> str:
        try:
            if (size := self.path.stat().st_size) > MAX_BYTES:
                raise TranscriptError(self.path, 0, f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
            data = self.path.read_bytes()
            return data.decode(json.detect_encoding(data))
        except OSError as error:
            raise TranscriptError(self.path, 0, error.strerror or str(error)) from None
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding)
            if not error.object[error.end :].strip():
                return before + "\ufffd"  # The file was cut inside a character.
            problem = f"it is not valid {error.encoding.upper()}. Save the file as UTF-8"
            raise TranscriptError(self.path, before.count("\n") + 1, problem) from None

    def _skip(self, pattern: re.Pattern[str], at: int) -> int:
        match = pattern.match(self.text, at)
        return match.end() if match else at

    def _line(self, at: int) -> int:
        return self.text.count("\n", 0, at) + 1

    def _is_torn(self, at: int, error: json.JSONDecodeError) -> bool:
        """Whether this is the last of several lines, and sound as far as it goes."""
        rest = self.text[error.pos :]
        ran_out = error.msg.startswith("Unterminated") or (len(rest) <= len(r"\u0000") and "}" not in rest)
        return ran_out and bool(self.records) and self.text[at] == "{" and self.text.find("\n", at) < 0

    def _syntax_error(self, at: int, error: json.JSONDecodeError) -> TranscriptError:
        line = error.lineno
        # A line that stops short is only found out on the next. Indented lines are the inside of one value.
        if self.text.startswith("{", at) and self.text.startswith("{", self._skip(_BREAK, at)):
            line = self._line(at)
        where = f"column {error.colno}" if line == error.lineno else f"line {error.lineno}"
        problem = f"it is not valid JSON ({error.msg.removesuffix(' at')} at {where}). Mend or remove that line"
        return TranscriptError(self.path, line, problem)

    def error(self, record: Record, problem: str) -> TranscriptError:
        """An error that names the line of `record`."""
        if record.route and isinstance(record.route[-1], int):
            problem = f"in item {record.route[-1] + 1}, {problem}"
        return TranscriptError(self.path, self.line_of(record), problem)

    def line_of(self, record: Record) -> int:
        """The line on which `record` starts. This parses what comes before it again, so use it sparingly."""
        at = record.start
        for step in record.route:
            # Keys and values are passed over alike. The one that is wanted follows its key, or `step` others.
            at, passed = self._skip(_PUNCTUATION, at + 1), 0
            while passed != step:
                value, end = _decode(self.text, at)
                at, passed = self._skip(_PUNCTUATION, end), passed + 1
                if isinstance(step, str) and passed % 2 and value == step:
                    break
        return self._line(at)


def canonical(value: Any, depth: int = 0) -> Any:
    """`value` with its keys in order and its text fit to store, so that how a file was saved makes no difference."""
    if isinstance(value, str):
        return clean(value)
    if depth >= MAX_DEPTH and isinstance(value, dict | list):
        raise ValueError(TOO_DEEP)
    if isinstance(value, dict):
        return {clean(key): canonical(value[key], depth + 1) for key in sorted(value)}
    if isinstance(value, list):
        return [canonical(item, depth + 1) for item in value]
    return value
