"""Scores entries for a query from the index alone, before any of them is read.

The score is BM25, with a term counted once however often it occurs. A conversation spreads one subject over several
messages, and an answer seldom repeats its question's words, so an entry also earns from the entries around it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import chain
from operator import and_, or_

from msgspec import Struct

from .bitmaps import Neighbourhoods, Totals, newest_first, spread, without
from .entries import SHORT, SIZE_CLASSES, SIZE_DIGITS, Trait
from .query import Query, Term

# What a term is worth to an entry, by where it is: two entries before, one before, there, one after, two after.
_NEARBY = {-2: 0.25, -1: 0.4, 0: 1.0, 1: 0.1, 2: 0.25}
_AFTER_A_QUESTION = _NEARBY | {-1: 0.85}
_NEAR = max(_NEARBY)
_REACH = 7  # An entry's surroundings are this many entries on each side.
_SURROUNDINGS_SHARE = 0.7  # The worth of the surroundings' score, beside the entry's own.
_PASSAGE_SHARE = 0.3  # The part of the final score that comes from the entry's best passage.
_USER_BONUS = 0.35  # The most that the user's entries gain. See `_user_weight`.
_TOOL_WEIGHT = 0.9  # Tools print much that nobody asks about.
_K1, _B = 1.2, 0.2  # BM25's constants. The usual b of 0.75 would bury long messages, as repeats earn them nothing here.
_SHORTLIST = 80  # Entries of each band of sizes that are scored in full, beyond those asked for.

_LENGTH_FACTORS = [(_K1 + 1) / (1 + _K1 * (1 - _B + _B * words / SHORT)) for words in SIZE_CLASSES]
# For the five bits of a term around an entry: how far away each set bit is.
_DISTANCES = [[away for away in _NEARBY if bits >> (away + _NEAR) & 1] for bits in range(32)]


class Candidate(Struct, frozen=True, gc=False):
    """An entry worth reading. `rarities` has each of the query's terms that it holds, by the letters that show it."""

    entry: int
    score: float
    role_weight: float
    rarities: dict[str, float]

    def final_score(self, passage_score: float = 0.0) -> float:
        """Its score, given the sum of the rarities in its best passage."""
        return self.role_weight * ((1 - _PASSAGE_SHARE) * self.score + _PASSAGE_SHARE * passage_score)


class _Term(Struct, frozen=True):
    asked: Term
    entries: int
    rarity: float
    rarity_in_surroundings: float
    near: Neighbourhoods


def keys_for(query: Query) -> set[int]:
    """The keys whose entries `Ranking` needs."""
    return {*query.written, *query.terms, *Trait}


def _rarity(entries: int, total: int) -> float:
    """BM25's inverse document frequency."""
    count = entries.bit_count()
    return math.log(1 + (total - count + 0.5) / (count + 0.5))


