"""Judges how well one text answers a query, and picks the passage that shows it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import IntEnum
from itertools import islice

from msgspec import Struct

from foldline.runtime.patterns import regex

from .query import Query
from .terms import UNSPACED, place_in, simplify

_BEFORE, _AFTER = 80, 280  # Characters shown around the start of a match.
_PASSAGE = 240  # Characters, or about 40 words, within which terms count as being together.
_PLACES = 100  # Occurrences of a phrase or a term that are looked at.
_IN_WORD = regex(rf"[^\W{UNSPACED}]{{2}}")
_LETTERS = regex("[a-z]{2}")


class Exactness(IntEnum):
    """How a text has the query as a phrase."""

    ABSENT = 0
    INSIDE_A_WORD = 1
    WHOLE = 2
    SAME_CASE = 3


class Match(Struct, frozen=True, gc=False):
    """The characters from `start` to `stop` show the match. `score` sums the rarities of the terms among them."""

    exactness: Exactness
    score: float
    start: int
    stop: int


def _find_phrase(text: str, phrase: str) -> tuple[Exactness, int]:
    """How `text` has `phrase`, and where. Any spaces match any others, since lines are wrapped and indented."""
    best = (Exactness.ABSENT, 0)
    for found in islice(re.finditer(r"\s++".join(map(re.escape, phrase.split())), text), _PLACES):
        start, end = found.span()
        if not (start and _IN_WORD.match(text, start - 1)) and not _IN_WORD.match(text, end - 1):
            return Exactness.WHOLE, start
        best = best if best[0] else (Exactness.INSIDE_A_WORD, start)
    return best


def _occurrences(text: str, letters: str) -> Iterator[int]:
    at = text.find(letters)
    while at >= 0:
        yield at
        at = text.find(letters, at + len(letters))


def _places(text: str, letters: str) -> list[int]:
    """Where a term starts a word. Failing that it is a part of an identifier, whose capitals are gone from `text`."""
    places = list(islice(_occurrences(text, letters), _PLACES))
    return [at for at in places if not (at and _LETTERS.match(text, at - 1))] or places


def _find_terms(text: str, rarities: Mapping[str, float]) -> tuple[float, int]:
    """The score of the passage with the rarest terms, and where it starts."""
    places = sorted((at, term) for term in rarities for at in _places(text, term))
    inside: Counter[str] = Counter()
    best, start, first, score = 0.0, 0, 0, 0.0
    for at, term in places:
        score += 0 if inside[term] else rarities[term]
        inside[term] += 1
        while places[first][0] < at - _PASSAGE:
            gone = places[first][1]
            inside[gone] -= 1
            score -= 0 if inside[gone] else rarities[gone]
            first += 1
        if score > best + 1e-9:  # More than the error of adding and subtracting.
            best, start = score, places[first][0]
    return best, start


def best_match(text: str, query: Query, rarities: Mapping[str, float]) -> Match:
    """Find the query in `text` as a phrase, or else the passage that has most of the terms in `rarities`."""
    exactness, at = _find_phrase(text, query.text)
    score = sum(rarities.values())
    if exactness is Exactness.WHOLE:
        exactness = Exactness.SAME_CASE
    else:
        simple = simplify(text)
        exactness, at = _find_phrase(simple, query.phrase)
        if not exactness:
            score, at = _find_terms(simple, rarities)
        if not (text.isascii() and len(simple) == len(text)):
            at = place_in(text, at)
    # Other scripts take more tokens, and a passage that is cut to fit must still reach the match.
    before = _BEFORE if text[max(at - _BEFORE, 0) : at].isascii() else _BEFORE // 3
    return Match(exactness, score, max(at - before, 0), at + _AFTER + (len(query.text) if exactness else 0))
