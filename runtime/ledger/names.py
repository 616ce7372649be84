"""Picks out of any text the words that cannot be guessed again: paths, identifiers, ids and proper names."""

from __future__ import annotations

import math
import re
from collections import Counter

from foldline.runtime.search.terms import UNSPACED

LONGEST = 160

# Every repeat is possessive or bounded, so no text makes these backtrack.
_WORD = rf"[^\W{UNSPACED}]++"
_COMPOUND = re.compile(rf"(?:[~.]{{0,2}}/|--|[@#]|(?<![^\s\"'`])\.)?{_WORD}(?:(?:://|::|/[.@]|[-./@\\]){_WORD})*+")
_WORDS = re.compile(_WORD)
_SEGMENTS = re.compile(r"[^/\\]++")
_QUANTITY = re.compile(r"\d{1,4}+(?:\.\d++)?[a-z]{0,2}")
_FILE = re.compile(r"[\w-]++\.[a-z]{1,4}+")
_HYPHENATED = re.compile(r"[A-Za-z][a-z]*+(?:-[a-z]++)++")
_ESCAPES = re.compile(r"\\[nrt](?![\w.-]{0,40}\\[^nrt\"\\])|\x1b\[[\d;]{0,20}m")
_QUOTED = re.compile(
    rf'`([^`\s(]{{3,40}})`|[「『“《]([^\n「」『』“”《》]{{2,24}})[」』”》]|"([{UNSPACED}][^"\n]{{1,24}})"'
)
_PROPER = re.compile(r"(?<=[a-z,:=(<{|] |[ (][\"'(<{])[A-Z][a-z]{2,24}+\b")


def _sureness(word: str) -> float:
    """How surely `word` is a name that could not be put together again from others. An identifier has 1."""
    if not 3 <= len(word) <= LONGEST:
        return 0
    if word.isalpha():
        return 0 if word[1:].islower() or word.lower() == word else 0.5 if word.isupper() else 1
    if _QUANTITY.fullmatch(word):
        return 0.1
    if _HYPHENATED.fullmatch(word):
        return 0.3
    if "/" in word or "@" in word:
        return 1.5
    return 1 if "." not in word else 0.5 if _FILE.fullmatch(word) else 0.25


def _thrift(word: str) -> float:
    """A long name takes the room of several short ones."""
    return math.sqrt(12 / min(max(len(word), 8), 30))


def names_in(text: str) -> dict[str, float]:
    """Each name, weighted by its uses and by how surely it is one. A path gives its parts too, and so does `a.b`."""
    text = _ESCAPES.sub(" ", text)
    found = dict.fromkeys(_PROPER.findall(text), 0.15)
    found.update((quoted[quoted.lastindex or 0], 0.4) for quoted in _QUOTED.finditer(text))
    uses = Counter(_COMPOUND.findall(text))
    for compound, count in [(compound, count) for compound, count in uses.items() if not compound.isalnum()]:
        for piece in _SEGMENTS.findall(compound) + _WORDS.findall(compound) if len(compound) <= 4 * LONGEST else ():
            uses[piece] += count * (piece != compound) / 2
    for word, count in uses.items():
        if sure := _sureness(word):
            found[word] = sure * _thrift(word) * max(count, 1) ** 0.85
    return found


def spelled_out(text: str) -> set[str]:
    """All that a reader of `text` has seen whole: each compound, and each run of the words in it."""
    seen = set()
    for compound in _COMPOUND.findall(text):
        spans = [word.span() for word in _WORDS.finditer(compound)][:24]
        seen.add(compound)
        seen.update(compound[start:end] for start in [0, *(start for start, _ in spans)] for _, end in spans)
    return seen
