"""Judges how well one text answers a query, and picks the passage that shows it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

from msgspec import Struct

from .content import clean
from .terms import UNSPACED, place_in, query_terms, simplify

_LONGEST_QUERY = 1000  # Characters. The rest is ignored.
_BEFORE, _AFTER = 80, 240  # Characters shown around a match.
_PLACES = 200  # Occurrences of each word that are looked at.
_IN_WORD = re.compile(rf"[^\W{UNSPACED}]{{2}}")


class Query(Struct, frozen=True):
    """`exact` and `loose` are terms to look up. `words` are those that a partial match is scored by."""

    text: str
    phrase: str
    exact: list[str]
    loose: list[str]
    words: list[str]

    @classmethod
    def of(cls, query: str) -> Query:
        text = clean(query[:_LONGEST_QUERY]).strip()
        text = text.strip("\"'`“”") or text
        exact, loose = query_terms(text)
        wholes = [term for term in exact if "." not in term and term.removesuffix("s") not in loose]
        return cls(text, simplify(text), exact, loose, [*wholes, *loose])


class Match(Struct, frozen=True, gc=False):
    """`exactness` is 0 without the phrase, 1 with it inside a longer word, 2 with it whole, and 3 in the same case.

    `coverage` weighs the query's words that the text has, and `closeness` those that the passage has.
    """

    exactness: int
    coverage: float
    closeness: float
    offset: int
    passage: str


def _places(text: str, needle: str) -> Iterator[int]:
    at = text.find(needle)
    while at >= 0:
        yield at
        at = text.find(needle, at + len(needle))


def _find_phrase(text: str, phrase: str) -> tuple[int, int]:
    """How exactly, from 0 to 2, `text` has `phrase`, and where."""
    best = (0, 0)
    for at in islice(_places(text, phrase), _PLACES):
        end = at + len(phrase)
        if not (at and _IN_WORD.match(text, at - 1)) and not _IN_WORD.match(text, end - 1):
            return 2, at
        best = best if best[0] else (1, at)
    return best


def _find_words(text: str, weights: Mapping[str, float]) -> tuple[float, float, int]:
    """The weight of the words in `text`, the most that one passage has, and where that starts."""
    places = sorted((at, word) for word in weights for at in islice(_places(text, word), _PLACES))
    inside: Counter[str] = Counter()
    best, start, first, weight = 0.0, 0, 0, 0.0
    for at, word in places:
        weight += 0 if inside[word] else weights[word]
        inside[word] += 1
        while places[first][0] < at - _AFTER + 40:
            gone = places[first][1]
            inside[gone] -= 1
            weight -= 0 if inside[gone] else weights[gone]
            first += 1
        if round(weight, 3) > best:
            best, start = round(weight, 3), places[first][0]
    return round(sum(weights[word] for word in inside), 3), best, start


def best_match(text: str, query: Query, rarity: Mapping[str, float]) -> Match | None:
    """A word counts for its `rarity`. With none given, all count alike."""
    exactness, at = _find_phrase(text, query.text)
    coverage = closeness = 0.0
    if exactness == 2:
        exactness = 3
    else:
        simple = simplify(text)
        exactness, at = _find_phrase(simple, query.phrase)
        if not exactness:
            coverage, closeness, at = _find_words(simple, rarity or dict.fromkeys(query.words, 1.0))
            if not coverage:
                return None
        at = at if text.isascii() and len(simple) == len(text) else place_in(text, at)
    start = max(at - _BEFORE, 0)
    return Match(exactness, coverage, closeness, start, text[start : at + len(query.text) + _AFTER])
