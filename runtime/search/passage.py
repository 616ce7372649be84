"""Judges how well one text answers a query, and picks the passage that shows it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

from msgspec import Struct

from foldline.runtime.log.content import clean

from .terms import UNSPACED, place_in, query_keys, simplify

_LONGEST_QUERY = 1000  # Characters. The rest is ignored.
_BEFORE, _AFTER = 80, 240  # Characters shown around a match.
_PLACES = 200  # Occurrences of each word that are looked at.
_APART = re.compile(rf"[\s/\\,|{UNSPACED}]")
_LETTERS = re.compile("[a-z]{2}")
_IN_WORD = re.compile(rf"[^\W{UNSPACED}]{{2}}")


class Query(Struct, frozen=True):
    """`exact` and `loose` are keys to look up. `words` are those that a partial match is scored by."""

    text: str
    phrase: str
    exact: list[str]
    loose: list[str]
    words: list[str]

    @classmethod
    def of(cls, query: str) -> Query:
        text = clean(query[:_LONGEST_QUERY]).strip()
        text = text.strip("\"'`“”") or text
        exact, loose = query_keys(text)
        wholes = [key for key in exact if "." not in key and key.removesuffix("s") not in loose]
        return cls(text, simplify(text), exact, loose, [*wholes, *loose])

    @property
    def is_name(self) -> bool:
        """Whether this is one id or identifier, of which a part is no answer."""
        return not _APART.search(self.text)


class Match(Struct, frozen=True, gc=False):
    """`exactness` is 0 without the phrase, 1 with it inside a longer word, 2 with it whole, and 3 in the same case.

    Without the phrase, `complete` says that the text has all the words, and `score` weighs those that it has, twice
    if they are in the passage.
    """

    exactness: int
    complete: bool
    score: float
    offset: int
    passage: str


def _places(text: str, needle: str) -> Iterator[int]:
    at = text.find(needle)
    while at >= 0:
        yield at
        at = text.find(needle, at + len(needle))


def _stands_alone(text: str, at: int, length: int, joined: re.Pattern[str]) -> bool:
    return not (at and joined.match(text, at - 1)) and not joined.match(text, at + length - 1)


def _find_phrase(text: str, phrase: str) -> tuple[int, int]:
    """How exactly, from 0 to 2, `text` has `phrase`, and where."""
    best = (0, 0)
    for at in islice(_places(text, phrase), _PLACES):
        if _stands_alone(text, at, len(phrase), _IN_WORD):
            return 2, at
        best = best if best[0] else (1, at)
    return best


def _find_words(text: str, weights: Mapping[str, float]) -> tuple[bool, float, int]:
    """Whether `text` has all the words, their score, and where the passage with the most starts."""
    places = sorted(
        (at, word)
        for word in weights
        for at in islice(_places(text, word), _PLACES)
        if len(word) > 2 or _stands_alone(text, at, len(word), _LETTERS)  # Most words have an `a` or an `in`.
    )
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
    return len(inside) == len(weights), round(sum(weights[word] for word in inside) + best, 3), start


def best_match(text: str, query: Query, rarity: Mapping[str, float]) -> Match | None:
    """A word counts for its `rarity`. With none given, all count alike."""
    exactness, at = _find_phrase(text, query.text)
    complete, score = True, 0.0
    if exactness == 2:
        exactness = 3
    else:
        simple = simplify(text)
        exactness, at = _find_phrase(simple, query.phrase)
        if not exactness:
            complete, score, at = _find_words(simple, rarity or dict.fromkeys(query.words, 1.0))
            if not score:
                return None
        at = at if text.isascii() and len(simple) == len(text) else place_in(text, at)
    # Other scripts take more tokens, and a passage that is cut to fit must still reach the match.
    start = max(at - (_BEFORE if text[max(at - _BEFORE, 0) : at].isascii() else _BEFORE // 3), 0)
    return Match(exactness, complete, score, start, text[start : at + len(query.text) + _AFTER])