class Ranking:
    """Chooses the entries that one search reads.

    Args:
        query: What is sought.
        having: The entries that have each of `keys_for(query)`, as bitmaps.
        visible: The entries that may be found. The others count for nothing, even as neighbours.
    """

    def __init__(self, query: Query, having: Mapping[int, int], visible: int) -> None:
        self._query = query
        self._having = {key: entries & visible for key, entries in having.items()}
        self._visible = visible
        self._written = reduce(and_, (self._having[key] for key in query.written), visible)

    def with_every_word(self) -> Iterator[int]:
        """The entries that may have the phrase, in the order that such hits take: the user's first, newest first."""
        users = self._written & self._having[Trait.FROM_USER]
        return chain(newest_first(users), newest_first(self._written ^ users))

    def best(self, count: int) -> list[Candidate]:
        """At least `count` of the entries that score highest, if there are so many, from the best down."""
        terms = [self._term(key) for key in self._query.terms if self._having[key]]
        scorer = _Scorer(terms, self._having, self._visible)
        candidates = map(scorer.score, self._shortlist(terms, count + _SHORTLIST))
        return sorted(candidates, key=lambda candidate: (candidate.final_score(), candidate.entry), reverse=True)

    def _term(self, key: int) -> _Term:
        entries, total = self._having[key], self._visible.bit_count()
        surroundings = spread(entries, _REACH) & self._visible
        asked = self._query.terms[key]
        rarities = asked.weight * _rarity(entries, total), asked.weight * _rarity(surroundings, total)
        return _Term(asked, entries, *rarities, Neighbourhoods(entries, _REACH))

    def _eligible(self, terms: list[_Term]) -> int:
        """A name must be there whole. Otherwise one term will do, in the entry or in a question just before it."""
        if self._query.is_name:
            return self._written | reduce(and_, (self._having[key] for key in self._query.parts or self._query.written))
        matching = reduce(or_, (term.entries for term in terms if not term.asked.is_stop_word), 0)
        answers = (matching & self._having[Trait.ASKS]) << 1 & self._visible
        return matching | without(answers, self._having[Trait.FROM_TOOL])

    def _shortlist(self, terms: list[_Term], count: int) -> list[int]:
        """The best by a rough score, which is taken for all entries at once, and knows nothing of length.

        Long entries have many terms by chance, so each band of sizes has its own places.
        """
        weights = [(term.entries, round(2 * term.rarity)) for term in terms]
        totals = Totals([*weights, *((entries | entries << 1, weight) for entries, weight in weights)])
        eligible = self._eligible(terms)
        long = eligible & self._having[Trait.SIZE_8]
        middling = (eligible ^ long) & self._having[Trait.SIZE_4]
        return [entry for band in (eligible ^ long ^ middling, middling, long) for entry in totals.highest(band, count)]


def _user_weight(having: Mapping[int, int], visible: int) -> float:
    """Questions are most often about what the user said, however little of the text that is.

    So the smaller the user's share of the words, the more each counts. From half of them on, there is no bonus.
    """

    def words(entries: int) -> float:
        count = entries.bit_count()
        sizes = sum((entries & having[trait]).bit_count() << digit for digit, trait in enumerate(SIZE_DIGITS))
        return count * SIZE_CLASSES[round(sizes / count)] if count else 0.0

    users = words(having[Trait.FROM_USER])
    share = users / (users + words(visible ^ having[Trait.FROM_USER])) if users else 0.0
    return 1 + _USER_BONUS * max(1 - 2 * share, 0)


class _Scorer:
    """Gives entries their full score, one at a time."""

    def __init__(self, terms: list[_Term], having: Mapping[int, int], visible: int) -> None:
        self._terms = terms
        self._user_weight = _user_weight(having, visible)
        self._answers = Neighbourhoods(having[Trait.ASKS] << 1, 0)
        self._size_digits = [Neighbourhoods(having[trait], _NEAR) for trait in SIZE_DIGITS]
        self._users = Neighbourhoods(having[Trait.FROM_USER], 0)
        self._tools = Neighbourhoods(having[Trait.FROM_TOOL], 0)

    def score(self, entry: int) -> Candidate:
        ones, twos, fours, eights = (digit.around(entry) for digit in self._size_digits)

        def length_factor(away: int) -> float:
            bit = away + _NEAR
            size = (ones >> bit & 1) + 2 * (twos >> bit & 1) + 4 * (fours >> bit & 1) + 8 * (eights >> bit & 1)
            return _LENGTH_FACTORS[size]

        worths = _AFTER_A_QUESTION if self._answers.around(entry) else _NEARBY
        score, rarities = 0.0, {}
        for term in self._terms:
            if not (surroundings := term.near.around(entry)):
                continue
            score += _SURROUNDINGS_SHARE * term.rarity_in_surroundings
            if distances := _DISTANCES[surroundings >> (_REACH - _NEAR) & 0b11111]:
                score += term.rarity * max([worths[away] * length_factor(away) for away in distances])
            if surroundings >> _REACH & 1:
                rarities[term.asked.letters] = term.rarity
        role_weight = (
            self._user_weight if self._users.around(entry) else _TOOL_WEIGHT if self._tools.around(entry) else 1.0
        )
        return Candidate(entry, score, role_weight, rarities)
