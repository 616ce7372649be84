"""Picks out of any text the words that cannot be guessed again: paths, identifiers, ids and proper names."""

from __future__ import annotations

import re

from .terms import UNSPACED

LONGEST = 160

# Every repeat is possessive or bounded, so no text makes these backtrack.
_WORD = rf"[^\W{UNSPACED}]++"
_COMPOUND = re.compile(rf"(?:[~.]{{0,2}}/|--|[.@#])?{_WORD}(?:(?:://|::|/[.@]|[-./@\\]){_WORD})*+")
_WORDS = re.compile(_WORD)
_SEGMENTS = re.compile(r"[^/\\]++")
_ESCAPES = re.compile(r"\\[nrt](?![\w.-]{0,40}\\[^nrt\"\\])|\x1b\[[\d;]{0,20}m")
_QUOTED = re.compile(
    rf'`([^`\s]{{3,40}})`|[「『“《]([^\n「」『』“”《》]{{2,24}})[」』”》]|"([{UNSPACED}][^"\n]{{1,24}})"'
)
_PROPER = re.compile(r"(?<=[a-z,:=(<{|] |[ (][\"'(<{])[A-Z][a-z]{2,24}+\b")


def _is_name(word: str) -> bool:
    if not 3 <= len(word) <= LONGEST:
        return False
    if word.isalpha():
        return not word[1:].islower() and word.lower() != word
    if word.isdigit():
        return len(word) > 4
    return len(word) > 3 and not word.replace(".", "", 1).lstrip("#").isdigit()


def _pieces(compound: str) -> list[str]:
    return [compound, *_SEGMENTS.findall(compound), *_WORDS.findall(compound)]


def names_in(text: str) -> dict[str, float]:
    """Each name, with how surely it is one, from 0 to 1. A path gives its file name too, and `a.b` gives `b`."""
    text = _ESCAPES.sub(" ", text)
    found = dict.fromkeys(_PROPER.findall(text), 0.3)
    found.update((quoted[quoted.lastindex or 0], 0.7) for quoted in _QUOTED.finditer(text))
    for compound in dict.fromkeys(_COMPOUND.findall(text)):
        if compound.isalnum():
            if _is_name(compound):
                found[compound] = 1.0
        else:
            found.update((piece, 1.0) for piece in _pieces(compound) if _is_name(piece))
    return found


def spelled_out(text: str) -> set[str]:
    """All that a reader of `text` has seen whole, be it a name or not."""
    return {piece for compound in _COMPOUND.findall(text) for piece in _pieces(compound)}
